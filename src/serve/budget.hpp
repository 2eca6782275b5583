#pragma once

#include <algorithm>
#include <atomic>
#include <string>

#include "serve/refusal.hpp"

namespace ingot::serve {

/// Bounds the host memory of all the requests and responses in flight.
struct Budget {
  std::size_t limit;
  std::atomic<std::size_t> used = 0;
};

/// One request's share of the budget, from its first byte until its response has been sent.
class Share {
public:
  explicit Share(Budget& budget) : budget_(budget) {}
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  ~Share() { budget_.used -= held_; }

  /// Refuses with 413 what could never fit, and with 503 what does not fit now.
  void take(std::size_t bytes) {
    if (bytes > budget_.limit - held_) {
      refuse(413, "this request and its response need more memory than --max-buffered, which is ", budget_.limit,
             " bytes. Binary tensors need less than JSON");
    }
    for (std::size_t used = budget_.used; bytes <= budget_.limit - used;) {
      if (budget_.used.compare_exchange_weak(used, used + bytes)) {
        held_ += bytes;
        return;
      }
    }
    refuse(503, "other requests hold the memory that --max-buffered allows; try again");
  }
  void give_back(std::size_t bytes) {
    held_ -= bytes;
    budget_.used -= bytes;
  }

  /// Makes room for `more` bytes at the end. It doubles, up to `most`, so only bytes that did arrive cost memory.
  void grow(std::string& buffer, std::size_t more, std::size_t most) {
    if (buffer.size() + more > buffer.capacity()) {
      const std::size_t old = buffer.capacity() > std::string().capacity() ? buffer.capacity() : 0;
      const std::size_t room = std::max({buffer.size() + more, std::min(2 * old, most), std::size_t{256}});
      take(room);
      // A string that reserves in place would round up to twice its capacity.
      std::string larger;
      larger.reserve(room);
      larger = buffer;
      buffer.swap(larger);
      give_back(old);
    }
  }

private:
  Budget& budget_;
  std::size_t held_ = 0;
};

} // namespace ingot::serve
