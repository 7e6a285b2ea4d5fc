// A linear layer on a few rows, which is most of a decode step on a CPU. kernels.py builds and checks it.
#include <stdlib.h>

#include "vec.h"

#define BLOCK 6  // weight rows at a time: 6 x 2 vectors of sums fill the registers

// One block of weight rows against one or two vectors of input rows. The weights come from main memory, and BLAS
// waits for them and then computes. Here the next block is fetched during the arithmetic, which hides most of it.
static inline __attribute__((always_inline)) void block(
    const float *const *w, const float *next, int64_t stride, const vec *x, int64_t size, const int vectors, vec *out) {
  vec sums[BLOCK][2] = {0};
#pragma GCC unroll 2
  for (int64_t k = 0; k < size; k++) {
    __builtin_prefetch(next + k * stride / 4, 0, 2);
    for (int i = 0; i < BLOCK; i++)
      for (int v = 0; v < vectors; v++) sums[i][v] += w[i][k] * x[k * vectors + v];
  }
  for (int i = 0; i < BLOCK; i++)
    for (int v = 0; v < vectors; v++) out[2 * i + v] = sums[i][v];
}

// out[rows, outputs] = x[rows, size] weight[outputs, size]^T + bias.
void linear(const float *x, const float *weight, const float *bias, float *out, int64_t rows,
            int64_t outputs, int64_t size, int64_t threads) {
  const int64_t panels = (rows + 2 * LANES - 1) / (2 * LANES), share = 4 * BLOCK / panels;
  char *memory = malloc(8 * LANES * panels * size + 64);
  float *scratch = (float *)(memory + (-(uintptr_t)memory & 63));
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t k = 0; k < size; k++)  // x transposed, in panels of one or two vectors
      for (int64_t first = 0; first < rows; first += 2 * LANES) {
        const int64_t width = rows - first > LANES ? 2 * LANES : LANES;
        for (int64_t r = 0; r < width; r++)
          scratch[first * size + k * width + r] = first + r < rows ? x[(first + r) * size + k] : 0;
      }
#pragma omp for schedule(guided, 8) nowait
    for (int64_t n = 0; n < outputs; n += BLOCK) {
      const float *w[BLOCK];
      for (int i = 0; i < BLOCK; i++) w[i] = weight + (n + i < outputs ? n + i : n) * size;
      for (int64_t p = 0, first = 0; p < panels; p++, first += 2 * LANES) {
        const float *next = weight + (n + BLOCK) * size + p * size * share / 4;
        vec sums[2 * BLOCK];
        if (rows - first > LANES) block(w, next, share, (const vec *)(scratch + first * size), size, 2, sums);
        else block(w, next, share, (const vec *)(scratch + first * size), size, 1, sums);
        for (int64_t r = 0; r < 2 * LANES && first + r < rows; r++)
          for (int i = 0; i < BLOCK && n + i < outputs; i++)
            out[(first + r) * outputs + n + i] = ((float *)sums)[2 * LANES * i + r] + (bias ? bias[n + i] : 0);
      }
    }
  }
  free(memory);
}
