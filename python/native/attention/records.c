#include "native/attention/records.h"

#include "native/attention/pages.h"
#include "native/attention/scores.h"

/* ---- Queries, keys, values and out ----------------------------------------------------------- */

/* In a batch, leaves reader->x[which] with its tokens before its heads. */
ROW_FUNCTION bool read_tensor(const attention_call *call, operand_reader *reader, int which,
                              PyObject *tensor) {
  if (!operand_read(reader, table, which, tensor)) return false;
  matrix *x = &reader->x[which];
  if (call->heads_first && x->ndim == 4) {
    *x = matrix_rows_first(*x);
    reader->given_rows_first |= 1U << which;
  }
  return true;
}

ROW_FUNCTION bool check_rank(const attention_call *call, const operand_reader *reader, int which) {
  const bool has_pages =
      call->is_paged && (which == COVEY_ATTENTION_K || which == COVEY_ATTENTION_V);
  if (call->form != FORM_BATCHED && !has_pages) return operand_check_rank(reader, table, which);
  if (reader->x[which].ndim == 4) return true;
  PyErr_Format(PyExc_ValueError, "%s must be 4-D, [%s, %s, dim], not %d-D",
               operand_name(reader, table, which).text, has_pages ? "pages" : "batch",
               call->heads_first ? "heads, tokens" : "tokens, heads", reader->x[which].ndim);
  return false;
}

ROW_FUNCTION bool read_operand(const attention_call *call, operand_reader *reader, int which,
                               PyObject *tensor) {
  return read_tensor(call, reader, which, tensor) && check_rank(call, reader, which) &&
         operand_match_dtype(reader, table, which);
}

/* What the table cannot say. q and v have all the sides between them. */
ROW_FUNCTION bool check_sides(const operand_reader *reader) {
  static const covey_side_row rows = {.limit = COVEY_MAX_ROWS,
                                      .limit_words = "for tokens times heads"};
  const int64_t *sides = reader->sides;
  if (!heads_divide(sides[COVEY_SIDE_HEADS], sides[COVEY_SIDE_KV_HEADS]))
    return FAIL(operand_refuse_shapes(reader, table, "the KV heads must divide the query heads",
                                      COVEY_ATTENTION_Q, COVEY_ATTENTION_K));
  return operand_check_limits(reader, table, COVEY_ATTENTION_Q) &&
         operand_check_limits(reader, table, COVEY_ATTENTION_V) &&
         (sides[COVEY_SIDE_QUERIES] * sides[COVEY_SIDE_HEADS] <= rows.limit ||
          FAIL(operand_refuse_limit(reader, table, COVEY_ATTENTION_Q, &rows)));
}

ROW_FUNCTION bool match_members(const operand_reader *reader, int which) {
  return !sides_differ(reader->x[which].members, reader->sides[COVEY_SIDE_MEMBERS]) ||
         FAIL(operand_refuse_shapes(reader, table, table->sides[COVEY_SIDE_MEMBERS].mismatch,
                                    COVEY_ATTENTION_Q, which));
}

static bool fill_members(const attention_call *call, operand_reader *reader) {
  static const covey_side_row rows = {.limit = COVEY_MAX_ROWS,
                                      .limit_words = "for batch times tokens times heads"};
  const covey_side_row *side = &table->sides[COVEY_SIDE_MEMBERS];
  const matrix *q = &reader->x[COVEY_ATTENTION_Q];
  call->batch->members = reader->sides[COVEY_SIDE_MEMBERS] = q->members;
  if (q->members > side->limit)
    return FAIL(operand_refuse_limit(reader, table, COVEY_ATTENTION_Q, side));
  if (q->members > 1 && q->groups * q->rows > rows.limit / q->members)
    return FAIL(operand_refuse_limit(reader, table, COVEY_ATTENTION_Q, &rows));
  return match_members(reader, COVEY_ATTENTION_K) && match_members(reader, COVEY_ATTENTION_V);
}

static bool fill_inputs(const attention_call *call, operand_reader *reader, Py_ssize_t i) {
  COVEY_UNROLLED for (int which = COVEY_ATTENTION_Q; which <= COVEY_ATTENTION_V; which++) {
    if (!read_operand(call, reader, which, tensor_of(call, i, which))) return false;
  }
  operands_forget_sides(reader);
  COVEY_UNROLLED for (int which = COVEY_ATTENTION_Q; which <= COVEY_ATTENTION_V; which++) {
    if (!operand_match_sides(reader, table, which)) return false;
  }
  if (!check_sides(reader) || (call->form == FORM_BATCHED && !fill_members(call, reader)))
    return false;
  const int64_t *sides = reader->sides;
  call->problems[i] = (covey_attention_problem){.queries = sides[COVEY_SIDE_QUERIES],
                                                .keys = sides[COVEY_SIDE_KEYS],
                                                .heads = sides[COVEY_SIDE_HEADS],
                                                .kv_heads = sides[COVEY_SIDE_KV_HEADS],
                                                .dim = sides[COVEY_SIDE_DIM],
                                                .v_dim = sides[COVEY_SIDE_V_DIM]};
  COVEY_UNROLLED for (int which = COVEY_ATTENTION_Q; which <= COVEY_ATTENTION_V; which++) {
    store(call, which, &reader->x[which], i);
  }
  return true;
}

