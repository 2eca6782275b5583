#include <algorithm>

#include "base/error.hpp"
#include "device/cpu/tile/kernel.hpp"
#include "device/cpu/tile/routines/routines.hpp"

namespace ingot::tile {
namespace {

constexpr size_t any_number = ~size_t{0};

Shape without_axis(const Shape& shape, int dropped) {
  Shape result;
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (axis != dropped) {
      result.bits[result.rank++] = shape.bits[axis];
    }
  }
  return result;
}

/// The rules of one instruction, but for its body.
class Rules {
public:
  Rules(const Kernel& kernel, const Instruction& instruction) : kernel_(kernel), at_(instruction) {}

  void expect(bool holds, const char* what) const {
    if (!holds) {
      fail(Fault::package, "verifying tile program ", kernel_.strings[0], ": instruction with opcode ",
           static_cast<int>(at_.opcode), " at \"", kernel_.strings[at_.source], "\": expected ", what);
    }
  }

  void check() const {
    switch (at_.opcode) {
    case Opcode::constant:
      counts(1, 0, 1);
      expect(out().element != Element::ptr, "a number");
      return expect(width(out().element) == 64 || at_.immediates[0] >> width(out().element) == 0, "bits that fit");
    case Opcode::iota:
      counts(1, 0, 0);
      return expect(out().element == Element::i32, "an i32 result");
    case Opcode::program_id:
    case Opcode::program_count:
      counts(1, 0, 1);
      return expect(out() == Type{Element::i32, {}} && at_.immediates[0] < 3, "an axis below 3 and an i32 scalar");
    case Opcode::map:
      return map();
    case Opcode::convert:
      return convert();
    case Opcode::reshape:
      counts(1, 1, 0);
      return expect(out().element == in(0).element && out().shape.mask() == in(0).shape.mask(), "as many elements");
    case Opcode::broadcast:
      return broadcast();
    case Opcode::transpose:
      return transpose();
    case Opcode::join:
      counts(1, 2, 0);
      return expect(in(0) == in(1) && out().element != Element::ptr && is_pair(out(), in(0)), "two halves of numbers");
    case Opcode::split:
      counts(1, 1, 1);
      return expect(at_.immediates[0] < 2 && is_pair(in(0), out()), "one side of a last axis of 2");
    case Opcode::offset:
      counts(1, 2, 1);
      expect(in(0).element == Element::ptr && out() == in(0), "pointers");
      return expect(is_integer(in(1).element) && in(1).shape == out().shape, "an integer for each pointer");
    case Opcode::load:
      counts(1, 3, 1);
      expect(at_.immediates[0] < 2 && out() == in(2), "a result like its default");
      return access();
    case Opcode::store:
      counts(0, 3, 0);
      return access();
    case Opcode::atomic:
      return atomic();
    case Opcode::dot:
      return dot();
    case Opcode::reduce:
    case Opcode::scan:
      return combine();
    case Opcode::gather:
      return gather();
    case Opcode::histogram:
      counts(1, 1, 0);
      return expect(in(0).element == Element::i32 && out().element == Element::i32, "i32 tiles");
    case Opcode::assertion:
      counts(0, 1, 1);
      return expect(in(0).element == Element::i1 && is_string(0), "conditions and a message");
    case Opcode::print:
      counts(0, at_.operands.empty() ? 0 : 1, 2);
      expect(at_.operands.empty() || in(0).element != Element::ptr, "numbers");
      return expect(is_string(0) && at_.immediates[1] <= static_cast<uint64_t>(Notation::hexadecimal), "a format");
    case Opcode::block:
      return counts(any_number, 0, 0);
    case Opcode::loop:
      return counts(0, any_number, 0);
    case Opcode::when:
      counts(0, 1, 0);
      return expect(in(0) == Type{Element::i1, {}}, "a scalar condition");
    case Opcode::jump:
      return counts(0, any_number, 1);
    }
  }

private:
  [[nodiscard]] const Type& in(size_t index) const { return kernel_.values[at_.operands[index]]; }
  [[nodiscard]] const Type& out(size_t index = 0) const { return kernel_.values[at_.results[index]]; }
  [[nodiscard]] bool is_string(size_t index) const { return at_.immediates[index] < kernel_.strings.size(); }

