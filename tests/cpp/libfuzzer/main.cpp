// One program for all the fuzzers: INGOT_FUZZ_TARGET names the one to run. tests/fuzz.sh drives it.
// With INGOT_FUZZ_SEEDS, it instead takes the paths of packages on standard input, and fills that folder with seeds.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <random>

#include "base/error.hpp"
#include "fuzz/targets.hpp"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

namespace {

const ingot::fuzz::Target* chosen = nullptr;

void write_seeds(const std::string& folder) {
  for (std::string path; std::getline(std::cin, path);) {
    try {
      for (const std::string& seed : ingot::fuzz::seeds(chosen->name, path)) {
        std::ofstream(ingot::concat(folder, '/', std::hex, std::hash<std::string>()(seed)), std::ios::binary) << seed;
      }
    } catch (const ingot::Error& error) {
      std::cerr << "skipped " << error.what() << '\n';
    }
  }
}

/// A number, a string, or a bracketed list or object, at or after `from`. Empty when there is none.
std::string_view token(std::string_view text, std::size_t from, std::size_t kind) {
  const std::size_t begin = text.find_first_of(std::array{"0123456789", ":[,", "[{"}[kind], from);
  if (begin == std::string_view::npos) {
    return {};
  }
  text.remove_prefix(begin);
  if (kind == 0) {
    return text.substr(0, text.find_first_not_of("0123456789"));
  }
  if (kind == 1) {
    const std::size_t quote = text.find('"');
    return quote == std::string_view::npos ? "" : text.substr(quote, text.find('"', quote + 1) + 1 - quote);
  }
  int depth = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    depth += text[at] == '[' || text[at] == '{' ? 1 : text[at] == ']' || text[at] == '}' ? -1 : 0;
    if (depth == 0) {
      return text.substr(0, at + 1);
    }
  }
  return {};
}

/// Changing bytes at random seldom leaves JSON, so this changes a whole token.
std::string change_token(std::string_view text, std::minstd_rand& random) {
  constexpr std::array kNumbers{"-1",
                                "64",
                                "65",
                                "256",
                                "2147483647",
                                "2147483648",
                                "4294967296",
                                "1e308",
                                "0.5",
                                "null",
                                "4611686018427387904",
                                "9223372036854775807",
                                "-9223372036854775808"};
  constexpr std::array kWords{"pow",   "mod",    "floordiv",  "truediv",   "sub",  "mul",  "abs",
                              "round", "log",    "float",     "rw",        "temp", "read", "seed",
                              "nan",   "uint64", "complex64", "tensormap", "i8",   "none"};
  const std::size_t kind = std::array<std::size_t, 5>{0, 0, 0, 1, 2}[random() % 5];
  const std::string_view old = token(text, random() % text.size(), kind);
  if (old.empty()) {
    return std::string(text);
  }
  std::string made(token(text, random() % text.size(), kind));
  if (const auto choice = random() % 4; kind == 0 && choice != 0) {
    made = choice == 1 ? kNumbers[random() % kNumbers.size()] : std::to_string(random() % 12);
  } else if (kind == 1 && choice < 2) {
    made = ingot::concat('"', kWords[random() % kWords.size()], '"');
  } else if (kind == 2 && choice < 2) {
    made = choice == 0 ? ingot::concat(old, ',', old) : ingot::concat(old.front(), old.back());
  }
  return std::string(text).replace(static_cast<std::size_t>(old.data() - text.data()), old.size(), made);
}

} // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const char* name = std::getenv("INGOT_FUZZ_TARGET");
  chosen = std::ranges::find(ingot::fuzz::kTargets, name != nullptr ? name : "", &ingot::fuzz::Target::name);
  if (chosen == ingot::fuzz::kTargets.end()) {
    std::cerr << "Set INGOT_FUZZ_TARGET to container, plan, tile, npy or code_object.\n";
    std::exit(2);
  }
  if (const char* folder = std::getenv("INGOT_FUZZ_SEEDS")) {
    write_seeds(folder);
    std::exit(0);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen->run(std::as_bytes(std::span(data, size)));
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size,
                                               unsigned seed) {
  std::minstd_rand random(seed);
  random.discard(2);
  const bool by_token = size > 0 && random() % 8 != 0;
  if (by_token && chosen->name == "tile") {
    // Nearly every byte of a tile program is a small index.
    std::uint8_t& byte = data[random() % size];
    byte = static_cast<std::uint8_t>(random() % 2 == 0 ? random() % 12 : byte + (random() % 5) - 2);
    return size;
  }
  if (!by_token || chosen->name == "npy" || chosen->name == "code_object" || chosen->name == "http") {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  std::string changed;
  std::uint64_t header = 0;
  std::memcpy(&header, data, std::min(size, sizeof(header)));
  if (chosen->name == "plan" || chosen->name == "inference") {
    changed = change_token(text, random);
  } else if (size > sizeof(header) && header > 0 && header <= size - sizeof(header) && random() % 2 == 0) {
    const std::string json = change_token(text.substr(sizeof(header), header), random);
    const std::uint64_t length = json.size();
    changed = ingot::concat(std::string_view(reinterpret_cast<const char*>(&length), sizeof(length)), json,
                            text.substr(sizeof(header) + header));
  } else {
    // The offsets in the header stay true only if the length does.
    changed = change_token(text, random);
    if (changed.size() != size) {
      return LLVMFuzzerMutate(data, size, size);
    }
  }
  const std::size_t kept = std::min(changed.size(), max_size);
  std::copy_n(changed.begin(), kept, data);
  return kept;
}
