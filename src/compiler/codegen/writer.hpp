#pragma once

#include "base/error.hpp"
#include "compiler/codegen/addresses.hpp"
#include "compiler/ir/body.hpp"

namespace ingot::compiler {

/// Writes a body's terms as lines of one Triton function, each when it is first needed.
///
/// The function has some of the Variables by their names, such as `row`, and INDEX for their type. Each but `matrix`,
/// `tap` and `turn`, which are scalars, has a mask, as `row_mask`.
class Writer {
public:
  Writer(const Program& program, const Body& body, Parameters& parameters);

  /// The variables that have a mask.
  unsigned masked = 1U << kRow | 1U << kColumn | 1U << kDepth | 1U << kKey;
  /// For the loads of a loop over columns: whether the cache should keep them for a later loop.
  std::string_view eviction;
  Addresses addresses;

  template <class... Parts> void line(const Parts&... parts) { lines_ += concat(indent_, parts..., '\n'); }
  [[nodiscard]] const std::string& lines() const { return lines_; }

  /// Writes `head`, and then the lines of `inside` one level deeper. The names that those make end with it.
  void block(std::string_view head, const std::function<void()>& inside);

  std::string name_of(TermId term);
  /// Makes this text the term's value.
  void give(TermId term, const std::string& text);
  /// The term's text with the shape of these variables, and 0 where one of their masks is false.
  std::string tile_of(TermId id, unsigned variables);
  /// Where the thread exists, as far as these variables go, and `more` holds. Empty if that is everywhere.
  std::string mask_text(unsigned varies, TermId more = kAlways);
  void store(const Store& store);
  void check(const std::vector<Check>& checks);
  /// Starts every load that these need and that waits for no reduction. Triton moves none across a barrier.
  void load_ahead(const std::vector<TermId>& terms);

  /// Writes a loop over the blocks of columns, in which `inside` can use these terms. What does not follow the column
  /// is computed ahead of it.
  void loop(const std::vector<TermId>& terms, const std::string& columns, const std::function<void()>& inside);
  /// Computes these reductions in one such loop.
  void reduce_in_loop(const std::vector<TermId>& reductions, const std::string& columns);
  /// Every term that these need, themselves included, but for what only a finished reduction or a loop needed.
  [[nodiscard]] std::set<TermId> needed_by(const std::vector<TermId>& terms, bool through_reductions) const;

private:
  std::string fresh_name();
  std::string sum_in_turn(const Term& term);
  std::string expression(TermId id);
  std::string load_text(const Term& term, unsigned varies);
  std::string combined_operand(const Term& term);
  std::string address_text(Value value, const Index& address, unsigned varies, bool writes);

  const Program& program_;
  const Body& body_;
  Parameters& parameters_;
  std::map<TermId, std::string> names_;
  std::map<TermId, std::string> carries_; ///< of the scans in the current loop
  std::string lines_;
  std::string indent_ = "    ";
  int count_ = 0;
};

} // namespace ingot::compiler
