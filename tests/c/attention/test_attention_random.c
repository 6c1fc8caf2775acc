/* The seeded random tester of attention: every kernel, form and pass, against f64. */
#include "support/attention/describe.h"
#include "support/attention/draw.h"
#include "support/attention/verify.h"

static const char usage[] =
    "usage: test_attention_random --backend cpu|cuda [--seed N] [--rounds N] [--kernel NAME|auto]\n"
    "                             [--dtype f16|bf16|f32|f64] [--form list|packed|batched|paged]\n"
    "                             [--pass forward|backward] [--shape NAME] [--case N]\n"
    "                             [--small] [--memcheck]";

/* On a GPU, 16-bit calls that are not forced onto a general kernel have the most paths, and get the
 * cases of SCALE_FAST too. */
enum { SCALE_CPU = 1, SCALE_GPU = 2, SCALE_FAST = 4, SCALE_SMALL = 8 };
enum { THOUSAND = 1000, MILLION = 1000000 };

typedef struct suite {
  unsigned scales;
  int64_t cases; /* Of each form. */
  attention_shape shape;
} suite;

/* "split" and "eighths" have so few tiles that blocks
 * share keys; "swarm" has more members than one launch's parameters hold; "many" gives each block
 * several long tiles; in "beside" the decode kernel takes some of a packed batch's sequences;
 * "skewed" has over 1,500 tiles whose lengths differ a hundredfold. */
