#include "run/collectives.hpp"

#include <algorithm>
#include <exception>

#include "base/error.hpp"

namespace ingot::run {
namespace {

/// Far above any memory, and low enough that no product with a rank count and an element size overflows.
constexpr std::int64_t kMaxCount = std::int64_t{1} << 39;

std::int64_t count_of(const Values& values, ExprId id) {
  const std::int64_t count = values.integer(id);
  if (count < 0 || count > kMaxCount) {
    fail(Fault::input, "expected a count of elements from 0 to ", kMaxCount, ", got ", count);
  }
  return count;
}

std::int64_t fill_counts(const Values& values, const std::vector<ExprId>& ids, std::vector<std::int64_t>& counts) {
  std::int64_t total = 0;
  counts.clear();
  for (const ExprId id : ids) {
    total += counts.emplace_back(count_of(values, id));
  }
  return total;
}

} // namespace

Collectives::Collectives(const Program& program, const Environment& environment, Bindings& bindings)
    : program_(program), environment_(environment), bindings_(bindings), bound_(program.schedule.collectives.size()) {
  for (std::size_t i = 0; i < bound_.size(); ++i) {
    bound_[i].collective.step = &std::get<CollectiveStep>(program.schedule.collectives[i]->action);
  }
  for (const Step& step : program.variant.steps) {
    last_ = !bound_.empty() && &step == program.schedule.collectives.back() ? &step : last_;
  }
}

template <class Body> void Collectives::naming(std::uint32_t communicator, const Step* step, Body body) const {
  try {
    body();
  } catch (const Error& error) {
    fail(error.fault(), step != nullptr ? describe(*step) : "collectives", " on '",
         environment_.communicators->name(communicator), "': ", error.what());
  }
}

void Collectives::bind_transfers(const Step& step, comm::Collective& collective) const {
  const CollectiveStep& declared = *collective.step;
  const Values& values = bindings_.values();
  const std::int64_t ranks = environment_.communicators->size(declared.communicator);
  collective.transfers.clear();
  for (const Transfer& transfer : declared.transfers) {
    comm::Collective::Transfer bound{transfer.dtype};
    if (declared.kind == CollectiveKind::all_to_all) {
      bound.send_count = fill_counts(values, declared.send_counts, collective.send_counts);
      bound.receive_count = fill_counts(values, declared.receive_counts, collective.receive_counts);
    } else {
      const std::int64_t count = count_of(values, transfer.count);
      bound.send_count = count * (declared.kind == CollectiveKind::reduce_scatter ? ranks : 1);
      bound.receive_count = count * (declared.kind == CollectiveKind::all_gather ? ranks : 1);
    }
    const std::int64_t sent = bound.send_count * size_of(transfer.dtype);
    const std::int64_t received = bound.receive_count * size_of(transfer.dtype);
    bound.send = bindings_.address(step.operands[transfer.send], sent);
    bound.receive = bindings_.address(step.operands[transfer.receive], received);
    const bool in_place =
        bound.send == bound.receive && sent == received && declared.kind != CollectiveKind::all_to_all;
    if (!in_place && std::max(bound.send, bound.receive) < std::min(bound.send + sent, bound.receive + received)) {
      fail(Fault::package, "what it sends overlaps what it receives");
    }
    collective.transfers.push_back(bound);
  }
}

void Collectives::bind(std::uint32_t index) {
  const Step& step = *program_.schedule.collectives[index];
  comm::Collective& collective = bound_[index].collective;
  const CollectiveStep& declared = *collective.step;
  naming(declared.communicator, &step, [&] {
    bind_transfers(step, collective);
    if (declared.factor) {
      collective.factor = bindings_.values().real(*declared.factor);
    } else if (declared.factor_operand) {
      const std::int64_t item = size_of(declared.transfers[0].dtype);
      collective.factor_data = bindings_.address(step.operands[*declared.factor_operand], item);
    }
  });
}

void Collectives::enter(const device::Queue& queue) {
  std::vector<Held> held;
  for (Bound& bound : bound_) {
    const std::uint32_t index = bound.collective.step->communicator;
    auto found = std::ranges::find(held, index, &Held::index);
    if (found == held.end()) {
      found = held.insert(found, {environment_.communicators->find(index), index});
    }
    bound.communicator = found->communicator.get();
    bound.ticket.reset();
  }
  // Locked in one order by every model, and once each, though one may serve several names.
  std::ranges::sort(held, {}, &Held::communicator);
  held.erase(std::ranges::unique(held, {}, &Held::communicator).begin(), held.end());
  for (Held& one : held) {
    one.lock = std::unique_lock(one.communicator->turn());
    naming(one.index, nullptr, [&] { one.communicator->check(); });
  }
  held_ = std::move(held);
  queue_ = queue;
  unsettled_ = awaited_ = false;
  exceptions_ = std::uncaught_exceptions();
}

void Collectives::leave() noexcept {
  if (std::uncaught_exceptions() > exceptions_ && (awaited_ || unsettled_)) {
    for (const Held& one : held_) {
      one.communicator->set_failure("an earlier call failed part of the way through its collectives");
      one.communicator->abandon(queue_);
    }
  }
  unsettled_ = false;
  held_.clear();
}

void Collectives::start(std::uint32_t index) {
  Bound& bound = bound_[index];
  const Step* step = program_.schedule.collectives[index];
  // An abort lets the stream go on with wrong numbers, which must not reach ranks that know nothing of the failure.
  for (Held& one : held_) {
    if (one.unconfirmed && one.communicator.get() != bound.communicator) {
      const std::uint64_t ticket = *one.unconfirmed;
      one.unconfirmed.reset();
      naming(one.index, nullptr, [&] { one.communicator->confirm(ticket, queue_); });
    }
  }
  unsettled_ = true;
  awaited_ = step != last_;
  naming(bound.collective.step->communicator, step,
         [&] { bound.ticket = bound.communicator->start(bound.collective, queue_); });
}

void Collectives::finish(std::uint32_t index) {
  Bound& bound = bound_[index];
  if (const std::optional<std::uint64_t> ticket = std::exchange(bound.ticket, std::nullopt)) {
    naming(bound.collective.step->communicator, program_.schedule.collectives[index],
           [&] { bound.communicator->finish(*ticket, queue_); });
    for (Held& one : held_) {
      if (one.communicator.get() == bound.communicator) {
        one.unconfirmed = std::max(one.unconfirmed, ticket);
      }
    }
  }
}

void Collectives::settle_all() {
  for (Held& one : held_) {
    naming(one.index, nullptr, [&] { one.communicator->settle(queue_); });
    one.unconfirmed.reset();
  }
  unsettled_ = false;
}

} // namespace ingot::run
