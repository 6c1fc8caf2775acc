#include "cpu/route.h"

#include <inttypes.h>

#include "base/error.h"
#include "base/layer_step.h"

static int64_t expert_of(const covey_choices *choices, int32_t choice) {
  const int32_t top_k = (int32_t)choices->top_k;
  return covey_chosen(choices, choice / top_k, choice % top_k);
}

static covey_status refuse_negatives(const covey_choices *choices, int32_t count) {
  for (int32_t choice = 0; choice < count; ++choice) {
    if (expert_of(choices, choice) >= 0) continue;
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "choice %" PRId32 " (token %" PRId64 ") has a negative index: %" PRId64,
                      choice, choice / choices->top_k, expert_of(choices, choice));
  }
  return COVEY_OK;
}

/* A counting sort. Each offset starts as its expert's first row, and moves on to its end. */
covey_status covey_cpu_route(covey_context *context, const covey_route_problem *route,
                             covey_stream stream) {
  (void)context;
  (void)stream;
  const covey_choices *choices = &route->choices;
  const int32_t count = (int32_t)covey_choice_count(choices);
  COVEY_TRY(refuse_negatives(choices, count));
  for (int64_t expert = 0; expert < choices->experts; ++expert) route->offsets[expert] = 0;
  for (int32_t choice = 0; choice < count; ++choice) {
    const int64_t expert = expert_of(choices, choice);
    if (expert < choices->experts) ++route->offsets[expert];
  }
  int32_t next_row = 0;
  for (int64_t expert = 0; expert < choices->experts; ++expert) {
    const int32_t rows = route->offsets[expert];
    route->offsets[expert] = next_row;
    next_row += rows;
  }
  for (int32_t choice = 0; choice < count; ++choice) {
    const int64_t expert = expert_of(choices, choice);
    const int32_t row = expert < choices->experts ? route->offsets[expert]++ : next_row++;
    route->order[row] = choice;
    route->rows[choice] = row;
  }
  return COVEY_OK;
}
