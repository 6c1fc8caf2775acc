/* Whether this process may use AMX. A file of its own, so that the tests' model can replace it. */
#define _GNU_SOURCE /* syscall */
#include <cpuid.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/instruction_sets.h"

/* CPUID's leaf of extended features, with bits of EDX in its subleaf 0 and of EAX in its subleaf 1.
 */
enum { FEATURES = 7, HAS_BF16 = 1 << 22, HAS_TILES = 1 << 24, HAS_F16 = 1 << 21 };

/* Linux's ARCH_REQ_XCOMP_PERM, which older headers lack, and the XSAVE component of the tiles'
 * data. */
enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };

static bool may_use_bf16, may_use_f16;

/* Linux refuses if it is too old, or if a thread's signal stack has no room for the tiles. */
static void ask(void) {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  if (!__get_cpuid_count(FEATURES, 0, &eax, &ebx, &ecx, &edx) || !(edx & HAS_TILES)) return;
  if (syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA) != 0) return;
  may_use_bf16 = edx & HAS_BF16;
  may_use_f16 = __get_cpuid_count(FEATURES, 1, &eax, &ebx, &ecx, &edx) && (eax & HAS_F16);
}

bool covey_cpu_may_use_amx(covey_dtype dtype) {
  static pthread_once_t asked = PTHREAD_ONCE_INIT;
  pthread_once(&asked, ask);
  return dtype == COVEY_F16 ? may_use_f16 : may_use_bf16;
}
