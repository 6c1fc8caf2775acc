#include "cpu/instruction_sets.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "cpu/state.h"

#ifdef COVEY_CPU_X86
/* Every processor with both of these has F16C too. */
static bool has_avx2(void) {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) { return has_avx2() && __builtin_cpu_supports("avx512f"); }
#endif

static bool always(void) { return true; }

static const covey_cpu_instruction_set sets[] = {
#ifdef COVEY_CPU_X86
    {"cpu_avx512", "AVX-512", has_avx512, &covey_cpu_avx512_f32, &covey_cpu_avx512_f64},
    {"cpu_avx2", "AVX2", has_avx2, &covey_cpu_avx2_f32, &covey_cpu_avx2_f64},
#endif
    {"cpu_portable", "portable", always, &covey_cpu_portable_f32, &covey_cpu_portable_f64}};

const covey_cpu_instruction_set *covey_cpu_instruction_set_at(int32_t index) {
  for (size_t at = 0; at < sizeof sets / sizeof *sets; ++at) {
    if (sets[at].is_available() && index-- == 0) return &sets[at];
  }
  return NULL;
}

static const covey_cpu_instruction_set *named(const char *kernel) {
  for (int32_t at = 0;; ++at) {
    const covey_cpu_instruction_set *set = covey_cpu_instruction_set_at(at);
    if (!set || strcmp(set->kernel, kernel) == 0) return set;
  }
}

covey_status covey_cpu_default_instruction_set(const covey_cpu_instruction_set **set) {
  const char *wanted = getenv("COVEY_CPU_KERNEL");
  *set = wanted && *wanted ? named(wanted) : covey_cpu_instruction_set_at(0);
  if (*set) return COVEY_OK;
  char names[sizeof sets / sizeof *sets * 32] = "";
  const covey_cpu_instruction_set *offered = NULL;
  for (int32_t at = 0, length = 0; (offered = covey_cpu_instruction_set_at(at)); ++at)
    length += snprintf(names + length, 32, "%s%s", at ? ", " : "", offered->kernel);
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "COVEY_CPU_KERNEL is \"%.64s\", but this processor's kernels are: %s", wanted,
                    names);
}

const covey_cpu_instruction_set *covey_cpu_instruction_set_for(const covey_context *context,
                                                               const char *kernel) {
  return kernel ? named(kernel) : ((const covey_cpu_context *)context)->instruction_set;
}
