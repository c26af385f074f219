/* What the native modules share: floating types, and choosing the instruction set at run time.
 *
 * The modules take addresses and trust them. Their Python callers check shapes, types and devices.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#if !defined(__x86_64__) || !defined(__GNUC__)
#error "The native code needs x86-64, and GCC or Clang. Loadstone works without it."
#endif

#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef LANES
#define LANES 8
#endif

/* Only functions with these marks use vectors, so that any processor can import a module. */
#ifdef TARGET
#define VECTOR static __attribute__((target(TARGET)))
#elif LANES == 16
#define VECTOR static __attribute__((target("avx2,fma,f16c,avx512f,avx512dq,avx512bw")))
#else
#define VECTOR static __attribute__((target("avx2,fma,f16c")))
#endif
/* Inlined into a caller that passes constants, which gives one loop for each type and width. */
#define INLINE VECTOR inline __attribute__((always_inline))
/* In a larger function, the compiler would keep a loop's values out of the registers. */
#define APART VECTOR __attribute__((noinline))

#define ADDRESS(number) ((void *)(uintptr_t)(number))

typedef Py_ssize_t Size;
typedef unsigned long long Address;

enum { FLOAT32, BFLOAT16, FLOAT16 };

static inline Size least(Size a, Size b) { return a < b ? a : b; }
static inline Size units(Size count, Size unit) { return (count + unit - 1) / unit; }
static inline Size width(int type) { return type == FLOAT32 ? 4 : 2; }

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

/* To the nearest, and ties to even. Not for NaN. */
static inline uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_of(value);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE float load1(const void *values, Size at, int type) {
    if (type == FLOAT32) return ((const float *)values)[at];
    uint16_t half = ((const uint16_t *)values)[at];
    return type == BFLOAT16 ? float_of((uint32_t)half << 16) : _cvtsh_ss(half);
}

INLINE void store1(void *values, Size at, int type, float value) {
    if (type == FLOAT32) ((float *)values)[at] = value;
    else if (type == FLOAT16) ((uint16_t *)values)[at] = _cvtss_sh(value, 0);
    else ((uint16_t *)values)[at] = value == value ? to_bfloat16(value) : 0x7FC0;
}

INLINE __m256 load8(const void *values, Size at, int type) {
    if (type == FLOAT32) return _mm256_loadu_ps((const float *)values + at);
    __m128i halves = _mm_loadu_si128((const __m128i *)((const uint16_t *)values + at));
    if (type == FLOAT16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

INLINE __m256i load_bytes(const void *bytes) { return _mm256_loadu_si256((const __m256i *)bytes); }

static PyObject *module_if_supported(PyModuleDef *definition) {
    /* Every processor that has both also has F16C, which older compilers cannot ask about. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        (LANES == 8 || (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw"))))
        return PyModule_Create(definition);
    PyErr_Format(PyExc_ImportError, "this processor lacks %s", LANES == 8 ? "AVX2" : "AVX-512");
    return NULL;
}
