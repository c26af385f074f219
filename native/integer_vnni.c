/* The same product as a module of its own, for processors with AVX-VNNI. */
#define VNNI 256
#include "integer.c"
