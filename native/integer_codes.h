/* From a row's codes to bytes, each of which is an integer plus the weight's *middle*. */
#include "integer_vectors.h"

/* The *forms* of codes. A stream has 2, 3, 5 or 6 bits, and a small table values up to 16. */
enum { INT4, SMALL_TABLE, LARGE_TABLE, STREAM, BYTES };

/* Runs a statement with `form` as a constant. */
#define WITH_FORM(variable, ...)                                                               \
    switch (variable) {                                                                        \
        AS_FORM(INT4, __VA_ARGS__) AS_FORM(SMALL_TABLE, __VA_ARGS__)                           \
        AS_FORM(LARGE_TABLE, __VA_ARGS__) AS_FORM(STREAM, __VA_ARGS__)                         \
        AS_FORM(BYTES, __VA_ARGS__)                                                            \
    }
#define AS_FORM(constant, ...) case constant: { const int form = constant; __VA_ARGS__; break; }

#define HAS_NIBBLES(form) ((form) <= LARGE_TABLE)
/* Without VNNI, the middle of these is taken away at once. */
#define IS_SIGNED(form) (!VNNI && ((form) == LARGE_TABLE || (form) == BYTES))

typedef struct {
    int form, bits, middle;
    float step; /* What an integer of 1 is worth, before its scale. */
    uint8_t table[32];
    /* For a stream's even codes and its odd ones: the two bytes that hold each, the factor that
     * moves it to its own byte, and that byte's mask. */
    uint16_t picks[2][16], factors[2][16], masks[2][16];
} Codes;

/* False unless a power of two makes int8 of all the values. */
static int open_table(Codes *c, const float *values) {
    for (float factor = 1; factor <= 128; factor *= 2) {
        int fitting = 0, small = 0;
        for (int n = 0; n < 16; n++) {
            float value = values[n] * factor;
            fitting += value >= -128 && value <= 127 && value == (int)value;
            small += value >= -16 && value <= 16;
        }
        if (fitting < 16) continue;
        c->form = small == 16 ? SMALL_TABLE : LARGE_TABLE;
        c->middle = small == 16 ? 16 : 128, c->step = 1 / factor;
        for (int n = 0; n < 32; n++)
            c->table[n] = (int)(values[n % 16] * factor) + (IS_SIGNED(c->form) ? 0 : c->middle);
        return 1;
    }
    return 0;
}

static void open_stream(Codes *c) {
    for (int code = 0; code < 32; code++) {
        int odd = code % 2, bit = code % 16 * c->bits + (code < 16 ? 128 - 16 * c->bits : 0);
        /* A multiplication cannot shift right by 0, so such a code starts in the upper byte. */
        int shift = bit % 8 || odd ? bit % 8 : 8, byte = (bit - shift) / 8;
        c->picks[odd][code / 2] = (byte & 15) | ((byte + 1) & 15) << 8;
        c->factors[odd][code / 2] = 1 << ((odd ? 8 : 16) - shift);
        c->masks[odd][code / 2] = ((1 << c->bits) - 1) << 8 * odd;
    }
}

/* False if the kernel does not take these codes. */
static int open_codes(Codes *c, const Weight *w) {
    c->bits = w->fields[CODES].bits, c->middle = 1 << (c->bits - 1), c->step = 1;
    if (!IS_INTEGER(w->kind)) return !IS_FP8(w->kind) && open_table(c, w->table);
    c->form = c->bits == 4 ? INT4 : c->bits == 8 ? BYTES : STREAM;
    if (c->form == STREAM) open_stream(c);
    return c->bits != 7;
}

INLINE int bits_in(const Codes *c, int form) {
    return HAS_NIBBLES(form) ? 4 : form == BYTES ? 8 : c->bits;
}

/* The even columns of 64, or the odd ones. */
INLINE __m256i unpack_nibbles(const Codes *c, __m256i bytes, int odd, int form) {
    __m256i codes = (odd ? _mm256_srli_epi16(bytes, 4) : bytes) & _mm256_set1_epi8(0x0F);
    return form == INT4 ? codes : _mm256_shuffle_epi8(load_bytes(c->table), codes);
}

/* 32 columns in their order. A stream is read from up to 12 bytes before them. */
INLINE __m256i unpack_run(const Codes *c, const char *run, int form) {
    if (form == BYTES) return load_bytes(run) ^ _mm256_set1_epi8(IS_SIGNED(form) ? -128 : 0);
    __m256i bytes = load_bytes(run + 2 * c->bits - 16); /* The two halves meet in the middle. */
    __m256i even = _mm256_shuffle_epi8(bytes, load_bytes(c->picks[0]));
    __m256i odd = _mm256_shuffle_epi8(bytes, load_bytes(c->picks[1]));
    even = _mm256_mulhi_epu16(even, load_bytes(c->factors[0])) & load_bytes(c->masks[0]);
    odd = _mm256_mullo_epi16(odd, load_bytes(c->factors[1])) & load_bytes(c->masks[1]);
    return even | odd;
}

/* The value of one column, before its scale. */
INLINE float code_at(const Codes *c, const char *row, Size column, int form) {
    Size bit = column * bits_in(c, form);
    uint16_t pair;
    memcpy(&pair, row + (bit >> 3), 2);
    int code = pair >> (bit & 7) & ((1 << bits_in(c, form)) - 1);
    if (form != SMALL_TABLE && form != LARGE_TABLE) return code - c->middle;
    return (IS_SIGNED(form) ? (int8_t)c->table[code] : c->table[code] - c->middle) * c->step;
}
