#include "serve/log.hpp"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <ctime>
#include <mutex>
#include <new>

#include "base/text.hpp"

namespace ingot::serve {
namespace {

/// An escape takes four bytes for one, and a pipe that is ready takes 4,096 at once.
constexpr std::size_t kLongest = 1000;

std::mutex writing;
std::atomic<std::uint64_t> dropped;

} // namespace

void log(std::string_view text) noexcept {
  try {
    const std::time_t now = std::time(nullptr);
    std::tm parts{};
    std::array<char, 32> stamp{};
    std::strftime(stamp.data(), stamp.size(), "%FT%TZ ", gmtime_r(&now, &parts));
    const std::string line = stamp.data() + plain_text(text.substr(0, kLongest)) + '\n';
    const std::scoped_lock lock(writing);
    pollfd ready{STDERR_FILENO, POLLOUT, 0};
    if (poll(&ready, 1, 0) != 1 || write(STDERR_FILENO, line.data(), line.size()) < 0) {
      ++dropped;
    }
  } catch (const std::bad_alloc&) {
    ++dropped;
  }
}

std::uint64_t dropped_log_lines() { return dropped; }

} // namespace ingot::serve
