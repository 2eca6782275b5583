// The path of a call from Python. A warm one runs no Python code when its arrays are PyTorch's.

#include <memory>

#include "api/boundary.hpp"
#include "base/error.hpp"
#include "python/bindings.hpp"
#include "python/destinations.hpp"
#include "python/plain_array.hpp"
#include "python/runtime.hpp"
#include "python/scalars.hpp"
#include "python/signals.hpp"
#include "python/tree.hpp"

namespace ingot::python {
namespace {

/// The scratch space of one call in flight.
struct Frame {
  std::vector<nb::object> leaves;
  std::vector<ingot_value> inputs;
  std::vector<nb::object> keep;
  std::vector<nb::object> outputs;
  Destinations destinations;
  Results results;
};

/// What a call's arrays decide between them.
struct Arrays {
  const Library* library = nullptr; ///< of the results: that of the first array on the model's device, else of any
  bool library_on_device = false;
  const Library* torch = nullptr;
  bool foreign_on_gpu = false; ///< some GPU array is ordered on the default stream, not on PyTorch's

  void add(const Library* of, bool on_device, ingot_device device) {
    if (library == nullptr || (on_device && !library_on_device)) {
      library = of;
      library_on_device = on_device;
    }
    torch = of->is_torch() ? of : torch;
    foreign_on_gpu |= on_device && !of->is_torch() && device.type != INGOT_DEVICE_CPU;
  }
};

void* allocate_output(void* user, std::size_t index, const ingot_tensor* like) {
  const nb::gil_scoped_acquire locked;
  ActiveCall& active = *ActiveCall::current();
  Frame& frame = *static_cast<Frame*>(user);
  nb::object& output = frame.outputs[index];
  try {
    if (frame.destinations.has(index)) {
      auto [array, data] = frame.destinations.take(index, *like);
      output = std::move(array);
      return data;
    }
    if (active.library().can_allocate()) {
      auto [array, data] = active.library().allocate(*like);
      output = std::move(array);
      return data;
    }
    const PlainArray array = PlainArray::allocate(*like);
    output = nb::cast(array);
    return array.tensor().data;
  } catch (nb::python_error& error) {
    try {
      if (!error.matches(PyExc_Exception)) {
        throw;
      }
      fail(Fault::device, "cannot allocate output ", index, ": ", nb::str(error.value()).c_str());
    } catch (...) {
      active.keep_exception();
    }
  } catch (...) {
    active.keep_exception();
  }
  return nullptr;
}

/// ingot._core.Entry: an entry point of a model, on one state.
class Entry {
public:
  Entry(const nb::object& runtime, std::size_t index, const nb::object& state)
      : runtime_object_(runtime), state_object_(state), runtime_(nb::cast<Runtime*>(runtime)),
        state_(state.is_none() ? nullptr : nb::cast<State&>(state).get()), index_(index),
        info_(runtime_->model().entry(index)),
        signature_(info_.name, info_.signature, {info_.input_names, info_.input_count}), trees_(info_.variant_count) {}
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  ~Entry() = default;

  nb::object call(const nb::args& args, const nb::kwargs& kwargs) { return call_with({}, args, kwargs); }

  /// `out` is a list of arrays or None, or invalid.
  nb::object call_with(nb::handle out, const nb::args& args, const nb::kwargs& kwargs) {
    const Lease frame(*this);
    Arrays arrays = read_inputs(args, kwargs, *frame);
    if (out.is_valid()) {
      frame->destinations.set(out, info_.output_count, runtime_->libraries(), runtime_->device(), frame->keep);
      for (const Library* library : frame->destinations.libraries()) {
        arrays.add(library, true, runtime_->device());
      }
    }
    const Library& library = arrays.library != nullptr ? *arrays.library : runtime_->libraries().fallback();
    run(*frame, arrays, library);
    frame->destinations.check_all_taken();
    return collect(*frame, library);
  }

  /// Whether a call would find a variant for these arguments.
  bool fits(const nb::args& args, const nb::kwargs& kwargs) {
    const Lease frame(*this);
    read_inputs(args, kwargs, *frame);
    return runtime_->model().get()->model->fits(index_, frame->inputs);
  }

private:
  /// Lends a frame for the length of a call. The GIL guards the idle ones.
  class Lease {
  public:
    explicit Lease(Entry& entry) : entry_(entry) {
      if (entry.idle_.empty()) {
        const ingot_entry_info& info = entry.info_;
        frame_ = std::make_unique<Frame>();
        frame_->leaves.resize(entry.signature_.size());
        frame_->inputs.resize(info.input_count);
        frame_->outputs.resize(info.output_count);
        entry.idle_.reserve(++entry.frame_count_);
      } else {
        frame_ = std::move(entry.idle_.back());
        entry.idle_.pop_back();
      }
    }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() {
      std::ranges::fill(frame_->leaves, nb::object());
      std::ranges::fill(frame_->outputs, nb::object());
      frame_->destinations.clear();
      frame_->keep.clear();
      entry_.idle_.push_back(std::move(frame_));
    }
    Frame* operator->() const { return frame_.get(); }
    Frame& operator*() const { return *frame_; }

