// Each stored value, in the program's order, joins a group whose threads hold just the elements that it needs, or else
// starts one.
#include <algorithm>
#include <ranges>
#include <utility>

#include "compiler/ir/body.hpp"
#include "compiler/ir/prove.hpp"
#include "compiler/passes/group_graph.hpp"
#include "compiler/passes/join.hpp"
#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

constexpr std::size_t kMostMembers = 48;
constexpr std::size_t kMostReads = 96;
// A value joins a group that it takes nothing from only among so many of the latest, or memory would be held for long.
constexpr int kRecent = 8;

/// A stored value or a check, alone.
struct Stage {
  Value value;
  Group group;
  std::set<Value> reads;
  std::optional<Value> overwrites;
};

bool is_heavy(const Group& group) { return group.kind == Group::Kind::heavy; }

bool are_apart(const Node& a, const Node& b) {
  const auto below = [](const Index& x, const Index& y) {
    const auto last = upper_bound(x);
    const auto first = lower_bound(y);
    return last && first && is_non_negative(*first - *last - 1);
  };
  return std::ranges::any_of(std::views::iota(std::size_t{0}, a.at.size()), [&](std::size_t axis) {
    return below(a.at[axis], b.at[axis]) || below(b.at[axis], a.at[axis]);
  });
}

/// Matmuls of one left operand can share a launch only if their threads have the same columns.
void pair_siblings(const Program& program, std::vector<Group>& groups) {
  const auto left_of = [&](const Group& group) { return program[group.members.front().value].operands.front(); };
  std::map<Value, std::int64_t> distances;
  for (const Group& group : groups) {
    if (group.distance != 0) {
      distances[left_of(group)] = group.distance;
    }
  }
  for (Group& group : groups) {
    if (is_heavy(group) && distances.contains(left_of(group))) {
      group = paired(program, group, distances[left_of(group)]).value_or(group);
    }
  }
}

class Fuser {
public:
  explicit Fuser(const Program& program)
      : program_(program), users_(program.users()), maker_(program.nodes.size(), -1), readers_(program.nodes.size()) {
    std::ranges::copy(program.results(), std::inserter(results_, results_.end()));
    std::map<int, Value> inputs;
    for (Value value = 0; value < program.size(); ++value) {
      if (program[value].op == Op::input) {
        inputs[program[value].number] = value;
      }
    }
    for (const auto& [input, value] : program.writes) {
      replaces_[program.holder(value)] = inputs.at(input);
    }
  }

  std::vector<Group> run() {
    for (Value value = 0; value < program_.size(); ++value) {
      const Node& node = program_[value];
      if (node.op == Op::step) {
        add_step(value);
      } else if (node.op == Op::result) {
        maker_[value] = maker_[node.operands[0]];
      } else if (node.op == Op::check) {
        if (Stage stage = stage_of(value); !join(stage)) {
          checks_.push_back(std::move(stage));
        }
      } else if (node.stored && node.op != Op::input && !program_.is_blank(value)) {
        add_kernel(stage_of(value));
      }
    }
    place_checks([](const Stage&) { return true; });
    std::vector<Group> groups = graph_.ordered();
    std::erase_if(groups, [](const Group& group) { return group.members.empty(); });
    pair_siblings(program_, groups);
    return groups;
  }

private:
  [[nodiscard]] Stage stage_of(Value value) const {
    Stage stage{value, group_of(program_, value), {}, program_.overwritten(value)};
    stage.reads = Body(program_, stage.group).reads();
    return stage;
  }

  /// Those that make what it reads; and those that read what it overwrites, which would otherwise need a copy.
  [[nodiscard]] std::set<int> predecessors(const Stage& stage) const {
    std::set<int> found;
    for (const Value read : stage.reads) {
      found.insert(maker_[read]);
    }
    if (stage.overwrites) {
      found.insert(maker_[*stage.overwrites]);
      found.insert(readers_[*stage.overwrites].begin(), readers_[*stage.overwrites].end());
    }
    if (const auto input = replaces_.find(stage.value); input != replaces_.end()) {
      found.insert(readers_[input->second].begin(), readers_[input->second].end());
    }
    found.erase(-1);
    return found;
  }

