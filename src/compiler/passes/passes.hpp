#pragma once

#include <functional>
#include <map>
#include <set>
#include <string_view>

#include "compiler/ir/program.hpp"

namespace ingot::compiler {

/// Work on weights that is done once, ahead of any call.
struct Prepared {
  /// Its outputs are the main program's last inputs, from `first_input` on.
  Program program;
  int first_input = 0;
  bool for_cpu = false; ///< no other device will run the main program
  /// For each output, a name that is the same for the same computation in any program.
  std::vector<std::string> keys;
};

/// Up to so many rows, a launch costs more than the work of a norm.
constexpr int kFewRows = 256;
/// A layer norm is more work for each tile.
constexpr int kFewCentredRows = 32;

/// The counts of rows that may or may not be few, and at which a better program exists if they are.
struct FewRows {
  std::set<std::pair<Index, int>> counts; ///< each with the most that are few
  int assumed = 0; ///< if not 0, make that program for the limits from this one up. It is right for any count
};

/// Is shown the program after each pass.
using Observer = std::function<void(std::string_view pass, const Program&)>;

/// Runs all the passes in their order, and verifies the program after each. Without `prepared`, no weights are folded
/// and no norms deferred.
void run_passes(Program& program, Prepared* prepared, FewRows& few, const Observer& observer);

/// Turns a short chain of writes into boxes of a temporary, such as a concatenation, into pads, which fuse.
void pad_boxes(Program& program);
/// Unrolls short reductions, and splits the long reductions and scans that have too few rows to fill a GPU.
void shape_reductions(Program& program);
/// Marks the floats that reach a comparison or an integer as exact.
void mark_exact(Program& program);
/// Takes work out of the loaders of quantised weights: a column's scale, and loads that several elements share.
void shape_unpacking(Program& program);
/// Moves an RMS norm or a layer norm from the left operand of a matmul of few rows to its result.
void defer_norms(Program& program, FewRows& few);
/// Adds a copy wherever a step, a template, a scatter or the caller needs a layout that a value lacks.
void choose_layouts(Program& program);
/// For the CPU device: turns a convolution's taps along its last axis into channels, where those are few.
void join_taps(Program& program);
/// For the CPU device: gives weights the layout that its matmul would otherwise make in each call.
void pack_panels(Program& program);
void fold_weights(Program& program, Prepared& prepared);
/// Marks the values that are worth computing only once.
void choose_stored(Program& program);
/// Puts the stored values into groups, and those into an order.
void fuse(Program& program);
/// The CPU device copies fastest in lines that are multiples of this.
constexpr std::int64_t kLeastRun = 32;
/// Gives a group two axes where it reads along one and writes along another; `for_cpu`, also where it reads such lines.
void tile_transposes(Program& program, bool for_cpu);
/// Gives memory to each value that leaves its kernel, in place wherever no thread can read what another has written.
void assign_buffers(Program& program);

} // namespace ingot::compiler
