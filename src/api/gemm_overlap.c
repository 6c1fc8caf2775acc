/* Finds outputs that start where another matrix does, in time linear in the list's length. */
#include <inttypes.h>
#include <string.h>

#include "api/gemm_check.h"
#include "base/workspace.h"

/* An open-addressed set of problems, keyed by the address of their output. */
typedef struct output_set {
  const covey_gemm_problem **slots;
  int bits;
  uintptr_t lowest, highest; /* Outputs often share a block, which spares most look-ups. */
} output_set;

/* The slot of the problem that writes at `address`, or the free slot where it would go. */
static inline const covey_gemm_problem **find_slot(const output_set *set, const void *address) {
  const uint64_t golden_ratio = UINT64_C(0x9E3779B97F4A7C15);
  const uint64_t mask = (UINT64_C(1) << set->bits) - 1;
  uint64_t at = ((uintptr_t)address * golden_ratio) >> (64 - set->bits);
  while (set->slots[at] && set->slots[at]->d.data != address) at = (at + 1) & mask;
  return &set->slots[at];
}

static covey_status refuse(const covey_gemm_call *call, const covey_gemm_problem *writer,
                           const covey_gemm_problem *other, const char *name, const char *detail) {
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "problem %" PRId64 ": the output D overlaps %s of problem %" PRId64
                    ": both start at %p%s",
                    (int64_t)(writer - call->problems), name, (int64_t)(other - call->problems),
                    writer->d.data, detail);
}

static covey_status collect_outputs(const covey_gemm_call *call, output_set *set) {
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_gemm_problem *p = &call->problems[index];
    if (!covey_has_output(p)) continue;
    const covey_gemm_problem **slot = find_slot(set, p->d.data);
    if (*slot) return refuse(call, p, *slot, "D", "");
    *slot = p;
    const uintptr_t address = (uintptr_t)p->d.data;
    if (address < set->lowest) set->lowest = address;
    if (address > set->highest) set->highest = address;
  }
  return COVEY_OK;
}

static inline covey_status check_input(const covey_gemm_call *call, const output_set *set,
                                       const covey_gemm_problem *p, const covey_input *input,
                                       const char *name) {
  const uintptr_t address = (uintptr_t)input->data;
  if (address < set->lowest || address > set->highest) return COVEY_OK;
  const covey_gemm_problem *writer = *find_slot(set, input->data);
  if (!writer) return COVEY_OK;
  const bool is_own_addend = writer == p && (input == &p->c || input == &p->bias);
  if (!is_own_addend) return refuse(call, writer, p, name, "");
  /* In place is safe only if each element is read by whoever then writes it. */
  const bool same_strides = (p->m == 1 || input->row_stride == p->d.row_stride) &&
                            (p->n == 1 || input->col_stride == p->d.col_stride);
  if (!same_strides) return refuse(call, p, p, name, ", with different strides");
  if (input == &p->bias && call->dtypes.bias != call->dtypes.out) {
    return refuse(call, p, p, name, ", with different dtypes");
  }
  return COVEY_OK;
}

static covey_status check_inputs(const covey_gemm_call *call, const output_set *set) {
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_gemm_problem *p = &call->problems[index];
    if (!covey_has_output(p)) continue;
    if (p->k > 0) { /* Even with alpha = 0: it is a mistake whatever the scalars are today. */
      COVEY_TRY(check_input(call, set, p, &p->a, "A"));
      COVEY_TRY(check_input(call, set, p, &p->b, "B"));
    }
    if (p->beta != 0) COVEY_TRY(check_input(call, set, p, &p->c, "C"));
    COVEY_TRY(check_input(call, set, p, &p->bias, "bias"));
  }
  return COVEY_OK;
}

covey_status covey_check_overlaps(const covey_gemm_call *call) {
  /* Under half full, so that probes stay short. */
  output_set set = {.bits = 65 - __builtin_clzll((uint64_t)call->count), .lowest = UINTPTR_MAX};
  const size_t slot_count = (size_t)1 << set.bits;
  covey_workspace workspace;
  COVEY_TRY(covey_workspace_acquire(&workspace, slot_count, sizeof(void *)));
  memset(workspace.data, 0, slot_count * sizeof(void *));
  set.slots = (const covey_gemm_problem **)workspace.data;
  covey_status status = collect_outputs(call, &set);
  if (status == COVEY_OK) status = check_inputs(call, &set);
  covey_workspace_release(&workspace);
  return status;
}
