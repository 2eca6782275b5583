#include "base/exit.hpp"

#include <unistd.h>

#include <cstdlib>

namespace ingot {

std::shared_mutex& exit_mutex() {
  static auto* const mutex = new std::shared_mutex;
  static const pid_t process = getpid();
  [[maybe_unused]] static const int registered = std::atexit([] {
    if (getpid() == process) { // A forked child may have inherited it locked, and has none of the threads.
      mutex->lock();
    }
  });
  return *mutex;
}

} // namespace ingot
