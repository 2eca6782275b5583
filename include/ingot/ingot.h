/* Ingot's C API: load a package, and call it on the CPU or a GPU.
 *
 * - A function that can fail returns a status, and ingot_last_error() then says why. Nothing throws or aborts.
 * - A struct with a `struct_size` only ever grows. Zero it, set `struct_size` to its sizeof, then set what you need:
 *   zero always means the default, and so does a null pointer to options.
 * - A model and its states may be used from any number of threads at once; a results handle from one at a time.
 * - Strings that a model returns live as long as the model. Every destroy function accepts null.
 * - No function changes the thread's current GPU context.
 * - A forked child can use a model on the CPU that no thread was using at the fork, unless it has collectives. Any
 *   other gives it INGOT_ERROR_DEVICE, and is not freed when the child destroys it. */
#ifndef INGOT_INGOT_H
#define INGOT_INGOT_H

/* NOLINTBEGIN: this header is C. */
#include <stddef.h>
#include <stdint.h>

#define INGOT_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* Errors */

typedef enum ingot_status {
  INGOT_OK = 0,
  INGOT_ERROR_PACKAGE = 1,  /* the file is missing, damaged, too new, or has no plan for the device */
  INGOT_ERROR_INPUT = 2,    /* an input or a new weight does not fit the model */
  INGOT_ERROR_DEVICE = 3,   /* the device, its driver, a library, a kernel or a host function failed */
  INGOT_ERROR_ARGUMENT = 4, /* the API was misused: a null handle, an unknown name, an index out of range */
  INGOT_ERROR_INTERNAL = 5,
  INGOT_ERROR_CHECK = 6 /* in a call with `wait`, a kernel refused a value, such as an index out of range */
} ingot_status;

/* The message of this thread's last failure. It is valid until the thread's next failure. */
INGOT_API const char* ingot_last_error(void);
INGOT_API const char* ingot_version(void);

/* Tensors and values. The three structs below have the layout and the codes of DLPack's. */

enum {
  INGOT_DEVICE_CPU = 1,
  INGOT_DEVICE_CUDA = 2,
  INGOT_DEVICE_CUDA_HOST = 3,
  INGOT_DEVICE_ROCM = 10,
  INGOT_DEVICE_ROCM_HOST = 11
};

enum {
  INGOT_DTYPE_INT = 0,
  INGOT_DTYPE_UINT = 1,
  INGOT_DTYPE_FLOAT = 2,
  INGOT_DTYPE_BFLOAT = 4,
  INGOT_DTYPE_COMPLEX = 5,
  INGOT_DTYPE_BOOL = 6,
  INGOT_DTYPE_FLOAT8_E4M3FN = 10,
  INGOT_DTYPE_FLOAT8_E5M2 = 12
};

typedef struct ingot_device {
  int32_t type;
  int32_t index;
} ingot_device;

typedef struct ingot_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes; /* always 1 */
} ingot_dtype;

typedef struct ingot_tensor {
  void* data;
  ingot_device device;
  int32_t ndim;
  ingot_dtype dtype;
  const int64_t* shape;
  const int64_t* strides; /* in elements; null for row-major */
  uint64_t byte_offset;
} ingot_tensor;

typedef enum ingot_kind {
  INGOT_NONE = 0,
  INGOT_TENSOR = 1,
  INGOT_INT = 2,
  INGOT_FLOAT = 3,
  INGOT_BOOL = 4,
  INGOT_STRING = 5, /* only a host function's arguments are strings or lists */
  INGOT_LIST = 6
} ingot_kind;

typedef struct ingot_value {
  int32_t kind; /* an ingot_kind */
  union {
    ingot_tensor tensor;
    int64_t integer; /* INGOT_INT, and INGOT_BOOL as 0 or 1 */
    double real;
    const char* string;
    struct {
      const struct ingot_value* items;
      size_t count;
    } list;
  } as;
} ingot_value;

/* Devices, memory and streams: enough to feed a GPU model with no vendor header. */

/* The vendor's own handle (a cudaStream_t or a hipStream_t). Null is the default stream. The CPU ignores streams: its
 * calls block. */
