/* What compiled programs rely on: the header's layouts and values, and the small functions. */
#include "covey.h"

#include <stdio.h>
#include <string.h>

#include "support/check.h"

_Static_assert(sizeof(covey_gemm_problem) == 192, "the record never changes size");
_Static_assert(offsetof(covey_gemm_problem, k) == 16 && offsetof(covey_gemm_problem, a) == 24 &&
                   offsetof(covey_gemm_problem, b) == 48 && offsetof(covey_gemm_problem, c) == 72 &&
                   offsetof(covey_gemm_problem, bias) == 96 &&
                   offsetof(covey_gemm_problem, d) == 120 &&
                   offsetof(covey_gemm_problem, alpha) == 144 &&
                   offsetof(covey_gemm_problem, beta) == 152,
               "the record's fields never move");
_Static_assert(offsetof(covey_gemm_options, dtype) == 8 &&
                   offsetof(covey_gemm_options, out_dtype) == 12 &&
                   offsetof(covey_gemm_options, bias_dtype) == 16 &&
                   offsetof(covey_gemm_options, allow_tf32) == 20 &&
                   offsetof(covey_gemm_options, kernel) == 24 &&
                   offsetof(covey_context_options, backend) == 8 &&
                   offsetof(covey_context_options, device) == 12 &&
                   offsetof(covey_context_options, allocator) == 16,
               "options grow only at their end");
_Static_assert(COVEY_F16 == 1 && COVEY_BF16 == 2 && COVEY_F32 == 3 && COVEY_F64 == 4 &&
                   COVEY_INT32 == 0 && COVEY_INT64 == 1,
               "enumerators keep their values");

static void statuses_have_their_names(void) {
  static const char *const names[] = {"COVEY_OK",          "COVEY_INVALID_ARGUMENT",
                                      "COVEY_UNSUPPORTED", "COVEY_OUT_OF_MEMORY",
                                      "COVEY_NO_DEVICE",   "COVEY_DRIVER_ERROR"};
  for (int i = 0; i < 6; i++) CHECK(strcmp(covey_status_name((covey_status)i), names[i]) == 0);
  covey_status unknown;
  memset(&unknown, 0xff, sizeof unknown);
  CHECK(covey_status_name(unknown) != NULL);
}

static void versions_agree(void) {
  char version[32];
  snprintf(version, sizeof version, "%d.%d.%d", COVEY_VERSION_MAJOR, COVEY_VERSION_MINOR,
           COVEY_VERSION_PATCH);
  CHECK(strcmp(covey_version(), version) == 0);
#ifdef COVEY_HAS_CUDA
  CHECK(strstr(covey_gpu_targets(), "sm_90a"));
#else
  CHECK(covey_gpu_targets()[0] == '\0');
#endif
}

static void null_means_what_the_header_says(void) {
  covey_context *context = NULL;
  if (!CHECK(covey_context_create(NULL, &context) == COVEY_OK)) return;
  CHECK(strstr(covey_context_description(context), "CPU"));
  CHECK(covey_kernel_name(context, COVEY_F32, 0) != NULL);
  CHECK(covey_kernel_name(context, COVEY_F32, -1) == NULL);
  CHECK(covey_kernel_name(context, COVEY_F32, INT32_MAX) == NULL);
  CHECK(covey_kernel_name(context, COVEY_DTYPE_DEFAULT, 0) == NULL);
  covey_context_destroy(context);
  CHECK(covey_kernel_name(NULL, COVEY_F32, 0) == NULL);
  CHECK(covey_context_description(NULL)[0] == '\0');
  covey_context_destroy(NULL);
}

int main(void) {
  CHECK(covey_last_error()[0] == '\0');
  statuses_have_their_names();
  versions_agree();
  null_means_what_the_header_says();
  return check_summary();
}
