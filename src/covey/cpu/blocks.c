// The small operations around a layer's products, each in one pass over memory, with their gradients.
#include <math.h>

#include "vec.h"

#define FEW 16384  // numbers; fewer are not worth waking a thread for

static inline float inverse_rms(const float *x, int64_t size, float eps) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < size; i++) squares += x[i] * x[i];
  return 1 / sqrtf(squares / size + eps);
}

// out[rows, size] = x / rms(x) * (offset + weight).
void norm(const float *x, const float *weight, float *restrict out, int64_t rows, int64_t size, int64_t threads,
          float offset, float eps) {
#pragma omp parallel for num_threads(threads) if (rows * size > FEW)
  for (int64_t at = 0; at < rows * size; at += size) {
    const float scale = inverse_rms(x + at, size, eps);
    for (int64_t i = 0; i < size; i++) out[at + i] = x[at + i] * scale * (offset + weight[i]);
  }
}

// d_weight: [runs, size], zeros. Each run of rows has a sum of its own, so the number of threads changes no bit.
void norm_backward(const float *x, const float *weight, const float *d_out, float *restrict d_x,
                   float *restrict d_weight, int64_t rows, int64_t size, int64_t runs, int64_t threads, float offset,
                   float eps) {
#pragma omp parallel for num_threads(threads) if (rows * size > FEW)
  for (int64_t run = 0; run < runs; run++)
    for (int64_t at = run * rows / runs * size; at < (run + 1) * rows / runs * size; at += size) {
      const float scale = inverse_rms(x + at, size, eps);
      float along = 0;  // the gradient's part along x, which the norm removes
#pragma omp simd reduction(+ : along)
      for (int64_t i = 0; i < size; i++) along += d_out[at + i] * (offset + weight[i]) * x[at + i];
      along *= scale / size;
      for (int64_t i = 0; i < size; i++) {
        const float normed = x[at + i] * scale;
        d_x[at + i] = scale * (d_out[at + i] * (offset + weight[i]) - normed * along);
        d_weight[run * size + i] += d_out[at + i] * normed;
      }
    }
}

INLINE vec sigmoid(vec x) {
  const vec small = exp_below_zero(where(x < 0, x, -x));
  return where(x < 0, small, each(1)) / (1 + small);
}

// out = gate x sigmoid(a gate + b gate^3) x up. That is SiLU for some a and b, and GELU's tanh form for others.
void gated(const float *gate, const float *up, float *out, int64_t count, int64_t threads, float a, float b) {
#pragma omp parallel for num_threads(threads) if (count > FEW)
  for (int64_t i = 0; i < count; i += LANES) {
    const vec x = load_some(gate + i, count - i), open = sigmoid(x * (a + b * x * x));
    store_some(out + i, count - i, x * open * load_some(up + i, count - i));
  }
}

void gated_backward(const float *gate, const float *up, const float *d_out, float *d_gate, float *d_up, int64_t count,
                    int64_t threads, float a, float b) {
#pragma omp parallel for num_threads(threads) if (count > FEW)
  for (int64_t i = 0; i < count; i += LANES) {
    const vec x = load_some(gate + i, count - i), open = sigmoid(x * (a + b * x * x));
    const vec slope = open * (1 + x * (1 - open) * (a + 3 * b * x * x)), upstream = load_some(d_out + i, count - i);
    store_some(d_gate + i, count - i, upstream * load_some(up + i, count - i) * slope);
    store_some(d_up + i, count - i, upstream * x * open);
  }
}

// Rotary positions: the first `turned` numbers of each head turn in pairs (i, i + turned / 2).
// x, out: [tokens, heads, size], x with the given strides. cos, sin: [tokens, turned]. back: the transposed map.
void rotate(const float *x, const float *cos, const float *sin, float *restrict out, int64_t tokens, int64_t heads,
            int64_t size, int64_t turned, int64_t token_stride, int64_t head_stride, int64_t back, int64_t threads) {
  const int64_t half = turned / 2;
  const float sign = back ? -1 : 1;
#pragma omp parallel for num_threads(threads) if (tokens * heads * size > FEW)
  for (int64_t token = 0; token < tokens; token++)
    for (int64_t head = 0; head < heads; head++) {
      const float *from = x + token * token_stride + head * head_stride, *c = cos + token * turned;
      const float *first_sin = sin + token * turned + back * half, *second_sin = sin + token * turned + !back * half;
      float *to = out + (token * heads + head) * size;
#pragma omp simd
      for (int64_t i = 0; i < half; i++) {
        to[i] = from[i] * c[i] - sign * from[half + i] * first_sin[i];
        to[half + i] = from[half + i] * c[half + i] + sign * from[i] * second_sin[i];
      }
      for (int64_t i = turned; i < size; i++) to[i] = from[i];
    }
}

INLINE vec scaled_logits(const float *x, int64_t left, float scale) {
  vec logits = scale * load_some(x, left);
  for (int64_t lane = left; lane < LANES; lane++) logits[lane] = -INFINITY;
  return logits;
}

// out = softmax(scale x), for each row of x[rows, size]. out may be x, or null.
// summary: [rows, 3], the largest of scale x, the log of the sum of exp(scale x - that), and the entropy.
void softmax(const float *x, float *out, float *summary, int64_t rows, int64_t size, int64_t threads, float scale) {
#pragma omp parallel for num_threads(threads) if (rows * size > FEW)
  for (int64_t row = 0; row < rows; row++) {
    const int64_t start = row * size, end = start + size;
    vec tops = each(-INFINITY), totals = {0}, moments = {0};
    for (int64_t i = start; i < end; i += LANES) {
      const vec logits = scaled_logits(x + i, end - i, scale);
      tops = where(logits > tops, logits, tops);
    }
    const float top = largest_of(tops);
    for (int64_t i = start; i < end; i += LANES) {
      const vec below = scaled_logits(x + i, end - i, scale) - top, weights = exp_below_zero(below);
      totals += weights;
      moments += where(weights > 0, weights * below, each(0));
      if (out) store_some(out + i, end - i, weights);
    }
    const float total = sum_of(totals), share = 1 / total;
    for (int64_t i = start; out && i < end; i++) out[i] *= share;
    summary[3 * row] = top;
    summary[3 * row + 1] = logf(total);
    summary[3 * row + 2] = logf(total) - sum_of(moments) * share;
  }
}

// Copies each row of x[rows, size] to the row of `to` that is its destination, unless that is negative.
void scatter_rows(const float *x, float *to, const int64_t *destinations, int64_t rows, int64_t size, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * size > FEW)
  for (int64_t row = 0; row < rows; row++)
    if (destinations[row] >= 0) memcpy(to + destinations[row] * size, x + row * size, sizeof(float) * size);
}
