#include "attention/record.h"

#include "attention/choose_decode.h"
#include "attention/score_arrays.h"

enum {
  MOST_SEQUENCES_WITHOUT_SCRATCH = 16,
  /* Those that an average query sees. With fewer, long tiles lose too much at their edges. */
  LEAST_KEYS_OF_LONG_FORWARD = 1280,
  LEAST_KEYS_OF_LONG_BACKWARD = 448
};

static covey_heads_input tidied(covey_heads_input given, int64_t tokens, int64_t heads,
                                int64_t dim) {
  const int64_t harmless = COVEY_MAX_HEAD_DIM;
  if (tokens == 0 || dim == 0) return (covey_heads_input){NULL, harmless, harmless, 1};
  return (covey_heads_input){given.data, tokens > 1 ? given.token_stride : harmless,
                             heads > 1 ? given.head_stride : harmless,
                             dim > 1 ? given.dim_stride : 1};
}

/* TMA's rules, for 16-bit elements. A head's address is worked out, so its stride may be 0. */
static bool has_map(covey_heads_input heads, int64_t dim, int64_t member_stride) {
  return dim > 0 && heads.dim_stride == 1 && covey_is_map_stride(heads.token_stride) &&
         (uintptr_t)heads.data % 16 == 0 &&
         (dim | heads.token_stride | heads.head_stride | member_stride) % 8 == 0;
}

bool covey_can_map(covey_heads_input given, int64_t tokens, int64_t heads, int64_t dim,
                   int64_t member_stride) {
  return has_map(tidied(given, tokens, heads, dim), dim, member_stride);
}

/* A caller who names a kernel gets it. */
bool covey_is_too_long_for_sm90(const covey_attention_call *call, int64_t tokens) {
  const int64_t window = covey_mask_reach(call->scores.mask) + 1;
  return !call->kernel && covey_min(window, tokens) > COVEY_MOST_TOKENS_IN_ONE_LEVEL;
}

/* Of a packed batch the host knows only the average, and with pages not even that. */
static bool needs_two_levels(const covey_attention_call *call, int64_t tokens) {
  return tokens > COVEY_MOST_TOKENS_IN_ONE_LEVEL && !call->paging &&
         covey_is_too_long_for_sm90(call,
                                    covey_ceil_div(tokens, covey_sequences_of(call->packing)));
}

/* The most heads of a group that fill a band nearly whole. Few queries fill no band anyway. */
static int pack_of(int64_t group, int64_t typical_queries) {
  for (int pack = (int)covey_min(group, COVEY_BAND_ROWS); pack > 1; --pack) {
    if (group % pack != 0) continue;
    if (COVEY_BAND_ROWS % pack <= 4 || typical_queries <= COVEY_BAND_ROWS / pack) return pack;
  }
  return 1;
}

static void set_pack(covey_attention_record *record, int64_t heads, int64_t group, int pack) {
  record->head_sets = (int32_t)heads / pack;
  record->sets_per_kv = (int32_t)group / pack;
  record->pack_inverse = 65536 / pack + 1;
  record->pack = (uint8_t)pack;
  record->band_tokens = (uint8_t)(COVEY_BAND_ROWS / pack);
}

/* By an average query of an average sequence. */
static int64_t keys_seen(const covey_attention_call *call, const covey_attention_problem *p) {
  const covey_mask mask = call->scores.mask;
  const int64_t keys =
      covey_min(p->keys / covey_sequences_of(call->packing), covey_mask_reach(mask));
  return covey_mask_is_triangular(mask) ? keys / 2 : keys;
}

/* A packed batch of short sequences may hide a long one, which only a small batch can afford. */
static bool needs_deltas(const covey_attention_call *call, const covey_attention_problem *p) {
  const int64_t sequences =
      covey_min(covey_sequences_of(call->packing), MOST_SEQUENCES_WITHOUT_SCRATCH);
  return p->keys > COVEY_KEYS_WITHOUT_SCRATCH * sequences ||
         p->queries > COVEY_QUERIES_WITHOUT_SCRATCH * sequences ||
         covey_members_of(call) * p->queries * p->heads > COVEY_ROWS_WITHOUT_SCRATCH;
}

