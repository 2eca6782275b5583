#pragma once

#include <map>
#include <set>

#include "compiler/ir/program.hpp"

namespace ingot::compiler {

/// The variables of a kernel. Variable `kFirstTerm + t` is the value of term t, which is an index.
enum Variable : std::uint8_t { kRow, kColumn, kDepth, kKey, kMatrix, kTap, kTurn, kFirstTerm };

/// The place of a term in its body.
using TermId = int;
constexpr TermId kAlways = -1;

/// One scalar of a thread's work.
struct Term {
  enum class Kind : std::uint8_t {
    constant,
    real,
    index,
    holds, ///< whether `index` is not negative
    load,  ///< 0 where its mask, the only operand, is false
    compute,
    reduce, ///< along the columns, as is a scan
    scan,
    line,    ///< in a matmul, the sum along the `bits` values of kKey
    loop,    ///< the same along kTurn, one after another. It may be 0 where a second operand is false
    run,     ///< in a matmul, the sum of each kRun columns
    product, ///< what the template computes; `bits` is an AttentionPart, kSecond or kScore
  };

  Kind kind = Kind::constant;
  DType dtype = DType::boolean;
  Op op = Op::copy;
  const Function* function = nullptr;
  std::vector<TermId> operands;
  Index index;
  std::uint64_t bits = 0; ///< a constant, the number of a real, or the value that is loaded
  bool exact = false;

  // These follow from the others.
  std::vector<TermId> indices; ///< the terms that `index` has as variables
  unsigned varies = 0;         ///< a bit for each Variable
  int level = 0;               ///< how many reductions must end first, one after another

  auto operator<=>(const Term&) const = default;
};

struct Store {
  Value value;
  Index address;
  TermId term;
  TermId mask = kAlways;
  unsigned varies = 0;   ///< of the threads that do it
  Op combine = Op::copy; ///< any other is atomic
};

struct Check {
  Value value;
  TermId holds;
  TermId term;
  unsigned varies = 0;
};

/// What one thread of a group does, with every value that is not stored computed in place.
class Body {
public:
  Body(const Program& program, const Group& group);
  /// As if the group had only this member, which then loads all the stored values that it needs.
  Body(const Program& program, const Group& group, const Group::Member& member);

  std::vector<Term> terms;
  std::vector<Store> stores;
  std::vector<Check> checks;
  /// The operands of a heavy op, at the variables of its template. A second matmul adds its right one.
  std::vector<TermId> factors;
  std::set<int> sources;

  [[nodiscard]] std::set<Value> reads() const;
  /// Whether each load of the value is from one of these addresses.
  [[nodiscard]] bool reads_only_at(Value value, const std::vector<Index>& addresses) const;

private:
  void add(const Group::Member& member);
  void add_side(const Group::Member& member, int side);
  TermId product(const Node& node, const Point& point, TermId mask);
  TermId inline_sum(const Node& node, Point point, TermId mask, TermId wanted = kAlways);
  TermId combination(const Node& node, const Point& point, TermId mask);
  void add_scatter(Value value, const Point& point, TermId mask, unsigned varies);
  TermId term_of(Value value, const Point& point, TermId mask);
  TermId define(Value value, const Point& point, TermId mask);
  TermId padded(Value value, const Point& point, const Point& conditions, TermId mask);
  Point indexed(const Node& node, const Point& point, TermId& mask);
  TermId keep(Term term);
  TermId constant(Scalar value);
  TermId index(const Index& value);
  TermId both(TermId mask, TermId condition);
  TermId where_non_negative(TermId mask, const Index& value);
  TermId inside(TermId term, const Index& low, const Index& high);
  TermId compute(Op op, std::vector<TermId> operands);
  TermId cast(TermId term, DType to, bool exact);

  const Program& program_;
  const Group& group_;
  std::map<Term, TermId> known_;
  std::map<Value, std::vector<Store>> members_; ///< by side
  int products_ = 0;
  std::optional<Index> keys_; ///< the length of every line
  std::map<std::tuple<Value, TermId, Point>, TermId> computed_;
};

/// The group that would compute this value alone.
Group group_of(const Program& program, Value value);
/// The thread's point in the member's domain; or one of its two.
Point point_of(const Program& program, const Group& group, const Group::Member& member, int side = 0);
/// Where the element that a thread has of this member is stored. Not for a scatter.
Index address_of(const Program& program, const Group& group, const Group::Member& member, int side = 0);

} // namespace ingot::compiler
