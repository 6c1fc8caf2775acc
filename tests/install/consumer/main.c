/* Prints the library's version and the product of a row and a column. */
#include <stdio.h>

#include <covey.h>

int main(void) {
  const float a[] = {1, 2, 3}, b[] = {4, 5, 6};
  float d = 0;
  const covey_gemm_problem problem = {
      .m = 1, .n = 1, .k = 3, .alpha = 1, .a = {a, 3, 1}, .b = {b, 1, 1}, .d = {&d, 1, 1}};
  const covey_gemm_options options = {.size = sizeof options, .dtype = COVEY_F32};

  covey_context *context;
  covey_status status = covey_context_create(NULL, &context);
  if (status == COVEY_OK) status = covey_gemm(context, &options, &problem, 1, NULL);
  if (status == COVEY_OK) {
    printf("%s %g\n", covey_version(), d);
  } else {
    fprintf(stderr, "%s\n", covey_last_error());
  }
  covey_context_destroy(context);
  return status != COVEY_OK;
}
