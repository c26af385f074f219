/* inputs @ weight.T in float32, for SymmetricInt weights as they lie in their canonical packing.
 *
 * A vector holds LANES words of a row, which make a *block* of columns. The codes at one position
 * of each word make a *part*, and one mask or two shifts take it out. A part's columns are not
 * neighbours, so the inputs are reordered to match, which costs far less than reordering weights.
 *
 * One thread sums each output in a fixed order, so results do not depend on the thread count.
 */
#include "tiles.h"

#define PARTS(bits) (32 / (bits))
#define BLOCK(bits) (LANES * PARTS(bits))
#define BLOCK_BYTES (LANES * 4)
#define MIN_GROUP 32
#define SPARE_SCALES 3 /* Zeros after a row's, for the groups that its last block lacks. */

/* There are three routes, for few, some and many tokens. Each fills the registers that it has. */
#define FEW_TOKENS 2
#define FEW_ROWS 4 /* Rows that share the loads of one token. */
#define SOME_TOKENS (LANES == 8 ? 4 : 16)
#define SOME_ROWS (LANES == 8 ? 2 : 4)

/* Few tokens, each a quarter longer for its offsets, use the memory of one tile of tokens. */
_Static_assert(FEW_TOKENS * 5 <= TILE_TOKENS * 4, "too many tokens for the reordered inputs");

typedef struct {
    const char *inputs, *codes, *scales;
    char *outputs;
    Size tokens, rows, columns, groups;
    int type, scale_type, bits;
    int shift; /* Column c has the scale c >> shift. */
    int32_t lane_groups[LANES]; /* Which of a block's groups each word is in. */
    Size row_bytes, blocks;
    float *ordered;
} Product;

/* A row with its scales as floats. Its last block is a copy, so that no load passes its end. */
typedef struct {
    const char *codes;
    float *scales;
    char last[BLOCK_BYTES];
} Row;

/* Rows past the end repeat the last one, and their outputs are dropped. */
INLINE void open_row(const Product *p, Size index, float *scales, Row *row) {
    index = least(index, p->rows - 1);
    row->codes = p->codes + index * p->row_bytes;
    row->scales = scales;
    const char *stored = p->scales + index * p->groups * width(p->scale_type);
    Size at = 0, whole = (p->blocks - 1) * BLOCK_BYTES, rest = p->row_bytes % BLOCK_BYTES;
    for (; at + 8 <= p->groups; at += 8) {
        __builtin_prefetch(stored + (PANEL_ROWS * p->groups + at) * width(p->scale_type));
        _mm256_storeu_ps(scales + at, load8(stored, at, p->scale_type));
    }
    for (; at < p->groups; at++) scales[at] = load1(stored, at, p->scale_type);
    memset(scales + at, 0, SPARE_SCALES * sizeof *scales);
    if (rest) memcpy(memset(row->last, 0, BLOCK_BYTES), row->codes + whole, rest);
}

INLINE void open_rows(const Product *p, Size first, int count, float *scales, Row *rows) {
    for (int r = 0; r < count; r++)
        open_row(p, first + r, scales + r * (p->groups + SPARE_SCALES), rows + r);
}

/* One block's worth of the next `count` rows. The processor does not foresee such short streams. */
INLINE void prefetch_rows(const Product *p, const Row *rows, int count, Size block) {
    for (int line = 0; line < count * BLOCK_BYTES; line += 64)
        __builtin_prefetch(rows->codes + count * (p->row_bytes + block * BLOCK_BYTES) + line);
}

INLINE Words block_codes(const Product *p, const Row *row, Size block) {
    return load_words(block < p->row_bytes / BLOCK_BYTES ? row->codes + block * BLOCK_BYTES
                                                         : row->last);
}

/* A block has at most four groups. */
INLINE Floats block_scales(const Product *p, const Row *row, Size block, int bits) {
    const float *first = row->scales + (block * BLOCK(bits) >> p->shift);
    if (BLOCK(bits) == MIN_GROUP) return SIMD(set1_ps)(*first);
    return SIMD(permutevar_ps)(repeat_four(first), load_words(p->lane_groups));
}