  private:
    Entry& entry_;
    std::unique_ptr<Frame> frame_;
  };

  Arrays read_inputs(const nb::args& args, const nb::kwargs& kwargs, Frame& frame) const {
    signature_.bind(args, kwargs, frame.leaves);
    Arrays arrays;
    for (std::size_t i = 0; i < info_.input_count; ++i) {
      frame.inputs[i] = to_value(i, frame, arrays);
    }
    return arrays;
  }

  ingot_value to_value(std::size_t index, Frame& frame, Arrays& arrays) const {
    const nb::handle leaf = frame.leaves[index];
    const char* name = info_.input_names[index];
    const bool plain = !leaf.is_valid() || leaf.is_none() || PyLong_Check(leaf.ptr()) || PyFloat_CheckExact(leaf.ptr());
    const Library* library = plain ? nullptr : runtime_->libraries().find(leaf);
    if (library == nullptr) {
      return scalar_value(leaf, name);
    }
    const View view = library->view(leaf, name, frame.keep);
    if (info_.input_written[index] != 0) {
      if (!view.writable) {
        fail(Fault::input, "input '", name, "': the model writes it, but this ", name_of_type(leaf), " is read-only",
             library->is_torch() ? ", being a lazily negated or conjugated view" : "");
      }
      library->mark_written(leaf);
    }
    arrays.add(library, is_on(view.tensor, runtime_->device()), runtime_->device());
    return {INGOT_TENSOR, {.tensor = view.tensor}};
  }

  void run(Frame& frame, const Arrays& arrays, const Library& library) const {
    const Library* torch = library.is_torch() ? &library : arrays.torch;
    ingot_call_options options{.struct_size = sizeof(options),
                               .stream = torch != nullptr ? torch->current_stream() : nullptr,
                               .state = state_,
                               .buffers = frame.destinations.buffers().data(),
                               .buffer_count = frame.destinations.buffers().size(),
                               .allocator = allocate_output,
                               .allocator_user = &frame,
                               .sole_thread = runtime_->sole_thread() ? 1U : 0U};
    std::uint64_t seed = 0;
    if (info_.random != 0 && torch != nullptr && !runtime_->seeded()) {
      seed = nb::cast<std::uint64_t>(torch->adapter().attr("draw_seed")());
      options.seed = &seed;
    }
    // Only PyTorch tells us its stream. Another library may use the results, or free the inputs, on any.
    const ingot_device device = runtime_->device();
    const bool blocking = arrays.foreign_on_gpu || (device.type != INGOT_DEVICE_CPU && !library.is_torch());
    options.wait = blocking ? 1 : 0;
    ActiveCall active(library);
    try {
      unlocked([&] {
        if (blocking && options.stream != nullptr) {
          check(ingot_stream_synchronize(device, nullptr));
        }
        runtime_->model().call(index_, frame.inputs, frame.results, options);
      });
    } catch (const Exception&) {
      active.rethrow();
      throw;
    }
    active.rethrow();
  }

  nb::object collect(Frame& frame, const Library& library) {
    const std::span<const ingot_value> values = frame.results.values();
    for (std::size_t i = 0; i < values.size(); ++i) {
      nb::object& output = frame.outputs[i];
      if (values[i].kind != INGOT_TENSOR) {
        output = scalar_object(values[i]);
      } else if (!output.is_valid()) {
        fail(Fault::internal, "output ", i, " of '", info_.name, "' was never allocated");
      } else if (!library.can_allocate() && !frame.destinations.has(i)) {
        output = library.adapter().attr("wrap")(output);
      }
    }
    std::unique_ptr<const Tree>& tree = trees_[frame.results.variant()];
    if (!tree) {
      const JsonDocument document(frame.results.tree(), concat("the result of ", info_.name));
      auto parsed = std::make_unique<const Tree>(document.root(), values.size(), "result");
      // Another thread may have got here first, while parsing ran Python code.
      if (!tree) {
        tree = std::move(parsed);
      }
    }
    return tree->build(frame.outputs, signature_.objects(frame.leaves));
  }

  nb::object runtime_object_;
  nb::object state_object_;
  Runtime* runtime_;
  ingot_state* state_;
  std::size_t index_;
  ingot_entry_info info_;
  Signature signature_;
  std::vector<std::unique_ptr<const Tree>> trees_; ///< of each variant's result, once it has run
  std::vector<std::unique_ptr<Frame>> idle_;       ///< has room for every frame, so that returning one cannot fail
  std::size_t frame_count_ = 0;
};

} // namespace

void bind_entry(nb::module_& module) {
  using nb::literals::operator""_a;
  nb::class_<Entry>(module, "Entry")
      .def(nb::init<const nb::object&, std::size_t, const nb::object&>(), "runtime"_a, "index"_a, "state"_a.none())
      .def("__call__", &Entry::call)
      .def("_fits", &Entry::fits)
      .def("_call_into", &Entry::call_with);
}

} // namespace ingot::python
