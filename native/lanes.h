/* Vectors of LANES floats or words: eight with AVX2, and sixteen with AVX-512. */
#include "vectors.h"

#if LANES == 16
#define SIMD(name) _mm512_##name
typedef __m512 Floats;
typedef __m512i Words;

INLINE Words load_words(const void *bytes) { return _mm512_loadu_si512(bytes); }
INLINE Floats repeat_four(const float *four) { return _mm512_broadcast_f32x4(_mm_loadu_ps(four)); }
INLINE Words permute_words(Words all, Words index) { return _mm512_permutexvar_epi32(index, all); }

/* A vector of float16 as two of floats. */
INLINE void widen_halves(Words halves, Floats *two) {
    two[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
    two[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
}

/* The sum of each vector. */
INLINE __m128 totals(Floats a, Floats b, Floats c, Floats d) {
    Floats ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    Floats cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    Floats quarters = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
    __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}
#else
#define SIMD(name) _mm256_##name
typedef __m256 Floats;
typedef __m256i Words;

INLINE Words load_words(const void *bytes) { return load_bytes(bytes); }
INLINE Floats repeat_four(const float *four) { return _mm256_broadcast_ps((const void *)four); }
INLINE Words permute_words(Words all, Words index) {
    return _mm256_permutevar8x32_epi32(all, index);
}

INLINE void widen_halves(Words halves, Floats *two) {
    two[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    two[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

INLINE __m128 totals(Floats a, Floats b, Floats c, Floats d) {
    __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}
#endif
