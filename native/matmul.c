/* inputs @ weight.T in float32, for SymmetricInt weights as they lie in their canonical packing.
 *
 * A vector holds eight words of a row, which make a *block* of columns. The codes at one position
 * of each word make a *part*, and one mask or two shifts take it out. A part's columns are not
 * neighbours, so the inputs are reordered to match, which costs far less than reordering weights.
 *
 * One thread sums each output in a fixed order, so results do not depend on the thread count.
 */
#include "vectors.h"

#define PARTS(bits) (32 / (bits))
#define BLOCK(bits) (8 * PARTS(bits))

#define FEW_TOKENS 3  /* Up to here, unpacking again for each token beats storing the floats. */
#define FEW_ROWS 4    /* Rows that share the loads of one token. */
#define TILE_ROWS 3   /* A tile's twelve sums, its weights and one input fill the registers. */
#define TILE_TOKENS 4
#define PANEL_ROWS 12 /* A panel is dequantized at once, and stays in cache for all tokens. */
#define PANEL_COLUMNS 512
#define MAX_TOKENS 128       /* Reordered at once. */
#define TASK_ROWS 96         /* What a thread takes at a time. */
#define MIN_SHARED (1 << 18) /* Fewer multiplications are not worth waking a thread for. */

/* Few tokens, each a quarter longer for its offsets, use the memory of one tile of tokens. */
_Static_assert(FEW_TOKENS * 5 <= TILE_TOKENS * 4, "too many tokens for the reordered inputs");

typedef struct {
    const char *inputs, *codes, *scales;
    char *outputs;
    Size tokens, rows, columns, groups;
    int type, scale_type, bits;
    int shift; /* Column c has the scale c >> shift. */
    Size row_bytes, blocks;
    float *ordered;
} Product;

/* A row with its scales as floats. Its last block is a copy, so that no load passes its end. */
typedef struct {
    const char *codes;
    float *scales;
    char last[32];
} Row;

/* Rows past the end repeat the last one, and their outputs are dropped. */
INLINE void open_row(const Product *p, Size index, float *scales, Row *row) {
    index = least(index, p->rows - 1);
    row->codes = p->codes + index * p->row_bytes;
    row->scales = scales;
    const char *stored = p->scales + index * p->groups * width(p->scale_type);
    Size at = 0, whole = (p->blocks - 1) * 32;
    for (; at + 8 <= p->groups; at += 8) {
        __builtin_prefetch(stored + (PANEL_ROWS * p->groups + at) * width(p->scale_type));
        _mm256_storeu_ps(scales + at, load8(stored, at, p->scale_type));
    }
    for (; at < p->groups; at++) scales[at] = load1(stored, at, p->scale_type);
    scales[at] = 0;
    if (p->row_bytes % 32) memcpy(memset(row->last, 0, 32), row->codes + whole, p->row_bytes % 32);
}

INLINE __m256i block_codes(const Product *p, const Row *row, Size block) {
    return load_bytes(block < p->row_bytes >> 5 ? row->codes + block * 32 : row->last);
}

INLINE __m256 block_scales(const Product *p, const Row *row, Size block, int bits) {
    Size column = block * BLOCK(bits);
    __m256 first = _mm256_set1_ps(row->scales[column >> p->shift]);
    if (bits == 8) return first;
    return _mm256_blend_ps(first, _mm256_set1_ps(row->scales[(column + 32) >> p->shift]), 0xF0);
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
            for (int word = 0; word < 8; word++) ordered[word] = values[word * PARTS(bits) + part];
    }
}

INLINE void put(const Product *p, Size token, Size first, const float *sums, Size count) {
    for (Size i = 0; i < least(count, p->rows - first); i++) {
        Size at = token * p->rows + first + i;
        if (p->type == FLOAT32) ((float *)p->outputs)[at] = sums[i];
        else if (p->type == FLOAT16) ((uint16_t *)p->outputs)[at] = _cvtss_sh(sums[i], 0);
        else ((uint16_t *)p->outputs)[at] = sums[i] == sums[i] ? to_bfloat16(sums[i]) : 0x7FC0;
    }
}

