/* Inputs as int8, with a scale for each *run* of 32 columns.
 *
 * One huge value would leave the rest of its run a bit or two. So a token's few *outliers* are
 * taken out first, and multiplied as floats.
 */
#include <math.h>

#define RUN 32
#define OUTLIER_SIZE 12   /* Times the token's mean magnitude. */
#define OUTLIER_SHARE 128 /* At most one column in this many is an outlier. */

typedef struct {
    int32_t column;
    float value;
} Outlier;

/* `offsets` cancels the 8 that int4 codes are stored with. It has a half for each pair of bytes in
 * a word, since products are summed in those halves. */
typedef struct {
    __m256i values;
    float scale, sum;
    int32_t offsets;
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

/* For int4, the even columns come first, as the low nibbles of a row's bytes do. */
INLINE Rounded round_run(const float *values, int is_finite, int bits) {
    __m256 parts[4], sizes = _mm256_setzero_ps();
    for (int n = 0; n < 4; n++)
        sizes = _mm256_max_ps(sizes, magnitudes(parts[n] = _mm256_loadu_ps(values + 8 * n)));
    float largest = largest_of(sizes), inverse = largest > 0x1p-120f ? 127 / largest : 0;
    __m256i codes[4];
    for (int n = 0; n < 4; n++) codes[n] = _mm256_cvtps_epi32(parts[n] * inverse);
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]),
                                       _mm256_packs_epi32(codes[2], codes[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    float sum = total(parts[0] + parts[1] + parts[2] + parts[3]);
    Rounded run = {bytes, is_finite ? largest / 127 : NAN, sum, 0};
    if (bits == 8) return run;

    __m128i order = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    bytes = _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
    run.values = _mm256_permute4x64_epi64(bytes, 0xD8);
    __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(8), run.values);
    __m128i sums = _mm_add_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4E));
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xB1));
    run.offsets = _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), sums));
    return run;
}
