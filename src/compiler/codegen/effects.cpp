#include "compiler/codegen/effects.hpp"

namespace ingot::compiler {

Effects::Effects(const Program& program, const Body& body, bool with_column) {
  const auto wanted = [&](unsigned varies) { return ((varies & 1U << kColumn) != 0) == with_column; };
  std::set<int> read;
  for (const Value value : body.reads()) {
    read.insert(program.buffer_of[value]);
  }
  for (const Store& store : body.stores) {
    if (wanted(store.varies) && program.buffer_of[store.value] >= 0) {
      stores.push_back(store);
      overwrites_reads_ = overwrites_reads_ || read.contains(program.buffer_of[store.value]);
      terms.insert(terms.end(), {store.term, store.mask == kAlways ? store.term : store.mask});
      store.address.visit([&](const AtomRef& atom) {
        if (atom->kind == Atom::Kind::variable && atom->id >= kFirstTerm) {
          terms.push_back(atom->id - kFirstTerm);
        }
      });
    }
  }
  for (const Check& check : body.checks) {
    if (wanted(check.varies)) {
      checks.push_back(check);
      terms.push_back(check.holds);
    }
  }
}

void Effects::compute(Writer& writer) const {
  for (const TermId term : terms) {
    writer.name_of(term);
  }
}

void Effects::write(Writer& writer) const {
  compute(writer);
  if (!checks.empty()) {
    writer.check(checks);
  }
  // Triton may give one element to several threads, and one of them could write it before another has read it.
  if (overwrites_reads_) {
    writer.line("tl.debug_barrier()");
  }
  std::ranges::for_each(stores, std::bind_front(&Writer::store, &writer));
}

} // namespace ingot::compiler
