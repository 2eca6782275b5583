/* Ingot's batcher: combines the requests that threads make at the same time into calls of one entry.
 *
 * The conventions of ingot.h hold here too. docs/batching.md says how an export declares that its requests combine.
 * Without that, they run at the same time but apart. */
#ifndef INGOT_INGOT_BATCH_H
#define INGOT_INGOT_BATCH_H

/* NOLINTBEGIN: this header is C. */
#include <ingot/ingot.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ingot_batcher ingot_batcher;

/* A request that is over a limit by itself runs alone. */
typedef struct ingot_batcher_options {
  size_t struct_size;
  uint64_t max_batch;  /* rows of a batch; by default as many as the entry was exported for */
  uint64_t max_tokens; /* elements along its padded and jagged axes, padding included; 65,536 by default */
  /* How long a batch that is not full may wait for company while another one runs; 250 by default. Nothing waits while
   * none runs. */
  uint64_t max_delay_us;
  uint64_t streams;     /* calls in flight, so that copies overlap compute; 2 by default, or 4 for requests run apart */
  uint64_t sole_thread; /* as in ingot_call_options */
} ingot_batcher_options;

typedef struct ingot_batcher_stats {
  size_t struct_size;
  uint64_t calls; /* that succeeded, like the next three */
  uint64_t requests;
  uint64_t rows;
  uint64_t tokens;
  uint64_t splits; /* batches that failed, and ran again in halves */
} ingot_batcher_stats;

/* An entry that uses a state, or collectives, is refused. A batcher may outlive its model's handle. */
INGOT_API ingot_status ingot_batcher_create(ingot_model* model, size_t entry, const ingot_batcher_options* options,
                                            ingot_batcher** batcher);
/* No call may be in progress. */
INGOT_API void ingot_batcher_destroy(ingot_batcher* batcher);
INGOT_API ingot_status ingot_batcher_describe(const ingot_batcher* batcher, ingot_batcher_stats* stats);

/* Holds a request's outputs, row-major and in host memory, until it is destroyed or given to another request. */
typedef struct ingot_reply ingot_reply;

INGOT_API ingot_status ingot_reply_create(ingot_reply** reply);
INGOT_API void ingot_reply_destroy(ingot_reply* reply);
INGOT_API size_t ingot_reply_count(const ingot_reply* reply);
INGOT_API const ingot_value* ingot_reply_values(const ingot_reply* reply);

/* Makes one request, from any thread, and returns when it is answered. Its tensors are in host memory, or ready on the
 * model's device, and are never written. It fails only if a call of that request alone does. */
INGOT_API ingot_status ingot_batcher_call(ingot_batcher* batcher, const ingot_value* inputs, size_t input_count,
                                          ingot_reply* reply);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
