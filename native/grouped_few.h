/* The route for few tokens, which dequantizes no weight.
 *
 * Codes are multiplied as they are decoded, and each block's sum is scaled. A token has its parts,
 * divided by their place values, then a vector for each block that takes the centre away, and then
 * the sum of each group's inputs, which the biases multiply.
 */
#include "grouped_inputs.h"

/* Each token decodes the codes anew, which integers can afford most often. */
#define FEW_TOKENS(kind) (IS_INTEGER(kind) ? 3 : 2)
#define FEW_ROWS 4 /* Rows that share the loads of one token. */

static inline Size token_size(const Product *p) {
    return p->blocks * (BLOCK(p->weight.kind) + LANES) + numbers_size(&p->weight, 1);
}

INLINE void prepare_token(const Product *p, const Decoder *d, Size token, int kind) {
    Floats *parts = (Floats *)(p->ordered + token * token_size(p));
    Floats *offsets = parts + p->blocks * PARTS(kind);
    float *group_sums = (float *)(offsets + p->blocks);
    reorder(p, token, (float *)parts, LANES);
    memset(group_sums, 0, numbers_size(&p->weight, 1) * sizeof(float));
    for (Size block = 0; block < p->blocks; block++) {
        Floats sum = SIMD(setzero_ps)();
        for (int part = 0; part < PARTS(kind); part++, parts++) {
            sum += *parts;
            *parts *= kind == E4M3_CODES ? E4M3_FACTOR : 1 / place_value(d, part, kind);
        }
        offsets[block] = sum * (float)-p->weight.centre;
        const Groups *groups = p->groups + block;
        for (int at = 0; at < LANES && has_biases(&p->weight); at += 2) {
            Size group = groups->first + (WORD(groups->places, at) & (LANES / 2 - 1));
            group_sums[group] += sum[at] + sum[at + 1];
        }
    }
}

INLINE void dot_biases(const Rows *rows, Size groups, const Floats *group_sums, Floats *sums) {
    Size at = 0;
    for (; at + LANES <= groups; at += LANES, group_sums++)
        for (int r = 0; r < FEW_ROWS; r++)
            sums[r] = SIMD(fmadd_ps)(SIMD(loadu_ps)(rows->biases + r * groups + at), *group_sums,
                                     sums[r]);
    if (at == groups) return;
    static const int32_t masks[32] = {[0 ... 15] = -1};
    Words in_row = load_words(masks + 16 - (groups - at));
    for (int r = 0; r < FEW_ROWS; r++) {
        Words biases = load_words(rows->biases + r * groups + at) & in_row;
        sums[r] = SIMD(fmadd_ps)((Floats)biases, *group_sums, sums[r]);
    }
}

/* Adds one block of each row, times its inputs, to `sums`. */
INLINE void dot_block(const Decoder *d, const char *codes, Size row_bytes, int is_last,
                      const Floats *inputs, Floats *sums, int kind) {
    if (IS_INTEGER(kind)) { /* These are so cheap that the rows must take turns to fill the core. */
        Words words[FEW_ROWS];
        for (int r = 0; r < FEW_ROWS; r++) words[r] = integer_words(d, codes + r * row_bytes, kind);
        for (int part = 0; part < PARTS(kind); part++)
            for (int r = 0; r < FEW_ROWS; r++) {
                Floats values = integer_part(d, words[r], part, 1, kind);
                sums[r] = SIMD(fmadd_ps)(values, inputs[part], sums[r]);
            }
        return;
    }
#pragma GCC unroll 4
    for (int r = 0; r < FEW_ROWS; r++) {
        Floats parts[MAX_PARTS];
        decode(d, codes + r * row_bytes, is_last, parts, kind);
        for (int part = 0; part < PARTS(kind); part++)
            sums[r] = SIMD(fmadd_ps)(parts[part], inputs[part], sums[r]);
    }
}

INLINE __m128 dot_rows_as(const Product *p, const Decoder *d, const Rows *rows, Size token,
                          int kind) {
    const Floats *inputs = (const Floats *)(p->ordered + token * token_size(p));
    const Floats *offset = inputs + p->blocks * PARTS(kind);
    Size row_bytes = p->weight.fields[CODES].row_bytes, count = groups_of(&p->weight);
    Size step = BLOCK(kind) / 8 * d->bits;
    const char *codes = rows->codes, *ahead = codes + FEW_ROWS * row_bytes;
    Floats sums[FEW_ROWS] = {{0}};
    for (const Groups *groups = p->groups, *last = groups + p->blocks - 1; groups <= last;
         groups++) {
        /* The processor does not foresee such short streams as the next rows. */
        for (int line = 0; line < FEW_ROWS * LANES * 4; line += 64)
            __builtin_prefetch(ahead + line);
        Floats unscaled[FEW_ROWS];
        for (int r = 0; r < FEW_ROWS; r++) unscaled[r] = *offset;
        dot_block(d, codes, row_bytes, groups == last, inputs, unscaled, kind);
        for (int r = 0; r < FEW_ROWS; r++) {
            Floats scales = spread(rows->scales + r * count, groups);
            sums[r] = SIMD(fmadd_ps)(unscaled[r], scales, sums[r]);
        }
        inputs += PARTS(kind), offset++, codes += step, ahead += FEW_ROWS * step;
    }
    if (has_biases(&p->weight)) dot_biases(rows, count, offset, sums);
    return totals(sums[0], sums[1], sums[2], sums[3]);
}

APART __m128 dot_rows(const Product *p, const Decoder *d, const Rows *rows, Size token) {
    __m128 sums = {0};
    WITH_KIND(p->weight.kind, sums = dot_rows_as(p, d, rows, token, kind));
    return sums;
}

INLINE void few_tokens(const Product *p, const Decoder *d, float *scratch) {
    Rows rows = rows_in(&p->weight, FEW_ROWS, scratch);
#pragma omp for
    for (Size token = 0; token < p->tokens; token++) prepare_token(p, d, token, p->weight.kind);
#pragma omp for schedule(guided, TASK_ROWS / FEW_ROWS) nowait
    for (Size first = 0; first < p->rows; first += FEW_ROWS) {
        read_rows(&p->weight, p->rows, first, FEW_ROWS, &rows);
        for (Size token = 0; token < p->tokens; token++) {
            __m128 sums = dot_rows(p, d, &rows, token);
            for (int r = 0; r < FEW_ROWS && first + r < p->rows; r++)
                store1(p->outputs, token * p->rows + first + r, p->type, sums[r]);
        }
    }
}
