#include "covey.h"

const char *covey_version(void) { return COVEY_VERSION_TEXT; }

const char *covey_gpu_targets(void) { return COVEY_GPU_TARGETS; }
