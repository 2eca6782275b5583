#include <algorithm>
#include <map>

#include "base/error.hpp"
#include "device/cpu/tile/lower/code.hpp"

namespace ingot::tile {
namespace {

using Kind = Node::Kind;

constexpr size_t max_register_bytes = size_t{1} << 30;
constexpr size_t coalescing_window = 256;
constexpr uint64_t assumed_passes = 16;

/// Removes the nodes that nothing with an effect depends on, and returns which registers are still read.
std::vector<bool> drop_unused(Code& code) {
  std::vector<std::vector<const Node*>> writers(code.register_bytes.size());
  std::vector<const Node*> pending;
  const auto stays = [](const Node& node) { return node.out == no_register || node.kind == Kind::exchange; };
  for (const Node& node : code.nodes) {
    (stays(node) ? pending : writers[node.out]).push_back(&node);
  }
  std::vector<bool> used(code.register_bytes.size());
  while (!pending.empty()) {
    const Node* node = pending.back();
    pending.pop_back();
    for (const Use& use : node->in) {
      if (!used[use.reg]) {
        used[use.reg] = true;
        pending.insert(pending.end(), writers[use.reg].begin(), writers[use.reg].end());
      }
    }
  }
  std::erase_if(code.nodes, [&](const Node& node) { return !stays(node) && !used[node.out]; });
  return used;
}

bool reads(const Node& node, uint32_t reg) {
  return std::ranges::any_of(node.in, [&](const Use& use) { return use.reg == reg; });
}

bool can_overwrite(const Node& node, uint32_t reg) {
  for (size_t index = 0; index < node.in.size(); ++index) {
    const Use& use = node.in[index];
    if (use.reg == reg && (use.input.at != 0 || ((node.overwritable >> index) & 1) == 0)) {
      return false;
    }
  }
  return true;
}

/// Computes a value straight into the variable that it is about to be copied to, so that a loop's sum stays in place.
void coalesce(Code& code) {
  std::vector<Node>& nodes = code.nodes;
  std::vector<size_t> last_read(code.register_bytes.size());
  for (size_t at = 0; at < nodes.size(); ++at) {
    for (const Use& use : nodes[at].in) {
      last_read[use.reg] = at;
    }
  }
  for (size_t at = 0; at < nodes.size(); ++at) {
    if (nodes[at].kind != Kind::copy) {
      continue;
    }
    const uint32_t to = nodes[at].out;
    const uint32_t from = nodes[at].in[0].reg;
    if (nodes[at].in[0].input.at != 0 || last_read[from] != at ||
        code.register_bytes[to] != code.register_bytes[from]) {
      continue;
    }
    size_t maker = at - 1;
    const auto passable = [&](const Node& node) {
      return node.kind != Kind::label && node.kind != Kind::jump && node.out != from && node.out != to &&
             !reads(node, to);
    };
    while (maker > 0 && at - maker < coalescing_window && passable(nodes[maker])) {
      --maker;
    }
    if (nodes[maker].out != from || nodes[maker].kind == Kind::copy || !can_overwrite(nodes[maker], to)) {
      continue;
    }
    nodes[maker].out = to;
    for (size_t later = maker + 1; later <= at; ++later) {
      for (Use& use : nodes[later].in) {
        use.reg = use.reg == from ? to : use.reg;
      }
    }
  }
  std::erase_if(nodes, [](const Node& node) { return node.kind == Kind::copy && node.in[0].reg == node.out; });
}

/// For each node, the last node of the loop that starts there, or 0. The program counts as a loop over its grid.
std::vector<size_t> loop_ends(const Code& code) {
  std::vector<size_t> position(code.labels);
  std::vector<size_t> ends(code.nodes.size());
  for (size_t at = 0; at < code.nodes.size(); ++at) {
    const Node& node = code.nodes[at];
    if (node.kind == Kind::label) {
      position[node.step.target] = at;
    } else if (node.step.flow == Flow::repeat) {
      ends[position[node.step.target]] = at;
    }
  }
  ends[position[code.program_label]] = code.nodes.size();
  // An inner loop may hold the jump that repeats an outer one, and then go on.
  for (size_t start = ends.size(), reach = 0; start-- > 0;) {
    for (size_t inner = start + 1; inner < std::min(ends[start], ends.size()); inner = std::max(inner + 1, reach)) {
      reach = ends[inner];
      ends[start] = std::max(ends[start], reach);
    }
  }
  return ends;
}

/// A loop that looks at what other programs write, and stores nothing itself, may be waiting for one of them.
void mark_polling(Code& code, const std::vector<bool>& used) {
  std::vector<size_t> position(code.labels);
  size_t last_look = 0;
  size_t last_write = 0;
  for (size_t at = 0; at < code.nodes.size(); ++at) {
    Node& node = code.nodes[at];
    if (node.kind == Kind::label) {
      position[node.step.target] = at;
    } else if (node.kind == Kind::observe || (node.kind == Kind::exchange && used[node.out])) {
      last_look = at;
    } else if (node.kind == Kind::write) {
      last_write = at;
    } else if (node.step.flow == Flow::repeat) {
      const size_t start = position[node.step.target];
      node.step.flow = last_look > start && last_write < start ? Flow::poll : Flow::repeat;
    }
  }
}

/// The last node at which each register matters. One set before a loop and touched in it lasts to the loop's end.
std::vector<size_t> lifetimes(const Code& code, const std::vector<size_t>& ends, uint64_t& cost) {
  constexpr size_t unseen = ~size_t{0};
  std::vector<size_t> first(code.register_bytes.size(), unseen);
  std::vector<size_t> last(code.register_bytes.size());
  std::vector<size_t> open;
  for (size_t at = 0; at < code.nodes.size(); ++at) {
    std::erase_if(open, [&](size_t start) { return ends[start] < at; });
    if (ends[at] != 0) {
      open.push_back(at);
    }
    const auto touch = [&](uint32_t reg) {
      first[reg] = std::min(first[reg], at);
      const auto outermost = std::ranges::upper_bound(open, first[reg]);
      last[reg] = std::max(last[reg], outermost == open.end() ? at : ends[*outermost] + 1);
    };
    const Node& node = code.nodes[at];
    for (const Use& use : node.in) {
      touch(use.reg);
    }
    if (node.out != no_register) {
      touch(node.out);
    }
    cost += open.empty() ? 0 : node.cost * (open.size() > 1 ? assumed_passes : 1);
  }
  return last;
}

/// Reuses the most recently freed register of the same size, which is the likeliest to be in the cache.
std::vector<uint32_t> addresses(const Code& code, const std::vector<size_t>& last, size_t& total) {
  constexpr uint32_t unplaced = ~uint32_t{0};
  std::vector<uint32_t> address(code.register_bytes.size(), unplaced);
  std::vector<std::vector<uint32_t>> dying(code.nodes.size() + 2);
  std::map<uint32_t, std::vector<uint32_t>> vacant;
  for (size_t at = 0; at < code.nodes.size(); ++at) {
    const Node& node = code.nodes[at];
    if (node.out != no_register && address[node.out] == unplaced) {
      const uint32_t bytes = code.register_bytes[node.out];
      const auto donor = std::ranges::find_if(dying[at], [&](uint32_t reg) {
        return code.register_bytes[reg] == bytes && reads(node, reg) && can_overwrite(node, reg);
      });
      if (donor != dying[at].end()) {
        address[node.out] = address[*donor];
        dying[at].erase(donor);
      } else if (std::vector<uint32_t>& free = vacant[bytes]; !free.empty()) {
        address[node.out] = free.back();
        free.pop_back();
      } else {
        address[node.out] = static_cast<uint32_t>(total);
        total += bytes;
      }
      if (total > max_register_bytes) {
        fail(Fault::package, "loading a tile program: its tiles take more than ", max_register_bytes, " bytes");
      }
      dying[last[node.out]].push_back(node.out);
    }
    for (const uint32_t reg : dying[at]) {
      vacant[code.register_bytes[reg]].push_back(address[reg]);
    }
  }
  // The result of a block that is never left has no writer, and no reader that can run.
  std::ranges::replace(address, unplaced, 0);
  return address;
}

} // namespace

void assemble(Code code, Executable& executable) {
  const std::vector<bool> used = drop_unused(code);
  coalesce(code);
  const std::vector<size_t> last = lifetimes(code, loop_ends(code), executable.cost);
  const std::vector<uint32_t> address = addresses(code, last, executable.register_bytes);
  mark_polling(code, used);
  // The lanes of a short view at the end of the last register reach past it.
  executable.register_bytes += lanes * sizeof(uint64_t);

  std::vector<uint32_t> position(code.labels);
  for (Node& node : code.nodes) {
    if (node.kind == Kind::label) {
      position[node.step.target] = static_cast<uint32_t>(executable.steps.size());
      continue;
    }
    Step& step = executable.steps.emplace_back(std::move(node.step));
    step.out = node.out == no_register ? 0 : address[node.out];
    for (size_t index = 0; index < node.in.size(); ++index) {
      step.in[index] = node.in[index].input;
      step.in[index].at += address[node.in[index].reg];
    }
  }
  for (Step& step : executable.steps) {
    step.target = step.flow == Flow::next ? 0 : position[step.target];
    executable.polls = executable.polls || step.flow == Flow::poll;
  }
  executable.program_start = position[code.program_label];
}

} // namespace ingot::tile
