/* SymmetricInt's rounding and canonical packing. lowbit/symmetric.py is the reference, and this
 * gives the same bits: so it divides, where multiplying by a reciprocal would be faster. */
#include "vectors.h"

#define STEP 32 /* Columns in a vector of codes. */

/* The value of largest magnitude: of x and -x the negative one, and NaN if there is any.
 *
 * Floats of one sign are ordered as their bits are, so an unsigned maximum finds the negative
 * extreme and a signed one the positive. With the sign rotated to the lowest bit, they compare. */
INLINE float peak_of_halves(const uint16_t *values, Size count, int type) {
    __m256i low = load_bytes(values), high = low;
    for (Size at = 16; at < count; at += 16) {
        low = _mm256_max_epu16(low, load_bytes(values + at));
        high = _mm256_max_epi16(high, load_bytes(values + at));
    }
    __m256i keys = _mm256_max_epu16(_mm256_slli_epi16(low, 1) | _mm256_srli_epi16(low, 15),
                                    _mm256_slli_epi16(high, 1) | _mm256_srli_epi16(high, 15));
    __m128i half = _mm_max_epu16(_mm256_castsi256_si128(keys), _mm256_extracti128_si256(keys, 1));
    uint16_t key = ~_mm_cvtsi128_si32(_mm_minpos_epu16(~half));
    uint16_t peak = key >> 1 | key << 15;
    return load1(&peak, 0, type);
}

INLINE float peak_of_floats(const float *values, Size count) {
    __m256i low = load_bytes(values), high = low;
    for (Size at = 8; at < count; at += 8) {
        low = _mm256_max_epu32(low, load_bytes(values + at));
        high = _mm256_max_epi32(high, load_bytes(values + at));
    }
    __m256i keys = _mm256_max_epu32(_mm256_slli_epi32(low, 1) | _mm256_srli_epi32(low, 31),
                                    _mm256_slli_epi32(high, 1) | _mm256_srli_epi32(high, 31));
    __m128i half = _mm_max_epu32(_mm256_castsi256_si128(keys), _mm256_extracti128_si256(keys, 1));
    half = _mm_max_epu32(half, _mm_shuffle_epi32(half, 0x4E));
    uint32_t key = _mm_cvtsi128_si32(_mm_max_epu32(half, _mm_shuffle_epi32(half, 0xB1)));
    return float_of(key >> 1 | key << 31);
}

/* Turns each peak into what its group is divided by. Returns whether all were finite. */
INLINE int find_scales(float *restrict peaks, uint16_t *restrict scales, Size groups, int bits) {
    uint32_t unusable = 0;
    for (Size group = 0; group < groups; group++) {
        float peak = peaks[group];
        unusable |= (bits_of(peak) & 0x7F800000) == 0x7F800000;
        uint32_t scale = to_bfloat16(bits == 4 ? peak * -0.125f : __builtin_fabsf(peak) / 127);
        uint32_t zero = -(uint32_t)((scale & 0x7FFF) == 0);
        scales[group] = scale & ~zero;
        peaks[group] = float_of((scale << 16 & ~zero) | (bits_of(1) & zero));
    }
    return !unusable;
}

INLINE __m256i rounded(const void *values, Size at, int type, __m256 divisor, int bits) {
    __m256i words[4];
    for (int i = 0; i < 4; i++)
        words[i] = _mm256_cvtps_epi32(load8(values, at + 8 * i, type) / divisor);
    __m256i codes = _mm256_packs_epi16(_mm256_packs_epi32(words[0], words[1]),
                                       _mm256_packs_epi32(words[2], words[3]));
    codes = _mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    if (bits == 8) return codes;
    return _mm256_max_epi8(_mm256_min_epi8(codes, _mm256_set1_epi8(7)), _mm256_set1_epi8(-8));
}

INLINE void store_packed(uint8_t *row, Size at, __m256i codes, int bits) {
    if (bits == 8) {
        _mm256_storeu_si256((__m256i *)(row + at), codes ^ _mm256_set1_epi8(-128));
        return;
    }
    __m256i offset = _mm256_add_epi8(codes, _mm256_set1_epi8(8));
    __m256i pairs = _mm256_maddubs_epi16(offset, _mm256_set1_epi16(0x1001));
    _mm_storeu_si128((__m128i *)(row + at / 2), _mm_packus_epi16(_mm256_castsi256_si128(pairs),
                                                                 _mm256_extracti128_si256(pairs, 1)));
}

typedef struct {
    const char *values;
    uint8_t *codes;
    uint16_t *scales;
    Size rows, columns, stride, group; /* `columns` and `group` are multiples of STEP. */
    int type, bits, packed;
    float *divisors;
} Block;

INLINE int quantize_rows(Block b, int type, int bits, Size group) {
    Size groups = units(b.columns, group);
    for (Size row = 0; row < b.rows; row++) {
        const char *values = b.values + row * b.stride * width(type);
        uint8_t *codes = b.codes + row * (b.packed ? b.columns * bits / 8 : b.columns);
        for (Size index = 0; index < groups; index++) {
            const void *first = values + index * group * width(type);
            Size count = group == STEP ? STEP : least(group, b.columns - index * group);
            b.divisors[index] = type == FLOAT32 ? peak_of_floats(first, count)
                                                : peak_of_halves(first, count, type);
        }
        if (!find_scales(b.divisors, b.scales + row * groups, groups, bits)) return 0;
        for (Size index = 0; index < groups; index++) {
            __m256 divisor = _mm256_set1_ps(b.divisors[index]);
            Size count = group == STEP ? STEP : least(group, b.columns - index * group);
            for (Size at = index * group; at < index * group + count; at += STEP) {
                /* The next row arrives while the divider is busy with this one. */
                for (int line = 0; line < STEP * width(type); line += 64)
                    __builtin_prefetch(values + (b.stride + at) * width(type) + line);
                __m256i vector = rounded(values, at, type, divisor, bits);
                if (b.packed) store_packed(codes, at, vector, bits);
                else _mm256_storeu_si256((__m256i *)(codes + at), vector);
            }
        }
    }
    return 1;
}

INLINE int quantize_type(Block b, int type) {
    if (b.bits == 8) return quantize_rows(b, type, 8, b.group);
    return b.group == STEP ? quantize_rows(b, type, 4, STEP) : quantize_rows(b, type, 4, b.group);
}

VECTOR int quantize_block(Block b) {
    if (b.type == BFLOAT16) return quantize_type(b, BFLOAT16);
    return b.type == FLOAT16 ? quantize_type(b, FLOAT16) : quantize_type(b, FLOAT32);
}

static PyObject *quantize(PyObject *self, PyObject *args) {
    Block b;
    Address values, codes, scales;
    int finite;
    if (!PyArg_ParseTuple(args, "KinnninKpK", &values, &b.type, &b.rows, &b.columns, &b.stride,
                          &b.bits, &b.group, &codes, &b.packed, &scales))
        return NULL;
    b.values = ADDRESS(values), b.codes = ADDRESS(codes), b.scales = ADDRESS(scales);
    if (!(b.divisors = malloc(units(b.columns, b.group) * sizeof(float)))) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    finite = quantize_block(b);
    Py_END_ALLOW_THREADS
    free(b.divisors);
    return PyBool_FromLong(finite);
}

static PyMethodDef methods[] = {{"quantize", quantize, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_symmetric", NULL, 0, methods};

PyMODINIT_FUNC PyInit__symmetric(void) { return module_if_supported(&definition); }
