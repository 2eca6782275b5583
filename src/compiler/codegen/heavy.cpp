#include "compiler/codegen/heavy.hpp"

#include <bit>
#include <ranges>

#include "compiler/codegen/library.hpp"
#include "compiler/codegen/operators.hpp"
#include "compiler/codegen/unpacking.hpp"
#include "compiler/ir/heavy.hpp"
#include "compiler/ir/prove.hpp"

namespace ingot::compiler {
namespace {

constexpr std::size_t kMostPreloaded = 8;
// A longer line for each row would hold too many registers during the loop.
constexpr std::uint64_t kLongestPreloaded = 128;
// No tiling has a deeper block for `tl.dot`.
constexpr std::int64_t kDeepest = 1024;
constexpr std::string_view kSums = "product, second, loaded, first, ";
constexpr std::string_view kTile = "matrix, row, column, row_mask, column_mask, parameters";

struct Loader {
  std::string_view head;
  unsigned whole; ///< the variables of the tile that it must fill
};

constexpr std::array kFactors{
    Loader{"left(matrix, tap, row, depth, row_mask, depth_mask, parameters", 1U << kRow | 1U << kDepth},
    Loader{"right(matrix, tap, depth, column, depth_mask, column_mask, parameters", 1U << kDepth | 1U << kColumn},
    Loader{"other(matrix, tap, depth, column, depth_mask, column_mask, parameters", 1U << kDepth | 1U << kColumn}};
constexpr std::array kAttention{
    Loader{"query(matrix, row, depth, row_mask, depth_mask, parameters", 1U << kRow | 1U << kDepth},
    Loader{"keys(matrix, depth, key, depth_mask, key_mask, parameters", 1U << kDepth | 1U << kKey},
    Loader{"values(matrix, key, column, key_mask, column_mask, parameters", 1U << kKey | 1U << kColumn},
    Loader{"mask(matrix, row, key, row_mask, key_mask, parameters", 0},
    Loader{"factor(matrix, row, key, row_mask, key_mask, parameters", 0}};
constexpr Loader kRescore{"rescore(score, matrix, row, key, row_mask, key_mask, parameters", 0};

class Generator {
public:
  Generator(Kernel& kernel, const Program& program, const Group& group, const Body& body)
      : kernel_(kernel), program_(program), body_(body), node_(program[group.members.front().value]),
        extents_(extents_of(program, node_)), effects_(program, body, true), heavy_(kernel.heavy.emplace()) {
    heavy_.distance = group.distance;
    for (const Group::Member& member : std::span(group.members).subspan(1)) {
      heavy_.sums_runs |= member.place == Group::Place::run;
      second_ = program[member.value].op == Op::matmul ? program[member.value].operands[1] : second_;
    }
  }

