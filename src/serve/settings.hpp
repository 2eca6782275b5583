#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace ingot::serve {

/// What bounds a server. docs/server.md explains each.
struct Settings {
  std::string host = "127.0.0.1";
  std::uint16_t port = 8000;
  std::size_t max_connections = 512;
  std::size_t max_body = std::size_t{64} << 20;
  std::size_t max_buffered = std::size_t{1} << 30;
  std::size_t max_sequences = 0;
  std::chrono::milliseconds timeout{30'000}; ///< to read a request, and to write a response
  std::chrono::milliseconds idle_timeout{60'000};
  std::chrono::milliseconds sequence_timeout{300'000};
};

} // namespace ingot::serve