static bool fill_out(const attention_call *call, operand_reader *reader, Py_ssize_t i) {
  PyObject *tensor = tensor_of(call, i, COVEY_ATTENTION_OUT);
  if (!tensor) return true;
  if (!read_operand(call, reader, COVEY_ATTENTION_OUT, tensor) ||
      !operand_check_result(reader, table, COVEY_ATTENTION_OUT, "the result") ||
      (call->form == FORM_BATCHED && !match_members(reader, COVEY_ATTENTION_OUT)))
    return false;
  store(call, COVEY_ATTENTION_OUT, &reader->x[COVEY_ATTENTION_OUT], i);
  return true;
}

/* ---- Packed batches -------------------------------------------------------------------------- */

/* cu_q says how many sequences there are. */
static bool count_sequences(operand_reader *reader) {
  const int64_t offsets = reader->x[COVEY_ATTENTION_Q_OFFSETS].columns;
  reader->sides[COVEY_SIDE_OFFSETS] = offsets;
  reader->sides[COVEY_SIDE_SEQUENCES] = offsets == UNKNOWN_SIDE ? UNKNOWN_SIDE : offsets - 1;
  if (offsets == 0)
    PyErr_SetString(PyExc_ValueError,
                    "cu_q is empty; it needs one entry more than there are sequences");
  return offsets != 0;
}

ROW_FUNCTION bool check_length(const operand_reader *reader, int which) {
  const covey_operand_row *row = &table->operands[which];
  const long long length = operand_length(&reader->x[which], row, 0);
  const long long wanted = reader->sides[row->sides[0]];
  if (!sides_differ(length, wanted)) return true;
  PyErr_Format(PyExc_ValueError, "%s has length %lld, but cu_q's %lld sequences need %lld",
               row->names.python, length, (long long)reader->sides[COVEY_SIDE_SEQUENCES], wanted);
  return false;
}

/* The sides of k and v have been matched as those of one page. */
static bool fill_pages(const attention_call *call, operand_reader *reader) {
  const matrix *k = &reader->x[COVEY_ATTENTION_K], *v = &reader->x[COVEY_ATTENTION_V];
  covey_varlen_problem *packed = call->packed;
  if (sides_differ(k->members, v->members))
    return FAIL(operand_refuse_shapes(reader, table, table->sides[COVEY_SIDE_PAGES].mismatch,
                                      COVEY_ATTENTION_K, COVEY_ATTENTION_V));
  packed->whole.keys = 0;
  return pages_describe(k, v, "k", &packed->pages) &&
         pages_read_table(reader->tensors, call->given[COVEY_ATTENTION_PAGE_TABLE], "page_table", 2,
                          packed->sequences, &packed->pages);
}

static bool fill_packing(const attention_call *call, operand_reader *reader) {
  COVEY_UNROLLED for (int which = COVEY_ATTENTION_Q_OFFSETS; which <= COVEY_ATTENTION_FIRST_SLOTS;
                      which++) {
    if (!call->given[which]) continue;
    if (!operand_read(reader, table, which, call->given[which]) ||
        !(which == COVEY_ATTENTION_Q_OFFSETS ? count_sequences(reader)
                                             : check_length(reader, which)))
      return false;
    operand_store(reader, table, which, call->packed);
  }
  call->packed->sequences = reader->sides[COVEY_SIDE_SEQUENCES];
  return !call->is_paged || fill_pages(call, reader);
}

/* ---- Results --------------------------------------------------------------------------------- */

/* That of a new contiguous tensor. */
ROW_FUNCTION matrix layout_of(const attention_call *call, const operand_reader *reader, int which) {
  matrix layout = operand_layout(reader, table, which);
  if (call->form != FORM_BATCHED) return layout;
  if (layout.ndim++ == 2) {
    layout.groups = call->batch->members;
  } else {
    layout.members = call->batch->members;
    layout.member_stride = (layout.groups ? layout.groups : 1) * layout.group_stride;
  }
  return layout;
}

/* Moves the side with that stride outside the members. */
static void put_outside_members(matrix *layout, int64_t *stride) {
  if (*stride < layout->member_stride) layout->member_stride = *stride;
  *stride *= layout->members;
}

/* A batch's tensor lies in memory as its model does. A new array is contiguous. */
static void follow_model(const attention_call *call, const matrix *model, matrix *layout) {
  const bool is_array = call->tensors.reads_arrays;
  if (is_array ? call->heads_first : model->group_stride <= model->row_stride) {
    layout->group_stride = layout->row_stride;
    layout->row_stride *= layout->groups ? layout->groups : 1;
  }
  if (is_array || model->members < 2 || model->member_stride == 0) return;
  if (model->groups > 1 && model->group_stride > model->member_stride)
    put_outside_members(layout, &layout->group_stride);
  if (model->rows > 1 && model->row_stride > model->member_stride)
    put_outside_members(layout, &layout->row_stride);
}

