#include <unordered_set>

#include "plan/fields.hpp"
#include "plan/limits.hpp"
#include "plan/read.hpp"
#include "plan/verify.hpp"

namespace ingot {
namespace {

constexpr auto kParamNames = std::to_array<std::string_view>(
    {"ptr", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16", "bf16", "f32", "f64", "tensormap"});
constexpr auto kKindNames = std::to_array<std::string_view>({"none", "tensor", "int", "float", "bool"});
constexpr auto kSourceNames = std::to_array<std::string_view>({"size", "scalar", "seed", "read", "phase", "count"});

/// A list that may be left out when it is empty.
std::vector<Json> items_of(const Json& json, const char* key, std::size_t max = SIZE_MAX) {
  const auto field = json.find(key);
  return field ? field->items(0, max) : std::vector<Json>();
}

Kernel read_kernel(const Json& json) {
  const auto number = [&](const char* key, std::uint32_t min, std::uint32_t max) {
    const auto field = json.find(key);
    return field ? static_cast<std::uint32_t>(field->integer(min, max)) : min;
  };
  const auto param = [](const Json& item) { return read_choice<ParamType>(item, kParamNames, "parameter type"); };
  const auto axis = [](const Json& item) { return static_cast<std::uint32_t>(item.integer(1, 1 << 10)); };
  const auto threads = json.find("threads");
  const std::vector<std::uint32_t> block = threads && threads->is_array()
                                               ? threads->map(axis, 3, 3)
                                               : std::vector<std::uint32_t>{number("threads", 1, 1 << 16), 1, 1};
  Kernel kernel{.name = read_name(json.at("name")),
                .binary = json.text("binary"),
                .ptx = json.text("ptx"),
                .params = json.at("params").map(param, 0, kMaxParams),
                .threads = block[0] * block[1] * block[2],
                .threads_y = block[1],
                .threads_z = block[2],
                .shared = number("shared", 0, 1 << 30),
                .cluster = number("cluster", 1, 1 << 10),
                .cooperative = json.flag("cooperative"),
                .pdl = json.flag("pdl"),
                .pdl_added = json.flag("pdl_added"),
                .pdl_follows = json.flag("pdl_follows"),
                .config = json.text("config"),
                .cuda = number("cuda", 0, 1 << 30),
                .ptx_cuda = number("ptx_cuda", 0, 1 << 30),
                .sm_count = number("sm_count", 0, 1 << 30),
                .sm_exact = json.flag("sm_exact")};
  for (const Json& item : items_of(json, "checks")) {
    if (kernel.params.empty() || kernel.params.back() != ParamType::ptr) {
      item.reject("expected the last parameter of a kernel with checks to be a pointer");
    }
    kernel.checks.push_back({item.at("code").integer(1), item.text("text"), item.flag("valued")});
  }
  return kernel;
}

Symbol read_symbol(const Json& json) {
  Symbol symbol{.name = read_name(json.at("name")), .is_float = json.flag("float")};
  const auto bound = [&](const char* key, std::optional<std::int64_t>& integer, std::optional<double>& real) {
    if (const auto field = json.find(key); field && symbol.is_float) {
      real = field->real();
    } else if (field) {
      integer = field->integer();
    }
  };
  bound("min", symbol.min, symbol.float_min);
  bound("max", symbol.max, symbol.float_max);
  if ((symbol.max && symbol.min > symbol.max) || (symbol.float_max && symbol.float_min > symbol.float_max)) {
    json.reject("the range of '", symbol.name, "' is empty");
  }
  const Json source = json.at("source");
  symbol.source = read_choice<Symbol::Source>(source.at("kind"), kSourceNames, "symbol source");
  if (symbol.is_float && (symbol.source != Symbol::Source::scalar && symbol.source != Symbol::Source::read)) {
    json.reject("a ", name_of(symbol.source), " is no float");
  }
  if (symbol.source == Symbol::Source::size || symbol.source == Symbol::Source::scalar) {
    symbol.input = source.at("input").index();
  }
  if (symbol.source == Symbol::Source::count) {
    symbol.axis = static_cast<std::uint32_t>(source.at("index").integer(0, kMaxCounts - 1));
  }
  if (symbol.source == Symbol::Source::size) {
    symbol.axis = source.at("axis").index();
    if (const auto scale = source.find("scale")) {
      symbol.scale = scale->integer(1);
    }
    if (const auto offset = source.find("offset")) {
      symbol.offset = offset->integer(-(std::int64_t{1} << 48), std::int64_t{1} << 48);
    }
  }
  return symbol;
}

void read_expr(const Json& json, Variant& variant) {
  const std::vector<Json> items = json.items(2, 4);
  const std::optional<ExprOp> op = expr_op_from_name(items[0].string());
  if (!op) {
    json.reject("unknown expression '", items[0].string(), "'; a newer Ingot may know it");
  }
  if (arity_of(*op) == 0 && items.size() != 2) {
    json.reject("'", name_of(*op), "' takes one operand, got ", items.size() - 1);
  }
  if (*op == ExprOp::integer) {
    variant.exprs.add_integer(items[1].integer());
  } else if (*op == ExprOp::real) {
    variant.exprs.add_real(items[1].real());
  } else if (*op == ExprOp::symbol) {
    const std::uint32_t symbol = read_index(items[1], variant.symbols.size(), "symbol");
    variant.exprs.add_symbol(symbol, variant.symbols[symbol].is_float);
  } else {
    std::array<ExprId, 3> operands{};
    std::transform(items.begin() + 1, items.end(), operands.begin(), [](const Json& item) { return item.index(); });
    try {
      variant.exprs.add(*op, std::span(operands).first(items.size() - 1));
    } catch (const Error& error) {
      json.reject(error.what());
    }
  }
}

Input read_input(const Json& json, const Exprs& exprs) {
  Input input{.kind = read_choice<ValueKind>(json.at("kind"), kKindNames, "kind of input")};
  if (input.kind == ValueKind::tensor) {
    input.dtype = read_dtype(json.at("dtype"));
    input.sizes = read_integer_exprs(json.at("sizes"), exprs);
    input.strides = read_integer_exprs(json.at("strides"), exprs, input.sizes.size(), input.sizes.size());
    input.host = json.flag("host");
    input.exact = json.flag("exact");
    if (const auto alignment = json.find("alignment")) {
      input.alignment = alignment->integer(1, 256);
      if (!std::has_single_bit(static_cast<std::uint64_t>(input.alignment))) {
        alignment->reject("expected a power of two, got ", input.alignment);
      }
    }
    input.alignment = std::max(input.alignment, size_of(input.dtype));
  } else if (const auto value = json.find("value"); value && input.kind == ValueKind::real) {
    input.float_value = value->real();
  } else if (value && input.kind == ValueKind::boolean) {
    input.int_value = value->is_bool() ? std::int64_t{value->boolean()} : value->integer(0, 1);
  } else if (value) {
    input.int_value = value->integer();
  }
  return input;
}

Output read_output(const Json& json, const Exprs& exprs) {
  Output output{.kind = read_choice<ValueKind>(json.at("kind"), kKindNames, "kind of output")};
  if (output.kind == ValueKind::tensor) {
    output.dtype = read_dtype(json.at("dtype"));
    output.sizes = read_integer_exprs(json.at("sizes"), exprs);
  } else if (output.kind == ValueKind::real) {
    output.value = read_number_expr(json.at("value"), exprs);
  } else if (output.kind == ValueKind::none) {
    json.reject("an output is a tensor or a scalar, not none");
  } else {
    output.value = read_integer_expr(json.at("value"), exprs);
  }
  return output;
}

Buffer read_buffer(const Json& json, const Exprs& exprs) {
  const auto kind = read_choice<Buffer::Kind>(json.at("kind"), {"input", "weight", "output", "temp"}, "kind of buffer");
  if (kind == Buffer::Kind::temp) {
    return {.kind = kind, .bytes = read_integer_expr(json.at("bytes"), exprs)};
  }
  return {.kind = kind, .index = json.at("index").index()};
}

Variant read_variant(const Json& json, const Plan& plan, const Manifest& manifest, Role role) {
  Variant variant;
  std::vector<Json> counts;
  for (const Json& item : items_of(json, "symbols")) {
    if (variant.symbols.emplace_back(read_symbol(item)).source == Symbol::Source::phase) {
      if (variant.phase || role == Role::prepare) {
        item.reject(variant.phase ? "a variant has at most one phase" : "'prepare' can have no phase");
      }
      const Json source = item.at("source");
      variant.phase = {source.at("value").index(), source.at("next").index(), {}};
      counts = items_of(source, "counts", kMaxCounts);
    }
  }
  for (const Json& item : items_of(json, "exprs", kMaxExprs)) {
    read_expr(item, variant);
  }
  if (variant.phase) {
    for (const Json& item : counts) {
      variant.phase->counts.push_back(read_integer_expr(item, variant.exprs));
    }
  } else if (std::ranges::count(variant.symbols, Symbol::Source::count, &Symbol::source) != 0) {
    json.reject("a variant with a count needs a phase");
  }
  for (const Json& item : items_of(json, "guards")) {
    variant.guards.push_back(
        {read_integer_expr(item.at("condition"), variant.exprs), item.text("text"), item.text("source")});
  }
  for (const Json& item : items_of(json, "inputs")) {
    variant.inputs.push_back(read_input(item, variant.exprs));
  }
  for (const Json& item : items_of(json, "outputs")) {
    variant.outputs.push_back(read_output(item, variant.exprs));
  }
  for (const Json& item : items_of(json, "buffers")) {
    variant.buffers.push_back(read_buffer(item, variant.exprs));
  }
  variant.steps = read_steps(json.at("steps"), variant, plan);
  if (const auto result = json.find("result")) {
    variant.result = result->dump();
  }
  if (const auto lanes = json.find("lanes")) {
    variant.lanes = static_cast<std::uint32_t>(std::min<std::int64_t>(lanes->integer(1), kMaxLanes));
  }
  try {
    verify_variant(variant, manifest, role);
  } catch (const Error& error) {
    json.reject(error.what());
  }
  for_each_step(variant.steps, [&](const Step& step) {
    for (const Operand& operand : step.operands) {
      if (const Buffer& buffer = variant.buffers[operand.buffer]; buffer.kind == Buffer::Kind::input) {
        variant.inputs[buffer.index].written |= writes(operand.access);
      }
    }
  });
  return variant;
}

Entry read_entry(const Json& json, const Plan& plan, const Manifest& manifest) {
  Entry entry{.name = read_name(json.at("name"))};
  entry.inputs = json.at("inputs").map([](const Json& item) { return read_name(item); });
  if (const auto signature = json.find("signature")) {
    entry.signature = signature->dump();
  }
  for (const Json& item : json.at("variants").items(1)) {
    const Variant& variant = entry.variants.emplace_back(read_variant(item, plan, manifest, Role::entry));
    if (variant.inputs.size() != entry.inputs.size()) {
      item.reject("expected the entry's ", entry.inputs.size(), " input(s), got ", variant.inputs.size());
    }
  }
  if (const auto batching = json.find("batching")) {
    entry.batching = read_batching(*batching, entry);
  }
  return entry;
}

} // namespace

std::string_view name_of(ParamType type) { return kParamNames[static_cast<std::size_t>(type)]; }

std::string_view name_of(ValueKind kind) { return kKindNames[static_cast<std::size_t>(kind)]; }

std::string_view name_of(Symbol::Source source) { return kSourceNames[static_cast<std::size_t>(source)]; }

Kernel read_kernel(std::string_view json) { return read_kernel(JsonDocument(json, "kernel").root()); }

Plan read_plan(std::string_view json, const Manifest& manifest) {
  if (json.size() > kMaxPlanBytes) {
    fail(Fault::package, "the plan has ", json.size(), " bytes, over the limit of ", kMaxPlanBytes);
  }
  check_list_lengths(json);
  const JsonDocument document(json, "plan");
  const Json root = document.root();
  Plan plan{.target = read_name(root.at("target"))};
  plan.kernels = root.at("kernels").map([](const Json& item) { return read_kernel(item); });
  if (const auto world = root.find("world")) {
    plan.world = read_world(*world);
  }
  std::unordered_set<std::string> names;
  for (const Json& item : root.at("entries").items(1)) {
    plan.entries.push_back(read_entry(item, plan, manifest));
    if (!names.insert(plan.entries.back().name).second) {
      item.reject("there are two entries named '", plan.entries.back().name, "'");
    }
  }
  if (const auto prepare = root.find("prepare")) {
    plan.prepare = read_variant(*prepare, plan, manifest, Role::prepare);
  }
  verify_derived_weights(plan, manifest);
  return plan;
}

} // namespace ingot
