/* covey: many matrix products, or many attentions, of different sizes in one GPU launch.
 *
 *   covey_context_options where = {.size = sizeof where, .backend = COVEY_BACKEND_CUDA};
 *   covey_context *context;
 *   if (covey_context_create(&where, &context) != COVEY_OK) puts(covey_last_error());
 *
 *   covey_gemm_problem problem = {.m = m, .n = n, .k = k, .alpha = 1,
 *                                 .a = {a, k, 1}, .b = {b, n, 1}, .d = {d, n, 1}};
 *   covey_gemm_options options = {.size = sizeof options, .dtype = COVEY_F16};
 *   covey_gemm(context, &options, &problem, 1, stream);
 *
 * Every function may be called from any thread. None prints or aborts.
 *
 * How this interface grows: functions and enumerators are added, never changed. An options struct
 * begins with its size and gains fields at its end, where zero means the default; so start from a
 * zeroed struct. The problem record keeps its size and layout, and gives meaning to its reserved
 * words. */
#ifndef COVEY_H
#define COVEY_H

#include <stddef.h>
#include <stdint.h>

#define COVEY_VERSION_MAJOR 0
#define COVEY_VERSION_MINOR 1
#define COVEY_VERSION_PATCH 0

#define COVEY_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef enum covey_status {
  COVEY_OK = 0,
  COVEY_INVALID_ARGUMENT = 1, /* The call, or earlier work, is wrong. The call did nothing. */
  COVEY_UNSUPPORTED = 2,      /* The call makes sense but passes a limit. Nothing was written. */
  COVEY_OUT_OF_MEMORY = 3,    /* Nothing was written, and the context stays usable. */
  COVEY_NO_DEVICE = 4, /* No usable GPU, driver or GPU code; or a child forked after CUDA's use. */
  COVEY_DRIVER_ERROR = 5 /* The CUDA driver failed. Part of the call may have been queued. */
} covey_status;

/* The enumerator's name, such as "COVEY_OK". Never null. */
COVEY_API const char *covey_status_name(covey_status status);

/* Why this thread's latest failed call failed: the problem's index, the argument and the values.
 * Empty before any failure. Valid until the thread's next call into covey. */
COVEY_API const char *covey_last_error(void);

typedef enum covey_language { COVEY_LANGUAGE_C = 0, COVEY_LANGUAGE_PYTHON = 1 } covey_language;

/* The same failure, with the arguments named as that language's interface names them. Where C has
 * "problem 3: the output D overlaps A of problem 1", Python has "out[3] overlaps A[1]".
 * A language that this version lacks gets C's message. */
COVEY_API const char *covey_last_error_in(covey_language language);

/* ---- Contexts -------------------------------------------------------------------------------- */

typedef enum covey_backend { COVEY_BACKEND_CPU = 0, COVEY_BACKEND_CUDA = 1 } covey_backend;

/* A cudaStream_t or CUstream of the context's GPU; null is the legacy default stream.
 * The CPU ignores it. */
typedef void *covey_stream;

/* Where a GPU context gets scratch memory. Both functions are called on the thread that called
 * covey, before that call returns, and possibly while `stream` is being captured. */
typedef struct covey_allocator {
  /* Device memory, aligned to 256 bytes, for work queued on `stream` from now on; or null. */
  void *(*allocate)(void *user, size_t bytes, covey_stream stream);
  /* The memory is free once the work queued on `stream` so far has finished. During a capture that
   * work is every replay: the memory must then stay with the graph. */
  void (*release)(void *user, void *memory, covey_stream stream);
  void *user;
} covey_allocator;

/* Threads that the caller lends to a CPU context. Both functions are called on the thread that
 * called covey. A forked child does not call them: it gets covey's own threads. */
typedef struct covey_threads {
  /* How many workers a call may use now. */
  int32_t (*count)(void *user);
  /* Calls work(job, w) once for each w below `workers`, on any threads, at once or in turn, and
   * returns when all have returned. */
  void (*run)(void *user, int32_t workers, void (*work)(void *job, int32_t worker), void *job);
  void *user;
} covey_threads;

typedef struct covey_context_options {
  size_t size; /* sizeof(covey_context_options) */
  covey_backend backend;
  int32_t device; /* CUDA's number for the GPU, whose primary context is used. 0 on the CPU. */
  covey_allocator allocator; /* Both functions or neither. The default is a CUDA memory pool. */
  /* For the CPU, whose results do not depend on them. By default covey starts threads of its own
   * when a call first needs them, one for each processor that the process may use, within its CPU
   * quota. */
  covey_threads threads; /* Both functions or neither. */
  int64_t max_threads;   /* The caller's among them. 0 for no limit. */
} covey_context_options;

/* The CPU or one GPU. Any number of threads and streams may use a context at once. */
typedef struct covey_context covey_context;

/* Null options mean the CPU. A GPU context loads the driver and the kernels, which takes
 * milliseconds; it may be created during a stream capture. On failure *context is null.
 * The environment's COVEY_CPU_KERNEL and COVEY_GPU_KERNEL can narrow its kernels, for tests. */
COVEY_API covey_status covey_context_create(const covey_context_options *options,
                                            covey_context **context);

/* Does not wait: queued work, captured graphs and plans stay valid. Null is allowed. */
COVEY_API void covey_context_destroy(covey_context *context);

/* One line that names the device, such as "NVIDIA H100 80GB HBM3, sm_90, 132 multiprocessors".
 * It lives as long as the context. Empty for a null context. */
COVEY_API const char *covey_context_description(const covey_context *context);

/* ---- Grouped matrix products ----------------------------------------------------------------- */

typedef enum covey_dtype {
  COVEY_DTYPE_DEFAULT = 0,
  COVEY_F16 = 1,  /* Accumulates in f32. */
  COVEY_BF16 = 2, /* Accumulates in f32. */
  COVEY_F32 = 3,  /* True f32 unless allow_tf32 is set. */
  COVEY_F64 = 4
} covey_dtype;

/* Element (i, j) is data[i * row_stride + j * col_stride]. Strides count elements and may be
 * negative, or zero to broadcast. The address need only be a multiple of the element's size.
 * A stride, and the distance from a side's first element to its last, must be under 2^58. */
typedef struct covey_input {
  const void *data;
  int64_t row_stride, col_stride;
} covey_input;

/* Like covey_input, but a stride may be zero only along a side of length 1. */
typedef struct covey_output {
  void *data;
  int64_t row_stride, col_stride;
} covey_output;

/* Larger problems are refused with COVEY_UNSUPPORTED. */
#define COVEY_MAX_EXTENT (INT64_C(1) << 35)          /* each of m, n and k */
#define COVEY_MAX_OUTPUT_ELEMENTS (INT64_C(1) << 38) /* m * n */

