/* Lets a processor with only AVX2 run the VNNI builds of the integer kernel. It is included before
 * their source, and gives the instructions that they add as plain C. The compiler splits the
 * operators on 512-bit vectors by itself. */
#include <immintrin.h>

#define target(features) target("avx2,fma,f16c")
#define __builtin_cpu_supports(feature) 1

#define EACH_LANE(Vector, value)                                                   \
    ({                                                                             \
        Vector result_;                                                            \
        for (unsigned lane = 0; lane < sizeof result_ / 4; lane++)                 \
            result_[lane] = (value);                                               \
        result_;                                                                   \
    })

/* Four unsigned bytes times four signed ones, added to a word without saturation. */
static __attribute__((noinline)) void add_products(void *sums, const void *left, const void *right,
                                                   int count) {
    typedef int __attribute__((may_alias)) Word;
    const unsigned char *codes = left;
    const signed char *inputs = right;
    for (int at = 0; at < count; at++) ((Word *)sums)[at / 4] += codes[at] * inputs[at];
}

#define DPBUSD(sums, left, right)                                                  \
    ({                                                                             \
        __typeof__(sums) sums_ = (sums), left_ = (left), right_ = (right);         \
        add_products(&sums_, &left_, &right_, sizeof sums_);                       \
        sums_;                                                                     \
    })

#undef _mm256_dpbusd_epi32
#define _mm256_dpbusd_epi32 DPBUSD
#define _mm256_dpbusd_avx_epi32 DPBUSD
#define _mm512_dpbusd_epi32 DPBUSD
#define _mm512_set1_epi32(word) ((__m512i)EACH_LANE(__v16si, word))
#define _mm512_set1_ps(value) EACH_LANE(__m512, value)
#define _mm512_cvtepi32_ps(words) __builtin_convertvector((__v16si)(words), __m512)
#define _mm512_fmadd_ps(a, b, c)                                                   \
    ({                                                                             \
        __m512 a_ = (a), b_ = (b), c_ = (c);                                       \
        EACH_LANE(__m512, __builtin_fmaf(a_[lane], b_[lane], c_[lane]));           \
    })
