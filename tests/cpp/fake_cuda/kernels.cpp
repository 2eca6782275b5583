// Modules and launches. A kernel's PTX gives its parameters, and its name picks a C++ function that does the same.

#include <algorithm>
#include <bit>
#include <cstring>
#include <list>

#include "device/gpu/flow.hpp"
#include "device/gpu/patches.hpp"
#include "fake_cuda/machine.hpp"

namespace ingot::fake {
namespace {

using Words = std::vector<std::uint64_t>;

struct Module {
  std::string text;
  std::list<Function> functions;
};

struct Launch {
  std::array<unsigned, 3> grid;
  std::vector<Words> parameters;
  std::size_t last_size;
  std::array<unsigned, 3> block;
  unsigned shared;
};

template <class Type = std::byte> Type* at(std::uint64_t word) { return std::bit_cast<Type*>(word); }

void combine(const Launch& launch) {
  const auto& p = launch.parameters;
  const auto [columns, rows, layers] = launch.grid;
  for (std::size_t i = 0; i < std::size_t{columns} * rows; ++i) {
    at<std::uint32_t>(p[0][0])[(i / columns * p[4][0]) + (i % columns)] =
        static_cast<std::uint32_t>((at<std::uint32_t>(p[1][0])[i] * p[3][0]) + at<std::uint32_t>(p[2][0])[i]);
  }
}

void store(const Launch& launch) {
  std::memcpy(at(launch.parameters[0][0]), launch.parameters[1].data(), launch.last_size);
}

void refuse(const Launch& launch) {
  const auto& p = launch.parameters;
  const std::int32_t* values = at<std::int32_t>(p[0][0]);
  const auto* found = std::find_if(values, values + p[1][0], [](std::int32_t value) { return value < 0; });
  if (found != values + p[1][0] && p[2][0] != 0) {
    std::ranges::copy(std::array<std::int64_t, 2>{7, *found}, at<std::int64_t>(p[2][0]));
  }
}

void geometry(const Launch& launch) {
  auto* out = at<std::uint32_t>(launch.parameters[0][0]);
  *std::ranges::copy(launch.block, std::ranges::copy(launch.grid, out).out).out = launch.shared;
}

void fetch(const Launch& launch) {
  const Words& map = launch.parameters[0];
  for (std::size_t row = 0; row < 4; ++row) {
    std::memcpy(at(launch.parameters[1][0]) + (16 * row), at(map[0]) + (row * map[2]), 16);
  }
}

void fill(const Launch& launch) {
  const Words& words = launch.parameters[0];
  std::fill_n(at(words[0]), words[1], static_cast<std::byte>(words[2]));
}

void copy(const Launch& launch) {
  const Words& words = launch.parameters[0];
  for (std::size_t i = 0; i < 3 * std::size_t{launch.grid[1]}; i += 3) {
    std::copy_n(at(words[i + 1]), words[i + 2], at(words[i]));
  }
}

void gather(const Launch& launch) {
  const Words& words = launch.parameters[0];
  for (std::uint64_t unit = 0; unit < words[2]; ++unit) {
    std::uint64_t to = words[0];
    std::uint64_t from = words[1];
    std::uint64_t rest = unit;
    for (std::size_t axis = 5; axis < 5 + (3 * words[4]); axis += 3) {
      to += rest % words[axis] * words[axis + 1];
      from += rest % words[axis] * words[axis + 2];
      rest /= words[axis];
    }
    if ((to | from) % words[3] == 0) {
      std::memcpy(at(to), at(from), words[3]);
    }
  }
}

void patch(const Launch& launch) {
  const auto batch = std::make_unique<device::Patches::Batch>();
  std::memcpy(static_cast<void*>(batch.get()), launch.parameters[0].data(), sizeof(*batch));
  for (std::size_t i = 0; i < std::min<std::size_t>(batch->count, std::size_t{launch.grid[0]} * launch.block[0]); ++i) {
    Patchable& node = *static_cast<Patchable*>(batch->nodes[i]);
    const std::uint64_t value = batch->values[i];
    if (const std::uint32_t place = batch->places[i]; place != 0) {
      std::memcpy(&node.bytes.at(place & 0xffffU), &value, place >> 16U);
    } else {
      node.params.grid = {static_cast<unsigned>(value), static_cast<std::uint16_t>(value >> 32U),
                          static_cast<unsigned>(value >> 48U)};
    }
  }
}

void decide(const Launch& launch) {
  static unsigned turns = 0;
  const Words& words = launch.parameters[0];
  const bool stops = words[1] == words[2] && ++turns % device::DecideKernel::kMostTurns == 0;
  const bool set = *at<std::int64_t>(words[0]) != 0 && !stops;
  machine().conditions.at(words[2]) = !set;
  machine().conditions.at(words[1]) = set;
}

const std::map<std::string, void (*)(const Launch&)> kKernels{
    {"combine", combine},   {"store", store},         {"fetch", fetch},       {"ingot_fill", fill},
    {"ingot_copy", copy},   {"ingot_gather", gather}, {"geometry", geometry}, {"refuse", refuse},
    {"ingot_patch", patch}, {"ingot_decide", decide}};

/// From ".param .b32 p" or ".param .align 8 .b8 p[24]".
std::vector<std::size_t> parameter_sizes(const std::string& list) {
  std::vector<std::size_t> sizes;
  for (std::size_t type = list.find(" .b"); type != std::string::npos; type = list.find(" .b", type + 1)) {
    const std::size_t bits = std::stoul(list.substr(type + 3));
    const std::size_t bracket = list.find('[', type);
    sizes.push_back(bracket < list.find(',', type) ? std::stoul(list.substr(bracket + 1)) : bits / 8);
  }
  return sizes;
}

} // namespace

std::size_t Patchable::offset_of(const Function& function, std::size_t index) {
  constexpr std::size_t kBank = 0x210;
  std::size_t at = kBank;
  for (std::size_t i = 0; i <= index; ++i) {
    const std::size_t size = i < function.parameters.size() ? function.parameters[i] : 1;
    const std::size_t alignment = size == 128 ? 64 : std::min<std::size_t>(size, 8);
    at = ((at + alignment - 1) / alignment * alignment) + (i < index ? size : 0);
  }
  return at - kBank;
}

Patchable::Patchable(const cuda::KernelNodeParams& given)
    : function(static_cast<Function*>(given.function)), params(given),
      bytes(offset_of(*function, function->parameters.size())) {
  for (std::size_t i = 0; i < function->parameters.size(); ++i) {
    std::memcpy(&bytes[offset_of(*function, i)], given.parameters[i], function->parameters[i]);
  }
}

void Patchable::run() const {
  Launch launch{params.grid, {}, function->parameters.back(), params.block, params.shared};
  for (std::size_t i = 0; i < function->parameters.size(); ++i) {
    Words& words = launch.parameters.emplace_back((function->parameters[i] + 7) / 8);
    std::memcpy(words.data(), &bytes[offset_of(*function, i)], function->parameters[i]);
  }
  kKernels.at(function->name)(launch);
}

Work bind_kernel(const cuda::KernelNodeParams& params) {
  const Function& function = *static_cast<Function*>(params.function);
  if (std::ranges::count(params.grid, 0U) != 0 || params.grid[1] > 65535 || params.shared < function.needs_shared ||
      params.shared > function.allowed_shared || function.context != contexts().back()) {
    return {};
  }
  return [launch = Patchable(params)] { launch.run(); };
}

FAKE_API cuModuleLoadData(void** module, const void* image) {
  return enter(__func__, [&] { return create(module, Module{static_cast<const char*>(image), {}}); });
}

FAKE_API cuModuleUnload(void* module) {
  return enter(__func__, [&] { return destroy<Module>(module); });
}

FAKE_API cuModuleGetFunction(void** function, void* module, const char* name) {
  return enter(__func__, [&] {
    auto& [text, functions] = *static_cast<Module*>(module);
    const std::size_t entry = text.find(std::string(".entry ") + name + "(");
    if (entry == std::string::npos) {
      return kInvalidValue;
    }
    const bool beside = text.find("// never waits") != std::string::npos;
    const std::size_t room = text.find("[room+");
    *function = &functions.emplace_back(
        Function{.name = name,
                 .parameters = parameter_sizes(text.substr(entry, text.find(')', entry) - entry)),
                 .needs_shared = room == std::string::npos ? 0U : std::stoi(text.substr(room + 6)) + 4U,
                 .overlaps = beside || text.find("griddepcontrol.wait") != std::string::npos,
                 .beside = beside,
                 .context = contexts().back()});
    return 0;
  });
}

FAKE_API cuFuncGetAttribute(int* value, int which, void* /*function*/) {
  *value = which == cuda::kFunctionMaxThreadsPerBlock ? 1024 : 0;
  return 0;
}

FAKE_API cuFuncSetAttribute(void* function, int which, int value) {
  if (which == cuda::kFunctionMaxDynamicSharedSizeBytes) {
    static_cast<Function*>(function)->allowed_shared = static_cast<unsigned>(value);
  }
  return 0;
}

FAKE_API cuFuncGetParamInfo(void* function, std::size_t index, std::size_t* offset, std::size_t* bytes) {
  *offset = Patchable::offset_of(*static_cast<Function*>(function), index);
  const std::vector<std::size_t>& sizes = static_cast<Function*>(function)->parameters;
  return index < sizes.size() ? (*bytes = sizes[index], 0) : kInvalidValue;
}

FAKE_API cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void* /*function*/, int /*threads*/,
                                                     std::size_t /*shared*/) {
  return *blocks = kBlocksPerProcessor, 0;
}

