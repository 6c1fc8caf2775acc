#include "support/gemm/table.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/check.h"

/* Lengths near a multiple of SEGMENT matter, since a GPU prepares so many records at a time. */
enum {
  SEGMENT = 256,
  SIDE = 8,
  MATRIX_BYTES = SIDE * SIDE * 8,
  /* The inputs, the output of records that must not run, and one for each invalid record. */
  BYSTANDER_BYTES = (2 + MOST_INVALID_RECORDS) * MATRIX_BYTES
};
enum { BYSTANDER_FILL = 0x3c }; /* A small positive number in every dtype. */

/* If it ran, it would change the bystander. */
static covey_gemm_problem intruder(const gemm_table *table) {
  covey_input input = {table->bystander, SIDE, 1};
  return (covey_gemm_problem){
      SIDE,       SIDE,     SIDE,  input,
      input,      input,    input, {table->bystander + MATRIX_BYTES, SIDE, 1},
      .alpha = 1, .beta = 1};
}

static const char *spoil_matrix(rng *r, covey_gemm_problem *p) {
  static const char *const words[][3] = {{"A is null", "A's address", "A's strides"},
                                         {"B is null", "B's address", "B's strides"},
                                         {"C is null", "C's address", "C's strides"},
                                         {"D is null", "D's address", "D's strides"},
                                         {NULL, "bias's address", "bias's strides"}};
  covey_input d = {p->d.data, p->d.row_stride, p->d.col_stride};
  covey_input *matrices[] = {&p->a, &p->b, &p->c, &d, &p->bias};
  int64_t which = rng_between(r, 0, COUNT_OF(matrices) - 1);
  covey_input *x = matrices[which];
  int64_t how = rng_between(r, x == &p->bias, 2);
  if (how == 0) x->data = NULL;
  if (how == 1) x->data = (const char *)x->data + 1;
  if (how == 2)
    *(rng_percent(r, 50) ? &x->row_stride : &x->col_stride) =
        rng_percent(r, 50) ? INT64_MAX : INT64_MIN;
  p->d = (covey_output){(void *)d.data, d.row_stride, d.col_stride};
  return words[which][how];
}

/* Returns words that the report must have. */
static const char *spoil(rng *r, covey_gemm_problem *p) {
  int64_t *sizes[] = {&p->m, &p->n, &p->k}, *strides[] = {&p->d.row_stride, &p->d.col_stride};
  switch (rng_between(r, 0, 9)) {
  case 0: *RNG_PICK(r, sizes) = rng_percent(r, 50) ? -1 : INT64_MIN; return "negative";
  case 1: *RNG_PICK(r, sizes) = COVEY_MAX_EXTENT + 1; return "limit";
  case 2: p->m = p->n = 1 << 20; return "limit";
  case 3: p->reserved[rng_between(r, 0, 3)] = 1; return "reserved";
  case 4: *RNG_PICK(r, strides) = 0; return "zero stride";
  default: return spoil_matrix(r, p);
  }
}

static int64_t invalid_output_at(int64_t nth) { return (2 + nth) * MATRIX_BYTES; }

static void make_invalid(gemm_table *table, rng *r, int64_t index, covey_gemm_problem *p) {
  int nth = table->invalid_count++;
  p->d.data = table->bystander + invalid_output_at(nth);
  if (rng_percent(r, 25)) p->c.data = p->d.data;
  covey_output sound = p->d;
  table->invalid[nth].index = index;
  table->invalid[nth].words = spoil(r, p);
  table->invalid[nth].gives_nan = p->m == SIDE && p->n == SIDE && p->c.data != p->d.data &&
                                  memcmp(&p->d, &sound, sizeof sound) == 0;
}

static void draw_sizes(gemm_table *table, rng *r, int64_t least_length) {
  table->length = least_length;
  if (rng_percent(r, 30)) {
    int64_t segments = least_length / SEGMENT + rng_between(r, 1, 2);
    table->length = segments * SEGMENT + rng_between(r, -1, 1);
  }
  table->capacity = table->stated_length = table->length;
  table->count_type = rng_percent(r, 50) ? COVEY_INT32 : COVEY_INT64;
  if (rng_percent(r, 30)) return;

  const device *on = table->list->memory->device;
  if (rng_percent(r, 70)) {
    table->capacity += rng_between(r, 1, rng_percent(r, 50) ? 3 : 3 * SEGMENT);
  } else if (rng_percent(r, 30)) { /* The low half of the larger excess is a valid count. */
    table->stated_length += table->count_type == COVEY_INT64 ? INT64_C(1) << 32 : 1;
  }
  int32_t narrow = (int32_t)table->stated_length;
  bool is_narrow = table->count_type == COVEY_INT32;
  size_t bytes = is_narrow ? sizeof narrow : sizeof table->stated_length;
  table->count = device_copy_of(on, is_narrow ? (void *)&narrow : &table->stated_length, bytes);
}

