/* Turns the fuzzer's bytes into arguments. Low bytes give sound values, and the highest wild ones.
 */
#ifndef TESTS_FUZZ_DRAW_H
#define TESTS_FUZZ_DRAW_H

#include "support/any/call.h"

typedef struct drawing {
  const uint8_t *next, *end;
  const covey_context *context;
  any_call call;
  bool for_gpu;      /* Its arrays need no memory. */
  bool too_large;    /* For the CPU to run. Some of its addresses may point at nothing. */
  bool must_fail;    /* A size passes the header's limit, or an output overflows. */
  uintptr_t address; /* Of the latest array. */
  double work;
  /* While is_stacked, each array is drawn `members` times over, at a stride that is left here. */
  bool is_stacked;
  int64_t members, member_stride;
} drawing;

typedef struct drawn_array {
  void *data;
  int64_t strides[3];
} drawn_array;

typedef enum role { READ, WRITTEN } role;

/* From 0 to count - 1, for a count up to 256; 0 once the bytes have run out. */
int draw_below(drawing *d, int count);

bool draw_is_wild(drawing *d);

/* Near a power of two, of either sign. */
int64_t draw_wild(drawing *d);

/* From 0 to count - 1, unless it is wild. */
int32_t draw_enumerator(drawing *d, int count);

int64_t draw_size(drawing *d, int64_t limit);
double draw_scalar(drawing *d);

/* Marks the call as too large if it would keep the CPU for long. */
void add_work(drawing *d, int64_t a, int64_t b, int64_t c);

/* It wraps round, as only the sizes of a call that must fail do. */
int64_t product_of(int64_t a, int64_t b);

int size_of_dtype(covey_dtype dtype);

/* In an allocation that reaches from its first element to its last. */
drawn_array draw_array(drawing *d, role use, int element_bytes, int64_t outer, int64_t rows,
                       int64_t cols);
void *draw_dense(drawing *d, role use, int element_bytes, int64_t rows, int64_t cols);
covey_input draw_input(drawing *d, int element_bytes, int64_t rows, int64_t cols);
covey_output draw_output(drawing *d, role use, int element_bytes, int64_t rows, int64_t cols);
covey_stack_output draw_stack_output(drawing *d, role use, int bytes, int64_t experts, int64_t rows,
                                     int64_t cols);

/* A dense array of numbers that rise to at most `end`, unless they are wild. */
covey_indices draw_offsets(drawing *d, int64_t count, int64_t end);
void store_index(const void *data, covey_index_type type, int64_t at, int64_t value);

/* A copy of a struct that begins with its size, which may be wrong; or null. */
const void *draw_sized(drawing *d, const void *value, size_t bytes);

/* A list's length, and in d->call.count the one that the library is told. */
int64_t draw_count(drawing *d);

/* Makes a long list's members take turns at the bytes of its first few. */
void rewind_for_member(drawing *d, const uint8_t *start, int64_t index);

const char *draw_kernel(drawing *d,
                        const char *(*name_at)(const covey_context *, covey_dtype, int32_t),
                        covey_dtype dtype);

/* Seldom true of a dtype that takes no quantised weights. */
bool draw_quantizes(drawing *d, covey_dtype dtype);

/* Draws how a stack is stored, which may be plainly. The sides become those of the array that holds
 * its elements, whose size is returned. */
int draw_quantization(drawing *d, covey_quantization *q, int64_t groups, int64_t *rows,
                      int64_t *cols, int plain_bytes);

/* As draw_sized. Options that end too soon make bytes pass for plain weights, so they are not run.
 */
const void *draw_quantized_options(drawing *d, const void *value, size_t bytes, bool quantizes);

/* Each fills in d->call, for some of the operations. */
void draw_products(drawing *d);
void draw_attentions(drawing *d);
void draw_layer(drawing *d);
void draw_adapters(drawing *d);

#endif
