#include "compiler/codegen/operators.hpp"

#include <cmath>
#include <iomanip>

#include "base/error.hpp"

namespace ingot::compiler {
namespace {

std::string_view infix_of(Op op) {
  static const std::map<Op, std::string_view> kInfix{
      {Op::add, "+"},    {Op::sub, "-"},     {Op::mul, "*"},  {Op::div, "//"}, {Op::rem, "%"},
      {Op::eq, "=="},    {Op::ne, "!="},     {Op::lt, "<"},   {Op::le, "<="},  {Op::bit_and, "&"},
      {Op::bit_or, "|"}, {Op::bit_xor, "^"}, {Op::shl, "<<"}, {Op::shr, ">>"}, {Op::quick_div, "/"}};
  return kInfix.at(op);
}

std::string call(std::string_view function, std::span<const std::string> names) {
  std::string text(function);
  for (const std::string& name : names) {
    text += (&name == names.data() ? "(" : ", ") + name;
  }
  return text + ')';
}

} // namespace

std::string type_text(DType dtype) {
  if (size_of(dtype) == 1 && is_floating(dtype)) {
    return dtype == DType::float8_e5m2 ? "tl.float8e5" : "tl.float8e4nv";
  }
  return dtype == DType::boolean ? "tl.int1" : concat("tl.", dtype);
}

std::string constant_text(const Scalar& value) {
  // Triton makes 0.0 of -0.0, and has no literals for the rest.
  const bool plain =
      !is_floating(value.dtype) || (size_of(value.dtype) >= 4 && (std::isnormal(value.real()) || value.bits == 0));
  return plain ? concat("tl.full([], ", value, ", ", type_text(value.dtype), ')')
               : concat("tl.full([], 0x", std::hex, value.bits, std::dec, ", tl.uint", 8 * size_of(value.dtype),
                        ").to(", type_text(value.dtype), ", bitcast=True)");
}

std::string operator_text(const Term& term, DType operand, std::span<const std::string> names) {
  const bool real = is_floating(operand);
  switch (term.op) {
  case Op::cast: {
    // Without the sum, MLIR would merge this cast with one to a narrower float, and round once where eager rounds
    // twice.
    const bool rounds = !real && is_floating(term.dtype) && size_of(operand) >= size_of(term.dtype);
    return concat(names[0], ".to(", type_text(term.dtype), rounds ? ") + 0.0" : ")");
  }
  case Op::bitcast:
    return concat(names[0], ".to(", type_text(term.dtype), ", bitcast=True)");
  case Op::select:
    return call("tl.where", names);
  case Op::min:
  case Op::max:
  case Op::logaddexp:
    return call(combiner_text(term.op), names);
  case Op::neg:
    // Triton's minus subtracts from 0, which leaves 0.0 as it is.
    return real ? names[0] + " * -1.0" : "-" + names[0];
  case Op::abs:
    return call("tl.abs", names);
  case Op::sqrt:
    return call(operand == DType::float32 ? "tl.sqrt_rn" : "tl.sqrt", names);
  case Op::fma:
    return call("tl.fma", names);
  case Op::random:
    return call("random_bits", names);
  case Op::call:
    // AMD's library has this function only under its other name.
    return call(concat("libdevice.", term.function->name == "rint" ? "nearbyint" : term.function->name), names);
  default:
    break;
  }
  if (real && (term.op == Op::rem || (term.op == Op::div && operand == DType::float32))) {
    return call(term.op == Op::rem ? "libdevice.fmod" : "tl.div_rn", names);
  }
  return concat(names[0], ' ', infix_of(real && term.op == Op::div ? Op::quick_div : term.op), ' ', names[1]);
}

std::string combiner_text(Op op) {
  return op == Op::min ? "minimum" : op == Op::max ? "maximum" : std::string(info_of(op).name);
}

std::string string_text(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool plain = byte >= ' ' && byte != 0x7f && letter != '"' && letter != '\\';
    quoted += plain ? std::string(1, letter) : concat("\\x", std::hex, std::setfill('0'), std::setw(2), +byte);
  }
  return quoted + '"';
}

} // namespace ingot::compiler
