#include "cli/options.hpp"

#include <getopt.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <vector>

#include "base/error.hpp"

namespace ingot::cli {
namespace {

std::uint64_t parse_count(std::string_view option, std::string_view text, std::uint64_t min, std::uint64_t max) {
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < min || value > max) {
    fail(Fault::argument, option, ": expected a whole number from ", min, " to ", max, ", got '", text, "'");
  }
  return value;
}

/// Above 0, or with `zero`, also that.
double parse_real(std::string_view option, std::string_view text, bool zero = false) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < 0 || (value == 0 && !zero)) {
    fail(Fault::argument, option, ": expected ", zero ? "0 or " : "", "a positive number, got '", text, "'");
  }
  return value;
}

void parse_top_k(Options& options, const char* text) {
  const auto count = static_cast<std::int64_t>(parse_count("--top-k", text, 0, INT64_MAX));
  options.top_k = count == 0 ? -1 : count;
}

/// A number with one of the suffixes, each of which stands for a factor.
std::uint64_t parse_scaled(std::string_view option, std::string_view text, std::string_view example, std::uint64_t min,
                           std::initializer_list<std::pair<std::string_view, double>> units) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, std::chars_format::fixed);
  const auto* unit = std::ranges::find(units, std::string_view(end), [](const auto& it) { return it.first; });
  number *= unit != units.end() ? unit->second : 1;
  if (error != std::errc() || (unit == units.end() && text != "0") ||
      !(number >= static_cast<double>(min) && number < 1e15)) {
    fail(Fault::argument, option, ": expected a value such as ", example, ", got '", text, "'");
  }
  return static_cast<std::uint64_t>(std::llround(number));
}

std::uint64_t parse_bytes(std::string_view option, std::string_view text) {
  return parse_scaled(option, text, "65536, 512K, 64M or 2G", 1,
                      {{"", 1}, {"K", 1 << 10}, {"M", 1 << 20}, {"G", 1 << 30}});
}

std::chrono::microseconds parse_time(std::string_view option, std::string_view text, std::uint64_t min) {
  return std::chrono::microseconds(
      parse_scaled(option, text, "250us, 5ms or 30s", min, {{"us", 1}, {"ms", 1e3}, {"s", 1e6}}));
}

std::chrono::milliseconds parse_timeout(std::string_view option, std::string_view text) {
  return std::chrono::ceil<std::chrono::milliseconds>(parse_time(option, text, 1));
}

void parse_sizes(Options& options, const char* text) {
  std::istringstream list(text);
  for (std::string item; std::getline(list, item, ',');) {
    const std::size_t equals = item.rfind('=');
    if (equals == std::string::npos) {
      fail(Fault::argument, "--sizes: expected NAME=N, got '", item, "'");
    }
    options.sizes[item.substr(0, equals)] = item.substr(equals + 1);
  }
}

void parse_host_ops(Options& options, const char* text) {
  std::istringstream list(text);
  for (std::string name; std::getline(list >> std::ws, name, ',');) {
    options.host_ops.push_back(name);
  }
}

template <std::string Options::* Field> void set_text(Options& options, const char* text) { options.*Field = text; }
template <bool Options::* Field> void set_flag(Options& options, const char* /*text*/) { options.*Field = true; }

constexpr std::uint64_t kMaxCalls = 100'000'000;

struct Flag {
  const char* name;
  std::string_view value; ///< empty when it takes none
  std::string_view help;
  void (*set)(Options&, const char*);
};

