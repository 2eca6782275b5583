#include <algorithm>
#include <map>
#include <set>

#include "compiler/ir/builder.hpp"
#include "compiler/ir/heavy.hpp"
#include "compiler/ir/layout.hpp"
#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

bool has_memory(const Node& node) {
  return node.op != Op::empty && node.op != Op::constant && node.op != Op::real && node.op != Op::index;
}

class Layouts {
public:
  explicit Layouts(const Program& program) : old_(program), users_(program.users()) {}

  Value rewrite(Builder& builder, Node node, Value old) {
    if (node.op == Op::step) {
      for (std::size_t index = 0; index < node.operands.size(); ++index) {
        Value& operand = node.operands[index];
        const bool written = std::ranges::count(node.axes, index) > 0;
        operand = filling(builder, operand, row_major(builder[operand].shape.size()), written);
      }
    } else if (node.op == Op::scatter) {
      node.operands[0] = filling(builder, node.operands[0], builder[node.operands[0]].order, true);
    } else if (node.op == Op::matmul || node.op == Op::convolution) {
      for (std::size_t index = 0; index < 2; ++index) {
        if (!is_prologue(old_, old_[old], index)) {
          node.operands[index] = factor(builder, node, node.operands[index], old_[old].operands[index]);
        }
      }
    }
    return builder.add(std::move(node));
  }

  /// Each result needs memory that no other has, and an input is no result's memory but its own.
  static void finish(Builder& builder) {
    std::set<Value> taken;
    const auto place = [&](Value& value, int input) {
      const Order order = row_major(builder[value].shape.size());
      const Node& holder = builder[builder.program.holder(value)];
      const bool free = has_memory(holder) && (holder.op != Op::input || holder.number == input);
      if (!free || !fills_holder(builder.program, value, order) ||
          !taken.insert(builder.program.holder(value)).second) {
        builder.source = builder[value].source;
        value = copy(builder, value, order);
      }
    };
    for (auto& [input, value] : builder.program.writes) {
      place(value, input);
    }
    for (Value& value : builder.program.outputs) {
      place(value, -1);
    }
  }

private:
  static Value copy(Builder& builder, Value value, Order order) {
    const Node& node = builder[value];
    return builder.add(
        {.op = Op::copy, .dtype = node.dtype, .shape = node.shape, .operands = {value}, .order = std::move(order)});
  }

  Value shared_copy(Builder& builder, Value value, const Order& order) {
    const auto [known, fresh] = copies_.try_emplace({value, order});
    return fresh ? known->second = copy(builder, value, order) : known->second;
  }

  Value filling(Builder& builder, Value value, const Order& order, bool written) {
    if (has_memory(builder[value]) && fills_holder(builder.program, value, order)) {
      return value;
    }
    return written ? copy(builder, value, order) : shared_copy(builder, value, order);
  }

  /// A matmul takes any strides, and a convolution any that keep its channels together. But a part of a value that
  /// nothing else needs is computed alone.
  Value factor(Builder& builder, const Node& node, Value value, Value old) {
    const Shape shape = builder[value].shape;
    const Node& holder = builder[builder.program.holder(value)];
    const bool computed = is_elementwise(holder.op) || holder.op == Op::pad || holder.op == Op::gather;
    const bool part = count_of(shape).hint() < count_of(holder.shape).hint();
    const bool alone = computed && part && users_[old_.holder(old)].size() == 1;
    const auto layout = has_memory(holder) && !alone ? strided(builder.program, value) : std::nullopt;
    if (node.op == Op::convolution) {
      const bool suits = layout && (layout->strides.back() == 1 || shape.back().hint() < kLeastChannels);
      return suits ? value : shared_copy(builder, value, row_major(shape.size()));
    }
    if (layout) {
      return value;
    }
    // The rows stay the innermost axis only if they are one run in memory. Those of a batch of images are not.
    const bool turned =
        builder[value].order.back() == 1 && !mentions(address_of(builder.program, value) - variables_of(shape)[1], 1);
    return shared_copy(builder, value, turned ? Order{0, 2, 1} : Order{0, 1, 2});
  }

  const Program& old_;
  std::vector<std::vector<Value>> users_;
  std::map<std::pair<Value, Order>, Value> copies_;
};

} // namespace

void choose_layouts(Program& program) {
  Layouts layouts(program);
  Builder builder = rebuild(program, std::bind_front(&Layouts::rewrite, &layouts));
  Layouts::finish(builder);
  program = std::move(builder.program);
}

} // namespace ingot::compiler
