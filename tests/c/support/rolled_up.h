/* Included ahead of every file in a build with sanitizers. With a check at each access, the CPU's
 * inlined and unrolled kernels take minutes to compile; without either, a second. */
#pragma GCC system_header
#define always_inline unused
#define _Pragma(text)

/* The loader would pick among a function's clones before ThreadSanitizer has started. */
#define target_clones(...) unused