constexpr auto kFlags = std::to_array<Flag>({
    {"prompt", "IDS", "token ids, such as 1,2,3; may be repeated",
     [](Options& options, const char* text) { options.prompts.emplace_back(text); }},
    {"decoder-prompt", "IDS", "how an encoder-decoder's output starts", set_text<&Options::decoder_prompt>},
    {"max-new-tokens", "N", "for each prompt (default: 64; 0 for all that fit)",
     [](Options& options, const char* text) {
       options.max_new_tokens = parse_count("--max-new-tokens", text, 0, UINT32_MAX);
     }},
    {"temperature", "X", "of sampling (default: 0, the likeliest token)",
     [](Options& options, const char* text) { options.temperature = parse_real("--temperature", text, true); }},
    {"top-k", "N", "sample from the N likeliest; 0 for all (default: the checkpoint's)", parse_top_k},
    {"top-p", "X", "sample from the likeliest that hold this share (default: the checkpoint's)",
     [](Options& options, const char* text) { options.top_p = parse_real("--top-p", text); }},
    {"repetition-penalty", "X", "1 for none (default: the checkpoint's)",
     [](Options& options, const char* text) { options.repetition_penalty = parse_real("--repetition-penalty", text); }},
    {"stop", "IDS", "the stop tokens, or 'none' (default: the checkpoint's)", set_text<&Options::stop>},
    {"inputs", "FILE", "safetensors file of inputs by name, or [NAME=]FILE.npy; may be repeated",
     [](Options& options, const char* text) { options.inputs.emplace_back(text); }},
    {"outputs", "FILE", "safetensors file to write output0, output1, ... to", set_text<&Options::outputs>},
    {"device", "DEVICE", "cpu, cuda[:N] or hip[:N] (default: the best one present)", set_text<&Options::device>},
    {"target", "TARGET", "show only this target's plan", set_text<&Options::target>},
    {"entry", "NAME", "the entry point", set_text<&Options::entry>},
    {"variant", "N", "the entry's variant (default: 0)",
     [](Options& options, const char* text) { options.variant = parse_count("--variant", text, 0, UINT32_MAX); }},
    {"weights", "FILE", "safetensors file of weights to use", set_text<&Options::weights>},
    {"libtorch", "FILE", "libtorch.so, to run the package's host ops with", set_text<&Options::libtorch>},
    {"host-ops", "LIST", "the ops that libtorch may run, such as aten::sort,lib::scale", parse_host_ops},
    {"extension", "FILE", "a library of custom ops for libtorch; may be repeated",
     [](Options& options, const char* text) { options.extensions.emplace_back(text); }},
    {"no-graphs", "", "launch each kernel by itself, not in CUDA graphs", set_flag<&Options::no_graphs>},
    {"seed", "N", "seed of the model's random numbers",
     [](Options& options, const char* text) { options.seed = parse_count("--seed", text, 0, UINT64_MAX); }},
    {"warmup", "N", "calls before the timed ones (default: 10)",
     [](Options& options, const char* text) { options.warmup = parse_count("--warmup", text, 0, kMaxCalls); }},
    {"iterations", "N", "timed calls (default: for bench a second's worth, and otherwise 21)",
     [](Options& options, const char* text) { options.iterations = parse_count("--iterations", text, 1, kMaxCalls); }},
    {"sizes", "NAME=N,...", "show what runs at these values of the symbols", parse_sizes},
    {"trace", "FILE", "write a trace that Perfetto opens", set_text<&Options::trace>},
    {"host", "ADDRESS", "where to listen (default: 127.0.0.1, which no other machine reaches)",
     [](Options& options, const char* text) { options.server.host = text; }},
    {"port", "N", "0 for any that is free (default: 8000)",
     [](Options& options, const char* text) { options.server.port = parse_count("--port", text, 0, UINT16_MAX); }},
    {"max-memory", "BYTES", "for each package's temporaries and graphs (default: no bound)",
     [](Options& options, const char* text) { options.max_memory = parse_bytes("--max-memory", text); }},
    {"max-batch", "N", "rows of a batch (default: as many as the package takes)",
     [](Options& options, const char* text) {
       options.policy.max_batch = parse_count("--max-batch", text, 1, INT64_MAX);
     }},
    {"max-tokens", "N", "tokens of a batch, padding included (default: 65536)",
     [](Options& options,
        const char* text) { options.policy.max_tokens = parse_count("--max-tokens", text, 1, INT64_MAX); }},
    {"max-delay", "TIME", "that a batch waits for company while another runs (default: 250us)",
     [](Options& options, const char* text) { options.policy.max_delay = parse_time("--max-delay", text, 0); }},
    {"streams", "N", "calls in flight for each model (default: 2, or 4 without batching)",
     [](Options& options, const char* text) { options.policy.streams = parse_count("--streams", text, 1, 16); }},
    {"max-queue", "N", "requests that wait for each model (default: 256)",
     [](Options& options,
        const char* text) { options.policy.max_queue = parse_count("--max-queue", text, 1, 1 << 20); }},
    {"max-connections", "N", "that are open at once (default: 512)",
     [](Options& options,
        const char* text) { options.server.max_connections = parse_count("--max-connections", text, 1, 1 << 15); }},
    {"max-body", "BYTES", "of one request (default: 64M)",
     [](Options& options, const char* text) { options.server.max_body = parse_bytes("--max-body", text); }},
    {"max-buffered", "BYTES", "of all requests and responses in flight (default: 1G)",
     [](Options& options, const char* text) { options.server.max_buffered = parse_bytes("--max-buffered", text); }},
    {"max-sequences", "N", "clients that hold a state (default: none, so a package with state is refused)",
     [](Options& options, const char* text) {
       options.server.max_sequences = parse_count("--max-sequences", text, 0, 1 << 20);
     }},
    {"timeout", "TIME", "to read a request, and to write a response (default: 30s)",
     [](Options& options, const char* text) { options.server.timeout = parse_timeout("--timeout", text); }},
    {"idle-timeout", "TIME", "between a connection's requests (default: 60s)",
     [](Options& options, const char* text) { options.server.idle_timeout = parse_timeout("--idle-timeout", text); }},
    {"sequence-timeout", "TIME", "between a sequence's requests (default: 300s)",
     [](Options& options, const char* text) {
       options.server.sequence_timeout = parse_timeout("--sequence-timeout", text);
     }},
    {"json", "", "print JSON", set_flag<&Options::json>},
    {"help", "", "print this help", set_flag<&Options::help>},
});

