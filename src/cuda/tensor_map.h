/* Encodes the tensor maps through which the wide kernel loads A and B. */
#ifndef COVEY_CUDA_TENSOR_MAP_H
#define COVEY_CUDA_TENSOR_MAP_H

#include "cuda/driver.h"
#include "schedule/schedule.h"

/* `map` is aligned to 64 bytes. */
covey_status covey_encode_map(const covey_driver *driver, const void *data, covey_map_layout layout,
                              void *map);

/* covey_pack_launch, maps included. */
covey_status covey_pack_with_maps(const covey_driver *driver, covey_schedule *schedule,
                                  covey_table *table, uint32_t room, covey_launch *launch);

#endif
