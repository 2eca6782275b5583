#include "device/cpu/tile/lower/builder.hpp"

#include <algorithm>
#include <iterator>

#include "base/error.hpp"
#include "device/cpu/tile/routines/routines.hpp"

namespace ingot::tile {
namespace {

constexpr size_t max_nodes = size_t{1} << 19;

uint32_t item_bytes(const Value& value) { return value.wide ? 8 : 4; }

/// How many elements apart two of a value's elements lie when their indices differ in `bit`.
uint32_t stride(const Value& value, int bit) {
  return bit >= 0 && ((value.varying >> bit) & 1) != 0 ? 1U << std::popcount(value.varying & ((1U << bit) - 1)) : 0;
}

uint32_t lowest_bits(uint32_t mask, int count) {
  uint32_t rest = mask;
  for (int taken = 0; taken < count; ++taken) {
    rest &= rest - 1;
  }
  return mask ^ rest;
}

} // namespace

View View::pin(uint32_t pinned, uint32_t fixed) {
  View view{{}, fixed};
  for (int bit = 0; bit < max_index_bits; ++bit) {
    view.source[bit] = ((pinned >> bit) & 1) != 0 ? -1 : bit;
  }
  return view;
}

Builder::Builder() : levels_(2) {
  code_.program_label = new_label();
  place(code_.program_label);
}

Value Builder::fresh(Value shape, size_t level) {
  shape.reg = static_cast<uint32_t>(level_of_.size());
  shape.offset = 0;
  level_of_.push_back(level);
  code_.register_bytes.push_back(std::max(shape.count(), lanes) * item_bytes(shape));
  return shape;
}

void Builder::append(Node node, size_t level) {
  if (++nodes_ > max_nodes) {
    fail(Fault::package, "loading a tile program: it takes more than ", max_nodes, " steps");
  }
  epoch_ += node.kind == Node::Kind::pure || node.kind == Node::Kind::read ? 0 : 1;
  node.cost += 10 + node.step.count / 8;
  levels_[level].push_back(std::move(node));
}

Value Builder::emit(Node node, Value result, std::span<const Value> inputs) {
  for (const Value& input : inputs) {
    node.in.push_back({input.reg, {input.offset}});
  }
  // No pure routine can fail, so it is safe to run one before a loop that would not have reached it.
  size_t level = node.kind == Node::Kind::pure ? 0 : levels_.size() - 1;
  for (const Use& use : node.in) {
    level = std::max(level, level_of_[use.reg]);
  }
  if (node.kind != Node::Kind::write) {
    result = fresh(result, level);
    node.out = result.reg;
  }
  node.step.count = result.count();
  append(std::move(node), level);
  return result;
}

Value Builder::constant(uint64_t bits, bool wide) {
  const auto [entry, added] = constants_.try_emplace({bits, wide});
  if (added) {
    entry->second = emit(node(Node::Kind::pure, constant_routine(wide), bits), {.wide = wide}, {});
  }
  return entry->second;
}

Value Builder::iota(uint32_t varying) { return emit({Node::Kind::pure, {iota_routine()}}, {.varying = varying}, {}); }

Value Builder::view(const Value& value, const View& view, uint32_t dense) {
  Value result = value;
  result.varying = 0;
  std::vector<uint32_t> strides;
  bool in_order = true;
  for (int bit = 0; bit < max_index_bits; ++bit) {
    result.offset += ((view.fixed >> bit) & 1) * stride(value, bit) * item_bytes(value);
    const uint32_t distance = stride(value, view.source[bit]);
    if (distance != 0 || ((dense >> bit) & 1) != 0) {
      in_order = in_order && distance == 1U << strides.size();
      result.varying |= 1U << bit;
      strides.push_back(distance);
    }
  }
  // A single element has to fill its lanes.
  if (in_order && (result.varying != 0 || value.varying == 0)) {
    return result;
  }
  Key key{result.reg, result.offset, strides};
  if (const auto found = shuffles_.find(key); found != shuffles_.end()) {
    return {found->second, 0, result.varying, result.wide};
  }
  const Shuffle shuffle(strides);
  result = emit(node(Node::Kind::pure, shuffle.routine(value.wide), shuffle), result, std::array{result});
  shuffles_.emplace(key, result.reg);
  remembered_.push_back(std::move(key));
  return result;
}

// A routine can follow an operand that has the result's lane bits and one run of its other bits. That covers a row
// and a column of a matrix, so neither is ever expanded to the whole.
Use Builder::lane_use(const Value& operand, uint32_t varying) {
  if (operand.varying == 0) {
    return {operand.reg, {operand.offset}};
  }
  const uint32_t lane_mask = lowest_bits(varying, lane_bits);
  const uint32_t upper = operand.varying & ~lane_mask;
  const uint32_t run = upper == 0 ? 0 : varying & (2 * std::bit_floor(upper) - (upper & -upper));
  const Value dense = expand(operand, lane_mask | run);
  const uint32_t skipped = run == 0 ? 0 : std::popcount(varying & ~lane_mask & ((run & -run) - 1));
  return {dense.reg, {dense.offset, skipped, (dense.count() - 1) & ~(lanes - 1)}};
}

Value Builder::lanewise(Routine routine, bool wide, std::span<const Value> operands) {
  Value result{.wide = wide};
  for (const Value& operand : operands) {
    result.varying |= operand.varying;
  }
  Node made{Node::Kind::pure, {routine}};
  for (const Value& operand : operands) {
    add_operand(made, operand, result);
  }
  return emit(std::move(made), result, {});
}

void Builder::add_operand(Node& node, const Value& operand, const Value& result) {
  if (operand.varying == result.varying && operand.wide == result.wide) {
    node.overwritable |= 1U << node.in.size();
  }
  node.in.push_back(lane_use(operand, result.varying));
}

Value Builder::select(const Value& condition, const Value& then, const Value& otherwise) {
  const Value result{.varying = condition.varying | then.varying | otherwise.varying};
  const int run_bits = std::popcount(result.varying & ~condition.varying);
  if (then.wide || run_bits <= lane_bits || (lowest_bits(result.varying, run_bits) & condition.varying) != 0) {
    return lanewise(select_routine(then.wide), then.wide, {condition, then, otherwise});
  }
  Node made = node(Node::Kind::pure, select_runs_routine(), uint64_t{1} << run_bits);
  made.in.push_back({condition.reg, {condition.offset}});
  add_operand(made, then, result);
  add_operand(made, otherwise, result);
  return emit(std::move(made), result, {});
}

Value Builder::variable(uint32_t varying, bool wide) {
  return fresh({.varying = varying, .wide = wide}, levels_.size() - 1);
}

void Builder::copy(const Value& to, const Value& from) {
  Node made{Node::Kind::copy, {copy_routine(to.wide)}, to.reg, {{from.reg, {from.offset}}}};
  made.step.count = to.count();
  append(std::move(made), levels_.size() - 1);
}

void Builder::assign(std::span<const Value> variables, std::span<const Value> values) {
  std::vector<uint32_t> written;
  std::ranges::transform(variables, std::back_inserter(written), &Value::reg);
  std::ranges::sort(written);
  std::vector<Value> sources;
  for (size_t index = 0; index < values.size(); ++index) {
    sources.push_back(expand(values[index], variables[index].varying));
    if (sources.back().reg != variables[index].reg && std::ranges::binary_search(written, sources.back().reg)) {
      const Value saved = variable(variables[index].varying, variables[index].wide);
      copy(saved, sources.back());
      sources.back() = saved;
    }
  }
  for (size_t index = 0; index < values.size(); ++index) {
    if (sources[index].reg != variables[index].reg) {
      copy(variables[index], sources[index]);
    }
  }
}

void Builder::place(uint32_t label) { append({Node::Kind::label, {.target = label}}, levels_.size() - 1); }

void Builder::jump(Flow flow, uint32_t label, std::span<const Value> condition) {
  Node made{Node::Kind::jump, {.flow = flow, .target = label}};
  for (const Value& value : condition) {
    made.in.push_back({value.reg, {value.offset}});
  }
  append(std::move(made), levels_.size() - 1);
}

void Builder::leave_loop() {
  std::vector<Node> inner = std::move(levels_.back());
  levels_.pop_back();
  std::ranges::move(inner, std::back_inserter(levels_.back()));
}

void Builder::leave_branch(size_t mark) {
  for (; remembered_.size() > mark; remembered_.pop_back()) {
    shuffles_.erase(remembered_.back());
  }
}

Code Builder::finish() {
  leave_loop();
  code_.nodes = std::move(levels_.front());
  return std::move(code_);
}

} // namespace ingot::tile