typedef void* ingot_stream;

typedef struct ingot_device_info {
  size_t struct_size;
  ingot_device device;
  const char* name;    /* "cuda:0"; like the next two, valid until the process ends */
  const char* target;  /* "sm_90" */
  const char* product; /* "NVIDIA H100 80GB HBM3" */
  uint64_t processors;
  uint64_t shared_memory; /* the most that one block can have */
  uint64_t total_memory;
} ingot_device_info;

/* The number of GPUs: 0 without a driver. */
INGOT_API size_t ingot_gpu_count(void);
/* One of those. NVIDIA's come first, then AMD's. */
INGOT_API ingot_status ingot_gpu_get(size_t index, ingot_device* device);
/* `name` is "cpu", "cuda" or "cuda:N"; or for an AMD GPU, "hip" or "hip:N". */
INGOT_API ingot_status ingot_device_parse(const char* name, ingot_device* device);
INGOT_API ingot_status ingot_device_describe(ingot_device device, ingot_device_info* info);

/* Memory starts at a multiple of 256 bytes. Freeing waits for the work that is queued on the device. */
INGOT_API ingot_status ingot_memory_allocate(ingot_device device, size_t bytes, void** data);
INGOT_API void ingot_memory_free(ingot_device device, void* data);
/* Each side is in host memory or on `device`. Runs after the work queued on `stream`, and returns when it is done. */
INGOT_API ingot_status ingot_memory_copy(ingot_device device, void* to, const void* from, size_t bytes,
                                         ingot_stream stream);
/* The same, but it may return before the copy is done, so both sides must last until then. A copy overlaps other
 * streams' work, and leaves the host free, only if its host side is pinned. */
INGOT_API ingot_status ingot_memory_copy_async(ingot_device device, void* to, const void* from, size_t bytes,
                                               ingot_stream stream);

/* Page-locked host memory for copies to and from `device`; for the CPU, plain memory. It starts at a multiple of 256
 * bytes. Allocating and freeing are slow, so keep it. Wait for its copies before freeing it. */
INGOT_API ingot_status ingot_pinned_allocate(ingot_device device, size_t bytes, void** data);
INGOT_API void ingot_pinned_free(ingot_device device, void* data);

INGOT_API ingot_status ingot_stream_create(ingot_device device, ingot_stream* stream);
INGOT_API void ingot_stream_destroy(ingot_device device, ingot_stream stream);
INGOT_API ingot_status ingot_stream_synchronize(ingot_device device, ingot_stream stream);

/* Models */

typedef struct ingot_model ingot_model;

typedef struct ingot_load_options {
  size_t struct_size;
  const char*
      device; /* as for ingot_device_parse; by default the first GPU that the package has a plan for, else "cpu" */
  const char* weights;   /* a file of all the weights, or an index of its shards, in place of the package's own */
  uint64_t no_graphs;    /* nonzero: launch every kernel directly */
  uint64_t max_graphs;   /* executable graphs that a context keeps for one stretch of steps; 64 by default */
  uint64_t max_contexts; /* calls that can be in flight on different streams or threads; 16 by default */
  /* Bytes for the temporaries and the graphs of all contexts; no bound by default. Calls that do not fit together take
   * turns, and one that can't fit alone fails. */
  uint64_t max_memory;
  uint64_t no_reuse; /* nonzero: temporaries never share memory, which helps to find a kernel's stray access */
  const char* const* weight_shards; /* more files that hold the weights, with `weights` or in place of it */
  size_t weight_shard_count;
  /* Nonzero: the CPU device reads large weights in the system's cache of their file, and makes no copy. That file must
   * then be neither written nor truncated while the model lives; it may be renamed, renamed over or deleted. */
  uint64_t map_weights;
} ingot_load_options;

/* Without `map_weights` it copies all that it needs, so the files may change or go once it has returned. */
INGOT_API ingot_status ingot_model_load(const char* path, const ingot_load_options* options, ingot_model** model);
/* Waits for the model's queued work. No call may be in progress. While a graph that you captured holds one of its
 * calls, the model stays on the device until that graph is gone; so does a state. */
