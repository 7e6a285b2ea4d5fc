// The small operations around a layer's products, each in one pass over memory, with their gradients.
// They compute in fp32. A `void *` is followed by whether it points to bf16, or else to fp32.
#include <math.h>

#include "vec.h"

#define FEW 16384  // numbers; fewer are not worth waking a thread for

// These two touch no more than `left` numbers.
INLINE vec load(const void *from, int64_t is_bf16, int64_t at, int64_t left) {
  if (!is_bf16) return load_some((const float *)from + at, left);
  halves bits;
  if (left >= LANES) {
    bits = *(const halves *)((const uint16_t *)from + at);
  } else {
    uint16_t some[LANES] = {0};
    memcpy(some, (const uint16_t *)from + at, 2 * left);
    bits = *(halves *)some;
  }
  return widened(bits);
}

INLINE void store(void *to, int64_t is_bf16, int64_t at, int64_t left, vec x) {
  if (!is_bf16) return store_some((float *)to + at, left, x);
  const halves bits = narrowed(x);
  if (left >= LANES) *(halves *)((uint16_t *)to + at) = bits;
  else memcpy((uint16_t *)to + at, &(halves[]){bits}, 2 * left);
}

#define EACH_VECTOR(size) for (int64_t i = 0, left = (size); left > 0; i += LANES, left -= LANES)
#define LOAD(name, start) load(name, name##_bf16, (start) + i, left)
#define STORE(name, start, x) store(name, name##_bf16, (start) + i, left, x)

static float inverse_rms(const void *x, int64_t x_bf16, int64_t start, int64_t size, float eps) {
  vec squares = {0};
  EACH_VECTOR(size) {
    const vec values = LOAD(x, start);
    squares += values * values;
  }
  return 1 / sqrtf(sum_of(squares) / size + eps);
}

// out[rows, size] = x / rms(x) * (offset + weight), and so is twin, unless it is null.
// With a branch, total = x + branch stands for x. The rows of x are numbered through two axes, the second of `inner`.
void norm(const void *x, int64_t x_bf16, const void *branch, int64_t branch_bf16, const void *weight,
          int64_t weight_bf16, void *total, int64_t total_bf16, void *out, int64_t out_bf16, void *twin,
          int64_t twin_bf16, int64_t rows, int64_t inner, int64_t outer_stride, int64_t inner_stride, int64_t size,
          int64_t threads, float offset, float eps) {
  const void *source = branch ? total : x;
  const int64_t source_bf16 = branch ? total_bf16 : x_bf16;
#pragma omp parallel for num_threads(threads) if (rows * size > FEW)
  for (int64_t row = 0; row < rows; row++) {
    const int64_t at = row * size;
    int64_t start = row / inner * outer_stride + row % inner * inner_stride;
    if (branch) {
      EACH_VECTOR(size) STORE(total, at, LOAD(x, start) + LOAD(branch, at));
      start = at;
    }
    const float scale = inverse_rms(source, source_bf16, start, size, eps);
    EACH_VECTOR(size) {
      const vec normed = LOAD(source, start) * scale * (offset + LOAD(weight, 0));
      STORE(out, at, normed);
      if (twin) STORE(twin, at, normed);
    }
  }
}

// The output's gradient is the sum of up to three terms. d_weights: [runs, size], zeros; or null.
// Each run of rows has a sum of its own, so the number of threads changes no bit.
void norm_backward(const void *x, int64_t x_bf16, const void *weight, int64_t weight_bf16, const void *first,
                   int64_t first_bf16, const void *second, int64_t second_bf16, const void *third, int64_t third_bf16,
                   void *d_x, int64_t d_x_bf16, float *d_weights, int64_t rows, int64_t inner, int64_t outer_stride,
                   int64_t inner_stride, int64_t size, int64_t runs, int64_t threads, float offset, float eps) {
#pragma omp parallel for num_threads(threads) if (rows * size > FEW)
  for (int64_t run = 0; run < runs; run++)
    for (int64_t row = run * rows / runs; row < (run + 1) * rows / runs; row++) {
      const int64_t at = row * size, start = row / inner * outer_stride + row % inner * inner_stride;
      const float scale = inverse_rms(x, x_bf16, start, size, eps);
      vec d_normed[size / LANES + 1], products = {0};
      EACH_VECTOR(size) {
        const vec normed = LOAD(x, start) * scale;
        vec d_out = LOAD(first, at);
        if (second) d_out += LOAD(second, at);
        if (third) d_out += LOAD(third, at);
        d_normed[i / LANES] = d_out * (offset + LOAD(weight, 0));
        products += d_normed[i / LANES] * normed;
        if (!d_weights) continue;
        float *d_weight = d_weights + run * size + i;
        store_some(d_weight, left, load_some(d_weight, left) + d_out * normed);
      }
      const float along = sum_of(products) / size;  // the gradient's part along x, which the norm removes
      EACH_VECTOR(size) STORE(d_x, at, scale * (d_normed[i / LANES] - LOAD(x, start) * scale * along));
    }
}

