#include "run/program.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace ingot::run {
namespace {

/// Temporaries and weights move seldom and all together, so one bit serves them.
constexpr std::uint64_t kSettledBit = std::uint64_t{1} << 63;
constexpr std::size_t kFirstCrowdedSymbol = 63;

void collect(const KernelLaunch& launch, std::vector<ExprId>& ids) {
  ids.insert(ids.end(), launch.grid.begin(), launch.grid.end());
  for (const KernelArg& arg : launch.args) {
    if (arg.kind == KernelArg::Kind::value) {
      ids.push_back(arg.index);
    }
  }
  for (const TensorMap& map : launch.tensor_maps) {
    ids.insert(ids.end(), map.sizes.begin(), map.sizes.end());
    ids.insert(ids.end(), map.strides.begin(), map.strides.end());
  }
}

void collect(const MatmulCall& call, std::vector<ExprId>& ids) {
  ids.insert(ids.end(), {call.batch, call.m, call.n, call.k});
  for (const Matrix& matrix : {call.a, call.b, call.out, call.c.value_or(call.out)}) {
    ids.insert(ids.end(), matrix.strides.begin(), matrix.strides.end());
  }
}

void collect(const CudnnCall& call, std::vector<ExprId>& ids) {
  for (const LibraryTensor& tensor : call.tensors) {
    ids.insert(ids.end(), tensor.sizes.begin(), tensor.sizes.end());
    ids.insert(ids.end(), tensor.strides.begin(), tensor.strides.end());
  }
}

Sources sources_of(const Step& step, const Program& program) {
  Sources sources{0, kSettledBit};
  std::vector<ExprId> ids;
  for (const Operand& operand : step.operands) {
    sources.buffers |= program.slot_bits[operand.buffer];
    ids.push_back(operand.offset);
  }
  if (const auto* fill = std::get_if<FillStep>(&step.action)) {
    ids.push_back(fill->bytes);
  } else if (const auto* copy = std::get_if<CopyStep>(&step.action)) {
    ids.push_back(copy->bytes);
  } else {
    for (const Alternative& alternative : std::get<LaunchStep>(step.action).alternatives) {
      if (alternative.when) {
        ids.push_back(*alternative.when);
      }
      std::visit([&](const auto& call) { collect(call, ids); }, alternative.call);
    }
  }
  for (const ExprId id : ids) {
    sources.symbols |= program.variant.exprs[id].symbols;
  }
  return sources;
}

void index_buffers(Program& program, const Manifest& manifest) {
  const Variant& variant = program.variant;
  unsigned moving = 0;
  for (std::uint32_t i = 0; i < variant.buffers.size(); ++i) {
    const Buffer& buffer = variant.buffers[i];
    const bool used = program.schedule.slots[i].used;
    if (buffer.kind == Buffer::Kind::temp) {
      if (used) {
        const std::uint32_t stage = program.schedule.known_at[buffer.bytes];
        program.sized[stage].temps.push_back(i);
        program.late_temps |= stage != 0;
      }
    } else if (buffer.kind == Buffer::Kind::weight && !manifest.weights[buffer.index].state) {
      program.weight_buffers.push_back(i);
    } else {
      program.slot_bits[i] = std::uint64_t{1} << (moving++ % 63);
      if (buffer.kind == Buffer::Kind::weight) {
        program.state_buffers.push_back(i);
      } else if (buffer.kind == Buffer::Kind::output) {
        program.output_buffers[buffer.index] = i;
      } else if (used) {
        program.inputs[buffer.index].buffer = i;
      }
    }
  }
}

void index_values(Program& program) {
  const Variant& variant = program.variant;
  for (std::uint32_t i = 0; i < variant.outputs.size(); ++i) {
    if (variant.outputs[i].kind == ValueKind::tensor) {
      std::uint32_t stage = 0;
      for (const ExprId size : variant.outputs[i].sizes) {
        stage = std::max(stage, program.schedule.known_at[size]);
      }
      program.sized[stage].outputs.push_back(i);
    }
  }
  for (std::uint32_t i = 0; i < variant.symbols.size(); ++i) {
    if (variant.symbols[i].source == Symbol::Source::seed) {
      program.seeds.push_back(i);
    } else if (i >= kFirstCrowdedSymbol) {
      program.crowded_symbols.push_back(i);
    }
  }
  for (std::uint32_t i = 0; i < variant.inputs.size(); ++i) {
    if (variant.inputs[i].exact) {
      program.exact_inputs.push_back(i);
    }
  }
  program.writes_inputs = std::ranges::any_of(variant.inputs, &Input::written);
  for_each_step(variant.steps, [&](const Step& step) {
    for (const Operand& operand : step.operands) {
      const Buffer& buffer = variant.buffers[operand.buffer];
      if (buffer.kind == Buffer::Kind::input && !std::holds_alternative<ReadStep>(step.action)) {
        ++program.inputs[buffer.index].steps;
      }
    }
  });
}

Program::SegmentSources sources_of(const schedule::Segment& segment, const Program& program) {
  Program::SegmentSources result;
  Sources all;
  for (std::size_t node = 0; node < segment.steps.size(); ++node) {
    all |= result.nodes.emplace_back(sources_of(*segment.steps[node], program));
    if (segment.follows[node]) {
      result.nodes[node] |= result.nodes[node - 1];
    }
  }
  result.crowded = (all.symbols & symbol_bit(kFirstCrowdedSymbol)) != 0;
  for (std::uint32_t i = 0; i < std::min(program.variant.symbols.size(), kFirstCrowdedSymbol); ++i) {
    if ((all.symbols & symbol_bit(i)) != 0 && program.variant.symbols[i].source != Symbol::Source::seed) {
      result.symbols.push_back(i);
    }
  }
  return result;
}

std::vector<std::uint32_t> followers_of(const Functions& functions) {
  std::vector<std::uint32_t> followers;
  for (std::uint32_t i = 0; i < functions.size(); ++i) {
    if (functions[i]->kernel().pdl_follows) {
      followers.push_back(i);
    }
  }
  return followers;
}

/// A cooperative launch that each call makes with one grid can be checked against the device at load.
void check_fixed_grids(const Program& program) {
  if (std::ranges::none_of(program.functions, [](const auto& it) { return it->resident_blocks().has_value(); })) {
    return;
  }
  const Values constants(program.variant.exprs, program.variant.symbols.size());
  const auto fixed = [&](ExprId id) { return constants.valid(id); };
  for (const Step& step : program.variant.steps) {
    const auto* launch = std::get_if<LaunchStep>(&step.action);
    const Alternative* first = launch != nullptr ? &launch->alternatives.front() : nullptr;
    const auto* call = first != nullptr ? std::get_if<KernelLaunch>(&first->call) : nullptr;
    if (call != nullptr && program.functions[call->kernel]->resident_blocks() &&
        std::ranges::all_of(call->grid, fixed) &&
        (!first->when || (fixed(*first->when) && constants.holds(*first->when)))) {
      device::Launch unused;
      set_grid(unused, *program.functions[call->kernel],
               {constants.integer(call->grid[0]), constants.integer(call->grid[1]), constants.integer(call->grid[2])});
    }
  }
}

} // namespace

Program::Program(std::string name, std::span<const std::string> input_names, const Variant& variant,
                 const Manifest& manifest, const Functions& functions, bool gpu)
    : name(std::move(name)), input_names(input_names), variant(variant), functions(functions),
      schedule(schedule::make_schedule(variant, gpu, followers_of(functions))),
      slot_bits(schedule.slots.size(), kSettledBit), inputs(variant.inputs.size()),
      output_buffers(variant.outputs.size(), kNoBuffer), sized(schedule.stages) {
  index_buffers(*this, manifest);
  index_values(*this);
  check_fixed_grids(*this);
  for (const schedule::Segment& segment : schedule.segments) {
    segments.push_back(sources_of(segment, *this));
  }
}

std::string describe(const Step& step) {
  return concat("step '", step.name, "'", step.source.empty() ? "" : concat(" (", step.source, ")"));
}

} // namespace ingot::run
