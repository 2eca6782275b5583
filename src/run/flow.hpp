#pragma once

#include <unordered_map>
#include <vector>

#include "device/device.hpp"
#include "schedule/schedule.hpp"

namespace ingot::run {

/// A branch on a value from the device, or the turns of a loop on one, that the device can run without the host.
///
/// Its condition is a flag: an int64 that is read just before, and used for nothing else. Inside it are only segments,
/// asserts and other such branches.
struct Flow {
  struct Item {
    device::FlowNode::Kind kind;
    std::uint32_t segment = 0;     ///< for Kind::launch
    const Operand* flag = nullptr; ///< where the node has one
  };
  std::vector<Item> items;
  std::vector<ExprId> asserts;
};

/// By the step that reads a branch's flag, or by the loop. A loop's flow starts once its test has set the flag.
using Flows = std::unordered_map<const Step*, Flow>;
Flows find_flows(const Variant& variant, const schedule::Schedule& schedule);

} // namespace ingot::run
