/* Which way a LoRA call takes on a GPU, and how its launches are cut. These are pure functions. */
#ifndef COVEY_LORA_CHOOSE_H
#define COVEY_LORA_CHOOSE_H

#include "lora/schedule.h"

typedef enum covey_lora_path {
  COVEY_LORA_COMPOSED, /* Routing, a gather, two ragged products and a scatter. It takes all. */
  COVEY_LORA_BY_TOKEN,
  COVEY_LORA_TILES
} covey_lora_path;

typedef struct covey_lora_choice {
  covey_lora_path path;
  bool is_fused; /* Whether one launch does both halves. */
  covey_lora_cuts cuts;
  /* The work's `rows`, in elements and in all. */
  int64_t row_stride;
  size_t rows_bytes;
} covey_lora_choice;

/* Of a call that has an output. It looks at no scratch. */
covey_lora_choice covey_choose_lora(const covey_lora_work *work, int multiprocessors);

covey_lora_cuts covey_scatter_cuts(const covey_lora_work *work);

#endif
