/* inputs @ weight.T in float32, for GroupedEncoding weights as they lie in their canonical packing.
 *
 * The inputs are reordered to match the parts of each block, which codes.h describes. One thread
 * sums each output in a fixed order, so results do not depend on the thread count.
 */
#include "grouped_few.h"

/* Many tokens. A panel is dequantized into memory, and multiplied a tile at a time. */

INLINE void dequantize_as(const Product *p, const Decoder *d, const Rows *rows, int r, Size start,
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
        decode(d, codes, block == last, parts, kind);
        for (int part = 0; part < PARTS(kind); part++, weights += TILE_ROWS)
            *weights = SIMD(fmadd_ps)(parts[part], scales, biases);
    }
}

APART void dequantize(const Product *p, const Decoder *restrict d, const Rows *rows, int r,
                      Size start, Size stop, Floats *restrict weights) {
    WITH_KIND(p->weight.kind, dequantize_as(p, d, rows, r, start, stop, weights, kind));
}

INLINE void multiply_panel(const Product *p, const Decoder *d, const Rows *rows, Size first,
                           Size token, Size tokens, Floats *weights) {
    int kind = p->weight.kind;
    Size tiles = units(tokens, TILE_TOKENS), step = PANEL_COLUMNS / BLOCK(kind);
    __m128 sums[MAX_TOKENS / TILE_TOKENS][PANEL_ROWS];
    memset(sums, 0, tiles * sizeof *sums);
    for (Size start = 0; start < p->blocks; start += step) {
        Size stop = least(start + step, p->blocks), count = (stop - start) * PARTS(kind);
        for (int r = 0; r < PANEL_ROWS; r++) {
            Size at = (r - r % TILE_ROWS) * count + r % TILE_ROWS;
            dequantize(p, d, rows, r, start, stop, weights + at);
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

INLINE void many_tokens(const Product *p, const Decoder *d, float *scratch) {
    Size length = p->blocks * BLOCK(p->weight.kind);
    Rows rows = rows_in(&p->weight, PANEL_ROWS, scratch + PANEL_ROWS * PANEL_COLUMNS);
    for (Size token = 0; token < p->tokens; token += MAX_TOKENS) {
        Size tokens = least(MAX_TOKENS, p->tokens - token);
#pragma omp for
        for (Size tile = 0; tile < tokens; tile += TILE_TOKENS)
            for (int t = 0; t < TILE_TOKENS; t++)
                reorder(p, token + least(tile + t, tokens - 1),
                        p->ordered + tile * length + t * LANES, TILE_TOKENS * LANES);
#pragma omp for schedule(guided, TASK_ROWS / PANEL_ROWS)
        for (Size first = 0; first < p->rows; first += PANEL_ROWS) {
            read_rows(&p->weight, p->rows, first, PANEL_ROWS, &rows);
            multiply_panel(p, d, &rows, first, token, tokens, (Floats *)scratch);
        }
    }
}

/* What each thread of the team runs. */
VECTOR void take_part(const Product *p, float *scratch) {
    const Field *codes = p->weight.fields + CODES;
    Decoder decoder;
    make_decoder(&decoder, codes->bits, p->weight.table, codes->count);
    if (p->tokens <= FEW_TOKENS(p->weight.kind)) few_tokens(p, &decoder, scratch);
    else many_tokens(p, &decoder, scratch);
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
    Weight *w = &p.weight;
    if (!(next = open_weight(w, description, addresses))) return NULL;
    p.inputs = ADDRESS(inputs), p.outputs = ADDRESS(outputs), p.order = ADDRESS(next[0]);
    p.blocks = units(w->fields[CODES].count, BLOCK(w->kind));
    /* All threads or one: a team of another size would make OpenMP rebuild the one torch uses. */
    if (p.tokens * p.rows * p.columns < MIN_SHARED) threads = 1;

    int is_few = p.tokens <= FEW_TOKENS(w->kind);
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

#include "grouped_rows.h"

static PyMethodDef methods[] = {
    {"linear", linear, METH_VARARGS, NULL},
    {"dequantize_rows", dequantize_rows, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_grouped", NULL, 0, methods};

#if LANES == 16
PyMODINIT_FUNC PyInit__grouped512(void) { return module_if_supported(&definition); }
#else
PyMODINIT_FUNC PyInit__grouped(void) { return module_if_supported(&definition); }
#endif
