#pragma once

#include "package/descriptor.hpp"
#include "serve/http.hpp"

namespace ingot::serve {

/// Tells any number of threads that wait in poll() that something has happened.
class Event {
public:
  Event();

  void set() const;
  void clear() const;
  [[nodiscard]] int descriptor() const { return descriptor_.get(); }

private:
  Descriptor descriptor_;
};

/// An accepted connection. No wait on it outlasts its deadline.
class Socket final : public Transport {
public:
  /// The descriptor does not block. `stop` is set just after `stopping`.
  Socket(Descriptor descriptor, std::string peer, const Event& stop, const std::atomic<bool>& stopping);

  bool await_request(Deadline deadline) override;
  std::optional<std::size_t> read(std::span<char> to, Deadline deadline) override;
  bool write(std::span<const std::string_view> parts, Deadline deadline) override;
  [[nodiscard]] bool closing() const override { return stopping_; }
  [[nodiscard]] std::string_view peer() const override { return peer_; }

  /// Ends it. Closing with unread bytes would reset it, and the client might lose the last response.
  void finish();
  Descriptor release() { return std::move(descriptor_); }

  // These two are for other threads.

  /// When it began to wait for a request, or the greatest time if it is not waiting.
  [[nodiscard]] Deadline idle_since() const { return idle_since_; }
  /// Ends it if it is still in that same wait, and says whether it did.
  bool evict(Deadline since);

private:
  [[nodiscard]] bool wait(short events, Deadline deadline, bool stoppable = false) const;

  Descriptor descriptor_;
  std::string peer_;
  const Event& stop_;
  const std::atomic<bool>& stopping_;
  std::atomic<Deadline> idle_since_ = Deadline::max();
  bool spent_ = false; ///< there is nothing more to read, or no point in it
};

} // namespace ingot::serve
