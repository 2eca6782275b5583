// The generation loop, on a model whose entries are host functions. Its cache is recurrent: a hash of the tokens.

#include <ingot/ingot_lm.hpp>

#include "lm/steps.hpp"
#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

constexpr std::int32_t kVocabulary = 53;
constexpr std::int32_t kStop = 7;
constexpr std::string_view kDescription =
    "{'version': 1, 'vocabulary': 53, 'max_length': 40, 'max_batch': 3, 'chunk': 4, 'source': null, "
    "'cache': [{'dtype': 'int32', 'sizes': [1], 'recurrent': true}], 'generation': {'temperature': 0, 'top_k': 0, "
    "'top_p': 1, 'repetition_penalty': 1, 'stop_tokens': [7], 'suppressed': [], 'suppressed_first': [], "
    "'start_tokens': []}}";

std::int32_t hashed(std::int32_t hash, std::int64_t token) {
  return static_cast<std::int32_t>(((hash * std::int64_t{131}) + token + 1) % 1000003);
}

/// What a model with no cache would give.
Ints continuation(Ints tokens, std::size_t count) {
  const std::size_t start = tokens.size();
  while (tokens.size() < start + count && (tokens.size() == start || tokens.back() != kStop)) {
    std::int32_t hash = 0;
    std::ranges::for_each(tokens, [&](std::int32_t token) { hash = hashed(hash, token); });
    tokens.push_back(hash % kVocabulary);
  }
  return {tokens.begin() + static_cast<std::ptrdiff_t>(start), tokens.end()};
}

template <class Item> std::vector<Item> read(const ingot_host_call& call, std::size_t index) {
  return to_host<Item>(call.arguments[index].as.tensor, call.stream);
}

template <class Item> void write(const ingot_host_call& call, std::size_t index, const std::vector<Item>& items) {
  check(ingot_memory_copy(call.device, call.arguments[index].as.tensor.data, items.data(), items.size() * sizeof(Item),
                          call.stream));
}

const char* prefill(void* /*user*/, const ingot_host_call* call) {
  Ints hash = read<std::int32_t>(*call, 1);
  std::ranges::for_each(read<std::int32_t>(*call, 0), [&](std::int32_t token) { hash[0] = hashed(hash[0], token); });
  write(*call, 1, hash);
  return nullptr;
}

struct Counts {
  int steps = 0;
  int failing_step = -1;
};

const char* decode(void* user, const ingot_host_call* call) {
  std::vector rows = read<lm::Row>(*call, 0);
  Ints hashes = read<std::int32_t>(*call, 1);
  Ints tokens(rows.size(), lm::kFinished);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (lm::Row& row = rows[i]; row.position < row.end) {
      hashes[i] = hashed(hashes[i], row.token);
      row.token = tokens[i] = hashes[i] % kVocabulary;
      ++row.position;
      row.end = tokens[i] == kStop ? row.position : row.end;
    }
  }
  write(*call, 0, rows);
  write(*call, 1, hashes);
  write(*call, 2, tokens);
  auto& counts = *static_cast<Counts*>(user);
  return counts.steps++ == counts.failing_step ? "unlucky" : nullptr;
}

std::string argument(VariantBuilder& v, int operand, const char* dtype, const E& count) {
  return concat("{'operand': ", operand, ", 'dtype': '", dtype, "', 'sizes': ", v.ids({count}),
                ", 'strides': ", v.ids({1}), "}");
}

PackageBuilder toy(std::string description) {
  PackageBuilder package;
  package.lm = std::move(description);
  VariantBuilder p;
  const E n = p.size("n", 0, 1, "'min': 1, 'max': 4");
  const Ref tokens = p.input({1, n});
  p.scalar_input("{'kind': 'int'}");
  p.input({1, 6}, "'dtype': 'int64'");
  p.add(p.step("host", {p.operand(tokens, "r"), p.operand(p.input({1, 1}), "rw")},
               concat("'function': 'prefill', 'results': 0, 'arguments': ",
                      join({argument(p, 0, "int32", n), argument(p, 1, "int32", 1)}))));
  package.entry("prefill", {p});

  VariantBuilder d;
  const E batch = d.size("batch", 0, 0, "'min': 1, 'max': 3");
  const Ref rows = d.input({batch, 6}, "'dtype': 'int64'");
  d.input({3}, "'dtype': 'float32'");
  d.input({2}, "'dtype': 'int64'");
  d.input({kVocabulary}, "'dtype': 'uint8'");
  d.input({batch, kVocabulary}, "'dtype': 'uint8'");
  d.add(d.step("host", {d.operand(rows, "rw"), d.operand(d.input({batch, 1}), "rw"), d.operand(d.output({batch}), "w")},
               concat("'function': 'decode', 'results': 1, 'arguments': ",
                      join({argument(d, 0, "int64", batch * 6), argument(d, 1, "int32", batch),
                            argument(d, 2, "int32", batch)}))));
  d.add(d.fill(d.output({batch, kVocabulary}, "float32"), batch * (std::int64_t{4} * kVocabulary), 0));
  package.entry("decode", {d});
  return package;
}

