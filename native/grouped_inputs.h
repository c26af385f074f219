/* The arguments of a product with a GroupedEncoding's weight, and the order of its inputs. */
#include "grouped_weight.h"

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
INLINE void reorder_as(const Product *p, Size token, float *ordered, Size step, int kind) {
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

VECTOR void reorder(const Product *p, Size token, float *ordered, Size step) {
    if (PARTS(p->weight.kind) == 8) reorder_as(p, token, ordered, step, NIBBLES);
    else reorder_as(p, token, ordered, step, EVEN_WIDTH);
}
