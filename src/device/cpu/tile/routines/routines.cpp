#include "device/cpu/tile/routines/routines.hpp"

#include <cstdlib>
#include <map>

#include "device/cpu/tile/routines/vector.hpp"

namespace ingot::tile {
namespace {

int supported_vector_bytes() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return avx512 ? 64 : 32;
  }
#endif
  return 16;
}

} // namespace

int vector_bytes() {
  static const int bytes = [] {
    const char* text = std::getenv("INGOT_CPU_VECTOR_BITS");
    const std::string_view limit = text != nullptr ? text : "";
    if (limit == "128") {
      return 16;
    }
    return std::min(supported_vector_bytes(), limit == "256" ? 32 : 64);
  }();
  return bytes;
}

const Function* find_function(std::string_view name) {
  static const auto functions = [] {
    std::map<std::string_view, Function> all;
    for (const auto& list : {arithmetic_functions(), math_functions()}) {
      for (const Function& function : list) {
        all.emplace(function.name, function);
      }
    }
    return all;
  }();
  const auto found = functions.find(name);
  return found == functions.end() ? nullptr : &found->second;
}

} // namespace ingot::tile
