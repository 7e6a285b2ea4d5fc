// A vector of floats as wide as this machine's, and what C lacks for one.
#include <math.h>
#include <stdint.h>
#include <string.h>

#if !defined(LANES) && defined(__AVX512F__)
#define LANES 16
#elif !defined(LANES)
#define LANES 8
#endif
#define INLINE static inline __attribute__((always_inline))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2)));  // numbers in bf16

// Of two vectors side by side, the lanes that have those numbers.
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(sizeof(a))))){__VA_ARGS__})
#endif

// is: the result of a comparison.
INLINE vec where(integers is, vec a, vec b) { return (vec)((is & (integers)a) | (~is & (integers)b)); }

INLINE vec each(float x) { return x - (vec){0}; }

// Or GCC loads it again for each use, and the loads become the limit.
INLINE vec in_register(vec x) {
#ifdef __AVX__
  __asm__("" : "+v"(x));
#endif
  return x;
}

INLINE float sum_of(vec x) {
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += x[lane];
  return sum;
}

INLINE float largest_of(vec x) {
  float largest = x[0];
  for (int lane = 1; lane < LANES; lane++) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
}

INLINE vec widened(halves x) { return (vec)(__builtin_convertvector(x, words) << 16); }

// The nearest bf16, with ties to even, as in torch.
INLINE halves narrowed(vec x) {
  const words bits = (words)where(x != x, each(NAN), x);
  return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, halves);
}

// These two touch no more than `left` numbers.
INLINE vec load_some(const float *from, int64_t left) {
  if (left >= LANES) return *(const vec *)from;
  float some[LANES] = {0};
  memcpy(some, from, 4 * left);
  return *(vec *)some;
}

INLINE void store_some(float *to, int64_t left, vec x) {
  if (left >= LANES) *(vec *)to = x;
  else memcpy(to, &(vec[]){x}, 4 * left);
}

// The log of a normal number above 0, to fp32 rounding: it is 2^n f, with f near 1, and log f is a series.
INLINE vec log_of(vec x) {
  const integers n = ((integers)x - 0x3f3504f3) >> 23;  // the bits of the root of a half
  const vec f = (vec)((integers)x - n * (1 << 23)), z = (f - 1) / (f + 1), square = z * z;
  const vec series = 1 + square * (1.0f / 3 + square * (1.0f / 5 + square * (1.0f / 7 + square * (1.0f / 9))));
  return __builtin_convertvector(n, vec) * 0.693147181f + 2 * z * series;
}

// e^x for x <= 0, to fp32 rounding: 2^n times the series of what is left.
// Below e^-80 it is 0, as tiny numbers are slow.
INLINE vec exp_below_zero(vec x) {
  const integers is_tiny = x < -80;
  x = where(is_tiny, each(0), x);
  const integers n = __builtin_convertvector(x * 1.44269504f - 0.5f, integers);
  const vec whole = __builtin_convertvector(n, vec), r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  const vec tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
  const vec series = 1 + r * (1 + r * (1.0f / 2 + r * (1.0f / 6 + r * tail)));
  return where(is_tiny, each(0), series * (vec)((n + 127) << 23));
}
