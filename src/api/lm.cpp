#include "api/boundary.hpp"
#include "lm/generator.hpp"

using namespace ingot;
using namespace ingot::api;

struct ingot_lm {
  std::shared_ptr<run::Model> model; ///< first, so that it is released last
  lm::Generator generator;
};

ingot_status ingot_model_data(const ingot_model* model, const char* name, const void** data, size_t* bytes) {
  return guarded("model_data", [&] {
    const std::vector<std::byte>* found = required(model, "model").model->data(&required(name, "name"));
    required(data, "data") = found != nullptr ? found->data() : nullptr;
    required(bytes, "bytes") = found != nullptr ? found->size() : 0;
  });
}

ingot_status ingot_lm_create(ingot_model* model, ingot_lm** lm) {
  return guarded(nullptr, [&] {
    required(lm, "lm") = nullptr;
    const auto& owner = required(model, "model").model;
    const device::Scope scope(owner->environment().device);
    *lm = new ingot_lm{owner, lm::Generator(*owner)};
  });
}

void ingot_lm_destroy(ingot_lm* lm) {
  if (lm != nullptr && !lm->model->lost_to_fork()) {
    delete lm;
  }
}

ingot_status ingot_lm_describe(const ingot_lm* lm, ingot_lm_info* info) {
  return guarded("lm_describe", [&] { write_info(info, required(lm, "lm").generator.info()); });
}

ingot_status ingot_lm_start(ingot_lm* lm, const ingot_prompt* prompts, size_t count,
                            const ingot_generate_options* options) {
  return guarded("generate", [&] {
    lm::Generator& generator = required(lm, "lm").generator;
    generator.start(
        lm::generation_request(generator.description(), required(prompts, count, "prompts"), read_options(options)));
  });
}

ingot_status ingot_lm_next(ingot_lm* lm, ingot_token* token) {
  return guarded("generate", [&] {
    required(token, "token") = {0, -1, INGOT_FINISH_NONE};
    *token = required(lm, "lm").generator.next();
  });
}

void ingot_lm_cancel(ingot_lm* lm) {
  if (lm != nullptr) {
    lm->generator.cancel();
  }
}

ingot_status ingot_lm_logits(ingot_lm* lm, const ingot_prompt* prompts, size_t count, float* logits) {
  return guarded("logits", [&] {
    lm::Generator& generator = required(lm, "lm").generator;
    required(logits, count, "logits");
    generator.logits(lm::logits_request(generator.description(), required(prompts, count, "prompts")), logits);
  });
}

ingot_status ingot_lm_reset(ingot_lm* lm) {
  return guarded("lm_reset", [&] { required(lm, "lm").generator.reset(); });
}