/* Going forward a long tile has three bands, and takes about as long as 2.5 of another's. That is
 * lost again if its last wave is much emptier. */
static bool is_long(const covey_attention_call *call, const covey_attention_problem *p,
                    covey_gpu_facts gpu) {
  if (keys_seen(call, p) <
      (call->gradients ? LEAST_KEYS_OF_LONG_BACKWARD : LEAST_KEYS_OF_LONG_FORWARD))
    return false;
  if (call->gradients) return true;
  const int64_t sequences = covey_sequences_of(call->packing), group = p->heads / p->kv_heads;
  const int64_t bands = covey_ceil_div(p->queries / sequences * group, COVEY_BAND_ROWS);
  const int64_t sets =
      covey_min(sequences * covey_members_of(call) * call->count, gpu.multiprocessors) *
      p->kv_heads;
  return 5 * covey_ceil_div(sets * covey_ceil_div(bands, 3), gpu.multiprocessors) <
         4 * covey_ceil_div(sets * covey_ceil_div(bands, 2), gpu.multiprocessors);
}

static bool suits(const covey_attention_call *call, const covey_attention_problem *p,
                  covey_gpu_facts gpu, covey_attention_kernel kernel,
                  covey_attention_kernel forced) {
  /* Left padding can make a tile's keys start where no box of the bias can. */
  if (kernel == COVEY_LEAN_MOD_64)
    return !call->gradients && !call->paging && forced != COVEY_SCORE_MOD_64 &&
           (!p->bias.data || (covey_maps_bias(call, p) && !covey_has_key_mask(call)));
  if (!covey_is_narrow(kernel)) return true;
  if (call->paging || covey_has_key_mask(call)) return false;
  if (call->gradients ? !needs_deltas(call, p) : p->sinks != NULL) return false;
  return kernel != COVEY_SM90_64_LONG || (call->kernel ? forced == kernel : is_long(call, p, gpu));
}

/* The narrowest that takes the dims and is as wide as a forced one, or else the generic kernel. */
static covey_attention_kernel sm90_kernel_for(const covey_attention_call *call,
                                              const covey_attention_problem *p,
                                              covey_gpu_facts gpu) {
  const covey_attention_kernel forced = covey_forced_attention(call);
  const bool modifies = covey_needs_score_mod(call, p) || covey_is_score_mod(forced);
  int64_t dim = p->dim, v_dim = p->v_dim;
  if (call->kernel) {
    const covey_attention_shape least = covey_attention_shape_of(COVEY_FORWARD, forced);
    if (dim < least.dim) dim = least.dim;
    if (v_dim < least.v_dim) v_dim = least.v_dim;
  }
  for (int kernel = modifies ? COVEY_LEAN_MOD_64 : COVEY_SM90_64_LONG;
       kernel >= 0 && covey_is_score_mod(kernel) == modifies; --kernel) {
    const covey_attention_shape shape = covey_attention_shape_of(COVEY_FORWARD, kernel);
    if (dim <= shape.dim && v_dim <= shape.v_dim && suits(call, p, gpu, kernel, forced))
      return kernel;
  }
  return COVEY_GENERIC_ATTENTION;
}

/* All but its rows' layout. */
static inline void start_record(const covey_attention_call *call, const covey_attention_problem *p,
                                covey_attention_record *record) {
  const covey_heads_input out =
      tidied(covey_heads_as_input(p->out), p->queries, p->heads, p->v_dim);
  const int64_t stored = call->paging ? call->paging->page_size : p->keys;
  *record = (covey_attention_record){
      .q = tidied(p->q, p->keys > 0 ? p->queries : 0, p->heads, p->dim),
      .k = tidied(p->k, stored, p->kv_heads, p->dim),
      .v = tidied(p->v, stored, p->kv_heads, p->v_dim),
      .out = {p->out.data, out.token_stride, out.head_stride, out.dim_stride},
      .lse = p->lse,
      .scores = {.scale = covey_scale_of(&call->scores, p->dim)},
      .queries = (int32_t)p->queries,
      .keys = (int32_t)p->keys,
      .dim = (int16_t)p->dim,
      .v_dim = (int16_t)p->v_dim};
}

