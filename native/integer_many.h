/* Many tokens. A *sheet* of the weight is transposed, so that a vector has four codes of each of
 * eight rows. Four inputs are then broadcast against it, and no sum crosses lanes. */

#define PAIR 2 /* The vectors of rows that meet a tile of tokens in registers. */
#define SHEET_VECTORS 4
#define SHEET_ROWS (8 * SHEET_VECTORS)
#define SHEET_SPANS 2
#define SHEET_RUNS (SHEET_SPANS * SPAN_RUNS)
#define WORDS (RUN / 4)

/* One run of a tile's tokens, and of eight rows. */
typedef struct {
    int32_t words[TILE_TOKENS][WORDS];
    float scales[TILE_TOKENS], sums[TILE_TOKENS];
    int32_t offsets[TILE_TOKENS];
} TileRun;

typedef struct {
    __m256i words[WORDS];
    __m256 scales, biases;
} SheetRun;

typedef struct {
    SheetRun runs[SHEET_RUNS][SHEET_VECTORS];
    __m256 sums[MAX_TOKENS][SHEET_VECTORS];
    const Outlier *next[MAX_TOKENS];
} Sheet;

INLINE void round_tiles(const Product *p, Size first, Size tokens, float *values, int bits) {
    Size count = p->spans * SPAN_RUNS;
#pragma omp for schedule(static, TILE_TOKENS)
    for (Size slot = 0; slot < units(tokens, TILE_TOKENS) * TILE_TOKENS; slot++) {
        TileRun *tile = (TileRun *)p->rounded + slot / TILE_TOKENS * count;
        int t = slot % TILE_TOKENS;
        int is_finite = open_token(p, first + least(slot, tokens - 1), slot, values);
        for (Size u = 0; u < count; u++) {
            Rounded run = round_run(values + u * RUN, is_finite, bits);
            _mm256_storeu_si256((__m256i *)tile[u].words[t], run.values);
            tile[u].scales[t] = run.scale, tile[u].sums[t] = run.sum;
            tile[u].offsets[t] = run.offsets;
        }
    }
}

INLINE void transpose(__m256i *rows) {
    __m256i pairs[8], fours[8];
    for (int n = 0; n < 8; n += 2) {
        pairs[n] = _mm256_unpacklo_epi32(rows[n], rows[n + 1]);
        pairs[n + 1] = _mm256_unpackhi_epi32(rows[n], rows[n + 1]);
    }
    for (int n = 0; n < 8; n += 2) {
        int at = n / 4 * 4 + n % 4 / 2;
        fours[n] = _mm256_unpacklo_epi64(pairs[at], pairs[at + 2]);
        fours[n + 1] = _mm256_unpackhi_epi64(pairs[at], pairs[at + 2]);
    }
    for (int n = 0; n < 4; n++) {
        rows[n] = _mm256_permute2x128_si256(fours[n], fours[n + 4], 0x20);
        rows[n + 4] = _mm256_permute2x128_si256(fours[n], fours[n + 4], 0x31);
    }
}

/* One span of the eight rows from `r` on. */
INLINE void fill_sheet(const Product *p, const Rows *rows, int r, Size span, SheetRun *out, int bits,
                       int biased) {
    Size row_bytes = p->columns * bits / 8, groups = groups_of(&p->weight);
    const char *codes = rows->codes + r * row_bytes + span * (SPAN * bits / 8);
    __m256i vectors[8];
    for (int kind = 0; kind <= biased; kind++) {
        const float *numbers = (kind ? rows->biases : rows->scales) + r * groups;
        for (int n = 0; n < 8; n++)
            vectors[n] = (__m256i)for_runs(numbers + n * groups, p->groups + span);
        transpose(vectors);
        for (SheetRun *run = out, *end = out + 8 * SHEET_VECTORS; run < end; run += SHEET_VECTORS)
            *(kind ? &run->biases : &run->scales) = (__m256)vectors[(run - out) / SHEET_VECTORS];
    }
    for (int part = 0; part < bits; part++, codes += RUN) {
        for (int n = 0; n < 8; n++) {
            if (part % 2) __builtin_prefetch(codes + (SHEET_ROWS + n) * row_bytes, 0, 2);
            vectors[n] = load_bytes(codes + n * row_bytes);
        }
        transpose(vectors);
        for (int n = 0; n < 8; n++) {
            __m256i *words = out[(bits == 8 ? part : 2 * part + n / 4) * SHEET_VECTORS].words;
            if (bits == 8) words[n] = signed_bytes(vectors[n]);
            else words[n % 4] = low_nibbles(vectors[n]), words[n % 4 + 4] = high_nibbles(vectors[n]);
        }
    }
}

