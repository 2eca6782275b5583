#include <iomanip>
#include <iostream>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cli/describe.hpp"

namespace ingot::cli {
namespace {

template <class... Parts> void line(int depth, const Parts&... parts) {
  std::cout << std::string(2 * static_cast<std::size_t>(depth), ' ') << plain_text(concat(parts...)) << '\n';
}

std::string joined(const Description& items);

std::string text(const Description& value) {
  if (value.is_array()) {
    return "[" + joined(value) + "]";
  }
  return value.is_string() ? value.get<std::string>() : value.is_null() ? "" : value.dump();
}

std::string joined(const Description& items) {
  std::string list;
  for (const Description& item : items) {
    list += (list.empty() ? "" : ", ") + text(item);
  }
  return list;
}

/// A field between two strings; nothing when it is absent or empty.
std::string field(const Description& item, const char* key, const char* before = "", const char* after = "") {
  const std::string value = item.contains(key) ? text(item[key]) : "";
  return value.empty() ? "" : before + value + after;
}

std::string flags(const Description& item, std::initializer_list<const char*> keys) {
  std::string list;
  for (const char* key : keys) {
    list += item.value(key, false) ? concat(", ", key) : "";
  }
  return list;
}

std::string bytes(const Description& count) {
  auto size = count.get<double>();
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  std::size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) {
    size /= 1024;
  }
  return concat(std::fixed, std::setprecision(unit == 0 ? 0 : 1), size, ' ', kUnits[unit]);
}

void print_alternatives(const Description& alternatives, int depth) {
  for (const Description& item : alternatives) {
    const std::string choice = field(item, "choice");
    const char* mark = choice.empty() ? "- " : choice == "taken" ? "> " : choice == "fallback" ? "+ " : "? ";
    const std::string condition = field(item, "when", "if ", ": ");
    if (item.contains("library")) {
      line(depth, mark, condition, field(item, "library"), ' ', field(item, "name"), ", ", field(item, "dtype"),
           field(item, "name") == "matmul" ? ", batch m n k " : ", result ", field(item, "sizes"));
    } else {
      line(depth, mark, condition, field(item, "name"), field(item, "config", " (", ")"), ", grid ",
           field(item, "grid"));
    }
  }
}

void print_steps(const Description& steps, int depth) {
  for (const Description& step : steps) {
    line(depth, field(step, "op"), field(step, "name", " "), field(step, "bytes", ": ", " bytes"),
         field(step, "symbols", ": "), field(step, "condition", ": "), field(step, "function", ": "),
         field(step, "source", "  (", ")"));
    if (step.contains("transfers")) {
      for (const Description& transfer : step["transfers"]) {
        line(depth + 1, "- ", field(transfer, "dtype"), field(transfer, "counts"), " over ",
             field(step, "communicator"), field(step, "reduction", ", "),
             field(step, "factor", " of each rank's data times "), field(step, "root", ", root "));
      }
    }
    if (step.contains("alternatives")) {
      print_alternatives(step["alternatives"], depth + 1);
    }
    for (const char* key : {"then", "else", "test", "body"}) {
      if (step.contains(key) && !step[key].empty()) {
        line(depth + 1, key, ':');
        print_steps(step[key], depth + 2);
      }
    }
  }
}

void print_variant(const Description& variant, int depth) {
  for (const char* key : {"inputs", "outputs"}) {
    for (const Description& item : variant[key]) {
      line(depth, key == std::string_view("inputs") ? "input   " : "output  ", field(item, "name"), ": ",
           field(item, item.contains("dtype") ? "dtype" : "kind"), field(item, "sizes"), field(item, "value", " = "),
           flags(item, {"host", "written", "exact"}));
    }
  }
  for (const Description& symbol : variant["symbols"]) {
    line(depth, "symbol  ", field(symbol, "range"), field(symbol, "source", "  (", ")"));
  }
  for (const Description& guard : variant["guards"]) {
    line(depth, "guard   ", field(guard, "condition"), field(guard, "source", "  (", ")"));
  }
  if (variant.value("fits", true)) {
    line(depth, "steps");
    print_steps(variant["steps"], depth + 1);
  } else {
    line(depth, "does not run at these sizes: it needs ", field(variant, "needs"));
  }
}

void print_plan(const Description& plan) {
  std::cout << '\n';
  line(0, "target ", field(plan, "target"));
  if (const Description& world = plan["world"]; !world.is_null()) {
    line(1, "world of ", field(world, "size"), field(world, "rank", ", for rank ", " only"));
    for (const Description& communicator : world["communicators"]) {
      line(2, "communicator ", field(communicator, "name"), ": ", joined(communicator["groups"]));
    }
  }
  for (const Description& entry : plan["entries"]) {
    line(1, "entry ", field(entry, "name"), '(', joined(entry["inputs"]), ')',
         entry["batching"] == true ? ", whose requests combine" : "");
    std::size_t index = 0;
    for (const Description& variant : entry["variants"]) {
      const Description phase = variant.value("phase", Description::object());
      line(2, "variant ", index++, field(phase, "value", ": phase "), field(phase, "next", ", then "));
      print_variant(variant, 3);
    }
  }
  if (!plan["prepare"].is_null()) {
    line(1, "prepare");
    print_variant(plan["prepare"], 2);
  }
  for (const Description& item : plan["liftings"]) {
    line(1, item["reason"].get_ref<const std::string&>().empty() ? "lifted: " : "not lifted: ", field(item, "kernel"),
         field(item, "source", " (", ")"), field(item, "reason", ", since "));
  }
  line(1, "kernels: ", plan["kernels"].size());
  for (const Description& kernel : plan["kernels"]) {
    const std::string resources =
        plan["target"] == "cpu" ? ""
                                : concat(field(kernel, "threads"), " threads, ", bytes(kernel["shared"]), " shared, ");
    line(2, field(kernel, "name"), field(kernel, "config", " (", ")"), ": ", resources, bytes(kernel["bytes"]),
         flags(kernel, {"ptx"}), field(kernel, "cuda", ", driver from "),
         field(kernel, "ptx_cuda", ", PTX's driver from "),
         field(kernel, "sm_count", kernel.contains("sm_exact") ? ", exactly " : ", at least ", " SMs"));
  }
}

} // namespace

