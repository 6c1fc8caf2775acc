/* Judges what a call left in the arena against a plain f64 loop. */
#ifndef TESTS_GEMM_VERIFY_H
#define TESTS_GEMM_VERIFY_H

#include "support/gemm/list.h"

/* Every output element in the `after` image is right, and no other byte differs from `before`.
 * Prints what is wrong. It turns the outputs in `after` back into their old bytes as it goes. */
bool gemm_list_verify(const gemm_list *list);

/* The same, but it sums up the wrong elements in one line of `summary`, where it calls a problem a
 * `noun`. */
bool gemm_list_verify_briefly(const gemm_list *list, const char *noun, char *summary, size_t size);

typedef struct gemm_result {
  char *image;
  const char *source;
} gemm_result;

/* The same for up to ARENA_RESULTS images, with the reference computed once. */
bool gemm_list_verify_each(const gemm_list *list, const gemm_result *results, int count);

/* If they differ, prints the complaint and the problem nearest to the first difference. */
bool gemm_list_images_agree(const gemm_list *list, const char *left, const char *right,
                            const char *complaint);

#endif
