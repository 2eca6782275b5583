// Lowers a kernel's parameters and its control flow.
#include "device/cpu/tile/lower/lowering.hpp"
#include "device/cpu/tile/lower/numbers.hpp"

namespace ingot::tile {

Lowering::Lowering(const Kernel& kernel)
    : kernel_(kernel), tiles_(kernel.values.size()), makers_(kernel.values.size()), epochs_(kernel.values.size()),
      rigid_(kernel.values.size()) {}

Executable Lowering::lower(Kernel kernel) {
  Lowering lowering(kernel);
  Builder& builder = lowering.builder_;
  Executable executable;
  for (const uint32_t parameter : kernel.parameters) {
    const Element element = kernel.values[parameter].element;
    const bool wide = width(element) == 64;
    const uint64_t index = executable.params.size();
    const Value bits = builder.emit(Builder::node(Node::Kind::pure, argument_routine(wide), index), {.wide = wide}, {});
    lowering.tiles_[parameter] = {from_bits(builder, bits, element), builder.constant(index, false)};
    executable.params.emplace_back(name_of(element));
  }
  std::vector<const Instruction*> enclosing{nullptr};
  lowering.survey(kernel.body, enclosing);
  lowering.targets_.push_back({builder.new_label()});
  lowering.body(kernel.body);
  builder.place(lowering.targets_.back().label);
  assemble(builder.finish(), executable);
  executable.strings = std::move(kernel.strings);
  return executable;
}

void Lowering::survey(const std::vector<Instruction>& instructions, std::vector<const Instruction*>& enclosing) {
  for (const Instruction& at : instructions) {
    for (const uint32_t value : at.results) {
      makers_[value] = &at;
    }
    if (at.opcode == Opcode::when) {
      survey(at.body, enclosing);
    } else if (at.opcode == Opcode::block || at.opcode == Opcode::loop) {
      for (const uint32_t value : at.parameters) {
        rigid_[value] = type(value).element == Element::ptr;
      }
      enclosing.push_back(&at);
      survey(at.body, enclosing);
      enclosing.pop_back();
    } else if (at.opcode == Opcode::jump) {
      const Instruction* target = enclosing[enclosing.size() - 1 - at.immediates[0]];
      for (size_t index = 0; target != nullptr && index < target->parameters.size(); ++index) {
        const uint32_t parameter = target->parameters[index];
        rigid_[parameter] = rigid_[parameter] && only_shifts(at.operands[index], parameter);
      }
    }
  }
}

/// Whether `value` is `start` plus a few offsets, each of which is the same for all of its elements.
bool Lowering::only_shifts(uint32_t value, uint32_t start) const {
  const auto made_by = [&](uint32_t made, Opcode opcode) {
    return makers_[made] != nullptr && makers_[made]->opcode == opcode;
  };
  for (int offsets = 0; offsets < 8 && made_by(value, Opcode::offset); ++offsets) {
    const uint32_t distance = makers_[value]->operands[1];
    const bool splat = made_by(distance, Opcode::broadcast) && shape(*makers_[distance], 0).mask() == 0;
    if (!splat && !made_by(distance, Opcode::constant) && type(distance).shape.mask() != 0) {
      return false;
    }
    value = makers_[value]->operands[0];
  }
  return value == start;
}

void Lowering::body(const std::vector<Instruction>& instructions) {
  const size_t mark = builder_.enter_branch();
  for (const Instruction& at : instructions) {
    if (at.opcode == Opcode::block) {
      block(at);
    } else if (at.opcode == Opcode::loop) {
      loop(at);
    } else if (at.opcode == Opcode::when) {
      when(at);
    } else if (at.opcode == Opcode::jump) {
      const Target& target = targets_[targets_.size() - 1 - at.immediates[0]];
      pass(target.values, at.operands);
      builder_.jump(target.is_loop ? Flow::repeat : Flow::jump, target.label);
    } else {
      compute(at);
    }
  }
  builder_.leave_branch(mark);
}

void Lowering::nested(const Instruction& at, const Target& target) {
  targets_.push_back(target);
  body(at.body);
  targets_.pop_back();
}

void Lowering::declare(uint32_t value) {
  const Type& declared = type(value);
  const Value numbers = builder_.variable(declared.shape.mask(), width(declared.element) == 64);
  tiles_[value] =
      declared.element == Element::ptr ? pointers_at(builder_, numbers, builder_.variable(0, false)) : Tile{numbers};
}

void Lowering::pass(std::span<const uint32_t> to, std::span<const uint32_t> from) {
  std::vector<Value> variables;
  std::vector<Value> values;
  for (size_t index = 0; index < to.size(); ++index) {
    const Tile& variable = tiles_[to[index]];
    const Tile& value = tiles_[from[index]];
    if (type(to[index]).element != Element::ptr || rigid_[to[index]]) {
      variables.push_back(variable.value);
      values.push_back(value.value);
    } else {
      variables.insert(variables.end(),
                       {variable.origin, variable.terms.empty() ? variable.value : variable.terms[0].index});
      values.insert(values.end(), {value.origin, addresses(builder_, value)});
    }
  }
  builder_.assign(variables, values);
}

void Lowering::block(const Instruction& at) {
  for (const uint32_t value : at.results) {
    declare(value);
  }
  const uint32_t end = builder_.new_label();
  nested(at, {end, false, at.results});
  builder_.place(end);
}

void Lowering::loop(const Instruction& at) {
  builder_.enter_loop();
  for (size_t index = 0; index < at.parameters.size(); ++index) {
    const uint32_t parameter = at.parameters[index];
    if (rigid_[parameter]) {
      tiles_[parameter] = operand(at, index);
      tiles_[parameter].value = builder_.variable(0, true);
    } else {
      declare(parameter);
    }
  }
  pass(at.parameters, at.operands);
  const uint32_t start = builder_.new_label();
  builder_.place(start);
  nested(at, {start, true, at.parameters});
  builder_.leave_loop();
}

void Lowering::when(const Instruction& at) {
  const uint32_t end = builder_.new_label();
  builder_.jump(Flow::jump_unless, end, std::array{operand(at, 0).value});
  body(at.body);
  builder_.place(end);
}

} // namespace ingot::tile
