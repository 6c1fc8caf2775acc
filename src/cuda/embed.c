/* Puts the compiled kernels into the library. The build names their folder. */
#include "kernels/list.h"

#define EMBED(name)                                                                                \
  __asm__(".pushsection .rodata\n"                                                                 \
          ".balign 16\n"                                                                           \
          ".global covey_fatbin_" #name "\n"                                                       \
          ".hidden covey_fatbin_" #name "\n"                                                       \
          "covey_fatbin_" #name ":\n"                                                              \
          ".incbin \"" COVEY_FATBIN_FOLDER "/" #name ".fatbin\"\n"                                 \
          ".popsection")

#define EMBED_IMAGE(family, element, dtype) EMBED(family##_##element);
#define EMBED_SHARED(name) EMBED(name);

COVEY_IMAGES(EMBED_IMAGE)
COVEY_SHARED_IMAGES(EMBED_SHARED)
