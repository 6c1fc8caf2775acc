/* Every GPU kernel, listed once. The build, the loader, the choosers and the tests' fake driver
 * expand these lists. Tests and the benchmark get the tiles' names from the library. */
#ifndef COVEY_CORE_REGISTRY_H
#define COVEY_CORE_REGISTRY_H

/* clang-format off */

/* A product's tiles, in the order of launch: X(enumerator, public name, rows, columns). STRIDED
 * alone reads large fields, so that the others can be lean. 32X32 is one warp's tile. */
#define COVEY_GEMM_TILES(X)                               \
  X(COVEY_SM90_128X256,    "wide_128x256",    128, 256)   \
  X(COVEY_SM90_128X192,    "wide_128x192",    128, 192)   \
  X(COVEY_SM90_128X128,    "wide_128x128",    128, 128)   \
  X(COVEY_SM90_128X64,     "wide_128x64",     128, 64)    \
  X(COVEY_STAGED_128X256,  "staged_128x256",  128, 256)   \
  X(COVEY_STAGED_128X128,  "staged_128x128",  128, 128)   \
  X(COVEY_STAGED_128X64,   "staged_128x64",   128, 64)    \
  X(COVEY_GENERIC_64X128,  "general_64x128",  64,  128)   \
  X(COVEY_GENERIC_64X64,   "general_64x64",   64,  64)    \
  X(COVEY_GENERIC_STRIDED, "general_strided", 64,  64)    \
  X(COVEY_GENERIC_32X32,   "general_32x32",   32,  32)

#define COVEY_TILE_ENUMERATOR(enumerator, ...) enumerator,
#define COVEY_TILE_NAME(enumerator, name, ...) name,

/* An image is what one run of nvcc makes of a file in src/kernels, for one dtype:
 * X(image, source, GPUs, dtypes, stack frames in bytes that second_level.cuh may take).
 * The code that the driver picks for the first image decides whether SM90 ones are loaded. */
