/* The same product as a module of its own, for processors with AVX-512 and its VNNI. */
#define VNNI 512
#include "integer.c"
