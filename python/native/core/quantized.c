#include "native/core/quantized.h"

#include "core/quantization.h"

/* A Quantized's tensors, in its order. It may lack the last. */
enum { PART_DATA, PART_SCALES, PART_GLOBAL_SCALE, MOST_PARTS };
enum { WHOLE_SIDE = -1 };

typedef struct part {
  matrix x;
  dlpack_tensor view; /* Its shape and strides are stale. */
} part;

/* A Quantized as it is stored, [..., N, K]. */
typedef struct stored_weights {
  part parts[MOST_PARTS];
  Py_ssize_t part_count;
  covey_element element;
  covey_scale_type scale_type;
  long long block_rows, block_cols;
  int is_transposed;
  bool may_have_scales_by_group;
} stored_weights;

/* ---- Reading the object ---------------------------------------------------------------------- */

static bool read_format(PyObject *weights, stored_weights *stored) {
  PyObject *format = PyObject_GetAttr(weights, torch.format_name);
  int place = 0;
  const bool ok = format && PyArg_ParseTuple(format, "iLLp", &place, &stored->block_rows,
                                             &stored->block_cols, &stored->is_transposed);
  Py_XDECREF(format);
  stored->element = (covey_element)(COVEY_E4M3 + place);
  return ok;
}

/* Unless Python has seen to the tensors, part_count is 0 if one of them is unusual. */
static bool read_parts(const tensor_reader *reader, PyObject *weights, bool is_inspected,
                       stored_weights *stored) {
  PyObject *tensors = PyObject_GetAttr(weights, torch.tensors_name);
  const Py_ssize_t count = tensors ? PyTuple_Size(tensors) : -1;
  bool are_read = 0 < count && count <= MOST_PARTS;
  for (Py_ssize_t i = 0; are_read && i < count; i++) {
    PyObject *tensor = PyTuple_GetItem(tensors, i);
    dlpack_tensor *view = &stored->parts[i].view;
    are_read = is_inspected ? torch.exchange->view(tensor, view) == 0
                            : tensor_is_readable(reader, tensor, view);
    if (are_read)
      stored->parts[i].x = matrix_from(dlpack_data(view), view->ndim, view->shape, view->strides,
                                       COVEY_DTYPE_DEFAULT);
  }
  Py_XDECREF(tensors);
  stored->part_count = are_read ? count : 0;
  return !PyErr_Occurred();
}

/* ---- Whether its tensors still fit together. Python says why not. ---------------------------- */

static bool has_type(const part *tensor, int code, int bits) {
  return tensor->view.type_code == code && tensor->view.type_bits == bits;
}

static bool finds_scale_type(const part *scales, covey_scale_type *type) {
  static const uint8_t types[][2] = {[COVEY_SCALE_F32] = {DLPACK_FLOAT, 32},
                                     [COVEY_SCALE_BF16] = {DLPACK_BFLOAT, 16},
                                     [COVEY_SCALE_F16] = {DLPACK_FLOAT, 16},
                                     [COVEY_SCALE_E4M3] = {DLPACK_E4M3, 8},
                                     [COVEY_SCALE_E8M0] = {DLPACK_E8M0, 8}};
  for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
    *type = (covey_scale_type)i;
    if (has_type(scales, types[i][0], types[i][1])) return true;
  }
  return false;
}

static matrix weights_of(const stored_weights *stored) {
  matrix x = stored->parts[PART_DATA].x;
  if (stored->element != COVEY_E4M3) x.columns *= 2;
  return x;
}

static int64_t count_blocks(int64_t side, int64_t block) {
  return block <= 0 ? 1 : side / block + (side % block != 0);
}

/* As [groups, parts], where a side that the tensor lacks has no stride. */
static matrix global_scales_of(const stored_weights *stored) {
  const matrix x = stored->parts[PART_GLOBAL_SCALE].x;
  return x.ndim == stored->parts[PART_DATA].x.ndim - 2 ? matrix_transposed(x) : x;
}

static bool global_scale_fits(const stored_weights *stored, const matrix *weights) {
  const matrix x = global_scales_of(stored);
  if (!has_type(&stored->parts[PART_GLOBAL_SCALE], DLPACK_FLOAT, 32)) return false;
  if (x.ndim == 0) return true;
  return (x.ndim == weights->ndim - 2 || x.ndim == weights->ndim - 1) &&
         x.rows == weights->groups &&
         (weights->rows == 0 || (x.columns > 0 && weights->rows % x.columns == 0));
}

