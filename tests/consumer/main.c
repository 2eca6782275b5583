/* Calls tests/packages/version-1-scalars.ingot, whose first result is x * scale + count, and prints that. */

#include <ingot/ingot.h>
#include <ingot/ingot_dist.h>
#include <ingot/ingot_torch.h>
#include <stdio.h>

int main(int argc, char** argv) {
  float x[3] = {1, 2, 3};
  const int64_t shape[1] = {3};
  const ingot_tensor tensor = {x, {INGOT_DEVICE_CPU, 0}, 1, {INGOT_DTYPE_FLOAT, 32, 1}, shape, NULL, 0};
  const ingot_value inputs[5] = {{INGOT_TENSOR, {.tensor = tensor}},
                                 {INGOT_INT, {.integer = 10}},
                                 {INGOT_FLOAT, {.real = 0.5}},
                                 {INGOT_BOOL, {.integer = 1}},
                                 {INGOT_NONE, {.integer = 0}}};
  const ingot_load_options options = {.struct_size = sizeof(options), .device = "cpu"};
  ingot_model* model = NULL;
  ingot_results* results = NULL;

  const int failed = ingot_model_load(argc > 1 ? argv[1] : "", &options, &model) != INGOT_OK ||
                     ingot_results_create(&results) != INGOT_OK ||
                     ingot_model_call(model, 0, inputs, 5, NULL, results) != INGOT_OK;
  if (failed) {
    fprintf(stderr, "%s\n", ingot_last_error());
  } else {
    const float* y = ingot_results_values(results)[0].as.tensor.data;
    printf("%s: %g %g %g\n", ingot_version(), y[0], y[1], y[2]);
  }
  ingot_results_destroy(results);
  ingot_model_destroy(model);
  return failed;
}