/* D = alpha * A B + beta * C + bias, rounded once to D's dtype. 192 bytes.
 *
 * With m = 0 or n = 0 nothing is read or written. With k = 0 or alpha = 0, D = beta * C + bias and
 * A and B are not read. With beta = 0, C is not read. What is not read may be null. */
typedef struct covey_gemm_problem {
  int64_t m, n, k;
  covey_input a;       /* m by k */
  covey_input b;       /* k by n */
  covey_input c;       /* m by n; may be D itself, with D's strides */
  covey_input bias;    /* m by n, or null for none; strides {0, 1} add one row to every row */
  covey_output d;      /* m by n */
  double alpha, beta;  /* Zero means zero. Others are rounded to f32 unless the dtype is f64. */
  int64_t reserved[4]; /* Must be zero. */
} covey_gemm_problem;

/* The elements of quantised weights. */
typedef enum covey_element {
  COVEY_NOT_QUANTIZED = 0,
  COVEY_E4M3 = 1, /* FP8, up to 448. It has no infinity, and 0x7F and 0xFF are NaN. */
  COVEY_E2M1 = 2, /* 4 bits. Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6; bit 3 is the sign. */
  COVEY_INT4 = 3  /* 4 bits: the code minus 8. */
} covey_element;

/* Which two 4-bit elements share a byte. The even one is in its low half. */
typedef enum covey_pairing {
  COVEY_PAIRED_COLS = 0, /* (i, j) is in data[i * row_stride + j / 2 * col_stride]. */
  COVEY_PAIRED_ROWS = 1  /* (i, j) is in data[i / 2 * row_stride + j * col_stride]. */
} covey_pairing;

typedef enum covey_scale_type {
  COVEY_SCALE_F32 = 0,
  COVEY_SCALE_BF16 = 1,
  COVEY_SCALE_F16 = 2,
  COVEY_SCALE_E4M3 = 3,
  COVEY_SCALE_E8M0 = 4 /* A byte b stands for 2^(b - 127), and 255 for NaN. */
} covey_scale_type;

/* Element (i, j) of group or expert g has the scale at data[g * group_stride + i / block_rows *
 * row_stride + j / block_cols * col_stride], under covey_input's rules. The last blocks may be
 * partial. */
typedef struct covey_scales {
  const void *data; /* Null for ones. */
  int64_t group_stride, row_stride, col_stride;
  int64_t block_rows, block_cols; /* 0 for the whole side. */
  covey_scale_type type;
  int32_t reserved; /* Must be zero. */
} covey_scales;

/* A longer side of a quantised matrix is refused with COVEY_UNSUPPORTED. */
#define COVEY_MAX_QUANTIZED_SIDE (INT64_C(1) << 30)

/* How a matrix of weights is stored. Its own address and strides then count bytes, and the side
 * along which 4-bit elements are paired must be even. Rows and columns are that matrix's: for a B
 * that is a checkpoint's weights transposed, swap them in every field.
 *
 * A weight is its element times the product of its two scales, in f32. It may be rounded to the
 * call's dtype before it is multiplied, and that dtype must be f16 or bf16. No copy of the whole
 * matrix is made. 160 bytes. */
typedef struct covey_quantization {
  covey_element element; /* With COVEY_NOT_QUANTIZED the matrix is plain, and the rest is unused. */
  covey_pairing pairing;
  covey_scales scales, global_scales;
  int64_t reserved[5]; /* Must be zero. */
} covey_quantization;

typedef struct covey_gemm_options {
  size_t size;            /* sizeof(covey_gemm_options) */
  covey_dtype dtype;      /* Of A and B. It has no default. */
  covey_dtype out_dtype;  /* Of C and D: dtype (the default), or f32 for 16-bit inputs. */
  covey_dtype bias_dtype; /* out_dtype (the default) or dtype. */
  int32_t allow_tf32;     /* 1 lets a GPU round f32 A and B to TF32's 11 significant bits. */
  const char *kernel;     /* For tests and tuning: a name from covey_kernel_name. That kernel gets
                             every problem that it can run. Null lets covey choose. */
  /* 1 vouches that each output is memory of its own, as a new allocation is, and skips the search
   * for overlaps. If one overlaps all the same, the results are undefined. */
  int64_t fresh_outputs;
  /* Null, or how each B is stored: one for each problem of a list or plan, or one for a ragged
   * product. It is host memory, and is free for reuse on return. A table takes none. */
  const covey_quantization *b_quantization;
  /* The same for each A. Beside a quantised A, B must be quantised too. Both must be COVEY_E4M3,
   * with no global scales, and with blocks that span all of K or a multiple of 32 of it. Nothing is
   * then rounded to `dtype`, which only sets the other dtypes. On Hopper, each 128 terms are added
   * up in about 14 bits, before they are scaled and join a sum in f32. */
  const covey_quantization *a_quantization;
} covey_gemm_options;

/* Computes `count` independent problems. The array is host memory, and is free for reuse on return;
 * the matrices are memory that the context's device can address. With count = 0 it may be null.
 *
 * On the CPU the results are ready on return. On a GPU the work is queued on `stream`: the call
 * copies nothing, does not wait, and may be captured in a graph. It takes scratch memory only to
 * split a long K: see COVEY_MAX_PARTS_BYTES.
 * The same version, device, layouts and list give the same bits.
 *
 * All problems are checked before any runs. An output is refused if it shares a byte with itself,
 * another output or an input that is read, unless that is exactly its own C or bias: the same
 * address, strides and dtype. Arrays may interleave without sharing, as blocks of one matrix do.
 * Strides so tangled that two million steps cannot settle it are refused with COVEY_UNSUPPORTED. */
COVEY_API covey_status covey_gemm(covey_context *context, const covey_gemm_options *options,
                                  const covey_gemm_problem *problems, int64_t count,
                                  covey_stream stream);

/* Where outputs are few and K is long, from 2,048 for 16-bit inputs and from 512 for others, a GPU
 * splits K. The call then takes up to this much scratch for the parts' sums, and further launches
 * add them up in a fixed order. A list takes all of it if a problem after its first 4,096 has such
 * a K. Without the memory the call gives COVEY_OUT_OF_MEMORY, and writes nothing. */
#define COVEY_MAX_PARTS_BYTES (20 << 20)

/* ---- Plans: a list that is checked, scheduled and uploaded once ------------------------------ */

/* Any number of threads and streams may run and rebind a plan at once. */
typedef struct covey_plan covey_plan;

/* A longer plan or table is refused with COVEY_UNSUPPORTED, as is a plan of over 2^31 tiles (more
 * than a GPU's memory holds). A list has neither limit. */
#define COVEY_MAX_RESIDENT_PROBLEMS (INT64_C(1) << 22)