  void run() {
    for (std::size_t index = 0; index < body_.factors.size(); ++index) {
      const Loader& loader = node_.op != Op::attention          ? kFactors.at(index)
                             : is_rescored(node_) && index == 4 ? kRescore
                                                                : kAttention.at(index);
      const std::vector<TermId> parts = packed_parts(body_, node_, dtype(), index);
      function(loader.head, [&](Writer& writer) {
        std::string text;
        for (std::size_t part = 0; part < parts.size(); ++part) {
          text += (part == 0 ? "" : ", ") + writer.tile_of(parts[part], part == kShiftPart ? 0 : loader.whole);
        }
        writer.line("return ", text);
      });
      const int bytes = static_cast<int>(size_of(body_.terms[parts[0]].dtype));
      const int word = parts.size() > 1 || (bytes == 1 && size_of(dtype()) > 1) ? bytes : 0;
      heavy_.loads_right |= index == 1 && parts.size() == 1 && body_.terms[parts[0]].kind == Term::Kind::load;
      heavy_.word_bytes = index == 1 || word == heavy_.word_bytes ? word : 0;
    }
    Writer writer(program_, body_, kernel_.parameters);
    kernel_.extents = {extents_.matrices, extents_.rows, extents_.columns, extents_.depth, extents_.steps};
    std::ranges::for_each(kernel_.extents, std::bind_front(&Addresses::must_fit, &writer.addresses));
    writer.addresses.must_fit(extents_.matrices * extents_.rows);
    writer.addresses.must_fit(extents_.steps * extents_.depth);
    for (const Index& diagonal : node_.at) {
      writer.addresses.must_fit(diagonal + extents_.rows);
      writer.addresses.must_fit(diagonal);
    }
    const std::set<TermId> needed = writer.needed_by(effects_.terms, true);
    const bool sums = heavy_.sums_runs || std::ranges::count(body_.terms, Term::Kind::line, &Term::kind) > 0;
    const std::optional<LibraryTerms> library =
        sums ? std::nullopt : library_terms(program_, node_, body_, effects_, needed);
    choose_result(library);
    node_.op == Op::attention ? finish_attention() : finish_product(needed);
    if (node_.op == Op::matmul && node_.operands.size() == 2 && size_of(dtype()) == 2 && !sums) {
      finish_rounded(first_roundings(body_, effects_, needed));
    }
    describe(library);
    if (library && heavy_.library && !heavy_.library->is_all) {
      finish_library(*library, heavy_.library->out);
    }
    for (const auto& [head, lines] : functions_) {
      kernel_.source +=
          concat(kernel_.source.empty() ? "" : "\n\n", "@triton.jit\ndef ", head, "):\n    ", kernel_.parameters.list(),
                 "= parameters\n    INDEX: tl.constexpr = matrix.dtype\n", lines);
    }
  }

private:
  void function(std::string_view head, const std::function<void(Writer&)>& write) {
    Writer writer(program_, body_, kernel_.parameters);
    write(writer);
    functions_.emplace_back(head, writer.lines());
  }

  [[nodiscard]] DType dtype() const { return program_[node_.operands[0]].dtype; }

  /// Attention's strides are along its own axes, and the others' along matrix, row and column.
  [[nodiscard]] std::optional<Strided> layout_of(const Index& address) const {
    if (node_.op != Op::attention) {
      const auto found = linear(address, kFirstTerm);
      return found ? std::optional(Strided{found->offset, sizes_along(found->strides, {kMatrix, kRow, kColumn})})
                   : found;
    }
    const Point own = variables_of(node_.shape);
    Point thread(kFirstTerm);
    thread[kMatrix] = own[0] * node_.shape[2] + own[2];
    thread[kRow] = own[1];
    thread[kColumn] = own.back();
    return linear(address.substitute(thread), own.size());
  }

  void choose_result(const std::optional<LibraryTerms>& library) {
    const std::set<Value> reads = body_.reads();
    for (const Store& store : effects_.stores) {
      const DType stored = program_[store.value].dtype;
      const auto shares = [&](Value read) { return program_.buffer_of[read] == program_.buffer_of[store.value]; };
      const bool plain = store.mask == kAlways && body_.terms[store.term].kind != Term::Kind::run &&
                         store.combine == Op::copy &&
                         (stored == dtype() || (size_of(dtype()) == 1 && size_of(stored) == 2)) &&
                         index_operands(program_[store.value]).empty() && std::ranges::none_of(reads, shares);
      const bool once = std::ranges::count(effects_.stores, store.value, &Store::value) == 1;
      const auto layout = plain && once ? layout_of(store.address) : std::nullopt;
      if (layout && layout->strides.back() == 1 && !(result_ && library && result_->term == library->rounded)) {
        result_ = store;
      }
    }
  }

  [[nodiscard]] Effects without_result() const {
    Effects others = effects_;
    std::erase_if(others.stores, [&](const Store& store) { return result_ && store.value == result_->value; });
    return others;
  }

  void finish_attention() {
    function(concat("finish(product, largest, total, ", kTile), [&](Writer& writer) {
      const Effects by_row(program_, body_, false);
      by_row.compute(writer);
      effects_.write(writer);
      by_row.write(writer);
    });
  }

