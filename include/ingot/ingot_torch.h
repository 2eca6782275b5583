/* Serves a model's host functions from libtorch, through PyTorch's stable C ABI. Link with -lingot_torch -lingot.
 * libtorch 2.10 or later is opened at run time: the build needs nothing of PyTorch, and the process no Python. */
#ifndef INGOT_INGOT_TORCH_H
#define INGOT_INGOT_TORCH_H

/* NOLINTBEGIN: this header is C. */
#include <ingot/ingot.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ingot_torch_options {
  size_t struct_size;
  /* For dlopen(); "libtorch.so" by default. libtorch_cpu.so is enough for a model on the CPU. */
  const char* libtorch;
  const char* const* extensions; /* libraries that register custom ops, opened after libtorch */
  size_t extension_count;
  /* The ops that the package may call, such as "aten::sort" for every overload or "aten::sort.stable" for one. */
  const char* const* ops;
  size_t op_count;
} ingot_torch_options;

/* Registers each of the model's host functions as a call of the op with that name. Libraries stay open until the
 * process ends, and none is opened for a model that has no host functions.
 *
 * INGOT_ERROR_ARGUMENT: the package calls ops that `ops` lacks, which the message lists, and nothing was registered.
 * INGOT_ERROR_DEVICE: a library can't be opened or is too old, and nothing was registered.
 * INGOT_ERROR_PACKAGE: the stable ABI can't call the functions that the message names. All others were registered, and
 * those are left for ingot_model_register(). */
INGOT_API ingot_status ingot_torch_register(ingot_model* model, const ingot_torch_options* options);

/* Why this thread's last ingot_torch_register() failed. It is valid until the next. */
INGOT_API const char* ingot_torch_last_error(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
