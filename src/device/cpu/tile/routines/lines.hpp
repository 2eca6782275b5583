// A tile that a product reads where it lies in memory, so that no load has to copy it.
#pragma once

#include "device/cpu/tile/routines/routines.hpp"

namespace ingot::tile {

constexpr uint32_t panel_columns = 64;

/// The start of a register. From `lanes` words on, it has the checked address of each line, or 0 for a masked one.
struct Lines {
  enum class Along : uint64_t {
    nothing, ///< the tile has no such form, and is loaded
    rows,
    columns,
  };

  Along along;
  uint64_t length; ///< the elements of a line after these are masked
  /// In bytes, between the runs of `panel_columns` in a right operand's row, beyond their own.
  uint64_t gap = 0;

  template <class Item> [[nodiscard]] const Item* at(size_t line) const {
    return reinterpret_cast<const Item*>(reinterpret_cast<const uint64_t*>(this)[lanes + line]);
  }
};

/// Whether a product can read such elements in place. Those of i8 are signed.
constexpr bool has_lines(Element element) {
  return element == Element::f32 || element == Element::bf16 || element == Element::f16 || element == Element::f8e4m3 ||
         element == Element::i8;
}

/// Takes the inputs and the settings of a load whose rows share their indices and masks.
Routine lines_routine(bool wide_index, bool may_be_columns);

/// Gives the `Lines` of a right operand whose transpose is its input. The settings are a `Dot`.
Routine own_columns_routine();

/// Inputs are a, b, c, and the `Lines` of a and b. Those of a narrow a only show what is masked, and it is loaded.
/// A narrow b that has none is loaded as its bits.
struct Panels : Dot {
  Element stored_a, stored_b; ///< what its memory holds; narrow is all but f32
  bool repeats_c;             ///< c is one row, which stands for all
};
/// For one f32 matrix of at least `panel_columns` columns.
Routine panels_routine();

} // namespace ingot::tile
