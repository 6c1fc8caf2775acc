#include <inttypes.h>

#include "support/moe/verify.h"

enum { MOST_OFFSETS_SHOWN = 10 };

static const char *const activation_names[] = {"silu", "gelu", "gelu_tanh", "relu", "identity"};
static const char *const clamp_names[] = {"none", "before", "after", "gpt_oss"};
static const char *const gating_names[] = {"concatenated", "interleaved", "ungated"};

/* As in "down (64,1)+4096 @2": strides, a stack's expert stride, and bytes past a multiple of 16.
 */
static void describe_array(FILE *line, const experts_call *call, layer_role role) {
  const layer_array *array = &call->arrays[role];
  if (array->is_null) return;
  fprintf(line, "; %s", role_names[role]);
  if (!experts_reads(call->function, role) && !experts_writes(call->function, role)) {
    fprintf(line, " unused");
    return;
  }
  if (array->weights.element) {
    fprintf(line, " ");
    quantized_describe(&array->weights, line);
    return;
  }
  fprintf(line, " (%" PRId64 ",%" PRId64 ")", array->first.row_stride, array->first.col_stride);
  if (array->count > 1) fprintf(line, "%+" PRId64, array->stride);
  fprintf(line, " @%" PRId64, array->first.origin % 16);
}

void experts_describe(const experts_call *call, char text[DESCRIPTION_BYTES]) {
  const layer_sizes *sizes = &call->sizes;
  const covey_experts_options *options = &call->options;
  FILE *line = fmemopen(text, DESCRIPTION_BYTES, "w");
  if (!line) give_up("fmemopen failed");
  fprintf(line, "%s; %" PRId64 " tokens choose %" PRId64 " of %" PRId64 ", %s%s, ends",
          experts_path(call), sizes->tokens, sizes->top_k, sizes->experts,
          call->route.choices.type == COVEY_INT64 ? "i64" : "i32",
          call->has_bad_choice ? ", some bad" : "");
  for (int64_t e = 0; e < sizes->experts; e++) {
    bool is_shown = e < MOST_OFFSETS_SHOWN || e == sizes->experts - 1;
    if (is_shown) fprintf(line, " %d", call->offsets[e]);
    if (!is_shown && e == MOST_OFFSETS_SHOWN) fprintf(line, " ..");
  }
  if (call->function != CALL_ROUTE)
    fprintf(line, "; hidden_size %" PRId64 ", width %" PRId64 ", %s %s, %s %s, %s weights",
            sizes->hidden_size, sizes->width, gating_names[options->gating],
            activation_names[options->activation], facts_of(options->dtype)->name,
            call->exact ? "integers" : "reals", facts_of(options->weights_dtype)->name);
  if (options->clamp)
    fprintf(line, ", clamp %s at %g", clamp_names[options->clamp], options->limit);
  if (options->quantize_activations) fprintf(line, ", FP8 activations");
  if (call->nan_token >= 0) fprintf(line, "; token %" PRId64 " is NaN", call->nan_token);
  for (layer_role role = 0; role < ROLE_COUNT; role++) describe_array(line, call, role);
  fclose(line);
}
