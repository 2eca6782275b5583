// ingot._core.Batcher: requests from Python's threads, with arrays in host memory.

#include <nanobind/stl/vector.h>

#include "api/batchers.hpp"
#include "python/bindings.hpp"
#include "python/plain_array.hpp"
#include "python/runtime.hpp"
#include "python/scalars.hpp"
#include "python/tree.hpp"
#include "run/tensor.hpp"

namespace ingot::python {
namespace {

/// A request with what keeps its arrays alive. It stays where it is made.
struct Pending {
  batch::Request request;
  std::vector<ingot_value> inputs;
  std::vector<nb::object> keep;
  std::vector<std::optional<PlainArray>> outputs;
  const Library* library = nullptr; ///< of the results
};

class Batcher {
public:
  Batcher(const nb::object& runtime, std::size_t index, std::uint64_t max_batch, std::uint64_t max_tokens,
          std::uint64_t max_delay_us, std::uint64_t streams, bool sole_thread)
      : runtime_object_(runtime), runtime_(nb::cast<Runtime*>(runtime)), index_(index),
        info_(runtime_->model().entry(index)),
        signature_(info_.name, info_.signature, {info_.input_names, info_.input_count}), trees_(info_.variant_count) {
    const ingot_batcher_options options{sizeof(options), max_batch, max_tokens, max_delay_us, streams, sole_thread};
    ingot_batcher* created = nullptr;
    check(ingot_batcher_create(runtime_->model().get(), index, &options, &created));
    handle_.reset(created);
  }

  nb::object call(const nb::args& args, const nb::kwargs& kwargs) {
    std::vector<nb::object> leaves(signature_.size());
    signature_.bind(args, kwargs, leaves);
    Pending pending;
    read(std::span(leaves).first(info_.input_count), pending);
    run(*pending.library, [&] { handle_->batcher.call(pending.request); });
    const std::vector<nb::object> outputs = collect(pending);
    if (!trees_[pending.request.variant]) {
      const JsonDocument document(entry().variants[pending.request.variant].result,
                                  concat("the result of ", info_.name));
      auto parsed = std::make_unique<const Tree>(document.root(), outputs.size(), "result");
      // Another thread may have got here first, while parsing ran Python code.
      if (std::unique_ptr<const Tree>& tree = trees_[pending.request.variant]; !tree) {
        tree = std::move(parsed);
      }
    }
    return trees_[pending.request.variant]->build(outputs, signature_.objects(leaves));
  }

  /// For validation: exactly one call, of these requests in this order. Each is a list of leaves, as its result is.
  std::vector<std::vector<nb::object>> together(const std::vector<std::vector<nb::object>>& requests) {
    std::vector<Pending> all(requests.size());
    for (std::size_t i = 0; i < all.size(); ++i) {
      read(requests[i], all[i]);
    }
    run(*all.at(0).library, [&] {
      batch::Admission admission(*handle_->model, index_);
      const batch::Limits limits(entry(), batch::kUnlimited, batch::kUnlimited);
      std::ranges::for_each(all, [&](Pending& pending) { admission.admit(pending.request); });
      batch::Group group(entry(), all[0].request);
      if (!std::all_of(all.begin() + 1, all.end(), [&](Pending& it) { return group.add(it.request, limits); })) {
        fail(Fault::input, "these requests do not fit one batch");
      }
      batch::Counters counters;
      batch::Lane(*handle_->model, index_, counters, false).call(group);
    });
    std::vector<std::vector<nb::object>> results(all.size());
    std::ranges::transform(all, results.begin(), collect);
    return results;
  }

  [[nodiscard]] nb::dict stats() const {
    const batch::Counters& counted = handle_->batcher.counters();
    nb::dict stats;
    stats["calls"] = counted.calls.load();
    stats["requests"] = counted.requests.load();
    stats["rows"] = counted.rows.load();
    stats["tokens"] = counted.tokens.load();
    stats["splits"] = counted.splits.load();
    return stats;
  }

private:
  struct Destroy {
    void operator()(ingot_batcher* batcher) const { ingot_batcher_destroy(batcher); }
  };

  [[nodiscard]] const ingot::Entry& entry() const { return handle_->model->plan().entries[index_]; }

  void read(std::span<const nb::object> leaves, Pending& pending) const {
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      const char* name = entry().inputs.at(i).c_str();
      const Library* library = leaves[i].is_valid() ? runtime_->libraries().find(leaves[i]) : nullptr;
      if (library == nullptr) {
        pending.inputs.push_back(scalar_value(leaves[i], name));
        continue;
      }
      const ingot_tensor tensor = library->view(leaves[i], name, pending.keep).tensor;
      if (!run::on_host(tensor)) {
        fail(Fault::input, "input '", name, "': a batcher takes arrays in host memory, got ",
             run::print(tensor.device));
      }
      pending.inputs.push_back({INGOT_TENSOR, {.tensor = tensor}});
      pending.library = pending.library != nullptr ? pending.library : library;
    }
    pending.library = pending.library != nullptr ? pending.library : &runtime_->libraries().fallback();
    pending.request.inputs = pending.inputs;
    pending.outputs.resize(info_.output_count);
    pending.request.place = [&pending](std::size_t index, ingot_tensor& output) {
      output.data = pending.outputs[index].emplace(PlainArray::allocate(output)).tensor().data;
    };
  }

  /// Ctrl-C must wait for it, since this thread may be running other threads' requests.
  template <class Work> static void run(const Library& library, Work work) {
    const ActiveCall active(library);
    const nb::gil_scoped_release release;
    work();
  }

  static std::vector<nb::object> collect(Pending& pending) {
    const nb::object wrap = pending.library->is_torch() ? pending.library->adapter().attr("wrap")
                                                        : nb::module_::import_("numpy").attr("from_dlpack");
    std::vector<nb::object> outputs;
    for (const ingot_value& value : pending.request.outputs) {
      const std::optional<PlainArray>& array = pending.outputs[outputs.size()];
      outputs.push_back(value.kind == INGOT_TENSOR ? wrap(nb::cast(*array)) : scalar_object(value));
    }
    return outputs;
  }

  nb::object runtime_object_;
  Runtime* runtime_;
  std::size_t index_;
  ingot_entry_info info_;
  Signature signature_;
  std::vector<std::unique_ptr<const Tree>> trees_; ///< of each variant's result, once it has run
  std::unique_ptr<ingot_batcher, Destroy> handle_;
};

} // namespace

void bind_batcher(nb::module_& module) {
  nb::class_<Batcher>(module, "Batcher")
      .def(nb::init<const nb::object&, std::size_t, std::uint64_t, std::uint64_t, std::uint64_t, std::uint64_t, bool>())
      .def("__call__", &Batcher::call)
      .def("_together", &Batcher::together)
      .def("stats", &Batcher::stats);
}

} // namespace ingot::python
