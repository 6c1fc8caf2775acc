/* How Hopper runs a product that gathers its tokens. A pure function of its arguments. */
#ifndef COVEY_MOE_CHOOSE_GATHERING_H
#define COVEY_MOE_CHOOSE_GATHERING_H

#include "gemm/choose.h"
#include "moe/schedule.h"

/* False if no kernel takes the product. Otherwise `launch` lacks only its maps. */
bool covey_choose_gathering(const covey_gathering *product, covey_gpu_facts gpu,
                            covey_gathering_launch *launch);

#endif
