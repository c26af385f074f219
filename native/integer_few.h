/* Few tokens. Each row is read once, where it lies, and memory sets the pace. */

#define FEW_TOKENS 2
#define FEW_ROWS 8 /* Their scales are read together. */
#define AHEAD_BYTES 2048

typedef struct {
    __m256i values[SPAN_RUNS];
    __m256 scales, sums;
    __m256i offsets;
} Span;

/* For int4, a vector of codes spans two runs, so their even columns share a vector of inputs. */
INLINE void round_spans(const Product *p, Size token, float *values, int bits) {
    Span *span = (Span *)p->rounded + token * p->spans;
    int is_finite = open_token(p, token, token, values);
    for (Size n = 0; n < p->spans; n++, span++)
        for (int u = 0; u < SPAN_RUNS; u++, values += RUN) {
            Rounded run = round_run(values, is_finite, bits);
            __m128i *halves = (__m128i *)(span->values + u - u % 2) + u % 2;
            if (bits == 8) span->values[u] = run.values;
            else _mm256_storeu2_m128i(halves + 2, halves, run.values);
            span->scales[u] = run.scale, span->sums[u] = run.sum;
            int32_t offset = (int16_t)run.offsets + (run.offsets >> 16);
            WORD(span->offsets, u) = offset;
        }
}

/* The dot product of each run. Sixteen products of int4 fit in a half word. */
INLINE __m256i dot_span(const char *codes, const Span *span, int bits) {
    __m256i parts[SPAN_RUNS];
    if (bits == 8) {
        for (int u = 0; u < SPAN_RUNS; u++) {
            __m256i own = signed_bytes(load_bytes(codes + u * RUN));
            parts[u] = dot_signed(_mm256_abs_epi8(own), own, span->values[u]);
        }
        for (int count = 4; count >= 2; count /= 2)
            for (int n = 0; n < count; n++)
                parts[n] = _mm256_hadd_epi32(parts[2 * n], parts[2 * n + 1]);
        return _mm256_add_epi32(_mm256_permute2x128_si256(parts[0], parts[1], 0x20),
                                _mm256_permute2x128_si256(parts[0], parts[1], 0x31));
    }
    for (int n = 0; n < 4; n++) {
        __m256i own = load_bytes(codes + n * RUN);
        __m256i even = _mm256_maddubs_epi16(low_nibbles(own), span->values[2 * n]);
        __m256i odd = _mm256_maddubs_epi16(high_nibbles(own), span->values[2 * n + 1]);
        parts[n] = add_halves(_mm256_add_epi16(even, odd));
    }
    for (int count = 2; count >= 1; count /= 2)
        for (int n = 0; n < count; n++)
            parts[n] = add_halves(_mm256_packs_epi32(parts[2 * n], parts[2 * n + 1]));
    parts[0] = _mm256_permutevar8x32_epi32(parts[0], _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    return _mm256_add_epi32(parts[0], span->offsets);
}

INLINE float dot_row(const Product *p, const Rows *rows, int r, Size token, int bits, int biased) {
    const Span *inputs = (const Span *)p->rounded + token * p->spans;
    const char *codes = rows->codes + r * p->columns * bits / 8;
    Size first = r * groups_of(&p->weight);
    const float *scales = rows->scales + first, *biases = rows->biases + first;
    __m256 sums = _mm256_setzero_ps();
    for (Size span = 0; span < p->spans; span++, inputs++) {
        const char *own = codes + span * (SPAN * bits / 8);
        for (int line = 0; line < SPAN * bits / 8; line += 64)
            __builtin_prefetch(own + AHEAD_BYTES + line);
        __m256 dots = _mm256_cvtepi32_ps(dot_span(own, inputs, bits));
        sums = _mm256_fmadd_ps(dots, for_runs(scales, p->groups + span) * inputs->scales, sums);
        if (biased) sums = _mm256_fmadd_ps(for_runs(biases, p->groups + span), inputs->sums, sums);
    }
    float sum = total(sums);
    for (Outlier *o = p->outliers + token * outlier_slots(p->columns); o->column < p->columns; o++) {
        uint32_t column = o->column;
        const Groups *groups = p->groups + column / SPAN;
        Size group = groups->first + WORD(groups->places, column % SPAN / RUN);
        int code = bits == 8 ? (uint8_t)codes[column] : codes[column / 2] >> column % 2 * 4 & 15;
        float weight = (code - (1 << (bits - 1))) * scales[group];
        sum += (biased ? weight + biases[group] : weight) * o->value;
    }
    return sum;
}

INLINE void few_tokens(const Product *p, float *values, Rows *rows, int bits, int biased) {
#pragma omp for
    for (Size token = 0; token < p->tokens; token++) round_spans(p, token, values, bits);
#pragma omp for schedule(guided, TASK_ROWS / FEW_ROWS) nowait
    for (Size first = 0; first < p->rows; first += FEW_ROWS) {
        read_centred(p, first, FEW_ROWS, rows);
        for (int r = 0; r < FEW_ROWS && first + r < p->rows; r++)
            for (Size token = 0; token < p->tokens; token++)
                store1(p->outputs, token * p->rows + first + r, p->type,
                       dot_row(p, rows, r, token, bits, biased));
    }
}