/* Takes and checks covey_gemm's arguments, and computes nothing. On a GPU it queues one copy on
 * `stream`, which runs on any stream wait for. During a capture it queues nothing: then the first
 * run outside a capture makes the copy, and each run captured before that carries one of its own.
 * Tables come from a pool that
 * grows while earlier ones are in use, and never shrinks. The matrices must live as long as runs
 * use them. On failure *plan is null. */
COVEY_API covey_status covey_plan_create(covey_context *context, const covey_gemm_options *options,
                                         const covey_gemm_problem *problems, int64_t count,
                                         covey_stream stream, covey_plan **plan);

/* Computes the plan's problems, in one launch for each kernel family whatever their number, and
 * one more for a family that splits a K. Those with a quantised B are launched as in a list.
 * A graph that captures a run keeps that run's problems, even after a rebind or destroy. */
COVEY_API covey_status covey_plan_run(covey_plan *plan, covey_stream stream);

/* Replaces the problems for later runs. The count and each m, n and k must stay; pointers, strides,
 * alpha and beta may all change. It costs as much as creation, and does not wait for earlier runs,
 * which keep their problems. Overlaps are looked for even if the plan was made with fresh_outputs.
 * On failure the plan is unchanged. */
COVEY_API covey_status covey_plan_rebind(covey_plan *plan, const covey_gemm_problem *problems,
                                         int64_t count, covey_stream stream);

/* The same with a new a_quantization and b_quantization, each of which may be null.
 * covey_plan_rebind refuses a plan that has a quantised B now, since it could not replace the
 * scales. */
COVEY_API covey_status covey_plan_rebind_quantized(covey_plan *plan,
                                                   const covey_gemm_problem *problems,
                                                   const covey_quantization *a_quantization,
                                                   const covey_quantization *b_quantization,
                                                   int64_t count, covey_stream stream);

/* Does not wait, and is safe during any capture. Null is allowed. */
COVEY_API void covey_plan_destroy(covey_plan *plan);

/* ---- Tables: a list that earlier work on the device writes ----------------------------------- */

typedef enum covey_index_type { COVEY_INT32 = 0, COVEY_INT64 = 1 } covey_index_type;

/* Computes the first *count of the `capacity` records at `table`, or all if count is null. Both lie
 * in the device's memory, and are read in stream order and never by the host; a graph reads them at
 * each replay. On a GPU the call takes COVEY_MAX_PARTS_BYTES of scratch, and 0.5 KB more for
 * each record of the capacity, which above 256 is rounded up to a multiple of that.
 *
 * A record that covey_gemm would refuse by itself is not computed. Its D becomes NaN, unless D
 * accumulates (C is D, and beta is not 0) or the fault lies in m, n or D. 256 neighbours with over
 * 2^31 tiles between them are skipped, and a count outside 0 to capacity is clamped. Each of these
 * is reported later: see covey_check_errors. Overlaps are not looked for. The same records and
 * count give the same bits, though not always those of a list or a plan. */
COVEY_API covey_status covey_gemm_table(covey_context *context, const covey_gemm_options *options,
                                        const covey_gemm_problem *table, int64_t capacity,
                                        const void *count, covey_index_type count_type,
                                        covey_stream stream);

/* ---- Ragged products: one product, cut into groups by offsets on the device ------------------ */

typedef enum covey_cut {
  COVEY_CUT_NONE = 0, /* Equal groups: a batched product. */
  COVEY_CUT_M = 1,    /* Groups of rows of A and D, each with its own B: an expert layer. */
  COVEY_CUT_N = 2,    /* Groups of columns of B and D, each with its own A. */
  COVEY_CUT_K = 3     /* Groups of A's columns and B's rows, each with its own D: a gradient. */
} covey_cut;

/* Elements from one group's matrix to the next group's. They may be negative, or zero to share an
 * input. Those of A, B, C and D must be zero if the matrix has the side that is cut. */
typedef struct covey_group_strides {
  int64_t a, b, c, bias, d;
} covey_group_strides;

/* Group g computes `whole`, with each matrix moved on by g group strides, over the part of the cut
 * side from offsets[g - 1] (0 for the first group) up to offsets[g].
 *
 * What lies past the last offset belongs to no group: there A, B and bias are ignored, and
 * D = beta * C. An empty group of a cut along K gets D = beta * C + bias. In both places, if that
 * comes to D = D (C is D, beta is 1, and no bias applies), D is not touched. */
typedef struct covey_ragged_problem {
  size_t size; /* sizeof(covey_ragged_problem) */
  covey_gemm_problem whole;
  covey_group_strides group_strides;
  int64_t groups; /* Up to COVEY_MAX_EXTENT. All groups' D count as one output for its limit. */
  const void *offsets; /* `groups` ends, in the device's memory. Null if there is no cut. */
  covey_index_type offset_type;
  covey_cut cut;
} covey_ragged_problem;

/* On a GPU this is one launch, with no scratch memory, but for two cases that each add a launch: K
 * is split as in covey_gemm, and over 2,048 groups are indexed first, in a byte for every four.
 *
 * The offsets are read in stream order and
 * never by the host; a graph reads them at each replay. An offset is bad if it is negative, falls
 * or passes the end of the cut side. The CPU refuses it at once. A GPU reports it later (see
 * covey_check_errors) and fills all of D with NaN; but a D that accumulates (C is D, and beta is
 * not 0) is not touched. A call with an empty output reads no offsets.
 *
 * Overlaps are refused as in covey_gemm. The offsets are an input, and each matrix counts whole,
 * with all its groups.
 *
 * The same version, device, layouts and offsets give the same bits. */
COVEY_API covey_status covey_gemm_ragged(covey_context *context, const covey_gemm_options *options,
                                         const covey_ragged_problem *problem, covey_stream stream);

/* ---- Attention ------------------------------------------------------------------------------- */

/* Element d of head h of token t is data[t * token_stride + h * head_stride + d * dim_stride],
 * under covey_input's rules. */
typedef struct covey_heads_input {
  const void *data;
  int64_t token_stride, head_stride, dim_stride;
} covey_heads_input;

/* Like covey_heads_input, but a stride may be zero only along a side of length 1. */
typedef struct covey_heads_output {
  void *data;
  int64_t token_stride, head_stride, dim_stride;
} covey_heads_output;

/* Larger attentions are refused with COVEY_UNSUPPORTED. */
#define COVEY_MAX_TOKENS (INT64_C(1) << 29) /* each of queries, keys, sequences and members */
#define COVEY_MAX_HEADS (INT64_C(1) << 16)
#define COVEY_MAX_HEAD_DIM 512            /* each of dim and v_dim */
#define COVEY_MAX_ROWS (INT64_C(1) << 35) /* queries * heads, and in a batch times its members */

