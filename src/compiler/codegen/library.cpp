#include "compiler/codegen/library.hpp"

#include <cmath>
#include <utility>

#include "compiler/ir/heavy.hpp"
#include "compiler/ir/simplify.hpp"

namespace ingot::compiler {
namespace {

using Kind = Term::Kind;

std::optional<TermId> only_user_of(TermId term, const std::vector<Term>& terms, const std::vector<TermId>& stored,
                                   const std::set<TermId>& needed) {
  std::vector<TermId> users;
  std::ranges::copy_if(needed, std::back_inserter(users),
                       [&](TermId other) { return std::ranges::count(terms[other].operands, term) > 0; });
  return users.size() == 1 && std::ranges::count(stored, term) == 0 ? std::optional(users[0]) : std::nullopt;
}

class Matcher {
public:
  Matcher(const Program& program, const Node& node, const Body& body, const Effects& effects,
          const std::set<TermId>& needed)
      : terms_(body.terms), stored_(effects.terms), needed_(needed), op_(node.op), extents_(extents_of(program, node)),
        dtype_(program[node.operands[0]].dtype) {}

  [[nodiscard]] std::optional<LibraryTerms> run(TermId product) const {
    std::optional<LibraryTerms> longest;
    for (std::optional next = LibraryTerms{product, product}; next; next = extended(*next)) {
      if (const auto rounded = rounding_of(next->sum)) {
        next->rounded = *rounded;
        longest = next;
      }
    }
    return longest;
  }

private:
  [[nodiscard]] std::optional<TermId> only_user(TermId term) const {
    return only_user_of(term, terms_, stored_, needed_);
  }

  /// A bfloat16 that may stay wider still has its term, though nothing may use that.
  [[nodiscard]] std::optional<TermId> rounding_of(TermId sum) const {
    for (TermId id = sum; id < std::ssize(terms_); ++id) {
      const Term& term = terms_[id];
      const bool casts = term.op == Op::cast && term.operands[0] == sum &&
                         (only_user(sum) == id || (dtype_ == DType::bfloat16 && !term.exact));
      if (term.dtype == dtype_ && (id == sum || casts)) {
        return id;
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] std::optional<double> constant(TermId id) const {
    const Term& term = terms_[id];
    return term.kind == Kind::constant ? std::optional(Scalar{term.dtype, term.bits}.real()) : std::nullopt;
  }

  /// A library takes a factor of 0 to mean that it need not read, and then loses the NaNs.
  [[nodiscard]] std::optional<double> factor_of(const Term& term) const {
    const auto factor = term.op == Op::mul && op_ == Op::matmul ? constant(term.operands[1]) : std::nullopt;
    return factor && std::isnormal(*factor) ? factor : std::nullopt;
  }

  [[nodiscard]] std::optional<LibraryTerms> with_addend(LibraryTerms found, TermId addend) const {
    const std::optional<double> factor = factor_of(terms_[addend]);
    addend = factor ? terms_[addend].operands[0] : addend;
    addend = terms_[addend].op == Op::cast ? terms_[addend].operands[0] : addend;
    const Term& load = terms_[addend];
    const bool plain = load.kind == Kind::load && load.dtype == dtype_ && load.operands.empty();
    const auto layout = plain ? linear(load.index, kFirstTerm) : std::nullopt;
    if (!layout || layout->strides[kColumn] != 1) {
      return std::nullopt;
    }
    const Index by_group = op_ == Op::convolution && extents_.matrices != 1 ? extents_.columns : 0;
    if (!found.bias && !factor && layout->strides[kRow] == 0 && layout->strides[kMatrix] == by_group) {
      found.bias = addend;
    } else if (!found.added && op_ == Op::matmul && (layout->strides[kRow] != 0 || extents_.rows == 1)) {
      found.added = addend;
      found.beta = factor.value_or(1);
    } else {
      return std::nullopt;
    }
    return found;
  }

  [[nodiscard]] std::optional<LibraryTerms> extended(LibraryTerms found) const {
    const std::optional<TermId> user = found.relu || op_ == Op::attention ? std::nullopt : only_user(found.sum);
    if (!user) {
      return std::nullopt;
    }
    const Term& term = terms_[*user];
    const TermId sum = std::exchange(found.sum, *user);
    // A sum has no one right rounding, so a library may keep it wide until the next.
    if (const auto back = term.op == Op::cast && term.dtype == dtype_ ? only_user(*user) : std::nullopt) {
      found.sum = *back;
      return terms_[*back].op == Op::cast && terms_[*back].dtype == terms_[sum].dtype ? std::optional(found)
                                                                                      : std::nullopt;
    }
    if (term.op == Op::add) {
      return with_addend(found, term.operands[term.operands[0] == sum ? 1 : 0]);
    }
    if (const auto factor = factor_of(term); factor && terms_[sum].kind == Kind::product) {
      found.alpha = *factor;
      return found;
    }
    found.relu = term.op == Op::max && op_ == Op::matmul && constant(term.operands[1]) == 0;
    return found.relu ? std::optional(found) : std::nullopt;
  }

  const std::vector<Term>& terms_;
  const std::vector<TermId>& stored_;
  const std::set<TermId>& needed_;
  Op op_;
  Extents extents_;
  DType dtype_;
};

} // namespace

std::optional<Strided> linear(const Index& address, std::size_t variables) {
  Strided found{0, std::vector<Index>(variables)};
  for (const auto& [coefficient, product] : parts_of(address)) {
    const std::vector<AtomRef>& factors = product.terms().front().factors;
    if (factors.empty()) {
      found.offset = coefficient;
    } else if (factors.size() == 1 && factors[0]->kind == Atom::Kind::variable &&
               factors[0]->id < std::ssize(found.strides)) {
      found.strides[factors[0]->id] = coefficient;
    } else {
      return std::nullopt;
    }
  }
  return found;
}

std::vector<TermId> first_roundings(const Body& body, const Effects& effects, const std::set<TermId>& needed) {
  const auto is_tile = [&](TermId id) { return (~body.terms[id].varies & (1U << kRow | 1U << kColumn)) == 0; };
  std::vector<TermId> found;
  for (TermId id = 0; id < std::ssize(body.terms); ++id) {
    if (body.terms[id].kind != Kind::product) {
      continue;
    }
    std::optional<TermId> at = id;
    while (at && size_of(body.terms[*at].dtype) != 2) {
      at = only_user_of(*at, body.terms, effects.terms, needed);
      const bool light =
          at && body.terms[*at].kind == Kind::compute && std::ranges::count_if(body.terms[*at].operands, is_tile) == 1;
      at = light ? at : std::nullopt;
    }
    if (!at || !is_floating(body.terms[*at].dtype)) {
      return {};
    }
    found.push_back(*at);
  }
  return found;
}

std::optional<LibraryTerms> library_terms(const Program& program, const Node& node, const Body& body,
                                          const Effects& effects, const std::set<TermId>& needed) {
  std::vector<TermId> products;
  for (TermId id = 0; id < std::ssize(body.terms); ++id) {
    if (body.terms[id].kind == Kind::product) {
      products.push_back(id);
    }
  }
  const bool plain = products.size() == 1 && size_of(program[node.operands[0]].dtype) > 1 && !is_by_row(node) &&
                     node.operands.size() == (node.op == Op::attention ? 3 : 2);
  return plain ? Matcher(program, node, body, effects, needed).run(products[0]) : std::nullopt;
}

} // namespace ingot::compiler
