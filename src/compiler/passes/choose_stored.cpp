#include <algorithm>

#include "compiler/ir/body.hpp"
#include "compiler/ir/builder.hpp"
#include "compiler/ir/heavy.hpp"
#include "compiler/ir/layout.hpp"
#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

/// Of computing one element where it is read.
struct Cost {
  double work = 0;
  double loads = 0;
  double bytes = 0;  ///< that come from memory rather than from a cache
  double growth = 1; ///< how many times longer its maps make an index
  std::set<Value> reads;
  bool has_scores = false;     ///< only attention's kernel can compute it
  bool has_inline_sum = false; ///< to store it would bring back the kernel of a deferred norm
};

// Beyond these a value is stored: if several nodes need it, if one needs it many times over, and in any case.
constexpr double kSharedWork = 16;
constexpr double kSharedBytes = 1.5;
constexpr double kRepeatedWork = 40;
constexpr double kRepeatedLoads = 4;
constexpr double kMostWork = 600;
constexpr double kMostLoads = 40;
constexpr double kMostGrowth = 64;
// A pad masks the loads outside its box, but not the arithmetic. So much of that is stored for so small a box.
constexpr double kPaddedWork = 80;
constexpr double kNarrowBox = 1.0 / 8;

double likely_count(const Node& node) {
  double count = 1;
  for (const Index& size : node.shape) {
    count *= size.constant() ? static_cast<double>(*size.constant()) : std::max<double>(size.hint(), 2);
  }
  return std::max(count, 1.0);
}

double growth_of(const Node& node) { return 1 + operations_in(node.at); }

bool is_computed(const Node& node) { return is_elementwise(node.op) || node.op == Op::pad || node.op == Op::gather; }

class Chooser {
public:
  explicit Chooser(const Program& program)
      : old_(program), users_(program.users()), needed_(program.nodes.size()), demand_(program.nodes.size()),
        sharers_(program.nodes.size()), meeting_(program.nodes.size()), summed_inline_(program.nodes.size()) {
    for (const Value value : program.results()) {
      needed_[program.holder(value)] = true;
    }
    for (Value value = program.size() - 1; value >= 0; --value) {
      note_meeting(value);
      summed_inline_[value] =
          is_elementwise(program[value].op) && !needed_[value] && std::ranges::all_of(users_[value], [&](Value user) {
            return summed_inline_[user] || is_inline(program[user]);
          });
      note_operands(value);
    }
  }

  Value rewrite(Builder& builder, Node node, Value old) {
    if (node.op == Op::scatter) {
      stage_update(builder, node);
    }
    const Value value = add_in_its_order(builder, std::move(node));
    count_costs(builder.program);
    const Node& made = builder[value];
    const bool inlined = (summed_inline_[old] || costs_[value].has_inline_sum) && !needed_[old] &&
                         (is_elementwise(made.op) || is_inline(made));
    if (inlined || costs_[value].has_scores) {
      return value;
    }
    const bool lazy = is_computed(made) || made.op == Op::view || (made.operands.empty() && made.op != Op::input);
    if (!lazy || (is_computed(made) && (needed_[old] || is_worth_storing(old, costs_[value])))) {
      store(builder, value);
    }
    if (const auto overwriter = overwriters_.find(old); overwriter != overwriters_.end()) {
      ends_[value] = overwriter->second;
    }
    return outlives_its_source(builder, value, old) ? staged(builder, value) : value;
  }

private:
  /// Layouts are settled, and a staged operand could make another order the natural one.
  static Value add_in_its_order(Builder& builder, Node node) {
    const Value next = builder.program.size();
    Order order = node.order;
    const Value value = builder.add(std::move(node));
    if (value >= next) {
      builder.program.nodes[value].order = std::move(order);
    }
    return value;
  }

  /// Storing these would gain nothing over storing their operand.
  [[nodiscard]] bool is_transparent(const Node& node) const {
    return node.op == Op::view || (node.op == Op::cast && size_of(node.dtype) > size_of(old_[node.operands[0]].dtype));
  }

