/* Lists for code that only plans: their addresses point at nothing, so any size is free. */
#ifndef TESTS_PAPER_LIST_H
#define TESTS_PAPER_LIST_H

#include "support/gemm/draw.h"

typedef struct paper_list {
  covey_gemm_options options; /* With no default left unresolved. */
  int64_t count;
  covey_gemm_problem *problems;
} paper_list;

/* Every problem is D = A B of this size, aligned and row-major. */
paper_list paper_list_of(covey_dtype dtype, int64_t count, int64_t m, int64_t n, int64_t k);

/* Gives one problem another size, aligned and row-major, and no addends. */
void paper_list_resize(paper_list *list, int64_t index, int64_t m, int64_t n, int64_t k);

/* Adds C and a bias row to one problem. */
void paper_list_add_addends(paper_list *list, int64_t index);

/* From 3 problems up, it needs both kernel families. */
paper_list paper_list_mixed(int64_t count);

paper_list paper_list_draw(rng *r, const list_shape *shape, covey_dtype dtype);
void paper_list_free(paper_list *list);

/* The index of the problem that an address belongs to. */
int64_t paper_list_owner(const void *address);

#endif
