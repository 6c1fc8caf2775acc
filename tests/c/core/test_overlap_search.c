/* The search for overlaps, against marking every byte. No address here is ever followed. */
#include <stdlib.h>
#include <string.h>

#include "core/overlap/footprint.h"
#include "core/overlap/overlap.h"
#include "support/refusal.h"
#include "support/rng.h"

enum { SPACE = 1 << 15, PAIRS = 60000, LISTS = 12000, LONGEST_LIST = 80 };

/* How often each byte was marked, by its address modulo SPACE. */
typedef struct marks {
  unsigned char counts[SPACE];
} marks;

/* Adds `amount` to each of the array's bytes, and returns whether any had a mark before. */
static bool mark(marks *all, const covey_array *array, int amount) {
  const int64_t size = covey_element_size(array), *s = array->strides;
  bool met = false;
  for (int64_t i = 0; i < array->lengths[0]; i++)
    for (int64_t j = 0; j < array->lengths[1]; j++)
      for (int64_t k = 0; k < array->lengths[2]; k++)
        for (int64_t byte = 0; byte < array->lengths[3] * size; byte++) {
          const int64_t element = i * s[0] + j * s[1] + k * s[2] + byte / size * s[3];
          const uint64_t offset = (uint64_t)(element * size + byte % size);
          unsigned char *count = &all->counts[((uintptr_t)array->data + offset) % SPACE];
          met |= *count != 0;
          *count = (unsigned char)(*count + amount);
        }
  return met;
}

static covey_array array_at(uint64_t address, covey_dtype dtype, const int64_t *lengths,
                            const int64_t *strides) {
  static const covey_names names = {"x", "y", "Y"};
  return (covey_array){&names,
                       (void *)(uintptr_t)address,
                       dtype,
                       3,
                       {lengths[0], lengths[1], lengths[2], 1},
                       {strides[0], strides[1], strides[2]},
                       .role = COVEY_WRITTEN};
}
#define ARRAY(address, lengths, strides) array_at(address, COVEY_F32, lengths, strides)
#define SIDES(...) ((const int64_t[]){__VA_ARGS__})

/* It keeps within 8,000 bytes of `centre`, so that no two addresses agree modulo SPACE. */
static covey_array draw_array(rng *r, uint64_t centre, int64_t factor) {
  const covey_dtype dtype = (covey_dtype)rng_between(r, COVEY_BF16, COVEY_F64);
  int64_t lengths[3], strides[3];
  for (int side = 0; side < 3; side++) {
    lengths[side] = rng_percent(r, 25) ? 1 : rng_between(r, 2, 6);
    strides[side] = rng_percent(r, 60) ? factor * rng_between(r, 1, 5) : rng_between(r, 1, 30);
    if (rng_percent(r, 30)) strides[side] *= -1;
  }
  const int64_t offset = rng_between(r, -40, 40) * covey_dtype_size(dtype);
  covey_array array = array_at(centre + (uint64_t)offset, dtype, lengths, strides);
  if (rng_percent(r, 10)) array.dtype = COVEY_DTYPE_DEFAULT; /* Booleans. */
  if (rng_percent(r, 70)) return array;
  const int64_t members = rng_between(r, 2, 3);
  return covey_stack_of(array, members, rng_between(r, 1, 90));
}

static covey_sharing between(const covey_array *a, const covey_array *b) {
  const covey_footprint first = covey_footprint_of(a), second = covey_footprint_of(b);
  return covey_sharing_between(&first, &second);
}

