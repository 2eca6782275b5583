#include "cli/describe.hpp"

#include <algorithm>
#include <charconv>
#include <set>

#include "base/error.hpp"
#include "package/package.hpp"
#include "plan/print.hpp"

namespace ingot::cli {
namespace {

template <class Range, class Describe> Description describe_each(const Range& items, Describe describe) {
  Description list = Description::array();
  for (const auto& item : items) {
    list.push_back(describe(item));
  }
  return list;
}

template <class Number> Number parse_size(const std::string& name, const std::string& text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    fail(Fault::argument, "--sizes: expected a number for '", name, "', got '", text, "'");
  }
  return value;
}

class VariantDescriber {
public:
  VariantDescriber(const Plan& plan, const Variant& variant, const Options& options)
      : plan_(plan), variant_(variant), sized_(!options.sizes.empty()), values_(variant.exprs, variant.symbols.size()) {
    for (std::size_t i = 0; i < variant.symbols.size(); ++i) {
      const Symbol& symbol = variant.symbols[i];
      const auto given = options.sizes.find(symbol.name);
      if (given == options.sizes.end()) {
        continue;
      }
      const auto in_range = [&](auto value, auto min, auto max) {
        if (value < min.value_or(value) || value > max.value_or(value)) {
          misfit_ = print_range(symbol);
        }
        return value;
      };
      if (symbol.is_float) {
        const auto value = parse_size<double>(symbol.name, given->second);
        values_.set_float_symbol(i, in_range(value, symbol.float_min, symbol.float_max));
      } else {
        values_.set_symbol(i, in_range(parse_size<std::int64_t>(symbol.name, given->second), symbol.min, symbol.max));
      }
    }
    values_.update();
    for (const Guard& guard : variant.guards) {
      if (sized_ && misfit_.empty() && values_.valid(guard.condition) && !values_.holds(guard.condition)) {
        misfit_ = print_expr(variant, guard.condition);
      }
    }
  }

  [[nodiscard]] Description describe_all(const std::vector<std::string>& input_names) const {
    Description variant;
    if (sized_) {
      variant["fits"] = misfit_.empty();
      variant["needs"] = misfit_.empty() ? Description() : Description(misfit_);
    }
    if (variant_.phase) {
      variant["phase"] = {{"value", variant_.phase->value}, {"next", variant_.phase->next}};
    }
    variant["symbols"] = describe_each(variant_.symbols, describe_symbol);
    variant["guards"] = describe_each(variant_.guards, [&](const Guard& guard) {
      return Description{{"condition", print_expr(variant_, guard.condition)}, {"source", guard.source}};
    });
    auto name = input_names.begin();
    variant["inputs"] = describe_each(variant_.inputs, [&](const Input& input) { return describe(input, *name++); });
    std::size_t index = 0;
    variant["outputs"] = describe_each(variant_.outputs, [&](const Output& output) {
      Description item = describe_value(output, concat("output", index++));
      if (output.kind != ValueKind::tensor) {
        item["value"] = expr(output.value);
      }
      return item;
    });
    variant["steps"] = describe(variant_.steps);
    return variant;
  }

private:
  static Description describe_symbol(const Symbol& symbol) {
    const auto bound = [](std::optional<std::int64_t> integer, std::optional<double> real) {
      return integer ? Description(*integer) : real ? Description(*real) : Description();
    };
    return {{"name", symbol.name},
            {"min", bound(symbol.min, symbol.float_min)},
            {"max", bound(symbol.max, symbol.float_max)},
            {"range", print_range(symbol)},
            {"source", name_of(symbol.source)}};
  }

  /// A number where the value is known, else a formula.
  [[nodiscard]] Description expr(ExprId id) const {
    const bool known =
        values_.valid(id) && !values_.is_float(id) && (misfit_.empty() || variant_.exprs[id].symbols == 0);
    return known ? Description(values_.integer(id)) : Description(print_expr(variant_, id));
  }

  [[nodiscard]] Description exprs(std::span<const ExprId> ids) const {
    return describe_each(ids, [&](ExprId id) { return expr(id); });
  }

  template <class Value> [[nodiscard]] Description describe_value(const Value& value, const std::string& name) const {
    Description item{{"name", name}, {"kind", name_of(value.kind)}};
    if (value.kind == ValueKind::tensor) {
      item["dtype"] = name_of(value.dtype);
      item["sizes"] = exprs(value.sizes);
    }
    return item;
  }

  [[nodiscard]] Description describe(const Input& input, const std::string& name) const {
    Description item = describe_value(input, name);
    if (input.kind == ValueKind::tensor) {
      item["host"] = input.host;
      item["exact"] = input.exact;
      item["written"] = input.written;
    } else if (input.int_value) {
      item["value"] =
          input.kind == ValueKind::boolean ? Description(*input.int_value != 0) : Description(*input.int_value);
    } else if (input.float_value) {
      item["value"] = *input.float_value;
    }
    return item;
  }

