/* The functions of covey.h that give each token its own adapter. */
#include "core/error.h"
#include "core/error_flag.h"
#include "lora/composed.h"

static bool has_output(const covey_lora_problem *p) { return p->tokens > 0 && p->n > 0; }

static covey_lora_choice choice_for(const covey_context *context, const covey_lora_work *work) {
  const covey_lora_backend *backend = context->backend->lora;
  return backend->choose ? backend->choose(context, work)
                         : (covey_lora_choice){.path = COVEY_LORA_COMPOSED};
}

static covey_status route_and_run(covey_context *context, const covey_lora_choice *choice,
                                  const covey_lora_work *work, covey_stream stream) {
  const covey_lora_backend *backend = context->backend->lora;
  if (choice->path == COVEY_LORA_TILES)
    COVEY_TRY(backend->route(context, work, COVEY_ROUTE_FOR_FORWARD, stream));
  return backend->run(context, choice, work, stream);
}

static covey_status run_with_scratch(covey_context *context, const covey_lora_choice *choice,
                                     covey_lora_work *work, covey_stream stream) {
  const bool routes = choice->path == COVEY_LORA_TILES;
  const size_t routing_bytes = routes ? covey_lora_routing_bytes(&work->problem) : 0;
  const size_t bytes = routing_bytes + (choice->rows_bytes + 127) / 128 * 128;
  if (bytes == 0) return route_and_run(context, choice, work, stream);
  char *scratch = NULL;
  COVEY_TRY(context->backend->allocate(context, bytes, stream, &scratch));
  if (routes) work->route = covey_lora_routing(&work->problem, scratch);
  work->rows = (covey_output){scratch + routing_bytes, choice->row_stride, 1};
  return context->backend->release(context, scratch, stream,
                                   route_and_run(context, choice, work, stream));
}

covey_status covey_apply_lora(covey_context *context, const covey_lora_options *options,
                              const covey_lora_problem *problem, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_lora_call call;
  COVEY_TRY(covey_read_lora(context, COVEY_LORA_FORWARD, options, problem, NULL, &call));
  if (!has_output(&call.problem)) return COVEY_OK;
  covey_lora_work work = {.dtype = call.options.dtype, .problem = call.problem};
  const covey_lora_choice choice = choice_for(context, &work);
  return choice.path == COVEY_LORA_COMPOSED ? covey_compose_lora(context, &call, stream)
                                            : run_with_scratch(context, &choice, &work, stream);
}

covey_status covey_apply_lora_explain(const covey_context *context,
                                      const covey_lora_options *options,
                                      const covey_lora_problem *problem, const char **path) {
  static const char *const names[] = {[COVEY_LORA_COMPOSED] = "composed",
                                      [COVEY_LORA_BY_TOKEN] = "by_token",
                                      [COVEY_LORA_TILES] = "tiles"};
  covey_lora_call call;
  COVEY_TRY(covey_read_lora(context, COVEY_LORA_FORWARD, options, problem, NULL, &call));
  if (!path) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "path is null");
  const covey_lora_work work = {.dtype = call.options.dtype, .problem = call.problem};
  *path = has_output(&call.problem) ? names[choice_for(context, &work).path] : COVEY_NO_KERNEL;
  return COVEY_OK;
}

covey_status covey_apply_lora_backward(covey_context *context, const covey_lora_options *options,
                                       const covey_lora_problem *problem,
                                       const covey_apply_lora_gradients *gradients,
                                       covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_lora_call call;
  COVEY_TRY(covey_read_lora(context, COVEY_LORA_BACKWARD, options, problem, gradients, &call));
  return covey_compose_lora_backward(context, &call, stream);
}
