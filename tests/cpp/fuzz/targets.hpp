#pragma once

// What the fuzzers do with one input. Each returns whether the input was accepted. A refusal is an ingot::Error of the
// right fault; anything else that is thrown escapes, and is a finding.

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ingot::fuzz {

using Bytes = std::span<const std::byte>;

/// A whole file. It is read as it is, and again with its checksums mended, which no mutation would get past.
bool container(Bytes input);
/// A manifest, a zero byte and a plan. It is read, printed, scheduled and laid out in memory.
bool plan(Bytes input);
/// A tile program. It is read and lowered, and run unless it might take long.
bool tile(Bytes input);
bool npy(Bytes input);
/// A kernel's name, a zero byte and an AMD code object.
bool code_object(Bytes input);
/// What a client sends on one connection to a server of a kept package. Accepted if the last answer is 200.
bool http(Bytes input);
/// The JSON of an inference request for that server, a newline, and its binary tensors.
bool inference(Bytes input);

struct Target {
  std::string_view name;
  bool (*run)(Bytes);
};

inline constexpr auto kTargets = std::to_array<Target>({{"container", container},
                                                        {"plan", plan},
                                                        {"tile", tile},
                                                        {"npy", npy},
                                                        {"code_object", code_object},
                                                        {"http", http},
                                                        {"inference", inference}});

/// The inputs for a target that a package, or a .npy file, holds.
std::vector<std::string> seeds(std::string_view target, const std::string& path);
std::vector<std::string> request_seeds(std::string_view target);

} // namespace ingot::fuzz
