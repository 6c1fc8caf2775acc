#include "support/ragged/call.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/check.h"

enum { MOST_BYTES_REPEATED = 16 << 20, MOST_OFFSETS_SHOWN = 16 };

ragged_call ragged_create(arena *memory, covey_dtype dtype, covey_cut cut, int64_t groups) {
  return (ragged_call){.cut = cut,
                       .groups = groups,
                       .nan_group = -1,
                       .offsets = must_allocate((size_t)groups, sizeof(int64_t)),
                       .pieces = gemm_list_create(memory, dtype, groups + 1)};
}

void ragged_free(ragged_call *call) {
  free(call->offsets);
  gemm_list_free(&call->pieces);
}

static int64_t cut_length(const ragged_call *call) {
  const product *p = &call->whole;
  return call->cut == COVEY_CUT_M ? p->m : call->cut == COVEY_CUT_N ? p->n : p->k;
}

static bool cuts_output(const ragged_call *call) {
  return call->cut == COVEY_CUT_M || call->cut == COVEY_CUT_N;
}

/* Group g's part of a matrix whose rows, columns or neither run along the cut. A matrix that all
 * groups share is filled through the first alone. */
static matrix part_of(matrix x, int64_t stride, int64_t g, bool rows_cut, bool cols_cut,
                      int64_t first, int64_t end) {
  int64_t step = rows_cut ? x.row_stride : cols_cut ? x.col_stride : 0;
  x.origin += (g * stride + first * step) * facts_of(x.dtype)->size;
  if (rows_cut) x.rows = end - first;
  if (cols_cut) x.cols = end - first;
  if (!rows_cut && !cols_cut && stride == 0 && g > 0) x.values = VALUES_PADDING;
  return x;
}

static product piece_of(const ragged_call *call, int64_t g, int64_t first, int64_t end) {
  const covey_group_strides *by = &call->strides;
  bool m = call->cut == COVEY_CUT_M, n = call->cut == COVEY_CUT_N, k = call->cut == COVEY_CUT_K;
  product p = call->whole;
  if (m) p.m = end - first;
  if (n) p.n = end - first;
  if (k) p.k = end - first;
  p.a = part_of(p.a, by->a, g, m, k, first, end);
  p.b = part_of(p.b, by->b, g, k, n, first, end);
  p.c = part_of(p.c, by->c, g, m, n, first, end);
  p.bias = part_of(p.bias, by->bias, g, m, n, first, end);
  p.d = part_of(p.d, by->d, g, m, n, first, end);
  p.corner = (weight_place){g, k ? first : 0, n ? first : 0};
  p.a_corner = (weight_place){g, m ? first : 0, k ? first : 0};
  p.quantized_a.values = p.weights.values = WEIGHTS_PADDING; /* They are filled as a whole. */

  bool is_past = g == call->groups;
  if (is_past) {
    p.k = 0;
    p.a = p.b = p.bias = (matrix){0};
  }
  if (g == call->nan_group && (m || k || by->a != 0)) p.a.values = VALUES_PADDING;
  if (g == call->nan_group && (n || k || by->b != 0)) p.b.values = VALUES_PADDING;
  bool c_is_d = matrix_exists(&p.c) && p.c.buffer == p.d.buffer;
  bool is_idle = is_past || (k && first == end);
  /* As no piece's output, it must keep its very bits. */
  if (is_idle && c_is_d && p.beta == 1 && !matrix_exists(&p.bias)) return (product){0};
  return p;
}

static void cut_into_pieces(ragged_call *call) {
  int64_t first = 0, length = cut_length(call);
  for (int64_t g = 0; g < call->groups; g++) {
    int64_t stated = call->offsets[g];
    int64_t end = stated < first ? first : stated > length ? length : stated;
    call->has_bad_offsets |= end != stated;
    call->pieces.products[g] = piece_of(call, g, first, end);
    first = end;
  }
  if (cuts_output(call))
    call->pieces.products[call->groups] = piece_of(call, call->groups, first, length);
}

