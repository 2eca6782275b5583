#include "device/gpu/code_object.hpp"

#include <elf.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.hpp"

namespace ingot::device {
namespace {

using Bytes = std::span<const std::byte>;

constexpr unsigned kAmdGpuMachine = 224;
constexpr unsigned kMetadataNote = 32;

Bytes part(Bytes bytes, std::uint64_t offset, std::uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) {
    fail(Fault::package, "it is truncated");
  }
  return bytes.subspan(offset, size);
}

template <class Record> Record read(Bytes bytes, std::uint64_t offset) {
  Record record;
  std::memcpy(&record, part(bytes, offset, sizeof(Record)).data(), sizeof(Record));
  return record;
}

std::uint64_t padded(std::uint64_t size) { return (size + 3) / 4 * 4; }

Bytes find_metadata(Bytes binary) {
  const auto file = read<Elf64_Ehdr>(binary, 0);
  if (std::memcmp(file.e_ident, ELFMAG, SELFMAG) != 0 || file.e_machine != kAmdGpuMachine) {
    fail(Fault::package, "it is no ELF file for an AMD GPU");
  }
  const Bytes segments = part(binary, file.e_phoff, file.e_phnum * sizeof(Elf64_Phdr));
  for (std::size_t at = 0; at < segments.size(); at += sizeof(Elf64_Phdr)) {
    const auto segment = read<Elf64_Phdr>(segments, at);
    const Bytes notes = segment.p_type == PT_NOTE ? part(binary, segment.p_offset, segment.p_filesz) : Bytes();
    for (std::uint64_t next = 0; next < notes.size();) {
      const auto note = read<Elf64_Nhdr>(notes, next);
      next += sizeof(note) + padded(note.n_namesz);
      if (note.n_type == kMetadataNote) {
        return part(notes, next, note.n_descsz);
      }
      next += padded(note.n_descsz);
    }
  }
  fail(Fault::package, "it has no metadata");
}

KernelMetadata find_kernel(const nlohmann::json& metadata, const std::string& name) {
  for (const nlohmann::json& kernel : metadata.at("amdhsa.kernels")) {
    if (kernel.at(".name") == name) {
      KernelMetadata found{{}, kernel.at(".wavefront_size").get<std::int64_t>()};
      for (const nlohmann::json& argument : kernel.value(".args", nlohmann::json::array())) {
        if (!argument.at(".value_kind").get<std::string>().starts_with("hidden_")) {
          found.parameters.push_back(argument.at(".size").get<std::size_t>());
        }
      }
      return found;
    }
  }
  fail(Fault::package, "it has no kernel of that name");
}

} // namespace

KernelMetadata read_code_object(Bytes binary, const std::string& kernel) {
  try {
    const Bytes note = find_metadata(binary);
    const auto* begin = reinterpret_cast<const char*>(note.data());
    return find_kernel(nlohmann::json::from_msgpack(begin, begin + note.size()), kernel);
  } catch (const Error& error) {
    fail(Fault::package, "kernel '", kernel, "': expected an AMD code object, but ", error.what());
  } catch (const nlohmann::json::exception& error) {
    fail(Fault::package, "kernel '", kernel, "': the metadata of its code object is malformed: ", error.what());
  }
}

} // namespace ingot::device
