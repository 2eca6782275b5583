#include "cli/destination.hpp"

#include <unistd.h>

#include <filesystem>

#include "package/descriptor.hpp"

namespace ingot::cli {

void check_destination(std::string_view option, const std::string& path, FileKind kind, const Options& options) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  // A trace may go to a pipe or a terminal, which hold nothing to lose.
  if (kind == FileKind::trace && (fs::is_fifo(path, ignored) || fs::is_character_file(path, ignored))) {
    return;
  }
  if (const fs::path folder = (fs::path(".") / path).parent_path();
      !fs::exists(path, ignored) && ::access(folder.c_str(), W_OK) != 0) {
    fail_file("write", path);
  }
  if (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored)) {
    fail(Fault::package, option, ": cannot write ", path, ": it is not a regular file");
  }
  const auto refuse = [&](const std::string& what) {
    fail(Fault::package, option, ": will not write over ", path, ", which is ", what, ": choose another path");
  };
  std::vector<std::string> sources = options.inputs;
  sources.insert(sources.end(), {options.package, options.weights});
  for (const std::string& source : sources) {
    if (fs::equivalent(source, path, ignored)) {
      refuse("a file that this command reads");
    }
  }
  if (const FileKind found = kind_of(path); found != FileKind::empty && found != kind) {
    refuse(found == FileKind::foreign ? "a file that Ingot did not write" : concat("Ingot's ", name_of(found)));
  }
}

} // namespace ingot::cli
