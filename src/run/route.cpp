#include "run/route.hpp"

#include "base/error.hpp"
#include "run/tensor.hpp"

namespace ingot::run {
namespace {

static_assert(static_cast<int>(CollectiveKind::broadcast) == INGOT_BROADCAST &&
              static_cast<int>(Reduction::max) == INGOT_MAX);

class Routed final : public comm::Communicator {
public:
  Routed(const comm::Membership& membership, const ingot_route& route) : Communicator(membership), route_(route) {}
  Routed(const Routed&) = delete;
  Routed& operator=(const Routed&) = delete;
  ~Routed() override {
    if (route_.release != nullptr) {
      route_.release(route_.user);
    }
  }

  std::uint64_t start(const comm::Collective& collective, const device::Queue& queue) override {
    const auto tensor = [&](std::byte* data, DType dtype, const std::int64_t& count) {
      return ingot_tensor{data, to_api(membership().device), 1, to_api(dtype), &count, nullptr, 0};
    };
    std::vector<ingot_tensor> sends;
    std::vector<ingot_tensor> receives;
    for (const comm::Collective::Transfer& transfer : collective.transfers) {
      sends.push_back(tensor(transfer.send, transfer.dtype, transfer.send_count));
      receives.push_back(tensor(transfer.receive, transfer.dtype, transfer.receive_count));
    }
    const CollectiveStep& step = *collective.step;
    const bool split = step.kind == CollectiveKind::all_to_all;
    ingot_collective described{.struct_size = sizeof(described),
                               .ticket = next_++,
                               .kind = static_cast<std::int32_t>(step.kind),
                               .reduction = static_cast<std::int32_t>(step.reduction),
                               .root = step.root,
                               .transfer_count = sends.size(),
                               .sends = sends.data(),
                               .receives = receives.data(),
                               .send_counts = split ? collective.send_counts.data() : nullptr,
                               .receive_counts = split ? collective.receive_counts.data() : nullptr,
                               .stream = queue.stream};
    static constexpr std::int64_t kOne = 1;
    if (collective.factor) {
      described.factor = {INGOT_FLOAT, {.real = *collective.factor}};
    } else if (collective.factor_data != nullptr) {
      described.factor = {INGOT_TENSOR, {.tensor = tensor(collective.factor_data, step.transfers[0].dtype, kOne)}};
    }
    running_.reserve(running_.size() + 1);
    raise(route_.start(route_.user, &described));
    return running_.emplace_back(described.ticket);
  }

  void finish(std::uint64_t ticket, const device::Queue& queue) override {
    std::erase(running_, ticket);
    raise(route_.wait(route_.user, ticket, queue.stream));
  }

  void confirm(std::uint64_t /*ticket*/, const device::Queue& /*queue*/) override {}
  void settle(const device::Queue& /*queue*/) override {}

  void abandon(const device::Queue& queue) noexcept override {
    for (const std::uint64_t ticket : running_) {
      route_.wait(route_.user, ticket, queue.stream);
    }
    running_.clear();
  }

private:
  void raise(const char* message) {
    if (message != nullptr) {
      set_failure(message);
      check();
    }
  }

  ingot_route route_;
  std::uint64_t next_ = 0;
  std::vector<std::uint64_t> running_;
};

} // namespace

std::shared_ptr<comm::Communicator> make_routed(const comm::Membership& membership, const ingot_route& route) {
  return std::make_shared<Routed>(membership, route);
}

} // namespace ingot::run
