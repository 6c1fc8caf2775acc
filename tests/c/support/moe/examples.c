#include "support/moe/examples.h"

experts_call experts_example(arena *memory, layer_function function, covey_dtype dtype,
                             layer_sizes sizes) {
  covey_experts_options options = {.dtype = dtype, .activation = COVEY_RELU};
  experts_call call = experts_create(memory, function, sizes, options, COVEY_INT32);
  call.exact = true;
  experts_commit(&call);
  return call;
}

void experts_choose(experts_call *call, int64_t (*rule)(int64_t choice)) {
  for (int64_t choice = 0; choice < choice_count(call); choice++)
    experts_set_choice(call, choice, rule(choice));
  experts_fill(call);
}

void experts_collect(const experts_call *call) {
  const device *on = call->memory->device;
  device_finish(on);
  arena_download(call->memory, call->memory->after);
  CHECK_THAT(covey_check_errors(on->context, on->stream) == COVEY_OK, "%s", covey_last_error());
}

void experts_expect_right(const experts_call *call, const char *name) {
  char description[DESCRIPTION_BYTES], verdict[VERDICT_BYTES];
  experts_describe(call, description);
  CHECK_THAT(experts_verify(call, verdict), "%s: %s => %s", name, description, verdict);
}
