#include "package/mapping.hpp"

#include <sys/mman.h>
#include <unistd.h>

namespace ingot {

Mapping::Mapping(int file, std::uint64_t offset, std::uint64_t bytes) {
  const std::uint64_t before = offset % static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
  void* const pages =
      ::mmap(nullptr, before + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, static_cast<off_t>(offset - before));
  if (pages != MAP_FAILED) {
    pages_ = {static_cast<std::byte*>(pages), Unmap{before + bytes}};
    bytes_ = {pages_.get() + before, bytes};
  }
}

void Mapping::Unmap::operator()(std::byte* pages) const { ::munmap(pages, length); }

} // namespace ingot
