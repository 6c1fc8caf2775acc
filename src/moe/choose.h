/* How a GPU runs an expert layer's parts. Pure functions of their arguments. */
#ifndef COVEY_MOE_CHOOSE_H
#define COVEY_MOE_CHOOSE_H

#include "gemm/choose_quantized.h"
#include "moe/schedule.h"

/* Gives the first pass. */
covey_sort_launch covey_choose_sort(const covey_route_problem *route);

/* With nothing to write, it has no blocks. */
covey_step_launch covey_choose_step(const covey_step *step);

/* The launch that must come before one that has slab_rows. */
covey_step_launch covey_slabs_launch(covey_step_launch launch);

/* For a layer that has tokens. Whether a plain gate is fused is up to covey_choose_gathering. */
covey_fusion covey_choose_fusion(const covey_fused_moe *moe, covey_gpu_facts gpu);

/* For a layer that got COVEY_FUSED_GATE. */
void covey_choose_gated_quantized(const covey_fused_moe *moe, covey_gpu_facts gpu,
                                  covey_quantized_work *work);

#endif