#define COVEY_IMAGES(X)                                                                     \
  X(gemm_prepare,               "gemm/prepare.cu",               ANY,  NONE,   "0")         \
  X(gemm_split_k_reduce,        "gemm/split_k_reduce.cu",        ANY,  NONE,   "0")         \
  X(gemm_index_groups,          "gemm/index_groups.cu",          ANY,  NONE,   "0")         \
  X(gemm_tiny_batch,            "gemm/tiny_batch.cu",            ANY,  ALL,    "0")         \
  X(gemm_small_batch,           "gemm/small_batch.cu",           ANY,  ALL,    "0")         \
  X(gemm_generic,               "gemm/generic.cu",               ANY,  ALL,    "256")       \
  X(gemm_generic_long,          "gemm/generic.cu",               ANY,  ALL,    "256")       \
  X(gemm_sm90,                  "gemm/sm90.cu",                  SM90, HALVES, "512")       \
  X(gemm_sm90_long,             "gemm/sm90.cu",                  SM90, HALVES, "512")       \
  X(gemm_sm90_tf32,             "gemm/sm90_tf32.cu",             SM90, SINGLE, "512")       \
  X(gemm_staged,                "gemm/staged.cu",                SM90, HALVES, "512")       \
  X(gemm_staged_floats,         "gemm/staged.cu",                SM90, FLOATS, "256,512")   \
  X(gemm_quantized,             "gemm/quantized.cu",             ANY,  HALVES, "64,256")    \
  X(gemm_quantized_sm90,        "gemm/quantized_sm90.cu",        SM90, HALVES, "256")       \
  X(gemm_fp8,                   "gemm/fp8.cu",                   ANY,  NONE,   "128")       \
  X(gemm_fp8_sm90,              "gemm/fp8_sm90.cu",              SM90, HALVES, "0")         \
  X(attention_generic,          "attention/generic.cu",          ANY,  ALL,    "256")       \
  X(attention_generic_paged,    "attention/generic.cu",          ANY,  ALL,    "256")       \
  X(attention_decode,           "attention/decode.cu",           ANY,  NARROW, "256")       \
  X(attention_decode_merge,     "attention/decode_merge.cu",     ANY,  NARROW, "0")         \
  X(attention_generic_backward, "attention/generic_backward.cu", ANY,  ALL,    "256")       \
  X(attention_bias_gradient,    "attention/bias_gradient.cu",    ANY,  ALL,    "0")         \
  X(attention_helpers,          "attention/helpers.cu",          ANY,  ALL,    "0")         \
  X(attention_rounding,         "attention/helpers.cu",          ANY,  HALVES, "0")         \
  X(attention_sm90,             "attention/sm90.cu",             SM90, HALVES, "0")         \
  X(attention_sm90_paged,       "attention/sm90.cu",             SM90, HALVES, "0")         \
  X(attention_sm90_backward,    "attention/sm90_backward.cu",    SM90, HALVES, "256,512,1024") \
  X(attention_narrow,           "attention/sm90.cu",             SM90, HALVES, "0")         \
  X(attention_narrow_backward,  "attention/sm90_backward.cu",    SM90, HALVES, "256,384,640,768") \
  X(attention_mod,              "attention/sm90.cu",             SM90, HALVES, "0")         \
  X(attention_mod_backward,     "attention/sm90_backward.cu",    SM90, HALVES, "256,512")   \
  X(repack,                     "attention/repack.cu",           SM90, NONE,   "0")         \
  X(append,                     "attention/append.cu",           ANY,  NONE,   "0")         \
  X(quantize_strided,           "quantize/strided.cu",           ANY,  NONE,   "0")         \
  X(quantize_tiles,             "quantize/tiles.cu",             ANY,  NARROW, "0")         \
  X(lora_by_token,              "lora/by_token.cu",              ANY,  ALL,    "0")         \
  X(lora_shrink,                "lora/shrink.cu",                ANY,  NARROW, "0")         \
  X(lora_expand,                "lora/expand.cu",                ANY,  NARROW, "0")         \
  X(lora_steps,                 "lora/steps.cu",                 ANY,  ALL,    "0")         \
  X(moe_sort,                   "moe/sort.cu",                   ANY,  NONE,   "0")         \
  X(moe_steps,                  "moe/steps.cu",                  ANY,  ALL,    "0")         \
  X(moe_quantizing_steps,       "moe/quantizing_steps.cu",       ANY,  HALVES, "0")         \
  X(moe_few_tokens,             "moe/few_tokens.cu",             ANY,  ALL,    "0")         \
  X(moe_few_quantized,          "moe/few_quantized.cu",          ANY,  HALVES, "0")         \
  X(moe_gated,                  "moe/gated.cu",                  SM90, HALVES, "0")         \
  X(moe_gated_backward,         "moe/gated_backward.cu",         SM90, HALVES, "0")         \
  X(moe_stack_gradient,         "moe/stack_gradient.cu",         SM90, HALVES, "512")       \
  X(moe_gated_fp8,              "moe/gated_fp8.cu",              SM90, HALVES, "128")       \
  X(moe_gated_quantized,        "moe/gated_quantized.cu",        SM90, HALVES, "256")

/* An image's kernels: X(family, variant, threads, shared bytes, parameter bytes, ...). The rest of
 * a row is for the image's source. Profilers show a kernel as covey_FAMILY_DTYPE_VARIANT, and a
 * family carries its tiles' public name. */

/* A product's problems come from a table in the kernel's parameters, in three sizes; from one in
 * device memory; or from offsets. The long variants have all that a long K needs: two levels,
 * split K, and shorter ways for thin tiles. That code would slow a short K down. */
