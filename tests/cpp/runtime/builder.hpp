#pragma once

// Writes small packages by hand, as JSON text. Tensors are int32 unless a test says otherwise.

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "package/safetensors.hpp"

namespace ingot::test {

using Ints = std::vector<std::int32_t>;
using Sizes = std::vector<std::int64_t>;
using Texts = std::vector<std::string>;

/// An expression as a tree of JSON fragments; a variant numbers it when it is used.
struct E {
  E(std::int64_t value); // NOLINT(*-explicit-*)
  E(std::string op, std::vector<E> operands, std::string literal = {});

  std::string op;
  std::vector<E> operands;
  std::string literal;
};
E operator+(const E& a, const E& b);
E operator*(const E& a, const E& b);
E operator<(const E& a, const E& b);

/// A buffer, or columns of one.
struct Ref {
  int buffer;
  E offset = 0; ///< in bytes
  std::vector<E> sizes;
  std::vector<E> strides;
};

/// The kernels that every package holds; the last nine only for a GPU.
enum KernelIndex : std::uint8_t {
  kCombine,
  kStoreU64,
  kStoreF32,
  kStoreF16,
  kStoreBF16,
  kCombineShared,
  kCombineCooperative,
  kCombineEarly,
  kCombineCluster,
  kFetch,
  kCombineBeside, ///< a user's, which never waits for the launch before it
  kCombineAstray, ///< the same, where the step before it is not that launch
  kRefuse,
  kGeometry
};

/// JSON is written with single quotes, which become double ones. Functions that return text give a step.
class VariantBuilder {
public:
  int id(const E& expression);
  std::string ids(const std::vector<E>& expressions);

  E symbol(const std::string& name, const std::string& source, const std::string& more = "'min': 0");
  E size(const std::string& name, int input, int axis, const std::string& more = "'min': 0");
  E read_symbol(const std::string& name, const std::string& more = "'min': 0");
  void guard(const E& condition, const std::string& text);

  Ref input(const std::vector<E>& sizes, const std::string& more = "'dtype': 'int32'", std::vector<E> strides = {});
  void scalar_input(const std::string& json) { inputs_.push_back(json); }
  Ref output(const std::vector<E>& sizes, const std::string& dtype = "int32");
  void scalar_output(const std::string& kind, const E& value);
  Ref temp(const E& elements);
  Ref weight(int index);

  std::string operand(const Ref& ref, const std::string& access);
  std::string step(const std::string& op, const Texts& operands, const std::string& fields);
  /// One alternative of a step whose operands are out, a and b.
  std::string combine_call(const E& columns, const E& rows, const E& scale, const E& pitch, int kernel = kCombine,
                           const E& when = 1);
  std::string launch(const Ref& out, const Ref& a, const Ref& b, const Texts& alternatives);
  /// out = a * scale + b
  std::string combine(const Ref& out, const Ref& a, const Ref& b, const E& count, const E& scale,
                      int kernel = kCombine);
  std::string store(const Ref& out, const E& value, int kernel);
  /// A check that none of the elements is negative.
  std::string refuse(const Ref& values, const E& count);
  std::string fill(const Ref& out, const E& bytes, int value);
  std::string copy(const Ref& out, const Ref& from, const E& bytes);
  std::string read(const Ref& from, const std::vector<E>& symbols, const std::string& dtype = "int32");

  void add(const std::string& step) { steps_.push_back(step); }
  [[nodiscard]] std::string json() const;
  [[nodiscard]] std::size_t input_count() const { return inputs_.size(); }

  std::string lanes = "null";

private:
  Ref buffer(const std::string& json);

  Texts symbols_, exprs_, guards_, inputs_, buffers_, steps_, outputs_;
  int step_count_ = 0;
};

/// Its inputs are named a, b, c and so on.
class PackageBuilder {
public:
  /// Returns its index. With no values it is derived.
  int weight(const std::string& name, const Sizes& sizes, const Ints& values, const std::string& more = "");
  void entry(const std::string& name, const std::vector<VariantBuilder>& variants);

  /// Writes a new file in the tests' temporary folder, which lasts until the process ends.
  [[nodiscard]] std::string write(const Texts& targets) const;

  std::string prepare = "null";
  std::string manifest_fields;
  std::string plan_fields;
  std::string lm;                               ///< if not empty, the file lm.json
  std::string entry_fields;                     ///< of the entries that are added next
  std::string combine_fields = "'threads': 32"; ///< of the plain kernel on a GPU
  std::string combine_code;                     ///< if not empty, in place of that kernel's own

private:
  Texts weights_, entries_;
  std::deque<Ints> values_;
  std::vector<StoredTensor> stored_;
};

std::string join(const Texts& items);
std::string temporary_path();

} // namespace ingot::test
