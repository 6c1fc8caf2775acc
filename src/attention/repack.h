/* A long attention whose arrays TMA cannot load runs on copies in scratch, which it can. That is
 * several times faster than the generic kernel. Shared by host and device. */
#ifndef COVEY_ATTENTION_REPACK_H
#define COVEY_ATTENTION_REPACK_H

#include "attention/call.h"
#include "gemm/choose.h"

enum {
  COVEY_ANY_SCRATCH = 256, /* An address that is aligned as scratch is. */
  COVEY_REPACK_THREADS = 256,
  COVEY_REPACK_CHUNK = 8,        /* The 16-bit elements that a thread takes at a time. */
  COVEY_MOST_REPACKED_ARRAYS = 5 /* q, k, v, out and d_out */
};

/* The copy is dense, members by heads by tokens by chunks, and has zeros after each row. */
typedef struct covey_repacked_array {
  covey_heads_output own;
  int64_t member_stride;
  void *copy;
  int32_t tokens, heads, dim;
  uint32_t chunks; /* In all. */
} covey_repacked_array;

/* One launch's. */
typedef struct covey_repacking {
  covey_repacked_array arrays[COVEY_MOST_REPACKED_ARRAYS];
  int32_t count;
  bool writes_own; /* Otherwise it writes the copies. */
} covey_repacking;

/* `call` points into the rest. */
typedef struct covey_repacked_call {
  covey_attention_call call;
  covey_batched_problem batch;
  covey_attention_gradients gradients;
  covey_repacking inputs, outputs;
} covey_repacked_call;

/* Returns the scratch that the copies take; or 0 if the call should run as it is, and then
 * `repacked` holds nothing. To learn only that, pass COVEY_ANY_SCRATCH. */
size_t covey_repack(const covey_attention_call *call, covey_gpu_facts gpu, uintptr_t scratch,
                    covey_repacked_call *repacked);

#endif