/* Sets the scales' type too. Sides before a stack's last three go unchecked: no call takes such. */
static bool parts_fit(stored_weights *stored) {
  if (stored->part_count <= PART_SCALES) return false;
  const part *data = &stored->parts[PART_DATA], *scales = &stored->parts[PART_SCALES];
  for (const part *other = scales; other < data + stored->part_count; other++) {
    if (other->view.device_type != data->view.device_type ||
        other->view.device_id != data->view.device_id)
      return false;
  }
  const matrix weights = weights_of(stored);
  const bool are_by_group =
      stored->may_have_scales_by_group && weights.ndim == 2 && scales->x.ndim == 3;
  return has_type(data, stored->element == COVEY_E4M3 ? DLPACK_E4M3 : DLPACK_UINT, 8) &&
         finds_scale_type(scales, &stored->scale_type) && weights.ndim >= 2 &&
         (are_by_group || (scales->x.ndim == weights.ndim && scales->x.groups == weights.groups)) &&
         scales->x.rows == count_blocks(weights.rows, stored->block_rows) &&
         scales->x.columns == count_blocks(weights.columns, stored->block_cols) &&
         (stored->part_count <= PART_GLOBAL_SCALE || global_scale_fits(stored, &weights));
}

static bool inspect_parts(tensor_reader *reader, PyObject *weights, const char *argument,
                          Py_ssize_t index, stored_weights *stored) {
  PyObject *usable =
      tensor_find_usable(reader, torch.quantized_in_memory, weights, argument, index, false);
  if (!usable || !read_parts(reader, usable, true, stored)) return false;
  if (parts_fit(stored)) return true;
  PyErr_Format(PyExc_ValueError, "%s changed while it was being read",
               name_in_call(argument, index).text);
  return false;
}

/* ---- The library's record -------------------------------------------------------------------- */

static covey_quantization quantization_of(const stored_weights *stored, bool transposes) {
  const matrix *x = &stored->parts[PART_SCALES].x;
  const covey_scales scales = {
      .data = x->data,
      .group_stride = x->groups == 1 ? 0 : x->group_stride,
      .row_stride = x->row_stride,
      .col_stride = x->col_stride,
      .block_rows = stored->block_rows == WHOLE_SIDE ? 0 : stored->block_rows,
      .block_cols = stored->block_cols == WHOLE_SIDE ? 0 : stored->block_cols,
      .type = stored->scale_type};
  covey_scales overall = {0};
  if (stored->part_count > PART_GLOBAL_SCALE) {
    const matrix parts = global_scales_of(stored);
    overall = (covey_scales){
        .data = parts.data,
        .group_stride = parts.row_stride,
        .row_stride = parts.col_stride,
        .block_rows = parts.columns > 1 ? stored->parts[PART_DATA].x.rows / parts.columns : 0,
        .type = COVEY_SCALE_F32};
  }
  const covey_quantization as_stored = {.element = stored->element,
                                        .pairing = COVEY_PAIRED_COLS,
                                        .scales = scales,
                                        .global_scales = overall};
  return transposes ? covey_transposed_quantization(&as_stored) : as_stored;
}

bool quantized_read(tensor_reader *reader, PyObject *weights, const char *argument,
                    Py_ssize_t index, bool will_be_transposed, matrix *result,
                    covey_quantization *quantization) {
  if (reader->reads_arrays) /* That refuses it. */
    return tensor_read(reader, weights, argument, index, result);
  stored_weights stored = {.may_have_scales_by_group =
                               !strcmp(argument, "a") || !strcmp(argument, "b")};
  if (!read_format(weights, &stored) || !read_parts(reader, weights, false, &stored) ||
      !(parts_fit(&stored) || inspect_parts(reader, weights, argument, index, &stored)))
    return false;
  *result = stored.is_transposed ? matrix_transposed(weights_of(&stored)) : weights_of(&stored);
  result->groups = stored.parts[PART_SCALES].x.groups;
  *quantization = quantization_of(&stored, stored.is_transposed != will_be_transposed);
  return tensor_check_device(reader, weights, &stored.parts[PART_DATA].view, argument, index);
}