INLINE __m128 totals(__m256 a, __m256 b, __m256 c, __m256 d) {
    __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

/* Few tokens. Codes are masked where they lie in a half word, and keep their offset. The inputs
 * make up for both: each is divided by its code's place value, and a sum that cancels the offsets
 * follows the blocks. That leaves three instructions for eight weights. */

INLINE void prepare_token(const Product *p, Size token, float *ordered, int bits) {
    __m256 *parts = (__m256 *)ordered, *offsets = parts + p->blocks * PARTS(bits);
    reorder(p, token, ordered, 8, bits);
    for (Size block = 0; block < p->blocks; block++) {
        __m256 sum = _mm256_setzero_ps();
        for (int part = 0; part < PARTS(bits); part++, parts++) {
            sum += *parts;
            *parts *= 1.0f / (1 << (part * bits % 16));
        }
        offsets[block] = sum * (float)-(1 << (bits - 1));
    }
}

INLINE __m128 dot_rows(const Product *p, const Row *rows, const float *ordered, int bits) {
    const __m256 *parts = (const __m256 *)ordered, *offsets = parts + p->blocks * PARTS(bits);
    const char *ahead = rows[0].codes + FEW_ROWS * p->row_bytes;
    __m256 sums[FEW_ROWS] = {{0}};
    for (Size block = 0; block < p->blocks; block++, parts += PARTS(bits)) {
        /* The processor does not foresee streams as short as rows. */
        __builtin_prefetch(ahead + block * 128);
        __builtin_prefetch(ahead + block * 128 + 64);
        __m256i words[FEW_ROWS];
        __m256 unscaled[FEW_ROWS];
        for (int r = 0; r < FEW_ROWS; r++)
            words[r] = block_codes(p, rows + r, block), unscaled[r] = offsets[block];
        for (int part = 0; part < PARTS(bits); part++) {
            __m256i mask = _mm256_set1_epi32(((1 << bits) - 1) << (part * bits % 16));
            for (int r = 0; r < FEW_ROWS; r++) {
                if (part * bits == 16) words[r] = _mm256_srli_epi32(words[r], 16);
                __m256 codes = _mm256_cvtepi32_ps(words[r] & mask);
                unscaled[r] = _mm256_fmadd_ps(codes, parts[part], unscaled[r]);
            }
        }
        for (int r = 0; r < FEW_ROWS; r++)
            sums[r] = _mm256_fmadd_ps(unscaled[r], block_scales(p, rows + r, block, bits), sums[r]);
    }
    return totals(sums[0], sums[1], sums[2], sums[3]);
}

INLINE void few_tokens(const Product *p, float *scales, int bits) {
    Size length = p->blocks * (BLOCK(bits) + 8);
#pragma omp for
    for (Size token = 0; token < p->tokens; token++)
        prepare_token(p, token, p->ordered + token * length, bits);
#pragma omp for schedule(guided, TASK_ROWS / FEW_ROWS) nowait
    for (Size first = 0; first < p->rows; first += FEW_ROWS) {
        Row rows[FEW_ROWS];
        float sums[FEW_ROWS];
        for (int r = 0; r < FEW_ROWS; r++)
            open_row(p, first + r, scales + r * (p->groups + 1), rows + r);
        for (Size token = 0; token < p->tokens; token++) {
            _mm_storeu_ps(sums, dot_rows(p, rows, p->ordered + token * length, bits));
            put(p, token, first, sums, FEW_ROWS);
        }
    }
}

/* Many tokens. The vectors of a tile's rows alternate in memory, as do those of its tokens. */

INLINE void dequantize(const Product *p, const Row *row, Size start, Size stop, __m256 *weights,
                       int bits) {
    __m256i signs = _mm256_set1_epi8(bits == 4 ? (char)0x88 : (char)0x80);
    for (Size block = start; block < stop; block++) {
        __builtin_prefetch(row->codes + PANEL_ROWS * p->row_bytes + block * 32, 0, 2);
        __m256i words = block_codes(p, row, block) ^ signs;
        __m256 scales = block_scales(p, row, block, bits);
        for (int part = 0; part < PARTS(bits); part++, weights += TILE_ROWS) {
            __m256i top = _mm256_slli_epi32(words, 32 - bits * (part + 1));
            *weights = _mm256_cvtepi32_ps(_mm256_srai_epi32(top, 32 - bits)) * scales;
        }
    }
}

/* Adds to `sums`, which has the four tokens of each row in a vector. */
VECTOR __attribute__((noinline)) void multiply_tile(const __m256 *weights, const __m256 *inputs,
                                                    Size count, __m128 *sums) {
    __m256 tile[TILE_ROWS][TILE_TOKENS] = {{{0}}};
    do {
        for (int t = 0; t < TILE_TOKENS; t++) {
            __m256 input = inputs[t];
            __asm__("" : "+x"(input)); /* Or the compiler loads it again for each row. */
            for (int r = 0; r < TILE_ROWS; r++)
                tile[r][t] = _mm256_fmadd_ps(weights[r], input, tile[r][t]);
        }
        weights += TILE_ROWS, inputs += TILE_TOKENS;
    } while (--count);
    for (int r = 0; r < TILE_ROWS; r++)
        sums[r] += totals(tile[r][0], tile[r][1], tile[r][2], tile[r][3]);
}

INLINE void multiply_panel(const Product *p, Size first, Size token, Size tokens, float *scales,
                           __m256 *weights, int bits) {
    Size tiles = units(tokens, TILE_TOKENS), step = PANEL_COLUMNS / BLOCK(bits);
    __m128 sums[MAX_TOKENS / TILE_TOKENS][PANEL_ROWS];
    Row rows[PANEL_ROWS];
    memset(sums, 0, tiles * sizeof *sums);
    for (int r = 0; r < PANEL_ROWS; r++)
        open_row(p, first + r, scales + r * (p->groups + 1), rows + r);
    for (Size start = 0; start < p->blocks; start += step) {
        Size stop = least(start + step, p->blocks), count = (stop - start) * PARTS(bits);
        for (int r = 0; r < PANEL_ROWS; r++) {
            Size at = (r - r % TILE_ROWS) * count + r % TILE_ROWS;
            dequantize(p, rows + r, start, stop, weights + at, bits);
        }
        for (Size tile = 0; tile < tiles; tile++) {
            Size at = (tile * p->blocks + start) * PARTS(bits) * TILE_TOKENS;
            for (int r = 0; r < PANEL_ROWS; r += TILE_ROWS)
                multiply_tile(weights + r * count, (__m256 *)p->ordered + at, count, sums[tile] + r);
        }
    }
    for (Size t = 0; t < tokens; t++) {
        float outputs[PANEL_ROWS];
        for (int r = 0; r < PANEL_ROWS; r++) outputs[r] = sums[t / TILE_TOKENS][r][t % TILE_TOKENS];
        put(p, token + t, first, outputs, PANEL_ROWS);
    }
}

INLINE void many_tokens(const Product *p, float *scales, __m256 *weights, int bits) {
    for (Size token = 0; token < p->tokens; token += MAX_TOKENS) {
        Size tokens = least(MAX_TOKENS, p->tokens - token);
#pragma omp for
        for (Size tile = 0; tile < tokens; tile += TILE_TOKENS)
            for (int t = 0; t < TILE_TOKENS; t++)
                reorder(p, token + least(tile + t, tokens - 1),
                        p->ordered + tile * p->blocks * BLOCK(bits) + t * 8, TILE_TOKENS * 8, bits);
#pragma omp for schedule(guided, TASK_ROWS / PANEL_ROWS)
        for (Size first = 0; first < p->rows; first += PANEL_ROWS)
            multiply_panel(p, first, token, tokens, scales, weights, bits);
    }
}

/* What each thread of the team runs. Its own copy of `p` can stay in registers. */
VECTOR void take_part(Product p, float *scratch) {
    float *scales = scratch + PANEL_ROWS * PANEL_COLUMNS;
    if (p.tokens <= FEW_TOKENS && p.bits == 4) few_tokens(&p, scales, 4);
    else if (p.tokens <= FEW_TOKENS) few_tokens(&p, scales, 8);
    else if (p.bits == 4) many_tokens(&p, scales, (__m256 *)scratch, 4);
    else many_tokens(&p, scales, (__m256 *)scratch, 8);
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
    p.row_bytes = units(p.columns * p.bits, 32) * 4, p.blocks = units(p.row_bytes, 32);
    /* All threads or one: a team of another size would make OpenMP rebuild the one torch uses. */
    if (p.tokens * p.rows * p.columns < MIN_SHARED) threads = 1;

    Size held = units(least(p.tokens, MAX_TOKENS), TILE_TOKENS) * TILE_TOKENS;
    Size shared = units(held * p.blocks * BLOCK(p.bits), 16) * 16;
    Size own = units(PANEL_ROWS * (PANEL_COLUMNS + p.groups + 1), 16) * 16;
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

PyMODINIT_FUNC PyInit__matmul(void) { return module_if_supported(&definition); }
