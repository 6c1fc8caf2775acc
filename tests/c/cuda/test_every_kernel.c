/* Runs each GPU kernel on as few and as small cases as will do, for tools that slow kernels down.
 * Without --backend it only shows, on the fake driver, that the cases reach them all. */
#include <time.h>

#include "attention/kernels.h"
#include "attention/score_arrays.h"
#include "cuda/context.h"
#include "support/without_gpu/watch.h"

/* These come second, since their types would be shadowed by the library's parameters. */
#include "support/attention/append.h"
#include "support/attention/describe.h"
#include "support/attention/draw.h"
#include "support/attention/verify.h"
#include "support/gemm/draw.h"
#include "support/gemm/run.h"
#include "support/lora/call.h"
#include "support/moe/draw.h"
#include "support/moe/scratch.h"
#include "support/moe/verify.h"
#include "support/quantize/call.h"
#include "support/ragged/draw.h"
#include "support/tour.h"

static const char usage[] =
    "usage: test_every_kernel [--backend cuda] [--seed N] [--rounds N] [--memcheck]\n"
    "           [--dtype f16|bf16|f32|tf32|f64]\n"
    "           [--operation lists|ragged|quantized|quantize|attention|experts|lora]";

/* With so few multiprocessors, even a small case gives a block several tiles. */
enum { MULTIPROCESSORS = 16, DRAWS = 40, DRAWS_OF_SEARCH = 2000 };

static series_settings asked;
static const precision *sums;
static arena for_rehearsal, for_real;
static time_t start;

typedef struct row {
  const char *kernel, *label; /* Either may be null. */
  const void *shape;
  int variant; /* A source, cut, form or function. */
  attention_pass pass;
  bool (*wants)(const attention_call *call); /* Or null. A case must then be found. */
  layer_extras extras;
} row;

/* Draws a case. It runs and checks it; or only makes the call, and returns its label, which is null
 * if the case does not serve the row. */
typedef const char *trial(const row *of, arena *memory, rng r, bool is_real);

static void expect_right(bool is_right, const char *description, const char *verdict) {
  CHECK_THAT(is_right, "%s => %s", description, verdict);
}

static void launch_list(const gemm_list *list, source from) {
  const device *on = list->memory->device;
  covey_plan *plan = NULL;
  void *table = NULL;
  if (from == SOURCE_LIST) {
    REQUIRE_OK(covey_gemm(on->context, &list->options, list->problems, list->count, on->stream));
  } else if (from == SOURCE_PLAN) {
    REQUIRE_OK(covey_plan_create(on->context, &list->options, list->problems, list->count,
                                 on->stream, &plan));
    REQUIRE_OK(covey_plan_run(plan, on->stream));
  } else {
    table = device_copy_of(on, list->problems, (size_t)list->count * sizeof *list->problems);
    REQUIRE_OK(covey_gemm_table(on->context, &list->options, table, list->count, NULL, COVEY_INT32,
                                on->stream));
  }
  device_finish(on);
  covey_plan_destroy(plan);
  if (table) on->memory->release(table);
}

static const char *use_list(const row *of, gemm_list list, bool is_real) {
  const arena *memory = list.memory;
  list.options.allow_tf32 = sums->allow_tf32;
  if (is_real) {
    CHECK(gemm_list_explain(&list)); /* A kernel may have a tolerance of its own. */
    gemm_list_fill(&list);
    arena_upload(memory);
  }
  launch_list(&list, (source)of->variant);
  if (is_real) {
    arena_download(memory, memory->after);
    CHECK(gemm_list_verify(&list));
  }
  gemm_list_free(&list);
  return of->label;
}

static const char *try_list(const row *of, arena *memory, rng r, bool is_real) {
  return use_list(of, gemm_list_draw(memory, &r, of->shape, sums->dtype, of->kernel), is_real);
}

static const char *try_quantized_list(const row *of, arena *memory, rng r, bool is_real) {
  return use_list(of, gemm_list_draw_quantized(memory, &r, of->shape, sums->dtype, NULL), is_real);
}