#define COVEY_GEMM_VARIANTS(X, family, threads, shared)                       \
  X(family, SMALL,         threads, shared, COVEY_SMALL_TABLE, false)         \
  X(family, MEDIUM,        threads, shared, COVEY_MEDIUM_TABLE, false)        \
  X(family, LARGE,         threads, shared, COVEY_LARGE_TABLE, false)         \
  X(family, RESIDENT,      threads, shared, sizeof(covey_resident), false)    \
  X(family, RAGGED,        threads, shared, sizeof(covey_ragged_launch), false)
#define COVEY_LONG_GEMM_VARIANTS(X, family, threads, shared)                  \
  X(family, LONG_LARGE,    threads, shared, COVEY_LARGE_TABLE, true)          \
  X(family, LONG_RESIDENT, threads, shared, sizeof(covey_resident), true)     \
  X(family, LONG_RAGGED,   threads, shared, sizeof(covey_ragged_launch), true)
/* Kernels whose tiles take so long that every variant can be a long one. */
#define COVEY_FEW_GEMM_VARIANTS(X, family, threads, shared)                   \
  X(family, SMALL,         threads, shared, COVEY_SMALL_TABLE, true)          \
  X(family, LARGE,         threads, shared, COVEY_LARGE_TABLE, true)          \
  X(family, RESIDENT,      threads, shared, sizeof(covey_resident), true)     \
  X(family, RAGGED,        threads, shared, sizeof(covey_ragged_launch), true)

#define COVEY_KERNELS_gemm_prepare(X) \
  X(prepare, table, COVEY_SEGMENT, COVEY_PREPARE_SHARED_BYTES, sizeof(covey_preparation), )
#define COVEY_KERNELS_gemm_split_k_reduce(X) \
  COVEY_GEMM_VARIANTS(X, split_k_reduce, COVEY_ADD_THREADS, 0)
#define COVEY_KERNELS_gemm_index_groups(X) \
  X(index, groups, COVEY_INDEX_THREADS, 0, sizeof(covey_ragged_launch), )
#define COVEY_KERNELS_gemm_tiny_batch(X) \
  X(tiny_batch, RAGGED, COVEY_TINY_BATCH_THREADS, 0, sizeof(covey_ragged_launch), )
#define COVEY_KERNELS_gemm_small_batch(X)                                           \
  X(small_batch, RAGGED, COVEY_SMALL_BATCH_THREADS, COVEY_SMALL_BATCH_SHARED_BYTES, \
    sizeof(covey_small_batch), )
#define COVEY_KERNELS_gemm_generic(X) \
  COVEY_GEMM_VARIANTS(X, general, COVEY_GENERIC_THREADS, COVEY_GENERIC_SHARED_BYTES)
#define COVEY_KERNELS_gemm_generic_long(X) \
  COVEY_LONG_GEMM_VARIANTS(X, general, COVEY_GENERIC_THREADS, COVEY_GENERIC_SHARED_BYTES)
#define COVEY_KERNELS_gemm_sm90(X) \
  COVEY_GEMM_VARIANTS(X, wide, COVEY_SM90_THREADS, COVEY_SM90_SHARED_BYTES)
#define COVEY_KERNELS_gemm_sm90_long(X) \
  COVEY_LONG_GEMM_VARIANTS(X, wide, COVEY_SM90_THREADS, COVEY_SM90_SHARED_BYTES)
#define COVEY_KERNELS_gemm_sm90_tf32(X) \
  COVEY_FEW_GEMM_VARIANTS(X, wide_tf32, COVEY_SM90_THREADS, COVEY_SM90_SHARED_BYTES)
#define COVEY_KERNELS_gemm_staged(X) \
  COVEY_FEW_GEMM_VARIANTS(X, staged, COVEY_STAGED_THREADS, COVEY_STAGED_SHARED_BYTES)
#define COVEY_KERNELS_gemm_staged_floats(X) \
  COVEY_FEW_GEMM_VARIANTS(X, staged_floats, COVEY_STAGED_THREADS, COVEY_STAGED_FLOAT_SHARED_BYTES)