ROW_FUNCTION void lay_out_results(const attention_call *call, const operand_reader *reader,
                                  Py_ssize_t i, int pass) {
  COVEY_UNROLLED for (int at = 0; at < MOST_RESULTS; at++) {
    matrix *layout = &call->layouts[at * call->count + i];
    if (pass == COVEY_IS_FORWARD && at > 0 && !call->returns_lse) break;
    *layout = layout_of(call, reader, result_of(pass, at));
    if (layout->ndim == 4) follow_model(call, &reader->x[COVEY_ATTENTION_Q + at], layout);
  }
}

/* ---- The backward pass ----------------------------------------------------------------------- */

/* For what covey's own Python code passes. */
ROW_FUNCTION bool check_saved(const attention_call *call, const operand_reader *reader, int which) {
  matrix like = layout_of(call, reader, which);
  const matrix *x = &reader->x[which];
  if (x->ndim == like.ndim && !shapes_differ(x, &like) && x->members == like.members &&
      x->dtype == like.dtype)
    return true;
  if (call->heads_first && like.ndim == 4) like = matrix_rows_first(like);
  PyErr_Format(x->dtype == like.dtype ? PyExc_ValueError : PyExc_TypeError,
               "%s must have shape %s and dtype %S", operand_name(reader, table, which).text,
               shape_of(&like).text, PyTuple_GetItem(reader->tensors->dtypes, like.dtype));
  return false;
}

enum { FAST_ALIGNMENT = 16 }; /* Bytes. */

static bool steps_aligned(int64_t length, int64_t stride_bytes) {
  return length == 1 || (stride_bytes > 0 && stride_bytes % FAST_ALIGNMENT == 0);
}

/* Whether a contiguous copy could get a faster kernel. A sum's gradient, say, is broadcast. */
static bool gains_from_a_copy(const matrix *x) {
  const int64_t size = covey_dtype_size(x->dtype);
  if (x->groups == 0 || x->rows == 0 || x->columns == 0 || x->members == 0) return false;
  if (x->columns > 1 && x->col_stride != 1) return true;
  if (x->columns * size % FAST_ALIGNMENT != 0) return false;
  return (uintptr_t)x->data % FAST_ALIGNMENT != 0 ||
         !steps_aligned(x->members, x->member_stride * size) ||
         !steps_aligned(x->groups, x->group_stride * size) ||
         !steps_aligned(x->rows, x->row_stride * size);
}

ROW_FUNCTION bool wants_copy(int which, const matrix *x) {
  if (which == COVEY_ATTENTION_D_OUT) return gains_from_a_copy(x);
  return table->operands[which].is_dense && x->columns > 0 &&
         ((x->columns > 1 && x->col_stride != 1) || (x->rows > 1 && x->row_stride != x->columns));
}

static bool fill_backward(const attention_call *call, operand_reader *reader, Py_ssize_t i) {
  static const int saved[] = {COVEY_ATTENTION_LSE, COVEY_ATTENTION_REMAINDER, COVEY_ATTENTION_D_OUT,
                              COVEY_ATTENTION_D_LSE};
  call->gradients[i] = (covey_attention_gradients){0};
  COVEY_UNROLLED for (size_t at = 0; at < sizeof saved / sizeof *saved; at++) {
    const int which = saved[at];
    PyObject *tensor = tensor_of(call, i, which);
    if (!tensor) continue;
    matrix *x = &reader->x[which];
    if (!read_tensor(call, reader, which, tensor) || !check_saved(call, reader, which))
      return false;
    if (wants_copy(which, x)) {
      if (!tensor_read_copy(reader->tensors, tensor, table->operands[which].names.python,
                            reader->index, x))
        return false;
      if (reader->given_rows_first >> which & 1) *x = matrix_rows_first(*x);
    }
    store(call, which, x, i);
  }
  return true;
}

bool attention_fill_records(attention_call *call, tensor_use use) {
  if (call->count == 0) return true;
  const bool is_list = call->form == FORM_LIST;
  if (!tensor_reader_open(&call->tensors, use, tensor_of(call, 0, COVEY_ATTENTION_Q),
                          is_list ? "Q[0]" : "q"))
    return false;
  operand_reader reader;
  operands_start(&reader, &call->tensors);
  for (Py_ssize_t i = 0; i < call->count; i++) {
    if (is_list) reader.index = i;
    if (!fill_inputs(call, &reader, i) || !fill_out(call, &reader, i) ||
        (call->form == FORM_PACKED && !fill_packing(call, &reader)))
      return false;
    if (call->pass == COVEY_IS_FORWARD) {
      lay_out_results(call, &reader, i, COVEY_IS_FORWARD);
    } else {
      if (!fill_backward(call, &reader, i)) return false;
      lay_out_results(call, &reader, i, COVEY_IS_BACKWARD);
    }
    if (call->given[COVEY_ATTENTION_BIAS] && !attention_fill_bias(call, &reader, i)) return false;
  }
  call->options.dtype = reader.dtypes[COVEY_INPUT_DTYPE];
  return attention_fill_shared(call, &reader);
}
