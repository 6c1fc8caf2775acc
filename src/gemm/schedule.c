/* Chooses each problem's shape and puts the problems in order. */
#include "gemm/schedule.h"

#include <string.h>

#include "core/backend.h"

static const char *const shape_names[] = {COVEY_GEMM_TILES(COVEY_TILE_NAME)};

const char *covey_shape_name(covey_shape shape) { return shape_names[shape]; }

covey_shape covey_shape_named(const char *name) {
  for (covey_shape shape = 0; name && shape < COVEY_SHAPE_COUNT; ++shape) {
    if (strcmp(name, shape_names[shape]) == 0) return shape;
  }
  return COVEY_SHAPE_COUNT;
}

typedef struct packer {
  covey_survey survey;
  covey_entry *entry; /* The next of each. */
  char *record;
} packer;

/* Inlined into both its callers, so that a usual product's constants fold away. */
static inline __attribute__((always_inline)) void
add_product(packer *to, int64_t index, const covey_product *product, uint32_t flags) {
  const covey_traits traits = covey_traits_of(&to->survey, product, flags);
  covey_add_to_totals(&to->survey, &to->survey.totals, &traits);
  covey_record *record = (covey_record *)to->record;
  covey_pack_record(record, product, flags);
  const uint32_t size = covey_record_size(flags);
  *to->entry++ = (covey_entry){.index = (uint32_t)index,
                               .record = record,
                               .size = (uint8_t)size,
                               .family = (uint8_t)traits.family};
  to->record += size + (product->k >= covey_long_k(to->survey.dtype) ? sizeof(covey_split) : 0);
}

/* The one pass over the caller's long records; later ones read the packed ones. */
static packer pack_and_survey(const covey_gemm_call *call, packer to) {
  const covey_gemm_problem *problem = call->problems;
  for (int64_t index = 0, count = call->count; index < count; ++index, ++problem) {
    covey_prefetch_problem(call, index);
    if (covey_is_usual(problem)) {
      const covey_product product = covey_usual_product(problem);
      add_product(&to, index, &product, covey_major_flags(&product));
    } else if (covey_has_output(problem)) {
      const covey_product product = covey_product_of(problem);
      add_product(&to, index, &product, covey_flags_of(&product));
    }
  }
  return to;
}

/* Rounding may have given the products shares that add up to a little more than all. */
static void try_to_split(const covey_survey *survey, const covey_traits *traits,
                         covey_choice choice, covey_entry *entry, uint32_t *parts_bytes) {
  const uint32_t bytes = covey_split_bytes(survey->dtype, traits, choice.parts);
  if (bytes > COVEY_MAX_PARTS_BYTES - *parts_bytes) return;
  covey_split_record(entry->record, (covey_split){choice.parts, *parts_bytes});
  *parts_bytes += bytes;
  entry->size += sizeof(covey_split);
  entry->rank = (uint8_t)covey_split_rank(choice.shape);
  entry->jobs *= choice.parts;
  entry->is_long = true;
}

static void decide(const covey_survey *survey, covey_dtypes dtypes, covey_entry *entry,
                   uint32_t *parts_bytes) {
  const covey_product p = covey_unpack_as(entry->record, COVEY_GENERIC_STRIDED);
  const covey_traits traits = {p.m, p.n, p.k, (covey_family)entry->family,
                               entry->record->tag & COVEY_TAG_LARGE};
  const covey_choice choice = covey_choose(survey, &traits);
  entry->shape = (uint8_t)choice.shape;
  entry->rank = (uint8_t)covey_rank_of(&traits, choice.shape);
  entry->jobs = covey_job_count(choice.shape, covey_grid_of(choice.shape, p.m, p.n));
  entry->is_long = covey_needs_long_kernel(dtypes, &traits, choice.shape);
  if (choice.parts > 1) try_to_split(survey, &traits, choice, entry, parts_bytes);
}

static void sort_by_rank(const covey_entry *entries, int64_t count, covey_entry *sorted) {
  int64_t starts[COVEY_RANKS + 1] = {0};
  int lowest = COVEY_RANKS, highest = 0; /* A short list uses few ranks. */
  for (int64_t at = 0; at < count; ++at) {
    const int rank = entries[at].rank;
    ++starts[rank + 1];
    lowest = rank < lowest ? rank : lowest;
    highest = rank > highest ? rank : highest;
  }
  for (int rank = lowest; rank < highest; ++rank) starts[rank + 1] += starts[rank];
  for (int64_t at = 0; at < count; ++at) sorted[starts[entries[at].rank]++] = entries[at];
}

/* The staged kernel's products share their ranks with the sm90 kernel's. */
static void put_sm90_first(covey_entry *entries, int64_t count, covey_entry *spare) {
  int64_t sm90 = 0, staged = 0;
  for (int64_t at = 0; at < count && !covey_is_generic(entries[at].shape); ++at)
    *(covey_is_sm90(entries[at].shape) ? &entries[sm90++] : &spare[staged++]) = entries[at];
  memcpy(entries + sm90, spare, (size_t)staged * sizeof *spare);
}

covey_status covey_schedule_list(covey_schedule *schedule, const covey_gemm_call *call,
                                 covey_gpu_facts gpu) {
  COVEY_TRY(covey_workspace_acquire(&schedule->workspace, (size_t)call->count,
                                    2 * sizeof(covey_entry) + COVEY_LONGEST_RECORD));
  schedule->gpu = gpu;
  schedule->has_launch = false;
  covey_schedule_more(schedule, call);
  return COVEY_OK;
}

void covey_schedule_more(covey_schedule *schedule, const covey_gemm_call *call) {
  schedule->call = call;
  schedule->entries = schedule->workspace.data;
  schedule->packed = 0;

  const covey_survey survey = {.gpu = schedule->gpu,
                               .dtype = call->dtypes.in,
                               .forced = covey_shape_named(call->kernel),
                               .allow_tf32 = call->allow_tf32,
                               .count = call->count};
  covey_entry *unsorted = schedule->entries + call->count;
  char *records = (char *)(unsorted + call->count);
  packer packed = pack_and_survey(call, (packer){survey, unsorted, records});
  covey_conclude(&packed.survey);
  schedule->count = packed.entry - unsorted;
  schedule->record_bytes = (size_t)(packed.record - records);
  schedule->parts_bytes = 0;
  for (covey_entry *entry = unsorted; entry < packed.entry; ++entry)
    decide(&packed.survey, call->dtypes, entry, &schedule->parts_bytes);
  sort_by_rank(unsorted, schedule->count, schedule->entries);
  if (packed.survey.staged != COVEY_SHAPE_COUNT)
    put_sm90_first(schedule->entries, schedule->count, unsorted);
}

void covey_schedule_release(covey_schedule *schedule) {
  covey_workspace_release(&schedule->workspace);
}

void covey_name_kernels(const covey_schedule *schedule, const char **kernels) {
  for (int64_t index = 0; index < schedule->call->count; ++index) kernels[index] = COVEY_NO_KERNEL;
  for (int64_t at = 0; at < schedule->count; ++at) {
    kernels[schedule->entries[at].index] = shape_names[schedule->entries[at].shape];
  }
}
