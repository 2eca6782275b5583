#pragma once

#include <ingot/ingot_dist.h>

#include <memory>

#include "comm/communicator.hpp"

namespace ingot::run {

/// A communicator whose collectives the program's own functions run.
std::shared_ptr<comm::Communicator> make_routed(const comm::Membership& membership, const ingot_route& route);

} // namespace ingot::run
