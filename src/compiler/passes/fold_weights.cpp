#include <algorithm>
#include <iomanip>
#include <iterator>
#include <map>

#include "base/error.hpp"
#include "compiler/ir/builder.hpp"
#include "compiler/ir/heavy.hpp"
#include "compiler/passes/passes.hpp"

namespace ingot::compiler {
namespace {

// A folded tensor is held for good, beside its sources. A large one is folded only where each call would write it out.
constexpr std::int64_t kSmallBytes = 1 << 20;
constexpr std::int64_t kGrowth = 2;

/// What is known of a value that no call changes.
struct Fixed {
  std::array<std::uint64_t, 2> key{1, 2};
  std::int64_t source_bytes = 0;
  bool computes = false; ///< it takes more than a load and casts
  bool unpacks = false;  ///< it follows from a packed weight element by element
};

std::int64_t bytes_of(const Node& node) { return *count_of(node.shape).constant() * size_of(node.dtype); }

bool has_symbols(const Node& node) {
  bool found = node.op == Op::real;
  for (const auto* indices : {&node.shape, &node.at, &node.limits}) {
    for (const Index& index : *indices) {
      index.visit([&](const AtomRef& atom) { found |= atom->kind == Atom::Kind::symbol; });
    }
  }
  return found;
}

std::optional<Fixed> fixed_of(const Node& node, const std::vector<std::optional<Fixed>>& known) {
  const bool acts = node.op == Op::step || node.op == Op::check || node.op == Op::scores ||
                    (node.op == Op::input && node.text.empty());
  if (acts || has_symbols(node) || !std::ranges::all_of(node.operands, [&](Value v) { return known[v].has_value(); })) {
    return std::nullopt;
  }
  Fixed fixed{.source_bytes = node.op == Op::input ? bytes_of(node) : 0,
              .computes = !node.operands.empty() && node.op != Op::view && node.op != Op::cast,
              .unpacks = is_packed(node)};
  std::ostringstream text;
  text << info_of(node.op).name << node.dtype << info_of(node.combine).name << node.bits << node.exact << node.text
       << (node.function != nullptr ? node.function->name : "");
  for (const auto* indices : {&node.shape, &node.at, &node.limits}) {
    std::ranges::copy(*indices, std::ostream_iterator<Index>(text << ';', ","));
  }
  for (const auto* axes : {&node.axes, &node.order}) {
    std::ranges::copy(*axes, std::ostream_iterator<int>(text << ';', ","));
  }
  for (const Value operand : node.operands) {
    text << ';' << known[operand]->key[0] << ',' << known[operand]->key[1];
    fixed.source_bytes = std::min(fixed.source_bytes + known[operand]->source_bytes, std::int64_t{1} << 50);
    fixed.computes |= known[operand]->computes;
    fixed.unpacks |= known[operand]->unpacks && node.op != Op::reduce && !is_heavy(node.op) &&
                     (node.op != Op::gather || operand == node.operands[0]);
  }
  for (const char letter : text.str()) {
    fixed.key = {mix(fixed.key[0], letter), mix(fixed.key[1], fixed.key[0] + letter)};
  }
  return fixed;
}

/// The last computations on weights before something that varies uses them.
std::vector<bool> boundary(const Program& program, const std::vector<std::optional<Fixed>>& fixed) {
  enum Use : std::uint8_t { unused, inlined, written_out };
  std::vector<Use> uses(program.nodes.size());
  std::vector<bool> kept(program.nodes.size());
  for (const Value value : program.results()) {
    uses[value] = inlined;
  }
  for (Value value = program.size() - 1; value >= 0; --value) {
    const Node& node = program[value];
    const bool stored = node.op == Op::copy || node.op == Op::reduce || node.op == Op::scan || is_heavy(node.op);
    if (fixed[value] && uses[value] != unused && node.op != Op::view && node.op != Op::input) {
      const bool written = stored || uses[value] == written_out;
      const bool small = bytes_of(node) <= kSmallBytes && (written || fixed[value]->computes);
      kept[value] = fixed[value]->source_bytes > 0 && bytes_of(node) > 0 &&
                    (small || (written && bytes_of(node) <= kGrowth * fixed[value]->source_bytes));
      // A packed weight may get another layout, but it must not grow.
      kept[value] =
          kept[value] && (!fixed[value]->unpacks || (written && bytes_of(node) <= fixed[value]->source_bytes));
    }
    const bool needs_memory = node.op == Op::step;
    if (is_heavy(node.op) && !kept[value] && !(fixed[value] && uses[value] == unused)) {
      std::ranges::for_each(loaded_by(program, node), [&](Value operand) { uses[operand] = written_out; });
    }
    const Use use = node.op == Op::view ? std::max(uses[value], inlined) : needs_memory ? written_out : inlined;
    for (const Value operand :
         kept[value] || (fixed[value] && uses[value] == unused) ? std::vector<Value>() : node.operands) {
      uses[operand] = std::max(uses[operand], use);
    }
  }
  return kept;
}

} // namespace

void fold_weights(Program& program, Prepared& prepared) {
  std::vector<std::optional<Fixed>> fixed;
  fixed.reserve(program.nodes.size());
  for (const Node& node : program.nodes) {
    fixed.push_back(fixed_of(node, fixed));
  }
  const std::vector<bool> kept = boundary(program, fixed);
  Builder ahead;
  ahead.program.sources = program.sources;
  std::vector<Value> moved(program.nodes.size());
  for (Value value = 0; value < program.size(); ++value) {
    if (fixed[value]) {
      Node node = program[value];
      std::ranges::transform(node.operands, node.operands.begin(), [&](Value operand) { return moved[operand]; });
      ahead.source = node.source;
      moved[value] = ahead.add(std::move(node));
    }
  }
  std::map<std::string, int> numbers;
  program = pruned(
      rebuild(program, [&](Builder& builder, Node node, Value old) {
        if (!kept[old]) {
          return builder.add(std::move(node));
        }
        const Shape shape = sizes_along(node.shape, node.order);
        const std::string key =
            concat(std::hex, std::setfill('0'), std::setw(16), fixed[old]->key[0], std::setw(16), fixed[old]->key[1]);
        const auto [known, fresh] = numbers.try_emplace(key, numbers.size());
        if (fresh) {
          Point at(shape.size());
          for (std::size_t place = 0; place < shape.size(); ++place) {
            at[node.order[place]] = Index::variable(static_cast<int>(place), shape[place]);
          }
          ahead.program.outputs.push_back(ahead.view(moved[old], shape, at));
          prepared.keys.push_back(key);
        }
        const Value input = builder.add(
            {.op = Op::input, .dtype = node.dtype, .shape = shape, .number = prepared.first_input + known->second});
        return builder.view(input, node.shape, sizes_along(variables_of(node.shape), node.order));
      }).program);
  prepared.program = pruned(ahead.program);
}

} // namespace ingot::compiler