  /// Uses that meet again through elementwise ops alone, as in `where(x < 0, 0, x)`, share one computation.
  void note_meeting(Value value) {
    const std::vector<Value>& users = users_[value];
    const auto meets = [&](Value user) {
      return is_elementwise(old_[user].op) && meeting_[user] == meeting_[users[0]];
    };
    const bool one = !needed_[value] && !users.empty() && std::ranges::all_of(users, meets);
    meeting_[value] = one ? meeting_[users[0]] : value;
    if (one && users.size() > 1) {
      sharers_[value] = 1;
      demand_[value] = likely_count(old_[value]);
    }
  }

  void note_operands(Value value) {
    const Node& node = old_[value];
    const bool through = is_transparent(node) && !needed_[value];
    for (const Value operand : std::set(node.operands.begin(), node.operands.end())) {
      const double own = likely_count(is_heavy(node.op) ? old_[operand] : old_.domain(value));
      demand_[operand] += through              ? demand_[value]
                          : node.op == Op::pad ? std::min(own, likely_count(old_[operand]))
                                               : own;
      // A check joins the kernel that uses its index.
      sharers_[operand] += through ? sharers_[value] : node.op == Op::check ? 0 : 1;
      needed_[old_.holder(operand)] = needed_[old_.holder(operand)] || node.op == Op::step;
    }
    if (const auto base = old_.overwritten(value)) {
      needed_[*base] = true;
      overwriters_[*base] = value;
    }
    if (is_heavy(node.op)) {
      std::ranges::for_each(loaded_by(old_, node), [&](Value operand) { needed_[operand] = true; });
      cut_after_matmul(value);
    }
  }

  /// What follows from a matmul's result alone joins its kernel, up to the last of the narrowest values.
  void cut_after_matmul(Value value) {
    Value cut = value;
    for (Value at = value; users_[at].size() == 1;) {
      at = users_[at].front();
      const Node& node = old_[at];
      const bool reshapes = node.op == Op::view && fills_holder(old_, at, node.order);
      // Where it meets the result of a later matmul, the rest is that one's.
      const auto is_later = [&](Value operand) { return is_epilogue(old_, operand, value); };
      if ((!reshapes && !is_elementwise(node.op)) || std::ranges::any_of(node.operands, is_later)) {
        break;
      }
      if (!reshapes && size_of(node.dtype) <= size_of(old_[cut].dtype)) {
        // The first narrowing serves if the rest cannot join after all.
        needed_[at] = needed_[at] || size_of(node.dtype) < size_of(old_[cut].dtype);
        cut = at;
      }
    }
    needed_[cut] = true;
  }

  void count_costs(const Program& program) {
    for (auto value = static_cast<Value>(costs_.size()); value < program.size(); ++value) {
      const Node& node = program[value];
      Cost cost{.work = static_cast<double>(node.function != nullptr ? node.function->cost : info_of(node.op).cost)};
      for (const Value operand : std::set(node.operands.begin(), node.operands.end())) {
        const Cost& more = costs_[operand];
        cost.work += more.work;
        cost.loads += more.loads;
        cost.bytes += more.bytes * std::min(1.0, likely_count(program[operand]) / likely_count(node));
        cost.growth = std::max(cost.growth, more.growth);
        cost.has_inline_sum |= more.has_inline_sum;
        cost.reads.insert(more.reads.begin(), more.reads.end());
      }
      const auto has_scores = [&](Value operand) { return costs_[operand].has_scores; };
      cost.has_scores = node.op == Op::scores || (!is_heavy(node.op) && std::ranges::any_of(node.operands, has_scores));
      cost.has_inline_sum |= is_inline(node);
      cost.growth *= growth_of(node);
      costs_.push_back(std::move(cost));
    }
  }

