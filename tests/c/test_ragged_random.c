/* The seeded random tester of ragged products: every kernel and cut, against f64. */
#include <getopt.h>
#include <inttypes.h>
#include <sys/mman.h>

#include "ragged/draw.h"
#include "support/supervise.h"
#include "support/tester.h"

static const char usage[] =
    "usage: test_ragged_random --backend cpu|cuda [--seed N] [--rounds N] [--kernel NAME|auto]\n"
    "                          [--dtype f16|bf16|f32|tf32|f64] [--cut none|m|n|k]\n"
    "                          [--shape NAME] [--case N] [--memcheck]";

typedef struct settings {
  const char *backend, *kernel, *dtype, *cut, *shape;
  uint64_t seed;
  int64_t rounds, only_case; /* -1 for all. */
  bool memcheck;
} settings;

/* On a GPU, 16-bit products that are not forced onto a general kernel have the most paths, and get
 * the cases of SCALE_WIDE too. */
typedef enum scale { SCALE_CPU = 1, SCALE_GPU = 2, SCALE_WIDE = 4, SCALE_MEMCHECK = 8 } scale;

/* Each row gives `cases` cases of each cut. "deep" has so few tiles that blocks share K; "swarm"
 * has more groups than a block has threads; "crowd" and "tiles" give each block many long tiles. */
static const struct suite {
  unsigned scales;
  int64_t cases;
  ragged_shape shape;
} suites[] = {
    {SCALE_GPU, 2, {"small", {0, 4}, {0, 40}, {1, 64}, {0, 100}, false}},
    {SCALE_GPU, 2, {"few", {1, 6}, {0, 300}, {65, 128}, {0, 300}, false}},
    {SCALE_GPU, 1, {"long", {1, 5}, {0, 700}, {129, 640}, {0, 200}, false}},
    {SCALE_GPU, 2, {"deep", {1, 4}, {0, 100}, {1, 200}, {500, 5000}, false}},
    {SCALE_GPU, 1, {"hundred", {20, 110}, {0, 70}, {0, 140}, {0, 140}, false}},
    {SCALE_GPU, 1, {"swarm", {900, 4000}, {0, 8}, {1, 24}, {0, 24}, false}},
    {SCALE_WIDE, 6, {"widths", {2, 12}, {0, 300}, {1, 400}, {0, 200}, false}},
    {SCALE_WIDE, 2, {"shared", {1, 4}, {0, 300}, {1, 300}, {1024, 2500}, false}},
    {SCALE_WIDE, 2, {"eighths", {1, 3}, {1, 130}, {1, 130}, {4100, 6000}, true}},
    {SCALE_WIDE, 1, {"broad", {1, 12}, {0, 400}, {2100, 2600}, {0, 100}, false}},
    {SCALE_WIDE, 1, {"crowd", {640, 760}, {1, 24}, {1, 24}, {512, 600}, true}},
    {SCALE_WIDE, 1, {"tiles", {36, 40}, {1, 40}, {2100, 2400}, {512, 560}, true}},

    {SCALE_CPU, 12, {"small", {0, 4}, {0, 40}, {1, 64}, {0, 100}, false}},
    {SCALE_CPU, 6, {"few", {1, 6}, {0, 300}, {65, 128}, {0, 300}, false}},
    {SCALE_CPU, 2, {"long", {1, 5}, {0, 700}, {129, 640}, {0, 100}, false}},
    {SCALE_CPU, 2, {"deep", {1, 4}, {0, 40}, {1, 70}, {500, 5000}, false}},
    {SCALE_CPU, 3, {"hundred", {20, 110}, {0, 40}, {0, 70}, {0, 70}, false}},
    {SCALE_CPU, 2, {"swarm", {900, 4000}, {0, 8}, {1, 24}, {0, 24}, false}},

    {SCALE_MEMCHECK, 2, {"few", {0, 5}, {0, 270}, {1, 270}, {0, 140}, false}},
    {SCALE_MEMCHECK, 1, {"deep", {1, 3}, {0, 40}, {1, 70}, {500, 2500}, false}},
    {SCALE_MEMCHECK, 1, {"hundred", {30, 140}, {0, 16}, {1, 40}, {0, 40}, false}},
};

