/* Inputs as int8, with a scale for each *run* of 32 columns.
 *
 * One huge value would leave the rest of its run a bit or two. So a token's few *outliers* are
 * taken out first, and multiplied as floats.
 */
#include "integer_codes.h"

#include <math.h>

#define RUN 32
#define OUTLIER_SIZE 12   /* Times the token's mean magnitude. */
#define OUTLIER_SHARE 128 /* At most one column in this many is an outlier. */

typedef struct {
    int32_t column;
    float value;
} Outlier;

/* Each half of a run, or the whole as the first, has the sum of its floats and the total of its
 * bytes. A total has a half word for each pair of bytes in a word, as AVX2 sums its products. */
typedef struct {
    __m256i values;
    float scale, sums[2];
    int32_t totals[2];
} Rounded;

/* With room for the entry that ends a token's list. */
static inline Size outlier_slots(Size columns) { return units(columns, OUTLIER_SHARE) + 1; }

INLINE __m256 magnitudes(__m256 values) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), values); }

INLINE float largest_of(__m256 values) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
}

INLINE float total(__m256 values) {
    __m128 half = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

INLINE int lanes_above(const float *values, float limit) {
    __m256 sizes = magnitudes(_mm256_loadu_ps(values));
    return _mm256_movemask_ps(_mm256_cmp_ps(sizes, _mm256_set1_ps(limit), _CMP_GT_OQ));
}

/* Fills `values` with a token as floats, less its outliers. False if it holds NaN or infinity. */
INLINE int read_token(const char *inputs, int type, Size columns, float *values, Outlier *found) {
    __m256 means = _mm256_setzero_ps();
    for (Size at = 0; at < columns; at += 8) {
        __m256 eight = load8(inputs, at, type);
        _mm256_storeu_ps(values + at, eight);
        means = _mm256_fmadd_ps(magnitudes(eight), _mm256_set1_ps(1.0f / columns), means);
    }
    float mean = total(means);

    Size count, most = outlier_slots(columns) - 1;
    float limit = fmaxf(OUTLIER_SIZE * mean, 0x1p-126f);
    do {
        count = 0;
        for (Size at = 0; at < columns && count <= most; at += 8)
            for (int set = lanes_above(values + at, limit); set && count <= most; set &= set - 1)
                found[count++].column = at + __builtin_ctz(set);
        limit *= 1.5f;
    } while (count > most);
    for (Size n = 0; n < count; n++)
        found[n].value = values[found[n].column], values[found[n].column] = 0;
    found[count].column = INT32_MAX;
    return isfinite(mean);
}

/* For nibbles, the even columns of each eight come first, as they do in a word of codes. */
INLINE Rounded round_run(const float *values, int is_finite, const Codes *c, int pieces) {
    __m256 parts[4], sizes = _mm256_setzero_ps();
    for (int n = 0; n < 4; n++)
        sizes = _mm256_max_ps(sizes, magnitudes(parts[n] = _mm256_loadu_ps(values + 8 * n)));
    float largest = largest_of(sizes), inverse = largest > 0x1p-120f ? 127 / largest : 0;
    __m256i codes[4];
    for (int n = 0; n < 4; n++) codes[n] = _mm256_cvtps_epi32(parts[n] * inverse);
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]),
                                       _mm256_packs_epi32(codes[2], codes[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    if (HAS_NIBBLES(c->form)) bytes = _mm256_shuffle_epi8(bytes, _mm256_set_m128i(order, order));

    Rounded run = {bytes, is_finite ? largest / 127 * c->step : NAN};
    __m256i totals = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
    totals = _mm256_add_epi16(totals, _mm256_shuffle_epi32(totals, 0x4E));
    totals = _mm256_add_epi16(totals, _mm256_shuffle_epi32(totals, 0xB1));
    __m128i first = _mm256_castsi256_si128(totals), second = _mm256_extracti128_si256(totals, 1);
    if (pieces == 1) {
        run.sums[0] = total(parts[0] + parts[1] + parts[2] + parts[3]);
        run.totals[0] = _mm_cvtsi128_si32(_mm_add_epi16(first, second));
    } else {
        run.sums[0] = total(parts[0] + parts[1]), run.sums[1] = total(parts[2] + parts[3]);
        run.totals[0] = _mm_cvtsi128_si32(first), run.totals[1] = _mm_cvtsi128_si32(second);
    }
    return run;
}

/* What cancels the middle in a dot product, as one word or in its two halves. */
INLINE int32_t whole_offset(const Codes *c, int32_t total) {
    return -c->middle * ((int16_t)total + (total >> 16));
}

INLINE int32_t half_offsets(const Codes *c, int32_t total) {
    return _mm_cvtsi128_si32(_mm_mullo_epi16(_mm_cvtsi32_si128(total), _mm_set1_epi16(-c->middle)));
}
