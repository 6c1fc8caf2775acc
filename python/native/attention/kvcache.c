/* The functions behind covey.compat.flash_attn_with_kvcache: an append, and then paged attention on
 * the batch as a packed one. */
#include "native/attention/options.h"
#include "native/attention/pages.h"
#include "native/attention/scores.h"
#include "native/core/arguments.h"
#include "native/core/contexts.h"
#include "native/operations.h"

#include "attention/append_operands.h"
#include "attention/call.h"

static const covey_operand_table *const appending = &covey_append_operands;

/* The append's inputs come in the order of its table. */
enum {
  VALUE_OPTIONS,
  VALUE_LENGTH,
  VALUE_INTERLEAVED,
  VALUE_INPUTS,
  VALUE_BATCH_INDEX = VALUE_INPUTS + COVEY_APPEND_INPUTS,
  VALUE_SLOPES,
  VALUE_COUNT
};

typedef struct cache_call {
  PyObject *const *values;
  attention_call attention;
  operand_reader reader;
  covey_varlen_problem packed;
  covey_append_problem append;
} cache_call;

/* Null for None. */
static PyObject *input_of(const cache_call *call, int which) {
  PyObject *value = call->values[VALUE_INPUTS + which];
  return value == Py_None && which > COVEY_APPEND_V_PAGES ? NULL : value;
}

static bool refuse(const char *message) {
  PyErr_SetString(PyExc_ValueError, message);
  return false;
}

/* ---- Reading --------------------------------------------------------------------------------- */

static bool check_companions(const cache_call *call) {
  const bool has_k = input_of(call, COVEY_APPEND_K), has_cos = input_of(call, COVEY_APPEND_COS);
  if (has_k != (input_of(call, COVEY_APPEND_V) != NULL))
    return refuse("k and v must be given together");
  if (has_cos != (input_of(call, COVEY_APPEND_SIN) != NULL))
    return refuse("rotary_cos and rotary_sin must be given together");
  if (has_cos && !has_k) return refuse("rotary_cos is given, but there is no new k to rotate");
  if (has_k && !input_of(call, COVEY_APPEND_ENDS) && call->values[VALUE_LENGTH] == Py_None)
    return refuse("k is given, so cache_seqlens must say where it goes");
  if (input_of(call, COVEY_APPEND_TABLE) && call->values[VALUE_BATCH_INDEX] != Py_None)
    return refuse("cache_batch_idx and block_table cannot both be given");
  return true;
}

/* All but the table. */
static bool read_inputs(cache_call *call) {
  operand_reader *reader = &call->reader;
  covey_append_pages pages;
  COVEY_UNROLLED for (int which = 0; which < COVEY_APPEND_TABLE; which++) {
    PyObject *tensor = input_of(call, which);
    if (!tensor) continue;
    if (!operand_read(reader, appending, which, tensor) ||
        !operand_check_rank(reader, appending, which) ||
        !operand_match_dtype(reader, appending, which) ||
        !operand_match_sides(reader, appending, which) ||
        !operand_check_limits(reader, appending, which))
      return false;
    const bool is_cache = appending->operands[which].record == COVEY_APPEND_PAGES_RECORD;
    operand_store(reader, appending, which, is_cache ? (void *)&pages : &call->append);
  }
  covey_append_problem *p = &call->append;
  const int64_t *sides = reader->sides;
  p->sequences = sides[COVEY_APPEND_SEQUENCES];
  p->tokens = sides[COVEY_APPEND_TOKENS];
  p->queries = sides[COVEY_APPEND_QUERIES];
  p->heads = sides[COVEY_APPEND_HEADS];
  p->kv_heads = sides[COVEY_APPEND_KV_HEADS];
  p->dim = sides[COVEY_APPEND_DIM];
  p->v_dim = sides[COVEY_APPEND_V_DIM];
  p->k_pages = (covey_heads_output){(void *)pages.k.data, pages.k.token_stride, pages.k.head_stride,
                                    pages.k.dim_stride};
  p->v_pages = (covey_heads_output){(void *)pages.v.data, pages.v.token_stride, pages.v.head_stride,
                                    pages.v.dim_stride};
  return heads_divide(p->heads, p->kv_heads) ||
         FAIL(operand_refuse_shapes(reader, appending, "the KV heads must divide the query heads",
                                    COVEY_APPEND_Q, COVEY_APPEND_K_PAGES));
}

static bool has_table(const cache_call *call) {
  return input_of(call, COVEY_APPEND_TABLE) || call->values[VALUE_BATCH_INDEX] != Py_None;
}