/* Sums of int4 wrap around on the way, and end within a half word. */
INLINE void multiply_run(const SheetRun *weights, const TileRun *inputs, __m256 *sums, int bits,
                         int biased) {
    __m256i dots[TILE_TOKENS][PAIR];
    for (int t = 0; t < TILE_TOKENS; t++)
        for (int v = 0; v < PAIR; v++)
            dots[t][v] = _mm256_set1_epi32(bits == 8 ? 0 : inputs->offsets[t]);
#pragma GCC unroll 8
    for (int word = 0; word < WORDS; word++)
        for (int t = 0; t < TILE_TOKENS; t++) {
            __m256i four = _mm256_set1_epi32(inputs->words[t][word]);
            for (int v = 0; v < PAIR; v++) {
                __m256i codes = weights[v].words[word], *dot = &dots[t][v];
                if (bits == 4) *dot = _mm256_add_epi16(*dot, _mm256_maddubs_epi16(codes, four));
                else *dot = _mm256_add_epi32(*dot, dot_signed(_mm256_abs_epi8(codes), codes, four));
                __asm__("" : "+x"(*dot)); /* Or the compiler regroups the sums, and spills them. */
            }
        }
    for (int t = 0; t < TILE_TOKENS; t++)
        for (int v = 0; v < PAIR; v++) {
            __m256 dot = _mm256_cvtepi32_ps(bits == 8 ? dots[t][v] : add_halves(dots[t][v]));
            __m256 *sum = sums + t * SHEET_VECTORS + v;
            if (biased)
                *sum = _mm256_fmadd_ps(weights[v].biases, _mm256_set1_ps(inputs->sums[t]), *sum);
            *sum = _mm256_fmadd_ps(dot, weights[v].scales * inputs->scales[t], *sum);
        }
}

/* Those of a token's outliers that lie in the sheet, whose first column is `start`. */
INLINE void add_outliers(Sheet *sheet, Size token, Size start, int bits, int biased) {
    const Outlier *o = sheet->next[token];
    for (; o->column < start + SHEET_RUNS * RUN; o++) {
        int column = o->column % RUN, place = bits == 8 ? column : column / 2 + column % 2 * 16;
        for (int v = 0; v < SHEET_VECTORS; v++) {
            const SheetRun *run = &sheet->runs[(o->column - start) / RUN][v];
            __m256i top = _mm256_slli_epi32(run->words[place / 4], 24 - place % 4 * 8);
            __m256 codes = _mm256_cvtepi32_ps(_mm256_srai_epi32(top, 24)) - (bits == 8 ? 0 : 8.0f);
            __m256 weights = biased ? codes * run->scales + run->biases : codes * run->scales;
            sheet->sums[token][v] += weights * o->value;
        }
    }
    sheet->next[token] = o;
}

INLINE void multiply_rows(const Product *p, const Rows *rows, Size tokens, Sheet *sheet, int bits,
                          int biased) {
    Size tiles = units(tokens, TILE_TOKENS);
    memset(sheet->sums, 0, tiles * TILE_TOKENS * sizeof *sheet->sums);
    for (Size t = 0; t < tokens; t++) sheet->next[t] = p->outliers + t * outlier_slots(p->columns);
    for (Size span = 0; span < p->spans; span += SHEET_SPANS) {
        Size count = least(SHEET_RUNS, p->columns / RUN - span * SPAN_RUNS);
        for (int v = 0; v < SHEET_VECTORS; v++)
            for (Size u = 0; u < count; u += SPAN_RUNS)
                fill_sheet(p, rows, 8 * v, span + u / SPAN_RUNS, &sheet->runs[u][v], bits, biased);
        for (Size tile = 0; tile < tiles; tile++) {
            const TileRun *inputs = (TileRun *)p->rounded + (tile * p->spans + span) * SPAN_RUNS;
            for (Size u = 0; u < count; u++)
#pragma GCC unroll 1
                for (int v = 0; v < SHEET_VECTORS; v += PAIR) {
                    multiply_run(&sheet->runs[u][v], inputs + u,
                                 &sheet->sums[tile * TILE_TOKENS][v], bits, biased);
                    __asm__("" ::: "memory"); /* Or it tries to hold all the inputs for both. */
                }
        }
        for (Size t = 0; t < tokens; t++) add_outliers(sheet, t, span * SPAN, bits, biased);
    }
}

INLINE void many_tokens(const Product *p, float *values, Rows *rows, Sheet *sheet, int bits,
                        int biased) {
    for (Size token = 0; token < p->tokens; token += MAX_TOKENS) {
        Size tokens = least(MAX_TOKENS, p->tokens - token);
        round_tiles(p, token, tokens, values, bits);
#pragma omp for schedule(guided)
        for (Size first = 0; first < p->rows; first += SHEET_ROWS) {
            read_centred(p, first, SHEET_ROWS, rows);
            multiply_rows(p, rows, tokens, sheet, bits, biased);
            for (Size t = 0; t < tokens; t++)
                store_floats(p->outputs, (token + t) * p->rows + first, p->type, sheet->sums[t],
                             least(SHEET_ROWS, p->rows - first));
        }
    }
}