  [[nodiscard]] Description describe(const LaunchStep& launch) const {
    bool deciding = sized_ && misfit_.empty();
    bool after_library = false;
    return describe_each(launch.alternatives, [&](const Alternative& alternative) {
      const std::optional<ExprId> when = alternative.when;
      Description item{{"when", when ? Description(print_expr(variant_, *when)) : Description()}};
      const auto* call = std::get_if<KernelLaunch>(&alternative.call);
      if (call != nullptr) {
        item["kernel"] = call->kernel;
        item["name"] = plan_.kernels[call->kernel].name;
        item["config"] = plan_.kernels[call->kernel].config;
        item["grid"] = exprs(call->grid);
      } else if (const auto* cudnn = std::get_if<CudnnCall>(&alternative.call)) {
        item["library"] = "cudnn";
        item["name"] = cudnn->kind == CudnnCall::Kind::attention ? "attention" : "convolution";
        item["dtype"] = name_of(cudnn->dtype);
        item["sizes"] = exprs(cudnn->tensors.back().sizes);
      } else {
        const auto& matmul = std::get<MatmulCall>(alternative.call);
        item["library"] = "cublaslt";
        item["name"] = "matmul";
        item["dtype"] = name_of(matmul.dtype);
        item["sizes"] = exprs(std::array{matmul.batch, matmul.m, matmul.n, matmul.k});
      }
      if (deciding && when && !values_.valid(*when)) {
        item["choice"] = "unknown";
        deciding = false;
      } else if (deciding && (!when || values_.holds(*when))) {
        item["choice"] = after_library ? "fallback" : "taken";
        after_library = true;
        deciding = call == nullptr;
      }
      return item;
    });
  }

  [[nodiscard]] Description describe(const CollectiveStep& step) const {
    Description item{{"kind", name_of(step.kind)}, {"communicator", plan_.world.communicators[step.communicator].name}};
    if (reduces(step.kind)) {
      item["reduction"] = name_of(step.reduction);
    }
    if (step.factor || step.factor_operand) {
      item["factor"] = step.factor ? expr(*step.factor) : Description("a tensor");
    }
    if (has_root(step.kind)) {
      item["root"] = step.root;
    }
    item["transfers"] = describe_each(step.transfers, [&](const Transfer& transfer) {
      const bool split = step.kind == CollectiveKind::all_to_all;
      return Description{{"dtype", name_of(transfer.dtype)},
                         {"counts", exprs(split ? std::span(step.send_counts) : std::span(&transfer.count, 1))}};
    });
    return item;
  }

  [[nodiscard]] Description describe(const std::vector<Step>& steps) const {
    return describe_each(steps, [&](const Step& step) {
      Description item{{"op", op_name(step)}, {"name", step.name}, {"source", step.source}};
      if (const auto* launch = std::get_if<LaunchStep>(&step.action)) {
        item["alternatives"] = describe(*launch);
      } else if (const auto* fill = std::get_if<FillStep>(&step.action)) {
        item["bytes"] = expr(fill->bytes);
      } else if (const auto* copy = std::get_if<CopyStep>(&step.action)) {
        item["bytes"] = expr(copy->bytes);
      } else if (const auto* read = std::get_if<ReadStep>(&step.action)) {
        item["symbols"] = describe_each(read->symbols, [&](std::uint32_t i) { return variant_.symbols[i].name; });
      } else if (const auto* assertion = std::get_if<AssertStep>(&step.action)) {
        item["condition"] = print_expr(variant_, assertion->condition);
      } else if (const auto* branch = std::get_if<BranchStep>(&step.action)) {
        item["condition"] = print_expr(variant_, branch->condition);
        item["then"] = describe(branch->then_steps);
        item["else"] = describe(branch->else_steps);
      } else if (const auto* loop = std::get_if<LoopStep>(&step.action)) {
        item["condition"] = print_expr(variant_, loop->condition);
        item["test"] = describe(loop->test);
        item["body"] = describe(loop->body);
      } else if (const auto* collective = std::get_if<CollectiveStep>(&step.action)) {
        item.update(describe(*collective));
      } else {
        item["function"] = std::get<HostStep>(step.action).function;
      }
      return item;
    });
  }