/* One token's inputs as floats, a part to a vector, with `step` floats between vectors. */
INLINE void reorder(const Product *p, Size token, float *ordered, Size step, int bits) {
    const char *inputs = p->inputs + token * p->columns * width(p->type);
    for (Size block = 0; block < p->blocks; block++) {
        float values[BLOCK(4)];
        Size first = block * BLOCK(bits);
        if (first + BLOCK(bits) <= p->columns)
            for (int at = 0; at < BLOCK(bits); at += 8)
                _mm256_storeu_ps(values + at, load8(inputs, first + at, p->type));
        else
            for (int at = 0; at < BLOCK(bits); at++)
                values[at] = first + at < p->columns ? load1(inputs, first + at, p->type) : 0;
        for (int part = 0; part < PARTS(bits); part++, ordered += step)
            for (int word = 0; word < LANES; word++)
                ordered[word] = values[word * PARTS(bits) + part];
    }
}

INLINE void put(const Product *p, Size token, Size row, float sum) {
    store1(p->outputs, token * p->rows + row, p->type, sum);
}

/* `sums` has a tile's tokens in a vector for each of `count` rows. */
INLINE void put_tile(const Product *p, Size token, Size first, const __m128 *sums, int count) {
    for (int t = 0; t < TILE_TOKENS && token + t < p->tokens; t++)
        for (int r = 0; r < count && first + r < p->rows; r++)
            put(p, token + t, first + r, sums[r][t]);
}

/* Few tokens. Codes are masked where they lie in a half word, and keep their offset. The inputs
 * make up for both: each is divided by its code's place value, and a sum that cancels the offsets
 * follows the blocks. That leaves three instructions for a vector of weights. */

INLINE void prepare_token(const Product *p, Size token, float *ordered, int bits) {
    Floats *parts = (Floats *)ordered, *offsets = parts + p->blocks * PARTS(bits);
    reorder(p, token, ordered, LANES, bits);
    for (Size block = 0; block < p->blocks; block++) {
        Floats sum = SIMD(setzero_ps)();
        for (int part = 0; part < PARTS(bits); part++, parts++) {
            sum += *parts;
            *parts *= 1.0f / (1 << (part * bits % 16));
        }
        offsets[block] = sum * (float)-(1 << (bits - 1));
    }
}

INLINE __m128 dot_rows(const Product *p, const Row *rows, const float *ordered, int bits) {
    const Floats *parts = (const Floats *)ordered, *offsets = parts + p->blocks * PARTS(bits);
    Floats sums[FEW_ROWS] = {{0}};
    for (Size block = 0; block < p->blocks; block++, parts += PARTS(bits)) {
        prefetch_rows(p, rows, FEW_ROWS, block);
        Words words[FEW_ROWS];
        Floats unscaled[FEW_ROWS];
        for (int r = 0; r < FEW_ROWS; r++)
            words[r] = block_codes(p, rows + r, block), unscaled[r] = offsets[block];
        for (int part = 0; part < PARTS(bits); part++) {
            Words mask = SIMD(set1_epi32)(((1 << bits) - 1) << (part * bits % 16));
            for (int r = 0; r < FEW_ROWS; r++) {
                if (part * bits == 16) words[r] = SIMD(srli_epi32)(words[r], 16);
                Floats codes = SIMD(cvtepi32_ps)(words[r] & mask);
                unscaled[r] = SIMD(fmadd_ps)(codes, parts[part], unscaled[r]);
            }
        }
        for (int r = 0; r < FEW_ROWS; r++)
            sums[r] = SIMD(fmadd_ps)(unscaled[r], block_scales(p, rows + r, block, bits), sums[r]);
    }
    return totals(sums[0], sums[1], sums[2], sums[3]);
}

INLINE void few_tokens(const Product *p, float *scales, int bits) {
    Size length = p->blocks * (BLOCK(bits) + LANES);
#pragma omp for
    for (Size token = 0; token < p->tokens; token++)
        prepare_token(p, token, p->ordered + token * length, bits);
#pragma omp for schedule(guided, TASK_ROWS / FEW_ROWS) nowait
    for (Size first = 0; first < p->rows; first += FEW_ROWS) {
        Row rows[FEW_ROWS];
        open_rows(p, first, FEW_ROWS, scales, rows);
        for (Size token = 0; token < p->tokens; token++) {
            __m128 sums = dot_rows(p, rows, p->ordered + token * length, bits);
            for (int r = 0; r < FEW_ROWS && first + r < p->rows; r++)
                put(p, token, first + r, sums[r]);
        }
    }
}

