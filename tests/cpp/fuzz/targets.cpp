#include "fuzz/targets.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "device/cpu/tile/kernel.hpp"
#include "device/cpu/tile/program.hpp"
#include "device/gpu/code_object.hpp"
#include "package/crc32c.hpp"
#include "package/descriptor.hpp"
#include "package/npy.hpp"
#include "package/package.hpp"
#include "plan/print.hpp"
#include "plan/read.hpp"
#include "plan/verify_ranges.hpp"
#include "schedule/layout.hpp"

namespace ingot::fuzz {
namespace {

std::string_view text_in(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

template <class Body> bool accepted(Fault refusal, Body body) {
  try {
    body();
    return true;
  } catch (const Error& error) {
    if (error.fault() != refusal) {
      throw;
    }
    return false;
  }
}

void require(bool holds, const char* what) {
  if (!holds) {
    throw std::logic_error(what);
  }
}

class MemoryFile {
public:
  explicit MemoryFile(Bytes bytes) { write(bytes, 0); }

  void write(Bytes bytes, std::ptrdiff_t offset) const {
    require(::pwrite(file_.get(), bytes.data(), bytes.size(), offset) == std::ssize(bytes), "cannot write to memory");
  }
  [[nodiscard]] std::string path() const { return concat("/proc/self/fd/", file_.get()); }

private:
  Descriptor file_{::memfd_create("input", 0)};
};

void mend_checksums(const MemoryFile& memory) {
  const SafetensorsFile file(memory.path());
  const FileTensor* stored = file.find(kChecksumsName);
  std::vector<std::uint32_t> checksums{crc32c(file.header())};
  for (const FileTensor& tensor : file.tensors()) {
    require(tensor.offset >= file.header().size() && tensor.offset + tensor.bytes <= file.file().size(),
            "a tensor lies outside its file");
    if (&tensor != stored) {
      checksums.push_back(tensor.check());
    }
  }
  if (const Bytes bytes = std::as_bytes(std::span(checksums)); stored != nullptr && stored->bytes == bytes.size()) {
    memory.write(bytes, static_cast<std::ptrdiff_t>(stored->offset));
  }
}

void lay_out(const Variant& variant, const schedule::Schedule& schedule, std::int64_t size) {
  Values values(variant.exprs, variant.symbols.size());
  for (std::size_t i = 0; i < variant.symbols.size(); ++i) {
    if (variant.symbols[i].is_float) {
      values.set_float_symbol(i, static_cast<double>(size));
    } else {
      values.set_symbol(i, size);
    }
  }
  values.update();
  for (ExprId id = 0; id < variant.exprs.size(); ++id) {
    if (!values.valid(id)) {
      require(!accepted(Fault::input, [&] { return values.real(id); }), "an invalid value was given out");
      break;
    }
  }
  std::vector<std::int64_t> sizes(schedule.slots.size(), 512);
  for (std::size_t i = 0; i < variant.buffers.size(); ++i) {
    if (const Buffer& buffer = variant.buffers[i]; buffer.kind == Buffer::Kind::temp && values.valid(buffer.bytes)) {
      sizes[i] = std::max<std::int64_t>(values.integer(buffer.bytes), 0);
    }
  }
  const auto reuse = size < 100 ? schedule::Reuse::tight : schedule::Reuse::parallel;
  accepted(Fault::device, [&] { verify_layout(variant, schedule, plan_layout(schedule, sizes, reuse)); });
}

void exercise(const Variant& variant) {
  for (const Guard& guard : variant.guards) {
    require(!print_expr(variant, guard.condition).empty(), "a guard has no text");
  }
  const schedule::Schedule schedule = schedule::make_schedule(variant, true);
  for (const std::int64_t size : {std::int64_t{3}, std::int64_t{1} << 31}) {
    lay_out(variant, schedule, size);
  }
}

bool ends_soon(const std::vector<tile::Instruction>& body) {
  return std::ranges::all_of(body, [](const tile::Instruction& instruction) {
    return instruction.opcode != tile::Opcode::loop && instruction.opcode != tile::Opcode::print &&
           ends_soon(instruction.body);
  });
}

void run_in_bounds(const tile::Program& program) {
  // Each pointer has a block of its own, so AddressSanitizer sees an access that the bounds checks let through.
  std::vector<std::vector<std::uint8_t>> blocks;
  std::vector<tile::Argument> arguments;
  for (const std::string& type : program.params()) {
    if (type == "ptr") {
      std::vector<std::uint8_t>& block = blocks.emplace_back(4096);
      for (std::size_t i = 0; i < block.size(); i += 8) {
        block[i] = static_cast<std::uint8_t>(i % 56);
      }
      const auto begin = reinterpret_cast<std::uintptr_t>(block.data());
      arguments.push_back({begin, begin, begin + block.size()});
    } else {
      arguments.push_back({5});
    }
  }
  accepted(Fault::device, [&] { program.run({1, 1, 1}, arguments); });
}

} // namespace

bool container(Bytes input) {
  const MemoryFile memory(input);
  accepted(Fault::package, [&] { return Package(memory.path()); });
  return accepted(Fault::package, [&] {
    mend_checksums(memory);
    const Package package(memory.path());
    const std::vector<Weight>& weights = package.manifest().weights;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (!weights[i].external && !weights[i].derived) {
        require(std::ssize(package.weight(i).read()) == weights[i].bytes, "a weight has the wrong number of bytes");
      }
    }
    package.verify();
  });
}

bool plan(Bytes input) {
  const std::string_view text = text_in(input);
  const std::size_t split = std::min(text.find('\0'), text.size());
  return accepted(Fault::package, [&] {
    const Manifest manifest = read_manifest(text.substr(0, split));
    const Plan read = read_plan(text.substr(std::min(split + 1, text.size())), manifest);
    for (const Entry& entry : read.entries) {
      std::ranges::for_each(entry.variants, exercise);
    }
    if (read.prepare) {
      exercise(*read.prepare);
    }
    verify_ranges(read, manifest);
  });
}

bool tile(Bytes input) {
  return accepted(Fault::package, [&] {
    const tile::Program program = tile::Program::parse(input);
    const tile::Kernel kernel = tile::read(input);
    const auto small = [](const tile::Type& type) { return type.shape.shift(-1) <= 12; };
    if (ends_soon(kernel.body) && std::ranges::all_of(kernel.values, small) && program.params().size() <= 64) {
      run_in_bounds(program);
    }
  });
}

bool npy(Bytes input) {
  return accepted(Fault::input, [&] {
    const NpyArray array = read_npy(input);
    const auto sum = [](Bytes bytes) {
      return std::transform_reduce(bytes.begin(), bytes.end(), std::uint64_t{0}, std::plus(),
                                   [](std::byte byte) { return std::to_integer<std::uint64_t>(byte); });
    };
    require(sum(array.bytes) == sum(input.last(array.bytes.size())), "reordering changed the bytes");
  });
}

bool code_object(Bytes input) {
  const std::string name(text_in(input).substr(0, text_in(input).find('\0')));
  const Bytes binary = input.subspan(std::min(name.size() + 1, input.size()));
  return accepted(Fault::package, [&] { return device::read_code_object(binary, name); });
}

std::vector<std::string> seeds(std::string_view target, const std::string& path) {
  if (path.ends_with(".npy") != (target == "npy")) {
    return {};
  }
  if (target == "http" || target == "inference") {
    return path.ends_with("version-1-batching.ingot") ? request_seeds(target) : std::vector<std::string>();
  }
  if (target == "container" || target == "npy") {
    return {std::string(text_in(InputFile(path).read_first()))};
  }
  const Package package(path);
  std::vector<std::string> found;
  if (target == "code_object" && std::ranges::count(package.manifest().targets, "gfx942") != 0) {
    const Plan read = package.read_plan("gfx942");
    for (const Kernel& kernel : read.kernels) {
      found.push_back(concat(kernel.name, '\0', text_in(package.kernel(kernel.binary))));
    }
  }
  for (const FileTensor& tensor : package.file().tensors()) {
    const std::vector<std::byte> bytes = tensor.read();
    const std::string_view text = text_in(bytes);
    if (target == "plan" && tensor.name.starts_with("__ingot__/plan/")) {
      found.push_back(concat(text_in(package.file().find("__ingot__/manifest")->read()), '\0', text));
    } else if (target == "tile" && tensor.name.starts_with("__ingot__/kernel/") && text.starts_with("TILE")) {
      found.emplace_back(text);
    }
  }
  return found;
}

} // namespace ingot::fuzz