static bool has_aligned_pages(const covey_attention_call *call) {
  const covey_paging *paging = call->paging;
  return !paging || paging->pages <= 1 ||
         (uint64_t)(paging->k_stride | paging->v_stride) * covey_dtype_size(call->dtype) % 16 == 0;
}

static bool has_aligned_rows(const covey_attention_call *call, covey_heads_input heads, int64_t dim,
                             int64_t member_stride) {
  const uint64_t elements =
      (uint64_t)(dim | heads.token_stride | heads.head_stride | member_stride);
  return heads.dim_stride == 1 &&
         ((uintptr_t)heads.data | elements * covey_dtype_size(call->dtype)) % 16 == 0;
}

static covey_attention_kernel choose(const covey_attention_call *call,
                                     const covey_attention_problem *p, covey_gpu_facts gpu,
                                     covey_attention_record *record) {
  start_record(call, p, record);
  const covey_heads_input q = record->q, out = covey_heads_as_input(record->out);
  const int64_t group = p->heads / p->kv_heads;
  const int pack =
      group > 1 && !covey_maps_bias(call, p) && covey_is_map_stride(q.head_stride) &&
              covey_is_map_stride(out.head_stride)
          ? pack_of(group, covey_ceil_div(p->queries, covey_sequences_of(call->packing)))
          : 1;
  set_pack(record, p->heads, group, pack);

  const covey_member_strides *members = covey_member_strides_of(call);
  const bool fits_sm90 = covey_has_attention_kernel(gpu, call->dtype, COVEY_SM90_64) &&
                         has_map(q, p->dim, members->q) && has_map(record->k, p->dim, members->k) &&
                         has_map(record->v, p->v_dim, members->v) &&
                         has_map(out, p->v_dim, members->out) && has_aligned_pages(call);
  const bool has_wide_bias = p->bias.data && call->scores.bias_dtype == COVEY_F64;
  if (!fits_sm90 || has_wide_bias || needs_two_levels(call, p->keys))
    return COVEY_GENERIC_ATTENTION;
  const covey_attention_kernel kernel = sm90_kernel_for(call, p, gpu);
  return kernel != COVEY_GENERIC_ATTENTION &&
                 covey_convert_scores_for_sm90(&call->scores, !covey_is_score_mod(kernel),
                                               &record->scores)
             ? kernel
             : COVEY_GENERIC_ATTENTION;
}

static void make_decode_record(const covey_attention_call *call,
                               const covey_attention_problem *problem,
                               covey_attention_record *record) {
  start_record(call, problem, record);
  const int rows = covey_decode_rows(call, problem);
  const int64_t group = problem->heads / problem->kv_heads;
  int pack = (int)covey_min(group, rows);
  while (group % pack != 0) --pack;
  set_pack(record, problem->heads, group, pack);
  record->band_tokens = (uint8_t)(rows / pack);
  record->width_shift = (uint8_t)covey_width_shift_of(problem);
  const covey_member_strides *members = covey_member_strides_of(call);
  record->has_aligned_rows = has_aligned_rows(call, record->q, record->dim, members->q) &&
                             has_aligned_rows(call, record->k, record->dim, members->k) &&
                             has_aligned_rows(call, record->v, record->v_dim, members->v) &&
                             has_aligned_pages(call);
}

covey_attention_kernel covey_choose_attention(const covey_attention_call *call,
                                              const covey_attention_problem *problem,
                                              covey_gpu_facts gpu, bool is_decoded,
                                              covey_attention_record *record) {
  if (!covey_attention_has_output(problem)) return COVEY_NO_ATTENTION_KERNEL;
  if (!is_decoded) return choose(call, problem, gpu, record);
  make_decode_record(call, problem, record);
  return COVEY_DECODE;
}

covey_attention_kernel covey_choose_summary(const covey_attention_call *call,
                                            const covey_attention_problem *problem,
                                            covey_backward_record *record) {
  if (!covey_pass_writes(call, problem) || !covey_summary_bytes(call, problem))
    return COVEY_NO_ATTENTION_KERNEL;
  *record = (covey_backward_record){
      .first = {.queries = (int32_t)problem->queries, .keys = (int32_t)problem->keys},
      .members = covey_members_of(call)};
  set_pack(&record->first, problem->heads, 1, 1);
  return COVEY_GENERIC_ATTENTION;
}