void ragged_commit(ragged_call *call) {
  arena *memory = call->pieces.memory;
  int64_t width = call->offset_type == COVEY_INT64 ? 8 : 4;
  /* The offsets start one element in, so that they are aligned no better than they must be. */
  call->offsets_buffer = arena_reserve(memory, (call->groups + 1) * width, "offsets", 0);
  arena_commit(memory);
  const arena_buffer *buffer = &memory->buffers[call->offsets_buffer];
  for (int64_t g = 0; g < call->groups; g++) /* The low half of a number comes first. */
    memcpy(memory->before + buffer->start + (g + 1) * width, &call->offsets[g], (size_t)width);
  const product *p = &call->whole;
  call->problem = (covey_ragged_problem){
      .size = sizeof call->problem,
      .whole = product_record(p, memory),
      .group_strides = call->strides,
      .groups = call->groups,
      .offsets = call->cut == COVEY_CUT_NONE ? NULL : buffer->on_device + width,
      .offset_type = call->offset_type,
      .cut = call->cut};
  if (p->weights.element) {
    call->pieces.b_quantization[0] = quantized_record(&p->weights, memory);
    call->pieces.options.b_quantization = call->pieces.b_quantization;
  }
  if (p->quantized_a.element) {
    call->pieces.a_quantization[0] = quantized_record(&p->quantized_a, memory);
    call->pieces.options.a_quantization = call->pieces.a_quantization;
  }
  cut_into_pieces(call);
}

void ragged_explain(ragged_call *call) {
  if (covey_gemm_ragged_explain(call->pieces.memory->device->context, &call->pieces.options,
                                &call->problem, &call->kernel, &call->split_k) != COVEY_OK)
    call->kernel = "refused";
  for (int64_t g = 0; g < call->pieces.count; g++) call->pieces.kernels[g] = call->kernel;
}

covey_status ragged_launch(const ragged_call *call) {
  const device *on = call->pieces.memory->device;
  return covey_gemm_ragged(on->context, &call->pieces.options, &call->problem, on->stream);
}

/* Null, or what went wrong. */
static const char *run_into(const ragged_call *call, char *image) {
  const arena *memory = call->pieces.memory;
  const device *on = memory->device;
  if (ragged_launch(call) != COVEY_OK) return covey_last_error();
  device_finish(on);
  arena_download(memory, image);
  covey_status status = covey_check_errors(on->context, on->stream);
  if (!call->has_bad_offsets || call->whole.m == 0 || call->whole.n == 0)
    return status == COVEY_OK ? NULL : covey_last_error();
  if (status != COVEY_INVALID_ARGUMENT) return "the bad offsets were not reported";
  if (!strstr(covey_last_error(), "offset")) return covey_last_error();
  return covey_check_errors(on->context, on->stream) == COVEY_OK ? NULL : "reported twice";
}

/* After bad offsets. Null, or what is wrong. */
static const char *judge_spoiled(const ragged_call *call) {
  const arena *memory = call->pieces.memory;
  const product *p = &call->whole;
  bool accumulates = p->beta != 0 && matrix_exists(&p->c) && p->c.buffer == p->d.buffer;
  for (int64_t g = 0; !accumulates && g < (cuts_output(call) ? 1 : call->groups); g++) {
    matrix d = part_of(p->d, call->strides.d, g, false, false, 0, 0);
    if (!matrix_undo_spoiled(&d, memory)) return "not all of D is NaN";
  }
  return arena_compare(memory, memory->before, memory->after, "stray writes")
             ? "bad offsets changed bytes that should stay"
             : NULL;
}

static bool verify(const ragged_call *call, char verdict[VERDICT_BYTES]) {
  if (!call->has_bad_offsets)
    return gemm_list_verify_briefly(&call->pieces, "group", verdict, VERDICT_BYTES);
  const char *complaint = judge_spoiled(call);
  if (complaint) snprintf(verdict, VERDICT_BYTES, "%s", complaint);
  return !complaint;
}

/* What lies past the last offset is NaN. */
static void fill_quantized_a(const ragged_call *call) {
  const quantized *a = &call->whole.quantized_a;
  const arena *memory = call->pieces.memory;
  if (!a->element) return;
  quantized_fill(a, memory);
  if (call->nan_group >= 0) quantized_spoil_group(a, memory, call->nan_group);
  if (call->groups == 0 || call->has_bad_offsets) return;
  const int64_t end = call->offsets[call->groups - 1];
  if (call->cut == COVEY_CUT_M) quantized_spoil_from(a, memory, end, 0);
  if (call->cut == COVEY_CUT_K) quantized_spoil_from(a, memory, 0, end);
}