  void counts(size_t results, size_t operands, size_t immediates) const {
    expect(results == any_number || results == at_.results.size(), "another number of results");
    expect(operands == any_number || operands == at_.operands.size(), "another number of operands");
    expect(immediates == any_number || immediates == at_.immediates.size(), "another number of immediates");
  }

  [[nodiscard]] int axis(size_t immediate) const {
    expect(at_.immediates[immediate] < static_cast<uint64_t>(in(0).shape.rank), "an axis of its operand");
    return static_cast<int>(at_.immediates[immediate]);
  }

  static bool is_pair(const Type& pair, const Type& half) {
    const int last = half.shape.rank;
    return pair.shape.rank == last + 1 && pair.shape.bits[last] == 1 &&
           half == Type{pair.element, without_axis(pair.shape, last)};
  }

  void map() const {
    counts(1, any_number, 1);
    expect(is_string(0), "a function's name");
    const std::string& name = kernel_.strings[at_.immediates[0]];
    if (name == "select") {
      counts(1, 3, 1);
      return expect(in(0) == Type{Element::i1, out().shape} && in(1) == out() && in(2) == out(), "a condition each");
    }
    const Function* function = find_function(name);
    expect(function != nullptr, "a function that this runtime has");
    counts(1, function->arity, 1);
    for (size_t index = 1; index < function->arity; ++index) {
      expect(in(index) == in(0), "operands of one type");
    }
    expect(function->accepts(in(0).element), "elements that the function takes");
    expect(out() == Type{function->has(Function::compares) ? Element::i1 : in(0).element, in(0).shape}, "its result");
  }

  void convert() const {
    counts(1, 1, 1);
    expect(at_.immediates[0] <= static_cast<uint64_t>(Conversion::bits), "a known conversion");
    expect(in(0).shape == out().shape, "equal shapes");
    const Element from = in(0).element;
    const Element to = out().element;
    switch (static_cast<Conversion>(at_.immediates[0])) {
    case Conversion::bits:
      return expect(width(from) == width(to), "equal widths");
    case Conversion::toward_zero:
      return expect(is_float(from) && is_float(to), "floats");
    default:
      return expect(from != Element::ptr && to != Element::ptr, "numbers");
    }
  }

  void broadcast() const {
    counts(1, 1, 0);
    const Shape& from = in(0).shape;
    expect(in(0).element == out().element && (from.rank == 0 || from.rank == out().shape.rank), "equal ranks");
    for (int axis = 0; axis < from.rank; ++axis) {
      expect(from.bits[axis] == 0 || from.bits[axis] == out().shape.bits[axis], "only sizes of 1 to grow");
    }
  }

  void transpose() const {
    counts(1, 1, any_number);
    counts(1, 1, in(0).shape.rank);
    Type expected = in(0);
    for (size_t index = 0; index < at_.immediates.size(); ++index) {
      expect(std::ranges::count(at_.immediates, at_.immediates[index]) == 1, "each axis once");
      expected.shape.bits[index] = in(0).shape.bits[axis(index)];
    }
    expect(out() == expected, "the permuted shape");
  }

  void access() const {
    const Shape& shape = in(0).shape;
    expect(in(0).element == Element::ptr && in(1) == Type{Element::i1, shape}, "pointers and their mask");
    expect(in(2).shape == shape && in(2).element != Element::ptr && in(2).element != Element::i1, "a number each");
  }

  void atomic() const {
    counts(1, any_number, 1);
    expect(at_.immediates[0] <= static_cast<uint64_t>(Atomic::bit_xor), "a known atomic operation");
    const auto operation = static_cast<Atomic>(at_.immediates[0]);
    counts(1, operation == Atomic::compare ? 4 : 3, 1);
    access();
    expect(out() == in(2) && out() == in(at_.operands.size() - 1), "values of one type");
    expect(width(out().element) >= 16, "elements of at least 16 bits");
    expect(is_integer(out().element) || operation <= Atomic::add, "integers");
  }

