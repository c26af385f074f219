/* inputs @ weight.T for a few tokens and a dense weight of 16-bit floats, such as a model's head.
 *
 * Memory sets the pace, and a core reads several distant streams faster than one. One thread sums
 * each output in a fixed order, so results do not depend on the thread count.
 */
#include "lanes.h"

#define STREAMS 4
#define STEP 32 /* The columns in a cache line. */
#define AHEAD_BYTES 512
#define TASK_ROWS 256 /* Of each stream. */

typedef struct {
    const float *inputs;
    const uint16_t *weight;
    void *outputs;
    Size tokens, rows, columns;
} Product;

/* Row `first` of each stream. The last streams may pass the end, and repeat the last row. */
INLINE void multiply_rows(const Product *p, Size first, Size token, int type) {
    const float *inputs = p->inputs + token * p->columns;
    Size rows[STREAMS];
    Floats sums[STREAMS][2] = {{{0}}};
    for (int s = 0; s < STREAMS; s++)
        rows[s] = least(first + s * units(p->rows, STREAMS), p->rows - 1);
    for (Size at = 0; at < p->columns; at += STEP)
        for (int s = 0; s < STREAMS; s++) {
            const uint16_t *line = p->weight + rows[s] * p->columns + at;
            __builtin_prefetch((const char *)line + AHEAD_BYTES, 0, 0);
            for (int n = 0; n < STEP; n += 8)
                sums[s][n / 8 % 2] = _mm256_fmadd_ps(
                    load8(line, n, type), _mm256_loadu_ps(inputs + at + n), sums[s][n / 8 % 2]);
        }
    __m128 four = totals(sums[0][0] + sums[0][1], sums[1][0] + sums[1][1],
                         sums[2][0] + sums[2][1], sums[3][0] + sums[3][1]);
    for (int s = 0; s < STREAMS; s++)
        if (rows[s] == first + s * units(p->rows, STREAMS))
            store1(p->outputs, token * p->rows + rows[s], type, four[s]);
}

VECTOR void multiply(Product p, const void *inputs, float *values, int type, int threads) {
    for (Size at = 0; at < p.tokens * p.columns; at += 8)
        _mm256_storeu_ps(values + at, load8(inputs, at, type));
    p.inputs = values;
#pragma omp parallel for schedule(guided, TASK_ROWS) num_threads(threads)
    for (Size first = 0; first < units(p.rows, STREAMS); first++)
        for (Size token = 0; token < p.tokens; token++)
            type == BFLOAT16 ? multiply_rows(&p, first, token, BFLOAT16)
                             : multiply_rows(&p, first, token, FLOAT16);
}

static PyObject *linear(PyObject *self, PyObject *args) {
    Product p;
    Address inputs, weight, outputs;
    int type, threads;
    if (!PyArg_ParseTuple(args, "KinnKnKi", &inputs, &type, &p.tokens, &p.columns, &weight, &p.rows,
                          &outputs, &threads))
        return NULL;
    if (type == FLOAT32 || p.columns % STEP)
        return PyErr_Format(PyExc_RuntimeError, "The dense kernel does not take this weight.");
    p.weight = ADDRESS(weight), p.outputs = ADDRESS(outputs);
    float *values = aligned_alloc(64, p.tokens * p.columns * sizeof *values);
    if (!values) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    multiply(p, ADDRESS(inputs), values, type, threads);
    Py_END_ALLOW_THREADS
    free(values);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"linear", linear, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_dense", NULL, 0, methods};

PyMODINIT_FUNC PyInit__dense(void) { return module_if_supported(&definition); }
