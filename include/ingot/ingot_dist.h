/* Communicators, for packages with collectives. The rules at the top of ingot.h hold here too.
 *
 * Every rank loads the package, connects each communicator that it names, and then makes the same calls in the same
 * order. A call with collectives returns once they are done, so that it can report a peer's failure itself. */
#ifndef INGOT_INGOT_DIST_H
#define INGOT_INGOT_DIST_H

/* NOLINTBEGIN: this header is C. */
#include <ingot/ingot.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What a package needs */

typedef struct ingot_communicator_info {
  size_t struct_size;
  const char* name;
  uint64_t world_size;
  int64_t only_rank;     /* the one rank of the world that may run the package, or -1 */
  uint64_t size;         /* of each group */
  uint64_t group_count;  /* a rank of the world is in at most one */
  const uint32_t* ranks; /* of the world: one group after another, each in the order of its own ranks */
} ingot_communicator_info;

INGOT_API size_t ingot_model_communicator_count(const ingot_model* model);
INGOT_API ingot_status ingot_model_communicator(const ingot_model* model, size_t index, ingot_communicator_info* info);

/* Collectives that the program runs itself */

enum {
  INGOT_ALL_REDUCE = 0,
  INGOT_REDUCE = 1, /* leaves `receive` as it is, except on the root */
  INGOT_ALL_GATHER = 2,
  INGOT_REDUCE_SCATTER = 3,
  INGOT_ALL_TO_ALL = 4,
  INGOT_BROADCAST = 5
};

enum { INGOT_SUM = 0, INGOT_AVG = 1, INGOT_PRODUCT = 2, INGOT_MIN = 3, INGOT_MAX = 4 };

typedef struct ingot_collective {
  size_t struct_size;
  uint64_t ticket; /* names it until it has been waited for */
  int32_t kind;
  int32_t reduction;
  uint64_t root;
  size_t transfer_count;
  const ingot_tensor* sends;    /* each has one axis and no gaps */
  const ingot_tensor* receives; /* each lies apart from its send, or is the very same memory */
  const int64_t* send_counts;   /* this and the next: of an all-to-all, the elements for each rank */
  const int64_t* receive_counts;
  ingot_value factor;  /* what a sum first multiplies this rank's data by: none, a float, or a tensor of one element */
  ingot_stream stream; /* the data is ready in this stream's order */
} ingot_collective;

/* Both return null, or a message that fails the call and is copied at once. They run on the calling thread. The
 * description lasts only during `start`, and the memory until `wait` returns, which is called once for each `start`
 * that succeeded. After `wait` the results are ready in the stream's order. Timeouts are theirs to keep. */
typedef struct ingot_route {
  size_t struct_size;
  void* user;
  const char* (*start)(void* user, const ingot_collective* collective);
  const char* (*wait)(void* user, uint64_t ticket, ingot_stream stream);
  void (*release)(void* user); /* optional: called when a communicator that was made is no longer used */
} ingot_route;

/* Communicators */

typedef struct ingot_nccl_id {
  char bytes[128];
} ingot_nccl_id;

/* One rank of a group makes it, and passes it to the others by any means. */
INGOT_API ingot_status ingot_nccl_id_create(ingot_nccl_id* id);

/* Set exactly one of the last three. */
typedef struct ingot_communicator_options {
  size_t struct_size;
  ingot_device device;
  uint64_t rank; /* within the group */
  uint64_t size;
  double timeout;               /* seconds that NCCL may wait for a peer; 600 by default */
  const ingot_nccl_id* nccl_id; /* makes an NCCL communicator, together with the group's other ranks */
  void* nccl_comm; /* an ncclComm_t that the caller keeps and destroys, unless it fails: Ingot then aborts it */
  const ingot_route* route;
} ingot_communicator_options;

typedef struct ingot_communicator ingot_communicator;

INGOT_API ingot_status ingot_communicator_create(const ingot_communicator_options* options,
                                                 ingot_communicator** communicator);
/* It lasts for as long as a model is connected to it. Destroy any graph that captured its collectives first. */
INGOT_API void ingot_communicator_destroy(ingot_communicator* communicator);
/* Fails, with the cause, once a collective has failed or a call has stopped short of its last one. That is for good. */
INGOT_API ingot_status ingot_communicator_check(const ingot_communicator* communicator);

/* Checks the world's size, and the communicator's size, rank and device, against the package. Several models may share
 * a communicator, and connecting a name again replaces its communicator for later calls. */
INGOT_API ingot_status ingot_model_connect(ingot_model* model, const char* name, ingot_communicator* communicator,
                                           uint64_t world_rank, uint64_t world_size);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
