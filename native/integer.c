/* inputs @ weight.T with integer dot products, for 4-bit and 8-bit integers as they lie in the
 * canonical packing of a GroupedEncoding.
 *
 * The inputs are rounded to int8, each token by itself. Rows and groups are whole runs. One
 * thread sums each output in a fixed order, so results do not depend on the thread count.
 */
#include "integer_weight.h"

#include "integer_few.h"
#include "integer_many.h"

INLINE void multiply(const Product *p, Sheet *sheet, int bits, int biased) {
    float *values = (float *)(sheet + 1);
    Rows rows = rows_in(&p->weight, SHEET_ROWS, values + p->spans * SPAN);
    if (p->tokens <= FEW_TOKENS) few_tokens(p, values, &rows, bits, biased);
    else many_tokens(p, values, &rows, sheet, bits, biased);
}

/* What each thread of the team runs. Its own copy of `p` can stay in registers. */
VECTOR void take_part(Product p, void *scratch) {
    if (p.bits == 4) p.is_biased ? multiply(&p, scratch, 4, 1) : multiply(&p, scratch, 4, 0);
    else p.is_biased ? multiply(&p, scratch, 8, 1) : multiply(&p, scratch, 8, 0);
}

static Size aligned(Size bytes) { return units(bytes, 64) * 64; }

/* It takes the arguments of grouped.c's, without act-order's tables. */
static PyObject *linear(PyObject *self, PyObject *args) {
    Product p;
    Address inputs, outputs, at[FIELDS] = {0};
    PyObject *description;
    int threads, joined = 0;
    if (!PyArg_ParseTuple(args, "O!KinnnKi|KKKKKK", &PyBytes_Type, &description, &inputs, &p.type,
                          &p.tokens, &p.columns, &p.rows, &outputs, &threads, at, at + 1, at + 2,
                          at + 3, at + 4, at + 5) ||
        !open_weight(&p.weight, description, at))
        return NULL;
    const Weight *w = &p.weight;
    p.inputs = ADDRESS(inputs), p.outputs = ADDRESS(outputs);
    p.bits = w->fields[CODES].bits, p.spans = units(p.columns, SPAN);
    p.is_biased = has_biases(w) || w->centre != 1 << (p.bits - 1);
    if (!IS_INTEGER(w->kind) || p.bits % 4 || p.columns % RUN ||
        (w->group_units | w->first_unit) % (RUN / UNIT))
        return PyErr_Format(PyExc_RuntimeError, "The integer kernel does not take this weight.");
    /* All threads or one: a team of another size would make OpenMP rebuild the one torch uses. */
    if (p.tokens * p.rows * p.columns < MIN_SHARED) threads = 1;

    _Static_assert(FEW_TOKENS * sizeof(Span) <= SPAN_RUNS * sizeof(TileRun), "they share a tile");
    Size tiles = units(least(p.tokens, MAX_TOKENS), TILE_TOKENS);
    Size rounded = aligned(tiles * p.spans * SPAN_RUNS * sizeof(TileRun));
    Size outliers = aligned(tiles * TILE_TOKENS * outlier_slots(p.columns) * sizeof(Outlier));
    Size shared = rounded + outliers + aligned(p.spans * sizeof(Groups));
    Size own = aligned(sizeof(Sheet) + (p.spans * SPAN + rows_size(w, SHEET_ROWS)) * sizeof(float));
    char *memory = aligned_alloc(64, shared + threads * own);
    if (!memory) return PyErr_NoMemory();
    p.rounded = memory, p.outliers = (Outlier *)(memory + rounded);
    p.groups = (Groups *)(memory + rounded + outliers);
    Py_BEGIN_ALLOW_THREADS
    find_span_groups(&p);
#pragma omp parallel num_threads(threads)
    take_part(p, memory + shared + own * __atomic_fetch_add(&joined, 1, __ATOMIC_RELAXED));
    Py_END_ALLOW_THREADS
    free(memory);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"linear", linear, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_integer", NULL, 0, methods};

PyMODINIT_FUNC PyInit__integer(void) { return module_if_supported(&definition); }
