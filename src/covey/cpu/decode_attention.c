// Decode attention in one call: it stores each row's new key and value in its page, and attends to the row's pages.
// Build flags: PAGE, the tokens in a page; SIZE and VALUE_SIZE, those of a key and a value; GROUP, the query heads that
// share a key head; HEADS, how many of those go through a page together, so that it is loaded once for them; BF16, the
// type of the inputs and the output.
#include <math.h>
#include <stdlib.h>

#include "vec.h"

#define VECTORS (VALUE_SIZE / LANES)
#define LINE (64 / (int)sizeof(number))
#define SPAN ((LANES == 16 || HEADS < 3) && VECTORS % 4 == 0 ? 4 : VECTORS % 2 == 0 ? 2 : 1)  // fits in registers
_Static_assert(SIZE % LANES == 0 && VALUE_SIZE % LANES == 0 && PAGE == 16, "each must be whole vectors");

#if BF16
typedef uint16_t number;
static inline vec load(const number *x) { return widened(*(const halves *)x); }
static inline void store(number *to, vec x) { *(halves *)to = narrowed(x); }
#else
typedef float number;
static inline vec load(const number *x) { return *(const vec *)x; }
static inline void store(number *to, vec x) { *(vec *)to = x; }
#endif

// products[head][PAGE] = query[head][SIZE] keys[SIZE][PAGE]. `next` is fetched meanwhile, as pages are not adjacent.
INLINE void score_page(const float *query, const number *keys, const number *next, float *products, int64_t stride) {
  vec even[HEADS] = {0}, odd[HEADS] = {0};  // the sums over every other vector of the page
#pragma GCC unroll 4
  for (size_t at = 0; at < SIZE * PAGE; at += 2 * LANES) {
    const vec first = in_register(load(keys + at)), second = in_register(load(keys + at + LANES));
    for (int line = 0; line < 2 * LANES; line += LINE) __builtin_prefetch(next + at + line);
#pragma GCC unroll 4
    for (int h = 0; h < HEADS; h++) {
      even[h] += query[h * SIZE + at / PAGE] * first;
      odd[h] += query[h * SIZE + at / PAGE + LANES / PAGE] * second;
    }
  }
  for (int h = 0; h < HEADS; h++) {
    vec *place = (vec *)(products + h * stride);
    if (PAGE == LANES) place[0] = even[h] + odd[h];
    else place[0] = even[h], place[1] = odd[h];
  }
}

// Turns products into weights, in place, and returns their sum with that of the sink. x has a vector to spare.
INLINE float weigh(float *x, int64_t count, float scale, float cap, float sink) {
  for (int64_t j = 0; j < count; j++) x[j] *= scale;
  for (int64_t j = 0; cap && j < count; j++) x[j] = cap * tanhf(x[j] / cap);
  *(vec *)(x + count) = each(-INFINITY);
  vec *scores = (vec *)x, tops = each(sink), totals = {0};
  for (int64_t v = 0; v * LANES < count; v++) tops = where(scores[v] > tops, scores[v], tops);
  const float top = largest_of(tops);
  for (int64_t v = 0; v * LANES < count; v++) totals += scores[v] = exp_below_zero(scores[v] - top);
  return sum_of(totals) + expf(sink - top);
}

// out[head][VALUE_SIZE] += weights[head][from:to] values[from:to][VALUE_SIZE].
static inline void mix_page(const float *weights, int64_t stride, const number *values, const number *next, int from,
                            int to, vec *out) {
  for (int column = 0; column < VECTORS; column += SPAN) {
    vec sums[HEADS][SPAN] = {0};
    for (int j = from; j < to; j++)
#pragma GCC unroll 4
      for (int v = 0; v < SPAN; v++) {
        const vec value = in_register(load(values + j * VALUE_SIZE + (column + v) * LANES));
        if (v * LANES % LINE == 0) __builtin_prefetch(next + (column * PAGE + j * SPAN + v) * LANES);  // in order
#pragma GCC unroll 4
        for (int h = 0; h < HEADS; h++) sums[h][v] += weights[h * stride + j] * value;
      }
    for (int h = 0; h < HEADS; h++)
      for (int v = 0; v < SPAN; v++) out[h * VECTORS + column + v] += sums[h][v];
  }
}

// query, out: [rows, key_heads x GROUP, size]. key, value: [rows, key_heads, size]. table: [rows, width].
// keys: [pages, key_heads, SIZE, PAGE]. values: [pages, key_heads, PAGE, VALUE_SIZE]. sinks: [heads], or null.
void attend(const number *query, const number *key, const number *value, number *out, const float *sinks, number *keys,
            number *values, const int64_t *table, const int64_t *positions, int64_t rows, int64_t width,
            int64_t key_heads, int64_t window, int64_t chunked, int64_t threads, float scale, float cap) {
#pragma omp parallel num_threads(threads)
  {
    const int64_t stride = width * PAGE + LANES;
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
            store(out + head * VALUE_SIZE + v * LANES, mixed[v] / totals[v / VECTORS]);
        }
      }
    free(weights);
  }
}
