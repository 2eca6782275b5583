#include <algorithm>

#include "base/error.hpp"
#include "compiler/ir/body.hpp"
#include "compiler/ir/heavy.hpp"
#include "compiler/ir/layout.hpp"

namespace ingot::compiler {
namespace {

template <class... Parts> void require(bool holds, const Program& program, Value value, const Parts&... parts) {
  if (!holds) {
    const Source& source = program.sources[program[value].source];
    fail(Fault::internal, source.line, ": the compiler made a wrong ", info_of(program[value].op).name, " (%", value,
         ") of ", source.op, ": expected ", parts...);
  }
}

bool accepts(Takes takes, DType dtype) {
  const bool real = dtype == DType::float32 || dtype == DType::float64;
  const bool integer = is_integral(dtype) && dtype != DType::boolean;
  return takes == Takes::anything || (real && (takes == Takes::numbers || takes == Takes::floats)) ||
         (takes == Takes::bits ? is_integral(dtype) : integer && takes != Takes::floats);
}

class NodeVerifier {
public:
  NodeVerifier(const Program& program, Value value) : program_(program), value_(value), node_(program[value]) {}

  void run() const {
    expect(std::ranges::all_of(node_.operands, [&](Value v) { return 0 <= v && v < value_; }), "earlier operands");
    expect(std::ranges::is_permutation(node_.order, row_major(node_.shape.size())), "an order of its axes");
    expect(std::ranges::none_of(node_.shape, &Index::varies), "sizes with no variable");
    expect(node_.op != Op::scores || !node_.stored, "it to stay inside attention's kernel");
    expect(node_.dtype != DType::complex64, "real numbers");
    is_elementwise(node_.op) ? elementwise() : other();
  }

private:
  template <class... Parts> void expect(bool holds, const Parts&... parts) const {
    require(holds, program_, value_, parts...);
  }

  [[nodiscard]] const Node& operand(std::size_t index) const {
    expect(index < node_.operands.size(), "more than ", index, " operands");
    return program_[node_.operands[index]];
  }

  void like_operand(std::size_t index) const {
    expect(operand(index).dtype == node_.dtype && operand(index).shape == node_.shape, "the form of operand ", index);
  }

  void elementwise() const {
    const int arity = node_.function != nullptr ? node_.function->arity : info_of(node_.op).arity;
    expect(std::ssize(node_.operands) == arity, arity, " operands");
    const DType dtype = operand(arity - 1).dtype;
    for (int index = 0; index < arity; ++index) {
      expect(operand(index).shape == node_.shape, "operands of its own shape");
      expect(operand(index).dtype == (node_.op == Op::select && index == 0 ? DType::boolean : dtype), "one dtype");
    }
    expect(accepts(info_of(node_.op).takes, dtype), "another dtype than ", dtype);
    if (node_.op == Op::bitcast) {
      expect(size_of(dtype) == size_of(node_.dtype) && dtype != DType::boolean && node_.dtype != DType::boolean,
             "numbers of one width");
    } else if (node_.op != Op::cast) {
      expect(node_.dtype == (is_comparison(node_.op) ? DType::boolean : dtype), "another dtype of the result");
    }
  }

  void map(std::size_t coordinates) const {
    expect(node_.at.size() == coordinates, coordinates, " coordinates");
    const Shape& domain = node_.op == Op::scatter ? operand(1).shape : node_.shape;
    const bool indexed = node_.op == Op::gather || node_.op == Op::scatter;
    expect(!indexed || node_.operands.size() == node_.limits.size() + (node_.op == Op::gather ? 1 : 2), "extents");
    for (const Value index : index_operands(node_)) {
      expect(program_[index].dtype == DType::int64 && program_[index].shape == domain, "int64 indices of its shape");
    }
    const Point variables = variables_of(domain, indexed ? node_.limits : Shape());
    for (const auto* indices : {&node_.at, &node_.limits}) {
      for (const Index& index : *indices) {
        index.visit([&](const AtomRef& atom) {
          const bool own = atom->id < std::ssize(variables) && variables[atom->id] == Index(atom);
          expect(atom->kind != Atom::Kind::variable || own, "only its own variables in ", index);
        });
      }
    }
  }

  void combination() const {
    const int rank = static_cast<int>(operand(0).shape.size());
    expect(std::ranges::adjacent_find(node_.axes, std::greater_equal()) == node_.axes.end(), "sorted axes");
    expect(node_.axes.empty() || (node_.axes.front() >= 0 && node_.axes.back() < rank), "axes of its operand");
    expect(info_of(node_.combine).arity == 2 && accepts(info_of(node_.combine).takes, node_.dtype), "a combiner");
    expect(size_of(node_.dtype) >= 4 && node_.dtype == operand(0).dtype, "one dtype, of at least 32 bits");
  }

  [[nodiscard]] bool can_multiply(DType a, DType b) const {
    if (size_of(a) == 1 && size_of(b) == 1 && node_.op == Op::matmul) {
      return is_floating(node_.dtype) ? is_floating(a) && is_floating(b) : a == DType::int8 && a == b;
    }
    return a == b && is_floating(a);
  }

