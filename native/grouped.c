/* inputs @ weight.T in float32, for GroupedEncoding weights as they lie in their canonical packing.
 *
 * The inputs are reordered to match the parts of each block, which codes.h describes. One thread
 * sums each output in a fixed order, so results do not depend on the thread count.
 */
#include "grouped_weight.h"

#define FEW_TOKENS 2
#define FEW_ROWS 4 /* Rows that share the loads of one token. */

typedef struct {
    Weight weight;
    const char *inputs;
    char *outputs;
    Size tokens, rows, columns, blocks;
    int type;
    const int32_t *order; /* For act-order, the input of each stored column. Padding has none. */
    Groups *groups;
    float *ordered;
} Product;

/* One token's inputs as floats, a part to a vector, with `step` floats between vectors. */
INLINE void reorder(const Product *p, Size token, float *ordered, Size step, int kind) {
    const char *inputs = p->inputs + token * p->columns * width(p->type);
    Size stored = p->weight.fields[CODES].count;
    for (Size first = 0; first < stored; first += BLOCK(kind)) {
        float values[LANES * MAX_PARTS];
        if (!p->order && first + BLOCK(kind) <= stored)
            for (int at = 0; at < BLOCK(kind); at += 8)
                _mm256_storeu_ps(values + at, load8(inputs, first + at, p->type));
        else
            for (Size at = first; at < first + BLOCK(kind); at++) {
                Size column = at >= stored ? -1 : p->order ? p->order[at] : at;
                int is_input = column >= 0 && column < p->columns;
                values[at - first] = is_input ? load1(inputs, column, p->type) : 0;
            }
        for (int part = 0; part < PARTS(kind); part++, ordered += step)
            for (int word = 0; word < LANES; word++)
                ordered[word] = values[word * PARTS(kind) + part];
    }
}

/* Few tokens. No weight is dequantized: codes are multiplied as they are decoded, and each block's
 * sum is scaled. A token has its parts, divided by their place values, then a vector for each block
 * that takes the centre away, and then the sum of each group's inputs, which the biases multiply. */

static inline Size token_size(const Product *p) {
    return p->blocks * (BLOCK(p->weight.kind) + LANES) + numbers_size(&p->weight, 1);
}

