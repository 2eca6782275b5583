#include "plan/expr.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace ingot {
namespace {

/// How an op's type follows from its operands'.
enum class Typing : std::uint8_t { leaf, widest, integers_only, gives_integer, gives_float, select };

struct OpInfo {
  std::string_view name;
  int arity;
  Typing typing;
};

// In the order of ExprOp.
constexpr auto kOps = std::to_array<OpInfo>({
    {"int", 0, Typing::leaf},
    {"float", 0, Typing::leaf},
    {"symbol", 0, Typing::leaf},
    {"add", 2, Typing::widest},
    {"sub", 2, Typing::widest},
    {"mul", 2, Typing::widest},
    {"min", 2, Typing::widest},
    {"max", 2, Typing::widest},
    {"pow", 2, Typing::widest},
    {"floordiv", 2, Typing::widest},
    {"mod", 2, Typing::widest},
    {"truediv", 2, Typing::gives_float},
    {"bitand", 2, Typing::integers_only},
    {"bitor", 2, Typing::integers_only},
    {"bitxor", 2, Typing::integers_only},
    {"eq", 2, Typing::gives_integer},
    {"ne", 2, Typing::gives_integer},
    {"lt", 2, Typing::gives_integer},
    {"le", 2, Typing::gives_integer},
    {"and", 2, Typing::integers_only},
    {"or", 2, Typing::integers_only},
    {"not", 1, Typing::integers_only},
    {"select", 3, Typing::select},
    {"abs", 1, Typing::widest},
    {"to_float", 1, Typing::gives_float},
    {"floor", 1, Typing::gives_integer},
    {"ceil", 1, Typing::gives_integer},
    {"trunc", 1, Typing::gives_integer},
    {"round", 1, Typing::gives_integer},
    {"sqrt", 1, Typing::gives_float},
    {"log", 1, Typing::gives_float},
    {"log2", 1, Typing::gives_float},
    {"exp", 1, Typing::gives_float},
    {"sin", 1, Typing::gives_float},
    {"cos", 1, Typing::gives_float},
    {"tan", 1, Typing::gives_float},
    {"tanh", 1, Typing::gives_float},
    {"log10", 1, Typing::gives_float},
    {"log1p", 1, Typing::gives_float},
    {"expm1", 1, Typing::gives_float},
    {"asin", 1, Typing::gives_float},
    {"acos", 1, Typing::gives_float},
    {"atan", 1, Typing::gives_float},
    {"sinh", 1, Typing::gives_float},
    {"cosh", 1, Typing::gives_float},
    {"erf", 1, Typing::gives_float},
    {"atan2", 2, Typing::gives_float},
    {"copysign", 2, Typing::gives_float},
    {"round_digits", 2, Typing::gives_float},
});
static_assert(kOps.size() == static_cast<std::size_t>(ExprOp::round_digits) + 1);

const OpInfo& info_of(ExprOp op) { return kOps[static_cast<std::size_t>(op)]; }

} // namespace

std::string_view name_of(ExprOp op) { return info_of(op).name; }

int arity_of(ExprOp op) { return info_of(op).arity; }

std::optional<ExprOp> expr_op_from_name(std::string_view name) {
  const auto* found = std::ranges::find(kOps, name, &OpInfo::name);
  return found == kOps.end() ? std::nullopt : std::optional(static_cast<ExprOp>(found - kOps.begin()));
}

ExprId Exprs::push(const Expr& node) {
  nodes_.push_back(node);
  return static_cast<ExprId>(nodes_.size() - 1);
}

ExprId Exprs::add_integer(std::int64_t value) { return push({.op = ExprOp::integer, .literal = value}); }

ExprId Exprs::add_real(double value) {
  return push({.op = ExprOp::real, .is_float = true, .literal = std::bit_cast<std::int64_t>(value)});
}

ExprId Exprs::add_symbol(std::uint32_t symbol, bool is_float) {
  return push({.op = ExprOp::symbol, .is_float = is_float, .literal = symbol, .symbols = symbol_bit(symbol)});
}

ExprId Exprs::add(ExprOp op, std::span<const ExprId> operands) {
  const OpInfo& info = info_of(op);
  if (info.typing == Typing::leaf || std::ssize(operands) != info.arity) {
    fail(Fault::package, "'", info.name, "' takes ", info.arity, " operand(s), got ", operands.size());
  }
  Expr node{.op = op};
  node.operands.fill(operands[0]);
  std::ranges::copy(operands, node.operands.begin());
  for (const ExprId operand : operands) {
    if (operand >= nodes_.size()) {
      fail(Fault::package, "'", info.name, "' uses expression ", operand, ", which does not come before it");
    }
    node.float_operands |= nodes_[operand].is_float;
    node.symbols |= nodes_[operand].symbols;
  }
  if ((info.typing == Typing::integers_only && node.float_operands) ||
      (info.typing == Typing::select && nodes_[operands[0]].is_float)) {
    fail(Fault::package, "'", info.name, "' expected an integer operand, got a float");
  }
  node.is_float = info.typing == Typing::gives_float || (info.typing != Typing::gives_integer && node.float_operands);
  return push(node);
}

std::optional<std::int64_t> Exprs::literal(ExprId id) const {
  return nodes_[id].op == ExprOp::integer ? std::optional(nodes_[id].literal) : std::nullopt;
}

} // namespace ingot