LanguageModel served(const Model& model, Counts& counts) {
  model.register_function("prefill", prefill);
  model.register_function("decode", decode, &counts);
  return LanguageModel(model);
}

std::vector<ingot_prompt> prompts_of(const std::vector<Ints>& sequences) {
  std::vector<ingot_prompt> prompts;
  prompts.reserve(sequences.size());
  for (const Ints& tokens : sequences) {
    prompts.push_back({tokens.data(), tokens.size()});
  }
  return prompts;
}

TEST_P(Conformance, GeneratesOverTurnsThatStopAreCancelledOrFail) {
  Counts counts;
  const LanguageModel lm = served(load(toy(std::string(kDescription))), counts);
  std::vector<Ints> history(5);
  for (int turn = 0; turn < 200; ++turn) {
    std::vector<Ints> given(history.begin(), history.begin() + 1 + (turn % 3 == 0 ? turn % 5 : turn % 2));
    for (Ints& tokens : given) {
      tokens.resize(tokens.size() > 22 || engine() % 8 == 0 ? engine() % (tokens.size() / 2 + 1) : tokens.size());
      std::generate_n(std::back_inserter(tokens), 1 + (engine() % 6), [&] { return engine() % kVocabulary; });
    }
    const std::size_t count = 1 + (engine() % 12);
    if (turn % 7 == 6) {
      counts.failing_step = counts.steps;
      EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"unlucky"}, [&] { static_cast<void>(lm.generate(prompts_of(given))); }));
      EXPECT_FALSE(lm.next());
    }
    lm.start(prompts_of(given), {.max_new_tokens = count});
    const std::size_t wanted = turn % 4 == 3 ? engine() % 5 : SIZE_MAX;
    std::vector<Ints> got(given.size());
    std::optional<ingot_token> token;
    for (std::size_t taken = 0; taken < wanted && (token = lm.next()); ++taken) {
      got.at(token->prompt).push_back(token->id);
      EXPECT_EQ(token->finish != INGOT_FINISH_NONE, token->id == kStop || got[token->prompt].size() == count);
    }
    if (turn % 8 == 3) {
      lm.cancel();
      EXPECT_FALSE(lm.next());
    }
    for (std::size_t i = 0; i < given.size(); ++i) {
      ASSERT_EQ(got[i], continuation(given[i], wanted == SIZE_MAX ? count : got[i].size())) << turn << ", " << i;
      history[i] = given[i];
      history[i].insert(history[i].end(), got[i].begin(), got[i].end());
    }
  }
  EXPECT_GT(lm.info().reused_tokens, 500U);
}

TEST_P(Conformance, KeepsStepsQueuedAheadOfTheCaller) {
  Counts counts;
  const LanguageModel lm = served(load(toy(std::string(kDescription))), counts);
  const std::vector<Ints> given{{1, 2}};
  ASSERT_EQ(continuation(given[0], 6).size(), 6U);
  lm.start(prompts_of(given), {.max_new_tokens = 6});
  for (int taken = 1; lm.next(); ++taken) {
    EXPECT_EQ(counts.steps, on_gpu() ? std::min(taken + static_cast<int>(lm::Steps::kAhead) - 1, 6) : taken);
  }
}

TEST_P(Conformance, RefusesADamagedDescriptionOfTheLoop) {
  for (const auto& [from, to, message] : std::vector<std::array<std::string, 3>>{
           {"'version': 1", "'version': 2", "needs a newer Ingot"},
           {"[7]", "[53]", "stop_tokens[0]"},
           {"'chunk': 4", "'chunk': 0", "chunk"},
           {"'sizes': [1]", "'sizes': [1099511627776, 2]", "sizes[1]"},
           {"'int32'", "'int3'", "expected a dtype"},
           {"'source': null", "'source': {'sizes': [2]}", "no entry 'encode'"},
       }) {
    std::string text(kDescription);
    const Model model = load(toy(text.replace(text.find(from), from.size(), to)));
    EXPECT_TRUE(fails(INGOT_ERROR_PACKAGE, {message}, [&] { const LanguageModel lm(model); }));
  }
}

} // namespace
} // namespace ingot::test
