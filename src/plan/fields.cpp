#include "plan/fields.hpp"

namespace ingot {

DType read_dtype(const Json& json) {
  const std::optional<DType> dtype = dtype_from_name(json.string());
  if (!dtype) {
    json.reject("unknown dtype '", json.string(), "'; a newer Ingot may know it");
  }
  return *dtype;
}

const std::string& read_name(const Json& json) {
  const std::string& name = json.string();
  if (name.empty() || name.find('\0') != std::string::npos) {
    json.reject("expected a name, got ", json.dump());
  }
  return name;
}

std::uint32_t read_index(const Json& json, std::size_t count, const char* what) {
  const std::uint32_t index = json.index();
  if (index >= count) {
    json.reject("there is no ", what, " ", index, ", only ", count, " of them");
  }
  return index;
}

ExprId read_number_expr(const Json& json, const Exprs& exprs) { return read_index(json, exprs.size(), "expression"); }

ExprId read_integer_expr(const Json& json, const Exprs& exprs) {
  const ExprId id = read_number_expr(json, exprs);
  if (exprs[id].is_float) {
    json.reject("expected an integer expression, but expression ", id, " is a float");
  }
  return id;
}

std::vector<ExprId> read_integer_exprs(const Json& json, const Exprs& exprs, std::size_t min, std::size_t max) {
  return json.map([&](const Json& item) { return read_integer_expr(item, exprs); }, min, max);
}

} // namespace ingot
