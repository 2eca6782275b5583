#include "comm/communicator.hpp"

#include "base/error.hpp"

namespace ingot::comm {

void Communicator::set_failure(const std::string& cause) {
  const std::scoped_lock lock(failure_mutex_);
  if (!failed_) {
    failure_ = cause;
    failed_ = true;
  }
}

void Communicator::check() const {
  if (failed_) {
    const std::scoped_lock lock(failure_mutex_);
    fail(Fault::device, failure_, "; the communicator can't be used again");
  }
}

} // namespace ingot::comm
