/* The same product as a module of its own, for processors with AVX-512. */
#define LANES 16
#include "grouped.c"