/* A cache without a block_table has one page for each sequence. */
static bool read_pages(cache_call *call) {
  const operand_reader *reader = &call->reader;
  covey_pages *pages = &call->append.pages;
  const int64_t sequences = call->append.sequences;
  PyObject *block_table = input_of(call, COVEY_APPEND_TABLE);
  if (!pages_describe(&reader->x[COVEY_APPEND_K_PAGES], &reader->x[COVEY_APPEND_V_PAGES], "k_cache",
                      pages))
    return false;
  if (block_table)
    return pages_read_table(reader->tensors, block_table, "block_table", 2, sequences, pages);
  if (has_table(call)) {
    return pages_read_table(reader->tensors, call->values[VALUE_BATCH_INDEX], "cache_batch_idx", 1,
                            sequences, pages);
  }
  pages->width = 1;
  return pages->count >= sequences || pages->count == UNKNOWN_SIDE ||
         FAIL(operand_refuse_shapes(reader, appending, "the cache has too few sequences",
                                    COVEY_APPEND_Q, COVEY_APPEND_K_PAGES));
}

static bool read_end(cache_call *call) {
  covey_append_problem *p = &call->append;
  if (input_of(call, COVEY_APPEND_ENDS)) return true;
  Py_ssize_t end = covey_min(p->pages.width, COVEY_MAX_TOKENS) * p->pages.size;
  PyObject *length = call->values[VALUE_LENGTH];
  const bool ok =
      length == Py_None || arguments_parse_integer(length, "cache_seqlens", NOT_IN_A_LIST, &end);
  p->end = end;
  return ok;
}

static bool read_rotary(cache_call *call) {
  const operand_reader *reader = &call->reader;
  const covey_attention_options *options = &call->attention.options;
  covey_rotary *rotary = &call->append.rotary;
  bool is_interleaved = false;
  if (!arguments_parse_switch(call->values[VALUE_INTERLEAVED], "rotary_interleaved",
                              &is_interleaved))
    return false;
  if (!input_of(call, COVEY_APPEND_COS)) return true;
  rotary->dim = 2 * reader->sides[COVEY_APPEND_ANGLES];
  rotary->positions = reader->sides[COVEY_APPEND_POSITIONS];
  rotary->dtype = reader->dtypes[COVEY_WEIGHTS_DTYPE];
  rotary->interleaved = is_interleaved;
  rotary->queries_advance = options->causal || options->window_left || options->window_right;
  if (rotary->dim > call->append.dim && call->append.dim != UNKNOWN_SIDE)
    return FAIL(operand_refuse_shapes(reader, appending,
                                      "there are more angles than pairs in a head",
                                      COVEY_APPEND_COS, COVEY_APPEND_Q));
  return rotary->dtype == covey_accumulator_dtype(options->dtype) ||
         operand_check_dtype(reader, appending, COVEY_APPEND_COS, "q", options->dtype);
}

static bool read_call(cache_call *call, tensor_use use) {
  attention_call *attention = &call->attention;
  PyObject *q = input_of(call, COVEY_APPEND_Q), *slopes = call->values[VALUE_SLOPES];
  if (!attention_parse_options(call->values[VALUE_OPTIONS], attention) || !check_companions(call) ||
      !tensor_reader_open(&attention->tensors, use, q, "q"))
    return false;
  if (attention->tensors.reads_arrays) return refuse_type("q", NOT_IN_A_LIST, "a torch.Tensor", q);
  operands_start(&call->reader, &attention->tensors);
  if (!read_inputs(call)) return false;
  attention->options.dtype = call->reader.dtypes[COVEY_INPUT_DTYPE];
  attention->options.fresh_outputs = 1;
  attention->given[COVEY_ATTENTION_SLOPES] = slopes == Py_None ? NULL : slopes;
  call->packed.sequences = call->append.sequences;
  call->packed.whole.heads = call->append.heads;
  return read_pages(call) && read_end(call) && read_rotary(call) &&
         attention_fill_shared(attention, &call->reader);
}

/* ---- Running --------------------------------------------------------------------------------- */

/* New tensors. The last two only carry the append's results to the attention. */
enum { MADE_OUT, MADE_LSE, MADE_Q, MADE_NUMBERS, MADE_COUNT };

static bool make_results(cache_call *call, PyObject **made) {
  const covey_append_problem *p = &call->append;
  const tensor_reader *tensors = &call->attention.tensors;
  const covey_dtype dtype = call->attention.options.dtype;
  covey_attention_problem *whole = &call->packed.whole;
  matrix out = matrix_contiguous(4, p->queries, p->heads, p->v_dim, dtype);
  out.members = p->sequences;
  out.member_stride = (p->queries ? p->queries : 1) * out.group_stride;
  made[MADE_OUT] = tensor_create(tensors, &out);
  whole->out = (covey_heads_output){out.data, out.group_stride, out.row_stride, 1};
  if (!made[MADE_OUT] || !call->attention.returns_lse) return made[MADE_OUT];
  matrix lse =
      matrix_contiguous(3, p->heads, p->sequences, p->queries, covey_accumulator_dtype(dtype));
  made[MADE_LSE] = tensor_create(tensors, &lse);
  whole->lse = (covey_output){lse.data, lse.group_stride, 1};
  return made[MADE_LSE];
}