static uintptr_t take(uintptr_t *scratch, int64_t bytes) {
  const uintptr_t start = *scratch;
  *scratch += (uintptr_t)(bytes + 15) / 16 * 16;
  return start;
}

/* Makes keys the rows, of a record that has queries for them. */
static void transpose(covey_backward_record *record, const covey_attention_problem *p,
                      covey_heads_input d_k, covey_heads_input d_v) {
  covey_attention_record *r = &record->first;
  const covey_heads_input q = r->q, d_out = record->second;
  r->q = r->k;
  record->second = r->v;
  r->k = q;
  r->v = d_out;
  r->out = covey_heads_as_output(d_k);
  record->second_gradient = covey_heads_as_output(d_v);
  r->queries = (int32_t)p->keys;
  r->keys = (int32_t)p->queries;
  set_pack(r, p->kv_heads, 1, 1);
  record->column_heads = (int32_t)(p->heads / p->kv_heads);
}

/* Adding d_q up in scratch saves two of seven products and half of the work on the scores. It costs
 * three more passes over d_q's size, which pays only if a query sees enough keys. */
static bool fusing_pays(const covey_attention_call *call, const covey_attention_problem *p,
                        covey_attention_kernel kernel) {
  const int64_t seen = keys_seen(call, p);
  /* Most of a packed batch's work is in sequences that are longer than the average. */
  if (kernel == COVEY_SM90_128 || kernel == COVEY_SM90_96)
    return seen >= (call->packing ? 640 : 1024);
  return (kernel == COVEY_SM90_64_LONG && seen >= LEAST_KEYS_OF_LONG_BACKWARD) ||
         (kernel == COVEY_SCORE_MOD_64 && seen >= 256);
}

