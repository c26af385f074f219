/* One call of the integer kernel, for which value = scale * (byte - middle) * step + bias.
 *
 * A *piece* is the columns that one integer sum covers: a run, or half of one. Halves serve groups
 * of 16, and codes of six bits, of which a half word can sum only eight products.
 */
#include "integer_inputs.h"

#define SPAN_RUNS 8 /* A *span* is as many runs as a vector has scales. */
#define SPAN (SPAN_RUNS * RUN)

_Static_assert(SPAN <= MARGIN, "a row's last span may pass its end, where it meets zeros");

typedef struct {
    Weight weight;
    Codes codes;
    const char *inputs;
    char *outputs;
    Size tokens, rows, spans;
    Size columns, input_columns; /* Act-order may store more columns than there are inputs. */
    int type, pieces, is_biased; /* `pieces` counts those of a run. */
    float shift;                 /* What a bias gains, in scales, when the middle is the centre. */
    const int32_t *order, *unit_groups; /* Act-order's tables. */
    Groups *groups;                     /* The groups of each eight pieces. */
    void *rounded;
    Outlier *outliers;
} Product;

/* Runs a statement with `pieces` and `biased` as constants. */
#define WITH_PIECES(p, ...)                                                                    \
    switch (2 * (p)->pieces + (p)->is_biased) {                                                \
        AS_PIECES(1, 0, __VA_ARGS__) AS_PIECES(1, 1, __VA_ARGS__)                              \
        AS_PIECES(2, 0, __VA_ARGS__) AS_PIECES(2, 1, __VA_ARGS__)                              \
    }
#define AS_PIECES(count, flag, ...) \
    case 2 * count + flag: { const int pieces = count, biased = flag; __VA_ARGS__; break; }

static int count_pieces(const Product *p) {
    const Weight *w = &p->weight;
    if (p->codes.bits == 6) return 2;
    if (!p->unit_groups) return (w->group_units | w->first_unit) % 2 ? 2 : 1;
    for (Size unit = 1; unit < p->columns / UNIT; unit += 2)
        if (p->unit_groups[unit] != p->unit_groups[unit - 1]) return 2;
    return 1;
}

/* Whatever act-order's table holds, every group found has a scale. */
VECTOR void find_piece_groups(const Product *p) {
    const Weight *w = &p->weight;
    for (Size piece = 0; piece < p->spans * SPAN_RUNS * p->pieces; piece++) {
        Size unit = least(p->pieces == 2 ? piece : 2 * piece, p->columns / UNIT - 1);
        Size group = p->unit_groups ? (uint32_t)p->unit_groups[unit]
                                    : (w->first_unit + unit) / w->group_units;
        Groups *groups = p->groups + piece / 8;
        group = least(group, groups_of(w) - 1);
        if (piece % 8 == 0) groups->first = group;
        WORD(groups->places, piece % 8) = group - groups->first;
    }
}

INLINE void read_centred(const Product *p, Size first, int count, Rows *rows) {
    const Weight *w = &p->weight;
    read_rows(w, p->rows, first, count, rows);
    float shift = p->shift;
    int has_own = has_biases(w);
    for (Size at = 0, length = shift ? count * groups_of(w) : 0; at < length; at += 8) {
        __m256 own = has_own ? _mm256_loadu_ps(rows->biases + at) : _mm256_setzero_ps();
        _mm256_storeu_ps(rows->biases + at, own + shift * _mm256_loadu_ps(rows->scales + at));
    }
}

/* From a row's number for each group to one for each of eight pieces. */
INLINE __m256 for_pieces(const float *numbers, const Groups *groups) {
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(numbers + groups->first), groups->places);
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

/* `read_token`, in the order of the stored columns and with zeros up to a whole span. */
APART int open_token(const Product *p, Size token, Size slot, float *values) {
    const char *inputs = p->inputs + token * p->input_columns * width(p->type);
    Outlier *found = p->outliers + slot * outlier_slots(p->columns);
    memset(values + p->columns, 0, (p->spans * SPAN - p->columns) * sizeof *values);
    if (!p->order) return read_token(inputs, p->type, p->columns, values, found);
    for (Size at = 0; at < p->columns; at++) {
        uint32_t column = p->order[at];
        values[at] = column < p->input_columns ? load1(inputs, column, p->type) : 0;
    }
    return read_token((const char *)values, FLOAT32, p->columns, values, found);
}
