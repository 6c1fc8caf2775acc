#include "cpu/instruction_sets.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"

/* The build defines these tables: see kernels/all.h. */
extern const covey_cpu_kernels covey_cpu_portable_f32, covey_cpu_portable_f64;

#ifdef COVEY_CPU_X86
extern const covey_cpu_kernels covey_cpu_avx2_f32, covey_cpu_avx2_f64, covey_cpu_avx512_f32,
    covey_cpu_avx512_f64;
extern const covey_cpu_pair_kernel covey_cpu_avx512_bf16, covey_cpu_amx_bf16, covey_cpu_amx_f16;

/* Every processor with both of these has F16C too. */
static bool has_avx2(void) {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) { return has_avx2() && __builtin_cpu_supports("avx512f"); }

/* -mavx512bf16 lets the compiler use AVX-512BW too. */
static bool has_avx512_bf16(void) {
  return has_avx512() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bf16");
}

static bool has_amx_bf16(void) { return has_avx512_bf16() && covey_cpu_may_use_amx(COVEY_BF16); }

static bool has_amx_f16(void) { return has_amx_bf16() && covey_cpu_may_use_amx(COVEY_F16); }
#endif

#ifdef COVEY_CPU_ARM
#include <sys/auxv.h>

extern const covey_cpu_kernels covey_cpu_neon_f32, covey_cpu_neon_f64;
extern const covey_cpu_pair_kernel covey_cpu_neon_bf16;

enum { HAS_BF16 = 1 << 14 }; /* HWCAP2_BF16, which older headers lack. */

static bool has_neon_bf16(void) { return getauxval(AT_HWCAP2) & HAS_BF16; }
#endif

static bool always(void) { return true; }

static const covey_cpu_instruction_set sets[] = {
#ifdef COVEY_CPU_X86
    {"cpu_amx_f16", "AMX", has_amx_f16, &covey_cpu_avx512_f32, NULL, &covey_cpu_amx_f16},
    {"cpu_amx_bf16", "AMX", has_amx_bf16, &covey_cpu_avx512_f32, NULL, &covey_cpu_amx_bf16},
    {"cpu_avx512_bf16", "AVX-512 BF16", has_avx512_bf16, &covey_cpu_avx512_f32, NULL,
     &covey_cpu_avx512_bf16},
    {"cpu_avx512", "AVX-512", has_avx512, &covey_cpu_avx512_f32, &covey_cpu_avx512_f64, NULL},
    {"cpu_avx2", "AVX2", has_avx2, &covey_cpu_avx2_f32, &covey_cpu_avx2_f64, NULL},
#endif
#ifdef COVEY_CPU_ARM
    {"cpu_neon_bf16", "NEON BF16", has_neon_bf16, &covey_cpu_neon_f32, NULL, &covey_cpu_neon_bf16},
    {"cpu_neon", "NEON", always, &covey_cpu_neon_f32, &covey_cpu_neon_f64, NULL},
#endif
    {"cpu_portable", "portable", always, &covey_cpu_portable_f32, &covey_cpu_portable_f64, NULL}};

enum { SET_COUNT = sizeof sets / sizeof *sets, LONGEST_NAME = 32 };

static const covey_cpu_instruction_set *counted_from(const covey_cpu_instruction_set *set,
                                                     covey_dtype dtype, int32_t index) {
  for (; set < sets + SET_COUNT; ++set) {
    const bool serves = !set->pairs || set->pairs->dtype == dtype;
    if (serves && set->is_available() && index-- == 0) return set;
  }
  return NULL;
}

const covey_cpu_instruction_set *covey_cpu_instruction_set_at(covey_dtype dtype, int32_t index) {
  return counted_from(sets, dtype, index);
}

const covey_cpu_instruction_set *covey_cpu_instruction_set_named(const char *kernel) {
  for (const covey_cpu_instruction_set *set = sets; set < sets + SET_COUNT; ++set) {
    if (strcmp(set->kernel, kernel) == 0 && set->is_available()) return set;
  }
  return NULL;
}

static covey_status refuse(const char *wanted) {
  char names[SET_COUNT * LONGEST_NAME] = "";
  for (int at = 0, length = 0; at < SET_COUNT; ++at) {
    if (!sets[at].is_available()) continue;
    length += snprintf(names + length, LONGEST_NAME, "%s%s", length ? ", " : "", sets[at].kernel);
  }
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "COVEY_CPU_KERNEL is \"%.64s\", but this processor's kernels are: %s", wanted,
                    names);
}

covey_status covey_cpu_choose_defaults(covey_cpu_defaults *defaults) {
  const char *wanted = getenv("COVEY_CPU_KERNEL");
  const covey_cpu_instruction_set *first =
      wanted && *wanted ? covey_cpu_instruction_set_named(wanted) : sets;
  if (!first) return refuse(wanted);
  for (covey_dtype dtype = COVEY_FIRST_DTYPE; covey_dtype_is_known(dtype); ++dtype)
    defaults->of_dtype[dtype] = counted_from(first, dtype, 0);
  return COVEY_OK;
}
