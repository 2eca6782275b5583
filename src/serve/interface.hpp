#pragma once

// An entry as the Open Inference Protocol sees it: named tensors, where a number is a tensor of one element.

#include <ingot/ingot.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plan/plan.hpp"

namespace ingot::serve {

/// Such as "FP32". It is empty for float8 and complex64, which the protocol lacks.
std::string_view datatype_of(DType dtype);
std::optional<DType> dtype_of(std::string_view datatype);

struct Port {
  std::string name;
  DType dtype = DType::float32;
  std::vector<std::int64_t> shape; ///< with -1 where the size varies
  bool optional = false;
};

struct NamedTensor {
  std::string_view name;
  ingot_tensor tensor;
};

class Interface {
public:
  /// Throws Fault::package for an entry with a dtype that the protocol lacks. The entry must outlive it.
  explicit Interface(const Entry& entry);

  /// Those that only ever are None are left out.
  [[nodiscard]] std::span<const Port> inputs() const { return inputs_; }
  /// In the entry's order. They have the keys of a result that is a dict or an object, and else the names outputN.
  [[nodiscard]] std::span<const Port> outputs() const { return outputs_; }

  /// The entry's inputs, with defaults for those left out. A number must be in host memory. Throws Fault::input for a
  /// name that is unknown, repeated or missing.
  [[nodiscard]] std::vector<ingot_value> bind(std::span<const NamedTensor> given) const;
  /// Throws Fault::input for an unknown name.
  [[nodiscard]] std::size_t find_output(std::string_view name) const;
  /// Whether that input of the entry is an int, a float or a bool.
  [[nodiscard]] bool is_number(std::string_view name) const;

private:
  const Entry& entry_;
  std::vector<ingot_value> defaults_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
};

/// An output that is a number as a tensor with no axes, whose element lies in `value`. A tensor stays as it is.
ingot_tensor as_tensor(ingot_value& value);

} // namespace ingot::serve
