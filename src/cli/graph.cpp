#include <algorithm>
#include <iostream>

#include "base/text.hpp"
#include "cli/flow.hpp"
#include "cli/measure.hpp"
#include "cli/peers.hpp"
#include "cli/units.hpp"
#include "package/package.hpp"
#include "plan/print.hpp"

namespace ingot::cli {
namespace {

constexpr std::string_view kCritical = R"(, color="#c0392b", penwidth=2.5, class="critical")";

/// For the inside of a quoted label, where Graphviz would expand backslash codes and HTML entities.
std::string escape(std::string_view text) {
  std::string escaped;
  for (const char c : plain_text(text)) {
    escaped += c == '&' ? "&amp;" : c == '"' ? "&quot;" : c == '\\' ? "\\\\" : std::string(1, c);
  }
  return escaped;
}

std::string attributes(const Flow::Node& node, const Measurement* measured) {
  if (node.step == nullptr) {
    return *node.label == '\0' ? "shape=point" : concat("shape=plain, label=\"", node.label, '"');
  }
  const Step& step = *node.step;
  std::string label = step.name.empty() ? std::string(op_name(step)) : escape(step.name);
  if (!step.source.empty()) {
    label += "\\n" + escape(step.source);
  }
  if (measured != nullptr && measured->costs.contains(&step)) {
    label += "\\n" + print_time(measured->microseconds(step));
  }
  const std::string_view op = op_name(step);
  const char* shape = op == "branch" || op == "loop" ? "hexagon" : op == "read" || op == "host" ? "ellipse" : "box";
  return concat("shape=", op == "collective" ? "box3d" : shape, ", label=\"", label, '"');
}

/// Without a measurement, every step costs the same.
void draw(const Variant& variant, const std::string& title, const Measurement* measured) {
  const Flow flow = make_flow(variant);
  const auto cost = [&](const Step& step) { return measured != nullptr ? measured->microseconds(step) : 1; };
  const std::vector<std::size_t> path = critical_path(flow, cost);
  double length = 0;
  for (const std::size_t node : path) {
    length += flow.nodes[node].step != nullptr ? cost(*flow.nodes[node].step) : 0;
  }
  std::cout << "digraph plan {\n  graph [labelloc=t, fontname=Helvetica, label=\"" << escape(title)
            << "\\ncritical path: " << (measured != nullptr ? print_time(length) : concat(length, " steps"))
            << "\"];\n  node [fontname=Helvetica, fontsize=11];\n";
  for (std::size_t i = 0; i < flow.nodes.size(); ++i) {
    const auto place = std::ranges::lower_bound(path, i);
    const bool critical = place != path.end() && *place == i;
    std::cout << "  n" << i << " [" << attributes(flow.nodes[i], measured) << (critical ? kCritical : "") << "];\n";
    for (const std::size_t parent : flow.nodes[i].parents) {
      const bool along = critical && place != path.begin() && place[-1] == parent;
      std::cout << "  n" << parent << " -> n" << i << (along ? concat(" [weight=8", kCritical, ']') : "") << ";\n";
    }
    for (const std::size_t last : flow.nodes[i].repeats) {
      std::cout << "  n" << last << " -> n" << i << " [style=dashed, constraint=false];\n";
    }
  }
  std::cout << "}\n";
}

std::string title_of(const std::string& entry, std::size_t variant, std::string_view target) {
  return concat(entry, ", variant ", variant, ", ", target);
}

const Entry& find_entry(const Plan& plan, const std::string& name) {
  const auto found = std::ranges::find(plan.entries, name.empty() ? "forward" : name, &Entry::name);
  if (found == plan.entries.end() && !name.empty()) {
    fail(Fault::argument, "the package has no entry '", name, "'");
  }
  return found != plan.entries.end() ? *found : plan.entries.front();
}

void draw_plan(const Options& options) {
  if (!options.device.empty()) {
    fail(Fault::argument, "--device needs --inputs; without them, --target chooses the plan");
  }
  const Package package(options.package);
  const std::vector<std::string>& targets = package.manifest().targets;
  if (!options.target.empty() && std::ranges::count(targets, options.target) == 0) {
    fail(Fault::argument, "the package has no plan for '", options.target, "'");
  }
  const Plan plan = package.read_plan(options.target.empty() ? targets.at(0) : options.target);
  const Entry& entry = find_entry(plan, options.entry);
  const std::size_t variant = options.variant.value_or(0);
  if (variant >= entry.variants.size()) {
    fail(Fault::argument, "--variant: expected a number below ", entry.variants.size(), ", got ", variant);
  }
  draw(entry.variants[variant], title_of(entry.name, variant, plan.target), nullptr);
}

} // namespace

void graph(const Options& options) {
  if (options.inputs.empty()) {
    draw_plan(options);
    return;
  }
  if (!options.target.empty() || options.variant) {
    fail(Fault::argument, "with --inputs, the device and the inputs choose the target and the variant");
  }
  const Model model = load_model(options);
  stand_in_for_peers(model);
  Call call(model, options);
  const Measurement measured = measure(model, call, options);
  draw(*measured.variant, title_of(call.entry(), measured.variant_index, model.info().target), &measured);
}

} // namespace ingot::cli