  void finish_product(const std::set<TermId>& needed) {
    std::set<TermId> late;
    std::vector<TermId> early;
    const auto line = std::ranges::find(body_.terms, Term::Kind::line, &Term::kind);
    const std::uint64_t keys = line == body_.terms.end() ? 0 : line->bits;
    const auto give_keys = [&](Writer& writer) {
      if (keys != 0) {
        writer.line("key = lanes(", std::bit_ceil(keys), ", row).to(INDEX)");
        writer.line("key_mask = key < ", keys);
      }
    };
    const unsigned too_long = keys > kLongestPreloaded && extents_.rows != 1 ? 1U << kKey : 0;
    for (const TermId id : needed) {
      const Term& term = body_.terms[id];
      const auto is_late = [&](TermId other) { return late.contains(other); };
      if (term.kind == Term::Kind::product || std::ranges::any_of(term.operands, is_late) ||
          std::ranges::any_of(term.indices, is_late)) {
        late.insert(id);
      } else if (term.kind == Term::Kind::load && early.size() < kMostPreloaded && (term.varies & too_long) == 0) {
        early.push_back(id);
      }
      heavy_.loads_tiles |= term.kind == Term::Kind::load && (~term.varies & (1U << kRow | 1U << kColumn)) == 0;
    }
    function(concat("preload(", kTile), [&](Writer& writer) {
      give_keys(writer);
      std::string names;
      std::ranges::for_each(early, [&](TermId id) { names += writer.name_of(id) + ", "; });
      writer.line("return ", names, "matrix, ");
    });
    function(concat("finish(", kSums, kTile, ", STORE: tl.constexpr"), [&](Writer& writer) {
      give_keys(writer);
      // Where its loop has one turn, Triton would start the sum from a value that is added later, and round otherwise.
      if (dtype() == node_.dtype && (extents_.depth * extents_.steps).constant().value_or(kDeepest + 1) <= kDeepest) {
        writer.line("product = tl.where(row_mask, product, 0.0)");
        writer.line("second = None if second is None else tl.where(row_mask, second, 0.0)");
      }
      for (std::size_t index = 0; index < early.size(); ++index) {
        writer.give(early[index], concat("loaded[", index, ']'));
      }
      Effects others = without_result();
      others.compute(writer);
      const auto by_run = [&](const Store& store) { return body_.terms[store.term].kind == Term::Kind::run; };
      std::erase_if(others.stores, by_run);
      others.write(writer);
      if (result_) {
        writer.block("if STORE:", [&] { writer.store(*result_); });
      }
      for (const Store& store : effects_.stores | std::views::filter(by_run)) {
        writer.line("column = first + lanes(product.shape[1] // ", kRun, ", row) * ", kRun);
        writer.line("column_mask = column < ", writer.addresses.text(extents_.columns));
        writer.store(store);
      }
      writer.line("return ", result_ ? writer.name_of(result_->term) : "product");
    });
  }

  void finish_rounded(const std::vector<TermId>& roundings) {
    heavy_.rounds = !roundings.empty() &&
                    std::ranges::all_of(roundings, [&](TermId id) { return body_.terms[id].dtype == dtype(); });
    if (!heavy_.rounds) {
      return;
    }
    function(concat("rounded(product, second, ", kTile), [&](Writer& writer) {
      const std::string first = writer.name_of(roundings.front());
      writer.line("return ", first, ", ", writer.name_of(roundings.back()));
    });
    function(concat("finish_rounded(", kSums, kTile, ", STORE: tl.constexpr"), [&](Writer& writer) {
      writer.give(roundings.back(), "second");
      writer.give(roundings.front(), "product");
      effects_.write(writer);
    });
  }

