// Lowers the instructions that are neither control flow nor products.
#include "base/error.hpp"
#include "device/cpu/tile/lower/lowering.hpp"
#include "device/cpu/tile/lower/numbers.hpp"
#include "device/cpu/tile/lower/rearrange.hpp"

namespace ingot::tile {

std::vector<Tile> Lowering::operands(const Instruction& at) const {
  std::vector<Tile> all;
  all.reserve(at.operands.size());
  for (const uint32_t value : at.operands) {
    all.push_back(tiles_[value]);
  }
  return all;
}

Access Lowering::access(const Instruction& at) const {
  const auto operation = at.opcode == Opcode::atomic ? static_cast<Atomic>(at.immediates[0]) : Atomic::exchange;
  return {.element = type(at.operands[2]).element, .operation = operation, .source = kernel_.strings[at.source]};
}

void Lowering::compute(const Instruction& at) {
  if (at.opcode == Opcode::store) {
    store(builder_, access(at), shape(at, 0), operands(at));
  } else if (at.opcode == Opcode::reduce || at.opcode == Opcode::scan) {
    combine(at);
  } else if (at.opcode == Opcode::assertion || at.opcode == Opcode::print) {
    message(at);
  } else {
    tiles_[at.results[0]] = result(at);
  }
}

Tile Lowering::result(const Instruction& at) {
  const Type& out = type(at.results[0]);
  const uint64_t first = at.immediates.empty() ? 0 : at.immediates[0];
  switch (at.opcode) {
  case Opcode::constant:
    return {from_bits(builder_, builder_.constant(first, width(out.element) == 64), out.element)};
  case Opcode::iota:
    return {builder_.iota(out.shape.mask())};
  case Opcode::program_id:
    return {builder_.emit(Builder::node(Node::Kind::read, program_id_routine(), first), {}, {})};
  case Opcode::program_count:
    return {builder_.emit(Builder::node(Node::Kind::pure, program_count_routine(), first), {}, {})};
  case Opcode::map:
    return map(at);
  case Opcode::convert:
    return convert(at);
  case Opcode::reshape:
    return operand(at, 0);
  case Opcode::broadcast:
    return view(builder_, operand(at, 0), broadcast_view(shape(at, 0), out.shape));
  case Opcode::transpose:
    return view(builder_, operand(at, 0), transpose_view(shape(at, 0), out.shape, at.immediates));
  case Opcode::join:
    return {join(builder_, operand(at, 0).value, operand(at, 1).value)};
  case Opcode::split:
    return view(builder_, operand(at, 0), slice_view(shape(at, 0), out.shape.rank, static_cast<uint32_t>(first)));
  case Opcode::offset:
    return add_offset(builder_, operand(at, 0), {operand(at, 1).value, first, operand(at, 1).addends});
  case Opcode::load:
    epochs_[at.results[0]] = builder_.epoch();
    return load(builder_, access(at), out.shape, operands(at), first != 0);
  case Opcode::atomic:
    return {atomic(builder_, access(at), out.shape, operands(at))};
  case Opcode::dot:
    return {dot(at)};
  case Opcode::gather:
    return {
        gather(builder_, operand(at, 0).value, shape(at, 0), operand(at, 1).value, out.shape, static_cast<int>(first))};
  case Opcode::histogram:
    return {builder_.emit(Builder::node(Node::Kind::pure, histogram_routine(), uint64_t{shape(at, 0).mask()} + 1),
                          {.varying = out.shape.mask()}, std::array{dense(at, 0)})};
  default:
    fail(Fault::internal, "tile executor: opcode ", static_cast<int>(at.opcode), " has no single result");
  }
}

Tile Lowering::map(const Instruction& at) {
  const std::string& function = kernel_.strings[at.immediates[0]];
  const Element element = type(at.operands.back()).element;
  if (function == "and" && element == Element::i1) {
    return conjoin(builder_, operand(at, 0), operand(at, 1));
  }
  if ((function == "add" || function == "sub") && (element == Element::i32 || element == Element::i64)) {
    return add(builder_, function, element, operand(at, 0), operand(at, 1));
  }
  if (function != "select") {
    std::vector<Value> values;
    values.reserve(at.operands.size());
    for (const uint32_t value : at.operands) {
      values.push_back(tiles_[value].value);
    }
    return {apply(builder_, function, element, values)};
  }
  const Value& condition = operand(at, 0).value;
  const Tile& a = operand(at, 1);
  const Tile& b = operand(at, 2);
  // A ReLU or a clamp then takes one pass.
  if (const Instruction* test = makers_[at.operands[0]];
      element == Element::f32 && test != nullptr && test->opcode == Opcode::map &&
      kernel_.strings[test->immediates[0]] == "lt" && type(test->operands[0]).element == element) {
    const Value& less = operand(*test, 0).value;
    const Value& more = operand(*test, 1).value;
    if ((a.value == less && b.value == more) || (a.value == more && b.value == less)) {
      return {builder_.lanewise(pick_routine(a.value == less), false, {a.value, b.value})};
    }
  }
  if (element != Element::ptr) {
    return {builder_.select(condition, a.value, b.value)};
  }
  // A tile has one origin, so one that mixes two arguments may touch any.
  const Value origin =
      condition.varying == 0
          ? builder_.select(condition, a.origin, b.origin)
          : builder_.select(apply(builder_, "eq", Element::i32, {a.origin, b.origin}), a.origin, any_origin(builder_));
  return pointers_at(builder_, builder_.select(condition, addresses(builder_, a), addresses(builder_, b)), origin);
}

Tile Lowering::convert(const Instruction& at) {
  const Element from = type(at.operands[0]).element;
  const Element to = type(at.results[0]).element;
  if (to == Element::ptr) {
    return from == Element::ptr ? operand(at, 0) : pointers_at(builder_, operand(at, 0).value, any_origin(builder_));
  }
  if (from == Element::ptr) {
    return {addresses(builder_, operand(at, 0))};
  }
  const auto kind = static_cast<Conversion>(at.immediates[0]);
  const bool is_same_number = kind == Conversion::as_signed && is_loaded_within(operand(at, 0), to);
  return {.value = tile::convert(builder_, operand(at, 0).value, from, to, kind),
          .source = is_same_number ? operand(at, 0).source : nullptr};
}

void Lowering::combine(const Instruction& at) {
  const Combiner combiner = [&](const std::vector<Value>& earlier, const std::vector<Value>& later) {
    for (size_t index = 0; index < earlier.size(); ++index) {
      tiles_[at.parameters[index]] = {earlier[index]};
      tiles_[at.parameters[earlier.size() + index]] = {later[index]};
    }
    for (const Instruction& inner : std::span(at.body).first(at.body.size() - 1)) {
      compute(inner);
    }
    std::vector<Value> results;
    for (const uint32_t value : at.body.back().operands) {
      results.push_back(tiles_[value].value);
    }
    return results;
  };
  std::vector<Value> values;
  values.reserve(at.operands.size());
  for (const uint32_t value : at.operands) {
    values.push_back(tiles_[value].value);
  }
  const auto axis = static_cast<int>(at.immediates[0]);
  values = at.opcode == Opcode::reduce ? reduce(builder_, values, shape(at, 0), axis, combiner)
                                       : scan(builder_, values, shape(at, 0), axis, at.immediates[1] != 0, combiner);
  for (size_t index = 0; index < values.size(); ++index) {
    tiles_[at.results[index]] = {values[index]};
  }
}

void Lowering::message(const Instruction& at) {
  Message message{kernel_.strings[at.immediates[0]], kernel_.strings[at.source]};
  if (at.opcode == Opcode::assertion) {
    const Value& condition = operand(at, 0).value;
    builder_.emit(Builder::node(Node::Kind::write, assert_routine(), message), condition, std::array{condition});
    return;
  }
  message.notation = static_cast<Notation>(at.immediates[1]);
  message.has_value = !at.operands.empty();
  std::vector<Value> inputs;
  if (message.has_value) {
    message.shape = shape(at, 0);
    message.element = type(at.operands[0]).element;
    const auto sign = message.notation == Notation::decimal ? Conversion::as_signed : Conversion::as_unsigned;
    const Element printed = is_float(message.element) ? Element::f64 : Element::i64;
    inputs.push_back(tile::convert(builder_, dense(at, 0), message.element, printed, sign));
  }
  builder_.emit(Builder::node(Node::Kind::write, print_routine(), message), {}, inputs);
}

} // namespace ingot::tile
