#include "python/native_op.hpp"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <exception>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "base/error.hpp"
#include "base/fork.hpp"
#include "device/registry.hpp"
#include "plan/read.hpp"
#include "python/bindings.hpp"

namespace nb = nanobind;

namespace ingot::python {
namespace {

thread_local std::exception_ptr last_fault;

} // namespace

class NativeOp {
public:
  /// `kinds` has a 't' for each argument that is a tensor.
  NativeOp(std::string name, std::string kinds) : name_(std::move(name)), kinds_(std::move(kinds)) {}

  void set(std::int64_t form, std::shared_ptr<const Kernels> kernels) {
    const std::scoped_lock lock(process_mutex);
    std::swap(forms_[form], kernels);
    if (!forms_[form]) {
      forms_.erase(form);
    }
  }

  void call(std::span<const Word> stack) {
    const Release release{*this, stack};
    try {
      const std::span<const Operand> operands = read_operands(stack.subspan(2));
      const std::shared_ptr<const Kernels> kernels = find(static_cast<std::int64_t>(stack[0]));
      const NativeKernel* kernel = choose(*kernels, operands);
      if (kernel == nullptr) {
        fail(Fault::input, name_, ": no kernel was compiled for these dtypes, devices, alignments and integers");
      }
      kernel->launch(read_grid(std::bit_cast<void*>(stack[1])), operands);
    } catch (...) {
      last_fault = std::current_exception();
      throw;
    }
  }

private:
  struct Release {
    const NativeOp& op;
    std::span<const Word> stack;

    ~Release() {
      op.torch_.list_delete(std::bit_cast<void*>(stack[1]));
      for (std::size_t i = 0; i < op.kinds_.size(); ++i) {
        if (op.kinds_[i] == 't') {
          op.torch_.tensor_delete(std::bit_cast<void*>(stack[i + 2]));
        }
      }
    }
  };

  std::shared_ptr<const Kernels> find(std::int64_t form) {
    const std::scoped_lock lock(process_mutex);
    const auto found = forms_.find(form);
    if (found == forms_.end()) {
      fail(Fault::input, name_, ": expected a form of a lowered module that is still alive, got ", form);
    }
    return found->second;
  }

  [[nodiscard]] std::span<const Operand> read_operands(std::span<const Word> words) const {
    thread_local std::vector<Operand> storage;
    std::vector<Operand>& operands = storage;
    operands.resize(words.size());
    for (std::size_t i = 0; i < words.size(); ++i) {
      operands[i] = kinds_[i] == 't' ? tensor_operand(std::bit_cast<void*>(words[i])) : Operand{words[i]};
    }
    return operands;
  }

  [[nodiscard]] std::array<std::int64_t, 3> read_grid(void* list) const {
    std::array<std::int64_t, 3> grid{1, 1, 1};
    std::size_t axes = 0;
    check_torch(torch_.list_size(list, &axes), "read the grid");
    check_axes(axes);
    for (std::size_t axis = 0; axis < axes; ++axis) {
      Word extent = 0;
      check_torch(torch_.list_item(list, axis, &extent), "read the grid");
      grid[axis] = static_cast<std::int64_t>(extent);
    }
    return grid;
  }

  const TorchAbi& torch_ = TorchAbi::get();
  std::string name_;
  std::string kinds_;
  std::unordered_map<std::int64_t, std::shared_ptr<const Kernels>> forms_;
};

namespace {

// The ABI passes a kernel no pointer of its own, so each op needs another function. Ops last as long as the process.
constexpr std::size_t kMaxOps = 1024;
std::array<std::atomic<NativeOp*>, kMaxOps> ops;

[[gnu::noinline]] void call_op(std::size_t slot, const Word* stack, std::uint64_t count) {
  ops[slot].load()->call({stack, count});
}

template <std::size_t... Slots> BoxedKernel kernel_for(std::size_t slot, std::index_sequence<Slots...> /*slots*/) {
  static constexpr std::array<BoxedKernel, kMaxOps> kKernels{
      [](Word* stack, std::uint64_t count, std::uint64_t /*results*/) { call_op(Slots, stack, count); }...};
  return kKernels.at(slot);
}

std::size_t serve_op(const std::string& space, const std::string& name, const std::string& kinds) {
  static std::atomic<std::size_t> used = 0;
  const std::size_t slot = used++;
  if (slot >= kMaxOps) {
    fail(Fault::argument, space, "::", name, ": a process can have at most ", kMaxOps, " lowered ops");
  }
  ops[slot] = new NativeOp(space + "::" + name, kinds);
  TorchAbi::get().serve(space, name, kernel_for(slot, std::make_index_sequence<kMaxOps>()));
  return slot;
}

// A dtype's name, or "" for a number; its bytes; the least and the greatest value; and what it is a multiple of.
using Assumed = std::tuple<std::string, std::int64_t, std::int64_t, std::int64_t, std::uint64_t>;

std::shared_ptr<NativeKernel> load_kernel(const std::string& device, const std::string& json, const nb::bytes& binary,
                                          const std::vector<Assumed>& assumed,
                                          const std::vector<std::tuple<std::int64_t, std::int64_t>>& origins) {
  std::vector<Assumption> assumptions;
  assumptions.reserve(assumed.size());
  for (const auto& [dtype, bytes, low, high, multiple] : assumed) {
    assumptions.push_back(
        {dtype.empty() ? -1 : TorchAbi::get().constant("dtype_" + dtype), bytes, low, high, multiple});
  }
  std::vector<Source> sources;
  sources.reserve(origins.size());
  for (const auto& [argument, bytes] : origins) {
    sources.push_back({argument, bytes});
  }
  return std::make_shared<NativeKernel>(device::open(device::parse_id(device)), read_kernel(json),
                                        std::span(static_cast<const std::byte*>(binary.data()), binary.size()),
                                        std::move(assumptions), std::move(sources));
}

std::atomic<std::int64_t> next_form = 0;

} // namespace

const NativeKernel* choose(const Kernels& kernels, std::span<const Operand> operands) {
  const auto found = std::ranges::find_if(kernels, [&](const auto& kernel) { return kernel->accepts(operands); });
  return found == kernels.end() ? nullptr : found->get();
}

NativeForm::NativeForm(std::size_t slot, const std::vector<std::shared_ptr<NativeKernel>>& kernels)
    : op_(ops.at(slot)), id_(next_form++), kernels_(std::make_shared<const Kernels>(kernels.begin(), kernels.end())) {
  if (op_ == nullptr) {
    fail(Fault::argument, "there is no op in slot ", slot);
  }
  op_->set(id_, kernels_);
}

NativeForm::~NativeForm() { op_->set(id_, nullptr); }

void rethrow_op_fault() {
  if (const std::exception_ptr fault = std::exchange(last_fault, nullptr)) {
    std::rethrow_exception(fault);
  }
}

void bind_native_op(nb::module_& module) {
  const nb::class_<NativeKernel> kernel(module, "NativeKernel");
  nb::class_<NativeForm>(module, "NativeForm")
      .def(nb::init<std::size_t, const std::vector<std::shared_ptr<NativeKernel>>&>(), nb::arg("slot"),
           nb::arg("kernels"));
  module.def("serve_op", &serve_op, nb::arg("namespace"), nb::arg("name"), nb::arg("kinds"));
  module.def("load_native_kernel", &load_kernel, nb::arg("device"), nb::arg("kernel_json"), nb::arg("binary"),
             nb::arg("assumptions"), nb::arg("sources"));
}

} // namespace ingot::python
