#include "serve/listener.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

#include "serve/log.hpp"

namespace ingot::serve {
namespace {

using Clock = std::chrono::steady_clock;

/// A thread runs the model too, and with it the driver and its libraries.
constexpr std::size_t kStackBytes = 2 << 20;
constexpr std::size_t kMostRefused = 128;
constexpr std::chrono::seconds kKeepRefused{1};
/// A connection that has been idle for less is likely to have a request on its way.
constexpr std::chrono::seconds kEvictAfter{1};

std::string name_of(const sockaddr_storage& address, socklen_t length) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(reinterpret_cast<const sockaddr*>(&address), length, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return address.ss_family == AF_INET6 ? concat('[', host.data(), "]:", port.data())
                                       : concat(host.data(), ':', port.data());
}

void enable(int descriptor, int level, int option) {
  const int on = 1;
  setsockopt(descriptor, level, option, &on, sizeof(on));
}

} // namespace

Listener::Client::Client(Listener& owner, Descriptor descriptor, std::string peer)
    : listener(owner), socket(std::move(descriptor), std::move(peer), owner.stop_, owner.stopping_) {}

Listener::Listener(Site& site) : site_(site) {
  const Settings& settings = site.settings;
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(settings.host.c_str(), std::to_string(settings.port).c_str(), &hints, &found)) {
    fail(Fault::argument, "cannot listen on '", settings.host, "': ", gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> first(found, freeaddrinfo);
  const int own = descriptor_.emplace(socket(first->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)).get();
  enable(own, SOL_SOCKET, SO_REUSEADDR);
  enable(own, IPPROTO_TCP, TCP_NODELAY); // Accepted connections inherit it.
  sockaddr_storage bound{};
  socklen_t length = sizeof(bound);
  if (bind(own, first->ai_addr, first->ai_addrlen) != 0 || listen(own, SOMAXCONN) != 0 ||
      getsockname(own, reinterpret_cast<sockaddr*>(&bound), &length) != 0) {
    fail(Fault::argument, "cannot listen on ", settings.host, " port ", settings.port, ": ", std::strerror(errno));
  }
  address_ = name_of(bound, length);
  thread_ = std::thread([this] { run(); });
}

Listener::~Listener() {
  stopping_ = true;
  stop_.set();
  thread_.join();
  for (const Client& client : clients_) {
    pthread_join(client.thread, nullptr);
  }
}

void Listener::run() noexcept {
  // To their clients, the connections that the kernel has queued are open already. So those are served after a stop
  // too.
  for (std::size_t late = 0; late < SOMAXCONN;) {
    const bool last = stopping_;
    try {
      reap();
      if (accept_one()) {
        late += last ? 1 : 0;
        continue;
      }
    } catch (const std::exception& error) {
      log(error.what());
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    if (last) {
      break;
    }
    std::array<pollfd, 3> watched{
        {{descriptor_->get(), POLLIN, 0}, {stop_.descriptor(), POLLIN, 0}, {ended_.descriptor(), POLLIN, 0}}};
    poll(watched.data(), watched.size(), refused_.empty() ? -1 : 100);
  }
  descriptor_.reset();
}

bool Listener::accept_one() {
  sockaddr_storage address{};
  socklen_t length = sizeof(address);
  const int accepted =
      accept4(descriptor_->get(), reinterpret_cast<sockaddr*>(&address), &length, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (accepted < 0 && errno != EAGAIN && errno != ECONNABORTED && errno != EINTR) {
    fail(Fault::internal, "cannot accept a connection: ", std::strerror(errno));
  }
  if (accepted < 0) {
    return errno != EAGAIN;
  }
  Descriptor own(accepted);
  const std::string peer = name_of(address, length);
  const char* reason = "all the connections that --max-connections allows are busy; try again";
  if (clients_.size() < site_.settings.max_connections || evict_idlest()) {
    if (start(own, peer)) {
      return true;
    }
    reason = "the server cannot start another thread; try again";
  }
  const std::string bytes = final_refusal(site_, peer, {503, reason});
  send(accepted, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  shutdown(accepted, SHUT_WR);
  refused_.emplace_back(std::move(own), Clock::now() + kKeepRefused);
  return true;
}

bool Listener::start(Descriptor& descriptor, const std::string& peer) {
  Client& client = clients_.emplace_back(*this, std::move(descriptor), peer);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  const bool started = pthread_create(&client.thread, &attributes, serve, &client) == 0;
  pthread_attr_destroy(&attributes);
  if (!started) {
    descriptor = client.socket.release();
    clients_.pop_back();
  }
  site_.connections = clients_.size();
  return started;
}

void* Listener::serve(void* client) {
  Client& own = *static_cast<Client*>(client);
  try {
    converse(own.socket, own.listener.site_);
  } catch (const std::exception& error) {
    log(error.what());
  }
  own.socket.finish();
  own.done = true;
  own.listener.ended_.set();
  return nullptr;
}

bool Listener::evict_idlest() {
  const auto idlest = std::ranges::min_element(clients_, {}, [](const Client& it) { return it.socket.idle_since(); });
  const Transport::Deadline since = idlest->socket.idle_since();
  if (since > Clock::now() - kEvictAfter || !idlest->socket.evict(since)) {
    return false;
  }
  pthread_join(idlest->thread, nullptr);
  clients_.erase(idlest);
  return true;
}

void Listener::reap() {
  ended_.clear();
  clients_.remove_if([](const Client& client) { return client.done && pthread_join(client.thread, nullptr) == 0; });
  site_.connections = clients_.size();
  while (!refused_.empty() && (refused_.size() >= kMostRefused || refused_.front().second < Clock::now())) {
    refused_.pop_front();
  }
}

} // namespace ingot::serve
