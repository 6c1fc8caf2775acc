/* Finds an overlap exactly. The outputs, in order of address, are the leaves of a binary tree whose
 * nodes bound what lies under them. Only arrays whose bounds meet get the exact test, so many
 * blocks of one matrix are not compared pair by pair. */
#include "core/overlap/footprint.h"
#include "core/overlap/overlap.h"
#include "core/workspace.h"

/* Bytes of `range` that lie at most `reach` after `start`, give or take multiples of `pitch`: in a
 * matrix, some rows and some columns. A pitch of 0 means a single run. */
typedef struct bounds {
  covey_range range;
  uint64_t pitch, start, reach;
} bounds;

typedef struct member {
  bounds bounds;
  int64_t number; /* Its problem times COVEY_MOST_OPERANDS, plus its place there. */
} member;

/* The outputs from `first` up to `end`. */
typedef struct node {
  size_t first, end;
} node;

typedef struct tree {
  const covey_call_arrays *operands;
  member *outputs;
  bounds *inner; /* Of each node that has children, at its middle. */
} tree;

static bounds all_of(covey_range range) { return (bounds){range, 1, range.first, 0}; }

static bounds bounds_of_array(const covey_array *array) {
  const covey_range range = covey_range_of(array);
  const bool wraps = range.last - range.first == UINT64_MAX;
  if (wraps) return all_of(range);
  const covey_footprint bytes = covey_footprint_of(array);
  if (bytes.count == 1) return (bounds){range, 0, range.first, range.last - range.first};
  return (bounds){range, bytes.terms[bytes.count - 1].stride, range.first,
                  covey_reach_of(bytes.terms, bytes.count - 1)};
}

/* How far on from `from` the next byte lies that is whole pitches from `to`. */
static uint64_t distance(uint64_t from, uint64_t to, uint64_t pitch) {
  return to >= from ? (to - from) % pitch : pitch - 1 - (from - to - 1) % pitch;
}

static bool bounds_meet(const bounds *a, const bounds *b) {
  if (!covey_ranges_meet(a->range, b->range)) return false;
  const uint64_t pitch = covey_gcd(a->pitch, b->pitch);
  if (pitch <= 1) return true;
  const uint64_t a_to_b = distance(a->start, b->start, pitch);
  return a_to_b <= a->reach || pitch - a_to_b <= b->reach;
}

static uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

static bounds bounds_around(const bounds *a, const bounds *b) {
  const covey_range range = covey_range_around(a->range, b->range);
  const uint64_t pitch = covey_gcd(a->pitch, b->pitch);
  if (pitch == 0) return (bounds){range, 0, range.first, range.last - range.first};
  if (a->reach >= pitch || b->reach >= pitch) return all_of(range);
  const uint64_t a_to_b = distance(a->start, b->start, pitch);
  const uint64_t from_a = larger(a->reach, a_to_b + b->reach);
  const uint64_t from_b = larger(b->reach, pitch - a_to_b + a->reach);
  return from_a <= from_b ? (bounds){range, pitch, a->start, from_a}
                          : (bounds){range, pitch, b->start, from_b};
}

static bool is_leaf(node n) { return n.end - n.first == 1; }
static size_t middle_of(node n) { return n.first + (n.end - n.first) / 2; }
static node left_of(node n) { return (node){n.first, middle_of(n)}; }
static node right_of(node n) { return (node){middle_of(n), n.end}; }

static const bounds *bounds_of(const tree *t, node n) {
  return is_leaf(n) ? &t->outputs[n.first].bounds : &t->inner[middle_of(n)];
}

static covey_array array_numbered(const covey_call_arrays *operands, int64_t number) {
  covey_array arrays[COVEY_MOST_OPERANDS];
  operands->describe(operands->call, number / COVEY_MOST_OPERANDS, arrays);
  return arrays[number % COVEY_MOST_OPERANDS];
}

/* A problem's number as messages take it. */
static int64_t index_of(const covey_call_arrays *operands, int64_t problem) {
  return operands->is_list ? problem : COVEY_NOT_IN_A_LIST;
}

#define TOO_TANGLED ". Such strides take too long to check; use an output of its own"

static covey_status check_alone(int64_t index, const covey_array *output) {
  const covey_sharing found = covey_sharing_within(output);
  if (found == COVEY_APART) return COVEY_OK;
  const bool sure = found == COVEY_SHARED;
  return COVEY_FAIL_IN(
      language, sure ? COVEY_INVALID_ARGUMENT : COVEY_UNSUPPORTED, "%s %s itself: it is %s%s",
      covey_subject(language, index, "the output ", output).text, sure ? "overlaps" : "may overlap",
      covey_layout_of(output).text, sure ? "" : TOO_TANGLED);
}