static const char *try_append(const row *of, arena *memory, rng r, bool is_real) {
  const append_call call = append_draw(memory, &r, sums->dtype, (append_fault)of->variant);
  if (is_real)
    append_check(&call);
  else
    REQUIRE_OK(append_launch(&call));
  return call.problem.rotary.dim && call.problem.sequences ? of->label : NULL;
}

static const char shared[] = "blocks share a tile", wide[] = "quantized_wide";
static const char fp8_wide[] = "fp8_wide", fp8_general[] = "fp8_general";

static quantized_style style_for(const char *kernel) {
  return (quantized_style){.is_tidy = kernel == wide || kernel == fp8_wide,
                           .quantizes_a = kernel == fp8_wide || kernel == fp8_general};
}

/* It frees the call, which must get this kernel to serve the row. */
static const char *use_ragged(const row *of, ragged_call call, const char *kernel, bool is_real) {
  call.pieces.options.allow_tf32 = sums->allow_tf32;
  char description[DESCRIPTION_BYTES], verdict[VERDICT_BYTES] = "";
  ragged_explain(&call);
  ragged_describe(&call, description);
  if (is_real)
    expect_right(ragged_try(&call, verdict), description, verdict);
  else
    REQUIRE_OK(ragged_launch(&call));
  const bool serves = strcmp(call.kernel, kernel) == 0 && call.whole.alpha != 0 &&
                      !call.has_bad_offsets && (of->label == shared) == (call.split_k > 1);
  ragged_free(&call);
  return serves ? of->label : NULL;
}

static const char *try_ragged(const row *of, arena *memory, rng r, bool is_real) {
  return use_ragged(
      of, ragged_draw(memory, &r, of->shape, (covey_cut)of->variant, sums->dtype, of->kernel),
      of->kernel ? of->kernel : of->label, is_real);
}

/* The row's kernel cannot be forced, so its shape must lead there. */
static const char *try_quantized_ragged(const row *of, arena *memory, rng r, bool is_real) {
  return use_ragged(of,
                    ragged_draw_quantized(memory, &r, of->shape, (covey_cut)of->variant,
                                          sums->dtype, NULL, style_for(of->kernel)),
                    of->kernel, is_real);
}

static kernel_reach reach;

/* That kernel has no backward pass, and may split any call's keys. */
static bool is_decode(const char *kernel) { return strcmp(kernel, "decode") == 0; }

/* Such a kernel leaves key masks to a wider one. */
static bool is_narrow(const char *kernel) {
  return covey_is_narrow(covey_forced_attention(&(covey_attention_call){.kernel = kernel}));
}

static const char *try_attention(const row *of, arena *memory, rng r, bool is_real) {
  attention_call call =
      attention_draw(memory, &r, of->shape, of->pass, (attention_form)of->variant, &reach);
  char description[DESCRIPTION_BYTES], verdict[VERDICT_BYTES] = "";
  const char *kernel = attention_explain(&call);
  const bool serves = (!of->kernel || strcmp(kernel, of->kernel) == 0) && !call.has_bad_indices &&
                      (is_decode(kernel) || (of->label == shared) == (call.key_parts > 1)) &&
                      (!of->wants || of->wants(&call));
  attention_describe(&call, description);
  if (is_real)
    expect_right(attention_try(&call, verdict), description, verdict);
  else
    REQUIRE_OK(attention_launch(&call));
  attention_free(&call);
  return serves ? of->label : NULL;
}

static const char *try_experts(const row *of, arena *memory, rng r, bool is_real) {
  experts_call call =
      experts_draw(memory, &r, of->shape, (layer_function)of->variant, sums->dtype, of->extras);
  call.options.allow_tf32 = sums->allow_tf32;
  char description[DESCRIPTION_BYTES], verdict[VERDICT_BYTES] = "";
  experts_describe(&call, description);
  if (is_real)
    expect_right(experts_try(&call, verdict), description, verdict);
  else
    REQUIRE_OK(experts_launch(&call));
  const char *label = of->label ? of->label : experts_path(&call);
  experts_free(&call);
  return call.has_bad_choice ? NULL : label;
}