/* The append copies q if it is to be rotated, or if one stride cannot step through its tokens. */
static bool pack_queries(cache_call *call, PyObject **made) {
  covey_append_problem *p = &call->append;
  covey_heads_input *packed = &call->packed.whole.q;
  const covey_sequences_input q = p->q;
  *packed = (covey_heads_input){q.data, p->queries == 1 ? q.sequence_stride : q.token_stride,
                                q.head_stride, q.dim_stride};
  const bool is_packed =
      p->queries == 1 || p->sequences == 1 || q.sequence_stride == p->queries * q.token_stride;
  if (is_packed && p->rotary.dim == 0) return true;
  matrix copy = matrix_contiguous(3, p->sequences * p->queries, p->heads, p->dim,
                                  call->attention.options.dtype);
  made[MADE_Q] = tensor_create(&call->attention.tensors, &copy);
  p->q_out = copy.data;
  *packed = (covey_heads_input){copy.data, copy.group_stride, copy.row_stride, 1};
  return made[MADE_Q];
}

static bool pack_keys(cache_call *call, PyObject **made) {
  covey_append_problem *p = &call->append;
  covey_varlen_problem *packed = &call->packed;
  made[MADE_NUMBERS] =
      tensor_create_indices(&call->attention.tensors, 3 * p->sequences + 1, &p->q_offsets);
  if (!made[MADE_NUMBERS]) return false;
  p->used_keys = p->q_offsets + p->sequences + 1;
  packed->q_offsets.data = p->q_offsets;
  packed->used_keys.data = p->used_keys;
  packed->pages = p->pages;
  if (!has_table(call)) {
    p->own_pages = p->used_keys + p->sequences;
    packed->pages.table = (covey_input){p->own_pages, 1, 1};
  }
  covey_attention_problem *whole = &packed->whole;
  whole->queries = p->sequences * p->queries;
  whole->kv_heads = p->kv_heads;
  whole->dim = p->dim;
  whole->v_dim = p->v_dim;
  whole->k = covey_heads_as_input(p->k_pages);
  whole->v = covey_heads_as_input(p->v_pages);
  return true;
}

static bool launch(const cache_call *call) {
  const attention_call *attention = &call->attention;
  launch_site site;
  if (!launch_begin(tensor_reader_gpu(&attention->tensors), &site) ||
      !launch_end(&site, covey_append_keys(site.context, &attention->options, &call->append,
                                           &call->packed, site.stream)))
    return false;
  if (!input_of(call, COVEY_APPEND_K)) return true;
  PyObject *caches =
      PyTuple_Pack(2, input_of(call, COVEY_APPEND_K_PAGES), input_of(call, COVEY_APPEND_V_PAGES));
  const bool ok = caches && tensor_note_written(&attention->tensors, caches);
  Py_XDECREF(caches);
  return ok;
}

static PyObject *run(cache_call *call) {
  PyObject *made[MADE_COUNT] = {0}, *result = NULL;
  if (make_results(call, made) && pack_queries(call, made) && pack_keys(call, made) && launch(call))
    result = made[MADE_LSE] ? PyTuple_Pack(2, made[MADE_OUT], made[MADE_LSE])
                            : Py_NewRef(made[MADE_OUT]);
  for (int at = 0; at < MADE_COUNT; at++) Py_XDECREF(made[at]);
  return result;
}

static PyObject *with_cache(PyObject *const *values, Py_ssize_t value_count, tensor_use use) {
  cache_call call = {.values = values,
                     .attention = {.pass = COVEY_IS_FORWARD,
                                   .form = FORM_PACKED,
                                   .count = 1,
                                   .problems = &call.packed.whole,
                                   .packed = &call.packed},
                     .packed.size = sizeof call.packed,
                     .append.size = sizeof call.append};
  PyObject *result = NULL;
  if (arguments_check_count(value_count, VALUE_COUNT) && read_call(&call, use))
    result = use == USE_SHAPES ? Py_NewRef(Py_True) : run(&call);
  return tensor_reader_finish(&call.attention.tensors, result);
}

DEFINE_ENTRY(kvcache_attention, with_cache, USE_OR_HAND_OVER)
DEFINE_ENTRY(compute_kvcache, with_cache, USE_DIRECTLY)
DEFINE_ENTRY(check_kvcache, with_cache, USE_SHAPES)

bool kvcache_add_to(PyObject *module) {
  static PyMethodDef functions[] = {
      {"kvcache_attention", FASTCALL(kvcache_attention), "As gemm, for an append and attention."},
      {"compute_kvcache", FASTCALL(compute_kvcache), "As compute, for an append and attention."},
      {"check_kvcache", FASTCALL(check_kvcache), "As check, for an append and attention."},
      {0}};
  return PyModule_AddFunctions(module, functions) == 0;
}
