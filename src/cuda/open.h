/* The GPU back end's one entry, which a build without GPU code also has. */
#ifndef COVEY_CUDA_OPEN_H
#define COVEY_CUDA_OPEN_H

#include "covey.h"

/* Makes a context for one GPU on the system's driver. */
covey_status covey_cuda_open(int32_t device, covey_context **context);

#endif