static void draw_records(gemm_table *table, rng *r, int64_t invalid_left,
                         covey_gemm_problem *records) {
  const gemm_list *list = table->list;
  int64_t next = 0;
  for (int64_t i = 0; i < table->length; i++) {
    int64_t kind = rng_between(r, 0, table->length - i - 1) - (list->count - next);
    records[i] = kind < 0 ? list->problems[next++] : intruder(table);
    if (kind >= invalid_left) {
      *(rng_percent(r, 50) ? &records[i].m : &records[i].n) = 0;
    } else if (kind >= 0) {
      make_invalid(table, r, i, &records[i]);
      invalid_left--;
    }
  }
  for (int64_t i = table->length; i < table->capacity; i++) {
    uint64_t words[sizeof *records / sizeof(uint64_t)];
    for (int64_t w = 0; w < COUNT_OF(words); w++) words[w] = rng_next(r);
    memcpy(&records[i], words, sizeof words);
    if (rng_percent(r, 60)) records[i] = intruder(table);
  }
}

gemm_table gemm_table_draw(const gemm_list *list) {
  const device *on = list->memory->device;
  rng r = {list->seed};
  char fill[BYSTANDER_BYTES];
  memset(fill, BYSTANDER_FILL, sizeof fill);
  gemm_table table = {.list = list, .bystander = device_copy_of(on, fill, sizeof fill)};

  int64_t invalid = rng_percent(&r, 50) ? rng_between(&r, 1, MOST_INVALID_RECORDS) : 0;
  draw_sizes(&table, &r, list->count + invalid);
  covey_gemm_problem *records = must_allocate((size_t)table.capacity, sizeof *records);
  draw_records(&table, &r, invalid, records);
  table.records = device_copy_of(on, records, (size_t)table.capacity * sizeof *records);
  free(records);
  return table;
}

void gemm_table_free(gemm_table *table) {
  const device_memory *calls = table->list->memory->device->memory;
  calls->release(table->records);
  calls->release(table->count);
  calls->release(table->bystander);
}

covey_status gemm_table_run(const gemm_table *table) {
  const device *on = table->list->memory->device;
  return covey_gemm_table(on->context, &table->list->options, table->records, table->capacity,
                          table->count, table->count_type, on->stream);
}

static bool names_a_fault(const gemm_table *table, const char *message) {
  for (int i = 0; i < table->invalid_count; i++) {
    char problem[32];
    snprintf(problem, sizeof problem, "problem %" PRId64 " ", table->invalid[i].index);
    if (strstr(message, problem) && strstr(message, table->invalid[i].words)) return true;
  }
  return table->stated_length > table->capacity && strstr(message, "clamped");
}

/* Whether the invalid records' outputs are NaN where they must be. Those get their fill back. */
static bool undo_nans(const gemm_table *table, char *bystander) {
  const covey_gemm_options *options = &table->list->options;
  covey_dtype dtype = options->out_dtype ? options->out_dtype : options->dtype;
  int64_t size = facts_of(dtype)->size;
  bool are_nan = true;
  for (int nth = 0; nth < table->invalid_count; nth++) {
    char *element = bystander + invalid_output_at(nth);
    for (int i = 0; i < SIDE * SIDE && table->invalid[nth].gives_nan; i++, element += size) {
      are_nan &= isnan(element_load(dtype, element)) != 0;
      memset(element, BYSTANDER_FILL, (size_t)size);
    }
  }
  if (!are_nan) printf("  an invalid record's sound output is not NaN\n");
  return are_nan;
}

bool gemm_table_verify(const gemm_table *table) {
  const device *on = table->list->memory->device;
  bool has_fault = table->invalid_count > 0 || table->stated_length > table->capacity;
  covey_status status = covey_check_errors(on->context, on->stream);
  bool reported = has_fault
                      ? status == COVEY_INVALID_ARGUMENT && names_a_fault(table, covey_last_error())
                      : status == COVEY_OK;
  if (!reported)
    printf("  covey_check_errors gave %s: %s\n", covey_status_name(status),
           status ? covey_last_error() : "");
  bool forgotten = covey_check_errors(on->context, on->stream) == COVEY_OK;
  if (!forgotten) printf("  a second covey_check_errors gave: %s\n", covey_last_error());

  _Alignas(double) char bytes[BYSTANDER_BYTES];
  on->memory->copy(on, bytes, table->bystander, sizeof bytes);
  bool spoiled = undo_nans(table, bytes);
  bool untouched = bytes[0] == BYSTANDER_FILL && memcmp(bytes, bytes + 1, sizeof bytes - 1) == 0;
  if (!untouched) printf("  a record ran that is invalid, empty or past the count\n");
  return reported && forgotten && spoiled && untouched;
}

void gemm_table_print(const gemm_table *table) {
  const char *type = table->count_type == COVEY_INT32 ? "int32" : "int64";
  printf("  the table: %" PRId64 " problems in %" PRId64 " records, capacity %" PRId64
         ", %s count %" PRId64 "\n",
         table->list->count, table->length, table->capacity, table->count ? type : "no",
         table->stated_length);
  for (int i = 0; i < table->invalid_count; i++)
    printf("    record %" PRId64 " is invalid: %s\n", table->invalid[i].index,
           table->invalid[i].words);
}