static void visit(trial *run, int64_t draws, row of) {
  int64_t found = 0;
  for (int64_t draw = 0; draw < draws && !(of.wants && found == asked.rounds); draw++) {
    const rng r = {mix_name(rng_at(asked.seed, (uint64_t)draw), of.kernel ? of.kernel : unforced)};
    tour_rehearse();
    const char *label = run(&of, &for_rehearsal, r, false);
    found += label != NULL;
    if (!label || !tour_is_new(label)) continue;
    printf("%3lds %s %s: %s\n", (long)(time(NULL) - start), sums->name,
           of.kernel ? of.kernel : unforced, label);
    if (asked.backend) run(&of, &for_real, r, true);
    tour_arrive();
  }
  CHECK_THAT(found || !of.wants, "%s has no case for \"%s\"", of.kernel, of.label);
}

static const char *product_kernel(int32_t index) {
  return covey_kernel_name(for_real.device->context, sums->dtype, index);
}

static bool leads_its_family(const char *kernel) {
  return strcmp(kernel, "wide_128x256") == 0 || strcmp(kernel, "staged_128x128") == 0 ||
         strcmp(kernel, "general_64x64") == 0;
}

/* "one" has a K that takes a kernel round its ring of stages. The others fill each size of
 * parameter, for an sm90 kernel and for a generic one. */
static void visit_lists(void) {
  static const list_shape one = {"one", 1, 1, 0, 0, 1, 150, 270, 420};
  static const list_shape few = {"few", 3, 3, 70, 70, 1, 150, 140, 140};
  static const list_shape longer[2][2] = {
      {{"medium", 36, 40, 20, 20, 0, 0, 0, 0}, {"large", 150, 160, 12, 12, 0, 0, 0, 0}},
      {{"medium", 12, 14, 40, 40, 0, 0, 0, 0}, {"large", 36, 40, 20, 20, 0, 0, 0, 0}}};
  /* One long product, beside enough short ones to fill each size of parameter. */
  static const list_shape split[] = {{"split", 1, 1, 0, 0, 1, 70, 70, 9000},
                                     {"split, medium", 36, 40, 8, 8, 1, 20, 20, 9000},
                                     {"split, large", 150, 160, 8, 8, 1, 4, 4, 9000}};
  const char *kernel = NULL;
  for (int32_t index = 0; (kernel = product_kernel(index)); index++) {
    if (!can_take(kernel, sums)) continue;
    visit(try_list, asked.rounds, (row){kernel, kernel, &one, .variant = SOURCE_LIST});
    if (!leads_its_family(kernel)) continue;
    for (int from = SOURCE_PLAN; from <= SOURCE_TABLE; from++)
      visit(try_list, asked.rounds, (row){kernel, source_names[from], &few, .variant = from});
    for (int from = SOURCE_LIST; from <= SOURCE_PLAN; from++)
      visit(try_list, DRAWS, (row){kernel, "split", split, .variant = from});
    for (int size = 0; size < 2; size++)
      visit(try_list, 4,
            (row){kernel, "a long list", &longer[strncmp(kernel, "wide", 4) == 0][size],
                  .variant = SOURCE_LIST});
  }
  for (int size = 0; size < COUNT_OF(split); size++)
    visit(try_list, DRAWS, (row){NULL, split[size].name, &split[size], .variant = SOURCE_LIST});
  for (int from = SOURCE_PLAN; from <= SOURCE_TABLE; from++)
    visit(try_list, DRAWS, (row){NULL, "split", split, .variant = from});
}

