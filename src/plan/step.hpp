#pragma once

// The steps of a plan: docs/internals/format.md gives the meaning of each field. An `operand` indexes its step's
// operands.

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/dtype.hpp"
#include "plan/expr.hpp"

namespace ingot {

enum class Access : std::uint8_t { read = 1, write = 2, read_write = 3 };

constexpr bool reads(Access access) { return access != Access::write; }
constexpr bool writes(Access access) { return access != Access::read; }

struct Region {
  std::int64_t item = 1;
  std::vector<ExprId> sizes;
  std::vector<ExprId> strides;
};

struct Operand {
  std::uint32_t buffer = 0;
  ExprId offset = 0;
  Access access = Access::read;
  std::optional<Region> region;
};

struct TensorMap {
  std::uint32_t operand = 0;
  std::vector<ExprId> sizes; ///< outermost axis first, as are the next two; 1 to 5 axes
  std::vector<ExprId> strides;
  std::vector<std::uint32_t> box;
  std::int64_t item = 1;
  std::uint32_t type = 0;
  std::uint32_t swizzle = 0;
  bool nan_fill = false;
};

struct KernelArg {
  enum class Kind : std::uint8_t { null, operand, value, tensor_map };
  Kind kind = Kind::null;
  /// An operand, an ExprId, or an index into KernelLaunch::tensor_maps. An integer parameter's expression has integer
  /// type, and a floating one's has either. That the value fits the parameter is left to the call.
  std::uint32_t index = 0;
};

struct KernelLaunch {
  std::uint32_t kernel = 0; ///< into Plan::kernels
  std::array<ExprId, 3> grid{};
  std::vector<KernelArg> args;
  std::vector<TensorMap> tensor_maps;
};

struct Matrix {
  std::uint32_t operand = 0;
  std::array<ExprId, 3> strides{}; ///< of batch, row and column
};

enum class Activation : std::uint8_t { none, relu };

/// cuBLASLt's `matmul`.
struct MatmulCall {
  ExprId batch = 0;
  ExprId m = 0;
  ExprId n = 0;
  ExprId k = 0;
  DType dtype = DType::float32;
  bool tf32 = false;
  double alpha = 1;
  double beta = 0;
  Matrix a;
  Matrix b;
  Matrix out;
  std::optional<Matrix> c;
  std::optional<std::uint32_t> bias; ///< an operand
  Activation activation = Activation::none;
};

struct LibraryTensor {
  std::uint32_t operand = 0;
  std::vector<ExprId> sizes; ///< none for a tensor that is absent
  std::vector<ExprId> strides;
};

/// cuDNN's `attention` or `convolution`.
struct CudnnCall {
  enum class Kind : std::uint8_t { attention, convolution };
  Kind kind = Kind::attention;
  DType dtype = DType::float16;
  /// q, k, v and out; or x, w, bias and out. Those present have one rank: 4, or 5 for a convolution of three axes.
  std::array<LibraryTensor, 4> tensors;
  bool causal = false;
  double scale = 1;
  std::array<std::int64_t, 3> stride{};
  std::array<std::int64_t, 3> padding{};
  std::array<std::int64_t, 3> dilation{};
};

struct Alternative {
  std::optional<ExprId> when;
  std::variant<KernelLaunch, MatmulCall, CudnnCall> call;
};

struct HostArg {
  enum class Kind : std::uint8_t { none, tensor, integer, real, boolean, string, list };
  Kind kind = Kind::none;
  std::uint32_t operand = 0; ///< this and the next three: of a tensor
  DType dtype = DType::float32;
  std::vector<ExprId> sizes;
  std::vector<ExprId> strides;
  ExprId value = 0; ///< of a number or a boolean
  std::string text;
  std::vector<HostArg> items;
};

struct Step;

struct LaunchStep {
  std::vector<Alternative> alternatives; ///< at least one
  std::optional<ExprId> flops;
};

struct FillStep {
  ExprId bytes = 0;
  std::uint8_t value = 0;
};

struct CopyStep {
  ExprId bytes = 0;
};

struct ReadStep {
  DType dtype = DType::int64; ///< never complex; its symbols are floats exactly when it is floating
  std::vector<std::uint32_t> symbols;
  bool turn = false; ///< it has no operand, and its one symbol counts the passes that the innermost loop has finished
};

struct AssertStep {
  ExprId condition = 0;
  std::string text;
};

struct BranchStep {
  ExprId condition = 0;
  std::vector<Step> then_steps;
  std::vector<Step> else_steps;
};

struct LoopStep {
  std::vector<Step> test;
  ExprId condition = 0;
  std::vector<Step> body;
};

struct HostStep {
  std::string function;
  std::vector<HostArg> arguments;
  std::uint32_t results = 0; ///< the last so many arguments, all tensors
  std::string schema;        ///< PyTorch's, or empty
};

enum class CollectiveKind : std::uint8_t { all_reduce, reduce, all_gather, reduce_scatter, all_to_all, broadcast };
enum class Reduction : std::uint8_t { sum, avg, product, min, max };

/// Their names in the format.
std::string_view name_of(CollectiveKind kind);
std::string_view name_of(Reduction reduction);

constexpr bool reduces(CollectiveKind kind) {
  return kind == CollectiveKind::all_reduce || kind == CollectiveKind::reduce || kind == CollectiveKind::reduce_scatter;
}
constexpr bool has_root(CollectiveKind kind) {
  return kind == CollectiveKind::reduce || kind == CollectiveKind::broadcast;
}

struct Transfer {
  DType dtype = DType::float32;
  std::uint32_t send = 0; ///< an operand, as is the next
  std::uint32_t receive = 0;
  ExprId count = 0; ///< the elements of the smaller of the two; an all_to_all has none
};

struct CollectiveStep {
  std::uint32_t communicator = 0; ///< into World::communicators
  CollectiveKind kind = CollectiveKind::all_reduce;
  Reduction reduction = Reduction::sum;
  std::uint32_t root = 0;
  std::vector<Transfer> transfers; ///< at least one, and for an all_to_all no more
  std::vector<ExprId> send_counts; ///< this and the next: of an all_to_all, one for each rank
  std::vector<ExprId> receive_counts;
  std::optional<ExprId> factor; ///< at most one of this and the next, only for a sum of one floating dtype
  std::optional<std::uint32_t> factor_operand;
};

struct Step {
  std::string name;
  std::string source;
  std::vector<Operand> operands;
  std::variant<LaunchStep, FillStep, CopyStep, ReadStep, AssertStep, BranchStep, LoopStep, HostStep, CollectiveStep>
      action;
};

/// Calls `visit` on each step in order, and on a branch or a loop before the steps inside it.
template <class Visit> void for_each_step(const std::vector<Step>& steps, Visit&& visit) {
  for (const Step& step : steps) {
    visit(step);
    if (const auto* branch = std::get_if<BranchStep>(&step.action)) {
      for_each_step(branch->then_steps, visit);
      for_each_step(branch->else_steps, visit);
    } else if (const auto* loop = std::get_if<LoopStep>(&step.action)) {
      for_each_step(loop->test, visit);
      for_each_step(loop->body, visit);
    }
  }
}

} // namespace ingot
