// Decode attention in one call: it stores each row's new key and value, and attends to its prompt and to itself.
// SIZE, the head size, is a build flag.
#include <math.h>
#include <string.h>

#include "vec.h"

#define VECTORS (SIZE / LANES)
#define KEYS 64  // at a time, under a running softmax
_Static_assert(SIZE % LANES == 0, "the head size must be whole vectors");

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

void attend(const float *query, const float *key, const float *value, float *out, const float *prompt_keys,
            const float *prompt_values, float *keys, float *values, const int64_t *slots, const int64_t *prompts,
            const int64_t *at, int64_t rows, int64_t heads, int64_t key_heads, int64_t prompt_capacity,
            int64_t capacity, int64_t window, int64_t threads, float scale, float cap) {
#pragma omp parallel for collapse(2) schedule(dynamic, 2) num_threads(threads)
  for (int64_t group = 0; group < key_heads; group++)
    for (int64_t row = 0; row < rows; row++) {
      const int64_t prompt = prompts[row], end = prompt + at[row] + 1, here = row * key_heads + group;
      const int64_t shared = (slots[row] * key_heads + group) * prompt_capacity, own = here * capacity - prompt;
      memcpy(keys + (own + end - 1) * SIZE, key + here * SIZE, 4 * SIZE);
      memcpy(values + (own + end - 1) * SIZE, value + here * SIZE, 4 * SIZE);
      for (int64_t head = here * (heads / key_heads); head < (here + 1) * (heads / key_heads); head++) {
        const vec *q = (const vec *)(query + head * SIZE);
        vec mixed[VECTORS] = {0}, products[KEYS];
        float top = -1e30f, total = 0, scores[KEYS];
        for (int64_t first = end > window ? end - window : 0, count; first < end; first += count) {
          const int in_prompt = first < prompt;
          const vec *k = (const vec *)(in_prompt ? prompt_keys + (shared + first) * SIZE : keys + (own + first) * SIZE);
          const vec *v = (const vec *)(in_prompt ? prompt_values + (shared + first) * SIZE : values + (own + first) * SIZE);
          count = (in_prompt ? prompt : end) - first, count = count < KEYS ? count : KEYS;
          for (int j = 0; j < count; j++) {
            vec sum = q[0] * k[j * VECTORS];
            for (int d = 1; d < VECTORS; d++) sum += q[d] * k[j * VECTORS + d];
            for (int d = 0; d < SIZE; d += 16) __builtin_prefetch((const float *)v + j * SIZE + d);
            products[j] = sum;
          }
          for (int j = 0; j < count; j++) {
            float sum = 0;
#pragma GCC unroll 16
            for (int d = 0; d < LANES; d++) sum += ((float *)products)[j * LANES + d];
            scores[j] = sum * scale;
          }
          for (int j = 0; cap && j < count; j++) scores[j] = cap * tanhf(scores[j] / cap);
          float new_top = top, mass = 0;
#pragma omp simd reduction(max : new_top)
          for (int j = 0; j < count; j++) new_top = scores[j] > new_top ? scores[j] : new_top;
#pragma omp simd reduction(+ : mass)
          for (int j = 0; j < count; j++) mass += scores[j] = exp_below_zero(scores[j] - new_top);
          const float shrink = exp_below_zero(top - new_top);
          top = new_top, total = total * shrink + mass;
          for (int d = 0; d < VECTORS; d++) mixed[d] *= shrink;
          for (int j = 0; j < count; j++)
            for (int d = 0; d < VECTORS; d++) mixed[d] += scores[j] * v[j * VECTORS + d];
        }
        for (int d = 0; d < VECTORS; d++) ((vec *)(out + head * SIZE))[d] = mixed[d] / total;
      }
    }
}