  void finish_library(const LibraryTerms& library, const Placement& out) {
    const Point thread{Index::variable(kMatrix, extents_.matrices), Index::variable(kRow, extents_.rows),
                       Index::variable(kColumn, extents_.columns)};
    const auto pointers = [&](Writer& writer) {
      Index address = out.offset;
      for (std::size_t axis = 0; axis < thread.size(); ++axis) {
        address = address + thread[axis] * out.strides[axis];
      }
      return concat(out.pointer < 0 ? "scratch" : concat('p', out.pointer), " + (", writer.addresses.text(address),
                    " + row * 0 + column * 0)");
    };
    function(concat("partial(", kSums, kTile, ", STORE: tl.constexpr"), [&](Writer& writer) {
      const std::string sum = writer.name_of(library.rounded);
      writer.line("tl.store(", pointers(writer), ", ", sum, ", row_mask & column_mask)");
      writer.line("return ", sum);
    });
    function(concat("rest(", kTile), [&](Writer& writer) {
      writer.give(library.rounded, concat("tl.load(", pointers(writer), ", row_mask & column_mask, 0.0)"));
      writer.give(library.sum, concat(writer.name_of(library.rounded), ".to(", type_text(node_.dtype), ')'));
      const Effects effects = result_ && result_->term == library.rounded ? without_result() : effects_;
      std::ranges::for_each(effects.stores, [&](const Store& store) { writer.name_of(store.term); });
      writer.line("tl.debug_barrier()");
      effects.write(writer);
    });
  }

  [[nodiscard]] std::optional<Placement> placed(Value value, const std::optional<Strided>& layout) const {
    const std::optional<int> pointer = kernel_.parameters.pointer_to(program_, value);
    return pointer && layout ? std::optional(Placement{*pointer, layout->offset, layout->strides}) : std::nullopt;
  }

  void note_reach(Value value, const Index& address) {
    if (const std::optional<int> pointer = kernel_.parameters.pointer_to(program_, value)) {
      heavy_.reaches.push_back({*pointer, lower_bound(address), upper_bound(address)});
    }
  }

  void describe(const std::optional<LibraryTerms>& library) {
    heavy_.node = node_;
    for (const Term& term : body_.terms) {
      term.kind == Term::Kind::load ? note_reach(static_cast<Value>(term.bits), term.index) : void();
    }
    std::ranges::for_each(effects_.stores, [&](const Store& store) { note_reach(store.value, store.address); });
    const auto operand = [&](Value value) -> Heavy::Operand {
      return {program_[value].dtype, program_[value].shape, placed(program_.holder(value), strided(program_, value))};
    };
    std::ranges::transform(node_.operands, std::back_inserter(heavy_.operands), operand);
    heavy_.second = second_ ? std::optional(operand(*second_)) : std::nullopt;
    heavy_.mask_varies =
        node_.op == Op::attention && body_.factors.size() > 3 ? body_.terms[body_.factors[3]].varies : 0;
    heavy_.result = result_ ? placed(result_->value, layout_of(result_->address)) : std::nullopt;
    const bool is_all = library && result_ && result_->term == library->rounded && effects_.stores.size() == 1;
    if (!library || (node_.op == Op::attention && !is_all)) {
      return;
    }
    const auto loaded = [&](std::optional<TermId> id) {
      return id ? placed(static_cast<Value>(body_.terms[*id].bits), layout_of(body_.terms[*id].index)) : std::nullopt;
    };
    const Index& columns = extents_.columns;
    const Placement scratch{-1, 0,
                            node_.op == Op::matmul ? Shape{extents_.rows * columns, columns, 1}
                                                   : Shape{columns, extents_.matrices * columns, 1}};
    kernel_.parameters.has_scratch = !heavy_.result;
    heavy_.library = {heavy_.result.value_or(scratch),
                      loaded(library->bias),
                      loaded(library->added),
                      library->alpha,
                      library->beta,
                      library->relu,
                      is_all};
  }

  Kernel& kernel_;
  const Program& program_;
  const Body& body_;
  const Node& node_;
  Extents extents_;
  Effects effects_;
  Heavy& heavy_;
  std::optional<Store> result_;
  std::optional<Value> second_;
  std::vector<std::pair<std::string, std::string>> functions_;
};

} // namespace

void generate_heavy(Kernel& kernel, const Program& program, const Group& group, const Body& body) {
  Generator(kernel, program, group, body).run();
}

} // namespace ingot::compiler
