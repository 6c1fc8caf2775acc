/* What a back end supplies for covey_quantize, beside scratch. */
#ifndef COVEY_QUANTIZE_BACKEND_H
#define COVEY_QUANTIZE_BACKEND_H

#include "core/backend.h"
#include "quantize/schedule.h"

typedef struct covey_quantize_backend {
  covey_status (*run_pass)(covey_context *context, covey_quantize_work *work, covey_stream stream);
  bool has_tiles;
} covey_quantize_backend;

#endif
