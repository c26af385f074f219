/* How many tokens and the weight are laid out for their product. A *sheet* of the weight is
 * transposed, so that a vector has four codes of each of its rows. */

#define PAIR 2 /* The vectors of rows that meet a tile of tokens in registers. */
#define SHEET_ROWS 32
#define SHEET_VECTORS (SHEET_ROWS / ROW_LANES)
#define SHEET_SPANS 2
#define SHEET_RUNS (SHEET_SPANS * SPAN_RUNS)
#define WORDS (RUN / 4)

/* The eight lanes of a sheet's vector that begin with row `r`. */
#define EIGHT(vector, r) ((__m256 *)&(vector))[(r) % ROW_LANES / 8]

/* One run of a tile's tokens. */
typedef struct {
    int32_t words[TILE_TOKENS][WORDS];
    float scales[TILE_TOKENS], sums[2][TILE_TOKENS];
    int32_t offsets[2][TILE_TOKENS];
} TileRun;

typedef struct {
    RowWords words[SHEET_RUNS][SHEET_VECTORS][WORDS];
    /* The scales and the biases of each piece. Second pieces lie apart, to spare the cache. */
    RowFloats numbers[2][SHEET_RUNS][SHEET_VECTORS][2];
    RowFloats sums[MAX_TOKENS][SHEET_VECTORS];
    const Outlier *next[MAX_TOKENS];
} Sheet;

APART void round_for_tile(const Product *restrict p, Size token, Size slot, float *values) {
    Size count = p->spans * SPAN_RUNS;
    TileRun *tile = (TileRun *)p->rounded + slot / TILE_TOKENS * count;
    int t = slot % TILE_TOKENS, is_finite = open_token(p, token, slot, values);
    for (Size u = 0; u < count; u++) {
        Rounded run = round_run(values + u * RUN, is_finite, &p->codes, p->pieces);
        _mm256_storeu_si256((__m256i *)tile[u].words[t], run.values);
        tile[u].scales[t] = run.scale;
        for (int n = 0; n < 2; n++) {
            tile[u].sums[n][t] = run.sums[n];
            tile[u].offsets[n][t] = VNNI ? whole_offset(&p->codes, run.totals[n])
                                         : half_offsets(&p->codes, run.totals[n]);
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

/* The next two fill in one span of the eight rows from `r` on. It starts at the sheet's run `u`. */
INLINE void fill_numbers(const Product *p, const Rows *rows, int r, Size span, Sheet *sheet,
                         Size u) {
    Size groups = groups_of(&p->weight);
    int halved = p->pieces - 1;
    __m256i vectors[8];
    for (int kind = 0; kind <= p->is_biased; kind++)
        for (int part = 0; part <= halved; part++) {
            const float *numbers = (kind ? rows->biases : rows->scales) + r * groups;
            const Groups *own = p->groups + span * p->pieces + part;
            for (int n = 0; n < 8; n++) vectors[n] = (__m256i)for_pieces(numbers + n * groups, own);
            transpose(vectors);
            for (int n = 0; n < 8; n++) {
                Size run = u + ((8 * part + n) >> halved);
                EIGHT(sheet->numbers[n & halved][run][r / ROW_LANES][kind], r) = (__m256)vectors[n];
            }
        }
}

INLINE void fill_codes(const Product *p, const Rows *rows, int r, Size span, Sheet *sheet, Size u,
                       int form) {
    const Codes *c = &p->codes;
    Size row_bytes = p->weight.fields[CODES].row_bytes;
    int parts = HAS_NIBBLES(form) ? 4 : 8, step = SPAN / 8 * bits_in(c, form) / parts;
    const char *codes = rows->codes + r * row_bytes + span * parts * step;
    __m256i vectors[8];
#pragma GCC unroll 1
    for (int part = 0; part < parts; part++, codes += step) {
        for (int n = 0; n < 8; n++) {
            const char *own = codes + n * row_bytes;
            if (part % 2) __builtin_prefetch(own + SHEET_ROWS * row_bytes, 0, 2);
            vectors[n] = HAS_NIBBLES(form) ? load_bytes(own) : unpack_run(c, own, form);
        }
        transpose(vectors);
        for (int n = 0; n < 8; n++) {
            Size run = u + (HAS_NIBBLES(form) ? 2 * part + n / 4 : part);
            RowWords *words = sheet->words[run][r / ROW_LANES];
            if (!HAS_NIBBLES(form)) EIGHT(words[n], r) = (__m256)vectors[n];
            else
                for (int odd = 0; odd < 2; odd++)
                    EIGHT(words[n % 4 * 2 + odd], r) =
                        (__m256)unpack_nibbles(c, vectors[n], odd, form);
        }
    }
}

APART void fill_sheet(const Product *restrict p, const Rows *restrict rows, Size span, Size count,
                      Sheet *restrict sheet) {
    for (int r = 0; r < SHEET_ROWS; r += 8)
        for (Size u = 0; u < count; u += SPAN_RUNS) {
            fill_numbers(p, rows, r, span + u / SPAN_RUNS, sheet, u);
            WITH_FORM(p->codes.form, fill_codes(p, rows, r, span + u / SPAN_RUNS, sheet, u, form));
        }
}
