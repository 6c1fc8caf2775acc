/* How covey_quantize shares out its work. Pure functions of their arguments. */
#ifndef COVEY_QUANTIZE_CHOOSE_H
#define COVEY_QUANTIZE_CHOOSE_H

#include "quantize/schedule.h"

/* For a problem that has been checked and has elements. It leaves the scratch and the pass unset.
 */
covey_quantize_work covey_choose_quantize(const covey_quantize_problem *problem, bool has_tiles);

/* Sets the pass and its jobs, of which there are none if the call does not need it. */
void covey_choose_quantize_pass(covey_quantize_work *work, covey_quantize_pass pass);

#endif
