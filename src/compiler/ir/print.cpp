#include <sstream>

#include "compiler/ir/program.hpp"

namespace ingot::compiler {
namespace {

template <class Items> void list(std::ostream& out, std::string_view open, const Items& items, std::string_view each) {
  out << open;
  for (const auto& item : items) {
    out << (&item == &*items.begin() ? "" : ", ") << each << item;
  }
  out << (open.ends_with('[') ? "]" : "");
}

void print_node(std::ostream& out, const Program& program, Value value) {
  const Node& node = program[value];
  out << '%' << value;
  if (node.op != Op::step && node.op != Op::check) {
    out << ": " << node.dtype;
    list(out, "[", node.shape, "");
  }
  out << " = " << (node.function != nullptr ? node.function->name : info_of(node.op).name);
  if (node.combine != Op::copy) {
    out << '.' << info_of(node.combine).name;
  }
  if (node.op == Op::constant) {
    out << ' ' << Scalar{node.dtype, node.bits};
  } else if (node.op == Op::attention) {
    static constexpr std::array kParts{"", ".largest", ".total"};
    out << kParts[node.number] << " scale " << Scalar{DType::float64, node.bits};
  } else if (node.op == Op::convolution && node.number != 0) {
    out << ".transposed";
  } else if (node.op == Op::input || node.op == Op::real || node.op == Op::step || node.op == Op::result) {
    out << ' ' << node.number;
  }
  const auto field = [&](std::string_view open, const auto& items, std::string_view each = "") {
    items.empty() ? void() : list(out, open, items, each);
  };
  field(" ", node.operands, "%");
  field(" at [", node.at);
  field(node.op == Op::pad ? " where non-negative [" : " within [", node.limits);
  field(node.op == Op::step ? " writes [" : node.op == Op::convolution ? " windows [" : " along [", node.axes);
  out << (node.text.empty() ? "" : " '" + node.text + "'") << (node.exact ? " exact" : "");
  if (node.stored || node.op == Op::copy) {
    out << " stored";
    node.order == row_major(node.order.size()) ? void() : list(out, " in order [", node.order, "");
  }
  if (!program.buffer_of.empty() && program.buffer_of[value] >= 0) {
    out << " in b" << program.buffer_of[value];
  }
  const Source& source = program.sources[node.source];
  out << (node.source == 0 ? "" : "  # " + source.op + " " + source.line) << '\n';
}

void print_copies(std::ostream& out, const std::vector<Copy>& copies) {
  for (const Copy& copy : copies) {
    out << "copy %" << copy.value << " from b" << copy.from << " to b" << copy.to << '\n';
  }
}

} // namespace

std::string_view name_of(Group::Kind kind) {
  static constexpr std::array kNames{"pointwise", "tiled", "reduction", "heavy", "step"};
  return kNames[static_cast<std::size_t>(kind)];
}

std::string print(const Program& program) {
  static constexpr std::array kPlaces{"", " by row", " repeated", " by pair", " by run"};
  static constexpr std::array kBuffers{"input", "output", "temporary"};
  std::ostringstream out;
  for (Value value = 0; value < program.size(); ++value) {
    print_node(out, program, value);
  }
  for (const auto& [input, value] : program.writes) {
    out << "write %" << value << " to input " << input << '\n';
  }
  list(out, "return ", program.outputs, "%");
  out << '\n';
  for (const Buffer& buffer : program.buffers) {
    out << 'b' << &buffer - program.buffers.data() << ": " << kBuffers[static_cast<std::size_t>(buffer.kind)];
    buffer.kind == Buffer::Kind::temporary ? out << ", " << buffer.bytes << " bytes\n"
                                           : out << ' ' << buffer.number << '\n';
  }
  for (const Group& group : program.groups) {
    print_copies(out, group.copies);
    out << name_of(group.kind);
    if (group.kind != Group::Kind::step) {
      out << " [" << group.rows << "] x [" << group.columns << ']';
    }
    if (group.distance != 0) {
      out << " in pairs " << group.distance << " apart";
    }
    for (const Group::Member& member : group.members) {
      out << (&member == group.members.data() ? ": %" : ", %") << member.value
          << kPlaces[static_cast<std::size_t>(member.place)];
    }
    out << '\n';
  }
  print_copies(out, program.last_copies);
  return out.str();
}

} // namespace ingot::compiler