INGOT_API void ingot_model_destroy(ingot_model* model);

typedef struct ingot_model_info {
  size_t struct_size;
  ingot_device device;
  const char* device_name; /* "cuda:0" */
  const char* target;      /* the plan that was chosen: "sm_90" */
  size_t entry_count;
  size_t weight_count;
  size_t host_function_count;
  const char* const* host_functions; /* the names that the plan calls */
  const char* const* host_schemas;   /* for each of them, its PyTorch schema, or "" */
  const char* torch_version;         /* of the PyTorch that exported the package, or "" */
} ingot_model_info;

typedef struct ingot_entry_info {
  size_t struct_size;
  const char* name;
  size_t input_count;
  const char* const* input_names;
  size_t output_count; /* the most that any variant returns */
  size_t variant_count;
  const char* signature; /* JSON, as in the package format */
  uint64_t random;       /* nonzero when a call draws random numbers */
  /* For each input, nonzero when some variant writes it. */
  const uint8_t* input_written;
} ingot_entry_info;

typedef struct ingot_weight_info {
  size_t struct_size;
  const char* name;
  ingot_dtype dtype;
  int32_t ndim;
  const int64_t* shape;
  uint64_t state;   /* nonzero when the model writes it, so that each state has its own */
  uint64_t derived; /* nonzero when it is computed from other weights, and so can't be updated */
} ingot_weight_info;

typedef struct ingot_stats {
  size_t struct_size;
  uint64_t calls;
  uint64_t graph_replays; /* graph launches that needed no change */
  uint64_t graph_patches; /* graph launches that first changed some nodes */
  uint64_t graph_builds;
  uint64_t patched_nodes;
  uint64_t direct_launches; /* steps that ran outside a graph */
  uint64_t graphs;          /* held now, like all that follow */
  uint64_t contexts;
  uint64_t weight_bytes;
  uint64_t state_bytes;
  uint64_t arena_bytes;
  uint64_t graph_bytes; /* an estimate, since drivers do not tell */
} ingot_stats;

INGOT_API ingot_status ingot_model_describe(const ingot_model* model, ingot_model_info* info);
INGOT_API ingot_status ingot_model_entry(const ingot_model* model, size_t index, ingot_entry_info* info);
INGOT_API ingot_status ingot_model_find_entry(const ingot_model* model, const char* name, size_t* index);
INGOT_API ingot_status ingot_model_weight(const ingot_model* model, size_t index, ingot_weight_info* info);
INGOT_API ingot_status ingot_model_stats(const ingot_model* model, ingot_stats* stats);
/* Restarts the sequence from which calls take their seeds. Until then it starts from the system's entropy. */
INGOT_API ingot_status ingot_model_seed(ingot_model* model, uint64_t seed);

/* Replaces the named weights, all or none: each call, in any thread, sees only old values or only new ones. The tensors
 * are in host memory or on the model's device, are read after the work queued on `stream`, and are free on return.
 * A weight that the model writes is set in the default state, and is what other states start from after a reset.
 * The names of one tied weight must have the same value, and a weight's copies must come with it. */
INGOT_API ingot_status ingot_model_update_weights(ingot_model* model, const char* const* names,
                                                  const ingot_tensor* tensors, size_t count, ingot_stream stream);
/* The same, from one safetensors file or from the shards of one. A path that ends in ".json" is an index of shards,
 * such as model.safetensors.index.json. */
INGOT_API ingot_status ingot_model_update_weights_from_files(ingot_model* model, const char* const* paths,
                                                             size_t count);

/* Host functions: the ops that were named in `host_ops` at export. */

typedef struct ingot_host_call {
  size_t struct_size;
  const char* name;
  const ingot_value* arguments; /* the last `result_count` are tensors for the function to fill */
  size_t argument_count;        /* results included */
  size_t result_count;
  ingot_device device;
  ingot_stream stream; /* the arguments are ready in this stream's order, and the results must be too */
} ingot_host_call;

/* Returns null, or a message that fails the call and is copied at once. Runs on the calling thread, and must not call
 * the same model. */
