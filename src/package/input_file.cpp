#include "package/input_file.hpp"

#include <fcntl.h>

#include <algorithm>

namespace ingot {

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(const std::string& path)
    : path_(path), file_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (file_.get() < 0 || ::fstat(file_.get(), &opened_) != 0) {
    fail_file("open", path);
  }
  if (!S_ISREG(opened_.st_mode)) {
    fail(Fault::package, "cannot open ", path, ": it is not a regular file");
  }
}

void InputFile::read(std::uint64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = ::pread(file_.get(), into.data(), into.size(), static_cast<off_t>(offset));
    if (count == 0) {
      break;
    }
    if (count > 0) {
      offset += static_cast<std::uint64_t>(count);
      into = into.subspan(static_cast<std::size_t>(count));
    } else if (errno != EINTR) {
      fail_file("read", path_);
    }
  }
  check_unchanged(!into.empty());
}

Mapping InputFile::map(std::uint64_t offset, std::uint64_t bytes) const {
  check_unchanged(false);
  return {file_.get(), offset, bytes};
}

void InputFile::check_unchanged(bool ended_early) const {
  // A write sets the time before it changes any byte.
  struct stat now = {};
  if (::fstat(file_.get(), &now) != 0) {
    fail_file("read", path_);
  }
  if (ended_early || now.st_size != opened_.st_size || now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec) {
    fail(Fault::package, path_, ": the file changed while it was being read; try again when its writer has finished");
  }
}

std::vector<std::byte> InputFile::read_first(std::uint64_t limit) const {
  std::vector<std::byte> bytes(std::min(limit, size()));
  read(0, bytes);
  return bytes;
}

} // namespace ingot