/* The cases that took one path through the library. */
typedef struct path {
  char kernel[40];
  covey_cut cut;
  bool shares_k;
  int64_t started, finished, failed; /* One that never finished killed its process. */
} path;

/* It is shared with the supervisor, and so outlives a worker. */
static struct {
  path paths[256];
  int count;
} *tally;

static path *path_of(const ragged_call *call) {
  path wanted = {.cut = call->cut, .shares_k = call->k_parts > 1};
  snprintf(wanted.kernel, sizeof wanted.kernel, "%s", call->kernel);
  for (path *p = tally->paths; p < tally->paths + tally->count; p++)
    if (strcmp(p->kernel, wanted.kernel) == 0 && p->cut == wanted.cut &&
        p->shares_k == wanted.shares_k)
      return p;
  if (tally->count == COUNT_OF(tally->paths)) give_up("the tally is full");
  tally->paths[tally->count] = wanted;
  return &tally->paths[tally->count++];
}

static int compare_paths(const void *left, const void *right) {
  const path *x = left, *y = right;
  int by_name = strcmp(x->kernel, y->kernel);
  return by_name ? by_name : 2 * ((int)x->cut - (int)y->cut) + x->shares_k - y->shares_k;
}

static void print_tally(void) {
  qsort(tally->paths, (size_t)tally->count, sizeof(path), compare_paths);
  printf("failed/run for each cut; a * means k_parts > 1");
  for (const path *p = tally->paths; p < tally->paths + tally->count; p++) {
    if (p == tally->paths || strcmp(p->kernel, p[-1].kernel) != 0) printf("\n%-22s", p->kernel);
    printf("  %s%s %" PRId64 "/%" PRId64 "%s", cut_names[p->cut], p->shares_k ? "*" : "", p->failed,
           p->started, p->finished < p->started ? " DIED" : "");
  }
  printf("\n");
}

typedef struct series {
  const settings *asked;
  arena *memory;
  progress *state;
  const precision *sums;
  const char *kernel;
  int64_t job; /* Counts the selected cases of all series. */
} series;

static void run_case(const series *s, const ragged_shape *shape, covey_cut cut, int64_t number) {
  const settings *asked = s->asked;
  rng r = {mix_name(mix_name(rng_at(asked->seed, (uint64_t)number), s->kernel), s->sums->name)};
  ragged_call call = ragged_draw(s->memory, &r, shape, cut, s->sums->dtype,
                                 s->kernel == unforced ? NULL : s->kernel);
  call.pieces.options.allow_tf32 = s->sums->allow_tf32;
  ragged_explain(&call);
  path *taken = path_of(&call);
  if (taken->finished == taken->started) { /* Deaths are slow, so a deadly path is left alone. */
    char description[DESCRIPTION_BYTES], verdict[VERDICT_BYTES] = "";
    ragged_describe(&call, description);
    snprintf(s->state->doing, sizeof s->state->doing,
             "--seed %" PRIu64 " --kernel %s --dtype %s --case %" PRId64 "%s: %s", asked->seed,
             s->kernel, s->sums->name, number, asked->memcheck ? " --memcheck" : "", description);
    if (asked->only_case >= 0) printf("%s\n", s->state->doing);
    taken->started++;
    if (!ragged_try(&call, verdict)) {
      printf("FAIL %s => %s\n", s->state->doing, verdict);
      taken->failed++;
      s->state->failures++;
    }
    taken->finished++;
    s->state->doing[0] = '\0';
  }
  ragged_free(&call);
}