bool ragged_try(const ragged_call *call, char verdict[VERDICT_BYTES]) {
  const arena *memory = call->pieces.memory;
  gemm_list_fill(&call->pieces);
  fill_quantized_a(call);
  quantized_fill(&call->whole.weights, memory);
  if (call->nan_group >= 0) quantized_spoil_group(&call->whole.weights, memory, call->nan_group);
  arena_upload(memory);
  const char *complaint = run_into(call, memory->after);
  if (!complaint && memory->bytes <= MOST_BYTES_REPEATED) {
    arena_restore(memory);
    complaint = run_into(call, memory->repeat);
    if (!complaint && !arena_equal(memory, memory->after, memory->repeat))
      complaint = "a second run gave other bits";
    /* A wrong element says more than a difference does. */
    if (!verify(call, verdict)) return false;
  } else if (!complaint) {
    return verify(call, verdict);
  }
  if (complaint) snprintf(verdict, VERDICT_BYTES, "%s", complaint);
  return !complaint;
}

static int64_t busy_groups(const ragged_call *call) {
  if (call->has_bad_offsets) return 0;
  int64_t busy = 0;
  for (const product *p = call->pieces.products; p < call->pieces.products + call->groups; p++)
    busy += p->m > 0 && p->n > 0 && p->k > 0;
  return busy;
}

void ragged_try_in_series(series *s, ragged_call call, const char *kind) {
  char description[DESCRIPTION_BYTES], verdict[VERDICT_BYTES] = "";
  call.pieces.options.allow_tf32 = s->sums->allow_tf32;
  ragged_explain(&call);
  ragged_describe(&call, description);
  if (series_begin(s, call.kernel, cut_names[call.cut], call.split_k, description))
    series_end(s, kind, busy_groups(&call), ragged_try(&call, verdict) ? NULL : verdict);
  ragged_free(&call);
}

/* As in "A bf16 (64,1)+4096 @2": strides, group stride, and bytes past a multiple of 16. */
static void describe_matrix(FILE *line, const char *role, const matrix *x, int64_t stride) {
  if (!matrix_exists(x)) return;
  fprintf(line, "; %s %s (%" PRId64 ",%" PRId64 ")%+" PRId64 " @%" PRId64, role,
          facts_of(x->dtype)->name, x->row_stride, x->col_stride, stride, x->origin % 16);
}

static void describe_factor(FILE *line, const char *role, const matrix *plain, const quantized *x,
                            int64_t stride) {
  if (x->element) {
    fprintf(line, "; %s ", role);
    quantized_describe(x, line);
  } else {
    describe_matrix(line, role, plain, stride);
  }
}

void ragged_describe(const ragged_call *call, char text[DESCRIPTION_BYTES]) {
  const product *p = &call->whole;
  FILE *line = fmemopen(text, DESCRIPTION_BYTES, "w");
  if (!line) give_up("fmemopen failed");
  fprintf(line,
          "%s split_k %d; cut %s, mnk %" PRId64 "x%" PRId64 "x%" PRId64
          ", alpha %g, beta %g, %s; %" PRId64 " groups",
          call->kernel ? call->kernel : "?", call->split_k, cut_names[call->cut], p->m, p->n, p->k,
          p->alpha, p->beta, p->exact ? "integers" : "reals", call->groups);
  if (call->nan_group >= 0) fprintf(line, " (%" PRId64 " is NaN)", call->nan_group);
  if (call->cut != COVEY_CUT_NONE) {
    fprintf(line, ", %s%s ends", call->has_bad_offsets ? "bad " : "",
            call->offset_type == COVEY_INT64 ? "i64" : "i32");
    for (int64_t g = 0; g < call->groups; g++) {
      bool is_shown = g < MOST_OFFSETS_SHOWN || g == call->groups - 1;
      if (is_shown) fprintf(line, " %" PRId64, call->offsets[g]);
      if (!is_shown && g == MOST_OFFSETS_SHOWN) fprintf(line, " ..");
    }
  }
  describe_factor(line, "A", &p->a, &p->quantized_a, call->strides.a);
  describe_factor(line, "B", &p->b, &p->weights, call->strides.b);
  describe_matrix(line, p->c.buffer == p->d.buffer ? "C=D" : "C", &p->c, call->strides.c);
  describe_matrix(line, "bias", &p->bias, call->strides.bias);
  describe_matrix(line, "D", &p->d, call->strides.d);
  fclose(line);
}
