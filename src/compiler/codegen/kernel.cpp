#include "compiler/codegen/kernel.hpp"

#include <cctype>

#include "compiler/codegen/writer.hpp"

namespace ingot::compiler {
namespace {

using Kind = Group::Kind;

constexpr std::size_t kMostNamedOps = 6;

/// The stores and checks of the threads of one kind: those that have a column, or those that have only a row.
struct Effects {
  std::vector<Store> stores;
  std::vector<Check> checks;
  std::vector<TermId> terms;

  Effects(const Program& program, const Body& body, bool with_column) {
    const auto wanted = [&](unsigned varies) { return ((varies & 1U << kColumn) != 0) == with_column; };
    for (const Store& store : body.stores) {
      if (wanted(store.varies) && program.buffer_of[store.value] >= 0) {
        stores.push_back(store);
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

  void compute(Writer& writer) const {
    for (const TermId term : terms) {
      writer.name_of(term);
    }
  }

  /// Triton may give one element to several threads, and one of them could write it before another has read it.
  void write(Writer& writer, const Program& program, const Body& body) const {
    compute(writer);
    std::ranges::for_each(checks, std::bind_front(&Writer::check, &writer));
    for (const Value read : body.reads()) {
      if (std::ranges::count(stores, program.buffer_of[read], [&](auto& s) { return program.buffer_of[s.value]; }) >
          0) {
        writer.line("tl.debug_barrier()");
        break;
      }
    }
    std::ranges::for_each(stores, std::bind_front(&Writer::store, &writer));
  }
};

std::string joined(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) {
    text += name + ", ";
  }
  return text;
}

void name_kernel(Kernel& kernel, const Program& program, const Body& body) {
  kernel.name = name_of(kernel.geometry.kind);
  std::vector<std::string> ops;
  for (const int index : body.sources) {
    const Source& source = program.sources[index];
    kernel.line = source.line.empty() ? kernel.line : source.line;
    std::string op;
    std::ranges::copy_if(source.op, std::back_inserter(op),
                         [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
    if (const std::size_t known = ops.size(); !op.empty() && known < kMostNamedOps && place_in(ops, op) == known) {
      kernel.name += (op.starts_with('_') ? "" : "_") + op;
    }
  }
}

void write_loops(Writer& writer, const Program& program, const Body& body, const std::string& columns) {
  const Effects by_row(program, body, false);
  const Effects by_element(program, body, true);
  std::vector<TermId> all = by_row.terms;
  all.insert(all.end(), by_element.terms.begin(), by_element.terms.end());
  std::map<int, std::vector<TermId>> levels;
  for (const TermId id : writer.needed_by(all, true)) {
    if (body.terms[id].kind == Term::Kind::reduce) {
      levels[body.terms[id].level].push_back(id);
    }
  }
  for (const auto& [level, reductions] : levels) {
    writer.reduce_in_loop(reductions, columns);
  }
  // Every store waits for the last loop, so that none changes what an earlier loop reads.
  by_row.compute(writer);
  if (!by_element.terms.empty()) {
    writer.loop(by_element.terms, columns, [&] { by_element.write(writer, program, body); });
  }
  by_row.write(writer, program, body);
}

std::string kernel_source(Kernel& kernel, const Program& program, const Group& group, const Body& body) {
  Writer writer(program, body, kernel.parameters);
  const std::string columns = writer.addresses.text(group.columns);
  const std::int64_t whole = kernel.geometry.whole_columns;
  const bool loops = group.kind == Kind::reduction && whole == 0;
  std::string block = "tl.program_id(0)";
  if (group.kind == Kind::tiled) {
    writer.line("across = tl.cdiv(", columns, ", COLUMNS)");
    writer.line("column = (", block, " % across).to(INDEX) * COLUMNS + tl.arange(0, COLUMNS)[None, :]");
    block = "(" + block + " // across)";
  } else if (whole != 0) {
    writer.line("column = tl.arange(0, COLUMNS)[None, :].to(INDEX)");
  }
  writer.line("row = ", block, ".to(INDEX) * ROWS + tl.arange(0, ROWS)",
              group.kind == Kind::pointwise ? "" : "[:, None]");
  writer.line("row_mask = row < ", writer.addresses.text(group.rows));
  if (whole != 0 && group.columns == whole) {
    writer.masked &= ~(1U << kColumn);
  } else if (group.kind != Kind::pointwise && !loops) {
    writer.line("column_mask = column < ", columns);
  }
  if (loops) {
    write_loops(writer, program, body, columns);
  } else {
    const Effects by_row(program, body, false);
    by_row.compute(writer);
    Effects(program, body, true).write(writer, program, body);
    by_row.write(writer, program, body);
  }
  return concat("@triton.jit\ndef ", kernel.name, '(', joined(kernel.parameters.names()),
                "INDEX: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):\n", writer.lines());
}

std::string matmul_source(Kernel& kernel, const Program& program, const Group& group, const Body& body) {
  std::array<std::string, 3> bodies;
  for (const std::size_t side : {0, 1}) {
    Writer writer(program, body, kernel.parameters);
    const Term& factor = body.terms[body.factors[side]];
    const std::string value = writer.name_of(body.factors[side]);
    const bool masked = factor.kind == Term::Kind::load && (factor.varies & 1U << kDepth) != 0;
    writer.line("return ", masked ? value : concat("tl.where(depth_mask, ", value, ", 0.0)"));
    bodies[side] = writer.lines();
  }
  Writer writer(program, body, kernel.parameters);
  Effects(program, body, true).write(writer, program, body);
  bodies[2] = writer.lines();
  const Node& matmul = program[group.members.front().value];
  kernel.extents = matmul.shape;
  kernel.extents.push_back(program[matmul.operands[0]].shape[2]);
  for (const Index& extent : kernel.extents) {
    writer.addresses.must_fit(extent);
  }
  static constexpr std::array kHeads{"left(matrix, row, depth, row_mask, depth_mask, ",
                                     "right(matrix, depth, column, depth_mask, column_mask, ",
                                     "finish(product, matrix, row, column, row_mask, column_mask, "};
  std::string source;
  for (std::size_t index = 0; index < bodies.size(); ++index) {
    source += concat(index == 0 ? "" : "\n\n", "@triton.jit\ndef ", kHeads[index], "parameters):\n    ",
                     joined(kernel.parameters.names()), "= parameters\n", index == 1 ? "    row = column\n" : "",
                     bodies[index]);
  }
  return source;
}

} // namespace

std::vector<std::string> Parameters::names() const {
  std::vector<std::string> all;
  for (const auto& [letter, count] :
       {std::pair('p', pointers.size()), {'k', sizes.size()}, {'n', integers.size()}, {'f', reals.size()}}) {
    for (std::size_t index = 0; index < count; ++index) {
      all.push_back(concat(letter, index));
    }
  }
  return all;
}

Kernel generate(const Program& program, const Group& group) {
  const Body body(program, group);
  Kernel kernel{.geometry = geometry_of(program, group),
                .extents = {group.rows, group.columns},
                .has_checks = !body.checks.empty()};
  name_kernel(kernel, program, body);
  kernel.source = (group.kind == Kind::matmul ? matmul_source : kernel_source)(kernel, program, group, body);
  return kernel;
}

} // namespace ingot::compiler
