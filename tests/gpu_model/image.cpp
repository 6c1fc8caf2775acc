/* One image of src/core/registry.h, compiled for the CPU. Each kernel gets an entry that the model
 * can find by name: model_ and the kernel's own. */
#include "language.h"

#include MODEL_SOURCE /* NOLINT(bugprone-suspicious-include) */

template <class Parameter>
static void call(void (*kernel)(Parameter), const void *parameter) {
  Parameter aligned;
  memcpy(static_cast<void *>(&aligned), parameter, sizeof aligned);
  kernel(aligned);
}

#define ENTRY_OF(kernel)                                                                           \
  extern "C" void model_##kernel(const void *parameter) { call(kernel, parameter); }
#define EXPANDED_ENTRY_OF(kernel) ENTRY_OF(kernel)

#ifdef COVEY_ELEMENT
#define ENTRY(family, variant, ...) EXPANDED_ENTRY_OF(COVEY_SYMBOL(family, variant))
#else
#include "core/registry.h"
#define ENTRY(family, variant, ...) ENTRY_OF(covey_##family##_##variant)
#endif

COVEY_KERNELS(ENTRY)