/* The element for head h, query i and key j is data[h * head_stride + i * query_stride +
 * j * key_stride], under covey_input's rules. So a stride of 0 broadcasts. */
typedef struct covey_scores_input {
  const void *data;
  int64_t head_stride, query_stride, key_stride;
} covey_scores_input;

/* Likewise. With a head_stride of 0 it gets the sum over all heads. The other strides may be zero
 * only along a side of length 1. */
typedef struct covey_scores_output {
  void *data;
  int64_t head_stride, query_stride, key_stride;
} covey_scores_output;

/* For each query and head h, over the keys j that the query sees:
 *
 *   s   = softcap(scale * q . k[j]) - alibi_slopes[h] * |the query's place - j| + bias
 *   lse = log(sum of exp(s) + exp(sinks[h]))
 *   out = sum of dropout(exp(s - lse)) * v[j]
 *
 * A query that sees no key, or whose every s is -infinity, gets out = 0, and its sink as lse or
 * else -infinity. What has no elements may be null. 256 bytes. */
typedef struct covey_attention_problem {
  int64_t queries, keys;
  int64_t heads, kv_heads; /* Head h uses KV head h / (heads / kv_heads), which must divide. */
  int64_t dim, v_dim;
  covey_heads_input q;    /* queries by heads by dim */
  covey_heads_input k;    /* keys by kv_heads by dim */
  covey_heads_input v;    /* keys by kv_heads by v_dim */
  covey_heads_output out; /* queries by heads by v_dim */
  covey_output lse;       /* heads by queries, f32 (f64 for f64); or null for none */
  /* Each of the rest may be null for none. The options name their dtypes. */
  covey_scores_input bias;  /* heads by queries by keys; or a mask. Not for a packed batch. */
  const void *sinks;        /* heads, dense */
  const void *alibi_slopes; /* heads, dense */
  /* Heads by queries, dense, in lse's dtype: what rounding took from lse, or 0 if that is infinite.
   * The backward pass needs it to weigh a row whose every bias is huge, such as -1e30. */
  void *lse_remainder;
} covey_attention_problem;

/* Where query i stands among the keys, for the causal mask, the window and ALiBi. */
typedef enum covey_anchor {
  COVEY_BOTTOM_RIGHT = 0, /* At key i + keys - queries: the last query at the last key. */
  COVEY_TOP_LEFT = 1      /* At key i. */
} covey_anchor;

typedef struct covey_attention_options {
  size_t size;       /* sizeof(covey_attention_options) */
  covey_dtype dtype; /* Of q, k, v and out. It has no default. f32 is always true f32. */
  int32_t causal;    /* 1 hides the keys after a query's place. */
  covey_anchor anchor;
  int32_t has_scale; /* 1 to use `scale`. With 0, scale must be 0, and 1 / sqrt(dim) is used. */
  double scale;      /* Any finite number that the sums' type holds. */
  double softcap;    /* If above 0, s becomes softcap * tanh(s / softcap). */
  /* How many keys a query sees towards each side, counting the one at its own place. 0 for all. */
  int64_t window_left, window_right;
  const char *kernel; /* As in covey_gemm_options, but a name from covey_attention_kernel_name. */
  /* 1 makes the backward pass give the same bits each time, which may take longer. The forward pass
   * always does. */
  int64_t deterministic;
  int64_t fresh_outputs;                             /* As in covey_gemm_options. */
  covey_dtype bias_dtype, sinks_dtype, slopes_dtype; /* Any. Each one's default is dtype. */
  /* 1 if each bias is a mask of bytes, in which 0 hides a key. bias_dtype must then be 0. */
  int32_t bias_is_mask;
  /* From 0 up to but not including 1: the chance that a weight becomes 0. The others are divided by
   * 1 - dropout. Which are dropped follows from the seed and from the numbers of the sequence,
   * head, query and key alone, so it is the same on every device and in the backward pass. */
  double dropout;
  uint64_t seed;
  /* Or null. A word in the device's memory that is added to the seed. It is read in stream order,
   * so each replay of a graph can drop other weights. */
  const uint64_t *seed_addend;
} covey_attention_options;

/* Computes `count` independent attentions, and stores no matrix of scores. Memory, streams, graphs,
 * repeatability and the checks on outputs are as for covey_gemm. On a GPU, either pass over a large
 * bias takes scratch memory: a byte for each 64 by 64 of its own elements. Decoding, in which few
 * queries see 512 keys or more, may take 136 KB for each multiprocessor, and one more launch.
 * On Hopper, a single 16-bit problem of at least 64 queries and over 128 keys may run on copies of
 * the arrays that TMA cannot load. Those take scratch too, with dims rounded up to a multiple of 8,
 * and two more launches. */
COVEY_API covey_status covey_attention(covey_context *context,
                                       const covey_attention_options *options,
                                       const covey_attention_problem *problems, int64_t count,
                                       covey_stream stream);

/* A dense array in the device's memory. */
typedef struct covey_indices {
  const void *data;
  covey_index_type type;
} covey_indices;

/* Keys and values in pages of `size` tokens. The problem's k and v are then those of page 0.
 *
 * Row s of the table strings sequence s's pages together into slots: slot i is token i % size of
 * page table[s][i / size]. The sequence's keys fill used_keys[s] slots, from first_slots[s] on. An
 * entry is used if it holds a key that one of the sequence's queries sees. All other entries and
 * slots may hold anything, and sequences may share pages. */
typedef struct covey_pages {
  int64_t size;               /* Up to COVEY_MAX_TOKENS. With 0, all of this struct must be 0. */
  int64_t count;              /* Up to INT32_MAX. */
  int64_t k_stride, v_stride; /* In elements, from one page to the next. */
  covey_input table;          /* sequences by width, int32, in the device's memory */
  int64_t width;              /* A row's slots past COVEY_MAX_TOKENS do not count. */
  covey_indices first_slots;  /* One for each sequence, or null for zeros. */
} covey_pages;

/* Sequences that lie one after the other. Sequence s has the queries of `whole` from q_offsets[s]
 * up to q_offsets[s + 1], and its keys likewise. A query in no sequence sees no key. */
typedef struct covey_varlen_problem {
  size_t size; /* sizeof(covey_varlen_problem) */
  covey_attention_problem whole;
  int64_t sequences;
  covey_indices q_offsets, k_offsets; /* sequences + 1 each, usually from 0. */
  covey_indices used_keys; /* Or null. Sequence s has only the first used_keys[s] of its keys. */
  int64_t slopes_stride;   /* In elements, from one sequence's alibi_slopes to the next one's. */
  /* With pages, used_keys must be there, and k_offsets and whole.keys must be zero. Dropout,
   * lse_remainder and the backward pass are then refused with COVEY_UNSUPPORTED. */
  covey_pages pages;
} covey_varlen_problem;