// out[count] = x + y, or with no y just x, in the type of out.
void add(const void *x, int64_t x_bf16, const void *y, int64_t y_bf16, void *out, int64_t out_bf16, int64_t count) {
  EACH_VECTOR(count) STORE(out, 0, y ? LOAD(x, 0) + LOAD(y, 0) : LOAD(x, 0));
}

INLINE vec sigmoid(vec x) {
  const vec small = exp_below_zero(where(x < 0, x, -x));
  return where(x < 0, small, each(1)) / (1 + small);
}

// out = gate x sigmoid(a gate + b gate^3) x up. That is SiLU for some a and b, and GELU's tanh form for others.
// Given d_out it goes backward, and out is the gate's gradient.
void gated(const void *gate, int64_t gate_bf16, const void *up, int64_t up_bf16, const void *d_out, int64_t d_out_bf16,
           void *out, int64_t out_bf16, void *d_up, int64_t d_up_bf16, int64_t rows, int64_t gate_stride,
           int64_t up_stride, int64_t size, int64_t threads, float a, float b) {
#pragma omp parallel for num_threads(threads) if (rows * size > FEW)
  for (int64_t row = 0; row < rows; row++)
    EACH_VECTOR(size) {
      const vec x = LOAD(gate, row * gate_stride), factor = LOAD(up, row * up_stride);
      const vec open = sigmoid(x * (a + b * x * x));
      if (d_out) {
        const vec slope = open * (1 + x * (1 - open) * (a + 3 * b * x * x)), upstream = LOAD(d_out, row * size);
        STORE(out, row * size, upstream * factor * slope);
        STORE(d_up, row * size, upstream * x * open);
      } else {
        STORE(out, row * size, x * open * factor);
      }
    }
}

// Rotary positions: the first `turned` numbers of each head turn in pairs (i, i + turned / 2).
// x, out: [tokens, heads, size], x with the given strides. cos, sin: [tokens, turned]. back: the transposed map.
void rotate(const void *x, int64_t x_bf16, const void *cos, int64_t cos_bf16, const void *sin, int64_t sin_bf16,
            void *out, int64_t out_bf16, int64_t tokens, int64_t heads, int64_t size, int64_t turned,
            int64_t token_stride, int64_t head_stride, int64_t back, int64_t threads) {
  const int64_t half = turned / 2;
  const float sign = back ? -1 : 1;
#pragma omp parallel for num_threads(threads) if (tokens * heads * size > FEW)
  for (int64_t token = 0; token < tokens; token++)
    for (int64_t head = 0; head < heads; head++) {
      const int64_t from = token * token_stride + head * head_stride, to = (token * heads + head) * size;
      const int64_t angles = token * turned;
      EACH_VECTOR(half) {
        const vec first = LOAD(x, from), second = LOAD(x, from + half);
        STORE(out, to, first * LOAD(cos, angles) - sign * second * LOAD(sin, angles + back * half));
        STORE(out, to + half, second * LOAD(cos, angles + half) + sign * first * LOAD(sin, angles + !back * half));
      }
      EACH_VECTOR(size - turned) STORE(out, to + turned, LOAD(x, from + turned));
    }
}

INLINE vec scaled_logits(vec x, int64_t left, float scale) {
  vec logits = scale * x;
  for (int64_t lane = left; lane < LANES; lane++) logits[lane] = -INFINITY;
  return logits;
}

INLINE float top_logit(const void *x, int64_t x_bf16, int64_t start, int64_t size, float scale) {
  vec tops = each(-INFINITY);
  EACH_VECTOR(size) {
    const vec logits = scaled_logits(LOAD(x, start), left, scale);
    tops = where(logits > tops, logits, tops);
  }
  return largest_of(tops);
}

// out = factor x softmax(scale x), for each row of x[rows, size]. out may be x, or null. factors: [rows], or null.
// summary: [rows, 3], the largest of scale x, the log of the sum of exp(scale x - that), and the entropy.
void softmax(const void *x, int64_t x_bf16, void *out, int64_t out_bf16, const float *factors, float *summary,
             int64_t rows, int64_t size, int64_t threads, float scale) {
#pragma omp parallel for num_threads(threads) if (rows * size > FEW)
  for (int64_t row = 0; row < rows; row++) {
    const int64_t start = row * size;
    const float top = top_logit(x, x_bf16, start, size, scale);
    vec totals = {0}, moments = {0};
    EACH_VECTOR(size) {
      const vec below = scaled_logits(LOAD(x, start), left, scale) - top, weights = exp_below_zero(below);
      totals += weights;
      moments += where(weights > 0, weights * below, each(0));
      if (out && !out_bf16) STORE(out, start, weights);
    }
    const float total = sum_of(totals), share = (factors ? factors[row] : 1) / total;
    if (out) EACH_VECTOR(size) {  // bf16 would round the weights twice, so they are computed again
      const vec weights = out_bf16 ? exp_below_zero(scaled_logits(LOAD(x, start), left, scale) - top) : LOAD(out, start);
      STORE(out, start, weights * share);
    }
    summary[3 * row] = top;
    summary[3 * row + 1] = logf(total);
    summary[3 * row + 2] = logf(total) - sum_of(moments) / total;
  }
}