static void visit_ragged(void) {
  static const ragged_shape few = {"few", {2, 3}, {30, 140}, {65, 136}, {65, 200}, true};
  static const ragged_shape deep = {"deep", {1, 2}, {8, 40}, {8, 64}, {1030, 1100}, true};
  static const ragged_shape longest = {"longest", {2, 3}, {8, 16}, {8, 16}, {30000, 40000}, true};
  static const ragged_shape swarm = {"swarm", {2100, 2200}, {0, 2}, {8, 8}, {8, 8}, true};
  const char *kernel = NULL;
  for (int32_t index = 0; (kernel = product_kernel(index)); index++) {
    if (!can_take(kernel, sums)) continue;
    visit(try_ragged, DRAWS, (row){kernel, kernel, &few, .variant = COVEY_CUT_M});
    if (!leads_its_family(kernel)) continue;
    for (int cut = 0; cut < CUT_COUNT; cut++)
      if (cut != COVEY_CUT_M)
        visit(try_ragged, DRAWS, (row){kernel, cut_names[cut], &few, .variant = cut});
    /* Only these kernels have clusters that share a tile. */
    if (kernel[0] == 'g' || (kernel[0] == 'w' && sums->dtype != COVEY_F32))
      visit(try_ragged, DRAWS, (row){kernel, shared, &deep, .variant = COVEY_CUT_M});
    visit(try_ragged, DRAWS, (row){kernel, shared, &longest, .variant = COVEY_CUT_K});
    visit(try_ragged, DRAWS, (row){kernel, "indexed", &swarm, .variant = COVEY_CUT_M});
  }
  static const ragged_shape tiny = {"tiny", {50, 90}, {1, 4}, {1, 4}, {1, 200}, false};
  visit(try_ragged, DRAWS, (row){NULL, "tiny_batch", &tiny, .variant = COVEY_CUT_NONE});
  static const ragged_shape small = {"small", {1000, 1100}, {11, 15}, {11, 15}, {1, 14}, false};
  visit(try_ragged, DRAWS, (row){NULL, "small_batch", &small, .variant = COVEY_CUT_NONE});
}

/* With a K of 256 or more, so few tiles make a block's warps share it. */
static void visit_quantized_b(bool has_sm90) {
  static const char *const kernels[] = {"quantized_thin", "quantized_tall", wide};
  static const range rows[] = {{1, 16}, {17, 70}, {1, 140}};
  for (int i = 0; i < 2 + has_sm90; i++) {
    const quantized_style style = style_for(kernels[i]);
    const bool is_tidy = style.is_tidy;
    const quantized_list_shape few = {{2, 3}, rows[i], {33, 140}, {65, 128}, 100, style};
    const quantized_list_shape deep = {{1, 1}, rows[i % 2], {8, 40}, {300, is_tidy ? 5000 : 500},
                                       100,    style};
    const quantized_list_shape many = {{20, 24}, rows[i], {1, 16}, {1, 16}, 100, style};
    visit(try_quantized_list, DRAWS, (row){kernels[i], "list", &few, .variant = SOURCE_LIST});
    visit(try_quantized_list, DRAWS, (row){kernels[i], "split", &deep, .variant = SOURCE_PLAN});
    visit(try_quantized_list, DRAWS,
          (row){kernels[i], "a long list", &many, .variant = SOURCE_LIST});
    const ragged_shape ragged = {"few", {2, 3}, rows[i], {8, 70}, {65, 200}, true};
    for (int cut = 0; cut < (is_tidy ? COVEY_CUT_N : CUT_COUNT); cut++)
      visit(try_quantized_ragged, DRAWS,
            (row){kernels[i], cut_names[cut], &ragged, .variant = cut});
  }
}

/* "deep" takes a kernel round its ring of stages, and "many" fills the large parameter. */
static void visit_fp8(const char *kernel) {
  const quantized_style style = style_for(kernel);
  const quantized_list_shape two = {{2, 2}, {1, 140}, {33, 270}, {65, 200}, 100, style};
  const quantized_list_shape deep = {{1, 1}, {1, 70}, {8, 40}, {1100, 1400}, 100, style};
  const quantized_list_shape many = {{21, 24}, {1, 20}, {1, 16}, {1, 32}, 100, style};
  visit(try_quantized_list, DRAWS, (row){kernel, "two in fp8", &two, .variant = SOURCE_LIST});
  visit(try_quantized_list, DRAWS, (row){kernel, "deep in fp8", &deep, .variant = SOURCE_PLAN});
  visit(try_quantized_list, DRAWS, (row){kernel, "many in fp8", &many, .variant = SOURCE_LIST});
  const ragged_shape ragged = {"few", {2, 3}, {1, 140}, {8, 270}, {65, 300}, true};
  for (int cut = 0; cut < (style.is_tidy ? COVEY_CUT_N : CUT_COUNT); cut++)
    visit(try_quantized_ragged, DRAWS, (row){kernel, cut_names[cut], &ragged, .variant = cut});
}

