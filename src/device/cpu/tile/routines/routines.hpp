// The routines that steps run, each already chosen for this processor. `wide` means elements of 8 bytes, not 4.
#pragma once

#include <string_view>
#include <vector>

#include "device/cpu/tile/executable.hpp"
#include "device/cpu/tile/kernel.hpp"

namespace ingot::tile {

/// A function of the format's `map` instruction.
struct Function {
  enum Trait : uint8_t {
    none = 0,
    compares = 1,        ///< the result is an i1
    exact = 2,           ///< the result always fits the operands' type, however narrow
    is_unsigned = 4,     ///< narrow operands must be zero-extended first
    only_full_width = 8, ///< takes no element narrower than 32 bits
  };

  std::string_view name;
  size_t arity = 1;
  unsigned traits = none;
  std::array<Routine, 4> routines{}; ///< for i32, i64, f32 and f64; null where there is none

  [[nodiscard]] bool has(Trait trait) const { return (traits & trait) != 0; }
  [[nodiscard]] Routine routine(Element element) const {
    return routines[(is_float(element) ? 2 : 0) + (width(element) == 64 ? 1 : 0)];
  }
  [[nodiscard]] bool accepts(Element element) const {
    return element != Element::ptr && routine(element) != nullptr && (width(element) >= 32 || !has(only_full_width));
  }
};

/// Null when there is no such function.
const Function* find_function(std::string_view name);
std::vector<Function> arithmetic_functions();
std::vector<Function> math_functions();

/// Element-wise: condition, then, else.
Routine select_routine(bool wide);
/// The same for narrow elements, where the condition has one for each run of the result's. The settings are a
/// uint64_t: a run's length, in whole lanes.
Routine select_runs_routine();
/// Element-wise on f32: `a < b ? a : b`, or else `a > b ? a : b`.
Routine pick_routine(bool lesser);
/// Element-wise: the i64 `base + index * scale`, from those three, where only the index may be narrow.
Routine offset_routine(bool wide_index);

/// Element-wise conversions between the four kinds of register. From a float to an integer they saturate.
enum class Cast : uint8_t {
  i32_i64,
  u32_i64,
  i64_i32,
  i32_f32,
  i64_f32,
  u64_f32,
  i32_f64,
  i64_f64,
  u64_f64,
  f32_i32,
  f64_i32,
  f64_u32,
  f64_i64,
  f64_u64,
  f32_f64,
  f64_f32,
  f64_f32_toward_zero,
  f64_f32_odd, ///< leaves a second rounding, to a narrower float, exact
  sign_extend, ///< its second input is how many high bits to replace
};
Routine cast_routine(Cast cast);

/// Element-wise, for a float narrower than 32 bits.
struct NarrowFloat {
  Routine decode, encode; ///< from and to its bits, losing nothing
  Routine round, round_toward_zero;
};
NarrowFloat narrow_float(Element element);

/// These take a uint64_t for settings: the value's bits, an argument's index, or an axis of the grid.
Routine constant_routine(bool wide);
Routine argument_routine(bool wide);
Routine program_id_routine();
Routine program_count_routine();
Routine iota_routine();

/// Copies elements to where each bit of the result's index moves `strides[bit]` elements through the input.
struct Shuffle {
  explicit Shuffle(std::span<const uint32_t> strides);
  [[nodiscard]] Routine routine(bool wide) const;

  std::array<uint32_t, lanes> within{};         ///< where each lane comes from
  std::array<uint32_t, max_index_bits> carry{}; ///< the move to the next group of lanes, by the bit that turns on
};
Routine copy_routine(bool wide);
/// Element `i` is `input 0[input 1[i]]`.
Routine gather_routine(bool wide);
/// The settings are a uint64_t, the elements of the input.
Routine histogram_routine();

/// Inputs are a, b and c, each dense. The result may be in c's register.
struct Dot {
  uint32_t batch, rows, columns, depth;
};
Routine dot_routine(Element element);

struct Segment;
struct Transfer;

/// A load, a store or an atomic, on a tile seen as rows. Element (r, c) is at
/// `row[r] + (index[r][c] + shift[r]) * scale`, and is touched when both its masks hold. Values travel as their bits,
/// zero-extended.
struct Access {
  enum Input : uint8_t { origin, row, index, row_mask, mask, shift, value, expected, lines = expected };
  static constexpr int32_t any_origin = -1;

  uint32_t rows = 1, columns = 1;
  uint32_t index_stride = 0, mask_stride = 0; ///< between rows: 0 when all rows share one
  uint32_t item = 1;                          ///< an element's bytes in memory
  uint32_t scale = 1;                         ///< `item` or 1
  bool wide_index = false;
  bool shifts = false; ///< otherwise, as for any atomic, `shift` is 0
  bool stores = false;
  bool has_lines = false; ///< a load that is left out when its input `lines` has found them
  Element element = Element::i32;
  Atomic operation = Atomic::exchange;
  std::string_view source;
  void (*move)(Transfer&, std::span<const Segment>) = nullptr;
};
/// Both set `stores` and `move`. A load's `value` is the single value of what is masked off.
Routine load_routine(Access& access);
Routine store_routine(Access& access);
Routine atomic_routine(const Access& access);

/// The settings of an assertion or a print, whose input is dense. A print's floats arrive as f64, and the rest as i64.
struct Message {
  std::string_view text, source;
  Shape shape;
  Element element = Element::i1;
  Notation notation = Notation::decimal;
  bool has_value = true;
};
Routine assert_routine();
Routine print_routine();

} // namespace ingot::tile
