#include "native/attention/problem.h"

/* Its groups are tokens, its rows heads, and its columns the dim. */
typedef struct operand {
  matrix x;
  const char *argument;
  Py_ssize_t index;
} operand;

static name_text name_of(const operand *each) { return name_in_call(each->argument, each->index); }

static bool read_operand(attention_call *call, PyObject *tensor, operand *each) {
  if (!tensor_read(&call->reader, tensor, each->argument, each->index, &each->x)) return false;
  if (each->x.ndim != 3) {
    PyErr_Format(PyExc_ValueError, "%s must be 3-D, [tokens, heads, dim], not %d-D",
                 name_of(each).text, each->x.ndim);
    return false;
  }
  if (!call->options.dtype) call->options.dtype = each->x.dtype;
  /* Only a refusal needs the name, which is slow to make. */
  return each->x.dtype == call->options.dtype ||
         tensor_check_dtype(&call->reader, name_of(each).text, each->x.dtype,
                            call->reader.first_name, call->options.dtype);
}

static bool refuse_shapes(const char *fault, const operand *one, const operand *other) {
  PyErr_Format(PyExc_ValueError, "%s: %s has shape %s and %s has %s", fault, name_of(one).text,
               shape_of(&one->x).text, name_of(other).text, shape_of(&other->x).text);
  return false;
}

static bool heads_divide(int64_t heads, int64_t kv_heads) {
  if (heads == 0 || heads == UNKNOWN_SIDE || kv_heads == UNKNOWN_SIDE) return true;
  return kv_heads > 0 && heads % kv_heads == 0;
}

static bool check_shapes(const operand *q, const operand *k, const operand *v) {
  if (sides_differ(q->x.columns, k->x.columns)) return refuse_shapes("dims differ", q, k);
  if (sides_differ(k->x.groups, v->x.groups)) return refuse_shapes("lengths differ", k, v);
  if (sides_differ(k->x.rows, v->x.rows)) return refuse_shapes("numbers of heads differ", k, v);
  return heads_divide(q->x.rows, k->x.rows) ||
         refuse_shapes("the KV heads must divide the query heads", q, k);
}

static bool check_limit(const operand *each, int64_t size, int64_t limit, const char *what) {
  if (size <= limit) return true;
  PyErr_Format(PyExc_ValueError, "%s has shape %s, over the limit of %lld %s", name_of(each).text,
               shape_of(&each->x).text, (long long)limit, what);
  return false;
}

/* The library checks these too, but not for tracers, and only after outputs have been allocated. */
static bool check_limits(const operand *each) {
  return check_limit(each, each->x.groups, COVEY_MAX_TOKENS, "tokens") &&
         check_limit(each, each->x.rows, COVEY_MAX_HEADS, "heads") &&
         check_limit(each, each->x.columns, COVEY_MAX_HEAD_DIM, "for a head's dim");
}

/* Reads a tensor that must have the shape of *out, and puts it there. */
static bool read_out(attention_call *call, attention_operands given, matrix *out) {
  operand d = {.argument = "out", .index = given.index};
  if (!read_operand(call, given.out, &d)) return false;
  if (sides_differ(d.x.groups, out->groups) || sides_differ(d.x.rows, out->rows) ||
      sides_differ(d.x.columns, out->columns)) {
    PyErr_Format(PyExc_ValueError, "%s has shape %s, but the result has %s", name_of(&d).text,
                 shape_of(&d.x).text, shape_of(out).text);
    return false;
  }
  *out = d.x;
  return true;
}

bool attention_problem_fill(attention_call *call, attention_operands given,
                            covey_attention_problem *problem, matrix *out) {
  const bool is_packed = given.index == NOT_IN_A_LIST;
  operand q = {.argument = is_packed ? "q" : "Q", .index = given.index};
  operand k = {.argument = is_packed ? "k" : "K", .index = given.index};
  operand v = {.argument = is_packed ? "v" : "V", .index = given.index};
  if (!read_operand(call, given.q, &q) || !read_operand(call, given.k, &k) ||
      !read_operand(call, given.v, &v) || !check_shapes(&q, &k, &v) || !check_limits(&q) ||
      !check_limits(&v) ||
      !check_limit(&q, q.x.groups * q.x.rows, COVEY_MAX_ROWS, "for tokens times heads"))
    return false;
  *problem = (covey_attention_problem){.queries = q.x.groups,
                                       .keys = k.x.groups,
                                       .heads = q.x.rows,
                                       .kv_heads = k.x.rows,
                                       .dim = q.x.columns,
                                       .v_dim = v.x.columns,
                                       .q = heads_input_of(&q.x),
                                       .k = heads_input_of(&k.x),
                                       .v = heads_input_of(&v.x)};
  *out = matrix_contiguous(3, problem->queries, problem->heads, problem->v_dim, q.x.dtype);
  return !given.out || read_out(call, given, out);
}
