// cuDNN's graph interface, as an interpreter of bfloat16 graphs of rank 4. It takes any pattern of operations.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "fake_cuda/machine.hpp"
#include "library/cudnn_api.hpp"

namespace ingot::fake {
namespace {

using namespace library::dnn; // NOLINT(*-using-namespace)
using Index = std::array<std::int64_t, 4>;

/// Any of the library's objects. It keeps a copy of those that it is given.
struct Object {
  int kind = 0;
  std::map<int, std::vector<std::int64_t>> numbers;
  std::map<int, std::vector<Object>> parts;

  [[nodiscard]] std::int64_t number(int attribute) const { return numbers.at(attribute).at(0); }
  [[nodiscard]] const Object& part(int attribute) const { return parts.at(attribute).at(0); }
  [[nodiscard]] Index index(int attribute) const {
    const auto& all = numbers.at(attribute);
    return {all.at(0), all.at(1), all.at(2), all.at(3)};
  }
};

template <class Body> void for_each(const Index& sizes, const Body& body) {
  for (std::int64_t i = 0; i < sizes[0] * sizes[1] * sizes[2] * sizes[3]; ++i) {
    body(Index{i / sizes[3] / sizes[2] / sizes[1], i / sizes[3] / sizes[2] % sizes[1], i / sizes[3] % sizes[2],
               i % sizes[3]});
  }
}

struct Run {
  std::map<std::int64_t, void*> pointers;
  std::map<std::pair<std::int64_t, Index>, float> held; ///< virtual tensors and those passed by value

  std::uint16_t& stored(const Object& tensor, const Index& at) {
    const Index strides = tensor.index(kTensorStrides);
    auto* data = static_cast<std::uint16_t*>(pointers.at(tensor.number(kTensorId)));
    return data[(at[0] * strides[0]) + (at[1] * strides[1]) + (at[2] * strides[2]) + (at[3] * strides[3])];
  }

  float read(const Object& tensor, Index at) {
    std::ranges::transform(at, tensor.index(kTensorSizes), at.begin(), [](auto i, auto n) { return n == 1 ? 0 : i; });
    const auto found = held.find({tensor.number(kTensorId), at});
    return found != held.end() ? found->second : std::bit_cast<float>(std::uint32_t{stored(tensor, at)} << 16);
  }

  template <class Value> void write(const Object& tensor, const Value& value) {
    for_each(tensor.index(kTensorSizes), [&](const Index& at) {
      const float result = value(at);
      if (tensor.numbers.contains(kTensorVirtual)) {
        held[{tensor.number(kTensorId), at}] = result;
      } else {
        stored(tensor, at) = static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(result) >> 16);
      }
    });
  }

  float pointwise(const Object& op, const Index& at) {
    const auto input = [&](int place) { return op.parts.contains(place) ? read(op.part(place), at) : 0.0F; };
    const float a = input(kPointwiseOpFirst);
    const float b = input(kPointwiseOpSecond);
    const Object& settings = op.part(kPointwiseOpSettings);
    if (settings.number(kPointwiseMode) == kIndex) {
      return static_cast<float>(at.at(static_cast<std::size_t>(settings.number(kPointwiseAxis))));
    }
    const std::map<std::int64_t, float> results{{kAdd, a + b},
                                                {kSub, a - b},
                                                {kMul, a * b},
                                                {kDiv, a / b},
                                                {kExp, std::exp(a)},
                                                {kLog, std::log(a)},
                                                {kAtLeast, a >= b ? 1.0F : 0.0F},
                                                {kSelect, input(kPointwiseOpThird) != 0 ? a : b}};
    return results.at(settings.number(kPointwiseMode));
  }

  float reduction(const Object& op, Index at) {
    const bool sum = op.part(kReductionOpSettings).number(kReductionMode) == kSum;
    float result = sum ? 0 : -std::numeric_limits<float>::infinity();
    for (; at[3] < op.part(kReductionOpIn).index(kTensorSizes)[3]; ++at[3]) {
      const float value = read(op.part(kReductionOpIn), at);
      result = sum ? result + value : std::max(result, value);
    }
    return result;
  }

  float matmul(const Object& op, const Index& at) {
    const Index a = op.part(kMatmulOpA).index(kTensorSizes);
    const std::int64_t head = at[1] / (a[1] / op.part(kMatmulOpB).index(kTensorSizes)[1]);
    float sum = 0;
    for (std::int64_t k = 0; k < a[3]; ++k) {
      sum += read(op.part(kMatmulOpA), {at[0], at[1], at[2], k}) * read(op.part(kMatmulOpB), {at[0], head, k, at[3]});
    }
    return sum;
  }

