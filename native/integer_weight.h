/* One call of the integer kernel, for which value = scale * (code - middle code) + bias. */
#include "grouped_weight.h"
#include "integer_inputs.h"

#define SPAN_RUNS 8 /* A *span* is as many runs as a vector has scales. */
#define SPAN (SPAN_RUNS * RUN)

_Static_assert(SPAN <= MARGIN, "a row's last span may pass its end, where it meets zeros");

typedef struct {
    Weight weight;
    const char *inputs;
    char *outputs;
    Size tokens, rows, columns, spans;
    int type, bits, is_biased;
    Groups *groups; /* For each span, the group of each of its runs. */
    void *rounded;
    Outlier *outliers;
} Product;

VECTOR void find_span_groups(const Product *p) {
    const Weight *w = &p->weight;
    for (Size span = 0; span < p->spans; span++)
        for (int run = 0; run < SPAN_RUNS; run++) {
            Size unit = w->first_unit + (span * SPAN + run * RUN) / UNIT;
            Size group = least(unit / w->group_units, groups_of(w) - 1);
            if (!run) p->groups[span].first = group;
            WORD(p->groups[span].places, run) = group - p->groups[span].first;
        }
}

INLINE void read_centred(const Product *p, Size first, int count, Rows *rows) {
    const Weight *w = &p->weight;
    read_rows(w, p->rows, first, count, rows);
    float shift = (1 << (p->bits - 1)) - w->centre;
    int has_own = has_biases(w);
    for (Size at = 0, length = shift ? count * groups_of(w) : 0; at < length; at += 8) {
        __m256 own = has_own ? _mm256_loadu_ps(rows->biases + at) : _mm256_setzero_ps();
        _mm256_storeu_ps(rows->biases + at, own + shift * _mm256_loadu_ps(rows->scales + at));
    }
}

/* From a row's number for each group to one for each run of a span. */
INLINE __m256 for_runs(const float *numbers, const Groups *groups) {
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(numbers + groups->first), groups->places);
}

INLINE __m256i low_nibbles(__m256i bytes) { return bytes & _mm256_set1_epi8(0x0F); }
INLINE __m256i high_nibbles(__m256i bytes) { return low_nibbles(_mm256_srli_epi16(bytes, 4)); }
INLINE __m256i signed_bytes(__m256i codes) { return codes ^ _mm256_set1_epi8((char)0x80); }
INLINE __m256i add_halves(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

/* The sum of each four products. One side must be unsigned, so the codes lend their signs. */
INLINE __m256i dot_signed(__m256i sizes, __m256i codes, __m256i inputs) {
    return add_halves(_mm256_maddubs_epi16(sizes, _mm256_sign_epi8(inputs, codes)));
}

INLINE void store_floats(void *outputs, Size at, int type, const __m256 *values, Size count) {
    Size n = 0;
    for (; type == BFLOAT16 && n + 16 <= count; n += 16) {
        __m256i halves[2];
        for (int h = 0; h < 2; h++) {
            __m256 eight = values[n / 8 + h];
            __v8su bits = (__v8su)eight, is_nan = (__v8su)(eight != eight);
            halves[h] = (__m256i)(((bits + 0x7FFF + (bits >> 16 & 1)) | is_nan) >> 16);
        }
        __m256i both = _mm256_permute4x64_epi64(_mm256_packus_epi32(halves[0], halves[1]), 0xD8);
        _mm256_storeu_si256((__m256i *)((uint16_t *)outputs + at + n), both);
    }
    for (; n < count; n++) store1(outputs, at + n, type, values[n / 8][n % 8]);
}

INLINE int open_token(const Product *p, Size token, Size slot, float *values) {
    memset(values + p->columns, 0, (p->spans * SPAN - p->columns) * sizeof *values);
    return read_token(p->inputs + token * p->columns * width(p->type), p->type, p->columns, values,
                      p->outliers + slot * outlier_slots(p->columns));
}
