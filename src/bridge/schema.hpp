#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ingot::bridge {

/// A type of the stable ABI. `other` is one that it has no form for, such as Scalar.
enum class Type : std::uint8_t { tensor, integer, real, boolean, string, dtype, layout, memory_format, device, other };

/// An argument or a result.
struct Parameter {
  std::string name;
  std::string type_name; ///< of the innermost elements
  Type type = Type::other;
  std::string wrappers; ///< outermost first: '?' for an optional and '[' for a list
  bool alias = false;   ///< it is written, or shares memory with an argument
};

struct Schema {
  std::string name; ///< "aten::sort"
  std::string overload;
  std::vector<Parameter> arguments;
  std::vector<Parameter> results;
};

/// Whether a call that follows one means the same under the other. Defaults do not count, as a call gives every
/// argument.
bool same_calls(const Schema& a, const Schema& b);

/// Reads a schema as PyTorch prints it. Throws Fault::package.
Schema parse_schema(std::string_view text);

} // namespace ingot::bridge
