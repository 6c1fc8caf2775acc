/* Lends torch's allocator to the library, for scratch memory. */
#ifndef COVEY_PYTHON_SCRATCH_H
#define COVEY_PYTHON_SCRATCH_H

#include "native/core/torch_public.h"

/* It serves calls on torch's current stream, with or without the GIL. When it fails, torch's
 * exception is left set on the calling thread. */
covey_allocator scratch_allocator(int gpu);

#endif