FAKE_API cuLaunchKernelEx(const cuda::LaunchConfig* config, void* function, void** parameters, void** /*extra*/) {
  return enter(__func__, [&] {
    Work work = bind_kernel({function, config->grid, config->block, config->shared, parameters});
    bool beside = false;
    for (unsigned i = 0; i < config->attribute_count; ++i) {
      const cuda::LaunchAttribute& attribute = config->attributes[i];
      if ((attribute.id == cuda::kLaunchClusterDimension && config->grid[0] % attribute.value[0] != 0) ||
          (attribute.id == cuda::kLaunchProgrammaticStreamSerialization &&
           !static_cast<Function*>(function)->overlaps) ||
          (attribute.id == cuda::kLaunchCooperative &&
           config->grid[0] * config->grid[1] * config->grid[2] > kProcessors * kBlocksPerProcessor)) {
        work = {};
      }
      beside |=
          attribute.id == cuda::kLaunchProgrammaticStreamSerialization && static_cast<Function*>(function)->beside;
    }
    if (!work) {
      return kInvalidValue;
    }
    Stream& stream = machine().stream(config->stream);
    beside ? stream.enqueue_beside(std::move(work)) : stream.enqueue(std::move(work));
    return 0;
  });
}

FAKE_API cuTensorMapEncodeTiled(std::uint64_t* map, int /*type*/, unsigned /*rank*/, std::uint64_t address,
                                const std::uint64_t* /*sizes*/, const std::uint64_t* strides, ...) {
  map[0] = address;
  map[1] = ~std::uint64_t{0};
  map[2] = strides[0];
  return (address | strides[0]) % 16 == 0 ? 0 : kInvalidValue;
}

} // namespace ingot::fake
