// Generates text from the package that examples/gpt2.py exports. The KV cache is the package's state.
//
//   generate gpt2.ingot gpt2.vocab "The meaning of life is" 20
#include <ingot/ingot.hpp>

#include <array>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace {

using Vocabulary = std::vector<std::string>;

Vocabulary read_vocabulary(const std::string& path) {
  std::ifstream file(path);
  if (!file) {
    throw std::runtime_error("cannot open " + path);
  }
  Vocabulary tokens;
  for (std::string line; std::getline(file, line);) {
    std::string& token = tokens.emplace_back();
    for (std::size_t at = 0; at + 1 < line.size(); at += 2) {
      token.push_back(static_cast<char>(std::stoi(line.substr(at, 2), nullptr, 16)));
    }
  }
  return tokens;
}

// Takes the longest token at each point. For ordinary words that is what GPT-2's own tokenizer gives.
std::vector<std::int64_t> encode(std::string_view text, const Vocabulary& vocabulary) {
  std::vector<std::int64_t> ids;
  while (!text.empty()) {
    std::size_t best = 0;
    std::size_t length = 0;
    for (std::size_t id = 0; id < vocabulary.size(); ++id) {
      if (vocabulary[id].size() > length && text.starts_with(vocabulary[id])) {
        best = id;
        length = vocabulary[id].size();
      }
    }
    if (length == 0) {
      throw std::runtime_error("no token starts \"" + std::string(text) + "\"");
    }
    ids.push_back(static_cast<std::int64_t>(best));
    text.remove_prefix(length);
  }
  return ids;
}

void generate(const ingot::Model& model, const Vocabulary& vocabulary, const std::string& prompt, int count) {
  const std::vector<std::int64_t> ids = encode(prompt, vocabulary);
  const ingot::Memory tokens(model.device(), std::as_bytes(std::span(ids)));
  const std::array<std::int64_t, 2> shape{1, std::ssize(ids)};
  const std::size_t decode = model.find_entry("decode");

  // Two sets of results take turns, so that each token stays on the device as the next call's input.
  std::array<ingot::Results, 2> results;
  const std::array first{ingot::tensor_value(tokens.data(), model.device(), ingot::int64, shape)};
  model.call(model.find_entry("prefill"), first, results[0]);
  std::cout << prompt;
  for (int made = 0; made < count; ++made) {
    const ingot::Results& last = results.at(made % 2);
    std::cout << vocabulary.at(ingot::to_host<std::int64_t>(last.tensor(0)).front()) << std::flush;
    if (made + 1 < count) {
      model.call(decode, std::array{last[0], ingot::int_value(shape[1] + made)}, results.at((made + 1) % 2));
    }
  }
  std::cout << '\n';
}

} // namespace

int main(int argc, char** argv) {
  if (argc != 5) {
    std::cerr << "usage: generate PACKAGE VOCABULARY PROMPT COUNT\n";
    return 2;
  }
  try {
    generate(ingot::Model(argv[1]), read_vocabulary(argv[2]), argv[3], std::stoi(argv[4]));
  } catch (const std::exception& error) {
    std::cerr << "generate: " << error.what() << '\n';
    return 1;
  }
}
