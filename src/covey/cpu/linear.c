// A linear layer on a few rows, which is most of a decode step on a CPU. Build flag: BF16, the type of weight and out.
//
// The weights come from main memory, and BLAS first waits for them and then computes. Here they are read as they lie,
// a block at a time, and the next block is fetched during the arithmetic. A vector holds four words of each of ROWS
// rows, and meets four words of weights, repeated. So few lanes idle, and no row's result depends on the others.
// A word is one float, or two numbers in bf16.
#include <stdlib.h>

#include "vec.h"
#ifdef __AVX__
#include <immintrin.h>
#endif

#define ROWS (LANES / 4)
#define VECTORS (LANES == 16 ? 4 : 2)  // in a panel of rows
#define BLOCK 6                        // weight rows: BLOCK x VECTORS sums fill the registers

#if BF16
typedef uint16_t number;
typedef halves numbers;
#define AS_NUMBERS narrowed
#else
typedef float number;
typedef vec numbers;
#define AS_NUMBERS
#endif

#if LANES == 16
#define EVERY_OTHER(i) i, i + 2, i + 16, i + 18, i + 4, i + 6, i + 20, i + 22, \
                       i + 8, i + 10, i + 24, i + 26, i + 12, i + 14, i + 28, i + 30
#else
#define EVERY_OTHER(i) i, i + 2, i + 8, i + 10, i + 4, i + 6, i + 12, i + 14
#endif

INLINE vec repeated(const float *four) {
#if defined(__AVX512F__)
  return _mm512_broadcast_f32x4(_mm_loadu_ps(four));
#elif defined(__AVX__)
  return _mm256_broadcast_ps((const __m128 *)four);
#else
  vec all;
  for (int lane = 0; lane < LANES; lane++) all[lane] = four[lane % 4];
  return all;
#endif
}

INLINE vec add_products(vec sums, vec a, vec b) {
#if !BF16
  return sums + a * b;
#elif defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
  sums += (vec)((integers)a & -65536) * (vec)((integers)b & -65536);
  return sums + (vec)((integers)a << 16) * (vec)((integers)b << 16);
#endif
}

// In each row's four lanes: the sums of a's two pairs, and of b's.
INLINE vec pair_sums(vec a, vec b) { return SHUFFLE(a, b, EVERY_OTHER(0)) + SHUFFLE(a, b, EVERY_OTHER(1)); }

// Row r's BLOCK outputs, of that many bytes each: four from the first of two vectors, and two from the second.
INLINE void put_row(void *to, const void *two_vectors, int r, const size_t bytes) {
  memcpy(to, (const char *)two_vectors + 4 * r * bytes, 4 * bytes);
  memcpy((char *)to + 4 * bytes, (const char *)two_vectors + (LANES + 4 * r) * bytes, 2 * bytes);
}

// One block of weights against one panel. Each turn of the loop fetches `ahead` bytes from `next` on.
INLINE void block(const float *weight, const char *next, int64_t ahead, const vec *panel, const int vectors,
                  int64_t size, const float *bias, number *out, float *copies, const int64_t *destinations,
                  int64_t rows, int64_t outputs) {
  vec sums[BLOCK][VECTORS] = {0};
#pragma GCC unroll 2
  for (int64_t k = 0; k < size; k += 4, panel += vectors, next += ahead) {
    __builtin_prefetch(next, 0, 2);
    __builtin_prefetch(next + ahead / 2, 0, 2);
#pragma GCC unroll 6
    for (int i = 0; i < BLOCK; i++) {
      const vec weights = repeated(weight + i * size + k);
#pragma GCC unroll 4
      for (int v = 0; v < vectors; v++) sums[i][v] = add_products(sums[i][v], weights, panel[v]);
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < vectors; v++) {
    const vec last_two = pair_sums(sums[4][v], sums[5][v]);
    vec totals[] = {pair_sums(pair_sums(sums[0][v], sums[1][v]), pair_sums(sums[2][v], sums[3][v])),
                    pair_sums(last_two, last_two)};
    if (bias) {
      totals[0] += repeated(bias);
      totals[1] += repeated((float[]){bias[4], bias[5], 0, 0});
    }
    const numbers results[] = {AS_NUMBERS(totals[0]), AS_NUMBERS(totals[1])};
#pragma GCC unroll 4
    for (int r = 0; r < ROWS; r++) {
      const int64_t row = v * ROWS + r;
      if (row >= rows) return;
      put_row(out + row * outputs, results, r, sizeof(number));
      if (copies && destinations[row] >= 0) put_row(copies + destinations[row] * outputs, totals, r, sizeof(float));
    }
  }
}

static inline int64_t vectors_for(int64_t rows) { return rows > VECTORS * ROWS ? VECTORS : (rows + ROWS - 1) / ROWS; }

static void pack(const float *x, int64_t rows, int64_t size, float *panels) {
  for (int64_t first = 0; first < rows; first += VECTORS * ROWS) {
    const int64_t width = vectors_for(rows - first) * ROWS;
    for (int64_t k = 0; k < size; k += 4)
      for (int64_t r = 0; r < width; r++)  // a spare lane repeats a row
        memcpy(panels + first * size + k * width + 4 * r, x + (first + r < rows ? first + r : first) * size + k, 16);
  }
}

// out[rows, outputs] = x[rows, size] weight[outputs, size]^T + bias.
// size: in words, a multiple of 4. outputs: at least BLOCK. narrows: x is in fp32, and is rounded to bf16 first.
// copies: null, or where each row of out also goes, as by `scatter_rows` in blocks.c.
void linear(const float *x, const float *weight, const float *bias, number *out, float *copies,
            const int64_t *destinations, int64_t rows, int64_t outputs, int64_t size, int64_t narrows,
            int64_t threads) {
  const int64_t ahead = 16 * BLOCK / ((rows + VECTORS * ROWS - 1) / (VECTORS * ROWS));
#pragma omp parallel num_threads(threads)
  {
    float *panels = aligned_alloc(64, 64 * ((rows + ROWS) * size / 16 + 1));  // a thread's own, in its own cache
    const int64_t count = 2 * rows * size;  // of numbers in bf16
    halves *narrow = narrows ? malloc(2 * (count + LANES)) : NULL;
    for (int64_t i = 0; narrow && i < count; i += LANES) narrow[i / LANES] = narrowed(load_some(x + i, count - i));
    pack(narrow ? (const float *)narrow : x, rows, size, panels);
    free(narrow);
#pragma omp for schedule(guided, 8) nowait
    for (int64_t start = 0; start < outputs; start += BLOCK) {
      const int64_t n = start + BLOCK <= outputs ? start : outputs - BLOCK;  // the last block may repeat some
      const char *next = (const char *)(weight + (n + BLOCK) * size);
      for (int64_t first = 0; first < rows; first += VECTORS * ROWS, next += ahead * size / 4) {
        float *own_copies = copies ? copies + n : NULL;
        const int64_t *own_destinations = copies ? destinations + first : NULL;
#define WITH(vectors)                                                                                              \
  case vectors:                                                                                                    \
    block(weight + n * size, next, ahead, (const vec *)(panels + first * size), vectors, size, bias ? bias + n : 0, \
          out + first * outputs + n, own_copies, own_destinations, rows - first, outputs);                         \
    break;
        switch (vectors_for(rows - first)) {
          WITH(1) WITH(2)
#if VECTORS == 4
          WITH(3) WITH(4)
#endif
        }
      }
    }
    free(panels);
  }
}
