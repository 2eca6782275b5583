#include "api/boundary.hpp"

using namespace ingot;
using namespace ingot::api;

ingot_status ingot_state_create(ingot_model* model, ingot_state** state) {
  return guarded("state_create", [&] {
    required(state, "state") = nullptr;
    const auto& owner = required(model, "model").model;
    *state = new ingot_state{owner, owner->new_state()};
  });
}

void ingot_state_destroy(ingot_state* state) {
  if (state != nullptr && !state->model->lost_to_fork()) {
    state->state->graphs().after_last([state] { delete state; });
  }
}

ingot_status ingot_state_reset(ingot_model* model, ingot_state* state) {
  return guarded("state_reset", [&] { required(model, "model").model->reset(state_of(state)); });
}

ingot_status ingot_state_read(ingot_model* model, ingot_state* state, const char* name, const ingot_tensor* to) {
  return guarded("state_read", [&] {
    required(model, "model").model->read(state_of(state), &required(name, "name"), required(to, "to"));
  });
}

ingot_status ingot_results_create(ingot_results** results) {
  return guarded("results_create", [&] {
    ingot_results*& created = required(results, "results");
    created = std::make_unique<ingot_results>().release();
  });
}

void ingot_results_destroy(ingot_results* results) { delete results; }

size_t ingot_results_count(const ingot_results* results) {
  return results != nullptr ? results->results.values().size() : 0;
}

const ingot_value* ingot_results_values(const ingot_results* results) {
  return results != nullptr ? results->results.values().data() : nullptr;
}

size_t ingot_results_variant(const ingot_results* results) {
  return results != nullptr ? results->results.variant() : 0;
}

const char* ingot_results_tree(const ingot_results* results) {
  return results != nullptr ? results->results.tree() : "null";
}

ingot_status ingot_model_call(ingot_model* model, size_t entry, const ingot_value* inputs, size_t input_count,
                              const ingot_call_options* options, ingot_results* results) {
  return guarded(nullptr, [&] {
    required(results, "results").results.clear();
    const ingot_call_options given = read_options(options);
    required(given.buffers, given.buffer_count, "buffers");
    required(model, "model")
        .model->call(entry, required(inputs, input_count, "inputs"), given, state_of(given.state), results->results);
  });
}
