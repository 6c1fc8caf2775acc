#include "cpu/split_k.h"

#include <stdlib.h>

#include "core/error.h"

covey_status covey_cpu_add_split(covey_cpu_split **list, int64_t index, size_t bytes) {
  covey_cpu_split *split = malloc(sizeof *split + bytes);
  if (!split)
    return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for %zu bytes of partial sums", bytes);
  split->index = index;
  atomic_init(&split->finished, 0);
  split->next = *list;
  *list = split;
  return COVEY_OK;
}

covey_cpu_split *covey_cpu_find_split(covey_cpu_split *list, int64_t index) {
  while (list && list->index != index) list = list->next;
  return list;
}

void covey_cpu_free_splits(covey_cpu_split *list) {
  while (list) {
    covey_cpu_split *next = list->next;
    free(list);
    list = next;
  }
}
