// Two turns of a conversation, in token ids, with a package from `python -m ingot export NAME -o m.ingot`.
//
//   generate m.ingot 16  1 2 3
#include <ingot/ingot_lm.hpp>

#include <array>
#include <cstdint>
#include <iostream>
#include <span>
#include <string>
#include <vector>

namespace {

// Prints each new token as it comes, and adds it to the sequence.
void extend(const ingot::LanguageModel& lm, std::vector<std::int32_t>& sequence, std::uint64_t count) {
  lm.start(std::array{ingot_prompt{sequence.data(), sequence.size()}}, {.max_new_tokens = count});
  while (const auto token = lm.next()) {
    std::cout << token->id << (token->finish == INGOT_FINISH_NONE ? ' ' : '\n') << std::flush;
    sequence.push_back(token->id);
  }
}

} // namespace

int main(int argc, char** argv) {
  if (argc < 4) {
    std::cerr << "usage: generate PACKAGE COUNT ID...\n";
    return 2;
  }
  try {
    const ingot::LanguageModel lm{ingot::Model(argv[1])};
    std::vector<std::int32_t> sequence;
    // The second turn gives the whole sequence again. The cache has its start, so only the rest is computed.
    for (int turn = 0; turn < 2; ++turn) {
      for (const char* id : std::span(argv + 3, argv + argc)) {
        sequence.push_back(std::stoi(id));
      }
      extend(lm, sequence, std::stoull(argv[2]));
    }
    std::cout << lm.info().reused_tokens << " tokens came from the cache\n";
  } catch (const std::exception& error) {
    std::cerr << "generate: " << error.what() << '\n';
    return 1;
  }
}
