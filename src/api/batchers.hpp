#pragma once

#include <ingot/ingot_batch.h>

#include "api/boundary.hpp"
#include "batch/batcher.hpp"

struct ingot_batcher {
  /// Throws for an entry that can't be served without a state for each client.
  ingot_batcher(const ingot_model& handle, std::size_t entry, const ingot_batcher_options& options);

  std::shared_ptr<ingot::run::Model> model; ///< first, so that it is released last
  ingot::batch::Batcher batcher;
};
