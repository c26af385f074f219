/* From a row's stream of codes, of any width, to vectors of their values.
 *
 * A *block* of columns gives four codes to each word of a vector, or eight if they have four bits.
 * The codes at one position of each word make a *part*. A word's columns are in one *unit* of 16,
 * which share a scale, so all the parts of a block take the same vector of scales.
 */
#define UNIT 16
#define MAX_PARTS 8

/* Each kind gets loops of its own. A short table has only values that bfloat16 holds. */
enum { EVEN_WIDTH, ODD_WIDTH, NIBBLES, TABLE, SHORT_TABLE, E4M3_CODES, E5M2_CODES };

/* Runs a statement with `kind` as a constant. */
#define WITH_KIND(variable, ...)                                                                \
    switch (variable) {                                                                         \
        AS(EVEN_WIDTH, __VA_ARGS__) AS(ODD_WIDTH, __VA_ARGS__) AS(NIBBLES, __VA_ARGS__)         \
        AS(TABLE, __VA_ARGS__) AS(SHORT_TABLE, __VA_ARGS__)                                     \
        AS(E4M3_CODES, __VA_ARGS__) AS(E5M2_CODES, __VA_ARGS__)                                 \
    }
#define AS(constant, ...) case constant: { const int kind = constant; __VA_ARGS__; break; }

#define IS_INTEGER(kind) ((kind) <= NIBBLES)
#define IS_FP8(kind) ((kind) >= E4M3_CODES)
#define PARTS(kind) ((kind) >= NIBBLES && !IS_FP8(kind) ? 8 : 4)
#define BLOCK(kind) (LANES * PARTS(kind))

typedef int32_t __attribute__((may_alias)) AnyWord;
#define WORD(vector, at) ((AnyWord *)&(vector))[at]
#define BYTE(vector, at) ((signed char *)&(vector))[at]

typedef struct {
    Words words;     /* Moves the words that hold each unit to 128 bits of its own. */
    Words bytes;     /* Then gives each word its bytes. */
    Words shifts;    /* Then moves each word's first code to its lowest bit. */
    Words places[4]; /* The lowest bit of each part, */
    Words masks[4];  /* and all its bits. */
    Words transpose; /* Gives each of four words a byte of all four. */
    Words halves;    /* Orders the words of FP8 codes for their widening. */
    Words in_row;    /* Which FP8 codes of the last block are the row's. */
    Words planes[4]; /* Each of the four bytes of a table's values. */
    float table[16];
    int bits;
} Decoder;

VECTOR void make_decoder(Decoder *d, int bits, const float *table, Size columns) {
    d->bits = bits;
    memcpy(d->table, table, sizeof d->table);
    for (int part = 0; part < 4; part++) {
        d->places[part] = SIMD(set1_epi32)(part * bits);
        d->masks[part] = SIMD(set1_epi32)(((1u << bits) - 1) << part * bits);
    }
    for (int lane = 0; lane < LANES; lane++) {
        int unit = lane / 4, word = lane % 4, pair = unit * 2 + word % 2;
        int start = LANES == 16 ? 2 * bits * unit % 4 : unit ? 0 : 16 - 2 * bits;
        WORD(d->words, lane) = 2 * bits * unit / 4 + word;
        WORD(d->shifts, lane) = word * 4 * bits % 8;
        WORD(d->halves, lane) = pair % (LANES / 4) * 4 + word / 2 * 2 + pair / (LANES / 4);
        for (int byte = 0, at = lane * 4; byte < 4; byte++, at++) {
            BYTE(d->bytes, at) = 2 * byte < bits ? start + word * bits / 2 + byte : -1;
            BYTE(d->transpose, at) = 4 * byte + word;
            BYTE(d->in_row, at) = -(at <= (columns - 1) % (LANES * 4));
            for (int plane = 0; plane < 4; plane++)
                BYTE(d->planes[plane], at) = BYTE(table[at % 16], plane);
        }
    }
}

INLINE float place_value(const Decoder *d, int part, int kind) {
    if (kind == NIBBLES) return 1 << part % 4 * 4;
    return kind == ODD_WIDTH || (kind == EVEN_WIDTH && part < 3) ? 1 << part * d->bits : 1;
}

