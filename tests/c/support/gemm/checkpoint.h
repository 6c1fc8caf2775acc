/* Products by weights that lie as a checkpoint stores them, for tests that choose their values. */
#ifndef TESTS_GEMM_CHECKPOINT_H
#define TESTS_GEMM_CHECKPOINT_H

#include "support/gemm/list.h"

typedef struct checkpoint_format {
  covey_element element;
  covey_scale_type scale_type;
  int64_t block_n, block_k;
  bool has_global_scales; /* An f32 for each of the weights' rows. */
} checkpoint_format;

static const checkpoint_format block_fp8 = {COVEY_E4M3, COVEY_SCALE_F32, 128, 128, false};
static const checkpoint_format group_fp8 = {COVEY_E4M3, COVEY_SCALE_F32, 1, 128, false};
static const checkpoint_format row_fp8 = {COVEY_E4M3, COVEY_SCALE_F32, 1, 0, false};
static const checkpoint_format mxfp4 = {COVEY_E2M1, COVEY_SCALE_E8M0, 1, 32, false};
static const checkpoint_format nvfp4 = {COVEY_E2M1, COVEY_SCALE_E4M3, 1, 16, true};

/* Makes B the transpose of dense weights [groups, n, k], and reserves them. They are not filled. */
void product_use_checkpoint(product *p, arena *memory, checkpoint_format format, int64_t groups);

/* Makes A dense [groups, m, k], with `block_n` rows in a block, and reserves it likewise. */
void product_use_quantized_a(product *p, arena *memory, checkpoint_format format, int64_t groups);

/* In a committed arena, gives the bytes of B's columns from `first` up to `end` one value. */
void checkpoint_set_bytes(const quantized *x, const arena *memory, int64_t first, int64_t end,
                          int byte);

/* The same for all bytes and scales of every group, of A or B. Global scales become 1. */
void checkpoint_set_all(const quantized *x, const arena *memory, int byte, double scale);

#endif
