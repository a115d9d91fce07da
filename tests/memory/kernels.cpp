#ifdef __SSE2__
#include <emmintrin.h>
#endif
#include <stdlib.h>

extern "C" {

void peek(const char *memory, long offset) { (void)*(volatile const char *)(memory + offset); }

void poke(char *memory, long offset) { memory[offset] = 7; }

#ifdef __SSE2__
void aligned_peek(const char *memory, long offset) {
    volatile __m128d pair = _mm_load_pd((const double *)(memory + offset));
    (void)pair;
}
#endif

void copy(const char *from, char *to, long bytes) {
    for (long i = 0; i < bytes; i++) to[i] = ((volatile const char *)from)[i];
}

// Allocates through torch's C interface, whose functions are passed in since its headers take long to compile.
typedef int Empty(long, const long *, const long *, int, int, int, void **);
typedef int Dispatch(const char *, const char *, void **);
void read_fresh(Empty *empty, Dispatch *dispatch, int (*data_of)(void *, double **), double *out) {
    const long one = 1;
    const int float64 = 7, cpu = 0;
    void *stack[6] = {};
    double *data;
    empty(1, &one, &one, float64, cpu, 0, stack);
    dispatch("aten::empty_like", "", stack);
    data_of(stack[0], &data);
    *out += *data;
}

void give_up() { abort(); }
}