static void visit_quantized(void) {
  if (facts_of(sums->dtype)->size != 2) return;
  const bool has_sm90 = ((covey_cuda_context *)for_real.device->context)->gpu.has_sm90;
  visit_quantized_b(has_sm90);
  visit_fp8(fp8_general);
  if (has_sm90) visit_fp8(fp8_wide);
}

/* The variant counts elements and scale types together. */
static const char *try_quantize(const row *of, arena *memory, rng r, bool is_real) {
  const quantize_call call =
      quantize_draw(memory, &r, of->shape, sums->dtype,
                    (covey_element)(COVEY_E4M3 + of->variant % 3), (covey_scale_type)of->variant);
  if (is_real)
    quantize_check(&call);
  else
    REQUIRE_OK(quantize_launch(&call));
  return call.name;
}

static void visit_quantize(void) {
  static const quantize_shape shapes[] = {
      {"128 by 128", {1, 2}, {130, 140}, {130, 150}, 128, 128, true},
      {"by tensor", {1, 2}, {40, 50}, {520, 560}, 0, 0, true},
      {"1 by 32", {1, 2}, {33, 40}, {40, 100}, 1, 32, true},
      {"a global scale", {1, 2}, {33, 40}, {520, 560}, 1, 16, true},
      {"large strided blocks", {1, 2}, {132, 140}, {130, 140}, 130, 0, false}};
  for (int at = 0; at < COUNT_OF(shapes) && !sums->allow_tf32; at++)
    visit(try_quantize, asked.rounds, (row){.shape = &shapes[at], .variant = at});
}

enum { ELEMENTS = 2000000 }; /* Of an attention: so many that no dim is cut down. */

static bool has_key_mask(const attention_call *call) { return call->batched.key_mask.data; }

/* Given enough keys, such a batch adds d_q up in scratch. */
static bool may_fuse(const attention_call *call) {
  const covey_attention_options *options = &call->options;
  return !options->deterministic && !options->window_left && !has_key_mask(call);
}

/* And nothing else that would keep it from Hopper's kernels, which then run on copies. */
static bool has_odd_dim(const attention_call *call) {
  const covey_attention_problem *p = &call->batched.first;
  return p->dim % 8 != 0 && p->dim < 256 && p->v_dim == p->dim && !p->bias.data &&
         !call->options.has_scale;
}

static bool has_score_gradients(const attention_call *call) {
  return call->gradients->d_bias.data && call->gradients->d_sinks;
}

/* As much of a batch as decides how its bias is read. */
static covey_attention_call checked_form(const attention_call *call) {
  return (covey_attention_call){.dtype = call->options.dtype,
                                .scores = {.bias_dtype = call->whole.bias.first.dtype},
                                .batch = &call->batched};
}

static bool has_mapped_bias(const attention_call *call) {
  const covey_attention_call checked = checked_form(call);
  return covey_maps_bias(&checked, &call->batched.first);
}

static bool has_unmapped_bias(const attention_call *call) {
  return call->batched.first.bias.data && !has_mapped_bias(call);
}

static bool has_summary(const attention_call *call) {
  const covey_attention_call checked = checked_form(call);
  return covey_summary_bytes(&checked, &call->batched.first) > 0;
}

static void search_batches(const char *label, const attention_shape *shape, attention_pass pass,
                           bool (*wants)(const attention_call *)) {
  visit(try_attention, DRAWS_OF_SEARCH,
        (row){reach.kernel, label, shape, FORM_BATCHED, pass, .wants = wants});
}

