/* Rows of a weight as floats, which torch multiplies in a backward pass. */

INLINE void interleave(const Floats *values, float *block, int parts) {
    for (int word = 0; word < LANES; word++)
        for (int part = 0; part < parts; part++)
            block[word * parts + part] = values[part * TILE_ROWS][word];
}

INLINE void write_row(const Product *p, const Decoder *d, const Rows *rows, int r, float *row) {
    int parts = PARTS(p->weight.kind);
    for (Size block = 0, at = 0; block < p->blocks; block++, at += parts * LANES) {
        Floats values[MAX_PARTS * TILE_ROWS];
        float last[MAX_PARTS * LANES];
        float *place = at + parts * LANES <= p->columns ? row + at : last;
        dequantize(p, d, rows, r, block, block + 1, values);
        parts == 8 ? interleave(values, place, 8) : interleave(values, place, 4);
        if (place == last) memcpy(row + at, last, (p->columns - at) * sizeof *row);
    }
}

VECTOR void write_rows(const Product *p, Size first, Size count, float *scratch) {
    Decoder decoder;
    make_decoder(&decoder, p->weight.fields[CODES].bits, p->weight.table, p->columns);
    Rows rows = rows_in(&p->weight, PANEL_ROWS, scratch);
#pragma omp for
    for (Size panel = 0; panel < count; panel += PANEL_ROWS) {
        read_rows(&p->weight, p->rows, first + panel, PANEL_ROWS, &rows);
        for (int r = 0; r < least(PANEL_ROWS, count - panel); r++)
            write_row(p, &decoder, &rows, r, (float *)p->outputs + (panel + r) * p->columns);
    }
}

/* It writes `count` rows from `first` on. The addresses are those of the fields that there are. */
static PyObject *dequantize_rows(PyObject *self, PyObject *args) {
    Product p;
    Address outputs, at[FIELDS] = {0};
    PyObject *description;
    Size first, count;
    int threads, joined = 0;
    if (!PyArg_ParseTuple(args, "O!nnnKi|KKKKKK", &PyBytes_Type, &description, &p.rows, &first,
                          &count, &outputs, &threads, at, at + 1, at + 2, at + 3, at + 4, at + 5) ||
        !open_weight(&p.weight, description, at))
        return NULL;
    const Weight *w = &p.weight;
    p.outputs = ADDRESS(outputs), p.columns = w->fields[CODES].count;
    p.blocks = units(p.columns, BLOCK(w->kind));
    if (count * p.columns < MIN_SHARED / 8) threads = 1;
    Size shared = units(p.blocks * sizeof(Groups), 64) * 16, own = rows_size(w, PANEL_ROWS);
    float *memory = aligned_alloc(64, (shared + threads * own) * sizeof(float));
    if (!memory) return PyErr_NoMemory();
    p.groups = (Groups *)memory;
    Py_BEGIN_ALLOW_THREADS
    find_groups(w, NULL, p.blocks, p.groups);
#pragma omp parallel num_threads(threads)
    write_rows(&p, first, count,
               memory + shared + own * __atomic_fetch_add(&joined, 1, __ATOMIC_RELAXED));
    Py_END_ALLOW_THREADS
    free(memory);
    Py_RETURN_NONE;
}
