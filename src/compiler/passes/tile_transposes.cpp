#include <cstdlib>

#include "compiler/ir/body.hpp"
#include "compiler/ir/simplify.hpp"
#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

// With fewer rows or columns, a tile would be mostly masked, and the cache serves the strided side well enough.
constexpr std::int64_t kLeastSide = 8;

/// After how many threads the address moves on to its neighbour, if that is not the next thread.
std::optional<Index> period_of(const Index& address, const Index& threads) {
  const auto step = [&](std::int64_t row) {
    const auto at = [&](std::int64_t x) {
      return address.evaluate(
          [&](const Atom& atom) { return atom.kind == Atom::Kind::variable && atom.id == kRow ? x : atom.hint; });
    };
    return std::abs(at(row) - at(0));
  };
  std::optional<Index> found;
  address.visit([&](const AtomRef& atom) {
    const auto rows =
        atom->kind == Atom::Kind::quotient && atom->varies ? exact_div(threads, atom->right) : std::nullopt;
    if (rows && std::min(rows->hint(), atom->right.hint()) >= kLeastSide && step(atom->right.hint()) == 1 &&
        step(1) > 1) {
      found = atom->right;
    }
  });
  return found;
}

/// The shortest run of threads over which a quotient in the address stays the same, if whole vectors fill that.
std::optional<Index> run_of(const Index& address, const Index& threads) {
  std::optional<Index> found;
  address.visit([&](const AtomRef& atom) {
    if (atom->kind == Atom::Kind::quotient && atom->varies && (!found || atom->right.hint() < found->hint())) {
      found = atom->right;
    }
  });
  return found && found->constant().value_or(1) % kLeastRun == 0 && exact_div(threads, *found) ? found : std::nullopt;
}

} // namespace

void tile_transposes(Program& program, bool for_cpu) {
  for (Group& group : program.groups) {
    if (group.kind != Group::Kind::pointwise) {
      continue;
    }
    const Body body(program, group);
    std::optional<Index> period;
    for (const Term& term : body.terms) {
      period = !period && term.kind == Term::Kind::load ? period_of(term.index, group.rows) : period;
    }
    for (const Store& store : body.stores) {
      period = period ? period : period_of(store.address, group.rows);
    }
    // The CPU device then divides once for each row, and loads whole lines, as for a pooling with the channels last.
    for (const Term& term : body.terms) {
      period = !period && for_cpu && term.kind == Term::Kind::load ? run_of(term.index, group.rows) : period;
    }
    if (period) {
      group = {Group::Kind::tiled, *exact_div(group.rows, *period), *period, 1, group.members};
    }
  }
}

} // namespace ingot::compiler