static void pairs(void) {
  static const uint64_t centres[] = {1 << 20, UINT64_C(1) << 63, 0 /* where addresses wrap */};
  static marks all;
  int within = 0, shared = 0, interleaved = 0;
  for (int seed = 0; seed < PAIRS; seed++) {
    rng r = {(uint64_t)seed};
    const uint64_t centre = RNG_PICK(&r, centres);
    const int64_t factor = rng_between(&r, 1, 6);
    covey_array both[] = {draw_array(&r, centre, factor), draw_array(&r, centre, factor)};
    both[1].role = COVEY_READ;
    if (rng_percent(&r, 10)) both[1].strides[1] = 0;
    const bool meets_itself = mark(&all, &both[0], 1), meets_other = mark(&all, &both[1], 0);
    mark(&all, &both[0], -1);
    CHECK_THAT(covey_sharing_within(&both[0]) == (meets_itself ? COVEY_SHARED : COVEY_APART) &&
                   between(&both[0], &both[1]) == (meets_other ? COVEY_SHARED : COVEY_APART) &&
                   covey_check_overlaps_among(both, 2) ==
                       (meets_itself || meets_other ? COVEY_INVALID_ARGUMENT : COVEY_OK),
               "seed %d", seed);
    within += meets_itself;
    shared += meets_other;
    interleaved +=
        !meets_other && covey_ranges_meet(covey_range_of(&both[0]), covey_range_of(&both[1]));
  }
  CHECK(within > PAIRS / 10 && shared > PAIRS / 10 && interleaved > PAIRS / 10);
}

static void large_arrays(void) {
  const int64_t rows = INT64_C(1) << 30, far = (INT64_C(1) << 58) - 1;
  const uint64_t base = UINT64_C(1) << 62;
  /* Every second row and every third, in columns that touch, and then in columns that share one. */
  const covey_array left = ARRAY(base, SIDES(1, rows, 100), SIDES(0, 2 * 201, 1));
  covey_array right = ARRAY(base + 4 * 100, SIDES(1, rows, 101), SIDES(0, 3 * 201, 1));
  CHECK(between(&left, &right) == COVEY_APART);
  right.data = (void *)(uintptr_t)(base + 4 * 99);
  CHECK(between(&left, &right) == COVEY_SHARED);

  /* The longest reach, on all six sides: only their far corners can meet. */
  const int64_t *corners = SIDES(2, 2, 2), *strides = SIDES(far, far - 2, far - 6);
  const uint64_t corner = base + 8 * (uint64_t)(3 * far - 8);
  const covey_array low = array_at(base, COVEY_F64, corners, strides);
  const covey_array high = array_at(corner, COVEY_F64, corners, strides);
  const covey_array higher = array_at(corner + 8, COVEY_F64, corners, strides);
  CHECK(between(&low, &high) == COVEY_SHARED && between(&high, &low) == COVEY_SHARED);
  CHECK(between(&low, &higher) == COVEY_APART && between(&higher, &low) == COVEY_APART);
  CHECK(covey_sharing_within(&low) == COVEY_APART);

  /* The hardest matrix of the greatest size: its strides first meet one step past its sides. */
  const int64_t side = 1 << 19;
  covey_array skewed = ARRAY(base, SIDES(1, side, side), SIDES(0, side, side + 1));
  CHECK(covey_sharing_within(&skewed) == COVEY_APART);
  skewed.strides[2] = side - 1;
  skewed.lengths[2] = side + 1;
  CHECK(covey_sharing_within(&skewed) == COVEY_SHARED);
}

static bool begins_in_python(const char *words) {
  return strncmp(covey_last_error_in(COVEY_LANGUAGE_PYTHON), words, strlen(words)) == 0;
}

static void tangled_strides_are_refused(void) {
  const int64_t length = 1 << 24, pitch = 1 << 26;
  const uint64_t base = UINT64_C(1) << 40;
  covey_array both[] = {ARRAY(base, SIDES(1, 1, length), SIDES(0, 0, pitch)),
                        ARRAY(base + 4, SIDES(1, 1, length), SIDES(0, 0, pitch + 1))};
  FAILS(covey_check_overlaps_among(both, 2), COVEY_UNSUPPORTED, "x may overlap x", "too long",
        "67108865");
  CHECK(begins_in_python("y may overlap y: the first is"));
}

