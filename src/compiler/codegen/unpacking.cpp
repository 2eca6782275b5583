#include "compiler/codegen/unpacking.hpp"

namespace ingot::compiler {
namespace {

constexpr std::uint64_t kNibble = 15;

TermId before_cast(const Body& body, TermId id) {
  const Term& term = body.terms[id];
  return term.op == Op::cast && body.terms[term.operands[0]].dtype != DType::boolean ? term.operands[0] : id;
}

/// Empty unless the term is such a sum, with one shift for a whole tile.
std::vector<TermId> nibble_parts(const Body& body, const Term& sum) {
  if (sum.op != Op::fma || sum.dtype != DType::float32) {
    return {};
  }
  const auto narrow = [&](TermId id) {
    return size_of(body.terms[before_cast(body, id)].dtype) == 2 ? before_cast(body, id) : id;
  };
  for (const int side : {0, 1}) {
    const Term& code = body.terms[before_cast(body, sum.operands[side])];
    if (code.op != Op::bit_and || code.dtype != DType::int32) {
      continue;
    }
    const Term& shifted = body.terms[code.operands[0]];
    const Term& mask = body.terms[code.operands[1]];
    if (mask.kind == Term::Kind::constant && mask.bits == kNibble && shifted.op == Op::shr &&
        (body.terms[shifted.operands[1]].varies & ~(1U << kTap)) == 0) {
      return {shifted.operands[0], shifted.operands[1], narrow(sum.operands[1 - side]), narrow(sum.operands[2])};
    }
  }
  return {};
}

} // namespace

std::vector<TermId> packed_parts(const Body& body, const Node& node, DType dtype, std::size_t factor) {
  const TermId given = body.factors[factor];
  if (node.op != Op::matmul || factor == 0 || size_of(dtype) == 1 || dtype == DType::float64) {
    return {given};
  }
  const TermId wide = body.terms[before_cast(body, given)].dtype == DType::float32 ? before_cast(body, given) : given;
  if (std::vector<TermId> parts = nibble_parts(body, body.terms[wide]); !parts.empty()) {
    return parts;
  }
  return {size_of(body.terms[before_cast(body, wide)].dtype) == 1 ? before_cast(body, wide) : wide};
}

} // namespace ingot::compiler
