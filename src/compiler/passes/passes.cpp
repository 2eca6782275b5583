#include "compiler/passes/passes.hpp"

#include "compiler/ir/builder.hpp"

namespace ingot::compiler {

void run_passes(Program& program, Prepared* prepared, FewRows& few, const Observer& observer) {
  const bool for_cpu = prepared != nullptr && prepared->for_cpu;
  const std::initializer_list<std::pair<std::string_view, std::function<void(Program&)>>> passes{
      {"lower", [](Program&) {}},
      {"prune", [](Program& p) { p = pruned(p); }},
      {"pad_boxes", pad_boxes},
      {"shape_reductions", shape_reductions},
      {"mark_exact", mark_exact},
      {"shape_unpacking", shape_unpacking},
      {"defer_norms", [&](Program& p) { prepared != nullptr ? defer_norms(p, few) : void(); }},
      {"join_taps", [&](Program& p) { for_cpu ? join_taps(p) : void(); }},
      {"choose_layouts", choose_layouts},
      {"pack_panels", [&](Program& p) { for_cpu ? pack_panels(p) : void(); }},
      {"fold_weights", [&](Program& p) { prepared != nullptr ? fold_weights(p, *prepared) : void(); }},
      {"choose_stored", choose_stored},
      {"fuse", fuse},
      {"tile_transposes", [&](Program& p) { tile_transposes(p, for_cpu); }},
      {"assign_buffers", assign_buffers},
  };
  for (const auto& [name, pass] : passes) {
    pass(program);
    observer(name, program);
    verify(program);
  }
}

} // namespace ingot::compiler
