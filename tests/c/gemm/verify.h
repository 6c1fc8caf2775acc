/* Judges what a call left in the arena against a plain f64 loop. */
#ifndef TESTS_GEMM_VERIFY_H
#define TESTS_GEMM_VERIFY_H

#include "gemm/list.h"

/* Every output element in the `after` image is right, and no other byte differs from `before`.
 * Prints what is wrong. It turns the outputs in `after` back into their old bytes as it goes. */
bool gemm_list_verify(const gemm_list *list);

/* Fills the list and runs it twice. Both runs must give the same bits, and right ones. */
bool gemm_list_run_and_verify(gemm_list *list);

#endif
