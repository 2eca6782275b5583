#include <algorithm>
#include <limits>
#include <numeric>

#include "compiler/ir/body.hpp"
#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

constexpr int kEnd = std::numeric_limits<int>::max();

class Assigner {
public:
  explicit Assigner(Program& program) : program_(program), last_use_(program.nodes.size(), -1) {
    for (const Group& group : program.groups) {
      bodies_.push_back(group.kind == Group::Kind::step ? nullptr : std::make_unique<Body>(program, group));
    }
    for (const auto& [input, value] : program.writes) {
      written_.insert(input);
    }
  }

  void run() {
    program_.buffer_of.assign(program_.nodes.size(), -1);
    for (std::size_t time = 0; time < program_.groups.size(); ++time) {
      for (const Value value : uses_of(time)) {
        last_use_[value] = static_cast<int>(time);
      }
    }
    for (const Value value : program_.results()) {
      last_use_[program_.holder(value)] = kEnd;
    }
    for (Value value = 0; value < program_.size(); ++value) {
      if (program_[value].op == Op::input) {
        put(value, inputs_[program_[value].number] = allocate(value, -1));
        program_.buffers.back() = {Buffer::Kind::input, program_[value].number, program_.buffers.back().bytes};
      } else if (program_.is_blank(value)) {
        put(value, allocate(value, -1));
      }
    }
    for (std::size_t time = 0; time < program_.groups.size(); ++time) {
      Group& group = program_.groups[time];
      group.kind == Group::Kind::step ? place_step(group, static_cast<int>(time))
                                      : place_kernel(group, static_cast<int>(time));
    }
    hand_over();
  }

private:
  /// When a buffer is first written, and last used.
  struct Life {
    int first;
    int last;
  };

  /// The values that must be in memory when the group starts, a step's as often as it is given them.
  [[nodiscard]] std::vector<Value> uses_of(std::size_t time) const {
    const Group& group = program_.groups[time];
    std::vector<Value> values;
    if (group.kind == Group::Kind::step) {
      for (const Value operand : program_[group.members.front().value].operands) {
        values.push_back(program_.holder(operand));
      }
      return values;
    }
    std::ranges::copy(bodies_[time]->reads(), std::back_inserter(values));
    for (const Group::Member& member : group.members) {
      if (const auto base = program_.overwritten(member.value)) {
        values.push_back(*base);
      }
    }
    return values;
  }

  int allocate(Value value, int time) {
    program_.buffers.push_back({.bytes = count_of(program_[value].shape) * size_of(program_[value].dtype)});
    lives_.push_back({time, time});
    return static_cast<int>(lives_.size()) - 1;
  }

  void put(Value value, int buffer, int time = -1) {
    program_.buffer_of[value] = buffer;
    Life& life = lives_[buffer];
    life = {life.first < 0 ? time : life.first, std::max({life.last, last_use_[value], time})};
  }

  [[nodiscard]] bool is_writable(int index) const {
    const Buffer& buffer = program_.buffers[index];
    return buffer.kind != Buffer::Kind::input || written_.contains(buffer.number);
  }

  /// Gives `value` the memory of the one that it overwrites, or of a copy. `alone` says that the group allows the
  /// first.
  void overwrite(Group& group, int time, Value value, bool alone) {
    const Value base = *program_.overwritten(value);
    int buffer = program_.buffer_of[base];
    if (!alone || last_use_[base] > time || !is_writable(buffer)) {
      group.copies.push_back({base, buffer, allocate(base, time)});
      buffer = group.copies.back().to;
    }
    put(value, buffer, time);
  }

  void place_step(Group& group, int time) {
    const Value step = group.members.front().value;
    const std::vector<Value> uses = uses_of(time);
    for (const int index : program_[step].axes) {
      overwrite(group, time, program_.after_step(step, index), std::ranges::count(uses, uses[index]) == 1);
    }
  }

