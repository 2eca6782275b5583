#include "cli/peers.hpp"

#include <algorithm>
#include <iostream>

namespace ingot::cli {
namespace {

/// Fills each result with this rank's own data, repeated or cut short.
const char* start(void* /*user*/, const ingot_collective* collective) {
  for (std::size_t i = 0; i < collective->transfer_count; ++i) {
    const ingot_tensor& from = collective->sends[i];
    const ingot_tensor& to = collective->receives[i];
    const std::size_t piece = from.data == to.data ? 0 : byte_size(from);
    for (std::size_t done = 0; piece != 0 && done < byte_size(to); done += piece) {
      if (ingot_memory_copy(to.device, static_cast<std::byte*>(to.data) + done, from.data,
                            std::min(piece, byte_size(to) - done), collective->stream) != INGOT_OK) {
        return ingot_last_error();
      }
    }
  }
  return nullptr;
}

const char* wait(void* /*user*/, std::uint64_t /*ticket*/, ingot_stream /*stream*/) { return nullptr; }

} // namespace

void stand_in_for_peers(const Model& model) {
  if (model.communicator_count() == 0) {
    return;
  }
  std::cerr << "ingot: there are no other ranks here, so each collective is timed as local copies of its size\n";
  const ingot_route route{sizeof(route), nullptr, start, wait};
  for (std::size_t i = 0; i < model.communicator_count(); ++i) {
    const ingot_communicator_info info = model.communicator(i);
    const std::span ranks(info.ranks, info.size * info.group_count);
    const std::uint64_t rank = info.only_rank < 0 ? ranks[0] : static_cast<std::uint64_t>(info.only_rank);
    const auto place = static_cast<std::uint64_t>(std::ranges::find(ranks, rank) - ranks.begin());
    const Communicator alone({.device = model.device(), .rank = place % info.size, .size = info.size, .route = &route});
    model.connect(info.name, alone, rank, info.world_size);
  }
}

} // namespace ingot::cli