/* These rows end in a tile's rows, and the blocks that should fit a multiprocessor. */
#define COVEY_QUANTIZED_ROWS(X, family, rows, blocks)                             \
  X(family, SMALL, COVEY_QUANTIZED_THREADS, 0, COVEY_SMALL_TABLE, rows, blocks)   \
  X(family, LARGE, COVEY_QUANTIZED_THREADS, 0, COVEY_LARGE_TABLE, rows, blocks)
#define COVEY_KERNELS_gemm_quantized(X)                         \
  COVEY_QUANTIZED_ROWS(X, quantized_thin, COVEY_THIN_ROWS, 4)   \
  COVEY_QUANTIZED_ROWS(X, quantized_tall, COVEY_TALL_ROWS, 2)
#define COVEY_KERNELS_gemm_quantized_sm90(X)                                                  \
  X(quantized_wide, SMALL, COVEY_WIDE_THREADS, COVEY_SM90_SHARED_BYTES, COVEY_SMALL_TABLE, )  \
  X(quantized_wide, LARGE, COVEY_WIDE_THREADS, COVEY_SM90_SHARED_BYTES, COVEY_LARGE_TABLE, )
#define COVEY_KERNELS_gemm_fp8(X) COVEY_QUANTIZED_ROWS(X, fp8_general, COVEY_FP8_ROWS, 3)
#define COVEY_KERNELS_gemm_fp8_sm90(X)                                                      \
  X(fp8_wide, SMALL, COVEY_FP8_WIDE_THREADS, COVEY_SM90_SHARED_BYTES, COVEY_SMALL_TABLE, )  \
  X(fp8_wide, LARGE, COVEY_FP8_WIDE_THREADS, COVEY_SM90_SHARED_BYTES, COVEY_LARGE_TABLE, )

/* Attention's rows end in their pass, their tile, and their extras: whether they have key masks and
 * sinks, or COVEY_WITH_PAGES. The plain tiles come with and without extras, since even unused they
 * slow short sequences by 3%. */
#define COVEY_ATTENTION_ROW(X, family, variant, parameter_bytes, pass, tile, has_extras)  \
  X(family, variant, covey_attention_shape_of(pass, tile).threads,                        \
    covey_attention_shape_of(pass, tile).shared_bytes, parameter_bytes, pass, tile, has_extras)
#define COVEY_FORWARD_ROWS(X, family, tile, extras)                                                 \
  COVEY_ATTENTION_ROW(X, family, SMALL, COVEY_SMALL_ATTENTION_TABLE, COVEY_FORWARD, tile, extras)   \
  COVEY_ATTENTION_ROW(X, family, LARGE, COVEY_LARGE_TABLE, COVEY_FORWARD, tile, extras)
#define COVEY_PAGED_ROW(X, family, tile, extras) \
  COVEY_ATTENTION_ROW(X, family, PAGED, COVEY_SMALL_ATTENTION_TABLE, COVEY_FORWARD, tile, extras)
