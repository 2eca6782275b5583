#include <dlfcn.h>
#include <link.h>

#include <filesystem>
#include <ingot/ingot.h>
#include <iomanip>
#include <iostream>

#include "base/json.hpp"
#include "base/text.hpp"
#include "cli/options.hpp"
#include "device/registry.hpp"
#include "library/open.hpp"
#include "package/package.hpp"

namespace ingot::cli {
namespace {

/// A driver or a library, and what it is for.
struct Component {
  std::string name;
  std::string purpose;
  std::string path; ///< empty when it was not found
  std::string version;
  std::string problem;
};

/// Calls a function of the library that gives a number through a pointer. Nothing when it is absent or fails.
template <class... First> std::optional<int> ask(void* library, const char* symbol, First... first) {
  const auto function = reinterpret_cast<int (*)(First..., int*)>(dlsym(library, symbol));
  int value = 0;
  return function != nullptr && function(first..., &value) == 0 ? std::optional(value) : std::nullopt;
}

/// From a number such as 22809, whose parts count in those units.
std::string dotted(std::optional<int> number, int major, int minor, bool patch = true) {
  if (!number) {
    return "";
  }
  return concat(*number / major, '.', *number % major / minor, patch ? concat('.', *number % minor) : "");
}

/// cuBLASLt and cuDNN both number the parts of their version 0, 1 and 2.
std::string by_property(void* library, const char* symbol) {
  const std::array parts{ask(library, symbol, 0), ask(library, symbol, 1), ask(library, symbol, 2)};
  return parts[0] && parts[1] && parts[2] ? concat(*parts[0], '.', *parts[1], '.', *parts[2]) : "";
}

std::string nvrtc_version(void* library) {
  const auto function = reinterpret_cast<int (*)(int*, int*)>(dlsym(library, "nvrtcVersion"));
  int major = 0;
  int minor = 0;
  return function != nullptr && function(&major, &minor) == 0 ? concat(major, '.', minor) : "";
}

template <class Version> Component component(const char* name, const char* purpose, void* library, Version version) {
  Component found{name, purpose};
  if (const link_map* map = nullptr; library != nullptr && dlinfo(library, RTLD_DI_LINKMAP, &map) == 0) {
    found.path = std::filesystem::path(map->l_name).lexically_normal();
    found.version = version(library);
  }
  return found;
}

/// The copy that the runtime opened, whether or not that could start.
void* opened_driver(device::Kind kind, std::initializer_list<const char*> names) {
  device::gpus(kind);
  for (const char* name : names) {
    if (void* library = dlopen(name, RTLD_LAZY | RTLD_LOCAL | RTLD_NOLOAD)) {
      return library;
    }
  }
  return nullptr;
}

std::vector<Component> find_components() {
  using device::Kind;
  std::vector<Component> found{
      component("CUDA driver", "NVIDIA GPUs", opened_driver(Kind::cuda, {"libcuda.so.1"}),
                [](void* it) { return dotted(ask(it, "cuDriverGetVersion"), 1000, 10, false); }),
      component("HIP", "AMD GPUs",
                opened_driver(Kind::hip, {"libamdhip64.so.7", "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so"}),
                [](void* it) { return dotted(ask(it, "hipRuntimeGetVersion"), 10'000'000, 100'000); }),
      component("cuBLASLt", "faster large matmuls",
                library::open({{"libcublasLt.so.13", "nvidia/cu13/lib"}, {"libcublasLt.so.12", "nvidia/cublas/lib"}}),
                [](void* it) { return by_property(it, "cublasLtGetProperty"); }),
      component("cuDNN", "faster attention and convolution", library::open({{"libcudnn.so.9", "nvidia/cudnn/lib"}}),
                [](void* it) { return by_property(it, "cudnnGetProperty"); }),
      component("NCCL", "collectives", library::open({{"libnccl.so.2", "nvidia/nccl/lib"}}),
                [](void* it) { return dotted(ask(it, "ncclGetVersion"), 10'000, 100); }),
      component("NVRTC", "exporting an ingot.cuda_kernel",
                library::open({{"libnvrtc.so.13", "nvidia/cu13/lib"}, {"libnvrtc.so.12", "nvidia/cuda_nvrtc/lib"}}),
                nvrtc_version)};
  found[0].problem = found[0].path.empty() ? "" : device::absence(Kind::cuda);
  found[1].problem = found[1].path.empty() ? "" : device::absence(Kind::hip);
  return found;
}

std::string text_or_null(const std::string& text) { return text.empty() ? "null" : json_quote(plain_text(text)); }

void print_json(const std::vector<Component>& components, const std::vector<device::Info>& devices) {
  std::cout << R"({"version": )" << json_quote(ingot_version()) << R"(, "format_version": )" << kFormatVersion
            << R"(, "libraries": {)";
  for (const Component& it : components) {
    std::cout << (&it == &components.front() ? "\n " : ",\n ") << json_quote(it.name) << R"(: {"path": )"
              << text_or_null(it.path) << R"(, "version": )" << text_or_null(it.version) << R"(, "problem": )"
              << text_or_null(it.problem) << '}';
  }
  std::cout << R"(}, "devices": [)";
  for (const device::Info& it : devices) {
    std::cout << (&it == &devices.front() ? "\n " : ",\n ") << R"({"name": )" << text_or_null(it.name)
              << R"(, "target": )" << text_or_null(it.target) << R"(, "product": )" << text_or_null(it.product)
              << R"(, "processors": )" << it.processors << R"(, "memory": )" << it.total_memory << '}';
  }
  std::cout << "]}\n";
}

void print_text(const std::vector<Component>& components, const std::vector<device::Info>& devices) {
  const auto row = [](const std::string& name, const std::string& text) {
    std::cout << "  " << std::left << std::setw(13) << name << plain_text(text) << '\n';
  };
  std::cout << "ingot " << ingot_version() << ", for packages up to format version " << kFormatVersion
            << "\n\nDrivers and libraries\n";
  for (const Component& it : components) {
    row(it.name, it.path.empty() ? "not found; it is only for " + it.purpose
                                 : concat(it.version.empty() ? "version unknown" : it.version, ", ", it.path));
    if (!it.problem.empty()) {
      row("", "cannot be used: " + it.problem);
    }
  }
  std::cout << "\nDevices\n";
  for (const device::Info& it : devices) {
    row(it.name, concat(it.product, ", target ", it.target, ", ", it.processors,
                        it.id.kind == device::Kind::cpu ? " threads, " : " processors, ", std::fixed,
                        std::setprecision(1), static_cast<double>(it.total_memory) / (1 << 30), " GiB"));
  }
}

} // namespace

void doctor(const Options& options) {
  std::vector<device::Info> devices(device::gpus().begin(), device::gpus().end());
  devices.push_back(device::describe({}));
  (options.json ? print_json : print_text)(find_components(), devices);
}

} // namespace ingot::cli
