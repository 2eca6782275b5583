// Loads and stores, in two halves. Addresses are arbitrary, but most form runs, which take one bounds check and a
// vector copy each. segments.cpp finds the runs, whatever the elements; transfer.cpp moves them, whatever the indices.
#pragma once

#include "device/cpu/tile/routines/bounds.hpp"
#include "device/cpu/tile/routines/instructions.hpp"

namespace ingot::tile {

/// Some elements of one row, or of one column. Only those of a `scattered` one are not yet checked.
struct Segment {
  enum class Kind : uint8_t {
    run,       ///< neighbours in memory
    rows,      ///< as many whole rows as the transfer has `starts`, each a run
    gathered,  ///< likewise, of a load that may read each row's whole window, from its start
    repeated,  ///< all at one address
    masked,    ///< not touched
    scattered, ///< anything else; `address` is the row's
    column,    ///< a whole column that is a run; these come in groups of `column_group` neighbours
    masked_column,
  };
  static constexpr size_t column_group = 8;

  uint64_t address;
  uint32_t at; ///< the first element's index in the tile
  uint32_t count;
  Kind kind;
};

/// One load or store in progress.
struct Transfer {
  const Step& step;
  const Frame& frame;
  const Access& access;
  Bounds bounds;
  std::span<const uint64_t> starts; ///< 0 for a masked row
};

/// Rows are too short and too far apart for the processor to see them coming.
inline void fetch_start(uint64_t start, size_t size) {
  for (size_t offset = 0; offset < std::min(size, 8 * cache_line); offset += cache_line) {
    fetch(start + offset);
  }
}

/// The routine that cuts an access into segments, and hands them to `Access::move`.
Routine segmenting_routine(bool wide_index);

} // namespace ingot::tile
