#pragma once

#include <string>

#include "compiler/codegen/configs.hpp"
#include "compiler/ir/layout.hpp"

namespace ingot::compiler {

/// The parameters of a generated kernel, less its constants.
struct Parameters {
  struct Pointer {
    int buffer;
    DType dtype;
    bool reads = false;
    bool writes = false;
    /// A scatter that fills a box of the buffer has a pointer of its own, to the box's first element. So the runtime
    /// can tell that such kernels do not collide, and they can have one source.
    std::optional<Value> scatter;
    Strided box;
    Shape sizes;
  };

  std::vector<Pointer> pointers; ///< p0, p1, ...
  std::vector<Index> sizes;      ///< k0, k1, ..., of the type of an address
  std::vector<Index> integers;   ///< n0, n1, ..., of 64 bits
  std::vector<int> reals;        ///< f0, f1, ..., of 64 bits, by the caller's numbers
  bool has_scratch = false;      ///< a last pointer, `scratch`, to room for a library's result

  /// Addresses can have 32 bits where each of these is at least 0, and nowhere without them.
  std::optional<std::vector<Index>> narrow_where{std::in_place};

  /// The index of the pointer through which the kernel reaches the value, if it has one yet.
  [[nodiscard]] std::optional<int> pointer_to(const Program& program, Value value) const;
  [[nodiscard]] std::vector<std::string> names() const;
  /// The names, each followed by a comma.
  [[nodiscard]] std::string list() const;
};

/// Elements that lie at fixed strides behind one of the kernel's pointers, or behind `scratch` if that is -1.
struct Placement {
  int pointer;
  Index offset;
  std::vector<Index> strides; ///< 0 for an axis of size 1
};

/// What a tensor descriptor or a vendor library must know to take a share of a template's work.
struct Heavy {
  struct Operand {
    DType dtype;
    Shape shape;
    std::optional<Placement> placement;
  };
  /// `out = relu(alpha * product + bias + beta * added)`, in the operands' dtype.
  struct Library {
    Placement out;
    std::optional<Placement> bias;
    std::optional<Placement> added;
    double alpha;
    double beta;
    bool relu;
    bool is_all; ///< that is the whole epilogue
  };

  /// The first and the last element that an access may touch. That holds even for sizes which no call could bring.
  struct Reach {
    int pointer;
    std::optional<Index> first;
    std::optional<Index> last;
  };

  Node node;
  std::vector<Reach> reaches;
  std::vector<Operand> operands;
  /// One of the values that the kernel stores, whose columns are neighbours. It has the operands' dtype, or 16 bits if
  /// they have 8.
  std::optional<Placement> result;
  std::optional<Library> library;
  std::int64_t distance = 0;
  std::optional<Operand> second; ///< the right operand of a second matmul
  int word_bytes = 0;            ///< where the template unpacks the right operand: 1 for bytes, 4 for 4-bit codes
  bool loads_right = false;      ///< the right operand is a load, at whatever addresses
  bool sums_runs = false;
  bool rounds = false;      ///< it has the function `rounded`
  unsigned mask_varies = 0; ///< attention's, with a bit for each Variable
  bool loads_tiles = false; ///< the epilogue loads something for each element, such as a residual
};

/// Triton source for a group. It uses the names of `ingot._compiler.templates.prelude`.
///
/// A heavy op's has functions for its template to call; see heavy.hpp. Any other has a kernel that ends with the
/// constants INDEX, ROWS and COLUMNS: the type of an address, and the sides of a block. Its grid has one axis.
struct Kernel {
  std::string name;
  std::string line; ///< of the model
  std::string source;
  Parameters parameters;
  Geometry geometry;
  /// The rows and the columns; or a heavy op's Extents.
  Shape extents;
  bool has_checks = false;
  std::optional<Heavy> heavy;
};

Kernel generate(const Program& program, const Group& group);

} // namespace ingot::compiler