bool takes(const Command& command, const Flag& flag) {
  return flag.name == std::string_view("help") ||
         command.options.find(concat(' ', flag.name, ' ')) != std::string::npos;
}

} // namespace

Options parse_options(const Command& command, std::span<char*> arguments) {
  constexpr int kFirstCode = 256;
  std::vector<option> table;
  for (std::size_t i = 0; i < kFlags.size(); ++i) {
    if (takes(command, kFlags[i])) {
      const int argument = kFlags[i].value.empty() ? no_argument : required_argument;
      table.push_back({kFlags[i].name, argument, nullptr, kFirstCode + static_cast<int>(i)});
    }
  }
  table.push_back({});

  Options options;
  const auto count = static_cast<int>(arguments.size());
  opterr = 0;
  for (int code = 0; (code = getopt_long(count, arguments.data(), ":h", table.data(), nullptr)) != -1;) {
    if (code == 'h') {
      options.help = true;
    } else if (code == '?' && optopt > 0 && optopt < kFirstCode) {
      fail(Fault::argument, command.name, " has no option -", static_cast<char>(optopt));
    } else if (code == '?') {
      fail(Fault::argument, command.name, " has no option ", arguments[static_cast<std::size_t>(optind - 1)]);
    } else {
      const Flag& flag = kFlags[static_cast<std::size_t>((code == ':' ? optopt : code) - kFirstCode)];
      if (code == ':' || (optarg != nullptr && *optarg == '\0')) {
        fail(Fault::argument, "--", flag.name, " needs a value");
      }
      flag.set(options, optarg);
    }
  }
  if (!command.takes_package && optind != count) {
    fail(Fault::argument, command.name, " takes only options, got '", arguments.back(), "'");
  }
  if (command.takes_package && !options.help) {
    options.packages.assign(arguments.begin() + optind, arguments.end());
    if (count == optind || (count - optind > 1 && !command.takes_several)) {
      fail(Fault::argument, command.name, " takes one package, got ", count - optind,
           count - optind > 1 && !options.inputs.empty() ? "; each file of inputs needs its own --inputs" : "");
    }
    options.package = arguments.back();
  }
  return options;
}

std::string help_text(const Command& command) {
  std::ostringstream text;
  text << "Usage: ingot " << command.name << (command.takes_package ? " PACKAGE" : "")
       << (command.takes_several ? "..." : "") << " [OPTION]...\n"
       << command.summary << ".\n\n";
  for (const Flag& flag : kFlags) {
    if (takes(command, flag)) {
      text << "  " << std::left << std::setw(25) << concat("--", flag.name, ' ', flag.value) << flag.help << '\n';
    }
  }
  return text.str();
}

} // namespace ingot::cli
