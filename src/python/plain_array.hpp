#pragma once

#include <ingot/ingot.hpp>
#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <vector>

namespace ingot::python {

/// ingot._core.Array: a tensor that does nothing but speak DLPack, from which any library can make an array of its
/// own. Whoever hands it over has ordered its contents before the receiver's work, so it ignores streams.
class PlainArray {
public:
  /// Borrows the tensor's memory.
  explicit PlainArray(const ingot_tensor& tensor);
  /// New memory for a row-major tensor.
  static PlainArray allocate(const ingot_tensor& like);

  [[nodiscard]] const ingot_tensor& tensor() const { return shared_->tensor; }
  /// The memory lasts until the capsule's receiver lets go of it.
  [[nodiscard]] nanobind::object capsule(bool versioned) const;
  /// Ends a loan of memory: there will be no more capsules. False while some receiver still has one.
  bool revoke();

private:
  struct Shared {
    ingot_tensor tensor{};
    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;
    std::optional<Memory> memory;
  };

  std::shared_ptr<Shared> shared_;
  bool revoked_ = false;
};

} // namespace ingot::python
