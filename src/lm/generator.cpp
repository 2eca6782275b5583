#include "lm/generator.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "base/interrupt.hpp"

namespace ingot::lm {
namespace {

std::string_view description_of(const run::Model& model) {
  const std::vector<std::byte>* text = model.data("lm.json");
  if (text == nullptr) {
    fail(Fault::package, "the package cannot generate tokens: expected one that ingot.lm.export wrote");
  }
  return as_text(*text);
}

} // namespace

Generator::Generator(run::Model& model)
    : model_(model), description_(description_of(model)), steps_(model, description_),
      sequences_(static_cast<std::size_t>(description_.max_batch)) {}

ingot_lm_info Generator::info() const {
  const auto count = [](std::int64_t value) { return static_cast<std::uint64_t>(value); };
  return {.vocabulary = count(description_.vocabulary),
          .max_length = count(description_.max_length),
          .max_batch = count(description_.max_batch),
          .max_source_length = count(description_.max_source_length),
          .source_features = count(description_.source_features),
          .temperature = description_.sampling.temperature,
          .cache_bytes = count(steps_.cache_bytes()),
          .reused_tokens = reused_,
          .prefilled_tokens = prefilled_,
          .generated_tokens = generated_};
}

void Generator::guarded(const std::function<void()>& work) {
  if (model_.lost_to_fork()) {
    fail(Fault::device, "this process was forked from the one that loaded the model; load it again here");
  }
  try {
    const device::Scope scope(model_.environment().device);
    work();
  } catch (...) {
    steps_.abandon();
    // Keys and values are only ever written past the tokens that count as cached.
    for (Sequence& sequence : std::span(sequences_).first(end_ - first_)) {
      sequence.left = 0;
      sequence.cached.resize(description_.recurrent ? 0 : sequence.cached.size());
    }
    first_ = end_ = request_.prompts.size();
    ready_.clear();
    throw;
  }
}

void Generator::start(Request request) {
  guarded([&] { finish_wave(); });
  request_ = std::move(request);
  first_ = end_ = 0;
  cancelled_ = false;
}

void Generator::reset() {
  start({});
  std::ranges::fill(sequences_, Sequence{});
}

std::int64_t Generator::steps_left() const { return std::ranges::max_element(sequences_, {}, &Sequence::left)->left; }

ingot_token Generator::next() {
  guarded([&] {
    // Where calls block, a step that is queued ahead would only delay the token before it.
    const std::int64_t ahead = model_.environment().device.is_host() ? 1 : Steps::kAhead;
    while (ready_.empty() && !cancelled_) {
      check_interrupt();
      if (steps_left() == 0) {
        finish_wave();
        if (end_ == request_.prompts.size() || !begin_wave()) {
          break;
        }
      }
      while (std::cmp_less(steps_.waiting(), std::min(ahead, steps_left()))) {
        steps_.decode();
      }
      receive();
    }
    if (cancelled_) {
      finish_wave();
    }
  });
  if (ready_.empty()) {
    return {0, -1, INGOT_FINISH_NONE};
  }
  const ingot_token token = ready_.front();
  ready_.pop_front();
  ++generated_;
  return token;
}

void Generator::logits(Request request, float* logits) {
  start(std::move(request));
  guarded([&] {
    while (end_ != request_.prompts.size()) {
      if (!begin_wave()) {
        fail(Fault::argument, "the call was cancelled");
      }
      steps_.decode();
      steps_.read_logits(logits + static_cast<std::int64_t>(first_) * description_.vocabulary);
      finish_wave();
    }
  });
}

bool Generator::begin_wave() {
  if (const std::uint64_t updates = model_.updates(); std::exchange(updates_, updates) != updates) {
    std::ranges::fill(sequences_, Sequence{});
  }
  first_ = end_;
  end_ = std::min(first_ + sequences_.size(), request_.prompts.size());
  const std::span prompts = std::span(request_.prompts).subspan(first_, end_ - first_);
  std::vector<Row> rows;
  for (const Prompt& prompt : prompts) {
    const std::int64_t last = std::ssize(prompt.tokens) - 1;
    rows.push_back({prompt.tokens.back(), last, last, last + prompt.new_tokens,
                    static_cast<std::int64_t>(first_ + rows.size()), std::ssize(prompt.source) / 4});
  }
  steps_.begin(request_, rows, prompts);
  for (std::size_t row = 0; row < prompts.size() && !cancelled_; ++row) {
    prefill(row, prompts[row]);
  }
  return !cancelled_;
}

void Generator::prefill(std::size_t row, const Prompt& prompt) {
  Sequence& sequence = sequences_[row];
  Tokens& cached = sequence.cached;
  if (sequence.source != prompt.source) {
    sequence = {};
    steps_.encode(row, prompt.source);
    sequence.source = prompt.source;
  }
  const std::span wanted = std::span(prompt.tokens).first(prompt.tokens.size() - 1);
  const auto differs = std::ranges::mismatch(cached, wanted).in1;
  cached.erase(description_.recurrent && differs != cached.end() ? cached.begin() : differs, cached.end());
  if (cached.empty()) {
    steps_.clear(row);
  }
  reused_ += cached.size();
  prefilled_ += prompt.tokens.size() - cached.size();
  while (cached.size() < wanted.size() && !cancelled_) {
    check_interrupt();
    const std::span rest = wanted.subspan(cached.size());
    const std::span chunk = rest.first(std::min(rest.size(), static_cast<std::size_t>(description_.chunk)));
    steps_.prefill(row, chunk, cached.size());
    cached.insert(cached.end(), chunk.begin(), chunk.end());
  }
  sequence.last = prompt.tokens.back();
  sequence.left = prompt.new_tokens;
}

void Generator::receive() {
  const std::span tokens = steps_.receive();
  const Tokens& stops = request_.sampling.stop_tokens;
  for (std::size_t row = 0; row < tokens.size(); ++row) {
    Sequence& sequence = sequences_[row];
    const std::int32_t token = tokens[row];
    if (token == kNotANumber) {
      // A mask does not hide a NaN from the next prompt in this row.
      const std::size_t position = std::exchange(sequence, {}).cached.size();
      steps_.clear(row, true);
      fail(Fault::device, "prompt ", first_ + row, ": the model gave NaN logits, or no finite one, at position ",
           position, "; a float16 model may have overflowed");
    }
    if ((token == kFinished) != (sequence.left == 0) || token < kFinished || token >= description_.vocabulary) {
      fail(Fault::package, "the package is damaged: 'decode' gave the token ", token);
    }
    if (token != kFinished) {
      sequence.cached.push_back(std::exchange(sequence.last, token));
      const bool stopped = std::ranges::find(stops, token) != stops.end();
      sequence.left = stopped ? 0 : sequence.left - 1;
      const std::int32_t otherwise = sequence.left == 0 ? INGOT_FINISH_LENGTH : INGOT_FINISH_NONE;
      ready_.push_back({first_ + row, token, stopped ? INGOT_FINISH_STOP : otherwise});
    }
  }
}

void Generator::finish_wave() {
  while (steps_.waiting() != 0) {
    receive();
  }
  ready_.clear();
  for (Sequence& sequence : sequences_) {
    sequence.left = 0;
  }
}

} // namespace ingot::lm
