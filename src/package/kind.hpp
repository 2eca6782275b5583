#pragma once

// What a file is, so that Ingot replaces only what it wrote itself, and only with the same kind of thing.

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace ingot {

/// How a trace of `ingot profile` begins.
inline constexpr std::string_view kTraceStart = R"({"displayTimeUnit": "ns", "traceEvents": [)"
                                                "\n"
                                                R"( {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": )";

/// What `ingot run` puts before the name of an input that the model wrote.
inline constexpr std::string_view kWrittenPrefix = "written.";

enum class FileKind : std::uint8_t { empty, package, weights, outputs, trace, foreign };

constexpr std::string_view name_of(FileKind kind) {
  constexpr std::array kNames{"empty", "package", "weights file", "file of outputs", "trace", "foreign"};
  return kNames[static_cast<std::size_t>(kind)];
}

/// Follows links. An absent file is empty, and a damaged one keeps its kind for as long as its first bytes show it.
/// Throws Fault::package for what is not a readable regular file.
FileKind kind_of(const std::string& path);

} // namespace ingot
