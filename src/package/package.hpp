#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "package/shards.hpp"
#include "plan/plan.hpp"

namespace ingot {

inline constexpr int kFormatVersion = 1;

/// An open package. Every failure is Fault::package and names the file. The const functions are thread-safe.
class Package {
public:
  /// Checks the header, the version and the manifest, and that each embedded weight is as the manifest says.
  explicit Package(const std::string& path);

  [[nodiscard]] const std::string& path() const { return file_.path(); }
  [[nodiscard]] const SafetensorsFile& file() const { return file_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  /// Reads and verifies the plan of one of the manifest's targets, and checks the checksums of its kernels.
  [[nodiscard]] Plan read_plan(std::string_view target) const;

  /// The checked bytes of a Kernel's `binary` or `ptx`. PTX has no terminating zero.
  [[nodiscard]] std::vector<std::byte> kernel(std::string_view id) const;

  /// Opens the files of the model's weights, which are any that Shards takes. They must hold every weight of the
  /// `state_dict` that the plans use, and no tensor that the model does not know; they stand in for embedded ones.
  /// With no paths it opens the manifest's `weights_file` beside the package, if some weight is external.
  void open_weights(std::vector<std::string> paths = {});

  /// Where the value of a weight is. It must not be derived, and an external one needs open_weights().
  [[nodiscard]] const FileTensor& weight(std::size_t index) const;

  /// Checks every checksum, those of open weights too, and verifies every plan.
  void verify() const;

private:
  [[nodiscard]] const FileTensor& tensor(std::string_view name) const;
  void check_version() const;
  void check_marks(const std::string& weights) const;
  void check_new_values() const;

  SafetensorsFile file_;
  Manifest manifest_;
  std::optional<Shards> weights_file_;
  std::vector<const FileTensor*> embedded_; ///< by the manifest's index, like the next; null where there is none
  std::vector<const FileTensor*> separate_;
};

/// Throws Fault::input if an update would give a weight a new value, and leave a copy of it with the old. `given` and
/// `changed` say of a name whether the update has it, and whether with a new value.
void check_copies(const Manifest& manifest, const std::function<bool(std::string_view)>& given,
                  const std::function<bool(std::string_view)>& changed);

} // namespace ingot
