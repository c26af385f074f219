/* The instructions in which the builds of the integer kernel differ.
 *
 * VNNI is the width of a build's dot product instruction, or 0 for plain AVX2. Integer sums are
 * exact, and the floats of each output meet in one order, so all builds give the same bits.
 */
#ifndef VNNI
#define VNNI 0
#endif

#if VNNI == 512
#define TARGET "avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl,avx512vnni"
#define HAS_VNNI()                                                                 \
    (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl") && \
     __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw"))
#elif VNNI
#define TARGET "avx2,fma,f16c,avxvnni"
#define HAS_VNNI() __builtin_cpu_supports("avxvnni")
#else
#define HAS_VNNI() 0
#endif

#include "grouped_weight.h"

/* Only the tiles for many tokens use 512 bits. Each lane of their vectors is a row. */
#if VNNI == 512
#define ROW_LANES 16
#define ROWS(name) _mm512_##name
typedef __m512 RowFloats;
typedef __m512i RowWords;
#else
#define ROW_LANES 8
#define ROWS(name) _mm256_##name
typedef __m256 RowFloats;
typedef __m256i RowWords;
#endif

INLINE __m256i add_halves(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

/* Adds to each word its four products. AVX2 adds only two, and saturates if the codes are large.
 * Large codes are therefore signed, and lend their signs to the inputs. */
INLINE __m256i add_dots(__m256i sums, __m256i codes, __m256i inputs, int is_signed) {
#if VNNI == 512
    return _mm256_dpbusd_epi32(sums, codes, inputs);
#elif VNNI
    return _mm256_dpbusd_avx_epi32(sums, codes, inputs);
#else
    if (is_signed) inputs = _mm256_sign_epi8(inputs, codes), codes = _mm256_abs_epi8(codes);
    return _mm256_add_epi32(sums, add_halves(_mm256_maddubs_epi16(codes, inputs)));
#endif
}

/* The same for a tile. With AVX2, sums of small codes stay in half words until `tile_total`. */
INLINE RowWords add_tile_dots(RowWords sums, RowWords codes, RowWords inputs, int is_signed) {
#if VNNI == 512
    return _mm512_dpbusd_epi32(sums, codes, inputs);
#else
    if (VNNI || is_signed) sums = add_dots(sums, codes, inputs, is_signed);
    else sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, inputs));
    __asm__("" : "+x"(sums)); /* Or the compiler regroups the sums, and spills them. */
    return sums;
#endif
}

INLINE RowFloats tile_total(RowWords sums, int is_signed) {
#if !VNNI
    if (!is_signed) sums = add_halves(sums);
#endif
    return ROWS(cvtepi32_ps)(sums);
}
