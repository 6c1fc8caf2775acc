/* Products by a quantised B on a GPU. They have kernels of their own, which follow the launches
 * for a list's plain problems. */
#ifndef COVEY_CUDA_QUANTIZED_H
#define COVEY_CUDA_QUANTIZED_H

#include "core/workspace.h"
#include "cuda/driver.h"
#include "gemm/backend.h"
#include "gemm/choose_quantized.h"

/* Sets *plain to the list with each quantised problem made empty. After success, release `room`. */
covey_status covey_plain_part_of(const covey_gemm_list *list, covey_workspace *room,
                                 covey_gemm_call *plain);

/* These two leave the plain problems alone, and do nothing for a list that has no others. */
covey_status covey_launch_quantized(covey_context *base, const covey_gemm_list *list,
                                    covey_stream stream);
void covey_name_quantized_kernels(const covey_gemm_list *list, covey_gpu_facts gpu,
                                  const char **kernels);

covey_status covey_launch_quantized_ragged(covey_context *base, const covey_ragged_call *call,
                                           covey_stream stream);
const char *covey_explain_quantized_ragged(const covey_context *base,
                                           const covey_ragged_call *call);

/* For a launch of Hopper's kernel. */
covey_status covey_encode_weights_maps(const covey_driver *driver, covey_quantized_work *work);

#endif
