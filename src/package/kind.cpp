#include "package/kind.hpp"

#include <algorithm>
#include <filesystem>

#include "package/write.hpp"

namespace ingot {
namespace {

constexpr std::string_view kPackageStart = R"({"__metadata__":{"format":"ingot",)";
constexpr std::string_view kWeightsStart = R"({"__metadata__":{"__ingot__/)";

FileKind kind_of_whole(const SafetensorsFile& file) {
  if (file.is_package()) {
    return FileKind::package;
  }
  // A program that edits a checkpoint may well keep its metadata, marks and all.
  if (!has_our_header(file)) {
    return FileKind::foreign;
  }
  const auto marked = [&](const FileTensor& it) { return file.metadata().contains(concat(kReservedPrefix, it.name)); };
  if (!file.metadata().empty()) {
    return std::ranges::all_of(file.tensors(), marked) ? FileKind::weights : FileKind::foreign;
  }
  const auto is_result = [](const FileTensor& it) { return !it.name.starts_with(kWrittenPrefix); };
  for (std::ptrdiff_t i = std::ranges::count_if(file.tensors(), is_result) - 1; i >= 0; --i) {
    if (file.find(concat("output", i)) == nullptr) {
      return FileKind::foreign;
    }
  }
  return FileKind::outputs;
}

} // namespace

FileKind kind_of(const std::string& path) {
  std::error_code ignored;
  if (std::filesystem::status(path, ignored).type() == std::filesystem::file_type::not_found) {
    return FileKind::empty;
  }
  const std::vector<std::byte> bytes = InputFile(path).read_first(kTraceStart.size());
  const std::string_view start = as_text(bytes);
  if (start.empty() || start == kTraceStart) {
    return start.empty() ? FileKind::empty : FileKind::trace;
  }
  try {
    return kind_of_whole(SafetensorsFile(path));
  } catch (const Error&) {
    const std::string_view header = start.substr(std::min<std::size_t>(8, start.size()));
    return header.starts_with(kPackageStart)   ? FileKind::package
           : header.starts_with(kWeightsStart) ? FileKind::weights
                                               : FileKind::foreign;
  }
}

} // namespace ingot