/* On a GPU this is one launch, and one more for over 2^20 keys, with no scratch memory. Copies and
 * decoding are as for covey_attention, and beside prompts decoding takes a launch of its own.
 * Offsets are bad as for covey_gemm_ragged, and so is an entry of used_keys that is negative or
 * passes its sequence's keys. The CPU refuses them at once. A GPU reports them later, and fills all
 * of out and lse with NaN.
 *
 * The same goes for a paged sequence whose slots are not all within its row of the table. A used
 * entry that names no page is bad too. On a GPU it makes NaN of each row that sees one of its keys,
 * and maybe of other rows of that sequence. */
COVEY_API covey_status covey_varlen_attention(covey_context *context,
                                              const covey_attention_options *options,
                                              const covey_varlen_problem *problem,
                                              covey_stream stream);

/* Sequence s's part of it is a covey_heads_input that starts at data[s * sequence_stride]. */
typedef struct covey_sequences_input {
  const void *data;
  int64_t sequence_stride, token_stride, head_stride, dim_stride;
} covey_sequences_input;

/* Rotary embeddings. At position p, pair i of a head, (x, y), becomes
 * (x cos[p][i] - y sin[p][i], x sin[p][i] + y cos[p][i]). */
typedef struct covey_rotary {
  int64_t dim; /* Even. A head's elements from this one on stay as they are, so 0 is for none. */
  int64_t positions;
  covey_input cos, sin; /* positions by dim / 2 */
  covey_dtype dtype;    /* By default that of k. Beside 16 bits it may be COVEY_F32. */
  int32_t interleaved;  /* 1 if pair i is elements 2 i and 2 i + 1, and not i and i + dim / 2. */
  int32_t
      queries_advance; /* 1 puts query i at the position of new token i, and 0 at the first's. */
  int32_t reserved;    /* Must be zero. */
} covey_rotary;

/* Every sequence gets `tokens` new keys and values. Its token t goes to slot ends[s] + t of its
 * pages, and that is also the key's rotary position. No two tokens may go to the same place. */
typedef struct covey_append_problem {
  size_t size;                        /* sizeof(covey_append_problem) */
  int64_t sequences, tokens, queries; /* The last two are each sequence's. */
  int64_t heads, kv_heads, dim, v_dim;
  covey_sequences_input q;             /* queries by heads by dim; read only for q_out. */
  covey_sequences_input k, v;          /* tokens by kv_heads by dim, and by v_dim */
  covey_heads_output k_pages, v_pages; /* Those of page 0. */
  covey_pages pages;
  covey_indices ends; /* The slot after each sequence's last key so far. It is left as it is. */
  int64_t end;        /* That of all sequences, if `ends` is null. */
  covey_rotary rotary;
  /* What covey_varlen_attention then takes. Each is dense, or null if it is not wanted. */
  void *q_out;        /* sequences * queries by heads by dim: q, rotated. */
  int32_t *q_offsets; /* sequences + 1 multiples of `queries`. */
  int32_t *used_keys; /* ends[s] + tokens - pages.first_slots[s] */
  /* For a cache without pages: the table in which sequence s has page s alone. With it,
   * pages.table must be null and pages.width 1. */
  int32_t *own_pages;
} covey_append_problem;

/* Appends, and then runs covey_varlen_attention on `attention`, unless that is null. Both are
 * checked before either starts, and share the options. On a GPU the append is one launch.
 *
 * A sequence is bad if its end is negative, if its new tokens pass its row of the table, if it
 * needs a rotary position that is not there, or if its first slot is negative or passes its end. So
 * is an entry that a new token needs and that names no page. The CPU refuses all this at once. A
 * GPU reports it later, and skips that sequence's or that entry's tokens. A bad sequence there gets
 * NaN in q_out and -1 in used_keys. */
COVEY_API covey_status covey_append_keys(covey_context *context,
                                         const covey_attention_options *options,
                                         const covey_append_problem *problem,
                                         const covey_varlen_problem *attention,
                                         covey_stream stream);

/* In elements, from each array of one member of a batch to that of the next. Members share an input
 * whose stride is 0, and such a d_bias gets their sum. The gradients' are for the backward pass. */
typedef struct covey_member_strides {
  int64_t q, k, v, out, lse, bias, sinks, alibi_slopes, lse_remainder;
  int64_t d_out, d_lse, d_q, d_k, d_v, d_bias, d_sinks;
} covey_member_strides;

/* Attentions of one size and layout, as in arrays of four dimensions. */
typedef struct covey_batched_problem {
  size_t size; /* sizeof(covey_batched_problem) */
  covey_attention_problem first;
  int64_t members; /* With none, nothing is written. */
  covey_member_strides strides;
  /* Members by keys, in bytes; or null. 0 hides a key from all of that member's queries, whose
   * places stay as they are. Keys before a member's first visible one or after its last are
   * padding: no value of theirs reaches a result. Those in a gap between visible keys must be
   * finite. */
  covey_input key_mask;
} covey_batched_problem;

/* The same as covey_attention on the list of the members, in as many launches as one of them takes.
 */
COVEY_API covey_status covey_batched_attention(covey_context *context,
                                               const covey_attention_options *options,
                                               const covey_batched_problem *problem,
                                               covey_stream stream);

/* The gradients of one attention's arrays, each of that array's shape and dtype. 192 bytes. */
typedef struct covey_attention_gradients {
  covey_heads_input d_out;
  covey_input d_lse; /* Or null for zeros. */
  covey_heads_output d_q, d_k, d_v;
  covey_scores_output d_bias; /* Or null for none. It needs a bias that is no mask. */
  void *d_sinks;              /* Or null for none. It needs sinks, and is dense, in lse's dtype. */
} covey_attention_gradients;

/* The backward pass. Options and problems are the forward pass's, whose out and lse are only read
 * and must both be there. Every element of d_q, d_k and d_v is written: 0 for a query that sees no
 * key and for a key that no query sees. Each weight, exp(s - lse), is kept within 0 and 1.
 *
 * On a GPU a call takes a few launches, and scratch memory: at most 4 (dim + 16) bytes for each
 * head of each query, and none for a problem of up to 128 keys, 512 queries and 32,768 heads of
 * queries that wants neither d_bias nor d_sinks. Copies are as for covey_attention. */
COVEY_API covey_status covey_attention_backward(covey_context *context,
                                                const covey_attention_options *options,
                                                const covey_attention_problem *problems,
                                                const covey_attention_gradients *gradients,
                                                int64_t count, covey_stream stream);

/* The same for a packed batch, whose scratch follows from `whole`. On a GPU, bad offsets make all
 * three gradients NaN. */
