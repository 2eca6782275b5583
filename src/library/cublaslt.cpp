#include "library/cublaslt.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>

#include "base/error.hpp"
#include "library/cublaslt_api.hpp"

namespace ingot::library {
namespace {

constexpr std::size_t kMaxRoutines = 4096;

using Owned = std::unique_ptr<void, int (*)(void*)>;

void check(int status, const char* what) {
  if (status != 0) {
    fail(Fault::device, "cuBLASLt cannot ", what, ": status ", status);
  }
}

template <class Value>
void set(int (*setter)(void*, int, const void*, std::size_t), const Owned& object, int attribute, Value value) {
  check(setter(object.get(), attribute, &value, sizeof(value)), "set an attribute");
}

std::optional<int> type_of(DType dtype) {
  switch (dtype) {
  case DType::float16:
    return lt::kFloat16;
  case DType::bfloat16:
    return lt::kBFloat16;
  case DType::float32:
    return lt::kFloat32;
  case DType::float64:
    return lt::kFloat64;
  default:
    return std::nullopt;
  }
}

/// A matrix as the library takes it: stored by columns, and perhaps transposed.
struct Stored {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t leading;
  bool transposed;
};

std::optional<Stored> store(std::int64_t rows, std::int64_t columns, std::int64_t down, std::int64_t across) {
  if ((down == 1 || rows == 1) && (across >= rows || columns == 1)) {
    return Stored{rows, columns, std::max(across, rows), false};
  }
  if ((across == 1 || columns == 1) && (down >= columns || rows == 1)) {
    return Stored{columns, rows, std::max(down, columns), true};
  }
  return std::nullopt;
}

class Matmul final : public device::Routine {
public:
  Matmul(const lt::Api& api, void* handle, const MatmulShape& shape)
      : api_(api), handle_(handle), shape_(shape), desc_(nullptr, api.desc_destroy) {}

  /// A row-major product is the column-major product of the transposes, in the other order. Only that form has the
  /// bias along the right axis.
  bool prepare(bool flipped) {
    order_ = flipped ? std::array{kB, kA, kC, kOut} : std::array{kA, kB, kC, kOut};
    const std::array<std::array<std::int64_t, 2>, 4> sizes{
        {{shape_.m, shape_.k}, {shape_.k, shape_.n}, {shape_.m, shape_.n}, {shape_.m, shape_.n}}};
    const std::optional<int> type = type_of(shape_.dtype);
    std::array<bool, 4> transposed{};
    layouts_.clear();
    for (std::size_t i = 0; i < order_.size(); ++i) {
      const auto [rows, columns] = sizes[order_[i]];
      const auto [batch, down, across] = shape_.strides[order_[i]];
      const auto stored = flipped ? store(columns, rows, across, down) : store(rows, columns, down, across);
      if (!type || !stored || (i >= kC && stored->transposed) || !add_layout(*type, *stored, batch)) {
        return false;
      }
      transposed[i] = stored->transposed;
    }
    describe(transposed[0], transposed[1]);
    return choose_algorithm();
  }

  void enqueue(std::span<const std::uint64_t> args, device::Stream stream) const override {
    const std::array narrow{static_cast<float>(std::bit_cast<double>(shape_.alpha)),
                            static_cast<float>(std::bit_cast<double>(shape_.beta))};
    const bool wide = shape_.dtype == DType::float64;
    const void* alpha = wide ? static_cast<const void*>(&shape_.alpha) : &narrow[0];
    const void* beta = wide ? static_cast<const void*>(&shape_.beta) : &narrow[1];
    const auto at = [&](MatmulArg arg) { return device::to_address(args[arg]); };
    std::unique_lock lock(bias_mutex_, std::defer_lock);
    if (shape_.bias) {
      lock.lock();
      set(api_.desc_set, desc_, lt::kDescBiasPointer, args[kBias]);
    }
    check(api_.matmul(handle_, desc_.get(), alpha, at(order_[0]), layouts_[0].get(), at(order_[1]), layouts_[1].get(),
                      beta, at(kC), layouts_[2].get(), at(kOut), layouts_[3].get(), heuristic_.algorithm.data(),
                      at(kWorkspace), kWorkspaceBytes, stream),
          "run a matmul");
  }

private:
  bool add_layout(int type, const Stored& stored, std::int64_t batch_stride) {
    void* layout = nullptr;
    if (!std::in_range<std::int32_t>(shape_.batch) || batch_stride < 0 ||
        api_.layout_create(&layout, type, static_cast<std::uint64_t>(stored.rows),
                           static_cast<std::uint64_t>(stored.columns), stored.leading) != 0) {
      return false;
    }
    const Owned& owned = layouts_.emplace_back(layout, api_.layout_destroy);
    if (shape_.batch > 1) {
      set(api_.layout_set, owned, lt::kLayoutBatchCount, static_cast<std::int32_t>(shape_.batch));
      set(api_.layout_set, owned, lt::kLayoutBatchStride, batch_stride);
    }
    return true;
  }

