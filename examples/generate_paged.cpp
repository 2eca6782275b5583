// Generates tokens for a batch of prompts from the package that examples/paged_decoder.py exports. This program owns
// the page table: a sequence takes a page when it has filled its last, and gives all of them back when it ends.
//
//   generate_paged paged.ingot 16 40 0.9 1  5,6,7 300 12,9
#include <ingot/ingot.hpp>

#include <algorithm>
#include <array>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace {

using Numbers = std::vector<std::int32_t>;

struct Sampling {
  std::int64_t top_k;
  double top_p;
  std::int64_t seed;
};

struct Sequence {
  Numbers tokens;
  std::size_t wanted = 0; // tokens in all, the prompt's among them
  std::size_t cached = 0;
  Numbers pages;
};

// One of the step's int32 vectors, in device memory that is allocated once.
class Input {
public:
  Input(ingot_device device, std::size_t capacity)
      : device_(device), memory_(device, capacity * sizeof(std::int32_t)) {}

  ingot_value hold(const Numbers& numbers) {
    const std::span bytes = std::as_bytes(std::span(numbers));
    ingot::check(ingot_memory_copy(device_, memory_.data(), bytes.data(), bytes.size(), nullptr));
    shape_[0] = std::ssize(numbers);
    return ingot::tensor_value(memory_.data(), device_, ingot::int32, shape_);
  }

private:
  ingot_device device_;
  ingot::Memory memory_;
  std::array<std::int64_t, 1> shape_{};
};

class Pages {
public:
  explicit Pages(const ingot::Model& model) {
    for (std::size_t i = 0; i < model.info().weight_count; ++i) {
      if (const ingot_weight_info weight = model.weight(i); std::string_view(weight.name) == "blocks.0.cache") {
        free_.resize(static_cast<std::size_t>(weight.shape[0]));
        size_ = static_cast<std::size_t>(weight.shape[2]);
      }
    }
    if (free_.empty()) {
      throw std::runtime_error("the package has no blocks.0.cache");
    }
    std::iota(free_.rbegin(), free_.rend(), 0);
  }

  [[nodiscard]] std::size_t available() const { return free_.size(); }

  // Makes room for one more token, and gives the number of tokens in the last page.
  std::int32_t extend(Sequence& sequence) {
    if (sequence.cached % size_ == 0) {
      if (free_.empty()) {
        throw std::runtime_error("the cache has no free page");
      }
      sequence.pages.push_back(free_.back());
      free_.pop_back();
    }
    return static_cast<std::int32_t>((sequence.cached++ % size_) + 1);
  }

  void release(Sequence& sequence) {
    free_.insert(free_.end(), sequence.pages.begin(), sequence.pages.end());
    sequence.pages.clear();
  }

private:
  Numbers free_;
  std::size_t size_ = 1;
};

void generate(const ingot::Model& model, const Sampling& sampling, std::vector<Sequence>& sequences) {
  Pages pages(model);
  Input tokens_input(model.device(), sequences.size());
  Input indptr_input(model.device(), sequences.size() + 1);
  Input indices_input(model.device(), pages.available());
  Input last_input(model.device(), sequences.size());
  std::vector<Sequence*> active;
  active.reserve(sequences.size());
  for (Sequence& sequence : sequences) {
    active.push_back(&sequence);
  }
  ingot::Results results;
  for (std::int64_t step = 0; !active.empty(); ++step) {
    Numbers tokens;
    Numbers indptr{0};
    Numbers indices;
    Numbers last;
    for (Sequence* sequence : active) {
      tokens.push_back(sequence->tokens[sequence->cached]);
      last.push_back(pages.extend(*sequence));
      indices.insert(indices.end(), sequence->pages.begin(), sequence->pages.end());
      indptr.push_back(static_cast<std::int32_t>(indices.size()));
    }
    const std::array inputs{tokens_input.hold(tokens),        indptr_input.hold(indptr),
                            indices_input.hold(indices),      last_input.hold(last),
                            ingot::int_value(sampling.top_k), ingot::float_value(sampling.top_p),
                            ingot::int_value(sampling.seed),  ingot::int_value(step)};
    model.call(0, inputs, results);
    const Numbers drawn = ingot::to_host<std::int32_t>(results.tensor(0));
    for (std::size_t i = 0; i < active.size(); ++i) {
      // A sequence that is still in its prompt has no use for the draw.
      if (Sequence& sequence = *active[i]; sequence.cached == sequence.tokens.size()) {
        sequence.tokens.push_back(drawn[i]);
        if (sequence.tokens.size() == sequence.wanted) {
          pages.release(sequence);
        }
      }
    }
    std::erase_if(active, [](const Sequence* sequence) { return sequence->pages.empty(); });
  }
}

Sequence read_prompt(const std::string& text, int count) {
  Sequence sequence;
  std::istringstream words(text);
  for (std::string word; std::getline(words, word, ',');) {
    sequence.tokens.push_back(std::stoi(word));
  }
  if (sequence.tokens.empty() || count < 1) {
    throw std::runtime_error("expected at least one token in each prompt, and a COUNT of at least 1");
  }
  sequence.wanted = sequence.tokens.size() + static_cast<std::size_t>(count);
  return sequence;
}

} // namespace

int main(int argc, char** argv) {
  if (argc < 7) {
    std::cerr << "usage: generate_paged PACKAGE COUNT TOP_K TOP_P SEED PROMPT...\n"
                 "A prompt is token numbers with commas between them.\n";
    return 2;
  }
  try {
    std::vector<Sequence> sequences;
    for (int i = 6; i < argc; ++i) {
      sequences.push_back(read_prompt(argv[i], std::stoi(argv[2])));
    }
    generate(ingot::Model(argv[1]), {std::stoll(argv[3]), std::stod(argv[4]), std::stoll(argv[5])}, sequences);
    for (const Sequence& sequence : sequences) {
      for (std::size_t i = 0; i < sequence.tokens.size(); ++i) {
        std::cout << sequence.tokens[i] << (i + 1 < sequence.tokens.size() ? ' ' : '\n');
      }
    }
  } catch (const std::exception& error) {
    std::cerr << "generate_paged: " << error.what() << '\n';
    return 1;
  }
}