  void dot() const {
    counts(1, 3, 0);
    const Shape& a = in(0).shape;
    const Shape& b = in(1).shape;
    const Shape& c = in(2).shape;
    expect(out() == in(2) && a.rank == 3 && b.rank == 3 && c.rank == 3, "operands of rank 3");
    expect(a.bits[0] == c.bits[0] && b.bits[0] == c.bits[0], "equal batches");
    expect(a.bits[1] == c.bits[1] && a.bits[2] == b.bits[1] && b.bits[2] == c.bits[2], "matching sizes");
    const Element sum = out().element;
    expect(sum == Element::i32 || sum == Element::f32 || sum == Element::f64, "a sum in i32, f32 or f64");
    expect(in(0).element == sum && in(1).element == sum, "elements of one type");
  }

  void combine() const {
    expect(!at_.operands.empty(), "an operand");
    const bool scan = at_.opcode == Opcode::scan;
    counts(at_.operands.size(), any_number, scan ? 2 : 1);
    expect(!scan || at_.immediates[1] < 2, "a direction");
    const Shape reduced = without_axis(in(0).shape, axis(0));
    for (size_t index = 0; index < at_.operands.size(); ++index) {
      expect(in(index).shape == in(0).shape && in(index).element != Element::ptr, "numbers of one shape");
      expect(out(index) == Type{in(index).element, scan ? in(0).shape : reduced}, "a result for each operand");
    }
    for (const Instruction& inner : at_.body) {
      constexpr std::array allowed{Opcode::constant, Opcode::map, Opcode::convert, Opcode::jump};
      expect(std::ranges::find(allowed, inner.opcode) != allowed.end(), "only arithmetic in a combiner");
      for (const uint32_t result : inner.results) {
        const Type& type = kernel_.values[result];
        expect(type.shape.rank == 0 && type.element != Element::ptr, "only scalar numbers in a combiner");
      }
    }
  }

  void gather() const {
    counts(1, 2, 1);
    expect(in(0).element != Element::ptr && in(1).element == Element::i32, "numbers and i32 indices");
    expect(out() == Type{in(0).element, in(1).shape} && in(0).shape.rank == in(1).shape.rank, "a result each");
    expect(without_axis(in(0).shape, axis(0)) == without_axis(in(1).shape, axis(0)), "the other axes to match");
  }

  const Kernel& kernel_;
  const Instruction& at_;
};

/// `targets` holds, for each construct that a jump can name, the values that it sets; the innermost is last.
void verify_body(const Kernel& kernel, const std::vector<Instruction>& body,
                 std::vector<std::span<const uint32_t>>& targets) {
  if (body.empty()) {
    fail(Fault::package, "verifying tile program ", kernel.strings[0], ": a body is empty");
  }
  for (const Instruction& at : body) {
    const Rules rules(kernel, at);
    rules.check();
    const bool ends = at.opcode == Opcode::jump || at.opcode == Opcode::loop;
    rules.expect(ends == (&at == &body.back()), "a jump or a loop at the end of a body, and only there");
    if (at.opcode == Opcode::jump) {
      rules.expect(at.immediates[0] < targets.size(), "a target that encloses it");
      const auto type = [&](uint32_t value) { return kernel.values[value]; };
      const auto target = targets[targets.size() - 1 - at.immediates[0]];
      rules.expect(std::ranges::equal(at.operands, target, {}, type, type), "the types of its target");
    } else if (at.opcode == Opcode::when) {
      verify_body(kernel, at.body, targets);
    } else if (at.opcode == Opcode::block || at.opcode == Opcode::loop) {
      targets.emplace_back(at.opcode == Opcode::block ? at.results : at.parameters);
      verify_body(kernel, at.body, targets);
      targets.pop_back();
    } else if (at.opcode == Opcode::reduce || at.opcode == Opcode::scan) {
      std::vector<std::span<const uint32_t>> only{std::span(at.parameters).first(at.operands.size())};
      verify_body(kernel, at.body, only);
    }
  }
}

} // namespace

void verify(const Kernel& kernel) {
  for (const uint32_t parameter : kernel.parameters) {
    const Type& type = kernel.values[parameter];
    if (type.shape.rank != 0 || type.element == Element::i1 || (is_float(type.element) && width(type.element) == 8)) {
      fail(Fault::package, "verifying tile program ", kernel.strings[0], ": parameter ", parameter,
           " is not a scalar that a launch can pass");
    }
  }
  std::vector<std::span<const uint32_t>> targets(1);
  verify_body(kernel, kernel.body, targets);
}

} // namespace ingot::tile
