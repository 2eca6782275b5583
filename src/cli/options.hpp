#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "batch/policy.hpp"
#include "serve/settings.hpp"

namespace ingot::cli {

struct Options {
  std::string package;
  std::vector<std::string> packages; ///< for a command that takes several
  std::vector<std::string> inputs;
  std::string outputs;
  std::string device;
  std::string entry;
  std::string target;
  std::string weights;
  std::string trace;
  std::string libtorch;
  std::vector<std::string> extensions;
  std::vector<std::string> host_ops;
  std::map<std::string, std::string> sizes; ///< a symbol's name and its value
  std::optional<std::uint64_t> seed;
  std::optional<std::uint64_t> iterations;
  std::optional<std::uint64_t> variant;
  std::uint64_t warmup = 10;
  std::vector<std::string> prompts;
  std::string decoder_prompt;
  std::string stop;
  std::uint64_t max_new_tokens = 64; ///< this and the next four: as in ingot_generate_options
  double temperature = 0;
  std::int64_t top_k = 0;
  double top_p = 0;
  double repetition_penalty = 0;
  std::uint64_t max_memory = 0;
  serve::Settings server;
  batch::Policy policy{.max_queue = 256};
  bool no_graphs = false;
  bool json = false;
  bool help = false;
};

struct Command {
  std::string_view name;
  std::string_view summary;
  std::string_view options; ///< the long options that it takes, with a space around each
  void (*run)(const Options&);
  bool takes_package = true;
  bool takes_several = false;
};

/// `arguments` start with the command's name. Throws Fault::argument for a wrong command line.
Options parse_options(const Command& command, std::span<char*> arguments);

std::string help_text(const Command& command);

// The commands. Each prints to standard output, or throws.
void inspect(const Options& options);
void run(const Options& options);
void generate(const Options& options);
void bench(const Options& options);
void profile(const Options& options);
void graph(const Options& options);
void serve(const Options& options);
void verify(const Options& options);
void doctor(const Options& options);

} // namespace ingot::cli