/* The codes of each word. It reads up to a vector's bytes before and after the block. */
INLINE Words integer_words(const Decoder *d, const char *block, int kind) {
    if (kind == NIBBLES) return load_words(block);
#if LANES == 16
    Words words = permute_words(load_words(block), d->words);
#else
    Words words = load_words(block + 2 * d->bits - 16); /* The two units meet in the middle. */
#endif
    words = SIMD(shuffle_epi8)(words, d->bytes);
    if (kind == ODD_WIDTH) words = SIMD(srlv_epi32)(words, d->shifts);
    return words;
}

/* A part that stays `in_place` saves a shift, and is too large by its place value. */
INLINE Floats integer_part(const Decoder *d, Words words, int part, int in_place, int kind) {
    if (kind == NIBBLES) {
        words = SIMD(srli_epi32)(words, in_place ? part / 4 * 16 : part * 4);
        return SIMD(cvtepi32_ps)(words & d->masks[in_place ? part % 4 : 0]);
    }
    /* An even width's last code has only zeros above it, and may reach the sign bit. */
    int is_top = kind == EVEN_WIDTH && part == 3;
    if (!is_top) words &= d->masks[part];
    if (is_top || (part && !in_place)) words = SIMD(srlv_epi32)(words, d->places[part]);
    return SIMD(cvtepi32_ps)(words);
}

INLINE void decode_table(const Decoder *d, Words words, Floats *parts, int kind) {
#if LANES == 16
    Floats table = _mm512_loadu_ps(d->table);
    for (int part = 0; part < 8; part++)
        parts[part] = _mm512_permutexvar_ps(_mm512_srli_epi32(words, 4 * part), table);
#else
    /* AVX2 can look up 16 bytes but only 8 floats, so the values are put together from bytes. */
    words = _mm256_shuffle_epi8(words, d->transpose);
    for (int nibble = 0; nibble < 2; nibble++, parts++) {
        Words codes = _mm256_srli_epi32(words, 4 * nibble) & _mm256_set1_epi8(15), bytes[4] = {{0}};
        for (int at = kind == SHORT_TABLE ? 2 : 0; at < 4; at++)
            bytes[at] = _mm256_shuffle_epi8(d->planes[at], codes);
        Words low = _mm256_unpacklo_epi8(bytes[0], bytes[1]);
        Words high = _mm256_unpacklo_epi8(bytes[2], bytes[3]);
        parts[0] = (Floats)_mm256_unpacklo_epi16(low, high);
        parts[2] = (Floats)_mm256_unpackhi_epi16(low, high);
        low = _mm256_unpackhi_epi8(bytes[0], bytes[1]);
        high = _mm256_unpackhi_epi8(bytes[2], bytes[3]);
        parts[4] = (Floats)_mm256_unpacklo_epi16(low, high);
        parts[6] = (Floats)_mm256_unpackhi_epi16(low, high);
    }
#endif
}

/* An e5m2 byte is the top of a float16. An e4m3 byte, one bit lower, is a float16 this many times
 * too small, once the exponent's top bit is cleared. The carry from a NaN's seven ones sets it. */
#define E4M3_FACTOR 256.0f

INLINE Words e4m3_to_halves(Words tops) {
    Words halves = SIMD(srai_epi16)(tops, 1);
    return halves ^ (SIMD(add_epi16)(halves, SIMD(set1_epi16)(0x80)) & SIMD(set1_epi16)(0x4000));
}

INLINE void decode_fp8(const Decoder *d, Words words, Floats *parts, int kind) {
    Words bytes = permute_words(SIMD(shuffle_epi8)(words, d->transpose), d->halves), zeros = {0};
    Words tops[2] = {SIMD(unpacklo_epi8)(zeros, bytes), SIMD(unpackhi_epi8)(zeros, bytes)};
    for (int at = 0; at < 2; at++) {
        if (kind == E4M3_CODES) tops[at] = e4m3_to_halves(tops[at]);
        widen_halves(tops[at], parts + 2 * at);
    }
}

/* The last block may hold the next row's codes. Their inputs are zeros, which hide all but NaN. */
INLINE void decode(const Decoder *d, const char *block, int is_last, Floats *parts, int kind) {
    Words words = load_words(block);
    if (IS_FP8(kind) && is_last) words &= d->in_row;
    if (IS_FP8(kind)) decode_fp8(d, words, parts, kind);
    else if (!IS_INTEGER(kind)) decode_table(d, words, parts, kind);
    else
        for (int part = 0; part < PARTS(kind); part++)
            parts[part] = integer_part(d, integer_words(d, block, kind), part, 0, kind);
}
