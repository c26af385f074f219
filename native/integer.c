/* inputs @ weight.T with integer dot products, for integers and tables of them as they lie in the
 * canonical packing of a GroupedEncoding.
 *
 * The inputs are rounded to int8, each token by itself. Rows and groups are whole units. One
 * thread sums each output in a fixed order, so results do not depend on the thread count.
 */
#include "integer_weight.h"

#include "integer_few.h"
#include "integer_many.h"

/* The matrices of a stack lie one after another, and so do their tokens. */
typedef struct {
    const int64_t *ends;
    Size count;
} Stack;

/* What each thread of the team runs. Tokens that belong to no matrix give zeros. */
VECTOR void take_part(Product p, Stack stack, void *scratch) {
    Sheet *sheet = scratch;
    float *values = (float *)(sheet + 1);
    Rows rows = rows_in(&p.weight, SHEET_ROWS, values + p.spans * SPAN);
    Size done = 0, all = p.tokens;
    for (Size matrix = 0; matrix < stack.count; matrix++) {
        if ((p.tokens = least(stack.ends[matrix], all)) > done) {
            p.tokens -= done;
            if (done) { /* The last matrix's inputs may still be in use. */
#pragma omp barrier
            }
            if (p.tokens <= FEW_TOKENS) few_tokens(&p, values, &rows);
            else many_tokens(&p, values, &rows, sheet);
            p.inputs += p.tokens * p.input_columns * width(p.type);
            p.outputs += p.tokens * p.rows * width(p.type);
            done += p.tokens;
        }
        for (Field *field = p.weight.fields; field < p.weight.fields + FIELDS; field++)
            if (field->count) field->data += p.rows * field->row_bytes;
    }
    if (done < all) {
#pragma omp single nowait
        memset(p.outputs, 0, (all - done) * p.rows * width(p.type));
    }
}

static Size aligned(Size bytes) { return units(bytes, 64) * 64; }

static PyObject *multiply(Product *p, Stack stack, int threads) {
    const Weight *w = &p->weight;
    p->columns = w->fields[CODES].count, p->spans = units(p->columns, SPAN);
    if (!open_codes(&p->codes, w) || p->columns % UNIT)
        return PyErr_Format(PyExc_RuntimeError, "The integer kernel does not take this weight.");
    p->shift = (IS_INTEGER(w->kind) ? p->codes.middle : 0) - w->centre;
    p->is_biased = has_biases(w) || p->shift, p->pieces = count_pieces(p);
    /* All threads or one: a team of another size would make OpenMP rebuild the one torch uses. */
    if (p->tokens * p->rows * p->columns < MIN_SHARED) threads = 1;

    _Static_assert(FEW_TOKENS * sizeof(Span) <= SPAN_RUNS * sizeof(TileRun), "they share a tile");
    Size tiles = units(least(p->tokens, MAX_TOKENS), TILE_TOKENS);
    Size rounded = aligned(tiles * p->spans * SPAN_RUNS * sizeof(TileRun));
    Size outliers = aligned(tiles * TILE_TOKENS * outlier_slots(p->columns) * sizeof(Outlier));
    Size shared = rounded + outliers + aligned(p->spans * p->pieces * sizeof(Groups));
    Size floats = p->spans * SPAN + rows_size(w, SHEET_ROWS);
    Size own = aligned(sizeof(Sheet) + floats * sizeof(float));
    char *memory = aligned_alloc(64, shared + threads * own);
    if (!memory) return PyErr_NoMemory();
    p->rounded = memory, p->outliers = (Outlier *)(memory + rounded);
    p->groups = (Groups *)(memory + rounded + outliers);
    int joined = 0;
    Py_BEGIN_ALLOW_THREADS
    find_piece_groups(p);
#pragma omp parallel num_threads(threads)
    take_part(*p, stack, memory + shared + own * __atomic_fetch_add(&joined, 1, __ATOMIC_RELAXED));
    Py_END_ALLOW_THREADS
    free(memory);
    Py_RETURN_NONE;
}

/* It takes the arguments of grouped.c's. */
static PyObject *linear(PyObject *self, PyObject *args) {
    Product p;
    Address inputs, outputs, at[FIELDS + 2] = {0}, *tables;
    PyObject *description;
    int threads;
    if (!PyArg_ParseTuple(args, "O!KinnnKi|KKKKKKKK", &PyBytes_Type, &description, &inputs, &p.type,
                          &p.tokens, &p.input_columns, &p.rows, &outputs, &threads, at, at + 1,
                          at + 2, at + 3, at + 4, at + 5, at + 6, at + 7) ||
        !(tables = open_weight(&p.weight, description, at)))
        return NULL;
    p.inputs = ADDRESS(inputs), p.outputs = ADDRESS(outputs);
    p.order = ADDRESS(tables[0]), p.unit_groups = ADDRESS(tables[1]);
    int64_t end = p.tokens;
    return multiply(&p, (Stack){&end, 1}, threads);
}

/* It takes a stack's ends and their count, and then those arguments without act-order's tables. */
static PyObject *stacked_linear(PyObject *self, PyObject *args) {
    Product p = {0};
    Address ends, inputs, outputs, at[FIELDS] = {0};
    PyObject *description;
    Size count;
    int threads;
    if (!PyArg_ParseTuple(args, "KnO!KinnnKi|KKKKKK", &ends, &count, &PyBytes_Type, &description,
                          &inputs, &p.type, &p.tokens, &p.input_columns, &p.rows, &outputs,
                          &threads, at, at + 1, at + 2, at + 3, at + 4, at + 5) ||
        !open_weight(&p.weight, description, at))
        return NULL;
    p.inputs = ADDRESS(inputs), p.outputs = ADDRESS(outputs);
    return multiply(&p, (Stack){ADDRESS(ends), count}, threads);
}

static PyMethodDef methods[] = {
    {"linear", linear, METH_VARARGS, NULL},
    {"stacked_linear", stacked_linear, METH_VARARGS, NULL},
    {NULL},
};

#if VNNI == 512
#define NAME "_integer512"
#define INIT PyInit__integer512
#elif VNNI
#define NAME "_integer_vnni"
#define INIT PyInit__integer_vnni
#else
#define NAME "_integer"
#define INIT PyInit__integer
#endif

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, NAME, NULL, 0, methods};

PyMODINIT_FUNC INIT(void) {
    if (VNNI && !HAS_VNNI()) return PyErr_Format(PyExc_ImportError, "this processor lacks VNNI");
    return module_if_supported(&definition);
}
