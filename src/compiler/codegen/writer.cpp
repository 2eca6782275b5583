#include "compiler/codegen/writer.hpp"

#include "compiler/codegen/operators.hpp"
#include "compiler/ir/heavy.hpp"

namespace ingot::compiler {
namespace {

using Kind = Term::Kind;

constexpr std::array<std::string_view, kFirstTerm> kVariables{"row", "column", "depth", "key", "matrix", "tap", "turn"};

bool follows_column(const Term& term) { return (term.varies & 1U << kColumn) != 0; }

} // namespace

Writer::Writer(const Program& program, const Body& body, Parameters& parameters)
    : addresses(parameters,
                [this](int id) {
                  return id < kFirstTerm ? std::string(kVariables[id]) : name_of(id - kFirstTerm) + ".to(INDEX)";
                }),
      program_(program), body_(body), parameters_(parameters) {}

std::string Writer::fresh_name() { return concat('v', count_++); }

std::string Writer::name_of(TermId term) {
  if (const auto known = names_.find(term); known != names_.end()) {
    return known->second;
  }
  give(term, expression(term));
  return names_[term];
}

void Writer::give(TermId term, const std::string& text) { line(names_[term] = fresh_name(), " = ", text); }

void Writer::block(std::string_view head, const std::function<void()>& inside) {
  const auto outside = names_;
  line(head);
  indent_ += "    ";
  inside();
  indent_.resize(indent_.size() - 4);
  names_ = outside;
}

std::string Writer::tile_of(TermId id, unsigned variables) {
  if (variables == 0) {
    return name_of(id);
  }
  // Triton pipelines a load only if it feeds the matmul directly, with no broadcast between.
  const Term& term = body_.terms[id];
  return term.kind == Kind::load
             ? load_text(term, term.varies | variables)
             : concat("tl.where(", mask_text(variables), ", ", name_of(id), ", ", constant_text({term.dtype, 0}), ')');
}

std::string Writer::mask_text(unsigned varies, TermId more) {
  std::string text = more == kAlways ? "" : name_of(more);
  for (const int variable : {kRow, kColumn, kDepth, kKey}) {
    if ((varies & masked & 1U << variable) != 0) {
      text += concat(text.empty() ? "" : " & ", kVariables[variable], "_mask");
    }
  }
  return text;
}

std::string Writer::address_text(Value value, const Index& address, unsigned varies, bool writes) {
  std::vector<Parameters::Pointer>& pointers = parameters_.pointers;
  const int pointer = parameters_.pointer_to(program_, value).value_or(static_cast<int>(pointers.size()));
  if (pointer == std::ssize(pointers)) {
    pointers.push_back({program_.buffer_of[value], program_[value].dtype});
  }
  (writes ? pointers[pointer].writes : pointers[pointer].reads) = true;
  std::string text = concat('p', pointer, " + (");
  text += addresses.text(address);
  address.visit([&](const AtomRef& atom) {
    if (atom->kind == Atom::Kind::variable) {
      varies &= ~(atom->id < kFirstTerm ? 1U << atom->id : body_.terms[atom->id - kFirstTerm].varies);
    }
  });
  // The pointers must have the shape of the mask and the values.
  for (const int variable : {kRow, kColumn, kDepth, kKey}) {
    text += (varies & 1U << variable) != 0 ? concat(" + ", kVariables[variable], " * 0") : "";
  }
  return text + ')';
}

std::string Writer::load_text(const Term& term, unsigned varies) {
  const std::string address = address_text(static_cast<Value>(term.bits), term.index, varies, false);
  const std::string mask = mask_text(varies, term.operands.empty() ? kAlways : term.operands[0]);
  // What each row shares is worth keeping in any case.
  const std::string_view policy = (varies & 1U << kRow) != 0 ? eviction : "evict_last";
  return concat("tl.load(", address, mask.empty() ? "" : concat(", ", mask, is_floating(term.dtype) ? ", 0.0" : ", 0"),
                eviction.empty() || !follows_column(term) ? "" : concat(", eviction_policy=\"", policy, '"'), ')');
}

void Writer::load_ahead(const std::vector<TermId>& terms) {
  std::vector<TermId> loads;
  std::ranges::copy_if(needed_by(terms, true), std::back_inserter(loads),
                       [&](TermId id) { return body_.terms[id].kind == Kind::load && body_.terms[id].level == 0; });
  // With programmatic dependent launch, a kernel may load weights while the one before it still runs.
  std::ranges::stable_partition(loads, [&](TermId id) {
    const Term& term = body_.terms[id];
    return term.indices.empty() && program_[static_cast<Value>(term.bits)].op == Op::input;
  });
  std::ranges::for_each(loads, [&](TermId id) { name_of(id); });
}

std::string Writer::combined_operand(const Term& term) {
  const std::string operand = name_of(term.operands[0]);
  const std::string identity = constant_text(identity_of(term.op, term.dtype));
  const std::string mask = mask_text(1U << kColumn);
  const std::string text = mask.empty() ? operand : concat("tl.where(", mask, ", ", operand, ", ", identity, ')');
  const bool whole = body_.terms[term.operands[0]].varies == (1U << kRow | 1U << kColumn);
  return whole ? text : concat("tl.broadcast_to(", text, ", [ROWS, COLUMNS])");
}

std::string Writer::sum_in_turn(const Term& term) {
  for (const TermId id : needed_by(term.operands, false)) {
    if ((body_.terms[id].varies & 1U << kTurn) == 0) {
      name_of(id);
    }
  }
  std::string zeros = "row * 0";
  for (const int variable : {kColumn, kKey}) {
    zeros += (term.varies & 1U << variable) != 0 ? concat(" + ", kVariables[variable], " * 0") : "";
  }
  const std::string total = fresh_name();
  line(total, " = (", zeros, ").to(", type_text(term.dtype), ')');
  const std::string turns = term.operands.size() == 1 ? constant_text({DType::int32, term.bits})
                                                      : concat("(is_any(", name_of(term.operands[1]),
                                                               " & row_mask).to(tl.int32) * ", term.bits, ')');
  block(concat("for turn in range(", turns, ".to(INDEX)):"), [&] { line(total, " += ", name_of(term.operands[0])); });
  return total;
}

std::string Writer::expression(TermId id) {
  const Term& term = body_.terms[id];
  switch (term.kind) {
  case Kind::constant:
    return constant_text({term.dtype, term.bits});
  case Kind::real:
    return concat('f', place_in(parameters_.reals, static_cast<int>(term.bits)));
  case Kind::index:
    return term.index.varies() ? concat('(', addresses.text(term.index), ").to(tl.int64)")
                               : addresses.integer_text(term.index);
  case Kind::holds:
    return addresses.is_non_negative_text(term.index);
  case Kind::load:
    return load_text(term, term.varies);
  case Kind::reduce: {
    const std::string total =
        concat("tl.reduce(", combined_operand(term), ", 1, ", combiner_text(term.op), ")[:, None]");
    // A sum of -0.0 alone is 0.0.
    return term.op == Op::add && is_floating(term.dtype) ? total + " + 0.0" : total;
  }
  case Kind::scan: {
    const std::string combiner = combiner_text(term.op);
    const std::string operand = combined_operand(term);
    const std::string block = fresh_name();
    line(block, " = ", operand);
    const auto carry = carries_.find(id);
    const std::string before = carry == carries_.end() ? constant_text(identity_of(term.op, term.dtype)) : fresh_name();
    if (carry != carries_.end()) {
      line(before, " = ", carry->second);
      line(carry->second, " = ", combiner, '(', before, ", tl.reduce(", block, ", 1, ", combiner, ")[:, None])");
    }
    return concat(combiner, '(', before, ", tl.associative_scan(", block, ", 1, ", combiner, "))");
  }
  case Kind::product:
    return std::array{"product", "largest", "total", "second", "score"}.at(term.bits);
  case Kind::line:
    return concat("tl.sum(tl.where(key_mask, ", name_of(term.operands[0]), ", 0.0), 1)[:, None]");
  case Kind::loop:
    return sum_in_turn(term);
  case Kind::run:
    return concat("sums_of_runs(", name_of(term.operands[0]), ", ", kRun, ", row)");
  default:
    std::vector<std::string> names;
    std::ranges::transform(term.operands, std::back_inserter(names), [&](TermId other) { return name_of(other); });
    return operator_text(term, body_.terms[term.operands.back()].dtype, names);
  }
}

void Writer::store(const Store& store) {
  const std::string value = name_of(store.term);
  const std::string address = address_text(store.value, store.address, store.varies, true);
  const std::string mask = mask_text(store.varies, store.mask);
  const bool atomic = store.combine != Op::copy;
  line(atomic ? concat("tl.atomic_", info_of(store.combine).name) : "tl.store", '(', address, ", ", value, ", ", mask,
       atomic ? ", sem=\"relaxed\")" : ")");
}

/// An assertion's text is fixed, so the value is printed just ahead of it. Triton prints only ASCII.
/// A kernel that has reported the failure to its caller goes on, so no mask may rely on a check.
void Writer::check(const std::vector<Check>& checks) {
  std::vector<std::string> failures;
  std::string any;
  for (const Check& check : checks) {
    const std::string holds = name_of(check.holds);
    line(failures.emplace_back(fresh_name()), " = ~", holds, " & ", mask_text(check.varies));
    any += (any.empty() ? "" : " | ") + failures.back();
  }
  const auto report = [&](std::size_t index) {
    const std::string& text = program_[checks[index].value].text;
    const auto other = std::find_if(text.rbegin(), text.rend(), [](unsigned char c) { return c < ' ' || c > '~'; });
    const std::string values = name_of(checks[index].term);
    const std::string value = fresh_name();
    line(value, " = one_of(", values, ", ", failures[index], ')');
    block(concat("if not reported(True, ", string_text(text), ", ", value, "):"), [&] {
      line("tl.device_print(", string_text({other.base(), text.end()}), ", ", value, ')');
      line("tl.device_assert(False, ", string_text(text), ')');
    });
  };
  // The threads of a block must meet to agree on a branch, so all the checks share one.
  block(concat("if is_any(", any, "):"), [&] {
    for (std::size_t index = 0; index < checks.size(); ++index) {
      checks.size() == 1 ? report(0) : block(concat("if is_any(", failures[index], "):"), [&] { report(index); });
    }
  });
}

std::set<TermId> Writer::needed_by(const std::vector<TermId>& terms, bool through_reductions) const {
  std::set<TermId> needed(terms.begin(), terms.end());
  // What a term needs comes before it, so the walk meets each addition.
  for (auto at = needed.rbegin(); at != needed.rend(); ++at) {
    if (const Term& term = body_.terms[*at];
        term.kind != Kind::loop && (through_reductions || term.kind != Kind::reduce)) {
      needed.insert(term.operands.begin(), term.operands.end());
      needed.insert(term.indices.begin(), term.indices.end());
    }
  }
  return needed;
}

void Writer::loop(const std::vector<TermId>& terms, const std::string& columns, const std::function<void()>& inside) {
  for (const TermId id : needed_by(terms, false)) {
    if (const Term& term = body_.terms[id]; term.kind == Kind::scan) {
      line(carries_[id] = fresh_name(), " = tl.broadcast_to(", constant_text(identity_of(term.op, term.dtype)),
           ", [ROWS, 1])");
    } else if (!follows_column(term)) {
      name_of(id);
    }
  }
  block(concat("for start in range(0, tl.cast(", columns, ", INDEX), COLUMNS):"), [&] {
    line("column = start + tl.arange(0, COLUMNS)[None, :].to(INDEX)");
    line("column_mask = column < ", columns);
    inside();
  });
  carries_.clear();
}

void Writer::reduce_in_loop(const std::vector<TermId>& reductions, const std::string& columns) {
  std::vector<TermId> operands;
  std::map<TermId, std::string> totals;
  for (const TermId id : reductions) {
    const Term& term = body_.terms[id];
    operands.push_back(term.operands[0]);
    line(totals[id] = fresh_name(), " = tl.broadcast_to(", constant_text(identity_of(term.op, term.dtype)),
         ", [ROWS, COLUMNS])");
  }
  loop(operands, columns, [&] {
    for (const auto& [id, total] : totals) {
      const std::string operand = combined_operand(body_.terms[id]);
      line(total, " = ", combiner_text(body_.terms[id].op), '(', total, ", ", operand, ')');
    }
  });
  for (const auto& [id, total] : totals) {
    line(names_[id] = fresh_name(), " = tl.reduce(", total, ", 1, ", combiner_text(body_.terms[id].op), ")[:, None]");
  }
}

} // namespace ingot::compiler