/* Only the search can say "may overlap", and no tensor is large enough to make it give up. */
static void a_search_that_gave_up_is_told_in_pythons_names(void) {
  const int64_t length = 1 << 24, pitch = 1 << 26;
  const uint64_t base = UINT64_C(1) << 40;
  const covey_input tangled = {(void *)(uintptr_t)(base + 4), pitch + 1, 1};
  const covey_gemm_problem product = {.m = length,
                                      .n = 1,
                                      .k = 1,
                                      .alpha = 1,
                                      .a = tangled,
                                      .b = {(void *)64, 1, 1},
                                      .d = {(void *)(uintptr_t)base, pitch, 1}};
  const covey_gemm_problem list[] = {{0}, product};
  const covey_ragged_problem ragged = {.size = sizeof ragged, .whole = product, .groups = 1};
  const covey_gemm_options options = {.size = sizeof options, .dtype = COVEY_F32};
  covey_context *context = NULL;
  const char *kernels[2];
  int32_t parts;
  CHECK(covey_context_create(NULL, &context) == COVEY_OK);
  FAILS(covey_gemm_explain(context, &options, list, 2, kernels), COVEY_UNSUPPORTED,
        "problem 1: the output D may overlap A of problem 1: the first is");
  CHECK(begins_in_python("out[1] may overlap A[1]: the first is"));
  FAILS(covey_gemm_ragged_explain(context, &options, &ragged, kernels, &parts), COVEY_UNSUPPORTED,
        "problem 0: the output D may overlap A of problem 0: the first is");
  CHECK(begins_in_python("out may overlap a: the first is"));
  /* NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): a language of a later header */
  CHECK(strcmp(covey_last_error_in((covey_language)7), covey_last_error()) == 0);
  covey_context_destroy(context);
}

/* Mostly one cell of a grid, or a run of its own; now and then moved, or with other steps. */
static covey_input draw_cell(rng *r, int64_t cell, int64_t pitch, int mistakes) {
  const int64_t across = pitch / 2;
  int64_t at = cell / across * 2 * pitch + cell % across * 2, row_stride = pitch, col_stride = 1;
  if (pitch == 2) at = cell * 5; /* Dense matrices, with gaps. */
  if (rng_between(r, 0, 999) < mistakes) at += rng_between(r, -3, 3);
  if (rng_between(r, 0, 999) < mistakes)
    row_stride = rng_between(r, 1, 2) * rng_between(r, 1, pitch);
  if (rng_percent(r, 20)) at += row_stride, row_stride = -row_stride;
  const void *data = (void *)(uintptr_t)(SPACE + 4 * at);
  return rng_percent(r, 20) ? (covey_input){data, col_stride, row_stride}
                            : (covey_input){data, row_stride, col_stride};
}

static void draw_list(rng *r, covey_gemm_problem *problems, int64_t count) {
  const int64_t pitch = rng_percent(r, 40) ? 2 : rng_between(r, 4, 41);
  const int mistakes = (int)(300 / count);
  const bool inputs_between = rng_percent(r, 50), in_order = rng_percent(r, 50);
  for (int64_t index = 0; index < count; index++) {
    covey_gemm_problem p = {2, 2, 2, .alpha = !rng_percent(r, 5)};
    const covey_input d = draw_cell(r, inputs_between ? 2 * index : index, pitch, mistakes);
    covey_input *inputs[] = {&p.a, &p.b, &p.c, &p.bias};
    for (int at = 0; at < 4; at++) {
      const int64_t other = rng_between(r, 0, count - 1);
      if (at >= 2 && rng_percent(r, 60)) continue;
      *inputs[at] = draw_cell(r, inputs_between ? 2 * other + 1 : count + other, pitch, mistakes);
      if (at >= 2 && rng_percent(r, 30)) *inputs[at] = d;
    }
    p.d = (covey_output){(void *)d.data, d.row_stride, d.col_stride};
    p.beta = p.c.data && rng_percent(r, 80);
    if (rng_percent(r, 3)) p.m = 0;
    const int64_t place = in_order ? index : rng_between(r, 0, index);
    problems[index] = p;
    problems[index] = problems[place];
    problems[place] = p;
  }
}

static bool mark_matrix(marks *all, const covey_gemm_problem *p, covey_input matrix, int amount) {
  const covey_array array = ARRAY((uintptr_t)matrix.data, SIDES(1, p->m, 2),
                                  SIDES(0, matrix.row_stride, matrix.col_stride));
  return mark(all, &array, amount);
}