static void visit_batches(const char *kernel, attention_pass pass) {
  static const attention_shape few = {"few", {2, 2}, {40, 100}, {130, 200}, 0, ELEMENTS, 1};
  static const attention_shape broad = {"broad", {2, 2}, {200, 210}, {660, 700}, 0, ELEMENTS, 1};
  static const attention_shape atomic = {"atomic", {2, 2}, {70, 100}, {900, 920}, 0, ELEMENTS, 1};
  const bool is_lean = strstr(kernel, "lean"), modifies = strstr(kernel, "_mod");
  const bool is_generic = strcmp(kernel, "general") == 0;
  if ((is_lean || is_decode(kernel)) && pass == PASS_BACKWARD) return;
  reach = attention_reach(&for_rehearsal, sums->dtype, kernel);
  static const char *const labels[PASS_COUNT][4] = {
      {"key mask", "mapped bias", "unmapped bias", "summary"},
      {"d_key mask", "d_mapped bias", "d_unmapped bias", "d_summary"}};
  if (!is_narrow(kernel)) search_batches(labels[pass][0], &few, pass, has_key_mask);
  if (pass == PASS_BACKWARD && reach.dims.most == 64)
    search_batches("atomic", &atomic, pass, may_fuse);
  if (!modifies && !is_generic) return;
  if (modifies) search_batches(labels[pass][1], &few, pass, has_mapped_bias);
  if (modifies && !is_lean) search_batches(labels[pass][2], &few, pass, has_unmapped_bias);
  if (is_generic && pass == PASS_BACKWARD)
    search_batches("d_bias and d_sinks", &few, pass, has_score_gradients);
  reach.focus = FOCUS_BLOCKS;
  reach.dims.most = 32; /* Only a large bias has a summary, so the rest is kept small. */
  search_batches(labels[pass][3], &broad, pass, has_summary);
}

static void visit_attention(void) {
  static const attention_shape few = {"few", {2, 2}, {40, 140}, {130, 270}, 0, ELEMENTS, 1};
  static const attention_shape tall = {"tall", {2, 2}, {70, 140}, {130, 200}, 0, ELEMENTS, 1};
  static const attention_shape dozens = {"dozens", {24, 28}, {1, 8}, {1, 8}, 0, ELEMENTS, 1};
  static const attention_shape split = {"split", {1, 1}, {1, 4}, {1030, 1100}, 0, ELEMENTS, 1};
  static const attention_shape brief = {"short", {2, 2}, {20, 70}, {20, 70}, 0, ELEMENTS, 1};
  static const attention_shape atomic = {"atomic", {1, 1}, {9, 40}, {1290, 1310}, 0, ELEMENTS, 1};
  const covey_context *context = for_real.device->context;
  const char *kernel = NULL;
  visit(try_append, DRAWS, (row){NULL, "append", .variant = APPEND_SOUND});
  for (int32_t index = 0; (kernel = covey_attention_kernel_name(context, sums->dtype, index));
       index++) {
    if (sums->allow_tf32) return;
    visit_batches(kernel, PASS_FORWARD);
    visit_batches(kernel, PASS_BACKWARD);
    reach = attention_reach(&for_rehearsal, sums->dtype, kernel);
    visit(try_attention, DRAWS, (row){kernel, "packed", &few, FORM_PACKED, .pass = PASS_FORWARD});
    visit(try_attention, DRAWS, (row){kernel, "list", &dozens, FORM_LIST, .pass = PASS_FORWARD});
    reach.is_paged = true;
    visit(try_attention, DRAWS, (row){kernel, "paged", &few, FORM_PACKED, .pass = PASS_FORWARD});
    reach.is_paged = false;
    visit(try_attention, DRAWS,
          (row){kernel, "d_packed", &few, FORM_PACKED, .pass = PASS_BACKWARD});
    visit(try_attention, DRAWS, (row){kernel, "d_list", &brief, FORM_LIST, .pass = PASS_BACKWARD});
    if (strcmp(kernel, "hopper_128") != 0 && strcmp(kernel, "hopper_96") != 0 &&
        !strstr(kernel, "long"))
      continue;
    visit(try_attention, DRAWS, (row){kernel, shared, &split, FORM_PACKED, .pass = PASS_FORWARD});
    visit(try_attention, DRAWS,
          (row){kernel, "d_packed", &atomic, FORM_PACKED, .pass = PASS_BACKWARD});
  }
  reach = attention_reach(&for_rehearsal, sums->dtype, NULL);
  for (attention_pass pass = 0; pass < PASS_COUNT && facts_of(sums->dtype)->size == 2; pass++)
    search_batches(pass == PASS_FORWARD ? "odd dim" : "d_odd dim", &tall, pass, has_odd_dim);
}

/* initcheck does not see TMA's stores, so scratch that TMA writes starts out poisoned. Where the
 * generic kernels are forced, the same layer runs on scratch that the tool can watch. */