  const Plan& plan_;
  const Variant& variant_;
  bool sized_;
  Values values_;
  std::string misfit_; ///< a condition of the variant that the given sizes break
};

Description describe_world(const World& world) {
  const auto communicator = [](const World::Communicator& item) {
    Description groups = Description::array();
    for (auto first = item.ranks.begin(); first != item.ranks.end(); first += item.size) {
      groups.push_back(std::vector(first, first + item.size));
    }
    return Description{{"name", item.name}, {"groups", std::move(groups)}};
  };
  return {{"size", world.size},
          {"rank", world.rank ? Description(*world.rank) : Description()},
          {"communicators", describe_each(world.communicators, communicator)}};
}

/// The runtime has no use for these, so a Plan does not hold them, and nothing has checked them.
Description describe_liftings(const Package& package, const Plan& plan) {
  const std::vector<std::byte> text = package.file().find(concat(kReservedPrefix, "plan/", plan.target))->read();
  const Description written = Description::parse(as_text(text));
  Description found = Description::array();
  for (const Description& item : written.value("liftings", Description::array())) {
    const auto string = [&](const char* key) {
      return item.contains(key) && item[key].is_string() ? item[key] : Description("");
    };
    found.push_back({{"kernel", string("kernel")}, {"source", string("source")}, {"reason", string("reason")}});
  }
  return found;
}

Description describe_plan(const Package& package, const Plan& plan, const Options& options) {
  Description entries = Description::array();
  for (const Entry& entry : plan.entries) {
    if (options.entry.empty() || options.entry == entry.name) {
      const auto variant = [&](const Variant& item) {
        return VariantDescriber(plan, item, options).describe_all(entry.inputs);
      };
      entries.push_back({{"name", entry.name},
                         {"inputs", entry.inputs},
                         {"batching", entry.batching.has_value()},
                         {"variants", describe_each(entry.variants, variant)}});
    }
  }
  const auto kernel = [&](const Kernel& item) {
    const std::size_t bytes =
        package.kernel(item.binary).size() + (item.ptx.empty() ? 0 : package.kernel(item.ptx).size());
    Description found{{"name", item.name},     {"config", item.config},   {"threads", item.threads},
                      {"shared", item.shared}, {"cluster", item.cluster}, {"ptx", !item.ptx.empty()},
                      {"bytes", bytes}};
    for (const auto& [key, value] :
         {std::pair{"cuda", item.cuda}, {"ptx_cuda", item.ptx_cuda}, {"sm_count", item.sm_count}}) {
      if (value != 0) {
        found[key] = value;
      }
    }
    if (item.sm_exact) {
      found["sm_exact"] = true;
    }
    return found;
  };
  return {{"target", plan.target},
          {"world", plan.world.communicators.empty() ? Description() : describe_world(plan.world)},
          {"entries", std::move(entries)},
          {"prepare", plan.prepare ? VariantDescriber(plan, *plan.prepare, {}).describe_all({}) : Description()},
          {"kernels", describe_each(plan.kernels, kernel)},
          {"liftings", describe_liftings(package, plan)}};
}

void expect_among(const std::string& name, const std::set<std::string>& names, const char* what) {
  if (!names.contains(name)) {
    fail(Fault::argument, "the package has no ", what, " '", name, "', only ", Description(names).dump());
  }
}

void check_names(const std::vector<Plan>& plans, const Options& options) {
  std::set<std::string> entries;
  std::set<std::string> symbols;
  for (const Plan& plan : plans) {
    for (const Entry& entry : plan.entries) {
      entries.insert(entry.name);
      for (const Variant& variant : entry.variants) {
        for (const Symbol& symbol : variant.symbols) {
          symbols.insert(symbol.name);
        }
      }
    }
  }
  if (!options.entry.empty()) {
    expect_among(options.entry, entries, "entry");
  }
  for (const auto& size : options.sizes) {
    expect_among(size.first, symbols, "symbol");
  }
}

Description describe_bytes(const SafetensorsFile& file) {
  const auto total = [&](std::string_view prefix) {
    std::size_t bytes = 0;
    for (const FileTensor& tensor : file.tensors()) {
      bytes += tensor.name.starts_with(prefix) ? tensor.bytes : 0;
    }
    return bytes;
  };
  return {{"file", file.file().size()},
          {"weights", total("") - total(kReservedPrefix)},
          {"kernels", total("__ingot__/kernel/")},
          {"plans", total("__ingot__/plan/")}};
}

} // namespace

Description describe_package(const Options& options) {
  const Package package(options.package);
  const Manifest& manifest = package.manifest();
  if (!options.target.empty()) {
    expect_among(options.target, {manifest.targets.begin(), manifest.targets.end()}, "target");
  }
  std::vector<Plan> plans;
  for (const std::string& target : options.target.empty() ? manifest.targets : std::vector{options.target}) {
    plans.push_back(package.read_plan(target));
  }
  check_names(plans, options);

  Description producer = Description::object();
  for (const auto& [program, version] : manifest.producer) {
    producer[program] = version;
  }
  const auto weight = [](const Weight& item) {
    return Description{{"name", item.name},         {"aliases", item.aliases}, {"dtype", name_of(item.dtype)},
                       {"sizes", item.sizes},       {"bytes", item.bytes},     {"state", item.state},
                       {"external", item.external}, {"derived", item.derived}};
  };
  return {{"version", std::stoi(package.file().metadata().at("version"))},
          {"producer", std::move(producer)},
          {"bytes", describe_bytes(package.file())},
          {"targets", manifest.targets},
          {"plans", describe_each(plans, [&](const Plan& plan) { return describe_plan(package, plan, options); })},
          {"weights", describe_each(manifest.weights, weight)},
          {"weights_file", manifest.weights_file.empty() ? Description() : Description(manifest.weights_file)}};
}

} // namespace ingot::cli
