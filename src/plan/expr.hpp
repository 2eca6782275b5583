#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace ingot {

/// The index of an expression in its variant.
using ExprId = std::uint32_t;

enum class ExprOp : std::uint8_t {
  integer,
  real,
  symbol,
  add,
  sub,
  mul,
  min,
  max,
  pow,
  floordiv,
  mod,
  truediv,
  bit_and,
  bit_or,
  bit_xor,
  eq,
  ne,
  lt,
  le,
  logical_and,
  logical_or,
  logical_not,
  select,
  abs,
  to_float,
  floor,
  ceil,
  trunc,
  round,
  sqrt,
  log,
  log2,
  exp,
  sin,
  cos,
  tan,
  tanh,
  log10,
  log1p,
  expm1,
  asin,
  acos,
  atan,
  sinh,
  cosh,
  erf,
  atan2,
  copysign,
  round_digits,
};

/// An op's name in the format.
std::string_view name_of(ExprOp op);
std::optional<ExprOp> expr_op_from_name(std::string_view name);
/// How many of a node's operands are expressions: none for literals and symbols.
int arity_of(ExprOp op);

struct Expr {
  ExprOp op = ExprOp::integer;
  bool is_float = false;            ///< the type of the value, which is known at load
  bool float_operands = false;      ///< some operand is a double
  std::array<ExprId, 3> operands{}; ///< those past the op's arity repeat the first
  std::int64_t literal = 0;         ///< an integer, the bits of a double, or a symbol's index
  std::uint64_t symbols = 0;        ///< symbol_bit() of each symbol that the value depends on; 0 for a constant
};

/// Symbols from 63 on share a bit, so a test against Expr::symbols may see a dependency too many, never one too few.
constexpr std::uint64_t symbol_bit(std::size_t symbol) { return std::uint64_t{1} << (symbol < 63 ? symbol : 63); }

/// A variant's expressions. It is well typed by construction: each `add` throws Fault::package for an operand that is
/// not an earlier node, or of a type that the op does not take.
class Exprs {
public:
  ExprId add_integer(std::int64_t value);
  ExprId add_real(double value);
  ExprId add_symbol(std::uint32_t symbol, bool is_float);
  ExprId add(ExprOp op, std::span<const ExprId> operands);

  [[nodiscard]] std::size_t size() const { return nodes_.size(); }
  [[nodiscard]] const Expr& operator[](ExprId id) const { return nodes_[id]; }
  [[nodiscard]] std::span<const Expr> nodes() const { return nodes_; }
  /// The value of an integer literal.
  [[nodiscard]] std::optional<std::int64_t> literal(ExprId id) const;

private:
  ExprId push(const Expr& node);

  std::vector<Expr> nodes_;
};

/// The values of a variant's expressions for one call: set symbols, update(), then read. Only the constructor
/// allocates. Not thread-safe: keep one for each context. `exprs` must outlive it and stay where it is.
///
/// A symbol that was never set is invalid, and so is all that depends on it.
class Values {
public:
  Values(const Exprs& exprs, std::size_t symbol_count);

  void set_symbol(std::size_t symbol, std::int64_t value) { assign(symbol, {value, true}); }
  /// For a symbol with `is_float`, and only for those.
  void set_float_symbol(std::size_t symbol, double value) { set_symbol(symbol, std::bit_cast<std::int64_t>(value)); }
  void clear_symbol(std::size_t symbol) { assign(symbol, {}); }
  /// An integer symbol's value, or the bits of a float symbol's.
  [[nodiscard]] std::int64_t symbol(std::size_t symbol) const { return symbols_[symbol].bits; }

  /// Recomputes what depends on the symbols that changed, and returns their symbol_bit()s: 0, at no cost, when every
  /// symbol kept its value. Never throws.
  std::uint64_t update() { return changed_ == 0 ? 0 : recompute(); }

  [[nodiscard]] bool valid(ExprId id) const { return slots_[id].valid; }
  [[nodiscard]] bool is_float(ExprId id) const { return (*exprs_)[id].is_float; }

  // These throw Fault::input for an invalid value.

  /// For an expression of integer type, which the verifier has checked of sizes, offsets, grids and conditions.
  [[nodiscard]] std::int64_t integer(ExprId id) const {
    if (!slots_[id].valid) [[unlikely]] {
      fail_invalid(id);
    }
    return slots_[id].bits;
  }
  [[nodiscard]] bool holds(ExprId id) const { return integer(id) != 0; }
  /// For an expression of either type.
  [[nodiscard]] double real(ExprId id) const {
    const std::int64_t bits = integer(id);
    return is_float(id) ? std::bit_cast<double>(bits) : static_cast<double>(bits);
  }

private:
  struct Slot {
    std::int64_t bits = 0;
    bool valid = false;
  };

  void assign(std::size_t symbol, Slot slot) {
    if (symbols_[symbol].bits != slot.bits || symbols_[symbol].valid != slot.valid) {
      symbols_[symbol] = slot;
      changed_ |= symbol_bit(symbol);
    }
  }
  std::uint64_t recompute();
  [[nodiscard]] Slot compute(const Expr& node) const;
  [[nodiscard]] Slot compute_rare(const Expr& node) const;
  [[noreturn]] void fail_invalid(ExprId id) const;

  const Exprs* exprs_;
  std::vector<Slot> slots_;
  std::vector<Slot> symbols_;
  std::vector<ExprId> varying_; ///< the nodes that depend on a symbol
  std::uint64_t changed_ = 0;
};

} // namespace ingot
