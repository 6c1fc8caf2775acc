/* Checks on an expert layer whose weights may be quantised. */
#ifndef COVEY_MOE_CHECK_QUANTIZED_H
#define COVEY_MOE_CHECK_QUANTIZED_H

#include "moe/operands.h"

/* In place of covey_check_operands. It clears a quantization that is plain or is not read. */
covey_status covey_check_quantized_moe(const covey_problem_view *view,
                                       covey_experts_options *options);

#endif
