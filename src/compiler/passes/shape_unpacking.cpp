// A matmul whose loader unpacks a quantised weight is bound by the instructions that it spends on each element.
#include <algorithm>

#include "compiler/ir/body.hpp"
#include "compiler/ir/builder.hpp"
#include "compiler/ir/heavy.hpp"
#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

// The tensor cores take no shorter a run of depth.
constexpr std::int64_t kLeastWords = 16;

bool follows(const Point& point, int variable) {
  bool found = false;
  for (const Index& index : point) {
    index.visit([&](const AtomRef& atom) { found |= atom->kind == Atom::Kind::variable && atom->id == variable; });
  }
  return found;
}

struct Element {
  Value value;
  Point at;
};

/// Looks through views, and through casts to a dtype that holds every byte's value.
Element origin_of(const Program& program, Element element) {
  const Node& node = program[element.value];
  if (node.op == Op::view) {
    return origin_of(program, {node.operands[0], substitute(node.at, element.at)});
  }
  const bool passes = node.op == Op::cast && is_floating(node.dtype) && size_of(node.dtype) > 1;
  return passes ? origin_of(program, {node.operands[0], element.at}) : element;
}

Value cast(Builder& builder, Value value, DType to) {
  return builder.add({.op = Op::cast, .dtype = to, .shape = builder[value].shape, .operands = {value}});
}

/// `x @ (codes * scale)` becomes `(x @ codes) * scale`, where the codes are bytes and each column has one scale.
std::optional<Value> with_scale_hoisted(Builder& builder, Node matmul) {
  const Shape right = builder[matmul.operands[1]].shape;
  const DType dtype = builder[matmul.operands[1]].dtype;
  const Element weight = origin_of(builder.program, {matmul.operands[1], variables_of(right)});
  const Node product = builder[weight.value];
  if (product.op != Op::mul || !is_floating(product.dtype) || product.dtype == DType::float64 || size_of(dtype) == 1) {
    return std::nullopt;
  }
  for (const int side : {0, 1}) {
    const Element codes = origin_of(builder.program, {product.operands[side], weight.at});
    const Value factor = product.operands[1 - side];
    const Element scale = origin_of(builder.program, {factor, weight.at});
    if (is_packed(builder[codes.value]) && size_of(builder[codes.value].dtype) == 1 && !follows(scale.at, 1)) {
      const Shape shape = matmul.shape;
      const Point result = variables_of(shape);
      const Value scales = builder.view(factor, shape, substitute(weight.at, Point{result[0], 0, result[2]}));
      const Value bytes = cast(builder, codes.value, dtype);
      matmul.operands[1] = builder.view(bytes, right, codes.at);
      return builder.elementwise(Op::mul, {builder.add(matmul), cast(builder, scales, matmul.dtype)});
    }
  }
  return std::nullopt;
}

bool loads_alike_for_each_tap(const Program& program, const Element& element) {
  const Node& node = program[element.value];
  if (node.op == Op::input) {
    return !follows({flatten(element.at, node.shape, node.order)}, kTap);
  }
  const Point at = node.op == Op::view ? substitute(node.at, element.at) : element.at;
  return std::ranges::all_of(node.operands,
                             [&](Value operand) { return loads_alike_for_each_tap(program, {operand, at}); });
}

/// How many equal parts of the depth lie in the same words, and so can share their loads.
int fields_of(const Program& program, Node matmul) {
  const std::int64_t depth = program[matmul.operands[1]].shape[1].constant().value_or(0);
  for (matmul.number = 8; matmul.number > 1; matmul.number /= 2) {
    if (depth % matmul.number == 0 && depth >= matmul.number * kLeastWords &&
        loads_alike_for_each_tap(program, {matmul.operands[1], reads_of(program, matmul)[1].at})) {
      return matmul.number;
    }
  }
  return 0;
}

} // namespace

void shape_unpacking(Program& program) {
  const auto rewrite = [&](Builder& builder, Node node, Value) {
    if (node.op != Op::matmul || !is_prologue(builder.program, node, 1)) {
      return builder.add(std::move(node));
    }
    if (const std::optional<Value> hoisted = with_scale_hoisted(builder, node)) {
      return *hoisted;
    }
    node.number = fields_of(builder.program, node);
    return builder.add(std::move(node));
  };
  if (std::ranges::any_of(program.nodes, is_packed)) {
    program = pruned(rebuild(program, rewrite).program);
  }
}

} // namespace ingot::compiler