  /// Scatters into one tensor share a kernel if they write different places, and nothing sees it in between.
  [[nodiscard]] bool can_follow(const Stage& stage, int index) const {
    const Node& node = program_[stage.value];
    const auto is_read = [&](Value v) { return stage.reads.contains(v) || graph_.vertices[index].reads.contains(v); };
    for (Value base = node.operands[0]; maker_[program_.holder(base)] == index; base = program_[base].operands[0]) {
      if (program_[base].op != Op::scatter || users_[base].size() > 1 || results_.contains(base) ||
          is_read(*program_.overwritten(base)) || !are_apart(node, program_[base])) {
        return false;
      }
    }
    return true;
  }

  bool try_join(const Stage& stage, int index) {
    GroupGraph::Vertex& vertex = graph_.vertices[index];
    const bool collides =
        std::ranges::any_of(stage.reads, [&](Value v) { return vertex.overwrites.contains(v); }) ||
        (stage.overwrites && (vertex.reads.contains(*stage.overwrites) ||
                              vertex.overwrites.contains(*stage.overwrites) || !can_follow(stage, index)));
    const bool full =
        vertex.group.members.size() >= kMostMembers || vertex.reads.size() + stage.reads.size() > kMostReads;
    if (collides || full || vertex.group.members.empty() || vertex.segment != segment_ ||
        !graph_.can_link(predecessors(stage), index)) {
      return false;
    }
    const auto group = joined(program_, vertex.group, stage.group);
    if (!group) {
      return false;
    }
    vertex.group = *group;
    enter(stage, index);
    return true;
  }

  /// Whether all that needs the value is in one of two groups.
  [[nodiscard]] bool stays_within(Value value, int first, int second) const {
    std::set<Value> found{value};
    for (const Value each : found) {
      const bool ends =
          each != value && (program_[each].stored || users_[each].empty() || program_[each].op == Op::step);
      if (ends ? maker_[each] != first && maker_[each] != second : results_.contains(each)) {
        return false;
      }
      found.insert(ends ? users_[each].end() : users_[each].begin(), users_[each].end());
    }
    return true;
  }

  /// Moves the members of a group that feeds another into that one, and leaves it empty.
  void absorb(int from, int into) {
    GroupGraph::Vertex& source = graph_.vertices[from];
    GroupGraph::Vertex& target = graph_.vertices[into];
    const auto leads_back = [&](int follower) { return follower != into && !graph_.can_link({into}, follower); };
    if (from == into || source.segment != target.segment || !source.overwrites.empty() || !target.overwrites.empty() ||
        source.group.members.size() + target.group.members.size() > kMostMembers / 2 ||
        source.reads.size() + target.reads.size() > kMostReads / 2 ||
        std::ranges::any_of(source.followers, leads_back)) {
      return;
    }
    // Two matmuls in one kernel can use no library, which pays only if the first need not be stored.
    const auto stays = [&](const Group::Member& member) { return stays_within(member.value, from, into); };
    if (is_heavy(source.group) && !std::ranges::all_of(source.group.members, stays)) {
      return;
    }
    if (const std::optional<Group> whole = united(program_, source.group, target.group)) {
      for (const Group::Member& member : std::exchange(source.group.members, {})) {
        maker_[member.value] = into;
      }
      for (const Value read : source.reads) {
        if (target.reads.insert(read).second) {
          readers_[read].push_back(into);
        }
      }
      std::ranges::for_each(source.followers, [&](int follower) { graph_.link({into}, follower); });
      target.group = *whole;
    }
  }

