#pragma once

#include "compiler/codegen/writer.hpp"

namespace ingot::compiler {

/// The stores and checks of the threads of one kind: those that have a column, or those that have only a row.
class Effects {
public:
  Effects(const Program& program, const Body& body, bool with_column);

  std::vector<Store> stores;
  std::vector<Check> checks;
  /// All that those take.
  std::vector<TermId> terms;

  void compute(Writer& writer) const;
  void write(Writer& writer) const;

private:
  bool overwrites_reads_ = false;
};

} // namespace ingot::compiler