  void describe(bool transpose_first, bool transpose_second) {
    const bool wide = shape_.dtype == DType::float64;
    const int narrow = shape_.tf32 && shape_.dtype == DType::float32 ? lt::kComputeTf32 : lt::kCompute32;
    void* desc = nullptr;
    check(api_.desc_create(&desc, wide ? lt::kCompute64 : narrow, wide ? lt::kFloat64 : lt::kFloat32),
          "describe a product");
    desc_.reset(desc);
    set(api_.desc_set, desc_, lt::kDescTransposeA, std::int32_t{transpose_first});
    set(api_.desc_set, desc_, lt::kDescTransposeB, std::int32_t{transpose_second});
    const std::uint32_t epilogue = (shape_.bias ? lt::kEpilogueBias : 0) | (shape_.relu ? lt::kEpilogueRelu : 0);
    set(api_.desc_set, desc_, lt::kDescEpilogue, epilogue != 0 ? epilogue : lt::kEpilogueDefault);
    if (shape_.bias) {
      // The heuristic looks only at this address's alignment.
      set(api_.desc_set, desc_, lt::kDescBiasPointer, std::uint64_t{4096} + shape_.alignments[kBias]);
    }
  }

  bool choose_algorithm() {
    void* created = nullptr;
    check(api_.preference_create(&created), "describe a product");
    const Owned preference(created, api_.preference_destroy);
    set(api_.preference_set, preference, lt::kPreferMaxWorkspace, std::uint64_t{kWorkspaceBytes});
    set(api_.preference_set, preference, lt::kPreferReductionSchemes, lt::kReduceInComputeType);
    for (std::size_t i = 0; i < order_.size(); ++i) {
      set(api_.preference_set, preference, lt::kPreferAlignmentA + static_cast<int>(i), shape_.alignments[order_[i]]);
    }
    int found = 0;
    return api_.heuristic(handle_, desc_.get(), layouts_[0].get(), layouts_[1].get(), layouts_[2].get(),
                          layouts_[3].get(), preference.get(), 1, &heuristic_, &found) == 0 &&
           found == 1 && heuristic_.status == 0;
  }

  const lt::Api& api_;
  void* handle_;
  MatmulShape shape_;
  std::array<MatmulArg, 4> order_{};
  Owned desc_;
  std::vector<Owned> layouts_;
  lt::Heuristic heuristic_;
  mutable std::mutex bias_mutex_; ///< the bias's address is a field of the description
};

/// The library on one device. Like the device's context, its handle lasts until the process ends.
struct Instance {
  void* handle = nullptr;
  Routines<MatmulShape> routines{kMaxRoutines};
};

} // namespace

std::shared_ptr<const device::Routine> find_matmul(device::Device& device, const MatmulShape& shape) {
  const lt::Api* api = device.info().id.kind == device::Kind::cuda ? lt::api() : nullptr;
  if (api == nullptr) {
    return nullptr;
  }
  static std::mutex mutex;
  static auto* const instances = new std::map<int, Instance>;
  const std::scoped_lock lock(mutex);
  const auto [position, first_use] = instances->try_emplace(device.info().id.index);
  Instance& instance = position->second;
  if (first_use && api->create(&instance.handle) != 0) {
    instance.handle = nullptr; // Such as a library that is too new for the driver.
  }
  if (instance.handle == nullptr) {
    return nullptr;
  }
  return instance.routines.find(shape, [&]() -> std::shared_ptr<const device::Routine> {
    auto routine = std::make_shared<Matmul>(*api, instance.handle, shape);
    const bool usable = routine->prepare(true) || (!shape.bias && routine->prepare(false));
    return usable ? std::move(routine) : nullptr;
  });
}

} // namespace ingot::library