static void visit_fused_moe(const layer_shape *shape) {
  covey_context *context = for_real.device->context;
  const bool poisons = asked.backend && ((covey_cuda_context *)context)->gpu.has_sm90;
  device poisoned = {0};
  if (poisons) {
    poisoned = scratch_open(for_real.device, asked.memcheck);
    context->allocator = poisoned.context->allocator;
  }
  visit(try_experts, DRAWS, (row){.shape = shape, .variant = CALL_WHOLE});
  for (int function = CALL_FOR_TRAINING; function < FUNCTION_COUNT; function++)
    visit(try_experts, DRAWS,
          (row){NULL, "gathering", shape, .variant = function, .extras = {.gathers = true}});
  context->allocator = (covey_allocator){0};
  if (poisons) scratch_close(&poisoned);
}

static void visit_fp8_moe(const layer_shape *small, const layer_shape *fused) {
  layer_extras extras = {true, true, .quantizes_activations = true};
  for (int function = CALL_UP; function <= CALL_DOWN; function++)
    visit(try_experts, DRAWS, (row){.shape = small, .variant = function, .extras = extras});
  extras.is_tidy = true;
  visit(try_experts, DRAWS,
        (row){NULL, "FP8 activations", fused, .variant = CALL_WHOLE, .extras = extras});
}

static void visit_experts(void) {
  static const layer_shape block = {"one block", .choices = {200, 300}, .experts = {5, 40}};
  static const layer_shape several = {"several", .choices = {4100, 4200}, .experts = {5, 40}};
  static const layer_shape few = {"few", {4, 8}, {2, 4}, {32, 64}, {16, 32}, 100};
  static const layer_shape small = {"small", {66, 80}, {2, 3}, {16, 40}, {16, 40}, 50};
  static const layer_shape fused = {"fused", {264, 280}, {1, 2}, {128, 136}, {136, 144}, 100};
  visit(try_experts, asked.rounds, (row){NULL, block.name, &block, .variant = CALL_ROUTE});
  visit(try_experts, asked.rounds, (row){NULL, several.name, &several, .variant = CALL_ROUTE});
  visit(try_experts, DRAWS, (row){.shape = &few, .variant = CALL_WHOLE});
  for (int function = CALL_WHOLE; function < FUNCTION_COUNT; function++)
    visit(try_experts, DRAWS, (row){.shape = &small, .variant = function});
  const bool is_half = facts_of(sums->dtype)->size == 2;
  for (int function = CALL_WHOLE; function < FUNCTION_COUNT; function++)
    visit(
        try_experts, DRAWS,
        (row){.shape = &small, .variant = function, .extras = {is_half, is_half, .clamps = true}});
  if (is_half) {
    visit(try_experts, DRAWS_OF_SEARCH / 10,
          (row){.shape = &few, .variant = CALL_WHOLE, .extras = {true, true, .clamps = false}});
    visit(try_experts, DRAWS,
          (row){NULL, "a clamp alone", &few, .variant = CALL_WHOLE, .extras = {.clamps = true}});
  }
  visit_fused_moe(&fused);
  if (is_half) visit_fp8_moe(&small, &fused);
  if (is_half)
    visit(try_experts, DRAWS,
          (row){NULL, "a quantised gate", &fused, .variant = CALL_WHOLE,
                .extras = {true, true, true, .is_tidy = true}});
}

/* The variant says whether the pass is the backward one. The row's kernel names a path. */
static const char *try_lora(const row *of, arena *memory, rng r, bool is_real) {
  const lora_call call = lora_draw(memory, &r, of->shape, sums, of->variant);
  char description[DESCRIPTION_BYTES], verdict[VERDICT_BYTES] = "";
  lora_describe(&call, description);
  if (is_real)
    expect_right(lora_try(&call, verdict), description, verdict);
  else
    REQUIRE_OK(lora_launch(&call));
  const bool serves = strcmp(lora_path(&call), of->kernel) == 0 && !call.has_bad_index;
  return serves ? ((const lora_shape *)of->shape)->name : NULL;
}

