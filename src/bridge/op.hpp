#pragma once

#include <ingot/ingot.h>

#include <atomic>

#include "bridge/schema.hpp"
#include "bridge/torch.hpp"

namespace ingot::bridge {

/// One op of libtorch's dispatcher, called as a host function. Thread-safe.
class Op {
public:
  /// `version` is that of the PyTorch whose schema this is. Throws Fault::package when no call can be expressed.
  Op(const Torch& torch, Schema schema, std::uint64_t version);

  /// Throws Fault::device.
  void call(const ingot_host_call& call) const;

private:
  /// Waits for a call, since the caller may register the op later, or replace this function.
  void check_registered_schema() const;

  const Torch& torch_;
  Schema schema_;
  std::uint64_t version_;
  mutable std::atomic<bool> checked_ = false;
};

} // namespace ingot::bridge