  [[nodiscard]] bool is_worth_storing(Value old, const Cost& cost) const {
    const Node& node = old_[old];
    const auto outgrows = [&](Value user) {
      return std::min(cost.growth, growth_of(old_[user])) > 1 && cost.growth * growth_of(old_[user]) > kMostGrowth;
    };
    if (cost.work > kMostWork || cost.loads > kMostLoads || std::ranges::any_of(users_[old], outgrows)) {
      return true;
    }
    const auto pads_widely = [&](Value user) {
      return old_[user].op == Op::pad && old_[user].operands[0] == old &&
             likely_count(node) <= kNarrowBox * likely_count(old_[user]);
    };
    if (cost.work > kPaddedWork && std::ranges::any_of(users_[old], pads_widely)) {
      return true;
    }
    if (is_transparent(node) || demand_[old] <= 1.3 * likely_count(node)) {
      return false;
    }
    const auto own = static_cast<double>(std::max<std::int64_t>(size_of(node.dtype), 2));
    return sharers_[old] > 1 ? cost.work > kSharedWork || cost.bytes > kSharedBytes * own
                             : cost.work > kRepeatedWork || cost.loads > kRepeatedLoads;
  }

  void store(Builder& builder, Value value) {
    Node& node = builder.program.nodes[value];
    node.stored = node.op != Op::step && node.op != Op::check;
    // Its own kernel must see what the others load, or `y.max() - y` could be negative.
    node.exact = node.exact || node.op == Op::cast;
    costs_[value] = {.loads = 1, .bytes = static_cast<double>(size_of(node.dtype)), .reads = {value}};
  }

  Value staged(Builder& builder, Value value) {
    const Node node = builder[value];
    const Value copy = builder.add(
        {.op = Op::copy, .dtype = node.dtype, .shape = node.shape, .operands = {value}, .order = node.order});
    count_costs(builder.program);
    store(builder, copy);
    return copy;
  }

  /// A scatter can work in place only if no thread reads an element of the base that another writes.
  void stage_update(Builder& builder, Node& scatter) {
    const Value base = builder.program.holder(scatter.operands[0]);
    for (Value& operand : std::span(scatter.operands).subspan(1)) {
      if (costs_[operand].reads.contains(base) && operand != base &&
          !(scatter.limits.empty() && reads_own_place(builder, scatter, base))) {
        operand = staged(builder, operand);
      }
    }
  }

  static bool reads_own_place(Builder& builder, Node scatter, Value base) {
    Program& program = builder.program;
    scatter.order = natural_order(program, scatter);
    program.nodes.push_back(std::move(scatter));
    const Group group = group_of(program, program.size() - 1);
    const Body body(program, group);
    program.nodes.pop_back();
    return body.reads_only_at(base, {body.stores.front().address});
  }

  /// A small part of a value that is about to be overwritten is cheaper to save than all of that value.
  [[nodiscard]] bool outlives_its_source(const Builder& builder, Value value, Value old) const {
    const Value last = users_[old].empty() ? old : users_[old].back();
    return !builder[value].stored && !builder[value].operands.empty() && !needed_[old] &&
           std::ranges::any_of(costs_[value].reads, [&](Value read) {
             const auto end = ends_.find(read);
             return read != value && end != ends_.end() && old < end->second && end->second < last &&
                    2 * likely_count(builder[value]) < likely_count(builder[read]) &&
                    count_of(builder[value].shape) != count_of(builder[read].shape);
           });
  }

  const Program& old_;
  std::vector<std::vector<Value>> users_;
  // By old value.
  std::vector<bool> needed_;
  std::vector<double> demand_; ///< how many of its elements are read, repeats included
  std::vector<double> sharers_;
  std::vector<Value> meeting_;
  std::vector<bool> summed_inline_; ///< only inline sums need it
  std::map<Value, Value> overwriters_;
  // By new value.
  std::vector<Cost> costs_;
  std::map<Value, Value> ends_; ///< the old value that overwrites it
};

} // namespace

void choose_stored(Program& program) {
  Chooser chooser(program);
  program = rebuild(program, std::bind_front(&Chooser::rewrite, &chooser)).program;
}

} // namespace ingot::compiler