#define COVEY_BACKWARD_ROW(X, family, pass, tile, extras) \
  COVEY_ATTENTION_ROW(X, family, pass, COVEY_MEDIUM_TABLE, COVEY_##pass, tile, extras)
#define COVEY_BACKWARD_ROWS(X, family, tile, extras)          \
  COVEY_BACKWARD_ROW(X, family, QUERY_GRADIENT, tile, extras) \
  COVEY_BACKWARD_ROW(X, family, KEY_GRADIENTS, tile, extras)
#define COVEY_HELPER_ROW(X, pass)                                           \
  X(attention_general, pass, COVEY_HELPER_THREADS, 0, COVEY_MEDIUM_TABLE,   \
    COVEY_##pass, COVEY_GENERIC_ATTENTION, true)
/* ROWS for each dim, of the family attention_hopper_DIM and that suffix. */
#define COVEY_EACH_DIM(ROWS, X, suffix, tiles, extras)          \
  ROWS(X, attention_hopper_64##suffix,  tiles##_64,  extras)    \
  ROWS(X, attention_hopper_128##suffix, tiles##_128, extras)    \
  ROWS(X, attention_hopper_256##suffix, tiles##_256, extras)

#define COVEY_KERNELS_attention_generic(X) \
  COVEY_FORWARD_ROWS(X, attention_general, COVEY_GENERIC_ATTENTION, true)
#define COVEY_KERNELS_attention_generic_paged(X) \
  COVEY_PAGED_ROW(X, attention_general, COVEY_GENERIC_ATTENTION, COVEY_WITH_PAGES)
/* It also serves for paged keys. */
#define COVEY_KERNELS_attention_decode(X) COVEY_FORWARD_ROWS(X, attention_decode, COVEY_DECODE, true)
#define COVEY_KERNELS_attention_decode_merge(X) \
  X(attention_decode, MERGE, COVEY_MERGE_THREADS, 0, sizeof(covey_decode_plan), )
/* It also serves for the queries' gradient. */
#define COVEY_KERNELS_attention_generic_backward(X)                         \
  COVEY_ATTENTION_ROW(X, attention_general, GRADIENTS, COVEY_MEDIUM_TABLE,  \
                      COVEY_KEY_GRADIENTS, COVEY_GENERIC_ATTENTION, true)
#define COVEY_KERNELS_attention_bias_gradient(X) \
  COVEY_BACKWARD_ROW(X, attention_general, BIAS_GRADIENT, COVEY_GENERIC_ATTENTION, true)
#define COVEY_KERNELS_attention_helpers(X) \
  COVEY_HELPER_ROW(X, SUMMARY) COVEY_HELPER_ROW(X, DELTAS) COVEY_HELPER_ROW(X, SINKS_GRADIENT)
#define COVEY_KERNELS_attention_rounding(X) COVEY_HELPER_ROW(X, ROUNDING)
#define COVEY_KERNELS_attention_sm90(X)                       \
  COVEY_EACH_DIM(COVEY_FORWARD_ROWS, X, , COVEY_SM90, false)  \
  COVEY_EACH_DIM(COVEY_FORWARD_ROWS, X, _extras, COVEY_SM90, true)
#define COVEY_KERNELS_attention_sm90_paged(X)                                           \
  COVEY_EACH_DIM(COVEY_PAGED_ROW, X, _extras, COVEY_SM90, COVEY_WITH_PAGES)             \
  COVEY_EACH_DIM(COVEY_PAGED_ROW, X, _score_mod, COVEY_SCORE_MOD, COVEY_WITH_PAGES)
#define COVEY_KERNELS_attention_sm90_backward(X)                                      \
  COVEY_EACH_DIM(COVEY_BACKWARD_ROWS, X, , COVEY_SM90, false)                         \
  COVEY_EACH_DIM(COVEY_BACKWARD_ROWS, X, _extras, COVEY_SM90, true)                   \
  COVEY_BACKWARD_ROW(X, attention_hopper_128, ALL_GRADIENTS, COVEY_SM90_128, false)
/* These tiles have no extras and no pages: a wider one takes such calls. */
#define COVEY_EACH_NARROW_TILE(ROWS, X)                         \
  ROWS(X, attention_hopper_64_long, COVEY_SM90_64_LONG, false)  \
  ROWS(X, attention_hopper_96,      COVEY_SM90_96,      false)  \
  ROWS(X, attention_hopper_192_128, COVEY_SM90_192_128, false)  \
  ROWS(X, attention_hopper_192,     COVEY_SM90_192,     false)
#define COVEY_KERNELS_attention_narrow(X) COVEY_EACH_NARROW_TILE(COVEY_FORWARD_ROWS, X)
#define COVEY_KERNELS_attention_narrow_backward(X)                                          \
  COVEY_EACH_NARROW_TILE(COVEY_BACKWARD_ROWS, X)                                            \
  COVEY_BACKWARD_ROW(X, attention_hopper_64_long, ALL_GRADIENTS, COVEY_SM90_64_LONG, false) \
  COVEY_BACKWARD_ROW(X, attention_hopper_96,      ALL_GRADIENTS, COVEY_SM90_96,      false)
#define COVEY_KERNELS_attention_mod(X)                                      \
  COVEY_EACH_DIM(COVEY_FORWARD_ROWS, X, _score_mod, COVEY_SCORE_MOD, true)  \
  COVEY_FORWARD_ROWS(X, attention_hopper_64_lean_mod, COVEY_LEAN_MOD_64, true)
#define COVEY_KERNELS_attention_mod_backward(X)                               \
  COVEY_EACH_DIM(COVEY_BACKWARD_ROWS, X, _score_mod, COVEY_SCORE_MOD, true)   \
  COVEY_BACKWARD_ROW(X, attention_hopper_64_score_mod, ALL_GRADIENTS, COVEY_SCORE_MOD_64, true)
#define COVEY_ATTENTION_KERNELS(X)                                                \
  COVEY_KERNELS_attention_generic(X) COVEY_KERNELS_attention_generic_backward(X)  \
  COVEY_KERNELS_attention_generic_paged(X) COVEY_KERNELS_attention_decode(X)      \
  COVEY_KERNELS_attention_bias_gradient(X) COVEY_KERNELS_attention_sm90_paged(X)  \
  COVEY_KERNELS_attention_helpers(X) COVEY_KERNELS_attention_rounding(X)          \
  COVEY_KERNELS_attention_sm90(X) COVEY_KERNELS_attention_sm90_backward(X)        \
  COVEY_KERNELS_attention_narrow(X) COVEY_KERNELS_attention_narrow_backward(X)    \
  COVEY_KERNELS_attention_mod(X) COVEY_KERNELS_attention_mod_backward(X)

#define COVEY_KERNELS_repack(X) X(repack, heads, COVEY_REPACK_THREADS, 0, sizeof(covey_repacking), )
#define COVEY_KERNELS_append(X) X(append, to_pages, COVEY_APPEND_THREADS, 0, sizeof(covey_append), )

#define COVEY_KERNELS_quantize_strided(X) \
  X(quantize, strided, COVEY_QUANTIZE_THREADS, 0, sizeof(covey_quantize_work), )
#define COVEY_KERNELS_quantize_tiles(X) \
  X(quantize, TILES, COVEY_QUANTIZE_THREADS, 0, sizeof(covey_quantize_work), )

/* LoRA's rows end in the function that does the work, and the blocks that should fit a
 * multiprocessor. */
#define COVEY_LORA_ROW(X, variant, threads, function, blocks) \
  X(lora, variant, threads, 0, sizeof(covey_lora_launch), function, blocks)
#define COVEY_KERNELS_lora_by_token(X) \
  COVEY_LORA_ROW(X, BY_TOKEN, COVEY_LORA_TOKEN_THREADS, by_token, 1)
#define COVEY_KERNELS_lora_shrink(X) COVEY_LORA_ROW(X, SHRINK, COVEY_LORA_TILE_THREADS, shrink, 4)
#define COVEY_KERNELS_lora_expand(X) COVEY_LORA_ROW(X, EXPAND, COVEY_LORA_TILE_THREADS, expand, 3)
#define COVEY_KERNELS_lora_steps(X)                                 \
  COVEY_LORA_ROW(X, SCATTER, COVEY_LORA_STEP_THREADS, scatter, 4)   \
  COVEY_LORA_ROW(X, CHECK,   COVEY_LORA_STEP_THREADS, check,   4)

/* An expert layer's rows end in the function that does the work. Steps are in the order of
 * covey_step_kind. */
#define COVEY_MOE_ROW(X, variant, launch, function) \
  X(moe, variant, COVEY_STEP_THREADS, 0, sizeof(launch), function)

#define COVEY_KERNELS_moe_sort(X) \
  X(sort, choices, COVEY_SORT_THREADS, 0, sizeof(covey_sort_launch), )
#define COVEY_KERNELS_moe_steps(X)                                          \
  COVEY_MOE_ROW(X, GATHER,            covey_step_launch, gather)            \
  COVEY_MOE_ROW(X, ACTIVATE,          covey_step_launch, activate)          \
  COVEY_MOE_ROW(X, COMBINE,           covey_step_launch, combine)           \
  COVEY_MOE_ROW(X, SUM_ROWS,          covey_step_launch, sum_rows)          \
  COVEY_MOE_ROW(X, ACTIVATE_BACKWARD, covey_step_launch, activate_backward)
/* These two end in the blocks that should fit a multiprocessor. */
#define COVEY_KERNELS_moe_quantizing_steps(X)                                             \
  X(moe_e4m3, GATHER, COVEY_STEP_THREADS, 0, sizeof(covey_step_launch), gather, 8)        \
  X(moe_e4m3, ACTIVATE, COVEY_STEP_THREADS, 0, sizeof(covey_step_launch), activate, 6)
#define COVEY_KERNELS_moe_few_tokens(X)                   \
  COVEY_MOE_ROW(X, FEW_UP,   covey_few_launch, few_up)    \
  COVEY_MOE_ROW(X, FEW_DOWN, covey_few_launch, few_down)
#define COVEY_KERNELS_moe_few_quantized(X)                                              \
  X(moe_quantized, FEW_UP, 32 * COVEY_FEW_UP_WARPS, 0, sizeof(covey_few_launch), few_up)   \
  X(moe_quantized, FEW_DOWN, COVEY_STEP_THREADS, 0, sizeof(covey_few_launch), few_down)
#define COVEY_GATHERING_ROW(X, variant)                                 \
  X(gated_wide, variant, COVEY_SM90_THREADS, COVEY_SM90_SHARED_BYTES,   \
    sizeof(covey_gathering_launch), )
#define COVEY_KERNELS_moe_gated(X) COVEY_GATHERING_ROW(X, GATE_UP)
#define COVEY_KERNELS_moe_gated_backward(X) \
  COVEY_GATHERING_ROW(X, D_PROJECTED) COVEY_MOE_ROW(X, D_WEIGHTS, covey_gathering_launch, )
#define COVEY_KERNELS_moe_stack_gradient(X) COVEY_GATHERING_ROW(X, D_STACK)
#define COVEY_KERNELS_moe_gated_fp8(X)                                        \
  X(gated_fp8, GATE_UP, COVEY_FP8_WIDE_THREADS, COVEY_SM90_SHARED_BYTES,      \
    sizeof(covey_gated_quantized_launch), )
#define COVEY_KERNELS_moe_gated_quantized(X)                                  \
  X(gated_quantized, GATE_UP, COVEY_WIDE_THREADS, COVEY_SM90_SHARED_BYTES,    \
    sizeof(covey_gated_quantized_launch), )

/* An image's dtypes: X(image, name, dtype). */
#define COVEY_IMAGE_DTYPES_NONE(X, image) X(image, any, COVEY_DTYPE_DEFAULT)
#define COVEY_IMAGE_DTYPES_HALVES(X, image) X(image, f16, COVEY_F16) X(image, bf16, COVEY_BF16)
#define COVEY_IMAGE_DTYPES_SINGLE(X, image) X(image, f32, COVEY_F32)
#define COVEY_IMAGE_DTYPES_FLOATS(X, image) X(image, f32, COVEY_F32) X(image, f64, COVEY_F64)
#define COVEY_IMAGE_DTYPES_NARROW(X, image) \
  COVEY_IMAGE_DTYPES_HALVES(X, image) X(image, f32, COVEY_F32)
#define COVEY_IMAGE_DTYPES_ALL(X, image) COVEY_IMAGE_DTYPES_NARROW(X, image) X(image, f64, COVEY_F64)

/* clang-format on */

#endif
