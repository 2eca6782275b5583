#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "package/shards.hpp"
#include "plan/plan.hpp"

namespace ingot {

inline constexpr int kFormatVersion = 1;
inline constexpr std::string_view kReservedPrefix = "__ingot__/";
inline constexpr std::string_view kChecksumsName = "__ingot__/checksums";

/// A mapped package. Every failure is Fault::package and names the file. The const functions are thread-safe, and the
/// bytes that they return live as long as the package.
class Package {
public:
  /// Checks the header, the version and the manifest, and that each embedded weight is as the manifest says.
  explicit Package(const std::string& path);

  [[nodiscard]] const std::string& path() const { return file_.path(); }
  [[nodiscard]] const SafetensorsFile& file() const { return file_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  /// Reads and verifies the plan of one of the manifest's targets, and checks the checksums of its kernels.
  [[nodiscard]] Plan read_plan(std::string_view target) const;

  /// The bytes of a Kernel's `binary` or `ptx`, which read_plan() has checked. PTX has no terminating zero.
  [[nodiscard]] std::span<const std::byte> kernel(std::string_view id) const;

  /// Maps the file of the external weights: `path`, or when that is empty the manifest's `weights_file` beside the
  /// package. Checks that it has each of them, under its name or an alias, with the right dtype and sizes.
  /// With an empty `path` and no external weights it does nothing. Otherwise the file's tensors also stand in for the
  /// embedded weights of the same name. A tensor that the model does not know is an error.
  void open_weights(const std::string& path = {});
  /// The same, for any paths that Shards takes.
  void open_weights(std::vector<std::string> paths);

  /// The row-major bytes of a weight of the manifest that is not derived. Each call checks an embedded weight's
  /// checksum, so it reads all of them; without `resident`, it evicts them as it goes.
  [[nodiscard]] std::span<const std::byte> weight(std::size_t index, bool resident = true) const;

  /// Says that bytes from weight() have been copied, so they need not stay in the process's resident memory.
  void evict(std::span<const std::byte> bytes) const;

  /// Checks every checksum and verifies every plan.
  void verify() const;

private:
  [[nodiscard]] const StoredTensor& tensor(std::string_view name) const;
  [[nodiscard]] std::span<const std::byte> checked(const StoredTensor& tensor, bool resident = true) const;
  [[nodiscard]] std::uint32_t stored_checksum(std::size_t position) const;
  void check_version() const;
  void check_header();

  SafetensorsFile file_;
  const StoredTensor* checksums_ = nullptr;
  Manifest manifest_;
  std::optional<Shards> weights_file_;
};

} // namespace ingot