  [[nodiscard]] bool reads_own_place(const Body& body, Value read, const Store& store) const {
    const bool once = index_operands(program_[store.value]).empty();
    return !body.reads().contains(read) ||
           (once && size_of(program_[read].dtype) == size_of(program_[store.value].dtype) &&
            body.reads_only_at(read, {store.address}));
  }

  void place_kernel(Group& group, int time) {
    const Body& body = *bodies_[time];
    for (const Store& store : body.stores) {
      if (program_.buffer_of[store.value] >= 0) {
        continue;
      }
      if (const auto base = program_.overwritten(store.value)) {
        overwrite(group, time, store.value, std::ranges::all_of(body.stores, [&](const Store& side) {
                    return side.value != store.value || reads_own_place(body, *base, side);
                  }));
      } else if (last_use_[store.value] >= 0) {
        put(store.value, allocate(store.value, time), time);
      }
    }
  }

  /// Whether a temporary can be the input's own memory, since all that the input held is dead by then.
  [[nodiscard]] bool can_replace(int input, int temporary) const {
    const int time = lives_[temporary].first;
    if (program_.buffers[temporary].kind != Buffer::Kind::temporary || time < 0 || lives_[input].last > time) {
      return false;
    }
    const Group& group = program_.groups[time];
    if (lives_[input].last < time) {
      return true;
    }
    if (group.kind == Group::Kind::step || !group.copies.empty()) {
      return false;
    }
    const Body& body = *bodies_[time];
    return std::ranges::all_of(body.stores, [&](const Store& store) {
      const int buffer = program_.buffer_of[store.value];
      return buffer != input && std::ranges::all_of(body.reads(), [&](Value read) {
               return buffer != temporary || program_.buffer_of[read] != input || reads_own_place(body, read, store);
             });
    });
  }

  void rename(const std::vector<int>& names) {
    for (int& buffer : program_.buffer_of) {
      buffer = buffer < 0 ? buffer : names[buffer];
    }
    for (Group& group : program_.groups) {
      for (Copy& copy : group.copies) {
        copy = {copy.value, names[copy.from], names[copy.to]};
      }
    }
  }

  /// What is not where the caller wants it is copied there at the end, out of the inputs before into them.
  void hand_over() {
    std::vector<std::pair<Value, int>> into_inputs;
    std::vector<int> names(lives_.size());
    std::iota(names.begin(), names.end(), 0);
    for (const auto& [number, written] : program_.writes) {
      const Value value = program_.holder(written);
      if (const int input = inputs_.at(number); can_replace(input, program_.buffer_of[value])) {
        names[program_.buffer_of[value]] = input;
        // Folding can make two results one value.
        lives_[program_.buffer_of[value]].first = -1;
      } else if (program_.buffer_of[value] != input) {
        into_inputs.emplace_back(value, input);
      }
    }
    rename(names);
    const auto own_temporary = [&](Value value) {
      const int buffer = program_.buffer_of[value];
      return program_.buffers[buffer].kind == Buffer::Kind::temporary
                 ? buffer
                 : program_.last_copies.emplace_back(Copy{value, buffer, allocate(value, kEnd)}).to;
    };
    for (std::size_t number = 0; number < program_.outputs.size(); ++number) {
      const int index = own_temporary(program_.holder(program_.outputs[number]));
      program_.buffers[index].kind = Buffer::Kind::output;
      program_.buffers[index].number = static_cast<int>(number);
    }
    std::vector<Copy> last;
    last.reserve(into_inputs.size());
    for (const auto& [value, input] : into_inputs) {
      last.push_back({value, own_temporary(value), input});
    }
    program_.last_copies.insert(program_.last_copies.end(), last.begin(), last.end());
  }

  Program& program_;
  std::vector<std::unique_ptr<Body>> bodies_; ///< by time
  std::set<int> written_;
  std::vector<int> last_use_;
  std::vector<Life> lives_;
  std::map<int, int> inputs_;
};

} // namespace

void assign_buffers(Program& program) { Assigner(program).run(); }

} // namespace ingot::compiler
