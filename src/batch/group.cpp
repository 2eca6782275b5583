#include "batch/group.hpp"

#include <algorithm>

#include "run/tensor.hpp"

namespace ingot::batch {
namespace {

/// Offsets have one element more than there are parts, and neighbours share it.
std::int64_t overlap(const Batching::Input& rule) { return rule.describes == Batching::Describes::offsets ? 1 : 0; }

std::int64_t saturated_product(std::int64_t a, std::int64_t b) {
  return __builtin_mul_overflow(a, b, &a) ? kUnlimited : a;
}

std::int64_t saturated_sum(std::int64_t a, std::int64_t b) { return __builtin_add_overflow(a, b, &a) ? kUnlimited : a; }

/// The most that a variant's symbols allow along the input's joined axis.
std::int64_t most_of(const Variant& variant, const Batching::Input& rule, std::size_t input) {
  for (const Symbol& symbol : variant.symbols) {
    if (symbol.source == Symbol::Source::size && symbol.input == input && symbol.axis == rule.axis && symbol.max) {
      return saturated_sum(saturated_product(*symbol.max, symbol.scale), symbol.offset - overlap(rule));
    }
  }
  return kUnlimited;
}

} // namespace

Limits::Limits(const Entry& entry, std::int64_t rows, std::int64_t max_tokens)
    : joined(entry.inputs.size()), tokens(max_tokens) {
  if (!entry.batching) {
    return;
  }
  const std::vector<Batching::Input>& rules = entry.batching->inputs;
  for (std::size_t i = 0; i < rules.size(); ++i) {
    for (const Variant& variant : entry.variants) {
      joined[i] = std::max(joined[i], most_of(variant, rules[i], i));
    }
  }
  joined[entry.batching->rows] = std::min(joined[entry.batching->rows], rows);
  for (std::size_t i = 0; i < rules.size(); ++i) {
    const auto is_narrow = [&](const Variant& variant) { return variant.inputs[i].dtype == DType::int32; };
    if (rules[i].describes != Batching::Describes::nothing && std::ranges::any_of(entry.variants, is_narrow)) {
      joined[rules[i].described] = std::min<std::int64_t>(joined[rules[i].described], INT32_MAX);
    }
  }
}

Group::Group(const Entry& entry, Request& first)
    : batching_(entry.batching ? &*entry.batching : nullptr), requests_{&first}, sizes_(first.inputs.size()) {
  for (std::size_t i = 0; i < sizes_.size(); ++i) {
    if (first.inputs[i].kind == INGOT_TENSOR) {
      const std::span sizes = run::sizes_of(first.inputs[i].as.tensor);
      sizes_[i].assign(sizes.begin(), sizes.end());
    }
  }
}

bool Group::add(Request& request, const Limits& limits) {
  if (batching_ == nullptr || request.key != requests_.front()->key) {
    return false;
  }
  trial_ = sizes_;
  for (std::size_t i = 0; i < trial_.size(); ++i) {
    const Batching::Input& rule = batching_->inputs[i];
    if (!rule.axis || request.inputs[i].kind != INGOT_TENSOR) {
      continue;
    }
    const std::int64_t* own = request.inputs[i].as.tensor.shape;
    trial_[i][*rule.axis] = saturated_sum(trial_[i][*rule.axis], own[*rule.axis] - overlap(rule));
    for (const std::uint32_t axis : rule.padded) {
      trial_[i][axis] = std::max(trial_[i][axis], own[axis]);
    }
    if (length(trial_, i) > limits.joined[i]) {
      return false;
    }
  }
  if (tokens(trial_) > limits.tokens) {
    return false;
  }
  sizes_.swap(trial_);
  requests_.push_back(&request);
  return true;
}

bool Group::full(const Limits& limits) const {
  if (batching_ == nullptr || tokens() >= limits.tokens) {
    return true;
  }
  for (std::size_t i = 0; i < sizes_.size(); ++i) {
    if (batching_->inputs[i].axis && !sizes_[i].empty() && length(sizes_, i) >= limits.joined[i]) {
      return true;
    }
  }
  return false;
}

std::int64_t Group::rows() const { return batching_ != nullptr ? length(sizes_, batching_->rows) : 1; }

std::int64_t Group::tokens() const { return batching_ != nullptr ? tokens(sizes_) : 1; }

std::int64_t Group::length(const Sizes& sizes, std::size_t input) const {
  const Batching::Input& rule = batching_->inputs[input];
  return sizes[input][*rule.axis] - overlap(rule);
}

std::int64_t Group::tokens(const Sizes& sizes) const {
  std::int64_t total = 0;
  for (const std::uint32_t input : batching_->tokens) {
    std::int64_t count = length(sizes, input);
    for (const std::uint32_t axis : batching_->inputs[input].padded) {
      count = saturated_product(count, sizes[input][axis]);
    }
    total = saturated_sum(total, count);
  }
  return total;
}

std::int64_t padded_length(const Batching& batching, const Request& request) {
  std::int64_t total = 0;
  for (const std::uint32_t input : batching.tokens) {
    for (const std::uint32_t axis : batching.inputs[input].padded) {
      total = saturated_sum(total, request.inputs[input].as.tensor.shape[axis]);
    }
  }
  return total;
}

} // namespace ingot::batch
