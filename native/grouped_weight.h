/* A GroupedEncoding's weight, in which value = scale * (decoded code - centre) + bias.
 *
 * The centre is one number for the whole weight. A group's bias holds its minimum, and the distance
 * of its zero point from the centre.
 */
#include "tiles.h"

#include "codes.h"
#include "fields.h"

enum { CODES, SCALES, OUTER_SCALES, MINIMUMS, OUTER_MINIMUMS, ZERO_POINTS, FIELDS };

/* As `description.py` packs it. Each call adds the addresses of the fields. */
typedef struct {
    int64_t kind, centre;
    int64_t group_units, first_unit; /* Unit u is in group (first_unit + u) / group_units. */
    int64_t span;                    /* The groups that share an outer scale. */
    Field fields[FIELDS];
    float table[16];
} Weight;

/* Returns the first address that is not a field's, or NULL with an exception. */
static Address *open_weight(Weight *w, PyObject *description, Address *addresses) {
    if (PyBytes_Size(description) != sizeof *w) {
        PyErr_SetString(PyExc_RuntimeError, "Loadstone's native code must be built again.");
        return NULL;
    }
    memcpy(w, PyBytes_AsString(description), sizeof *w);
    for (Field *field = w->fields; field < w->fields + FIELDS; field++)
        if (field->count) field->data = ADDRESS(*addresses++);
    return addresses;
}

/* Some rows, and the memory in which one thread holds them. */
typedef struct {
    const char *codes;
    float *scales, *biases, *spare;
    char *copy;
} Rows;

static inline Size groups_of(const Weight *w) { return w->fields[SCALES].count; }

static inline int has_biases(const Weight *w) {
    return w->fields[MINIMUMS].count || w->fields[ZERO_POINTS].count;
}

/* The floats for one number in each group of `count` rows. */
static inline Size numbers_size(const Weight *w, int count) {
    return units(count * groups_of(w) + SPARE, 16) * 16;
}

/* The floats that `count` rows need. No number has more than four bytes. */
static inline Size rows_size(const Weight *w, int count) {
    Size code_bytes = w->fields[CODES].row_bytes, number_bytes = 4 * groups_of(w);
    Size bytes = count * (code_bytes > number_bytes ? code_bytes : number_bytes) + 2 * MARGIN;
    return 3 * numbers_size(w, count) + units(bytes, 64) * 16;
}

static inline Rows rows_in(const Weight *w, int count, float *memory) {
    Size size = numbers_size(w, count);
    return (Rows){NULL, memory, memory + size, memory + 2 * size, (char *)(memory + 3 * size)};
}

/* `field` is followed by its outer scales. */
INLINE void expand_levels(const Weight *w, const Field *field, Size total, Size first, int count,
                          const Rows *rows, float *numbers) {
    Outer outer = {NULL, w->span, field[1].divides};
    if (field[1].count) {
        expand(field + 1, total, first, count, outer, rows->copy, rows->spare);
        outer.values = rows->spare;
    }
    expand(field, total, first, count, outer, rows->copy, numbers);
}

/* Takes `count` of the weight's `total` rows. Those past the end are zero bytes. */
VECTOR void read_rows(const Weight *w, Size total, Size first, int count, Rows *rows) {
    Size length = count * groups_of(w);
    int has_minimums = w->fields[MINIMUMS].count > 0;
    float *scales = rows->scales, *biases = rows->biases, centre = w->centre;
    expand_levels(w, w->fields + SCALES, total, first, count, rows, scales);
    if (has_minimums) expand_levels(w, w->fields + MINIMUMS, total, first, count, rows, biases);
    if (w->fields[ZERO_POINTS].count) {
        const char *points = open_rows(w->fields + ZERO_POINTS, total, first, count, rows->copy);
        for (Size at = 0; at < length; at += 8) {
            __m256 distances = centre - load_numbers(points, at, 8, UINT8);
            __m256 sums = distances * _mm256_loadu_ps(scales + at);
            if (has_minimums) sums += _mm256_loadu_ps(biases + at);
            _mm256_storeu_ps(biases + at, sums);
        }
    }
    rows->codes = open_rows(w->fields + CODES, total, first, count, rows->copy);
}

/* The group of each word of a block, counted from that of its first. All rows share these. */
typedef struct {
    Words places;
    Size first;
} Groups;
_Static_assert(sizeof(Groups) % sizeof(Words) == 0, "the places of each block must be aligned");

/* Act-order has a table of `unit_groups`. Whatever that holds, every group found has a scale. */
VECTOR void find_groups(const Weight *w, const int32_t *unit_groups, Size blocks, Groups *groups) {
    Size count = units(w->fields[CODES].count, UNIT), last = groups_of(w) - 1, unit = 0;
    Size group = w->first_unit / w->group_units, within = w->first_unit % w->group_units;
    int unit_words = UNIT / PARTS(w->kind);
    for (Groups *block = groups; block < groups + blocks; block++)
        for (int word = 0; word < LANES; word += unit_words, unit++) {
            if (unit_groups) group = (uint32_t)unit_groups[least(unit, count - 1)];
            if (!word) block->first = least(group, last);
            for (int at = word; at < word + unit_words; at++)
                WORD(block->places, at) = least(group, last) - block->first;
            if (++within == w->group_units) within = 0, group++;
        }
}

/* A row's number for each word of a block. A block has at most LANES / 2 groups. */
INLINE Floats spread(const float *numbers, const Groups *groups) {
#if LANES == 16
    return _mm512_permutexvar_ps(groups->places, _mm512_loadu_ps(numbers + groups->first));
#else
    return _mm256_permutevar_ps(repeat_four(numbers + groups->first), groups->places);
#endif
}