void inspect(const Options& options) {
  const Description package = describe_package(options);
  if (options.json) {
    std::cout << package.dump(2, ' ', true) << '\n';
    return;
  }
  const Description& sizes = package["bytes"];
  line(0, options.package, ": format version ", field(package, "version"), ", targets ", joined(package["targets"]));
  line(1, bytes(sizes["file"]), ": weights ", bytes(sizes["weights"]), ", kernels ", bytes(sizes["kernels"]),
       ", plans ", bytes(sizes["plans"]));
  Description programs = Description::array();
  for (const auto& program : package["producer"].items()) {
    programs.push_back(program.key() + " " + text(program.value()));
  }
  if (!programs.empty()) {
    line(1, "made with ", joined(programs));
  }
  if (!options.sizes.empty()) {
    line(1, "'>' marks the alternative that runs, '+' the one without the library, '?' one that needs more sizes");
  }
  for (const Description& plan : package["plans"]) {
    print_plan(plan);
  }
  std::cout << '\n';
  line(0, "weights: ", package["weights"].size(), field(package, "weights_file", ", in "));
  for (const Description& weight : package["weights"]) {
    line(1, field(weight, "name"), ": ", field(weight, "dtype"), field(weight, "sizes"), ", ", bytes(weight["bytes"]),
         flags(weight, {"state", "external", "derived"}), weight["aliases"].empty() ? "" : ", also ",
         joined(weight["aliases"]));
  }
}

} // namespace ingot::cli