/* More tokens, in tiles whose vectors alternate in memory. Weights are dequantized exactly. */

INLINE Words signed_codes(const Product *p, const Row *row, Size block, int bits) {
    return block_codes(p, row, block) ^ SIMD(set1_epi8)(bits == 4 ? (char)0x88 : (char)0x80);
}

INLINE Floats part_of(Words codes, int part, int bits) {
#if LANES == 16
    const Floats values = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1);
    if (bits == 4) return _mm512_permutexvar_ps(_mm512_srli_epi32(codes, 4 * part), values);
#endif
    Words top = SIMD(slli_epi32)(codes, 32 - bits * (part + 1));
    return SIMD(cvtepi32_ps)(SIMD(srai_epi32)(top, 32 - bits));
}

INLINE void reorder_tiles(const Product *p, Size token, Size tokens, int bits) {
#pragma omp for
    for (Size tile = 0; tile < tokens; tile += TILE_TOKENS)
        for (int t = 0; t < TILE_TOKENS; t++)
            reorder(p, token + least(tile + t, tokens - 1),
                    p->ordered + tile * p->blocks * BLOCK(bits) + t * LANES, TILE_TOKENS * LANES,
                    bits);
}

/* Some tokens. Each tile dequantizes for itself, in registers, while the next rows arrive. */

INLINE void dot_tile(const Product *p, const Row *rows, Size first, Size token, int bits) {
    const Floats *inputs = (const Floats *)(p->ordered + token * p->blocks * BLOCK(bits));
    Floats tile[SOME_ROWS][TILE_TOKENS] = {{{0}}};
    for (Size block = 0; block < p->blocks; block++) {
        prefetch_rows(p, rows, SOME_ROWS, block);
        Words codes[SOME_ROWS];
        Floats scales[SOME_ROWS];
        for (int r = 0; r < SOME_ROWS; r++) {
            codes[r] = signed_codes(p, rows + r, block, bits);
            scales[r] = block_scales(p, rows + r, block, bits);
        }
#pragma GCC unroll 8
        for (int part = 0; part < PARTS(bits); part++, inputs += TILE_TOKENS)
            for (int r = 0; r < SOME_ROWS; r++) {
                Floats weights = part_of(codes[r], part, bits) * scales[r];
                for (int t = 0; t < TILE_TOKENS; t++)
                    tile[r][t] = SIMD(fmadd_ps)(weights, inputs[t], tile[r][t]);
            }
    }
    __m128 sums[SOME_ROWS];
    for (int r = 0; r < SOME_ROWS; r++)
        sums[r] = totals(tile[r][0], tile[r][1], tile[r][2], tile[r][3]);
    put_tile(p, token, first, sums, SOME_ROWS);
}

INLINE void some_tokens(const Product *p, float *scales, int bits) {
    reorder_tiles(p, 0, p->tokens, bits);
#pragma omp for schedule(guided, TASK_ROWS / SOME_ROWS) nowait
    for (Size first = 0; first < p->rows; first += SOME_ROWS) {
        Row rows[SOME_ROWS];
        open_rows(p, first, SOME_ROWS, scales, rows);
        for (Size token = 0; token < p->tokens; token += TILE_TOKENS)
            dot_tile(p, rows, first, token, bits);
    }
}

/* Many tokens. A panel is dequantized into memory, where the vectors of a tile's rows alternate. */

INLINE void dequantize(const Product *p, const Row *row, Size start, Size stop, Floats *weights,
                       int bits) {
    for (Size block = start; block < stop; block++) {
        __builtin_prefetch(row->codes + PANEL_ROWS * p->row_bytes + block * BLOCK_BYTES, 0, 2);
        Words codes = signed_codes(p, row, block, bits);
        Floats scales = block_scales(p, row, block, bits);
        for (int part = 0; part < PARTS(bits); part++, weights += TILE_ROWS)
            *weights = part_of(codes, part, bits) * scales;
    }
}

