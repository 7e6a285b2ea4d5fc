// Decode attention in one call: it stores each row's new key and value in its page, and attends to the row's pages.
// Build flags: PAGE, the tokens in a page; SIZE and VALUE_SIZE, those of a key and a value; GROUP, the query heads that
// share a key head; HEADS, how many of those go through a page together, so that it is loaded once for them; BF16, the
// type of the inputs.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "vec.h"

#define VECTORS (VALUE_SIZE / LANES)
#define SPAN (LANES == 16 && VECTORS % 4 == 0 ? 4 : VECTORS % 2 == 0 ? 2 : 1)  // of those, what the registers hold
_Static_assert(SIZE % LANES == 0 && VALUE_SIZE % LANES == 0 && PAGE % LANES == 0, "each must be whole vectors");

#if BF16
typedef uint16_t number;
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
static inline vec load(const number *x) { return (vec)(__builtin_convertvector(*(const halves *)x, words) << 16); }
#else
typedef float number;
static inline vec load(const number *x) { return *(const vec *)x; }
#endif

// e^x for x <= 0, to fp32 rounding, in a form that vectorises: 2^n times the series of what is left.
static inline float exp_below_zero(float x) {
  x = x < -87 ? -87 : x;
  const int32_t n = (int32_t)(x * 1.44269504f - 0.5f), bits = (n + 127) << 23;
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  float power, sum = 1;
  for (int term = 7; term; term--) sum = 1 + sum * r * (1.0f / term);
  memcpy(&power, &bits, 4);
  return sum * power;
}

// products[head][PAGE] = query[head][SIZE] keys[SIZE][PAGE]. `next` is fetched meanwhile, as pages are not adjacent.
static inline void score_page(const float *query, const number *keys, const number *next, float *products,
                              int64_t stride) {
  for (int lane = 0; lane < PAGE; lane += LANES) {
    vec even[HEADS] = {0}, odd[HEADS] = {0};
    for (int d = 0; d < SIZE; d += 2) {
      const vec first = load(keys + d * PAGE + lane), second = load(keys + (d + 1) * PAGE + lane);
      __builtin_prefetch(next + d * PAGE);
      __builtin_prefetch(next + (d + 1) * PAGE);
#pragma GCC unroll 4
      for (int h = 0; h < HEADS; h++) {
        even[h] += query[h * SIZE + d] * first;
        odd[h] += query[h * SIZE + d + 1] * second;
      }
    }
    for (int h = 0; h < HEADS; h++) *(vec *)(products + h * stride + lane) = even[h] + odd[h];
  }
}

// Turns products into weights, in place, and returns their sum with that of the sink.
static inline float weigh(float *x, int64_t count, float scale, float cap, float sink) {
  float top = sink, total = 0;
  for (int64_t j = 0; j < count; j++) x[j] *= scale;
  for (int64_t j = 0; cap && j < count; j++) x[j] = cap * tanhf(x[j] / cap);
#pragma omp simd reduction(max : top)
  for (int64_t j = 0; j < count; j++) top = x[j] > top ? x[j] : top;
#pragma omp simd reduction(+ : total)
  for (int64_t j = 0; j < count; j++) total += x[j] = exp_below_zero(x[j] - top);
  return total + expf(sink - top);
}

// out[head][VALUE_SIZE] += weights[head][from:to] values[from:to][VALUE_SIZE].
static inline void mix_page(const float *weights, int64_t stride, const number *values, const number *next, int from,
                            int to, vec *out) {
  for (int column = 0; column < VECTORS; column += SPAN) {
    vec sums[HEADS][SPAN] = {0};
    for (int j = from; j < to; j++)
#pragma GCC unroll 4
      for (int v = 0; v < SPAN; v++) {
        const int at = j * VALUE_SIZE + (column + v) * LANES;
        const vec value = load(values + at);
        __builtin_prefetch(next + at);
#pragma GCC unroll 4
        for (int h = 0; h < HEADS; h++) sums[h][v] += weights[h * stride + j] * value;
      }
    for (int h = 0; h < HEADS; h++)
      for (int v = 0; v < SPAN; v++) out[h * VECTORS + column + v] += sums[h][v];
  }
}

// query, out: [rows, key_heads x GROUP, size]. key, value: [rows, key_heads, size]. table: [rows, width].
// keys: [pages, key_heads, SIZE, PAGE]. values: [pages, key_heads, PAGE, VALUE_SIZE]. sinks: [heads], or null.
void attend(const number *query, const number *key, const number *value, float *out, number *keys, number *values,
            const int64_t *table, const int64_t *positions, const float *sinks, int64_t rows, int64_t key_heads,
            int64_t width, int64_t window, int64_t chunked, int64_t threads, float scale, float cap) {
#pragma omp parallel num_threads(threads)
  {
    const int64_t stride = width * PAGE;
    float *weights = malloc(sizeof(float) * HEADS * stride);
#pragma omp for collapse(2) schedule(dynamic, 2)
    for (int64_t key_head = 0; key_head < key_heads; key_head++)
      for (int64_t row = 0; row < rows; row++) {
#define AT(page) ((table[row * width + (page)] * key_heads + key_head) * PAGE)
#define KEYS(page) (keys + AT(page) * SIZE)
#define VALUES(page) (values + AT(page) * VALUE_SIZE)
        const int64_t here = row * key_heads + key_head, end = positions[row] + 1;
        const int64_t start = chunked ? positions[row] / window * window : end > window ? end - window : 0;
        const int64_t last = positions[row] / PAGE, offset = positions[row] % PAGE;
        for (int d = 0; d < SIZE; d++) KEYS(last)[d * PAGE + offset] = key[here * SIZE + d];
        memcpy(VALUES(last) + offset * VALUE_SIZE, value + here * VALUE_SIZE, sizeof(number) * VALUE_SIZE);

        for (int64_t head = here * GROUP; head < (here + 1) * GROUP; head += HEADS) {
          vec queries[HEADS * SIZE / LANES], mixed[HEADS * VECTORS] = {0};
          float totals[HEADS];
          for (int v = 0; v < HEADS * SIZE / LANES; v++) queries[v] = load(query + head * SIZE + v * LANES);
          for (int64_t page = start / PAGE; page <= last; page++) {
            const number *next = page < last ? KEYS(page + 1) : VALUES(start / PAGE);
            score_page((const float *)queries, KEYS(page), next, weights + page * PAGE, stride);
          }
          for (int h = 0; h < HEADS; h++) {
            const float sink = sinks ? sinks[(head + h) % (key_heads * GROUP)] : -INFINITY;
            totals[h] = weigh(weights + h * stride + start, end - start, scale, cap, sink);
          }
          for (int64_t page = start / PAGE; page <= last; page++) {
            const int from = page == start / PAGE ? start % PAGE : 0, to = page == last ? offset + 1 : PAGE;
            const number *next = VALUES(page < last ? page + 1 : last);
            mix_page(weights + page * PAGE, stride, VALUES(page), next, from, to, mixed);
          }
          for (int v = 0; v < HEADS * VECTORS; v++)
            ((vec *)(out + head * VALUE_SIZE))[v] = mixed[v] / totals[v / VECTORS];
        }
      }
    free(weights);
  }
}
