#include "plan/print.hpp"

#include <charconv>

#include "base/error.hpp"

namespace ingot {
namespace {

// Expressions share operands, so the full text can be exponentially long.
constexpr std::size_t kMaxText = 400;
constexpr int kMaxDepth = 64;

struct Infix {
  std::string_view text; ///< empty for an op that is written as a call
  int precedence = 0;    ///< Python's order
};

Infix infix_of(ExprOp op) {
  switch (op) {
  case ExprOp::logical_or:
    return {" or ", 1};
  case ExprOp::logical_and:
    return {" and ", 2};
  case ExprOp::eq:
    return {" == ", 4};
  case ExprOp::ne:
    return {" != ", 4};
  case ExprOp::lt:
    return {" < ", 4};
  case ExprOp::le:
    return {" <= ", 4};
  case ExprOp::bit_or:
    return {" | ", 5};
  case ExprOp::bit_xor:
    return {" ^ ", 6};
  case ExprOp::bit_and:
    return {" & ", 7};
  case ExprOp::add:
    return {" + ", 8};
  case ExprOp::sub:
    return {" - ", 8};
  case ExprOp::mul:
    return {" * ", 9};
  case ExprOp::floordiv:
    return {" // ", 9};
  case ExprOp::mod:
    return {" % ", 9};
  case ExprOp::truediv:
    return {" / ", 9};
  default:
    return {};
  }
}

std::string print_real(double value) {
  std::array<char, 32> digits{};
  std::string text(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

class Printer {
public:
  explicit Printer(const Variant& variant) : variant_(variant) {}

  std::string print(ExprId id) {
    write(id, 0, 0);
    return text_.size() > kMaxText ? text_.substr(0, kMaxText) + "..." : text_;
  }

private:
  /// Brackets the expression if it binds less tightly than `needed`.
  void write(ExprId id, int needed, int depth) {
    if (text_.size() > kMaxText || depth > kMaxDepth) {
      text_ += "...";
      return;
    }
    const Expr& node = variant_.exprs[id];
    const Infix infix = infix_of(node.op);
    const auto operand = [&](std::size_t i, int precedence) { write(node.operands[i], precedence, depth + 1); };
    const auto bracketed = [&](int precedence, const auto& body) {
      text_ += precedence < needed ? "(" : "";
      body();
      text_ += precedence < needed ? ")" : "";
    };
    if (node.op == ExprOp::integer) {
      text_ += std::to_string(node.literal);
    } else if (node.op == ExprOp::real) {
      text_ += print_real(std::bit_cast<double>(node.literal));
    } else if (node.op == ExprOp::symbol) {
      text_ += variant_.symbols[static_cast<std::size_t>(node.literal)].name;
    } else if (node.op == ExprOp::logical_not) {
      bracketed(3, [&] {
        text_ += "not ";
        operand(0, 3);
      });
    } else if (node.op == ExprOp::select) {
      bracketed(0, [&] {
        operand(1, 1);
        text_ += " if ";
        operand(0, 1);
        text_ += " else ";
        operand(2, 0);
      });
    } else if (!infix.text.empty()) {
      bracketed(infix.precedence, [&] {
        // Python would chain a comparison of a comparison.
        operand(0, infix.precedence == 4 ? 5 : infix.precedence);
        text_ += infix.text;
        operand(1, infix.precedence + 1);
      });
    } else {
      text_ += node.op == ExprOp::to_float ? "float" : name_of(node.op);
      for (int i = 0; i < arity_of(node.op); ++i) {
        text_ += i == 0 ? "(" : ", ";
        operand(static_cast<std::size_t>(i), 0);
      }
      text_ += ")";
    }
  }

  const Variant& variant_;
  std::string text_;
};

} // namespace

std::string print_expr(const Variant& variant, ExprId id) { return Printer(variant).print(id); }

std::string print_sizes(const Variant& variant, std::span<const ExprId> sizes) {
  std::string text = "[";
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    text += (i == 0 ? "" : ", ") + print_expr(variant, sizes[i]);
  }
  return text + "]";
}

std::string print_range(const Symbol& symbol) {
  const auto bound = [](const std::optional<std::int64_t>& integer, const std::optional<double>& real) {
    return integer ? std::to_string(*integer) : real ? print_real(*real) : "";
  };
  const std::string min = bound(symbol.min, symbol.float_min);
  const std::string max = bound(symbol.max, symbol.float_max);
  return concat(min, min.empty() ? "" : " <= ", symbol.name, max.empty() ? "" : " <= ", max);
}

std::string_view op_name(const Step& step) {
  constexpr std::array kNames{"launch", "fill", "copy", "read", "assert", "branch", "loop", "host", "collective"};
  static_assert(kNames.size() == std::variant_size_v<decltype(step.action)>);
  const auto* read = std::get_if<ReadStep>(&step.action);
  return read != nullptr && read->turn ? "turn" : kNames[step.action.index()];
}

} // namespace ingot