static unsigned scales_of(const series *s) {
  if (s->asked->memcheck) return SCALE_MEMCHECK;
  if (s->memory->device->backend == COVEY_BACKEND_CPU) return SCALE_CPU;
  bool is_wide = facts_of(s->sums->dtype)->size == 2 && strncmp(s->kernel, "general_", 8) != 0;
  return is_wide ? SCALE_GPU | SCALE_WIDE : SCALE_GPU;
}

/* Numbers run on from round to round, and no filter changes them. */
static void run_series(series *s) {
  const settings *asked = s->asked;
  int64_t number = 0;
  for (int64_t round = 0; round < asked->rounds || number <= asked->only_case; round++) {
    for (const struct suite *suite = suites; suite < suites + COUNT_OF(suites); suite++) {
      if (!(suite->scales & scales_of(s))) continue;
      for (int64_t i = 0; i < suite->cases * CUT_COUNT; i++, number++) {
        covey_cut cut = (covey_cut)(i % CUT_COUNT);
        if (!selects(asked->cut, cut_names[cut]) || !selects(asked->shape, suite->shape.name) ||
            (asked->only_case >= 0 && number != asked->only_case))
          continue;
        if (s->job++ < s->state->next_job) continue;
        s->state->next_job = s->job;
        run_case(s, &suite->shape, cut, number);
      }
    }
  }
}

static void test_all_kernels(const void *argument, progress *state) {
  const settings *asked = argument;
  device on = device_open(asked->backend);
  arena memory = {.device = &on, .separate = asked->memcheck};
  series s = {.asked = asked, .memory = &memory, .state = state};
  for (s.sums = precisions; s.sums < precisions + COUNT_OF(precisions); s.sums++) {
    s.kernel = "";
    for (int32_t index = 0; s.kernel != unforced; index++) {
      s.kernel = covey_kernel_name(on.context, s.sums->dtype, index);
      if (!s.kernel) s.kernel = unforced;
      if (selects(asked->dtype, s.sums->name) && selects(asked->kernel, s.kernel)) run_series(&s);
    }
  }
  if (s.job == 0) give_up("no case matches the arguments");
  printf("%" PRId64 " of %" PRId64 " cases failed\n", state->failures, s.job);
  arena_free(&memory);
  device_close(&on);
}

static settings parse_arguments(int argc, char **argv) {
  static const struct option options[] = {
      {"backend", required_argument, NULL, 'b'}, {"seed", required_argument, NULL, 's'},
      {"rounds", required_argument, NULL, 'r'},  {"kernel", required_argument, NULL, 'k'},
      {"dtype", required_argument, NULL, 'd'},   {"cut", required_argument, NULL, 'c'},
      {"shape", required_argument, NULL, 'h'},   {"case", required_argument, NULL, 'n'},
      {"memcheck", no_argument, NULL, 'm'},      {NULL, 0, NULL, 0}};
  settings asked = {.seed = 1, .rounds = 1, .only_case = -1};
  for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
    switch (option) {
    case 'b': asked.backend = optarg; break;
    case 's': asked.seed = (uint64_t)parse_number(optarg); break;
    case 'r': asked.rounds = parse_number(optarg); break;
    case 'k': asked.kernel = optarg; break;
    case 'd': asked.dtype = optarg; break;
    case 'c': asked.cut = optarg; break;
    case 'h': asked.shape = optarg; break;
    case 'n': asked.only_case = parse_number(optarg); break;
    case 'm': asked.memcheck = true; break;
    default: give_up("%s", usage);
    }
  }
  if (!asked.backend || optind < argc) give_up("%s", usage);
  return asked;
}

int main(int argc, char **argv) {
  start_tester();
  settings asked = parse_arguments(argc, argv);
  tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (tally == MAP_FAILED) give_up("mmap failed");
  int code = EXIT_SUCCESS;
  if (asked.memcheck) { /* A memory checker wants the one process that it started. */
    progress state = {0};
    test_all_kernels(&asked, &state);
    if (state.failures) code = EXIT_FAILURE;
  } else {
    code = supervise(test_all_kernels, &asked);
  }
  if (tally->count > 0) print_tally();
  return code;
}
