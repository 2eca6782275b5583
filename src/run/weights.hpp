#pragma once

#include <ingot/ingot.h>

#include <map>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "device/memory.hpp"
#include "package/package.hpp"
#include "run/frame.hpp"

namespace ingot::run {

/// A model's weights on its device; for those that the model writes, the values that a state starts from.
/// All of it needs a Scope. The caller keeps commit() apart from every other use.
class Weights {
public:
  /// New values, on the device and in its layout, by the manifest's index.
  using Staged = std::map<std::size_t, device::Memory>;

  /// Only `manifest` must outlive this.
  Weights(Environment& environment, const Manifest& manifest, const Plan& plan, const Package& package);

  /// A state's first value has a null address when it is all zeros, which spares a KV cache its second copy.
  [[nodiscard]] const WeightTable& table() const { return table_; }

  /// The index of a name or an alias, if there is one.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;

  /// The weight in the device's layout, at `data`.
  [[nodiscard]] device::View view(std::size_t index, std::byte* data) const;
  /// A caller's tensor, after checking that it has the weight's dtype and sizes. Throws Fault::input.
  [[nodiscard]] device::View checked_view(std::size_t index, std::string_view name, const ingot_tensor& tensor) const;

  /// These two check all the tensors, and copy them. They change nothing.
  [[nodiscard]] Staged stage(std::span<const char* const> names, std::span<const ingot_tensor> tensors,
                             device::Stream stream) const;
  [[nodiscard]] Staged stage(const Shards& files, device::Stream stream) const;
  /// On a GPU the addresses stay, so graphs, the caller's own too, go on working. `staged` is left with what to free.
  void commit(Staged& staged, device::Stream stream);

private:
  /// Null for a weight that must be copied, or had better be.
  [[nodiscard]] std::byte* map(std::size_t index, const FileTensor& stored);
  /// The index of a weight that an update may name; nothing for one that no plan reads. Throws Fault::input.
  [[nodiscard]] std::optional<std::size_t> updatable(std::string_view name) const;

  Environment& environment_;
  const Manifest& manifest_;
  std::unordered_map<std::string_view, std::size_t> by_name_;
  WeightTable table_;
  device::Memory block_;              ///< a GPU's weights in one allocation, but for first values of state
  std::vector<device::Memory> owned_; ///< the others, unless they are mapped
  std::vector<Mapping> mapped_;
};

} // namespace ingot::run
