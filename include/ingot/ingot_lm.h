/* Generating tokens from a package that `ingot.lm.export` wrote. The rules at the top of ingot.h hold here too.
 *
 * A prompt is always a whole sequence. If it starts with tokens that an earlier call has left in the cache, as the next
 * turn of a conversation does, only the rest is computed. The cache never changes what a call gives, beyond rounding.
 *
 * An ingot_lm is for one thread at a time, except for ingot_lm_cancel. Several may share a model. */
#ifndef INGOT_INGOT_LM_H
#define INGOT_INGOT_LM_H

/* NOLINTBEGIN: this header is C. */
#include <ingot/ingot.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A file that the package carries, such as "tokenizer.json". It lives as long as the model. Null if there is none. */
INGOT_API ingot_status ingot_model_data(const ingot_model* model, const char* name, const void** data, size_t* bytes);

/* A cache for `max_batch` sequences, and the loop that fills it. */
typedef struct ingot_lm ingot_lm;

/* It may outlive the model's handle. */
INGOT_API ingot_status ingot_lm_create(ingot_model* model, ingot_lm** lm);
INGOT_API void ingot_lm_destroy(ingot_lm* lm);

typedef struct ingot_lm_info {
  size_t struct_size;
  uint64_t vocabulary;
  uint64_t max_length; /* of a prompt and its new tokens together */
  uint64_t max_batch;  /* prompts that run at once; more take turns */
  /* An encoder-decoder has one of these two: the most ids in a source, or the number of floats in each. */
  uint64_t max_source_length;
  uint64_t source_features;
  double temperature; /* what the checkpoint recommends */
  uint64_t cache_bytes;
  uint64_t reused_tokens; /* since creation: tokens of prompts that were in the cache, and those that were not */
  uint64_t prefilled_tokens;
  uint64_t generated_tokens;
} ingot_lm_info;

INGOT_API ingot_status ingot_lm_describe(const ingot_lm* lm, ingot_lm_info* info);

typedef struct ingot_prompt {
  const int32_t* tokens; /* what the new tokens follow. With none, an encoder-decoder starts as its checkpoint says */
  size_t count;
  const void* source; /* what an encoder reads, in host memory: int32_t ids, or floats */
  size_t source_count;
} ingot_prompt;

/* "The checkpoint's" are its generation settings at export. */
typedef struct ingot_generate_options {
  size_t struct_size;
  uint64_t max_new_tokens;    /* for each prompt, which must leave room for them; by default, all that fit */
  double temperature;         /* 0 takes the likeliest token */
  int64_t top_k;              /* by default the checkpoint's; -1 for no limit */
  double top_p;               /* by default the checkpoint's; 1 for no limit */
  double repetition_penalty;  /* by default the checkpoint's; 1 for none */
  const uint64_t* seed;       /* by default from the system's entropy */
  const int32_t* stop_tokens; /* null for the checkpoint's; any other pointer, with a count of 0, for none */
  size_t stop_token_count;
  uint64_t sole_thread; /* as in ingot_call_options, until the last token has come */
} ingot_generate_options;

/* Checks and copies the prompts, and ends any earlier generation. After a failure here, all is as it was. */
INGOT_API ingot_status ingot_lm_start(ingot_lm* lm, const ingot_prompt* prompts, size_t count,
                                      const ingot_generate_options* options);

enum { INGOT_FINISH_NONE = 0, INGOT_FINISH_STOP = 1, INGOT_FINISH_LENGTH = 2 };

typedef struct ingot_token {
  size_t prompt;
  int32_t id;     /* -1 when the generation has ended */
  int32_t finish; /* why this is its prompt's last token, if it is */
} ingot_token;

/* Waits for the next token of any prompt. A GPU runs a few steps ahead, so it does not wait for the caller in turn. A
 * failure ends the generation. */
INGOT_API ingot_status ingot_lm_next(ingot_lm* lm, ingot_token* token);
/* Ends the generation, from any thread or a signal handler: ingot_lm_next gives -1 once the queued work is done. */
INGOT_API void ingot_lm_cancel(ingot_lm* lm);

/* Writes the model's `vocabulary` logits for the token after each prompt, to host memory. Ends any generation. */
INGOT_API ingot_status ingot_lm_logits(ingot_lm* lm, const ingot_prompt* prompts, size_t count, float* logits);
/* Ends any generation, and forgets what the cache holds. An update of the model's weights needs no reset. */
INGOT_API ingot_status ingot_lm_reset(ingot_lm* lm);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