COVEY_API covey_status covey_varlen_attention_backward(covey_context *context,
                                                       const covey_attention_options *options,
                                                       const covey_varlen_problem *problem,
                                                       const covey_attention_gradients *gradients,
                                                       covey_stream stream);

/* The same for a batch. `gradients` are the first member's. */
COVEY_API covey_status covey_batched_attention_backward(covey_context *context,
                                                        const covey_attention_options *options,
                                                        const covey_batched_problem *problem,
                                                        const covey_attention_gradients *gradients,
                                                        covey_stream stream);

/* ---- Expert layers --------------------------------------------------------------------------- */

/* Larger layers are refused with COVEY_UNSUPPORTED, as are those in which a stack, or a matrix with
 * a row for each token or choice, would pass COVEY_MAX_OUTPUT_ELEMENTS. */
#define COVEY_MAX_EXPERTS (INT64_C(1) << 16)
#define COVEY_MAX_CHOICES (INT64_C(1) << 29)    /* each of tokens, top_k and their product */
#define COVEY_MAX_LAYER_SIDE (INT64_C(1) << 24) /* each of hidden_size, width and the ranks */

/* Each token chooses top_k experts, maybe one several times. Token t's j-th is choice number
 * t * top_k + j. A choice whose index is -1 or `experts` is skipped.
 *
 * Any other index outside the experts is bad. The CPU refuses it at once. A GPU reports it later
 * (see covey_check_errors) and sorts it with the skipped ones. Its token's row of `out` becomes
 * NaN, as do all gradients of a backward pass, and all of covey_route's offsets become -1. */
typedef struct covey_choices {
  int64_t tokens, top_k, experts;
  covey_input index; /* tokens by top_k, in the device's memory */
  covey_index_type type;
  int32_t reserved; /* Must be zero. */
} covey_choices;

/* Sorts the choices by expert, keeping their order within each, with the skipped ones last. The
 * three outputs are dense arrays in the device's memory, which overlap neither each other nor the
 * choices. What has no elements may be null. */
typedef struct covey_route_problem {
  size_t size; /* sizeof(covey_route_problem) */
  covey_choices choices;
  int32_t *offsets; /* For each expert, the end of its rows, as covey_gemm_ragged takes them. */
  int32_t *order;   /* For each row, its choice's number. */
  int32_t *rows;    /* For each choice, its row. */
} covey_route_problem;

/* On a GPU this is one launch for up to 4,096 choices. More take two, or up to five for over 1,151
 * experts, and scratch memory: at most 300 (experts + 256) bytes, and never over 300,000. The host
 * never reads the choices. */
COVEY_API covey_status covey_route(covey_context *context, const covey_route_problem *problem,
                                   covey_stream stream);

/* Element (i, j) of expert e's matrix is data[e * expert_stride + i * row_stride + j * col_stride],
 * under covey_input's rules. */
typedef struct covey_stack_input {
  const void *data;
  int64_t expert_stride, row_stride, col_stride;
} covey_stack_input;

/* Like covey_stack_input, but a stride may be zero only along a side of length 1. */
typedef struct covey_stack_output {
  void *data;
  int64_t expert_stride, row_stride, col_stride;
} covey_stack_output;

typedef enum covey_activation {
  COVEY_SILU = 0,      /* x / (1 + exp(-x)) */
  COVEY_GELU = 1,      /* x (1 + erf(x / sqrt(2))) / 2 */
  COVEY_GELU_TANH = 2, /* x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2 */
  COVEY_RELU = 3,      /* max(x, 0), which keeps a NaN and has slope 0 at 0 */
  COVEY_IDENTITY = 4   /* x */
} covey_activation;

/* How the activation f turns a projection p, of P elements, into `width` elements a. */
typedef enum covey_gating {
  COVEY_GATE_CONCATENATED = 0, /* a[i] = f(p[i]) * p[width + i], and P = 2 width */
  COVEY_GATE_INTERLEAVED = 1,  /* a[i] = f(p[2 i]) * p[2 i + 1], and P = 2 width */
  COVEY_GATE_NONE = 2          /* a[i] = f(p[i]), and P = width */
} covey_gating;

/* What a gated layer makes of a gate g and its partner u, in place of f(g) * u. With the limit L,
 * v is u clamped to within -L and L. A NaN stays one, and a value at a limit keeps its slope. */
typedef enum covey_clamp {
  COVEY_CLAMP_NONE = 0,
  COVEY_CLAMP_BEFORE = 1, /* f(min(g, L)) * v */
  COVEY_CLAMP_AFTER = 2,  /* min(f(g), L) * v */
  COVEY_CLAMP_GPT_OSS = 3 /* x / (1 + exp(-1.702 x)) * (v + 1), where x = min(g, L). f is SiLU. */
} covey_clamp;

/* A low-rank adapter for a stack of N by K weights. Where expert e's weights multiply x, the layer
 * adds b[e] (a[e] x) to the result, and never forms b[e] a[e]. The inner product and that sum are
 * each rounded once more to the dtype. x is taken before quantize_activations rounds it. */
typedef struct covey_lora {
  int64_t rank;        /* 0 for no adapter. */
  covey_stack_input a; /* experts by rank by K */
  covey_stack_input b; /* experts by N by rank */
} covey_lora;

typedef struct covey_experts_options {
  size_t size;               /* sizeof(covey_experts_options) */
  covey_dtype dtype;         /* Of all but the routing weights. It has no default. */
  covey_dtype weights_dtype; /* Of those and their gradient: any. The default is dtype. */
  covey_activation activation;
  covey_gating gating;
  int64_t allow_tf32;    /* As in covey_gemm_options. */
  int64_t fresh_outputs; /* Likewise. */
  /* Each is null, or says how that stack is stored. It is host memory, and is free for reuse on
   * return. A quantised stack has no gradient. */
  const covey_quantization *gate_up_quantization, *down_quantization;
  double limit; /* Above 0 with a clamp, and otherwise 0. Rounded to f32 unless the dtype is f64. */
  covey_clamp clamp;
  int32_t reserved; /* Must be zero. */
  /* 1 rounds each token, and each a below, to e4m3 before its product. Each 128 columns of a row
   * get the f32 scale max(their largest magnitude, 1e-4) / 448, or NaN if one is not finite, and
   * each element is the nearest to its f32 quotient. A stack that a forward pass reads must then be
   * one that a_quantization allows as B. A backward pass ignores this. */
  int64_t quantize_activations;
  covey_lora gate_up_lora, down_lora; /* A function reads those of the stacks that it reads. */
} covey_experts_options;

/* For each choice of an expert e by a token t that is not skipped:
 *
 *   p = gate_up[e] hidden[t] + gate_up_bias[e];  a = activation(p);  y = down[e] a + down_bias[e]
 *
 * and out[t] is the sum of weights[t][j] * y over the token's choices, in their order; 0 if it has
 * none. Each of p, a, y and out is rounded once to the dtype. Transposed weights are a matter of
 * strides. What a function does not name, and what has no elements, may be null. */
