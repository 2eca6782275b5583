#pragma once

#include <string>

#include "compiler/codegen/configs.hpp"
#include "compiler/ir/program.hpp"

namespace ingot::compiler {

/// The parameters of a generated kernel, less its constants.
struct Parameters {
  struct Pointer {
    int buffer;
    DType dtype;
    bool reads = false;
    bool writes = false;
  };

  std::vector<Pointer> pointers; ///< p0, p1, ...
  std::vector<Index> sizes;      ///< k0, k1, ..., of the type of an address
  std::vector<Index> integers;   ///< n0, n1, ..., of 64 bits
  std::vector<int> reals;        ///< f0, f1, ..., of 64 bits, by the caller's numbers

  /// Addresses can have 32 bits where each of these is at least 0, and nowhere without them.
  std::optional<std::vector<Index>> narrow_where{std::in_place};

  [[nodiscard]] std::vector<std::string> names() const;
};

/// Triton source for a group. It uses the names of `ingot._compiler.templates.prelude`.
///
/// A matmul's has three functions for its template to call, each with the tuple of the parameters: `left`, `right` and
/// `finish`. Any other has a kernel that ends with the constants INDEX, ROWS and COLUMNS: the type of an address, and
/// the sides of a block. Its grid has one axis.
struct Kernel {
  std::string name;
  std::string line; ///< of the model
  std::string source;
  Parameters parameters;
  Geometry geometry;
  /// The rows and the columns; or a matmul's matrices, rows, columns and depth.
  Shape extents;
  bool has_checks = false;
};

Kernel generate(const Program& program, const Group& group);

} // namespace ingot::compiler
