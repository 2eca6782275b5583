// Collectives go to a stream of the communicator's own, tied to the call's by events. They stay out of the runtime's
// graphs, since NCCL needs every rank to capture alike and each rank's graph cache decides for itself.

#include "comm/nccl.hpp"

#include <deque>

#include "base/error.hpp"
#include "comm/nccl_calls.hpp"
#include "comm/nccl_close.hpp"
#include "comm/watchdog.hpp"
#include "device/gpu/gpu_device.hpp"
#include "device/registry.hpp"

namespace ingot::comm {
namespace {

namespace nccl = library::nccl;

/// A peer that has already gone must not hold up the end of this process for the whole timeout.
constexpr Seconds kLongestFinalize{10};

std::string explain(const nccl::Api& api, int result) {
  const std::string_view detail = api.last_error(nullptr);
  return concat(api.error_string(result), detail.empty() ? "" : ": ", detail);
}

device::GpuDevice& gpu_of(const Membership& membership) {
  if (membership.device.kind != device::Kind::cuda) {
    fail(Fault::argument, "NCCL needs a CUDA device, got ", device::describe(membership.device).name);
  }
  return static_cast<device::GpuDevice&>(device::open(membership.device));
}

class Nccl final : public Communicator {
public:
  Nccl(const Membership& membership, Seconds timeout)
      : Communicator(membership), device_(gpu_of(membership)), driver_(device_.driver()), api_(nccl::api()),
        timeout_(timeout), stream_(device_, driver_.stream_destroy), ready_(device_, driver_.event_destroy) {
    const device::Scope scope(device_);
    *stream_.out() = device_.create_stream();
    create(ready_);
    watchdog_.emplace(timeout, [this](bool late) { look(late); });
  }
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;

  ~Nccl() override {
    watchdog_.reset();
    if (failed()) {
      abort();
    } else if (handle_ != nullptr && owned_) {
      graphs_.after_last([&device = device_, handle = handle_.load(), patience = std::min(timeout_, kLongestFinalize)] {
        close_nccl(device, handle, patience);
      });
    }
  }

  void connect(const nccl::UniqueId& id) {
    const device::Scope scope(device_);
    const std::scoped_lock lock(mutex_);
    // Only a communicator whose calls do not block can safely be aborted while it waits for a peer.
    nccl::Config config{.blocking = 0};
    void* handle = nullptr;
    const int result =
        api_.init(&handle, static_cast<int>(membership().size), id, static_cast<int>(membership().rank), &config);
    handle_ = handle;
    owned_ = true;
    watchdog_->arm();
    complete(result, "connect the ranks");
    watchdog_->disarm();
  }

  void borrow(void* handle) {
    const auto ask = [&](int (*query)(void*, int*)) {
      int answer = 0;
      if (const int result = query(handle, &answer); result != nccl::kSuccess) {
        fail(Fault::device, "cannot query the NCCL communicator: ", explain(api_, result));
      }
      return static_cast<std::uint32_t>(answer);
    };
    const Membership found{{device::Kind::cuda, static_cast<int>(ask(api_.device))}, ask(api_.rank), ask(api_.count)};
    const Membership& wanted = membership();
    if (found.device != wanted.device || found.rank != wanted.rank || found.size != wanted.size) {
      fail(Fault::argument, "expected an NCCL communicator of rank ", wanted.rank, " of ", wanted.size,
           " on cuda:", wanted.device.index, ", got rank ", found.rank, " of ", found.size,
           " on cuda:", found.device.index);
    }
    handle_ = handle;
  }

  std::uint64_t start(const Collective& collective, const device::Queue& queue) override {
    graphs_.watch(device_, queue);
    watchdog_->arm();
    if (started_ == done_.size()) {
      create(done_.emplace_back(device_, driver_.event_destroy));
    }
    driver_.check(driver_.event_record(ready_.get(), queue.stream), "record an event");
    driver_.check(driver_.stream_wait(stream_.get(), ready_.get(), 0), "order two streams");
    call(collective);
    driver_.check(driver_.event_record(done_[started_].get(), stream_.get()), "record an event");
    return started_++;
  }

  void finish(std::uint64_t ticket, const device::Queue& queue) override {
    driver_.check(driver_.stream_wait(queue.stream, done_[ticket].get(), 0), "order two streams");
  }

  void confirm(std::uint64_t ticket, const device::Queue& queue) override {
    await(ticket, queue);
    check_outcome();
  }

  void settle(const device::Queue& queue) override {
    if (started_ != 0) {
      await(started_ - 1, queue);
      started_ = confirmed_ = 0;
      watchdog_->disarm();
      check_outcome();
    }
  }

