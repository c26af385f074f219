/* Few tokens. Each row is read once, where it lies, and memory sets the pace. */

#define FEW_TOKENS 2
#define FEW_ROWS 8 /* Their scales are read together. */
#define PAGE 4096

typedef struct {
    __m256i values[SPAN_RUNS];
    __m256 scales[2], sums[2]; /* For each piece. */
    __m256i offsets[2];
} Span;

/* A vector of nibbles spans two runs, so their even columns share a vector of inputs. */
APART void round_spans(const Product *p, Size token, float *values) {
    Span *span = (Span *)p->rounded + token * p->spans;
    int is_finite = open_token(p, token, token, values), pieces = p->pieces;
    for (Size n = 0; n < p->spans; n++, span++)
        for (int u = 0; u < SPAN_RUNS; u++, values += RUN) {
            Rounded run = round_run(values, is_finite, &p->codes, pieces);
            __m128i *halves = (__m128i *)(span->values + u - u % 2) + u % 2;
            __m256i order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
            if (!HAS_NIBBLES(p->codes.form)) span->values[u] = run.values;
            else _mm256_storeu2_m128i(halves + 2, halves, permute_words(run.values, order));
            for (int piece = 0, at = u * pieces; piece < pieces; piece++, at++) {
                span->scales[at / 8][at % 8] = run.scale;
                span->sums[at / 8][at % 8] = run.sums[piece];
                WORD(span->offsets, at) = whole_offset(&p->codes, run.totals[piece]);
            }
        }
}

/* Adds neighbouring words, leaving `count` vectors. It is quicker if the words are `small`
 * enough for half words. */
INLINE void add_neighbours(__m256i *parts, int count, int small) {
    for (int n = 0; n < count; n++)
        parts[n] = small ? add_halves(_mm256_packs_epi32(parts[2 * n], parts[2 * n + 1]))
                         : _mm256_hadd_epi32(parts[2 * n], parts[2 * n + 1]);
}

/* The sum of each eight columns of two runs. */
INLINE __m256i dot_nibbles(const Codes *c, __m256i bytes, const __m256i *inputs, int form) {
    __m256i even = unpack_nibbles(c, bytes, 0, form), odd = unpack_nibbles(c, bytes, 1, form);
    if (!VNNI && form != LARGE_TABLE)
        return add_halves(_mm256_add_epi16(_mm256_maddubs_epi16(even, inputs[0]),
                                           _mm256_maddubs_epi16(odd, inputs[1])));
    __m256i sums = add_dots(_mm256_setzero_si256(), even, inputs[0], IS_SIGNED(form));
    return add_dots(sums, odd, inputs[1], IS_SIGNED(form));
}

/* Leaves the dot product of each piece at the start of `parts`. */
INLINE void dot_span(const Codes *c, const char *codes, const Span *span, __m256i *parts, int form,
                     int pieces) {
    __m256i in_turns = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    if (HAS_NIBBLES(form)) {
        for (int n = 0; n < 4; n++)
            parts[n] = dot_nibbles(c, load_bytes(codes + n * RUN), span->values + 2 * n, form);
        add_neighbours(parts, 2, form != LARGE_TABLE);
        if (pieces == 2)
            for (int n = 0; n < 2; n++) parts[n] = _mm256_permute4x64_epi64(parts[n], 0xD8);
        else add_neighbours(parts, 1, form == INT4), parts[0] = permute_words(parts[0], in_turns);
        return;
    }
    for (int u = 0; u < SPAN_RUNS; u++) {
        __m256i own = unpack_run(c, codes + u * 4 * bits_in(c, form), form);
        parts[u] = add_dots(_mm256_setzero_si256(), own, span->values[u], IS_SIGNED(form));
    }
    add_neighbours(parts, 4, form == STREAM);
    add_neighbours(parts, 2, 0);
    if (pieces == 2)
        for (int n = 0; n < 2; n++) parts[n] = permute_words(parts[n], in_turns);
    else
        parts[0] = _mm256_add_epi32(_mm256_permute2x128_si256(parts[0], parts[1], 0x20),
                                    _mm256_permute2x128_si256(parts[0], parts[1], 0x31));
}