typedef struct covey_experts_problem {
  size_t size; /* sizeof(covey_experts_problem) */
  covey_choices choices;
  int64_t hidden_size, width;
  covey_input hidden;        /* tokens by hidden_size */
  covey_input weights;       /* tokens by top_k */
  covey_stack_input gate_up; /* experts by P by hidden_size */
  covey_input gate_up_bias;  /* experts by P, or null for none */
  covey_stack_input down;    /* experts by hidden_size by width */
  covey_input down_bias;     /* experts by hidden_size, or null for none */
  covey_output projected;    /* choices by P: each p in covey_route's row, and 0 if it is skipped */
  covey_output out;          /* tokens by hidden_size */
} covey_experts_problem;

/* The whole layer, which does not use `projected`. On a GPU it is a few launches, which read the
 * choices in stream order; a graph reads them at each replay. The same version, device, layouts and
 * choices give the same bits. Overlaps are refused as in covey_gemm, and nothing is in place.
 *
 * This and the five functions below take scratch memory for each choice, on the CPU too: at most
 * hidden_size + P + width elements, twice the larger rank, and covey_route's arrays, with all
 * lengths rounded up to 64. On a GPU one covey_gemm_ragged's scratch may come on top. */
COVEY_API covey_status covey_experts(covey_context *context, const covey_experts_options *options,
                                     const covey_experts_problem *problem, covey_stream stream);

/* The layer in two halves, for training or for an activation of the caller's own between them. The
 * first writes `projected` from hidden, gate_up and its bias. The second only reads it, and writes
 * `out` from it, the weights, down and its bias. */
COVEY_API covey_status covey_experts_up(covey_context *context,
                                        const covey_experts_options *options,
                                        const covey_experts_problem *problem, covey_stream stream);
COVEY_API covey_status covey_experts_down(covey_context *context,
                                          const covey_experts_options *options,
                                          const covey_experts_problem *problem,
                                          covey_stream stream);

/* Both halves in one call, which writes `projected` and `out`. It routes once, and on Hopper
 * activates in the first product's epilogue. */
COVEY_API covey_status covey_experts_for_training(covey_context *context,
                                                  const covey_experts_options *options,
                                                  const covey_experts_problem *problem,
                                                  covey_stream stream);

typedef struct covey_lora_gradients {
  covey_stack_output d_a, d_b;
} covey_lora_gradients;

/* Each has the shape and dtype of its namesake. An output that is null is not computed. All of the
 * others is written: 0 for a skipped choice and for an idle expert. */
typedef struct covey_experts_gradients {
  size_t size; /* sizeof(covey_experts_gradients) */
  covey_input d_out;
  covey_output d_weights;
  covey_stack_output d_down;
  covey_output d_down_bias;
  covey_output d_projected;
  covey_output d_hidden;
  covey_stack_output d_gate_up;
  covey_output d_gate_up_bias;
  covey_lora_gradients d_gate_up_lora, d_down_lora;
} covey_experts_gradients;

/* The second half's backward pass reads that half's inputs and d_out, and writes d_weights, d_down,
 * d_down_bias, d_down_lora and d_projected. The first half's reads hidden, gate_up, its adapter and
 * d_projected, and writes the rest. Both give the same bits each time.
 *
 * In f16, d_down is made from d_out times the routing weight, and d_out times `down` stays in f32.
 * So nothing overflows sooner than when each step of the formulas is differentiated in turn, but
 * for d_out times down_lora.b, which is rounded to f16 before the routing weight applies. */
COVEY_API covey_status covey_experts_down_backward(covey_context *context,
                                                   const covey_experts_options *options,
                                                   const covey_experts_problem *problem,
                                                   const covey_experts_gradients *gradients,
                                                   covey_stream stream);
COVEY_API covey_status covey_experts_up_backward(covey_context *context,
                                                 const covey_experts_options *options,
                                                 const covey_experts_problem *problem,
                                                 const covey_experts_gradients *gradients,
                                                 covey_stream stream);

/* ---- LoRA: an adapter for each token --------------------------------------------------------- */

typedef struct covey_lora_options {
  size_t size;           /* sizeof(covey_lora_options) */
  covey_dtype dtype;     /* Of all but the index. It has no default. */
  int32_t allow_tf32;    /* As in covey_gemm_options. */
  int64_t fresh_outputs; /* Likewise. */
} covey_lora_options;

/* With g = index[t * index_stride]:  out[t] = base[t] + scale * b[g] (a[g] x[t])
 *
 * The inner product is rounded to the dtype, and the scaled one may be. Where g is -1, x[t] is not
 * used and out[t] gets the bits of base[t]. An adapter that no token names is not used.
 *
 * Any other g outside the adapters is bad. The CPU refuses it at once. A GPU reports it later (see
 * covey_check_errors) and makes out[t] NaN; but if base is out, that row is not touched.
 *
 * The limits are an expert layer's: COVEY_MAX_CHOICES tokens, COVEY_MAX_EXPERTS adapters, and
 * COVEY_MAX_LAYER_SIDE for n, k and the rank. What has no elements may be null. */
typedef struct covey_lora_problem {
  size_t size; /* sizeof(covey_lora_problem) */
  int64_t tokens, adapters, n, k;
  const void *index; /* In the device's memory. The tokens may come in any order. */
  int64_t index_stride;
  covey_index_type index_type;
  int32_t reserved; /* Must be zero. */
  covey_lora lora;  /* a is adapters by rank by k, and b is adapters by n by rank. */
  covey_input x;    /* tokens by k */
  covey_input base; /* tokens by n, or null for zeros; may be out itself, with its strides */
  covey_output out; /* tokens by n */
  double scale;     /* Rounded to f32 unless the dtype is f64. With 0, x, a and b are not used. */
} covey_lora_problem;

/* On a GPU this is one launch or a few, which read the index in stream order; a graph reads it at
 * each replay. The same version, device, layouts and index give the same bits. Overlaps are refused
 * as in covey_gemm. A call with an empty output reads no index.
 *
 * This and the backward pass take scratch memory for each token, on the CPU too: covey_route's
 * arrays, and either 64 bytes for each unit of rank or at most k + n + 2 rank elements, with all
 * lengths rounded up to 64. On a GPU one covey_gemm_ragged's scratch may come on top. */
COVEY_API covey_status covey_apply_lora(covey_context *context, const covey_lora_options *options,
                                        const covey_lora_problem *problem, covey_stream stream);