  float convolution(const Object& op, const Index& at) {
    const auto& settings = op.part(kConvolutionOpSettings).numbers;
    const Index in = op.part(kConvolutionOpIn).index(kTensorSizes);
    const Index filter = op.part(kConvolutionOpFilter).index(kTensorSizes);
    float sum = 0;
    for_each({1, filter[1], filter[2], filter[3]}, [&](const Index& tap) {
      const auto along = [&](std::size_t axis) {
        return (at[axis + 2] * settings.at(kConvolutionStrides)[axis]) - settings.at(kConvolutionPadBefore)[axis] +
               (tap[axis + 2] * settings.at(kConvolutionDilations)[axis]);
      };
      if (along(0) >= 0 && along(0) < in[2] && along(1) >= 0 && along(1) < in[3]) {
        sum += read(op.part(kConvolutionOpIn), {at[0], tap[1], along(0), along(1)}) *
               read(op.part(kConvolutionOpFilter), {at[1], tap[1], tap[2], tap[3]});
      }
    });
    return sum;
  }

  void run(const Object& op) {
    if (op.kind == kPointwiseOp) {
      write(op.part(kPointwiseOpOut), [&](const Index& at) { return pointwise(op, at); });
    } else if (op.kind == kReductionOp) {
      write(op.part(kReductionOpOut), [&](const Index& at) { return reduction(op, at); });
    } else if (op.kind == kMatmulOp) {
      write(op.part(kMatmulOpOut), [&](const Index& at) { return matmul(op, at); });
    } else {
      write(op.part(kConvolutionOpOut), [&](const Index& at) { return convolution(op, at); });
    }
  }
};

} // namespace

extern "C" __attribute__((visibility("default"))) std::size_t cudnnGetVersion() { return 91900; }
FAKE_API cudnnCreate(void** handle) {
  static auto* const streams = new std::deque<void*>;
  return enter(__func__, [&] { return *handle = static_cast<void*>(&streams->emplace_back()), 0; });
}
FAKE_API cudnnSetStream(void** handle, void* stream) { return *handle = stream, 0; }
FAKE_API cudnnBackendCreateDescriptor(int kind, Object** object) { return *object = new Object{kind}, 0; }
FAKE_API cudnnBackendDestroyDescriptor(const Object* object) { return delete object, 0; }
FAKE_API cudnnBackendFinalize(const Object* object) {
  return object->kind == kPlan ? enter(__func__, [] { return 0; }) : 0;
}

FAKE_API cudnnBackendSetAttribute(Object* object, int attribute, int type, std::int64_t count, const std::byte* data) {
  const bool wide = type == kTypeInt64 || type == kTypePointer || type == kTypeDescriptor || type == kTypeHandle;
  const std::size_t bytes = wide ? 8 : type == kTypeBoolean ? 1 : 4;
  for (std::size_t i = 0; std::cmp_less(i, count); ++i) {
    std::int64_t value = 0;
    std::memcpy(&value, data + (i * bytes), bytes);
    object->numbers[attribute].push_back(value);
    if (type == kTypeDescriptor) {
      object->parts[attribute].push_back(*std::bit_cast<const Object*>(value));
    }
  }
  return 0;
}

FAKE_API cudnnBackendGetAttribute(const Object* object, int attribute, int /*type*/, std::int64_t /*wanted*/,
                                  std::int64_t* count, void* data) {
  if (attribute == kHeuristicResults) {
    (*static_cast<Object**>(data))->parts = object->parts;
  }
  return *count = attribute == kEngineNotes ? 0 : 1, 0;
}

FAKE_API cudnnBackendExecute(void* const* handle, const Object* plan, const Object* pack) {
  Run start;
  for (std::size_t i = 0; const std::int64_t id : pack->numbers.at(kPackIds)) {
    void* pointer = std::bit_cast<void*>(pack->numbers.at(kPackPointers).at(i++));
    if (const std::scoped_lock lock(machine().mutex); machine().on_device(pointer)) {
      start.pointers[id] = pointer;
    } else {
      start.held[{id, Index{}}] = *static_cast<const float*>(pointer);
    }
  }
  const auto work = [start, ops = plan->part(kPlanConfig).part(kHeuristicGraph).parts.at(kGraphOps)] {
    Run run = start;
    std::ranges::for_each(ops, [&](const Object& op) { run.run(op); });
  };
  return enter(__func__, [&] { return machine().stream(*handle).enqueue(work), 0; });
}

} // namespace ingot::fake