static covey_status check_pair(const covey_call_arrays *operands, int64_t output_number,
                               int64_t other_number) {
  const covey_array output = array_numbered(operands, output_number);
  const covey_array other = array_numbered(operands, other_number);
  /* Of two outputs, the later is the one to blame. */
  if (other.role == COVEY_WRITTEN && other_number > output_number)
    return check_pair(operands, other_number, output_number);
  const covey_footprint written = covey_footprint_of(&output), met = covey_footprint_of(&other);
  const covey_sharing found = covey_sharing_between(&written, &met);
  if (found == COVEY_APART) return COVEY_OK;
  const bool sure = found == COVEY_SHARED;
  const int64_t index = index_of(operands, output_number / COVEY_MOST_OPERANDS);
  const int64_t other_index = index_of(operands, other_number / COVEY_MOST_OPERANDS);
  return COVEY_FAIL_IN(
      language, sure ? COVEY_INVALID_ARGUMENT : COVEY_UNSUPPORTED,
      "%s %s %s: the first is %s, the second %s%s",
      covey_subject(language, index, "the output ", &output).text,
      sure ? "overlaps" : "may overlap", covey_object(language, other_index, &other).text,
      covey_layout_of(&output).text, covey_layout_of(&other).text, sure ? "" : TOO_TANGLED);
}

static covey_status check_against(const tree *t, node n, const member *other) {
  if (!bounds_meet(bounds_of(t, n), &other->bounds)) return COVEY_OK;
  if (is_leaf(n)) return check_pair(t->operands, t->outputs[n.first].number, other->number);
  COVEY_TRY(check_against(t, left_of(n), other));
  return check_against(t, right_of(n), other);
}

/* The two nodes take turns at being split. */
static covey_status check_between(const tree *t, node a, node b) {
  if (is_leaf(a)) return check_against(t, b, &t->outputs[a.first]);
  if (!bounds_meet(bounds_of(t, a), bounds_of(t, b))) return COVEY_OK;
  COVEY_TRY(check_between(t, b, left_of(a)));
  return check_between(t, b, right_of(a));
}

/* Sets the bounds under `n`, and checks its outputs against each other. */
static covey_status build(const tree *t, node n) {
  if (is_leaf(n)) return COVEY_OK;
  COVEY_TRY(build(t, left_of(n)));
  COVEY_TRY(build(t, right_of(n)));
  t->inner[middle_of(n)] = bounds_around(bounds_of(t, left_of(n)), bounds_of(t, right_of(n)));
  return check_between(t, left_of(n), right_of(n));
}

static int by_address(const void *left, const void *right) {
  const member *a = left, *b = right;
  if (a->bounds.start != b->bounds.start) return a->bounds.start < b->bounds.start ? -1 : 1;
  return (a->number > b->number) - (a->number < b->number);
}

static covey_status collect_outputs(const tree *t, size_t *count) {
  const covey_call_arrays *operands = t->operands;
  bool in_order = true;
  for (int64_t problem = 0; problem < operands->problems; ++problem) {
    covey_array arrays[COVEY_MOST_OPERANDS];
    operands->describe(operands->call, problem, arrays);
    for (int at = 0; at < operands->per_problem; ++at) {
      if (arrays[at].role != COVEY_WRITTEN || covey_array_is_empty(&arrays[at])) continue;
      COVEY_TRY(check_alone(index_of(operands, problem), &arrays[at]));
      member *output = &t->outputs[(*count)++];
      *output = (member){bounds_of_array(&arrays[at]), problem * COVEY_MOST_OPERANDS + at};
      in_order &= output == t->outputs || by_address(output - 1, output) < 0;
    }
  }
  if (!in_order) qsort(t->outputs, *count, sizeof *t->outputs, by_address);
  return COVEY_OK;
}

static covey_status check_inputs(const tree *t, node root) {
  const covey_call_arrays *operands = t->operands;
  const covey_range written = bounds_of(t, root)->range;
  for (int64_t problem = 0; problem < operands->problems; ++problem) {
    covey_array arrays[COVEY_MOST_OPERANDS];
    operands->describe(operands->call, problem, arrays);
    for (int at = 0; at < operands->per_problem; ++at) {
      if (arrays[at].role != COVEY_READ || covey_array_is_empty(&arrays[at])) continue;
      if (!covey_ranges_meet(covey_range_of(&arrays[at]), written)) continue;
      const member input = {bounds_of_array(&arrays[at]), problem * COVEY_MOST_OPERANDS + at};
      COVEY_TRY(check_against(t, root, &input));
    }
  }
  return COVEY_OK;
}

static covey_status check_all(const tree *t) {
  node root = {0, 0};
  COVEY_TRY(collect_outputs(t, &root.end));
  if (root.end == 0) return COVEY_OK;
  COVEY_TRY(build(t, root));
  return check_inputs(t, root);
}

covey_status covey_search_overlaps(const covey_call_arrays *operands) {
  const size_t most = (size_t)operands->problems * (size_t)operands->most_outputs;
  covey_workspace workspace;
  COVEY_TRY(covey_workspace_acquire(&workspace, most, sizeof(member) + sizeof(bounds)));
  member *outputs = workspace.data;
  const covey_status status = check_all(&(tree){operands, outputs, (bounds *)(outputs + most)});
  covey_workspace_release(&workspace);
  return status;
}