  bool join(const Stage& stage) {
    std::set<int> makers;
    std::set<int> siblings;
    for (const Value read : stage.reads) {
      makers.insert(maker_[read]);
      for (const int reader : readers_[read] | std::views::reverse | std::views::take(kRecent)) {
        if (reader + kRecent >= std::ssize(graph_.vertices) &&
            is_heavy(graph_.vertices[reader].group) == is_heavy(stage.group)) {
          siblings.insert(reader);
        }
      }
    }
    makers.insert(stage.overwrites ? maker_[*stage.overwrites] : -1);
    makers.erase(-1);
    const auto attempt = [&](int index) { return try_join(stage, index); };
    if (!std::ranges::any_of(makers | std::views::reverse, attempt)) {
      return std::ranges::any_of(siblings | std::views::reverse, attempt);
    }
    std::ranges::for_each(makers, [&](int maker) { absorb(maker, maker_[stage.value]); });
    return true;
  }

  void enter(const Stage& stage, int index) {
    graph_.link(predecessors(stage), index);
    GroupGraph::Vertex& vertex = graph_.vertices[index];
    maker_[stage.value] = index;
    for (const Value read : stage.reads) {
      if (vertex.reads.insert(read).second) {
        readers_[read].push_back(index);
      }
    }
    if (stage.overwrites) {
      vertex.overwrites.insert(*stage.overwrites);
    }
  }

  int start(const Stage& stage) {
    graph_.vertices.push_back({.group = stage.group, .segment = segment_});
    enter(stage, static_cast<int>(graph_.vertices.size()) - 1);
    return maker_[stage.value];
  }

  /// A check waits for a kernel that reads the same indices. One that can wait no longer takes any recent kernel.
  void place_checks(const std::function<bool(const Stage&)>& is_due) {
    const auto anywhere = [&](const Stage& check) {
      const auto recent = std::views::iota(0, static_cast<int>(graph_.vertices.size())) | std::views::reverse;
      return std::ranges::any_of(recent | std::views::take(2 * kRecent), [&](int at) { return try_join(check, at); }) ||
             start(check) >= 0;
    };
    std::erase_if(checks_, [&](const Stage& check) { return join(check) || (is_due(check) && anywhere(check)); });
  }

  void add_kernel(const Stage& stage) {
    const auto input = replaces_.find(stage.value);
    const Value lost = stage.overwrites.value_or(input == replaces_.end() ? -1 : input->second);
    // The indices of a scatter are checked in its own kernel.
    place_checks([&](const Stage& check) { return check.reads.contains(lost) || checks_.size() > kRecent; });
    if (!join(stage)) {
      start(stage);
    }
    place_checks([](const Stage&) { return false; });
  }

  void add_step(Value value) {
    const Node& node = program_[value];
    const auto effect = static_cast<Effect>(node.bits);
    Stage stage{value, group_of(program_, value), {}, {}};
    std::set<Value> written;
    for (std::size_t index = 0; index < node.operands.size(); ++index) {
      stage.reads.insert(program_.holder(node.operands[index]));
      written.insert(std::ranges::count(node.axes, index) > 0 ? program_.holder(node.operands[index]) : -1);
    }
    place_checks([&](const Stage& check) {
      return effect == Effect::barrier ||
             std::ranges::any_of(check.reads, [&](Value v) { return written.contains(v); });
    });
    segment_ += effect == Effect::barrier ? 1 : 0;
    const int index = start(stage);
    segment_ += effect == Effect::barrier ? 1 : 0;
    written.erase(-1);
    for (const Value base : written) {
      graph_.link({readers_[base].begin(), readers_[base].end()}, index);
    }
    if (effect >= Effect::ordered) {
      graph_.link({last_ordered_.value_or(index)}, index);
      last_ordered_ = index;
    }
  }

  const Program& program_;
  std::vector<std::vector<Value>> users_;
  std::set<Value> results_;
  std::map<Value, Value> replaces_; ///< the input that a value is written to
  GroupGraph graph_;
  std::vector<int> maker_;
  std::vector<std::vector<int>> readers_;
  std::vector<Stage> checks_;
  std::optional<int> last_ordered_;
  int segment_ = 0;
};

} // namespace

void fuse(Program& program) { program.groups = Fuser(program).run(); }

} // namespace ingot::compiler