typedef const char* (*ingot_host_function)(void* user, const ingot_host_call* call);

INGOT_API ingot_status ingot_model_register(ingot_model* model, const char* name, ingot_host_function function,
                                            void* user);

/* States: the buffers that a model writes, such as a KV cache. Calls on one state run in order, on any streams. */

typedef struct ingot_state ingot_state;

/* A state may outlive its model's handle. */
INGOT_API ingot_status ingot_state_create(ingot_model* model, ingot_state** state);
INGOT_API void ingot_state_destroy(ingot_state* state);
/* In these two, a null `state` is the model's default one. Both wait for the state's earlier calls. */
INGOT_API ingot_status ingot_state_reset(ingot_model* model, ingot_state* state);
/* Copies any weight, as `state` sees it, into a tensor of its shape and dtype in host memory or on the model's device.
 */
INGOT_API ingot_status ingot_state_read(ingot_model* model, ingot_state* state, const char* name,
                                        const ingot_tensor* to);
/* The model's two updates of weights, which set what the model writes in this state and not in the default one. */
INGOT_API ingot_status ingot_state_update_weights(ingot_model* model, ingot_state* state, const char* const* names,
                                                  const ingot_tensor* tensors, size_t count, ingot_stream stream);
INGOT_API ingot_status ingot_state_update_weights_from_files(ingot_model* model, ingot_state* state,
                                                             const char* const* paths, size_t count);

/* Calls */

/* Returns memory for output `index`, whose `data` is still null: row-major, on the model's device, at a multiple of
 * 16 bytes, and usable in the order of the call's stream. Null fails the call, unless the output has no elements. */
typedef void* (*ingot_allocator)(void* user, size_t index, const ingot_tensor* output);

typedef struct ingot_buffer {
  void* data; /* on the model's device, at a multiple of 16 bytes, apart from inputs and other outputs; or null */
  size_t bytes;
} ingot_buffer;

/* A tensor output goes to its element of `buffers` if that has data, else to the allocator's memory if there is one,
 * else to memory that the results handle owns. */
typedef struct ingot_call_options {
  size_t struct_size;
  ingot_stream stream;
  ingot_state* state;
  const ingot_buffer* buffers;
  size_t buffer_count;
  ingot_allocator allocator;
  void* allocator_user;
  const uint64_t* seed; /* this call's seed, in place of the model's next one */
  /* Nonzero promises that no other thread synchronises the whole GPU during this call. Only then can cuBLASLt's and
   * cuDNN's calls become part of a graph, which is faster. */
  uint64_t sole_thread;
  /* Nonzero: the call returns when its work is done. A failed check in one of Ingot's own kernels then gives
   * INGOT_ERROR_CHECK, and leaves an NVIDIA GPU's context usable. Not for a stream that is being captured. */
  uint64_t wait;
} ingot_call_options;

/* Holds what a call returned, until it is destroyed or given to another call. That call reuses the memory that the
 * handle owns, so keep one handle for each set of outputs that must stay alive. */
typedef struct ingot_results ingot_results;

INGOT_API ingot_status ingot_results_create(ingot_results** results);
INGOT_API void ingot_results_destroy(ingot_results* results);
INGOT_API size_t ingot_results_count(const ingot_results* results);
INGOT_API const ingot_value* ingot_results_values(const ingot_results* results);
/* Which variant of the entry ran, and its `result` tree as JSON, which lives as long as the model. */
INGOT_API size_t ingot_results_variant(const ingot_results* results);
INGOT_API const char* ingot_results_tree(const ingot_results* results);

/* Checks the inputs, queues the work on the stream and returns; the inputs' memory must last until that work is done.
 * Scalar outputs and all shapes are known on return. The stream may be capturing a graph of the caller's own. After a
 * failure the results are empty and the model still works, unless the message says that the GPU's context is lost. */
INGOT_API ingot_status ingot_model_call(ingot_model* model, size_t entry, const ingot_value* inputs, size_t input_count,
                                        const ingot_call_options* options, ingot_results* results);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