typedef struct {
  const void *x;
  int64_t x_bf16, start;
  float scale, top, log_total;
} distribution;

INLINE vec logprobs(distribution of, int64_t i, int64_t left) {
  return scaled_logits(load(of.x, of.x_bf16, of.start + i, left), left, of.scale) - of.top - of.log_total;
}

static distribution distribution_of(const void *x, int64_t x_bf16, int64_t start, int64_t size, float scale) {
  distribution found = {x, x_bf16, start, scale, top_logit(x, x_bf16, start, size, scale), 0};
  vec totals = {0};
  EACH_VECTOR(size) totals += exp_below_zero(logprobs(found, i, left));
  found.log_total = logf(sum_of(totals));
  return found;
}

// s and t are the student's and the teacher's probabilities, and m is their mixture, or the other one in a plain KL.
typedef struct {
  vec s, t, s_log_s_over_m, t_log_t_over_m;
} terms;

INLINE terms terms_of(vec log_s, vec log_t, float beta) {
  const vec s = exp_below_zero(log_s), t = exp_below_zero(log_t), gap = log_s - log_t;
  vec s_over_m = gap, t_over_m = -gap;
  if (beta > 0 && beta < 1) {
    const vec ratio = exp_below_zero(where(gap > 0, -gap, gap));  // of the smaller to the larger
    const vec larger_over_m = -log_of(where(gap > 0, (1 - beta) + beta * ratio, beta + (1 - beta) * ratio));
    s_over_m = where(gap > 0, larger_over_m, larger_over_m + gap);
    t_over_m = where(gap > 0, larger_over_m - gap, larger_over_m);
  }
  return (terms){s, t, where(s == 0, s, s * s_over_m), where(t == 0, t, t * t_over_m)};
}

// values[rows] = `generalised_jsd` of functional/_divergence.py, for the student's logits x and the teacher's y.
// out = factor x its gradient with respect to x. out may be x, or null.
void divergence(const void *x, int64_t x_bf16, const void *y, int64_t y_bf16, void *out, int64_t out_bf16,
                const float *factors, float *values, int64_t rows, int64_t size, int64_t x_stride, int64_t y_stride,
                int64_t out_stride, int64_t threads, float x_scale, float y_scale, float beta) {
#pragma omp parallel for num_threads(threads) if (rows * size > FEW)
  for (int64_t row = 0; row < rows; row++) {
    const distribution student = distribution_of(x, x_bf16, row * x_stride, size, x_scale);
    const distribution teacher = distribution_of(y, y_bf16, row * y_stride, size, y_scale);
    vec of_student = {0}, of_teacher = {0};
    EACH_VECTOR(size) {
      const terms each_token = terms_of(logprobs(student, i, left), logprobs(teacher, i, left), beta);
      of_student += each_token.s_log_s_over_m;
      of_teacher += each_token.t_log_t_over_m;
    }
    const float from_student = sum_of(of_student), from_teacher = sum_of(of_teacher);
    values[row] = beta == 0 ? from_teacher : beta == 1 ? from_student : beta * from_teacher + (1 - beta) * from_student;
    const float factor = factors[row] * x_scale * (beta == 1 ? 1 : 1 - beta);
    if (out) EACH_VECTOR(size) {
      const terms at = terms_of(logprobs(student, i, left), logprobs(teacher, i, left), beta);
      STORE(out, row * out_stride, factor * (beta == 0 ? at.s - at.t : at.s_log_s_over_m - at.s * from_student));
    }
  }
}

// Copies each row of x[rows, size] to the row of `to` that is its destination, unless that is negative.
void scatter_rows(const float *x, float *to, const int64_t *destinations, int64_t rows, int64_t size, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * size > FEW)
  for (int64_t row = 0; row < rows; row++)
    if (destinations[row] >= 0) memcpy(to + destinations[row] * size, x + row * size, sizeof(float) * size);
}

// Each call is the address of a kernel's twin, and then the array that the twin takes. See `Kernel` in build.py.
void call_in_turn(void ***calls, int64_t count) {
  for (int64_t i = 0; i < count; i++) ((void (*)(void **))calls[i][0])(calls[i] + 1);
}
