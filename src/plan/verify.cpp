#include "plan/verify.hpp"

#include <unordered_set>

#include "base/error.hpp"

namespace ingot {
namespace {

void verify_symbols(const Variant& variant) {
  for (const Symbol& symbol : variant.symbols) {
    if (symbol.source != Symbol::Source::size && symbol.source != Symbol::Source::scalar) {
      continue;
    }
    if (symbol.input >= variant.inputs.size()) {
      fail(Fault::package, "the symbol '", symbol.name, "' comes from input ", symbol.input, ", but there are ",
           variant.inputs.size());
    }
    const Input& input = variant.inputs[symbol.input];
    if (symbol.source == Symbol::Source::size) {
      if (symbol.axis >= input.sizes.size()) {
        fail(Fault::package, "the symbol '", symbol.name, "' is axis ", symbol.axis, " of input ", symbol.input,
             ", which has ", input.sizes.size(), " axes");
      }
    } else if (symbol.is_float ? input.kind != ValueKind::real
                               : input.kind != ValueKind::integer && input.kind != ValueKind::boolean) {
      fail(Fault::package, "the ", symbol.is_float ? "float" : "integer", " symbol '", symbol.name,
           "' comes from input ", symbol.input, ", whose kind is ", name_of(input.kind));
    }
  }
}

void verify_buffers(const Variant& variant, const Manifest& manifest) {
  std::unordered_set<std::uint64_t> taken;
  for (std::size_t i = 0; i < variant.buffers.size(); ++i) {
    const Buffer& buffer = variant.buffers[i];
    if (buffer.kind == Buffer::Kind::temp) {
      continue;
    }
    const auto is_tensor = [&](const auto& values) {
      return buffer.index < values.size() && values[buffer.index].kind == ValueKind::tensor;
    };
    const bool input = buffer.kind == Buffer::Kind::input;
    const bool output = buffer.kind == Buffer::Kind::output;
    const char* what = input ? "input" : output ? "output" : "weight";
    if (!(input    ? is_tensor(variant.inputs)
          : output ? is_tensor(variant.outputs)
                   : buffer.index < manifest.weights.size())) {
      fail(Fault::package, "buffer ", i, " is ", what, " ", buffer.index, ", but there is no such tensor");
    }
    if (!taken.insert(std::uint64_t{buffer.index} * 4 + static_cast<std::uint64_t>(buffer.kind)).second) {
      fail(Fault::package, what, " ", buffer.index, " has two buffers");
    }
  }
}

void verify_writes(const Variant& variant, const Manifest& manifest, Role role) {
  for_each_step(variant.steps, [&](const Step& step) {
    for (const Operand& operand : step.operands) {
      const Buffer& buffer = variant.buffers[operand.buffer];
      if (buffer.kind != Buffer::Kind::weight || !writes(operand.access)) {
        continue;
      }
      const Weight& weight = manifest.weights[buffer.index];
      if (role == Role::entry ? !weight.state : !weight.derived) {
        fail(Fault::package, "step '", step.name, "' writes the weight '", weight.name, "', which is not ",
             role == Role::entry ? "state" : "derived");
      }
    }
  });
}

} // namespace

void verify_variant(const Variant& variant, const Manifest& manifest, Role role) {
  if (role == Role::prepare && !(variant.inputs.empty() && variant.outputs.empty())) {
    fail(Fault::package, "'prepare' can have no inputs or outputs");
  }
  for_each_step(variant.steps, [&](const Step& step) {
    if (role == Role::prepare && std::holds_alternative<CollectiveStep>(step.action)) {
      fail(Fault::package, "'prepare' runs before any communicator is connected, so it can have no collective");
    }
  });
  verify_symbols(variant);
  verify_buffers(variant, manifest);
  verify_writes(variant, manifest, role);
  verify_read_order(variant);
}

void verify_derived_weights(const Plan& plan, const Manifest& manifest) {
  std::vector<bool> prepared(manifest.weights.size());
  if (plan.prepare) {
    for_each_step(plan.prepare->steps, [&](const Step& step) {
      for (const Operand& operand : step.operands) {
        const Buffer& buffer = plan.prepare->buffers[operand.buffer];
        if (buffer.kind == Buffer::Kind::weight && writes(operand.access)) {
          prepared[buffer.index] = true;
        }
      }
    });
  }
  for (const Entry& entry : plan.entries) {
    for (const Variant& variant : entry.variants) {
      for (const Buffer& buffer : variant.buffers) {
        if (buffer.kind != Buffer::Kind::weight) {
          continue;
        }
        if (const Weight& weight = manifest.weights[buffer.index];
            weight.derived && weight.bytes != 0 && !prepared[buffer.index]) {
          fail(Fault::package, "'", entry.name, "' uses the derived weight '", weight.name,
               "', which nothing computes");
        }
      }
    }
  }
}

} // namespace ingot