/* Fetches a line of the next two pages, from each in turn: a core reads two streams faster than
 * one. The lines are marked as used once, to leave the caches to the rest of the model. */
INLINE void fetch_ahead(const char *line) {
    uintptr_t ahead = (uintptr_t)line + 2 * PAGE, within = ahead % (2 * PAGE);
    __builtin_prefetch(ADDRESS(ahead - within + within / 64 % 2 * PAGE + within / 2), 0, 0);
}

INLINE float dot_row(const Product *p, const Rows *rows, int r, Size token, int form, int pieces,
                     int biased) {
    const Span *inputs = (const Span *)p->rounded + token * p->spans;
    const char *codes = rows->codes + r * p->weight.fields[CODES].row_bytes;
    Size first = r * groups_of(&p->weight);
    const float *scales = rows->scales + first, *biases = rows->biases + first;
    int bits = bits_in(&p->codes, form), fetched_bits = form == STREAM ? 6 : bits;
    __m256 sums = _mm256_setzero_ps();
    for (Size span = 0; span < p->spans; span++, inputs++) {
        const char *own = codes + span * (SPAN / 8 * bits);
        for (int line = 0; line < SPAN * fetched_bits / 8; line += 64) fetch_ahead(own + line);
        __m256i parts[SPAN_RUNS];
        dot_span(&p->codes, own, inputs, parts, form, pieces);
        for (int n = 0; n < pieces; n++) {
            const Groups *groups = p->groups + span * pieces + n;
            if (!IS_SIGNED(form)) parts[n] = _mm256_add_epi32(parts[n], inputs->offsets[n]);
            __m256 dots = _mm256_cvtepi32_ps(parts[n]);
            sums = _mm256_fmadd_ps(dots, for_pieces(scales, groups) * inputs->scales[n], sums);
            if (biased) sums = _mm256_fmadd_ps(for_pieces(biases, groups), inputs->sums[n], sums);
        }
    }
    return total(sums);
}

INLINE void add_row_outliers(const Product *p, const Rows *rows, Size token, float *sums, int form,
                             int pieces, int biased) {
    Size row_bytes = p->weight.fields[CODES].row_bytes, row_groups = groups_of(&p->weight);
    const Outlier *o = p->outliers + token * outlier_slots(p->columns);
    for (; o->column < p->columns; o++) {
        uint32_t column = o->column, piece = column / (RUN / pieces);
        const Groups *groups = p->groups + piece / 8;
        Size group = groups->first + WORD(groups->places, piece % 8);
        for (int r = 0; r < FEW_ROWS; r++, group += row_groups) {
            float code = code_at(&p->codes, rows->codes + r * row_bytes, column, form);
            float weight = code * rows->scales[group];
            sums[r] += (biased ? weight + rows->biases[group] : weight) * o->value;
        }
    }
}

/* Rows past the end of the weight are zero bytes. */
INLINE void dot_rows_as(const Product *p, const Rows *rows, Size first, int form, int pieces,
                        int biased) {
    for (Size token = 0; token < p->tokens; token++) {
        float sums[FEW_ROWS];
#pragma GCC unroll 1
        for (int r = 0; r < FEW_ROWS; r++)
            sums[r] = dot_row(p, rows, r, token, form, pieces, biased);
        add_row_outliers(p, rows, token, sums, form, pieces, biased);
        for (int r = 0; r < FEW_ROWS && first + r < p->rows; r++)
            store1(p->outputs, token * p->rows + first + r, p->type, sums[r]);
    }
}

APART void dot_rows(const Product *restrict p, const Rows *restrict rows, Size first) {
    WITH_FORM(p->codes.form, WITH_PIECES(p, dot_rows_as(p, rows, first, form, pieces, biased)));
}

INLINE void few_tokens(const Product *p, float *values, Rows *rows) {
#pragma omp for
    for (Size token = 0; token < p->tokens; token++) round_spans(p, token, values);
#pragma omp for schedule(guided, TASK_ROWS / FEW_ROWS) nowait
    for (Size first = 0; first < p->rows; first += FEW_ROWS) {
        read_centred(p, first, FEW_ROWS, rows);
        dot_rows(p, rows, first);
    }
}
