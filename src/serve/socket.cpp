#include "serve/socket.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>
#include <climits>
#include <cstring>

namespace ingot::serve {
namespace {

using Clock = std::chrono::steady_clock;

/// Once the server stops, a request that is already on its way has this long to begin.
constexpr std::chrono::milliseconds kGrace{250};
constexpr std::chrono::milliseconds kLinger{1000};

bool would_block() { return errno == EAGAIN || errno == EINTR; }

} // namespace

Event::Event() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor_.get() < 0) {
    fail(Fault::internal, "cannot create an eventfd: ", std::strerror(errno));
  }
}

void Event::set() const { eventfd_write(descriptor(), 1); }

void Event::clear() const {
  eventfd_t count = 0;
  eventfd_read(descriptor(), &count);
}

Socket::Socket(Descriptor descriptor, std::string peer, const Event& stop, const std::atomic<bool>& stopping)
    : descriptor_(std::move(descriptor)), peer_(std::move(peer)), stop_(stop), stopping_(stopping) {}

bool Socket::wait(short events, Deadline deadline, bool stoppable) const {
  std::array<pollfd, 2> watched{{{descriptor_.get(), events, 0}, {stop_.descriptor(), POLLIN, 0}}};
  for (;;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    const int ready =
        poll(watched.data(), stoppable ? 2 : 1, static_cast<int>(std::clamp<std::int64_t>(left, 0, INT_MAX)));
    if (ready >= 0 || errno != EINTR) {
      return ready > 0 && watched[0].revents != 0;
    }
  }
}

bool Socket::await_request(Deadline deadline) {
  Deadline since = idle_since_ = Clock::now();
  const bool arrived =
      wait(POLLIN, deadline, true) || (stopping_ && wait(POLLIN, std::min(deadline, Clock::now() + kGrace)));
  const bool evicted = !idle_since_.compare_exchange_strong(since, Deadline::max());
  spent_ = !arrived || evicted;
  return !spent_;
}

bool Socket::evict(Deadline since) {
  const bool idle = idle_since_.compare_exchange_strong(since, Deadline::max());
  if (idle) {
    shutdown(descriptor_.get(), SHUT_RDWR);
  }
  return idle;
}

std::optional<std::size_t> Socket::read(std::span<char> to, Deadline deadline) {
  // The time is checked even while bytes keep coming.
  while (Clock::now() < deadline) {
    const ssize_t count = recv(descriptor_.get(), to.data(), to.size(), 0);
    if (count >= 0 || !would_block()) {
      spent_ = count <= 0;
      return std::max<ssize_t>(count, 0);
    }
    if (!wait(POLLIN, deadline)) {
      break;
    }
  }
  return std::nullopt;
}

bool Socket::write(std::span<const std::string_view> parts, Deadline deadline) {
  std::vector<iovec> pieces;
  for (const std::string_view part : parts) {
    pieces.push_back({const_cast<char*>(part.data()), part.size()}); // NOLINT(*-const-cast): it is only read.
  }
  for (std::span left(pieces); !left.empty();) {
    const msghdr message{.msg_iov = left.data(), .msg_iovlen = std::min<std::size_t>(left.size(), IOV_MAX)};
    const ssize_t count = sendmsg(descriptor_.get(), &message, MSG_NOSIGNAL);
    if (count < 0 && !(would_block() && Clock::now() < deadline && wait(POLLOUT, deadline))) {
      // Closing then resets the connection, so that the kernel does not go on holding what was queued.
      const linger at_once{1, 0};
      setsockopt(descriptor_.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
      spent_ = true;
      return false;
    }
    auto sent = static_cast<std::size_t>(std::max<ssize_t>(count, 0));
    for (; !left.empty() && sent >= left.front().iov_len; left = left.subspan(1)) {
      sent -= left.front().iov_len;
    }
    if (sent != 0) {
      left.front() = {static_cast<char*>(left.front().iov_base) + sent, left.front().iov_len - sent};
    }
  }
  return true;
}

void Socket::finish() {
  shutdown(descriptor_.get(), SHUT_WR);
  std::array<char, 1 << 14> ignored{};
  for (const Deadline deadline = Clock::now() + kLinger; !spent_ && read(ignored, deadline);) {
  }
}

} // namespace ingot::serve