INLINE void prepare_token(const Product *p, const Decoder *d, Size token, int kind) {
    Floats *parts = (Floats *)(p->ordered + token * token_size(p));
    Floats *offsets = parts + p->blocks * PARTS(kind);
    float *group_sums = (float *)(offsets + p->blocks);
    reorder(p, token, (float *)parts, LANES, kind);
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

INLINE __m128 dot_rows(const Product *p, const Decoder *d, const Rows *rows, Size token, int kind) {
    const Floats *inputs = (const Floats *)(p->ordered + token * token_size(p));
    const Floats *offsets = inputs + p->blocks * PARTS(kind);
    Size row_bytes = p->weight.fields[CODES].row_bytes, groups = groups_of(&p->weight);
    Size step = BLOCK(kind) / 8 * (PARTS(kind) == 8 ? 4 : d->bits);
    const char *codes = rows->codes, *ahead = codes + FEW_ROWS * row_bytes;
    Floats sums[FEW_ROWS] = {{0}};
    for (Size block = 0; block < p->blocks; block++, inputs += PARTS(kind), codes += step) {
        /* The processor does not foresee such short streams as the next rows. */
        for (int line = 0; line < FEW_ROWS * LANES * 4; line += 64)
            __builtin_prefetch(ahead + line);
        ahead += FEW_ROWS * step;
#pragma GCC unroll 4
        for (int r = 0; r < FEW_ROWS; r++) {
            Floats parts[MAX_PARTS], unscaled = offsets[block];
            decode(d, codes + r * row_bytes, block == p->blocks - 1, parts, 1, kind);
            for (int part = 0; part < PARTS(kind); part++)
                unscaled = SIMD(fmadd_ps)(parts[part], inputs[part], unscaled);
            Floats scales = spread(rows->scales + r * groups, p->groups + block);
            sums[r] = SIMD(fmadd_ps)(unscaled, scales, sums[r]);
        }
    }
    if (has_biases(&p->weight)) dot_biases(rows, groups, offsets + p->blocks, sums);
    return totals(sums[0], sums[1], sums[2], sums[3]);
}

INLINE void few_tokens(const Product *p, const Decoder *d, float *scratch, int kind) {
    Rows rows = rows_in(&p->weight, FEW_ROWS, scratch);
#pragma omp for
    for (Size token = 0; token < p->tokens; token++) prepare_token(p, d, token, kind);
#pragma omp for schedule(guided, TASK_ROWS / FEW_ROWS) nowait
    for (Size first = 0; first < p->rows; first += FEW_ROWS) {
        read_rows(&p->weight, p->rows, first, FEW_ROWS, &rows);
        for (Size token = 0; token < p->tokens; token++) {
            __m128 sums = dot_rows(p, d, &rows, token, kind);
            for (int r = 0; r < FEW_ROWS && first + r < p->rows; r++)
                store1(p->outputs, token * p->rows + first + r, p->type, sums[r]);
        }
    }
}

/* Many tokens. A panel is dequantized into memory, and multiplied a tile at a time. */

INLINE void dequantize(const Product *p, const Decoder *d, const Rows *rows, int r, Size start,
                       Size stop, Floats *weights, int kind) {
    Size row_bytes = p->weight.fields[CODES].row_bytes, first = r * groups_of(&p->weight);
    Size step = BLOCK(kind) / 8 * d->bits, last = p->blocks - 1;
    const char *codes = rows->codes + r * row_bytes + start * step;
    const float *row_scales = rows->scales + first;
    const float *row_biases = has_biases(&p->weight) ? rows->biases + first : NULL;
    const Groups *groups = p->groups + start;
    Floats centre = SIMD(set1_ps)(p->weight.centre);
    for (Size block = start; block < stop; block++, codes += step, groups++) {
        __builtin_prefetch(codes + PANEL_ROWS * row_bytes, 0, 2);
        Floats parts[MAX_PARTS], scales = spread(row_scales, groups), biases = SIMD(setzero_ps)();
        if (row_biases) biases = spread(row_biases, groups);
        biases = SIMD(fnmadd_ps)(centre, scales, biases);
        if (kind == E4M3_CODES) scales *= E4M3_FACTOR;
        decode(d, codes, block == last, parts, 0, kind);
        for (int part = 0; part < PARTS(kind); part++, weights += TILE_ROWS)
            *weights = SIMD(fmadd_ps)(parts[part], scales, biases);
    }
}

INLINE void multiply_panel(const Product *p, const Decoder *d, const Rows *rows, Size first,
                           Size token, Size tokens, Floats *weights, int kind) {
    Size tiles = units(tokens, TILE_TOKENS), step = PANEL_COLUMNS / BLOCK(kind);
    __m128 sums[MAX_TOKENS / TILE_TOKENS][PANEL_ROWS];
    memset(sums, 0, tiles * sizeof *sums);
    for (Size start = 0; start < p->blocks; start += step) {
        Size stop = least(start + step, p->blocks), count = (stop - start) * PARTS(kind);
        for (int r = 0; r < PANEL_ROWS; r++) {
            Size at = (r - r % TILE_ROWS) * count + r % TILE_ROWS;
            dequantize(p, d, rows, r, start, stop, weights + at, kind);
        }
        for (Size tile = 0; tile < tiles; tile++) {
            Size at = (tile * p->blocks + start) * PARTS(kind) * TILE_TOKENS;
            for (int r = 0; r < PANEL_ROWS; r += TILE_ROWS)
                multiply_tile(weights + r * count, (Floats *)p->ordered + at, count,
                              sums[tile] + r);
        }
    }
    for (Size t = 0; t < tokens; t++)
        for (int r = 0; r < PANEL_ROWS && first + r < p->rows; r++)
            store1(p->outputs, (token + t) * p->rows + first + r, p->type,
                   sums[t / TILE_TOKENS][r][t % TILE_TOKENS]);
}

INLINE void many_tokens(const Product *p, const Decoder *d, float *scratch, int kind) {
    Rows rows = rows_in(&p->weight, PANEL_ROWS, scratch + PANEL_ROWS * PANEL_COLUMNS);
    for (Size token = 0; token < p->tokens; token += MAX_TOKENS) {
        Size tokens = least(MAX_TOKENS, p->tokens - token);
#pragma omp for
        for (Size tile = 0; tile < tokens; tile += TILE_TOKENS)
            for (int t = 0; t < TILE_TOKENS; t++)
                reorder(p, token + least(tile + t, tokens - 1),
                        p->ordered + tile * p->blocks * BLOCK(kind) + t * LANES, TILE_TOKENS * LANES,
                        kind);
#pragma omp for schedule(guided, TASK_ROWS / PANEL_ROWS)
        for (Size first = 0; first < p->rows; first += PANEL_ROWS) {
            read_rows(&p->weight, p->rows, first, PANEL_ROWS, &rows);
            multiply_panel(p, d, &rows, first, token, tokens, (Floats *)scratch, kind);
        }
    }
}

/* What each thread of the team runs. */
VECTOR void take_part(const Product *p, float *scratch) {
    const Field *codes = p->weight.fields + CODES;
    Decoder decoder;
    make_decoder(&decoder, codes->bits, p->weight.table, codes->count);
#define AS(kind) \
    case kind: \
        if (p->tokens <= FEW_TOKENS) few_tokens(p, &decoder, scratch, kind); \
        else many_tokens(p, &decoder, scratch, kind); \
        break
    switch (p->weight.kind) {
        AS(EVEN_WIDTH); AS(ODD_WIDTH); AS(NIBBLES); AS(TABLE); AS(SHORT_TABLE);
        AS(E4M3_CODES); AS(E5M2_CODES);
    }
#undef AS
}

/* The addresses are those of the fields that there are, and then act-order's two tables. */
static PyObject *linear(PyObject *self, PyObject *args) {
    Product p;
    Address inputs, outputs, addresses[FIELDS + 2] = {0}, *next = addresses;
    PyObject *description;
    int threads, joined = 0;
    if (!PyArg_ParseTuple(args, "O!KinnnKi|KKKKKKKK", &PyBytes_Type, &description, &inputs, &p.type,
                          &p.tokens, &p.columns, &p.rows, &outputs, &threads, next, next + 1,
                          next + 2, next + 3, next + 4, next + 5, next + 6, next + 7))
        return NULL;
    if (PyBytes_Size(description) != sizeof p.weight)
        return PyErr_Format(PyExc_RuntimeError, "Loadstone's native code must be built again.");
    Weight *w = memcpy(&p.weight, PyBytes_AsString(description), sizeof p.weight);
    for (Field *field = w->fields; field < w->fields + FIELDS; field++)
        if (field->count) field->data = ADDRESS(*next++);
    p.inputs = ADDRESS(inputs), p.outputs = ADDRESS(outputs), p.order = ADDRESS(next[0]);
    p.blocks = units(w->fields[CODES].count, BLOCK(w->kind));
    /* All threads or one: a team of another size would make OpenMP rebuild the one torch uses. */
    if (p.tokens * p.rows * p.columns < MIN_SHARED) threads = 1;

    int is_few = p.tokens <= FEW_TOKENS;
    Size held = units(least(p.tokens, MAX_TOKENS), TILE_TOKENS) * TILE_TOKENS;
    Size ordered = is_few ? p.tokens * token_size(&p) : held * p.blocks * BLOCK(w->kind);
    Size shared = units(ordered + p.blocks * sizeof(Groups) / sizeof(float), 16) * 16;
    Size own = is_few ? rows_size(w, FEW_ROWS)
                      : rows_size(w, PANEL_ROWS) + PANEL_ROWS * PANEL_COLUMNS;
    if (!(p.ordered = aligned_alloc(64, (shared + threads * own) * sizeof(float))))
        return PyErr_NoMemory();
    p.groups = (Groups *)(p.ordered + ordered);
    Py_BEGIN_ALLOW_THREADS
    find_groups(w, ADDRESS(next[1]), p.blocks, p.groups);
#pragma omp parallel num_threads(threads)
    take_part(&p, p.ordered + shared + own * __atomic_fetch_add(&joined, 1, __ATOMIC_RELAXED));
    Py_END_ALLOW_THREADS
    free(p.ordered);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"linear", linear, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_grouped", NULL, 0, methods};

#if LANES == 16
PyMODINIT_FUNC PyInit__grouped512(void) { return module_if_supported(&definition); }
#else
PyMODINIT_FUNC PyInit__grouped(void) { return module_if_supported(&definition); }
#endif
