#pragma once

#include <pthread.h>

#include <list>
#include <thread>

#include "serve/socket.hpp"

namespace ingot::serve {

/// Accepts connections, and gives each a thread. That thread reads a request, waits for its batch or runs it, and
/// writes the response, so a slow client holds up nobody else.
class Listener {
public:
  /// Throws Fault::argument if it can't have the address.
  explicit Listener(Site& site);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  /// Takes no more connections, and returns when every request that has begun is answered.
  ~Listener();

  /// Such as "127.0.0.1:8000".
  [[nodiscard]] const std::string& address() const { return address_; }

private:
  struct Client {
    Client(Listener& owner, Descriptor descriptor, std::string peer);
    Listener& listener;
    Socket socket;
    pthread_t thread{};
    std::atomic<bool> done = false;
  };

  void run() noexcept;
  /// False if none was waiting.
  bool accept_one();
  /// Takes the descriptor, unless it returns false.
  bool start(Descriptor& descriptor, const std::string& peer);
  bool evict_idlest();
  void reap();
  static void* serve(void* client);

  Site& site_;
  std::optional<Descriptor> descriptor_;
  std::string address_;
  Event stop_;
  Event ended_; ///< some client is done
  std::atomic<bool> stopping_ = false;
  std::list<Client> clients_;
  /// Each stays open until its time, so that its client can read why.
  std::list<std::pair<Descriptor, Transport::Deadline>> refused_;
  std::thread thread_;
};

} // namespace ingot::serve
