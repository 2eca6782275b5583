#pragma once

#include <ingot/ingot.h>

#include <map>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "package/package.hpp"
#include "run/frame.hpp"

namespace ingot::run {

/// A model's weights on its device; for those that the model writes, the values that a state starts from.
/// All of it needs a Scope. The caller keeps commit() apart from every other use.
class Weights {
public:
  /// New values, on the device and in its layout, by the manifest's index.
  using Staged = std::map<std::size_t, device::Memory>;

  /// `checked` has Package::weight() of the first so many weights; the rest are checked here.
  Weights(Environment& environment, const Package& package, const Plan& plan,
          std::span<const std::span<const std::byte>> checked);

  /// A state's first value has a null address when it is all zeros, which spares a KV cache its second copy.
  [[nodiscard]] const WeightTable& table() const { return table_; }

  /// The index of a name or an alias, if there is one.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;

  /// The weight in the device's layout, at `data`.
  [[nodiscard]] device::View view(std::size_t index, std::byte* data) const;
  /// A caller's tensor, after checking that it has the weight's dtype and sizes. Throws Fault::input.
  [[nodiscard]] device::View checked_view(std::size_t index, std::string_view name, const ingot_tensor& tensor) const;

  /// Checks all the tensors, and then copies them. Changes nothing. `files` is null, or where the tensors are mapped.
  [[nodiscard]] Staged stage(std::span<const char* const> names, std::span<const ingot_tensor> tensors,
                             const Shards* files, device::Stream stream) const;
  /// On a GPU the addresses stay, so graphs, the caller's own too, go on working. `staged` is left with what to free.
  void commit(Staged& staged, device::Stream stream);

private:
  void load(std::size_t index, std::span<const std::byte> stored, bool keep_zeros);

  Environment& environment_;
  const Package& package_;
  std::unordered_map<std::string_view, std::size_t> by_name_;
  WeightTable table_;
  device::Memory block_;              ///< a GPU's weights in one allocation, but for first values of state
  std::vector<device::Memory> owned_; ///< the others, unless they are used where the file is mapped
};

} // namespace ingot::run
