// ingot._core.Generator, which ingot.lm wraps.

#include <ingot/ingot_lm.hpp>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/error.hpp"
#include "python/bindings.hpp"
#include "python/runtime.hpp"
#include "python/signals.hpp"

namespace ingot::python {
namespace {

/// The bytes of each prompt's tokens and of its source, whose elements have four each.
using Prompts = std::vector<std::pair<nb::bytes, nb::bytes>>;
using Tokens = std::vector<std::int32_t>;

std::vector<ingot_prompt> prompts_of(const Prompts& given) {
  std::vector<ingot_prompt> prompts;
  prompts.reserve(given.size());
  for (const auto& [tokens, source] : given) {
    prompts.push_back(
        {static_cast<const std::int32_t*>(tokens.data()), tokens.size() / 4, source.data(), source.size() / 4});
  }
  return prompts;
}

void start(const LanguageModel& lm, const Runtime& runtime, const Prompts& given, std::uint64_t max_new_tokens,
           double temperature, std::int64_t top_k, double top_p, double repetition_penalty,
           std::optional<std::uint64_t> seed, const std::optional<nb::bytes>& stops) {
  const std::vector<ingot_prompt> prompts = prompts_of(given);
  const ingot_generate_options options{
      .max_new_tokens = max_new_tokens,
      .temperature = temperature,
      .top_k = top_k,
      .top_p = top_p,
      .repetition_penalty = repetition_penalty,
      .seed = seed ? &*seed : nullptr,
      .stop_tokens = stops ? static_cast<const std::int32_t*>(stops->data()) : nullptr,
      .stop_token_count = stops ? stops->size() / 4 : 0,
      .sole_thread = runtime.sole_thread() ? 1U : 0U,
  };
  unlocked([&] { lm.start(prompts, options); });
}

std::optional<std::tuple<std::size_t, std::int32_t, std::int32_t>> next(const LanguageModel& lm) {
  const std::optional<ingot_token> token = unlocked([&] { return lm.next(); });
  return token ? std::optional(std::tuple(token->prompt, token->id, token->finish)) : std::nullopt;
}

/// All that is still to come. It never takes the GIL, which another thread could hold while the device runs dry.
std::vector<Tokens> rest(const LanguageModel& lm, std::size_t count) {
  return unlocked([&] {
    std::vector<Tokens> tokens(count);
    while (const std::optional<ingot_token> token = lm.next()) {
      tokens.at(token->prompt).push_back(token->id);
    }
    return tokens;
  });
}

void logits(const LanguageModel& lm, const Prompts& given,
            const nb::ndarray<float, nb::c_contig, nb::device::cpu>& into) {
  const std::vector<ingot_prompt> prompts = prompts_of(given);
  if (into.size() != prompts.size() * lm.info().vocabulary) {
    fail(Fault::argument, "logits: expected room for a row for each prompt");
  }
  unlocked([&] { check(ingot_lm_logits(lm.get(), prompts.data(), prompts.size(), into.data())); });
}

nb::dict counts(const LanguageModel& lm) {
  const ingot_lm_info info = lm.info();
  nb::dict dict;
  dict["cache_bytes"] = info.cache_bytes;
  dict["reused_tokens"] = info.reused_tokens;
  dict["prefilled_tokens"] = info.prefilled_tokens;
  dict["generated_tokens"] = info.generated_tokens;
  return dict;
}

} // namespace

void bind_lm(nb::module_& module) {
  module.def("data_of", [](const Runtime& runtime, const char* name) {
    const std::string_view data = data_of(runtime.model(), name);
    return nb::bytes(data.data(), data.size());
  });
  nb::class_<LanguageModel>(module, "Generator")
      .def("__init__", [](LanguageModel* self,
                          const Runtime& runtime) { unlocked([&] { new (self) LanguageModel(runtime.model()); }); })
      .def("start", start, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg().none())
      .def("next", next)
      .def("rest", rest)
      .def("cancel", &LanguageModel::cancel)
      .def("logits", logits)
      .def("reset", [](const LanguageModel& lm) { unlocked([&] { lm.reset(); }); })
      .def("counts", counts);
}

} // namespace ingot::python