  void other() const {
    switch (node_.op) {
    case Op::index:
      return map(1);
    case Op::pad:
      like_operand(1);
      [[fallthrough]];
    case Op::view:
    case Op::gather:
      expect(operand(0).dtype == node_.dtype, "its source's dtype");
      return map(operand(0).shape.size());
    case Op::scatter:
      like_operand(0);
      expect(operand(1).dtype == node_.dtype, "an update of its dtype");
      expect(node_.combine == Op::copy || size_of(node_.dtype) >= 4, "sums of at least 32 bits");
      return map(node_.shape.size());
    case Op::reduce:
    case Op::scan:
      return combination();
    case Op::matmul:
    case Op::convolution:
    case Op::attention:
    case Op::scores:
      expect(can_multiply(operand(0).dtype, operand(1).dtype), "floats of one dtype, or a matmul of bytes");
      return expect(has_fitting_operands(program_, node_), "sizes that fit");
    case Op::check:
      return expect(operand(0).dtype == DType::int64 && node_.limits.size() == 2, "an int64 and two limits");
    case Op::result:
      return expect(program_.after_step(node_.operands[0], node_.number) == value_, "to follow its step");
    case Op::copy:
      return like_operand(0);
    default:
      return;
    }
  }

  const Program& program_;
  Value value_;
  const Node& node_;
};

/// Follows what each buffer holds, and shares no reasoning with the pass that assigned them.
class BufferVerifier {
public:
  explicit BufferVerifier(const Program& program) : program_(program), held_(program.buffers.size(), -1) {}

  void run() {
    for (Value value = 0; value < program_.size(); ++value) {
      if (program_[value].op == Op::input) {
        held_[program_.buffer_of[value]] = value;
      }
    }
    for (const Group& group : program_.groups) {
      copy(group.copies);
      group.kind == Group::Kind::step ? step(group.members.front().value) : kernel(group);
    }
    copy(program_.last_copies);
    for (const Value value : program_.results()) {
      expect_laid_out(value, row_major(program_[value].shape.size()));
    }
    const std::map<int, Value> writes(program_.writes.begin(), program_.writes.end());
    for (std::size_t index = 0; index < program_.buffers.size(); ++index) {
      const Buffer& buffer = program_.buffers[index];
      const auto write = writes.find(buffer.number);
      if (buffer.kind == Buffer::Kind::output) {
        expect_in(static_cast<int>(index), program_.holder(program_.outputs[buffer.number]));
      } else if (buffer.kind == Buffer::Kind::input && write != writes.end()) {
        expect_in(static_cast<int>(index), program_.holder(write->second));
      } else if (buffer.kind == Buffer::Kind::input && held_[index] >= 0) {
        require(program_[held_[index]].op == Op::input, program_, held_[index], "it to leave an input alone");
      }
    }
  }

private:
  void expect_in(int buffer, Value value) const {
    const bool there = buffer >= 0 && (held_[buffer] == value || program_.is_blank(value));
    require(there, program_, value, "to find it in b", buffer);
  }

  void expect_laid_out(Value value, const Order& order) const {
    require(fills_holder(program_, value, order), program_, value, "it to fill its memory in the order of its user");
  }

  void copy(const std::vector<Copy>& copies) {
    for (const Copy& each : copies) {
      expect_in(each.from, each.value);
      held_[each.to] = each.value;
    }
  }

  void step(Value value) {
    const Node& node = program_[value];
    std::vector<int> used;
    for (std::size_t index = 0; index < node.operands.size(); ++index) {
      used.push_back(program_.buffer_of[program_.after_step(value, static_cast<int>(index))]);
      expect_in(used.back(), program_.holder(node.operands[index]));
      expect_laid_out(node.operands[index], row_major(program_[node.operands[index]].shape.size()));
    }
    for (const int index : node.axes) {
      require(std::ranges::count(used, used[index]) == 1, program_, value, "memory of its own for operand ", index);
      held_[used[index]] = program_.after_step(value, index);
    }
  }

  void kernel(const Group& group) {
    const Body body(program_, group);
    for (const Value value : body.reads()) {
      expect_in(program_.buffer_of[value], value);
    }
    for (const Store& store : body.stores) {
      const int buffer = program_.buffer_of[store.value];
      if (const auto base = program_.overwritten(store.value)) {
        expect_in(buffer, buffer >= 0 && held_[buffer] == store.value ? store.value : *base);
        expect_laid_out(program_[store.value].operands[0], program_[store.value].order);
      }
      for (const Value value : buffer < 0 ? std::set<Value>() : body.reads()) {
        const bool own = index_operands(program_[store.value]).empty() && body.reads_only_at(value, {store.address});
        require(program_.buffer_of[value] != buffer || own, program_, value, "no other thread to overwrite it");
      }
      if (buffer >= 0) {
        held_[buffer] = store.value;
      }
    }
  }

  const Program& program_;
  std::vector<Value> held_;
};

} // namespace

void verify(const Program& program) {
  for (Value value = 0; value < program.size(); ++value) {
    NodeVerifier(program, value).run();
  }
  if (!program.buffer_of.empty()) {
    BufferVerifier(program).run();
  }
}

} // namespace ingot::compiler
