#pragma once

// What the readers of manifests, variants and steps share.

#include <algorithm>
#include <initializer_list>
#include <span>

#include "base/json.hpp"
#include "base/shape.hpp"
#include "plan/plan.hpp"

namespace ingot {

// Limits, far above real use. docs/internals/format.md states them.
inline constexpr std::size_t kMaxPlanBytes = std::size_t{1} << 30;
inline constexpr std::size_t kMaxSteps = 1'000'000; ///< in a variant
inline constexpr std::size_t kMaxExprs = 4'000'000; ///< in a variant
inline constexpr int kMaxNesting = 32;              ///< of branches and loops, and of a host step's lists
inline constexpr std::size_t kMaxParams = 4096;
inline constexpr std::int64_t kMaxRanks = 1 << 20;

/// The position of a string among `names`, which list an enum in order.
template <class Enum> Enum read_choice(const Json& json, std::span<const std::string_view> names, const char* what) {
  const auto found = std::ranges::find(names, json.string());
  if (found == names.end()) {
    json.reject("unknown ", what, " '", json.string(), "'; a newer Ingot may know it");
  }
  return static_cast<Enum>(found - names.begin());
}

template <class Enum>
Enum read_choice(const Json& json, std::initializer_list<std::string_view> names, const char* what) {
  return read_choice<Enum>(json, std::span(names.begin(), names.size()), what);
}

DType read_dtype(const Json& json);
/// A string that is not empty and that C can carry.
const std::string& read_name(const Json& json);
/// An index into `count` things, each a `what`.
std::uint32_t read_index(const Json& json, std::size_t count, const char* what);

ExprId read_number_expr(const Json& json, const Exprs& exprs);
ExprId read_integer_expr(const Json& json, const Exprs& exprs);
std::vector<ExprId> read_integer_exprs(const Json& json, const Exprs& exprs, std::size_t min = 0,
                                       std::size_t max = kMaxAxes);

/// The index of one of a step's operands, which must allow the access that the step makes of it.
std::uint32_t read_operand_index(const Json& json, std::span<const Operand> operands,
                                 std::optional<Access> needed = std::nullopt);

/// Reads a variant's steps, given all the rest of it and the plan's kernels and world.
std::vector<Step> read_steps(const Json& json, const Variant& variant, const Plan& plan);

/// For an entry whose variants have been read.
Batching read_batching(const Json& json, const Entry& entry);

World read_world(const Json& json);
CollectiveStep read_collective(const Json& json, std::span<const Operand> operands, const Exprs& exprs,
                               const World& world);

} // namespace ingot
