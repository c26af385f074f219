/* Many tokens. Four inputs are broadcast against a sheet's vectors, so no sum crosses lanes. */
#include "integer_sheet.h"

/* Sums in half words wrap around on the way, and end within them. */
INLINE void multiply_piece(RowWords (*words)[WORDS], RowFloats (*numbers)[2], const TileRun *inputs,
                           int piece, RowFloats *sums, int is_signed, int pieces, int biased) {
    RowWords dots[TILE_TOKENS][PAIR];
    for (int t = 0; t < TILE_TOKENS; t++)
        for (int v = 0; v < PAIR; v++)
            dots[t][v] = ROWS(set1_epi32)(is_signed ? 0 : inputs->offsets[piece][t]);
#pragma GCC unroll 8
    for (int n = 0; n < WORDS / pieces; n++)
        for (int t = 0, word = piece * WORDS / 2 + n; t < TILE_TOKENS; t++) {
            RowWords four = ROWS(set1_epi32)(inputs->words[t][word]);
            for (int v = 0; v < PAIR; v++)
                dots[t][v] = add_tile_dots(dots[t][v], words[v][word], four, is_signed);
        }
    for (int t = 0; t < TILE_TOKENS; t++)
        for (int v = 0; v < PAIR; v++) {
            RowFloats dot = tile_total(dots[t][v], is_signed), *sum = sums + t * SHEET_VECTORS + v;
            if (biased)
                *sum = ROWS(fmadd_ps)(numbers[v][1], ROWS(set1_ps)(inputs->sums[piece][t]), *sum);
            *sum = ROWS(fmadd_ps)(dot, numbers[v][0] * inputs->scales[t], *sum);
        }
}

INLINE void multiply_runs(Sheet *sheet, const TileRun *inputs, Size tile, Size count, int is_signed,
                          int pieces, int biased) {
    RowFloats *stored = sheet->sums[tile * TILE_TOKENS];
    /* Only AVX-512 has the registers to hold the sums too. */
    RowFloats held[TILE_TOKENS * SHEET_VECTORS], *sums = VNNI == 512 ? held : stored;
    for (int n = 0; VNNI == 512 && n < TILE_TOKENS * SHEET_VECTORS; n++) held[n] = stored[n];
    for (Size u = 0; u < count; u++)
#pragma GCC unroll 2
        for (int v = 0; v < SHEET_VECTORS; v += PAIR)
            for (int piece = 0; piece < pieces; piece++) {
                multiply_piece(sheet->words[u] + v, sheet->numbers[piece][u] + v, inputs + u, piece,
                               sums + v, is_signed, pieces, biased);
                /* Or the compiler tries to hold all the inputs for the next pair. */
                if (VNNI != 512) __asm__("" ::: "memory");
            }
    for (int n = 0; VNNI == 512 && n < TILE_TOKENS * SHEET_VECTORS; n++) stored[n] = held[n];
}

APART void multiply_sheet(const Product *p, Sheet *sheet, Size span, Size count, Size tiles) {
    for (Size tile = 0; tile < tiles; tile++) {
        const TileRun *inputs = (TileRun *)p->rounded + (tile * p->spans + span) * SPAN_RUNS;
        if (IS_SIGNED(p->codes.form)) {
            WITH_PIECES(p, multiply_runs(sheet, inputs, tile, count, 1, pieces, biased));
        } else {
            WITH_PIECES(p, multiply_runs(sheet, inputs, tile, count, 0, pieces, biased));
        }
    }
}

/* Those of a token's outliers that lie in the sheet, whose first column is `start`. */
INLINE void add_outliers(const Product *p, Sheet *sheet, Size token, Size start) {
    const Codes *c = &p->codes;
    const Outlier *o = sheet->next[token];
    for (; o->column < start + SHEET_RUNS * RUN; o++) {
        int place = o->column % RUN, piece = place * p->pieces / RUN;
        if (HAS_NIBBLES(c->form)) place = place / 8 * 8 + place % 2 * 4 + place % 8 / 2;
        for (int r = 0; r < SHEET_ROWS; r += 8) {
            Size run = (o->column - start) / RUN, v = r / ROW_LANES;
            __v8su words = (__v8su)EIGHT(sheet->words[run][v][place / 4], r);
            __v8su bytes = (words >> place % 4 * 8 & 255) ^ (IS_SIGNED(c->form) ? 128 : 0);
            __m256 codes = (_mm256_cvtepi32_ps((__m256i)bytes) - (float)c->middle) * c->step;
            __m256 weights = codes * EIGHT(sheet->numbers[piece][run][v][0], r);
            if (p->is_biased) weights += EIGHT(sheet->numbers[piece][run][v][1], r);
            EIGHT(sheet->sums[token][v], r) += weights * o->value;
        }
    }
    sheet->next[token] = o;
}

INLINE void multiply_rows(const Product *p, const Rows *rows, Size tokens, Sheet *sheet) {
    Size tiles = units(tokens, TILE_TOKENS);
    memset(sheet->sums, 0, tiles * TILE_TOKENS * sizeof *sheet->sums);
    for (Size t = 0; t < tokens; t++) sheet->next[t] = p->outliers + t * outlier_slots(p->columns);
    for (Size span = 0; span < p->spans; span += SHEET_SPANS) {
        Size count = least(SHEET_RUNS, units(p->columns, RUN) - span * SPAN_RUNS);
        fill_sheet(p, rows, span, count, sheet);
        multiply_sheet(p, sheet, span, count, tiles);
        for (Size t = 0; t < tokens; t++) add_outliers(p, sheet, t, span * SPAN);
    }
}

INLINE void many_tokens(const Product *p, float *values, Rows *rows, Sheet *sheet) {
    for (Size token = 0; token < p->tokens; token += MAX_TOKENS) {
        Size tokens = least(MAX_TOKENS, p->tokens - token);
#pragma omp for schedule(static, TILE_TOKENS)
        for (Size slot = 0; slot < units(tokens, TILE_TOKENS) * TILE_TOKENS; slot++)
            round_for_tile(p, token + least(slot, tokens - 1), slot, values);
#pragma omp for schedule(guided)
        for (Size first = 0; first < p->rows; first += SHEET_ROWS) {
            read_centred(p, first, SHEET_ROWS, rows);
            multiply_rows(p, rows, tokens, sheet);
            for (Size t = 0; t < tokens; t++)
                store_floats(p->outputs, (token + t) * p->rows + first, p->type,
                             (const __m256 *)sheet->sums[t], least(SHEET_ROWS, p->rows - first));
        }
    }
}