INLINE void multiply_panel(const Product *p, Size first, Size token, Size tokens, float *scales,
                           Floats *weights, int bits) {
    Size tiles = units(tokens, TILE_TOKENS), step = PANEL_COLUMNS / BLOCK(bits);
    __m128 sums[MAX_TOKENS / TILE_TOKENS][PANEL_ROWS];
    Row rows[PANEL_ROWS];
    memset(sums, 0, tiles * sizeof *sums);
    open_rows(p, first, PANEL_ROWS, scales, rows);
    for (Size start = 0; start < p->blocks; start += step) {
        Size stop = least(start + step, p->blocks), count = (stop - start) * PARTS(bits);
        for (int r = 0; r < PANEL_ROWS; r++) {
            Size at = (r - r % TILE_ROWS) * count + r % TILE_ROWS;
            dequantize(p, rows + r, start, stop, weights + at, bits);
        }
        for (Size tile = 0; tile < tiles; tile++) {
            Size at = (tile * p->blocks + start) * PARTS(bits) * TILE_TOKENS;
            for (int r = 0; r < PANEL_ROWS; r += TILE_ROWS)
                multiply_tile(weights + r * count, (Floats *)p->ordered + at, count,
                              sums[tile] + r);
        }
    }
    for (Size t = 0; t < tokens; t += TILE_TOKENS)
        put_tile(p, token + t, first, sums[t / TILE_TOKENS], PANEL_ROWS);
}

INLINE void many_tokens(const Product *p, float *scales, Floats *weights, int bits) {
    for (Size token = 0; token < p->tokens; token += MAX_TOKENS) {
        Size tokens = least(MAX_TOKENS, p->tokens - token);
        reorder_tiles(p, token, tokens, bits);
#pragma omp for schedule(guided, TASK_ROWS / PANEL_ROWS)
        for (Size first = 0; first < p->rows; first += PANEL_ROWS)
            multiply_panel(p, first, token, tokens, scales, weights, bits);
    }
}

INLINE void multiply(const Product *p, float *scratch, int bits) {
    float *scales = scratch + PANEL_ROWS * PANEL_COLUMNS;
    if (p->tokens <= FEW_TOKENS) few_tokens(p, scales, bits);
    else if (p->tokens <= SOME_TOKENS) some_tokens(p, scales, bits);
    else many_tokens(p, scales, (Floats *)scratch, bits);
}

/* What each thread of the team runs. Its own copy of `p` can stay in registers. */
VECTOR void take_part(Product p, float *scratch) {
    if (p.bits == 4) multiply(&p, scratch, 4);
    else multiply(&p, scratch, 8);
}

static PyObject *linear(PyObject *self, PyObject *args) {
    Product p;
    Address inputs, codes, scales, outputs;
    int threads, joined = 0;
    if (!PyArg_ParseTuple(args, "KinnKniKiniKi", &inputs, &p.type, &p.tokens, &p.columns, &codes,
                          &p.rows, &p.bits, &scales, &p.scale_type, &p.groups, &p.shift, &outputs,
                          &threads))
        return NULL;
    p.inputs = ADDRESS(inputs), p.codes = ADDRESS(codes), p.scales = ADDRESS(scales);
    p.outputs = ADDRESS(outputs);
    p.row_bytes = units(p.columns * p.bits, 32) * 4, p.blocks = units(p.row_bytes, BLOCK_BYTES);
    for (Size lane = 0; lane < LANES; lane++) p.lane_groups[lane] = lane * PARTS(p.bits) >> p.shift;
    /* All threads or one: a team of another size would make OpenMP rebuild the one torch uses. */
    if (p.tokens * p.rows * p.columns < MIN_SHARED) threads = 1;

    Size held = units(least(p.tokens, MAX_TOKENS), TILE_TOKENS) * TILE_TOKENS;
    Size shared = units(held * p.blocks * BLOCK(p.bits), 16) * 16;
    Size own = units(PANEL_ROWS * (PANEL_COLUMNS + p.groups + SPARE_SCALES), 16) * 16;
    if (!(p.ordered = aligned_alloc(64, (shared + threads * own) * sizeof(float))))
        return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
#pragma omp parallel num_threads(threads)
    take_part(p, p.ordered + shared + own * __atomic_fetch_add(&joined, 1, __ATOMIC_RELAXED));
    Py_END_ALLOW_THREADS
    free(p.ordered);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"linear", linear, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_matmul", NULL, 0, methods};

#if LANES == 16
PyMODINIT_FUNC PyInit__matmul512(void) { return module_if_supported(&definition); }
#else
PyMODINIT_FUNC PyInit__matmul(void) { return module_if_supported(&definition); }
#endif
