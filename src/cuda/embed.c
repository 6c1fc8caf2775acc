/* Puts the compiled kernels into the library. The build names their folder. */
#include "core/registry.h"

#define EMBED(image, name, dtype)                                                                  \
  __asm__(".pushsection .rodata\n"                                                                 \
          ".balign 16\n"                                                                           \
          ".global covey_fatbin_" #image "_" #name "\n"                                            \
          ".hidden covey_fatbin_" #image "_" #name "\n"                                            \
          "covey_fatbin_" #image "_" #name ":\n"                                                   \
          ".incbin \"" COVEY_FATBIN_FOLDER "/" #image "_" #name ".fatbin\"\n"                      \
          ".popsection");
#define EMBED_IMAGE(image, source, gpus, dtypes, frames) COVEY_IMAGE_DTYPES_##dtypes(EMBED, image)

COVEY_IMAGES(EMBED_IMAGE)
