#include "compiler/passes/passes.hpp"

#include "compiler/ir/builder.hpp"

namespace ingot::compiler {

void run_passes(Program& program, Prepared* prepared, FewRows& few, const Observer& observer) {
  const std::initializer_list<std::pair<std::string_view, std::function<void(Program&)>>> passes{
      {"lower", [](Program&) {}},
      {"prune", [](Program& p) { p = pruned(p); }},
      {"pad_boxes", pad_boxes},
      {"shape_reductions", shape_reductions},
      {"mark_exact", mark_exact},
      {"shape_unpacking", shape_unpacking},
      {"defer_norms", [&](Program& p) { prepared != nullptr ? defer_norms(p, few) : void(); }},
      {"choose_layouts", choose_layouts},
      {"fold_weights", [&](Program& p) { prepared != nullptr ? fold_weights(p, *prepared) : void(); }},
      {"choose_stored", choose_stored},
      {"fuse", fuse},
      {"tile_transposes", tile_transposes},
      {"assign_buffers", assign_buffers},
  };
  for (const auto& [name, pass] : passes) {
    pass(program);
    observer(name, program);
    verify(program);
  }
}

} // namespace ingot::compiler
