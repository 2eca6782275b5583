#include <ingot/ingot.hpp>

#include <algorithm>
#include <array>
#include <iomanip>
#include <iostream>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cli/options.hpp"

namespace ingot::cli {
namespace {

enum ExitCode : std::uint8_t { kSuccess = 0, kOther = 1, kUsage = 2, kPackage = 3, kInput = 4, kDevice = 5 };

constexpr auto kCommands = std::to_array<Command>({
    {"inspect", "Show a package's inputs, steps, kernels and weights", " target entry sizes json ", inspect},
    {"run", "Call the model once, on safetensors or .npy files",
     " inputs outputs device entry weights libtorch host-ops extension no-graphs seed ", run},
    {"generate", "Generate token ids from a language model",
     " prompt decoder-prompt inputs device weights no-graphs seed max-new-tokens temperature top-k top-p "
     "repetition-penalty stop ",
     generate},
    {"bench", "Measure the latency of a call",
     " inputs device entry weights libtorch host-ops extension no-graphs seed warmup iterations json ", bench},
    {"profile", "Time each step of a call",
     " inputs device entry weights libtorch host-ops extension no-graphs seed warmup iterations trace json ", profile},
    {"graph", "Draw the steps and their critical path, as Graphviz text",
     " target entry variant inputs device weights libtorch host-ops extension seed warmup iterations ", graph},
    {"serve", "Answer requests over HTTP, by the Open Inference Protocol",
     " host port device weights libtorch host-ops extension no-graphs max-memory max-batch max-tokens max-delay streams"
     " max-queue max-connections max-body max-buffered max-sequences timeout idle-timeout sequence-timeout ",
     serve, true, true},
    {"verify", "Check every checksum and every plan", " weights ", verify},
    {"doctor", "Show the drivers, libraries and devices that are found", " json ", doctor, false},
});

void print_help(std::ostream& out) {
  out << "Usage: ingot COMMAND [PACKAGE] [OPTION]...\n\n";
  for (const Command& command : kCommands) {
    out << "  " << std::left << std::setw(10) << command.name << command.summary << '\n';
  }
  out << "\n'ingot COMMAND --help' lists a command's options, and 'ingot --version' prints the version.\n";
}

ExitCode dispatch(std::span<char*> arguments) {
  if (arguments.empty()) {
    print_help(std::cerr);
    return kUsage;
  }
  const std::string_view name = arguments[0];
  const auto* command = std::ranges::find(kCommands, name, &Command::name);
  if (name == "--help" || name == "-h" || name == "help") {
    print_help(std::cout);
  } else if (name == "--version") {
    std::cout << "ingot " << ingot_version() << '\n';
  } else if (command == kCommands.end()) {
    fail(Fault::argument, "there is no command '", name, "'",
         name == "export" || name == "chat" ? concat(": it needs Python, so use 'python -m ingot ", name, "'") : "");
  } else if (const Options options = parse_options(*command, arguments); options.help) {
    std::cout << help_text(*command);
  } else {
    command->run(options);
  }
  if (!std::cout.flush()) {
    fail(Fault::internal, "cannot write to standard output");
  }
  return kSuccess;
}

ExitCode report(const std::exception& error, ExitCode code) {
  std::cerr << "ingot: " << plain_text(error.what()) << '\n' << (code == kUsage ? "Try 'ingot --help'.\n" : "");
  return code;
}

} // namespace
} // namespace ingot::cli

int main(int argc, char** argv) {
  using namespace ingot::cli;
  // In the order of Fault, and of ingot_status after INGOT_OK.
  constexpr std::array kCodes{kPackage, kInput, kDevice, kUsage, kOther, kDevice};
  try {
    return dispatch(std::span(argv, static_cast<std::size_t>(argc)).subspan(argc == 0 ? 0 : 1));
  } catch (const ingot::Error& error) {
    return report(error, kCodes[static_cast<std::size_t>(error.fault())]);
  } catch (const ingot::Exception& error) {
    return report(error, kCodes[static_cast<std::size_t>(error.status()) - 1]);
  } catch (const std::exception& error) {
    return report(error, kOther);
  }
}