static const suite forward_suites[] = {
    {SCALE_GPU | SCALE_CPU, 3, {"small", {0, 4}, {0, 70}, {0, 70}, 10, 200 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 3, {"few", {1, 4}, {0, 300}, {0, 300}, 5, 400 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 1, {"long", {1, 2}, {200, 1200}, {0, 1200}, 0, 600 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 1, {"decode", {1, 4}, {1, 4}, {0, 3000}, 5, 500 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 1, {"dozens", {20, 70}, {0, 40}, {0, 70}, 40, 400 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 1, {"swarm", {410, 3000}, {0, 20}, {0, 20}, 97, 400 * THOUSAND, 1}},

    {SCALE_GPU, 4, {"few", {1, 4}, {0, 200}, {0, 300}, 5, 300 * THOUSAND, 0}},
    {SCALE_GPU, 2, {"beside", {3, 5}, {0, 30}, {6000, 12000}, 30, 3 * MILLION, 4}},
    {SCALE_GPU, 1, {"swarm", {170, 500}, {0, 100}, {0, 100}, 90, 400 * THOUSAND, 2}},

    {SCALE_FAST, 6, {"few", {1, 6}, {0, 400}, {0, 530}, 10, 800 * THOUSAND, 0}},
    {SCALE_FAST, 1, {"long", {1, 3}, {0, 1200}, {500, 1200}, 0, 2 * MILLION, 0}},
    {SCALE_FAST, 2, {"decode", {2, 12}, {1, 4}, {0, 1500}, 10, MILLION, 0}},
    {SCALE_FAST, 2, {"split", {1, 2}, {1, 200}, {1024, 3000}, 0, MILLION, 0}},
    {SCALE_FAST, 2, {"eighths", {1, 2}, {1, 4}, {4100, 5000}, 0, MILLION, 0}},
    {SCALE_FAST, 2, {"many", {40, 70}, {0, 300}, {0, 400}, 20, 4 * MILLION, 4}},
    {SCALE_FAST, 1, {"skewed", {110, 160}, {100, 500}, {100, 900}, 95, 2 * MILLION, 14}},
    {SCALE_FAST, 1, {"skewed", {250, 380}, {100, 500}, {100, 900}, 97, 2 * MILLION, 8}},

    {SCALE_CPU, 10, {"small", {0, 6}, {0, 40}, {0, 140}, 20, 100 * THOUSAND, 0}},
    {SCALE_CPU, 4, {"few", {1, 4}, {0, 300}, {0, 530}, 5, 400 * THOUSAND, 0}},
    {SCALE_CPU, 1, {"skewed", {100, 200}, {100, 300}, {100, 600}, 97, 300 * THOUSAND, 2}},

    {SCALE_SMALL, 3, {"few", {0, 4}, {0, 200}, {0, 270}, 10, 150 * THOUSAND, 0}},
    {SCALE_SMALL, 1, {"split", {1, 2}, {1, 4}, {500, 2500}, 0, 100 * THOUSAND, 0}},
    {SCALE_SMALL, 1, {"dozens", {30, 60}, {0, 20}, {0, 20}, 70, 100 * THOUSAND, 4}},
};

/* "step" is a server's: a few sequences have many queries, and the rest have up to 6. */
static const suite paged_suites[] = {
    {SCALE_GPU | SCALE_CPU, 6, {"small", {0, 5}, {0, 40}, {0, 140}, 10, 100 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 2, {"few", {1, 4}, {0, 300}, {0, 700}, 5, 300 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 3, {"decode", {1, 6}, {1, 4}, {0, 2000}, 5, 400 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 1, {"step", {8, 40}, {0, 200}, {0, 600}, 70, 300 * THOUSAND, 2}},
    {SCALE_GPU | SCALE_CPU, 1, {"swarm", {200, 1500}, {0, 20}, {0, 20}, 97, 150 * THOUSAND, 1}},

    {SCALE_GPU, 3, {"decode", {1, 40}, {1, 1}, {0, 1500}, 5, 2 * MILLION, 0}},
    {SCALE_GPU, 2, {"eighths", {1, 3}, {1, 8}, {4100, 9000}, 0, 2 * MILLION, 0}},
    {SCALE_GPU, 3, {"beside", {3, 5}, {0, 40}, {6000, 12000}, 15, 3 * MILLION, 4}},
    {SCALE_GPU, 1, {"far", {1, 2}, {1, 20}, {20 * THOUSAND, 60 * THOUSAND}, 0, MILLION, 1}},

    {SCALE_FAST, 4, {"few", {1, 6}, {0, 400}, {0, 1200}, 10, MILLION, 0}},
    {SCALE_FAST, 3, {"step", {4, 40}, {0, 300}, {0, 2000}, 40, 3 * MILLION, 2}},

    {SCALE_SMALL, 3, {"few", {0, 4}, {0, 200}, {0, 270}, 10, 150 * THOUSAND, 0}},
    {SCALE_SMALL, 2, {"decode", {1, 4}, {1, 4}, {0, 2500}, 10, 100 * THOUSAND, 0}},
};

/* A problem of up to 128 keys takes no scratch, as all of "short" do. "mixed" has both kinds, and
 * more members than one launch holds. */
static const suite backward_suites[] = {
    {SCALE_GPU | SCALE_CPU, 3, {"small", {0, 4}, {0, 70}, {0, 70}, 10, 100 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 2, {"short", {1, 5}, {0, 300}, {0, 128}, 5, 200 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 4, {"few", {1, 4}, {0, 300}, {0, 300}, 5, 250 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 1, {"long", {1, 2}, {200, 900}, {0, 900}, 0, 300 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 1, {"decode", {1, 4}, {1, 4}, {0, 1500}, 5, 250 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 1, {"mixed", {61, 130}, {0, 70}, {0, 260}, 75, 400 * THOUSAND, 0}},
    {SCALE_GPU | SCALE_CPU, 1, {"swarm", {300, 1200}, {0, 20}, {0, 20}, 97, 200 * THOUSAND, 1}},

    {SCALE_FAST, 3, {"short", {1, 12}, {0, 128}, {0, 128}, 10, 500 * THOUSAND, 0}},
    {SCALE_FAST, 5, {"few", {1, 5}, {0, 400}, {0, 530}, 10, 600 * THOUSAND, 0}},
    {SCALE_FAST, 1, {"long", {1, 3}, {0, 1200}, {500, 1200}, 0, MILLION, 0}},
    {SCALE_FAST, 1, {"mixed", {61, 130}, {0, 200}, {0, 300}, 60, MILLION, 0}},
    {SCALE_FAST, 1, {"many", {40, 70}, {0, 300}, {0, 400}, 20, 2 * MILLION, 3}},
    {SCALE_FAST, 1, {"skewed", {110, 300}, {100, 500}, {100, 900}, 96, MILLION, 6}},

    {SCALE_CPU, 8, {"small", {0, 6}, {0, 40}, {0, 140}, 20, 100 * THOUSAND, 0}},

    {SCALE_SMALL, 3, {"few", {0, 4}, {0, 200}, {0, 270}, 10, 100 * THOUSAND, 0}},
    {SCALE_SMALL, 1, {"dozens", {30, 70}, {0, 20}, {0, 140}, 85, 100 * THOUSAND, 2}},
};

/* Masks that hide whole blocks, in both passes. Each problem has over 128 keys and 2^18 scores, so
 * a GPU looks for those blocks first. */
static const suite block_suites[] = {
    {SCALE_GPU | SCALE_CPU, 1, {"blocks", {1, 2}, {260, 400}, {260, 600}, 0, 300 * THOUSAND, 4}},
    {SCALE_GPU, 1, {"blocks", {1, 2}, {520, 700}, {129, 200}, 0, 300 * THOUSAND, 4}},
    {SCALE_FAST, 3, {"blocks", {1, 3}, {260, 700}, {260, 900}, 0, 4 * MILLION, 4}},
    {SCALE_FAST, 1, {"blocks", {1, 3}, {22, 70}, {3000, 5000}, 0, 2 * MILLION, 4}},
    {SCALE_SMALL, 1, {"blocks", {1, 1}, {260, 280}, {260, 280}, 0, 100 * THOUSAND, 4}},
};

/* A bias in each call, and with it d_bias, which often sums over several members. */
static const suite bias_suites[] = {
    {SCALE_GPU | SCALE_CPU, 5, {"bias", {2, 4}, {1, 70}, {1, 140}, 0, 60 * THOUSAND, 0}},
    {SCALE_FAST, 3, {"bias", {2, 4}, {1, 300}, {1, 400}, 0, 500 * THOUSAND, 0}},
    {SCALE_SMALL, 2, {"bias", {2, 3}, {1, 70}, {1, 140}, 0, 60 * THOUSAND, 0}},
};

/* Sequences of over 2,048 keys at these dims may add d_q up with atomics. */
static const range atomic_dims = {72, 128};
static const suite atomic_suites[] = {
    {SCALE_FAST, 4, {"atomic", {1, 2}, {1, 400}, {2100, 2500}, 0, 2 * MILLION, 1}},
    {SCALE_FAST, 1, {"atomic", {1, 1}, {2100, 2300}, {2100, 2300}, 0, 2 * MILLION, 2}},
    {SCALE_SMALL, 1, {"atomic", {1, 1}, {1, 70}, {2100, 2200}, 0, MILLION, 1}},
};

/* Long sums: over keys for out and d_q, and over queries for d_k and d_v. Each is one case, in
 * any form. */
typedef struct long_suite {
  unsigned scales;
  attention_pass pass;
  attention_shape shape;
} long_suite;

static const long_suite far_suites[] = {
    {SCALE_GPU | SCALE_CPU,
     PASS_FORWARD,
     {"far", {1, 2}, {1, 20}, {20 * THOUSAND, 60 * THOUSAND}, 0, MILLION, 1}},
    {SCALE_GPU | SCALE_CPU,
     PASS_BACKWARD,
     {"far", {1, 1}, {1, 4}, {10 * THOUSAND, 30 * THOUSAND}, 0, 500 * THOUSAND, 1}},
    {SCALE_GPU | SCALE_CPU,
     PASS_BACKWARD,
     {"far", {1, 1}, {10 * THOUSAND, 30 * THOUSAND}, {2, 6}, 0, 400, 1}},
    {SCALE_SMALL, PASS_BACKWARD, {"far", {1, 1}, {1, 2}, {9 * THOUSAND, 10 * THOUSAND}, 0, 100, 1}},
    {SCALE_SMALL, PASS_BACKWARD, {"far", {1, 1}, {9 * THOUSAND, 10 * THOUSAND}, {2, 6}, 0, 100, 1}},
};

/* These take about a second each, so only covey's own choice of kernel gets them, and on the CPU,
 * where 16-bit inputs take the same paths, only f32 does. */
static const long_suite million_suites[] = {
    {SCALE_GPU | SCALE_CPU,
     PASS_FORWARD,
     {"millions", {1, 1}, {1, 2}, {MILLION, 2 * MILLION}, 0, 0, 1}},
    {SCALE_GPU | SCALE_CPU,
     PASS_BACKWARD,
     {"millions", {1, 1}, {MILLION, 3 * MILLION / 2}, {2, 3}, 0, 0, 1}},
};

static const char paged[] = "paged";

static unsigned scales_of(const series *s, const kernel_reach *reach) {
  if (s->asked->small) return SCALE_SMALL;
  if (s->memory->device->backend == COVEY_BACKEND_CPU) return SCALE_CPU;
  bool is_fast = facts_of(reach->dtype)->size == 2 && (!reach->kernel || reach->needs_alignment);
  return is_fast ? SCALE_GPU | SCALE_FAST : SCALE_GPU;
}

static int64_t busy_members(const attention_call *call) {
  if (call->has_bad_indices) return 0;
  int64_t busy = 0;
  for (const attention *a = call->members; a < call->members + call->member_count; a++)
    busy += a->queries > 0 && a->keys > 0 && a->heads > 0;
  return busy;
}

static void run_case(series *s, attention_call *call) {
  static const char *const kinds[PASS_COUNT] = {"attention forward", "attention backward"};
  static const char *const paths[PASS_COUNT][FORM_COUNT] = {{"list", "packed", "batched"},
                                                            {"d_list", "d_packed", "d_batched"}};
  char description[DESCRIPTION_BYTES], verdict[VERDICT_BYTES];
  const char *kernel = attention_explain(call);
  attention_describe(call, description);
  const char *path = call->pages.size ? paged : paths[call->pass][call->form];
  if (series_begin(s, kernel, path, call->key_parts, description))
    series_end(s, kinds[call->pass], busy_members(call),
               attention_try(call, verdict) ? NULL : verdict);
}

static void run_suites(series *s, const kernel_reach *reach, attention_pass pass,
                       const suite *suites, int64_t count) {
  s->pass = pass_names[pass];
  for (const suite *row = suites; row < suites + count; row++) {
    if (!(row->scales & scales_of(s, reach))) continue;
    for (int64_t i = 0; i < row->cases * FORM_COUNT; i++) {
      attention_form form = (attention_form)(i % FORM_COUNT);
      if (form == FORM_PACKED && reach->focus) continue;
      if (form != FORM_PACKED && reach->is_paged) continue;
      rng r;
      if (!series_next(s, reach->is_paged ? paged : form_names[form], row->shape.name, &r))
        continue;
      attention_call call = attention_draw(s->memory, &r, &row->shape, pass, form, reach);
      run_case(s, &call);
      attention_free(&call);
    }
  }
}

static void run_long_suites(series *s, const kernel_reach *reach, const long_suite *suites,
                            int64_t count) {
  for (const long_suite *row = suites; row < suites + count; row++) {
    if (!(row->scales & scales_of(s, reach))) continue;
    uint64_t seed = mix_name(s->asked->seed, s->sums->name);
    attention_form form = (attention_form)(rng_at(seed, (uint64_t)s->number) % FORM_COUNT);
    s->pass = pass_names[row->pass];
    rng r;
    if (!series_next(s, form_names[form], row->shape.name, &r)) continue;
    attention_call call = attention_draw(s->memory, &r, &row->shape, row->pass, form, reach);
    run_case(s, &call);
    attention_free(&call);
  }
}

static void run_round(series *s) {
  kernel_reach reach = attention_reach(s->memory, s->sums->dtype, s->kernel);
  run_suites(s, &reach, PASS_FORWARD, forward_suites, COUNT_OF(forward_suites));
  run_suites(s, &reach, PASS_BACKWARD, backward_suites, COUNT_OF(backward_suites));
  for (int pass = 0; pass < PASS_COUNT && reach.changed_percent > RARELY_CHANGED; pass++) {
    kernel_reach focused = reach;
    focused.focus = FOCUS_BLOCKS;
    run_suites(s, &focused, (attention_pass)pass, block_suites, COUNT_OF(block_suites));
    focused.focus = FOCUS_GRADIENT;
    run_suites(s, &focused, (attention_pass)pass, bias_suites, COUNT_OF(bias_suites));
  }
  run_long_suites(s, &reach, far_suites, COUNT_OF(far_suites));
  if (!reach.kernel && (reach.dtype == COVEY_F32 || scales_of(s, &reach) != SCALE_CPU))
    run_long_suites(s, &reach, million_suites, COUNT_OF(million_suites));
  kernel_reach with_pages = reach;
  with_pages.is_paged = true;
  run_suites(s, &with_pages, PASS_FORWARD, paged_suites, COUNT_OF(paged_suites));
  if (!reach.kernel) reach.dims.most = atomic_dims.most;
  if (reach.dims.most < atomic_dims.least || reach.dims.most > atomic_dims.most) return;
  reach.dims.least = atomic_dims.least;
  run_suites(s, &reach, PASS_BACKWARD, atomic_suites, COUNT_OF(atomic_suites));
}

int main(int argc, char **argv) {
  const series_tester tester = {usage, "form", ALL_BUT_TF32, covey_attention_kernel_name,
                                run_round};
  return series_main(&tester, argc, argv);
}
