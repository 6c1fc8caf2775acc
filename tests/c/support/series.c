#include "support/series.h"

#include <getopt.h>
#include <inttypes.h>
#include <sys/mman.h>

#include "support/census.h"
#include "support/element.h"

/* The cases that took one path through the library. */
typedef struct path {
  char kernel[40], variant[24];
  int64_t started, finished, failed; /* One that never finished killed its process. */
} path;

/* It is shared with the supervisor, and so outlives a worker. */
static struct {
  path paths[512];
  int count;
} *tally;

static int compare_paths(const void *left, const void *right) {
  const path *x = left, *y = right;
  int by_kernel = strcmp(x->kernel, y->kernel);
  return by_kernel ? by_kernel : strcmp(x->variant, y->variant);
}

static path *path_of(const char *kernel, const char *variant, int32_t parts) {
  path wanted = {0};
  snprintf(wanted.kernel, sizeof wanted.kernel, "%s", kernel);
  snprintf(wanted.variant, sizeof wanted.variant, parts > 1 ? "%s*%d" : "%s", variant, parts);
  for (path *p = tally->paths; p < tally->paths + tally->count; p++)
    if (compare_paths(p, &wanted) == 0) return p;
  if (tally->count == COUNT_OF(tally->paths)) give_up("the tally is full");
  tally->paths[tally->count] = wanted;
  return &tally->paths[tally->count++];
}

static void print_tally(const char *variant_option) {
  qsort(tally->paths, (size_t)tally->count, sizeof(path), compare_paths);
  printf("failed/run for each %s; *N means that N blocks share a tile", variant_option);
  for (const path *p = tally->paths; p < tally->paths + tally->count; p++) {
    if (p == tally->paths || strcmp(p->kernel, p[-1].kernel) != 0) printf("\n%-22s", p->kernel);
    printf("  %s %" PRId64 "/%" PRId64 "%s", p->variant, p->failed, p->started,
           p->finished < p->started ? " DIED" : "");
  }
  printf("\n");
}

static const char *kernel_label(const series *s) { return s->kernel ? s->kernel : unforced; }

bool series_next(series *s, const char *variant, const char *shape, rng *r) {
  const series_settings *asked = s->asked;
  s->number++;
  if (!selects(asked->variant, variant) || !selects(asked->shape, shape) ||
      !selects(asked->pass, s->pass) || !selects(asked->weights, s->weights) ||
      (asked->only_case >= 0 && s->number != asked->only_case))
    return false;
  if (s->job++ < s->state->next_job) return false;
  s->state->next_job = s->job;
  r->state =
      mix_name(mix_name(rng_at(asked->seed, (uint64_t)s->number), kernel_label(s)), s->sums->name);
  return true;
}

bool series_begin(series *s, const char *kernel, const char *variant, int32_t parts,
                  const char *description) {
  const series_settings *asked = s->asked;
  s->path = path_of(kernel, variant, parts);
  if (s->path->finished < s->path->started) return false;
  snprintf(s->state->doing, sizeof s->state->doing,
           "--seed %" PRIu64 " --kernel %s --dtype %s --case %" PRId64 "%s: %s", asked->seed,
           kernel_label(s), s->sums->name, s->number,
           asked->memcheck ? " --memcheck"
           : asked->small  ? " --small"
                           : "",
           description);
  if (asked->only_case >= 0) printf("%s\n", s->state->doing);
  s->path->started++;
  return true;
}

void series_end(series *s, const char *kind, int64_t problems, const char *verdict) {
  census_count(kind, problems, !verdict);
  if (verdict) {
    printf("FAIL %s => %s\n", s->state->doing, verdict);
    s->path->failed++;
    s->state->failures++;
  }
  s->path->finished++;
  s->state->doing[0] = '\0';
}

typedef struct order {
  const series_tester *tester;
  series_settings asked;
} order;