/* Each has the shape and dtype of its namesake. An output that is null is not computed. All of the
 * others is written: 0 for a token without an adapter and for an idle adapter. On a GPU a bad index
 * makes all of it NaN, but for the rows of those tokens. The gradient of base is d_out itself. */
typedef struct covey_apply_lora_gradients {
  size_t size; /* sizeof(covey_apply_lora_gradients) */
  covey_input d_out;
  covey_output d_x;
  covey_lora_gradients d_lora;
} covey_apply_lora_gradients;

/* It ignores base and out, and gives the same bits each time. */
COVEY_API covey_status covey_apply_lora_backward(covey_context *context,
                                                 const covey_lora_options *options,
                                                 const covey_lora_problem *problem,
                                                 const covey_apply_lora_gradients *gradients,
                                                 covey_stream stream);

/* ---- Quantising ------------------------------------------------------------------------------ */

/* Each block of x gets the least scale that brings its largest magnitude within 448 (e4m3), 6
 * (e2m1) or 7 (int4), or 1 if that is 0. Each element is the nearest to x over its scales, and a
 * tie goes to the even code. Only where the largest element would come back infinite in the dtype
 * is the scale one step less. A block that holds a NaN or an infinity, or that no scale reaches,
 * gets a NaN scale and elements of 0.
 *
 * Global scales may be given beside scales of COVEY_SCALE_E4M3, as one f32 for each whole matrix.
 * Each becomes the least with which all finite blocks fit. With no elements nothing is written. */
typedef struct covey_quantize_problem {
  size_t size;           /* sizeof(covey_quantize_problem) */
  covey_dtype dtype;     /* Of x. It has no default. */
  int32_t fresh_outputs; /* As in covey_gemm_options. */
  /* Each up to COVEY_MAX_QUANTIZED_SIDE, and their product up to COVEY_MAX_OUTPUT_ELEMENTS. */
  int64_t groups, rows, cols;
  covey_stack_input x;
  covey_stack_output data; /* The elements. Its strides count bytes. */
  /* As a product takes it afterwards. Here its scales are outputs, under covey_output's rules. */
  covey_quantization quantization;
} covey_quantize_problem;

/* On a GPU, aligned rows in the usual blocks take one launch, which reads x once. Global scales, or
 * blocks of over 16,384 elements, take a launch before it and scratch memory: at most 32 KB, and 8
 * bytes for each matrix and each such block. Every device gives the same values. */
COVEY_API covey_status covey_quantize(covey_context *context, const covey_quantize_problem *problem,
                                      covey_stream stream);

/* ---- Errors that only the device can see ----------------------------------------------------- */

/* A context keeps the first fault that its work meets in a table, in offsets or in choices. The
 * next function that computes with the context (covey_plan_run too) takes that fault without
 * waiting: it does nothing, and returns COVEY_INVALID_ARGUMENT with a message that names the
 * earlier operation and the bad entry. Faults that were met in between are forgotten.
 *
 * This function waits for `stream` and then takes the fault in the same way, if there is one.
 * During a capture of `stream` it returns COVEY_UNSUPPORTED and leaves the capture intact. */
COVEY_API covey_status covey_check_errors(covey_context *context, covey_stream stream);

/* ---- Seeing what runs ------------------------------------------------------------------------ */

/* Checks the list as covey_gemm does, runs nothing, and sets kernels[i] to the name of the kernel
 * that problem i would get, or to "none" if its output is empty. The names are static strings. */
COVEY_API covey_status covey_gemm_explain(const covey_context *context,
                                          const covey_gemm_options *options,
                                          const covey_gemm_problem *problems, int64_t count,
                                          const char **kernels);

/* The same for a plan as it is bound now. `count` must be its number of problems. */
COVEY_API covey_status covey_plan_explain(covey_plan *plan, const char **kernels, int64_t count);

/* The same for a ragged product, which has one kernel. Its offsets are not read. *k_parts becomes
 * the number of blocks that share each tile's K: 1, or more where tiles are few and K is long.
 * For a cut along K that is the number for a group that has all of it. */
COVEY_API covey_status covey_gemm_ragged_explain(const covey_context *context,
                                                 const covey_gemm_options *options,
                                                 const covey_ragged_problem *problem,
                                                 const char **kernel, int32_t *k_parts);

/* The index-th kernel that this context has for products of `dtype`, or null past the last.
 * The set differs between devices and versions: ask for names, do not store them. */
COVEY_API const char *covey_kernel_name(const covey_context *context, covey_dtype dtype,
                                        int32_t index);

/* As covey_gemm_explain, covey_gemm_ragged_explain and covey_kernel_name, for attention. Blocks
 * that share a tile share out its keys. A packed batch's backward pass gets the kernel that its
 * `whole` gets, unless its average sequence is too short for that one. */
COVEY_API covey_status covey_attention_explain(const covey_context *context,
                                               const covey_attention_options *options,
                                               const covey_attention_problem *problems,
                                               int64_t count, const char **kernels);
COVEY_API covey_status covey_varlen_attention_explain(const covey_context *context,
                                                      const covey_attention_options *options,
                                                      const covey_varlen_problem *problem,
                                                      const char **kernel, int32_t *key_parts);
COVEY_API covey_status covey_attention_backward_explain(const covey_context *context,
                                                        const covey_attention_options *options,
                                                        const covey_attention_problem *problems,
                                                        const covey_attention_gradients *gradients,
                                                        int64_t count, const char **kernels);
/* For the forward pass if `gradients` is null, and otherwise for the backward pass. */
COVEY_API covey_status covey_batched_attention_explain(const covey_context *context,
                                                       const covey_attention_options *options,
                                                       const covey_batched_problem *problem,
                                                       const covey_attention_gradients *gradients,
                                                       const char **kernel, int32_t *key_parts);
COVEY_API const char *covey_attention_kernel_name(const covey_context *context, covey_dtype dtype,
                                                  int32_t index);

/* Checks as covey_experts does, and names the path that it would take: "composed", which is the two
 * halves' work; a shorter one, such as "few_tokens"; or "none" without tokens. */
COVEY_API covey_status covey_experts_explain(const covey_context *context,
                                             const covey_experts_options *options,
                                             const covey_experts_problem *problem,
                                             const char **path);

/* The same for covey_apply_lora: "composed", a shorter path, or "none" for an empty output. */
COVEY_API covey_status covey_apply_lora_explain(const covey_context *context,
                                                const covey_lora_options *options,
                                                const covey_lora_problem *problem,
                                                const char **path);

/* The loaded library's version, as "major.minor.patch". */
COVEY_API const char *covey_version(void);

/* The GPU code in this build, such as "sm_80 sm_90a compute_80"; empty if it was left out. */
COVEY_API const char *covey_gpu_targets(void);

#ifdef __cplusplus
}
#endif

#endif /* COVEY_H */
