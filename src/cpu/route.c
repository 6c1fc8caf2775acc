#include "cpu/route.h"

#include <inttypes.h>

#include "core/error.h"

static int64_t expert_of(const covey_choices *choices, int32_t choice) {
  const int32_t top_k = (int32_t)choices->top_k;
  return covey_chosen(choices, choice / top_k, choice % top_k);
}

static covey_status check_choices(const covey_choices *choices, int32_t count) {
  for (int32_t choice = 0; choice < count; ++choice) {
    if (!covey_is_bad_choice(choices, expert_of(choices, choice))) continue;
    return COVEY_FAIL(
        COVEY_INVALID_ARGUMENT,
        "choice %" PRId32 " (token %" PRId64 ") has the index %" PRId64 "; with %" PRId64
        " experts it must be from -1 to that number, and both ends mean no expert",
        choice, choice / choices->top_k, expert_of(choices, choice), choices->experts);
  }
  return COVEY_OK;
}

/* A counting sort. Each offset starts as its expert's first row, and moves on to its end. */
covey_status covey_cpu_route(covey_context *context, const covey_route_problem *route,
                             covey_route_use use, covey_stream stream) {
  (void)context;
  (void)use;
  (void)stream;
  const covey_choices *choices = &route->choices;
  const int32_t count = (int32_t)covey_choice_count(choices);
  COVEY_TRY(check_choices(choices, count));
  for (int64_t expert = 0; expert < choices->experts; ++expert) route->offsets[expert] = 0;
  for (int32_t choice = 0; choice < count; ++choice) {
    const int64_t expert = expert_of(choices, choice);
    if (covey_is_expert(choices, expert)) ++route->offsets[expert];
  }
  int32_t next_row = 0;
  for (int64_t expert = 0; expert < choices->experts; ++expert) {
    const int32_t rows = route->offsets[expert];
    route->offsets[expert] = next_row;
    next_row += rows;
  }
  for (int32_t choice = 0; choice < count; ++choice) {
    const int64_t expert = expert_of(choices, choice);
    const int32_t row = covey_is_expert(choices, expert) ? route->offsets[expert]++ : next_row++;
    route->order[row] = choice;
    route->rows[choice] = row;
  }
  return COVEY_OK;
}
