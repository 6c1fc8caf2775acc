/* Paged keys: the checks that a GPU would make later, and a block of keys as one matrix. */
#ifndef COVEY_CPU_ATTENTION_PAGES_H
#define COVEY_CPU_ATTENTION_PAGES_H

#include "core/operand.h"
#include "cpu/attention_tile.h"

/* In the place of covey_cpu_check_packing. */
covey_status covey_cpu_check_pages(const covey_attention_call *call);

/* Refuses an entry that holds one of these slots and names no page. */
covey_status covey_cpu_check_entries(const covey_names *table, const covey_paging *paging,
                                     int64_t sequence, covey_cpu_span slots);

/* A block of K and of V. They are copied to scratch memory unless they lie in one page. */
void covey_cpu_read_pages(const covey_cpu_rows *rows, covey_cpu_span keys, covey_cpu_matrix *k,
                          covey_cpu_matrix *v);

#endif
