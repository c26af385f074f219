/* The stored tensors of a GroupedEncoding, and its scales, minimums and zero points as floats.
 *
 * Every loop here takes whole vectors, so it reads and writes past the values that it needs.
 */
#define MARGIN 256 /* The bytes that may be read before and after some rows. */
#define SPARE 16   /* The floats that may be written after those of some rows. */

enum { INT8 = FLOAT16 + 1, UINT8, BIT_FIELDS, E4M3, E5M2, E8M0 };

/* A tensor with `count` values in a row. One that the encoding lacks has none. */
typedef struct {
    int64_t type, bits, count;
    int64_t divides; /* For outer scales. */
    int64_t row_bytes;
    const char *data;
} Field;

/* Rows with a margin that can be read: at either end of the tensor, a `copy` among zeros. */
static inline const char *open_rows(const Field *field, Size rows, Size first, int count,
                                    char *copy) {
    Size start = first * field->row_bytes, length = count * field->row_bytes;
    Size rest = rows * field->row_bytes - start;
    if (start >= MARGIN && length + MARGIN <= rest) return field->data + start;
    memset(copy, 0, length + 2 * MARGIN);
    return memcpy(copy + MARGIN, field->data + start, least(length, rest));
}

INLINE __m256 load_bit_fields(const char *row, Size at, int bits) {
    uint64_t stream;
    memcpy(&stream, row + (at * bits >> 3), 8);
    stream >>= at * bits & 7;
    __m256i words = _mm256_setr_m128i(_mm_set1_epi32(stream), _mm_set1_epi32(stream >> 4 * bits));
    __m256i shifts = _mm256_broadcastsi128_si256(_mm_setr_epi32(0, bits, 2 * bits, 3 * bits));
    words = _mm256_srlv_epi32(words, shifts) & _mm256_set1_epi32((1 << bits) - 1);
    return _mm256_cvtepi32_ps(words);
}

INLINE __m256 load_numbers(const char *row, Size at, int bits, int type) {
    if (type <= FLOAT16) return load8(row, at, type);
    if (type == BIT_FIELDS) return load_bit_fields(row, at, bits);
    __m128i bytes = _mm_loadl_epi64((const __m128i *)(row + at));
    if (type == INT8) return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
    __m256i words = _mm256_cvtepu8_epi32(bytes);
    if (type == UINT8) return _mm256_cvtepi32_ps(words);
    if (type == E8M0) { /* The same bit makes 2^-127 of the lowest, and NaN of the highest. */
        __m256i ends = _mm256_cmpeq_epi32(words, _mm256_setzero_si256()) |
                       _mm256_cmpeq_epi32(words, _mm256_set1_epi32(255));
        return (__m256)(_mm256_slli_epi32(words, 23) | (ends & _mm256_set1_epi32(1 << 22)));
    }
    __m128i halves = _mm_unpacklo_epi8(_mm_setzero_si128(), bytes);
    if (type == E5M2) return _mm256_cvtph_ps(halves);
    halves = _mm_srai_epi16(halves, 1); /* As in `e4m3_to_halves`. */
    halves ^= _mm_add_epi16(halves, _mm_set1_epi16(0x80)) & _mm_set1_epi16(0x4000);
    return _mm256_cvtph_ps(halves) * E4M3_FACTOR;
}

/* Each of a row's outer scales applies to `span` of its numbers. */
typedef struct {
    const float *values;
    Size span;
    int divides;
} Outer;

/* `count` numbers that follow one another, with an outer scale for each `span` of them. */
INLINE void expand_run(const char *bytes, Size count, int bits, const float *outer, Size span,
                       int divides, float *numbers, int type) {
    for (Size start = 0; start < count; start += span) {
        float factor = outer ? *outer++ : 1;
        if (divides && factor == 0) factor = 1; /* Rows of padding are zero bytes throughout. */
        for (Size at = start; at < start + span && (span <= 16 || at < count); at += 8) {
            __m256 values = load_numbers(bytes, at, bits, type);
            if (divides) values /= factor;
            else values *= factor;
            _mm256_storeu_ps(numbers + at, values);
        }
    }
}

INLINE void expand_as(Field field, const char *bytes, int count, Outer outer, float *numbers,
                      int type) {
    Size all = count * field.count, span = outer.span;
    int is_one_run = outer.values && !outer.divides && field.count % span == 0;
    if (!outer.values && type != BIT_FIELDS)
        expand_run(bytes, all, 8, NULL, 8, 0, numbers, type);
    /* These are the spans of GGUF's K types, for which a loop within each would double the cost. */
    else if (is_one_run && span == 8)
        expand_run(bytes, all, field.bits, outer.values, 8, 0, numbers, type);
    else if (is_one_run && span == 16)
        expand_run(bytes, all, field.bits, outer.values, 16, 0, numbers, type);
    else
        for (int r = 0; r < count; r++, bytes += field.row_bytes, numbers += field.count) {
            expand_run(bytes, field.count, field.bits, outer.values, span, outer.divides, numbers,
                       type);
            if (outer.values) outer.values += units(field.count, span);
        }
}

/* The numbers of `count` rows, one row after another. */
VECTOR void expand(const Field *field, Size rows, Size first, int count, Outer outer, char *copy,
                   float *numbers) {
    const char *bytes = open_rows(field, rows, first, count, copy);
    for (Size line = 0; line < count * field->row_bytes; line += 64)
        __builtin_prefetch(bytes + 2 * count * field->row_bytes + line);
#define OF(type) case type: expand_as(*field, bytes, count, outer, numbers, type); break
    switch (field->type) {
        OF(FLOAT32); OF(BFLOAT16); OF(FLOAT16); OF(INT8); OF(UINT8); OF(BIT_FIELDS);
        OF(E4M3); OF(E5M2); OF(E8M0);
    }
#undef OF
}
