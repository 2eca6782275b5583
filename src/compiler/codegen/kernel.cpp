#include "compiler/codegen/kernel.hpp"

#include <cctype>

#include "compiler/codegen/heavy.hpp"
#include "compiler/codegen/library.hpp"
#include "compiler/ir/prove.hpp"

namespace ingot::compiler {
namespace {

using Kind = Group::Kind;

constexpr std::size_t kMostNamedOps = 6;

void name_kernel(Kernel& kernel, const Program& program, const Group& group, const Body& body) {
  kernel.name = group.kind == Kind::heavy ? info_of(program[group.members.front().value].op).name : name_of(group.kind);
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
  // A template's time is its own op's, whatever rides in it.
  if (const std::string& line = program.sources[program[group.members.front().value].source].line;
      group.kind == Kind::heavy && !line.empty()) {
    kernel.line = line;
  }
}

void point_to_boxes(Parameters& parameters, const Program& program, Body& body) {
  const std::set<Value> reads = body.reads();
  for (Store& store : body.stores) {
    const Node& node = program[store.value];
    const int buffer = program.buffer_of[store.value];
    if (node.op != Op::scatter || !node.limits.empty() ||
        std::ranges::any_of(reads, [&](Value read) { return program.buffer_of[read] == buffer; })) {
      continue;
    }
    const Shape& sizes = program.domain(store.value).shape;
    const std::optional<Strided> box = linear(flatten(node.at, node.shape, node.order), sizes.size());
    if (box && is_non_negative(box->offset) && std::ranges::all_of(box->strides, is_non_negative)) {
      if (std::ranges::count(parameters.pointers, store.value, &Parameters::Pointer::scatter) == 0) {
        parameters.pointers.push_back({buffer, node.dtype, false, true, store.value, *box, sizes});
      }
      store.address = store.address - box->offset;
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
    const bool last = level == levels.rbegin()->first && by_element.terms.empty();
    writer.eviction = last ? "evict_first" : "evict_last";
    writer.reduce_in_loop(reductions, columns);
  }
  writer.eviction = "evict_first";
  // Every store waits for the last loop, so that none changes what an earlier loop reads.
  by_row.compute(writer);
  if (!by_element.terms.empty()) {
    writer.loop(by_element.terms, columns, [&] { by_element.write(writer); });
  }
  by_row.write(writer);
}

std::string kernel_source(Kernel& kernel, const Program& program, const Group& group, const Body& body) {
  Writer writer(program, body, kernel.parameters);
  const std::string columns = writer.addresses.text(group.columns);
  const std::int64_t whole = kernel.geometry.whole_columns;
  const bool loops = group.kind == Kind::reduction && whole == 0;
  // A kernel that shares its launch gets a parameter in place of this line.
  writer.line("block = tl.program_id(0)");
  std::string block = "block";
  if (group.kind == Kind::tiled) {
    writer.line("across = tl.cdiv(", columns, ", COLUMNS)");
    writer.line("column = (block % across).to(INDEX) * COLUMNS + tl.arange(0, COLUMNS)[None, :]");
    block = "(block // across)";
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
    const Effects by_element(program, body, true);
    std::vector<TermId> all = by_row.terms;
    all.insert(all.end(), by_element.terms.begin(), by_element.terms.end());
    writer.load_ahead(all);
    by_row.compute(writer);
    by_element.write(writer);
    by_row.write(writer);
  }
  return concat("@triton.jit\ndef ", kernel.name, '(', kernel.parameters.list(),
                "INDEX: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):\n", writer.lines());
}

} // namespace

std::optional<int> Parameters::pointer_to(const Program& program, Value value) const {
  const auto found = std::ranges::find_if(pointers, [&](const Pointer& pointer) {
    return pointer.scatter ? pointer.scatter == value
                           : pointer.buffer == program.buffer_of[value] && pointer.dtype == program[value].dtype;
  });
  return found == pointers.end() ? std::nullopt : std::optional(static_cast<int>(found - pointers.begin()));
}

std::vector<std::string> Parameters::names() const {
  std::vector<std::string> all;
  for (const auto& [letter, count] :
       {std::pair('p', pointers.size()), {'k', sizes.size()}, {'n', integers.size()}, {'f', reals.size()}}) {
    for (std::size_t index = 0; index < count; ++index) {
      all.push_back(concat(letter, index));
    }
  }
  if (has_scratch) {
    all.emplace_back("scratch");
  }
  return all;
}

std::string Parameters::list() const {
  std::string text;
  for (const std::string& name : names()) {
    text += name + ", ";
  }
  return text;
}

Kernel generate(const Program& program, const Group& group) {
  Body body(program, group);
  Kernel kernel{.geometry = geometry_of(program, group),
                .extents = {group.rows, group.columns},
                .has_checks = !body.checks.empty()};
  name_kernel(kernel, program, group, body);
  point_to_boxes(kernel.parameters, program, body);
  if (group.kind == Kind::heavy) {
    generate_heavy(kernel, program, group, body);
  } else {
    kernel.source = kernel_source(kernel, program, group, body);
  }
  return kernel;
}

} // namespace ingot::compiler