  void abandon(const device::Queue& queue) noexcept override {
    watchdog_->disarm();
    abort();
    started_ = confirmed_ = 0;
    if (queue.capture == 0) {
      driver_.stream_synchronize(stream_.get());
    }
  }

private:
  void create(device::GpuHandle& event) {
    driver_.check(driver_.event_create(event.out(), device::cuda::kEventDisableTiming), "create an event");
  }

  /// Each collective up to this one gets the whole timeout.
  void await(std::uint64_t ticket, const device::Queue& queue) {
    for (; confirmed_ <= ticket && queue.capture == 0; ++confirmed_) {
      watchdog_->arm();
      driver_.check(driver_.event_synchronize(done_[confirmed_].get()), "wait for a collective");
    }
    if (confirmed_ == started_) {
      watchdog_->disarm();
    }
  }

  /// An abort ends NCCL's kernels as if they were done.
  void check_outcome() {
    const std::scoped_lock lock(mutex_);
    complete(nccl::kSuccess, "run a collective");
  }

  void call(const Collective& collective) {
    const std::scoped_lock lock(mutex_);
    check();
    std::optional<int> premul_sum;
    if (collective.factor || collective.factor_data != nullptr) {
      complete(create_premul_sum(api_, collective, handle_, premul_sum.emplace()), "make a pre-multiplied sum");
    }
    complete(enqueue(api_, collective, premul_sum, handle_, stream_.get()), "start a collective");
    if (premul_sum) {
      complete(api_.premul_destroy(*premul_sum, handle_), "release a pre-multiplied sum");
    }
  }

  [[nodiscard]] int state() const {
    int state = nccl::kSuccess;
    const int result = api_.state(handle_, &state);
    return result != nccl::kSuccess ? result : state;
  }

  /// Waits for a call that did not block, until the watchdog says otherwise. Such a call may also return success.
  void complete(int result, const char* what) {
    result = result == nccl::kSuccess ? nccl::kInProgress : result;
    while (result == nccl::kInProgress && !failed()) {
      if (result = state(); result == nccl::kInProgress) {
        std::this_thread::yield();
      }
    }
    if (result != nccl::kSuccess && !failed()) {
      set_failure(concat("NCCL cannot ", what, ": ", explain(api_, result)));
    }
    check();
  }

  /// On the watchdog's thread.
  void look(bool late) {
    if (late) {
      set_failure(concat("no answer from the other ranks within the timeout of ", timeout_.count(), " s"));
    } else if (const std::unique_lock lock(mutex_, std::try_to_lock); lock && !failed() && handle_ != nullptr) {
      if (const int result = state(); result != nccl::kSuccess && result != nccl::kInProgress) {
        set_failure(concat("NCCL reports a failure: ", explain(api_, result)));
      }
    }
    if (failed()) {
      abort();
    }
  }

  /// A call on a caller's blocking communicator may never give up the lock, and then only the abort ends it.
  void abort() noexcept {
    const auto deadline = std::chrono::steady_clock::now() + kAbortGrace;
    std::unique_lock lock(mutex_, std::defer_lock);
    while (!lock.try_lock() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    void* handle = handle_.exchange(nullptr);
    lock = {};
    if (handle != nullptr) {
      abort_nccl(device_, handle);
    }
  }

  device::GpuDevice& device_;
  const device::Driver& driver_;
  const nccl::Api& api_;
  Seconds timeout_;
  device::GpuHandle stream_;
  device::GpuHandle ready_;
  std::deque<device::GpuHandle> done_; ///< by ticket
  std::size_t started_ = 0;
  std::size_t confirmed_ = 0;
  device::CallerGraphs graphs_; ///< that hold its collectives
  std::mutex mutex_;            ///< around calls into NCCL
  std::atomic<void*> handle_ = nullptr;
  bool owned_ = false;
  std::optional<Watchdog> watchdog_;
};

} // namespace

nccl::UniqueId new_nccl_id() {
  nccl::UniqueId id;
  if (const int result = nccl::api().unique_id(&id); result != nccl::kSuccess) {
    fail(Fault::device, "NCCL cannot make an id: ", explain(nccl::api(), result));
  }
  return id;
}

std::shared_ptr<Communicator> create_nccl(const Membership& membership, Seconds timeout, const nccl::UniqueId& id) {
  auto communicator = std::make_shared<Nccl>(membership, timeout);
  communicator->connect(id);
  return communicator;
}

std::shared_ptr<Communicator> borrow_nccl(const Membership& membership, Seconds timeout, void* handle) {
  auto communicator = std::make_shared<Nccl>(membership, timeout);
  communicator->borrow(handle);
  return communicator;
}

} // namespace ingot::comm