static bool is_among(precision_set set, const precision *sums) {
  if (set == ONLY_16_BITS) return facts_of(sums->dtype)->size == 2;
  return set == ALL_PRECISIONS || !sums->allow_tf32;
}

static void test_all_kernels(const void *argument, progress *state) {
  const series_tester *tester = ((const order *)argument)->tester;
  const series_settings *asked = &((const order *)argument)->asked;
  device on = device_open(asked->backend);
  arena memory = {.device = &on, .separate = asked->memcheck};
  series s = {
      .asked = asked, .memory = &memory, .state = state, .pass = "forward", .weights = "plain"};
  for (s.sums = precisions; s.sums < precisions + COUNT_OF(precisions); s.sums++) {
    if (!selects(asked->dtype, s.sums->name) || !is_among(tester->precisions, s.sums)) continue;
    int32_t index = 0;
    do {
      s.kernel = tester->kernel_name(on.context, s.sums->dtype, index++);
      if (!selects(asked->kernel, kernel_label(&s)) || !can_take(s.kernel, s.sums)) continue;
      s.number = -1;
      for (int64_t round = 0; round < asked->rounds || s.number < asked->only_case; round++)
        tester->run_round(&s);
    } while (s.kernel);
  }
  if (s.job == 0) give_up("no case matches the arguments");
  census_print();
  printf("%" PRId64 " of %" PRId64 " cases failed\n", state->failures, s.job);
  arena_free(&memory);
  device_close(&on);
}

series_settings series_arguments(const char *usage, const char *variant_option,
                                 const char *shape_option, int argc, char **argv) {
  const struct option options[] = {{"backend", required_argument, NULL, 'b'},
                                   {"seed", required_argument, NULL, 's'},
                                   {"rounds", required_argument, NULL, 'r'},
                                   {"kernel", required_argument, NULL, 'k'},
                                   {"dtype", required_argument, NULL, 'd'},
                                   {variant_option, required_argument, NULL, 'v'},
                                   {shape_option, required_argument, NULL, 'h'},
                                   {"pass", required_argument, NULL, 'p'},
                                   {"weights", required_argument, NULL, 'w'},
                                   {"small", no_argument, NULL, 'l'},
                                   {"case", required_argument, NULL, 'n'},
                                   {"memcheck", no_argument, NULL, 'm'},
                                   {NULL, 0, NULL, 0}};
  series_settings asked = {.seed = 1, .rounds = 1, .only_case = -1};
  for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
    switch (option) {
    case 'b': asked.backend = optarg; break;
    case 's': asked.seed = (uint64_t)parse_number(optarg); break;
    case 'r': asked.rounds = parse_number(optarg); break;
    case 'k': asked.kernel = optarg; break;
    case 'd': asked.dtype = optarg; break;
    case 'v': asked.variant = optarg; break;
    case 'h': asked.shape = optarg; break;
    case 'p': asked.pass = optarg; break;
    case 'n': asked.only_case = parse_number(optarg); break;
    case 'm': asked.memcheck = asked.small = true; break;
    case 'l': asked.small = true; break;
    case 'w': asked.weights = optarg; break;
    default: give_up("%s", usage);
    }
  }
  if (!asked.backend || optind < argc) give_up("%s", usage);
  return asked;
}

int series_main(const series_tester *tester, int argc, char **argv) {
  start_tester();
  order given = {tester,
                 series_arguments(tester->usage, tester->variant_option, "shape", argc, argv)};
  tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (tally == MAP_FAILED) give_up("mmap failed");
  int code = EXIT_SUCCESS;
  if (given.asked.memcheck) { /* A memory checker wants the one process that it started. */
    progress state = {0};
    test_all_kernels(&given, &state);
    if (state.failures) code = EXIT_FAILURE;
  } else {
    code = supervise(test_all_kernels, &given);
  }
  if (tally->count > 0) print_tally(tester->variant_option);
  return code;
}
