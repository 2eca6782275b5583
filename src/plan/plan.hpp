#pragma once

// A plan as plain data: docs/internals/format.md gives the meaning of each field. In a plan from read_plan() every
// index is in range and every expression has the type that its place needs (plan/verify.hpp lists the guarantees).

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.hpp"
#include "plan/batching.hpp"
#include "plan/expr.hpp"
#include "plan/manifest.hpp"
#include "plan/step.hpp"

namespace ingot {

enum class ParamType : std::uint8_t { ptr, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64, tensormap };

/// A parameter type's name in the format.
std::string_view name_of(ParamType type);

constexpr bool is_floating(ParamType type) { return type >= ParamType::f16 && type <= ParamType::f64; }

/// A check that a kernel can report through its last parameter.
struct KernelCheck {
  std::int64_t code = 0;
  std::string text;
  bool valued = false; ///< the report has the value that failed
};

struct Kernel {
  std::string name;
  std::string binary; ///< a kernel id in the package
  std::string ptx;    ///< another, or empty
  std::vector<ParamType> params;
  std::uint32_t threads = 1;
  std::uint32_t threads_y = 1; ///< the block's second and third axes; `threads` counts the whole block
  std::uint32_t threads_z = 1;
  std::uint32_t shared = 0;
  std::uint32_t cluster = 1;
  bool cooperative = false;
  bool pdl = false;         ///< its code is written to start before its predecessor ends
  bool pdl_added = false;   ///< that code is export's, and so is right after any predecessor
  bool pdl_follows = false; ///< the step listed before each of its launches preceded that launch in eager
  std::string config;
  std::uint32_t cuda = 0;     ///< the oldest driver that loads `binary`, such as 12080
  std::uint32_t ptx_cuda = 0; ///< the same for `ptx`
  std::uint32_t sm_count = 0; ///< the fewest processors that it is right on
  bool sm_exact = false;      ///< and also the most
  std::vector<KernelCheck> checks;
};

struct Symbol {
  enum class Source : std::uint8_t { size, scalar, seed, read, phase, count };
  std::string name;
  bool is_float = false;
  std::optional<std::int64_t> min; ///< the bounds of an integer symbol
  std::optional<std::int64_t> max;
  std::optional<double> float_min; ///< those of a float symbol
  std::optional<double> float_max;
  Source source = Source::size;
  std::uint32_t input = 0; ///< for `size`, a tensor; for `scalar`, a float exactly when the symbol is one
  std::uint32_t axis = 0;  ///< for `count`, its index among the state's counts
  std::int64_t scale = 1;  ///< positive
  std::int64_t offset = 0;
};

/// A source's name in the format.
std::string_view name_of(Symbol::Source source);

struct Guard {
  ExprId condition = 0;
  std::string text;
  std::string source;
};

enum class ValueKind : std::uint8_t { none, tensor, integer, real, boolean };

/// A kind's name in the format.
std::string_view name_of(ValueKind kind);

struct Input {
  ValueKind kind = ValueKind::none;
  DType dtype = DType::float32; ///< this and the next five: of a tensor
  std::vector<ExprId> sizes;
  std::vector<ExprId> strides;
  std::int64_t alignment = 16; ///< a power of two, at most 256
  bool host = false;
  bool exact = false;                    ///< the steps are wrong for other strides, even after a copy
  std::optional<std::int64_t> int_value; ///< the only value that an integer or a boolean may have
  std::optional<double> float_value;     ///< the same for a real
  bool written = false;                  ///< some step writes it; worked out by the reader
};

struct Buffer {
  enum class Kind : std::uint8_t { input, weight, output, temp };
  Kind kind = Kind::temp;
  std::uint32_t index = 0; ///< of the input, the output or the manifest's weight
  ExprId bytes = 0;        ///< of a temporary
};

struct Output {
  ValueKind kind = ValueKind::tensor; ///< never `none`
  DType dtype = DType::float32;       ///< this and the next: of a tensor
  std::vector<ExprId> sizes;
  ExprId value = 0; ///< of a scalar
};

/// Each parallel lane adds about a microsecond to a graph's launch, and more than these gain nothing.
inline constexpr std::uint32_t kMaxLanes = 8;

/// A variant runs only when its state's phase is `value`, and leaves it at `next`.
struct StatePhase {
  std::uint32_t value = 0;
  std::uint32_t next = 0;
  std::vector<ExprId> counts; ///< what it leaves in the state's counts; at most kMaxCounts
};

struct Variant {
  std::vector<Symbol> symbols;
  Exprs exprs;
  std::vector<Guard> guards;
  std::vector<Input> inputs;
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<Output> outputs;
  std::string result = "null"; ///< JSON text
  std::uint32_t lanes = kMaxLanes;
  std::optional<StatePhase> phase;
};

struct Entry {
  std::string name;
  std::vector<std::string> inputs;
  std::string signature = "null"; ///< JSON text
  std::vector<Variant> variants;  ///< at least one
  std::optional<Batching> batching;
};

/// The ranks that a plan's collectives run among.
struct World {
  struct Communicator {
    std::string name;
    std::uint32_t size = 1;
    std::vector<std::uint32_t> ranks; ///< of the world: one group of `size` after another, with none twice
  };
  std::uint32_t size = 1;
  std::optional<std::uint32_t> rank; ///< the only one that may run the plan
  std::vector<Communicator> communicators;
};

struct Plan {
  std::string target;
  World world;
  std::vector<Kernel> kernels;
  std::vector<Entry> entries; ///< at least one
  std::optional<Variant> prepare;
};

} // namespace ingot