static bool list_overlaps(const covey_gemm_problem *problems, int64_t count) {
  marks all = {{0}};
  bool met = false;
  for (int pass = 0; pass < 2; pass++) {
    for (const covey_gemm_problem *p = problems; p < problems + count; p++) {
      const covey_input d = covey_input_of(p->d);
      if (pass == 0) {
        met |= mark_matrix(&all, p, d, 1);
        continue;
      }
      if (p->alpha != 0) met |= mark_matrix(&all, p, p->a, 0) || mark_matrix(&all, p, p->b, 0);
      if (p->beta != 0 && memcmp(&p->c, &d, sizeof d) != 0) met |= mark_matrix(&all, p, p->c, 0);
      if (p->bias.data && memcmp(&p->bias, &d, sizeof d) != 0)
        met |= mark_matrix(&all, p, p->bias, 0);
    }
  }
  return met;
}

/* Through the public call, so that all three stages take part. */
static void lists(void) {
  covey_context *context = NULL;
  REQUIRE_OK(covey_context_create(NULL, &context));
  const covey_gemm_options options = {.size = sizeof options, .dtype = COVEY_F32};
  int refused = 0;
  for (int seed = 0; seed < LISTS; seed++) {
    rng r = {(uint64_t)seed};
    covey_gemm_problem problems[LONGEST_LIST];
    const char *kernels[LONGEST_LIST];
    const int64_t count = rng_between(&r, 1, rng_percent(&r, 60) ? 6 : LONGEST_LIST);
    draw_list(&r, problems, count);
    const bool overlaps = list_overlaps(problems, count);
    CHECK_THAT(covey_gemm_explain(context, &options, problems, count, kernels) ==
                   (overlaps ? COVEY_INVALID_ARGUMENT : COVEY_OK),
               "seed %d", seed);
    refused += overlaps;
  }
  CHECK(refused > LISTS / 5 && refused < LISTS * 4 / 5);
  covey_context_destroy(context);
}

/* One matrix cut into blocks, which are outputs and inputs in turn. */
typedef struct grid {
  int64_t down, across, stray; /* The stray problem's input lies one element to the left. */
  int64_t *descriptions;
} grid;

static void describe_blocks(const void *call, int64_t problem, covey_array *arrays) {
  const grid *g = call;
  const int64_t block = problem * 7919 % (g->down * g->across), pitch = g->across * 16;
  const int64_t corner = (1 << 20) + block / g->across * 8 * pitch + block % g->across * 16;
  arrays[0] = ARRAY(4 * corner, SIDES(1, 8, 8), SIDES(0, pitch, 1));
  arrays[1] = ARRAY(4 * (corner + 8 - (problem == g->stray)), SIDES(1, 8, 8), SIDES(0, pitch, 1));
  arrays[1].role = COVEY_READ;
  ++*g->descriptions;
}

/* Each exact test describes two problems, which shows how many there are. */
static void blocks_are_not_compared_in_pairs(int64_t down, int64_t across) {
  int64_t descriptions = 0;
  grid g = {down, across, -1, &descriptions};
  const covey_call_arrays operands = {&g, down * across, 2, 1, describe_blocks, true};
  CHECK(covey_check_overlaps(&operands) == COVEY_OK);
  CHECK_THAT(descriptions <= 4 * operands.problems, "%" PRId64 " descriptions", descriptions);
  g.stray = 1234;
  FAILS(covey_check_overlaps(&operands), COVEY_INVALID_ARGUMENT,
        "problem 1234:", "of problem 1234");
}

int main(void) {
  pairs();
  large_arrays();
  tangled_strides_are_refused();
  a_search_that_gave_up_is_told_in_pythons_names();
  lists();
  blocks_are_not_compared_in_pairs(1, 4096);
  blocks_are_not_compared_in_pairs(4096, 1);
  blocks_are_not_compared_in_pairs(256, 256);
  return check_summary();
}
