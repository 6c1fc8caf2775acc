/* The kernels' __shared__ variables are the program's only statics within C++ functions. */
SECTIONS {
  .model_shared : { model_shared_start = .; *(.bss._ZZ*) model_shared_end = .; }
} INSERT AFTER .bss;