covey_attention_kernel covey_choose_backward(const covey_attention_call *call, int64_t index,
                                             covey_attention_pass pass, covey_gpu_facts gpu,
                                             uintptr_t *scratch, covey_backward_record *record) {
  const covey_attention_problem *p = &call->problems[index];
  const covey_attention_gradients *g = &call->gradients[index];
  if (!covey_pass_writes(call, p)) return COVEY_NO_ATTENTION_KERNEL;
  const covey_member_strides *members = covey_member_strides_of(call);
  *record = (covey_backward_record){
      .second = tidied(g->d_out, p->queries, p->heads, p->v_dim),
      .d_lse = g->d_lse,
      .scale = covey_scale_of(&call->scores, p->dim),
      .strides = {.second = members->d_out, .result = members->out, .d_lse = members->d_lse},
      .members = covey_members_of(call),
      .scratch_heads = call->batch ? (int32_t)p->heads : 0,
      .column_heads = 1};
  covey_attention_record *r = &record->first;
  covey_attention_kernel kernel = choose(call, p, gpu, r);
  const covey_heads_input d_q = tidied(covey_heads_as_input(g->d_q), p->queries, p->heads, p->dim);
  const covey_heads_input d_k = tidied(covey_heads_as_input(g->d_k), p->keys, p->kv_heads, p->dim);
  const covey_heads_input d_v =
      tidied(covey_heads_as_input(g->d_v), p->keys, p->kv_heads, p->v_dim);
  const bool has_scores = p->queries > 0 && p->heads > 0 && p->keys > 0;
  if (!has_scores || !has_map(record->second, p->v_dim, members->d_out) ||
      !has_map(d_q, p->dim, members->d_q) || !has_map(d_k, p->dim, members->d_k) ||
      !has_map(d_v, p->v_dim, members->d_v) || needs_two_levels(call, p->queries)) {
    kernel = COVEY_GENERIC_ATTENTION;
  }
  if (!covey_is_map_stride(record->second.head_stride) || !covey_is_map_stride(d_q.head_stride) ||
      pass == COVEY_BIAS_GRADIENT)
    set_pack(r, p->heads, p->heads / p->kv_heads, 1);
  record->result = covey_heads_as_input(r->out);
  r->out = covey_heads_as_output(d_q);

  const int64_t rows = covey_members_of(call) * p->queries * p->heads;
  const bool has_deltas = covey_has_bias_gradient(p, g) || (g->d_sinks && rows > 0) ||
                          (has_scores && needs_deltas(call, p));
  /* The fused kernel cannot keep out the NaN of first keys that no query sees. */
  const bool sees_first_key =
      covey_mask_shows_first_key(call->scores.mask) && !covey_has_key_mask(call);
  const bool fuses =
      has_deltas && sees_first_key && !call->deterministic && fusing_pays(call, p, kernel);
  /* NOLINTBEGIN(performance-no-int-to-ptr): the same sums first find the scratch's size */
  if (has_deltas)
    record->deltas = (void *)take(scratch, rows * covey_accumulator_size(call->dtype));
  if (fuses) record->q_sums = (float *)take(scratch, rows * covey_q_sums_pitch(r->dim) * 4);
  /* NOLINTEND(performance-no-int-to-ptr) */

  const bool has_work[COVEY_PASS_COUNT] = {
      [COVEY_DELTAS] = has_deltas,
      [COVEY_BIAS_GRADIENT] = covey_has_bias_gradient(p, g),
      [COVEY_SINKS_GRADIENT] = covey_has_sinks_gradient(p, g),
      [COVEY_ALL_GRADIENTS] = fuses,
      [COVEY_KEY_GRADIENTS] = !fuses && covey_has_key_gradients(p),
      [COVEY_QUERY_GRADIENT] = !fuses && covey_has_query_gradient(p),
      [COVEY_ROUNDING] = fuses};
  if (!has_work[pass]) return COVEY_NO_ATTENTION_KERNEL;
  if (pass == COVEY_SINKS_GRADIENT) r->out.data = g->d_sinks;
  if (pass == COVEY_BIAS_GRADIENT) {
    r->out = (covey_heads_output){g->d_bias.data, g->d_bias.query_stride, g->d_bias.head_stride,
                                  g->d_bias.key_stride};
  }
  if (covey_is_helper(pass)) return COVEY_GENERIC_ATTENTION;
  if (covey_rows_are_keys(pass)) {
    transpose(record, p, d_k, d_v);
    record->strides.second = members->v;
    record->strides.second_gradient = members->d_v;
    r->head_sets *= covey_pieces_of(pass, kernel);
  }
  return kernel;
}

covey_attention_kernel covey_kernel_of(const covey_attention_call *call, int64_t index,
                                       covey_gpu_facts gpu) {
  covey_backward_record record;
  const covey_attention_problem *p = &call->problems[index];
  if (!call->gradients)
    return covey_choose_attention(
        call, p, gpu, covey_decoded_queries(call, p, gpu) == COVEY_DECODES_ALL, &record.first);
  covey_attention_kernel kernel = COVEY_NO_ATTENTION_KERNEL;
  for (covey_attention_pass pass = COVEY_ALL_GRADIENTS;
       pass <= COVEY_QUERY_GRADIENT && kernel == COVEY_NO_ATTENTION_KERNEL; ++pass) {
    uintptr_t scratch = 0;
    kernel = covey_choose_backward(call, index, pass, gpu, &scratch, &record);
  }
  return kernel;
}

covey_record_strides covey_record_strides_of(const covey_attention_call *call,
                                             covey_attention_pass pass) {
  const covey_member_strides *s = covey_member_strides_of(call);
  if (covey_rows_are_keys(pass))
    return (covey_record_strides){s->k, s->q, s->d_out, s->d_k, s->lse};
  const int64_t out[COVEY_PASS_COUNT] = {[COVEY_FORWARD] = s->out,
                                         [COVEY_QUERY_GRADIENT] = s->d_q,
                                         [COVEY_BIAS_GRADIENT] = s->d_bias,
                                         [COVEY_SINKS_GRADIENT] = s->d_sinks,
                                         [COVEY_ROUNDING] = s->d_q};
  return (covey_record_strides){s->q, s->k, s->v, out[pass], s->lse};
}
