/* What the matrix products share: how work is divided, and the product of dequantized weights.
 *
 * A *tile* is a few rows by a few tokens. The vectors of its rows alternate in memory, as do those
 * of its tokens.
 */
#include "lanes.h"

#define TILE_TOKENS 4
#define TILE_ROWS (LANES == 8 ? 3 : 6)
#define PANEL_ROWS 12 /* A panel is dequantized at once, and stays in cache for all tokens. */
#define PANEL_COLUMNS 512
#define MAX_TOKENS 128       /* Reordered at once. */
#define TASK_ROWS 96         /* What a thread takes at a time. */
#define MIN_SHARED (1 << 18) /* Fewer multiplications are not worth waking a thread for. */

/* Adds to `sums`, which has the four tokens of each row in a vector. */
VECTOR __attribute__((noinline)) void multiply_tile(const Floats *weights, const Floats *inputs,
                                                    Size count, __m128 *sums) {
    Floats tile[TILE_ROWS][TILE_TOKENS] = {{{0}}};
    do {
        for (int t = 0; t < TILE_TOKENS; t++) {
            Floats input = inputs[t];
            __asm__("" : "+v"(input)); /* Or the compiler loads it again for each row. */
            for (int r = 0; r < TILE_ROWS; r++)
                tile[r][t] = SIMD(fmadd_ps)(weights[r], input, tile[r][t]);
        }
        weights += TILE_ROWS, inputs += TILE_TOKENS;
    } while (--count);
    for (int r = 0; r < TILE_ROWS; r++)
        sums[r] += totals(tile[r][0], tile[r][1], tile[r][2], tile[r][3]);
}