/* The two of tiles take the shrink with the most stages and that with the fewest. */
static void visit_lora(void) {
  static const lora_shape few = {"few", {3, 6}, {2, 3}, {40, 300}, {40, 300}, {8, 24}, 100};
  static const lora_shape two = {"two halves", {1, 1}, {1, 2}, {4100, 4200}, {8, 70}, {40, 48}, 0};
  static const lora_shape low = {"low rank", {860, 900}, {2, 3}, {1400, 1500},
                                 {300, 500}, {24, 30},   100};
  static const lora_shape high = {"high rank", {340, 360}, {1, 2}, {300, 400},
                                  {300, 400},  {110, 120}, 100};
  static const lora_shape vast = {"vast rank", {3, 6}, {1, 2}, {8, 20}, {8, 20}, {1030, 1100}, 50};
  visit(try_lora, DRAWS, (row){"by_token", .shape = &few});
  visit(try_lora, DRAWS, (row){"by_token", .shape = &two});
  visit(try_lora, DRAWS, (row){"composed", .shape = &vast});
  visit(try_lora, DRAWS, (row){"backward", .shape = &few, .variant = true});
  if (sums->dtype != COVEY_F64) visit(try_lora, DRAWS, (row){"tiles", .shape = &low});
  if (facts_of(sums->dtype)->size == 2) visit(try_lora, DRAWS, (row){"tiles", .shape = &high});
}

/* Only Hopper's fused backward kernel leaves sums to round. */
static bool is_due(const char *kernel, bool has_sm90) {
  if (!has_sm90 && strstr(kernel, "ROUNDING")) return false;
  if (strstr(kernel, "_tf32_")) return selects(asked.dtype, "tf32");
  char word[16];
  snprintf(word, sizeof word, "_%s", asked.dtype ? asked.dtype : "");
  return strstr(kernel, word) || strstr(kernel, "prepare") || strstr(kernel, "sort") ||
         strstr(kernel, "split_k_reduce") || strstr(kernel, "index") || strstr(kernel, "append") ||
         strstr(kernel, "quantize_strided");
}

static device open_watched(void) {
  covey_driver *driver = &fake.table;
  if (!asked.backend)
    fake_reset(90, MULTIPROCESSORS);
  else if (covey_system_driver(&driver) != COVEY_OK)
    skip_test(covey_last_error());
  tour_open(driver, (int)asked.rounds);
  device on = {.backend = COVEY_BACKEND_CUDA, .memory = &host_memory};
  if (asked.backend)
    on = device_open("cuda");
  else
    on.context = open_fake_gpu();
  on.may_be_slow = true;
  return on;
}

int main(int argc, char **argv) {
  static const struct {
    const char *name;
    void (*visit)(void);
  } operations[] = {
      {"lists", visit_lists},       {"ragged", visit_ragged},       {"quantized", visit_quantized},
      {"quantize", visit_quantize}, {"attention", visit_attention}, {"experts", visit_experts},
      {"lora", visit_lora}};
  start_tester();
  start = time(NULL);
  asked = (series_settings){.seed = 1, .rounds = 1};
  if (argc > 1) asked = series_arguments(usage, "operation", "shape", argc, argv);
  device on = open_watched();
  covey_gpu_facts *gpu = &((covey_cuda_context *)on.context)->gpu;
  if (gpu->multiprocessors > MULTIPROCESSORS) gpu->multiprocessors = MULTIPROCESSORS;
  for_rehearsal = (arena){.device = &on};
  for_real = (arena){.device = &on, .separate = asked.memcheck};

  bool has_run = false;
  const char *kernel = NULL;
  for (int index = 0; (kernel = tour_kernel(index, &has_run)); index++)
    if (is_due(kernel, gpu->has_sm90)) printf("due %s\n", kernel);
  for (sums = precisions; sums < precisions + COUNT_OF(precisions); sums++) {
    tour_forget_visits();
    for (int64_t i = 0; i < COUNT_OF(operations) && selects(asked.dtype, sums->name); i++)
      if (selects(asked.variant, operations[i].name)) operations[i].visit();
  }
  for (int index = 0; !asked.variant && (kernel = tour_kernel(index, &has_run)); index++)
    CHECK_THAT(has_run || !is_due(kernel, gpu->has_sm90), "no case reaches %s", kernel);
  arena_free(&for_rehearsal);
  arena_free(&for_real);
  device_close(&on);
  return check_summary();
}
