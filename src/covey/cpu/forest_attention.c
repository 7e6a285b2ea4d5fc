// Attention over a whole forest and its gradient, with a running softmax (Dao et al. 2022). Build flag: SIZE, a head's.
//
// A block is QUERIES queries that share a key head, one in each lane. It meets the keys that any of them sees, a run at
// a time. Key j is seen by the token at place i if j <= i < ends[j] and oldest[i] <= positions[j]. Places count among
// the keys, of which the first `past` have no query.
#include <math.h>

#include "vec.h"

#define QUERIES 32
#define VECTORS (QUERIES / LANES)
#define RUN 48  // the most keys at a time
#define ALIGNED __attribute__((aligned(64)))
#define AS_VEC(x, v) (((vec *)(x))[v])

// c[rows, vectors] (+)= a[rows, depth] b[depth, vectors]. Rows of b and c are `width` apart.
INLINE void tile(const int rows, const int vectors, const int adds, float *c, const float *a, int a_row, int a_column,
                 const float *b, int depth, int width) {
  vec sums[6][2] = {0};
  for (int k = 0; k < depth; k++, a += a_column, b += width) {
    const vec of_b[] = {in_register(AS_VEC(b, 0)), in_register(AS_VEC(b, vectors - 1))};
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++)
#pragma GCC unroll 2
      for (int v = 0; v < vectors; v++) sums[i][v] += a[i * a_row] * of_b[v];
  }
#pragma GCC unroll 6
  for (int i = 0; i < rows; i++)
#pragma GCC unroll 2
    for (int v = 0; v < vectors; v++)
      AS_VEC(c + i * width, v) = adds ? AS_VEC(c + i * width, v) + sums[i][v] : sums[i][v];
}

INLINE void product(const int adds, float *c, const float *a, int rows, int a_row, int a_column, const float *b,
                    int depth, const int width) {
  const int vectors = width % (2 * LANES) ? 1 : 2;
  for (int at = 0; at < width; at += vectors * LANES) {
    int i = 0;
#define TILES_OF(n) \
  for (; i + n <= rows; i += n) \
    tile(n, vectors, adds, c + i * width + at, a + i * a_row, a_row, a_column, b + at, depth, width);
    TILES_OF(6) TILES_OF(4) TILES_OF(1)
  }
}

// out[count, QUERIES] = keys[count, SIZE] columns[SIZE, QUERIES].
static void dots(float *out, const float *keys, int count, const float *columns) {
  product(0, out, keys, count, SIZE, 1, columns, SIZE, QUERIES);
}

// columns[SIZE, QUERIES] += keys[count, SIZE]^T weights[count, QUERIES].
static void add_to_queries(float *columns, const float *keys, int count, const float *weights) {
  product(1, columns, keys, SIZE, 1, SIZE, weights, count, QUERIES);
}

// keys[count, SIZE] += weights[count, QUERIES] rows[QUERIES, SIZE].
static void add_to_keys(float *keys, const float *weights, int count, const float *rows) {
  product(1, keys, weights, count, QUERIES, 1, rows, QUERIES, SIZE);
}

typedef struct {
  const int32_t *ends, *positions, *oldest;
  int64_t tokens, past, key_heads, group;
} Forest;

typedef struct {
  int32_t place[QUERIES] ALIGNED, oldest[QUERIES], least_oldest, count;  // spare lanes repeat the last query
  int64_t at[QUERIES];                                                   // token x heads + head
} Block;

static inline int64_t blocks_in(Forest f) { return (f.tokens * f.group + QUERIES - 1) / QUERIES; }

static Block block_of(Forest f, int64_t key_head, int64_t number) {
  const int64_t first = number * QUERIES, left = f.tokens * f.group - first;
  Block block = {.count = left < QUERIES ? left : QUERIES, .least_oldest = INT32_MAX};
  for (int q = 0; q < QUERIES; q++) {
    const int64_t query = first + (q < left ? q : left - 1), token = query / f.group;
    block.place[q] = f.past + token;
    block.oldest[q] = f.oldest[token];
    block.at[q] = (token * f.key_heads + key_head) * f.group + query % f.group;
    if (block.oldest[q] < block.least_oldest) block.least_oldest = block.oldest[q];
  }
  return block;
}

// Moves `from` on to the next key that the block may see, and returns how many follow it there. 0 at the end.
static int next_run(Forest f, const Block *block, int *from) {
  const int first = block->place[0], last = block->place[QUERIES - 1];
#define IS_SEEN(j) (f.ends[j] > first && f.positions[j] >= block->least_oldest)
  while (*from <= last && !IS_SEEN(*from)) *from = f.ends[*from] > first ? *from + 1 : f.ends[*from];
  int count = 0;
  while (count < RUN && *from + count <= last && IS_SEEN(*from + count)) count++;
  return count;
}

INLINE vec masked(Forest f, const Block *block, int key, int v, vec scores) {
  const integers place = ((const integers *)block->place)[v], oldest = ((const integers *)block->oldest)[v];
  return where((place >= key) & (place < f.ends[key]) & (oldest <= f.positions[key]), scores, each(-INFINITY));
}

typedef float four __attribute__((vector_size(16), aligned(4)));

// to[columns, rows] = from[rows, columns]^T, a square of four at a time.
INLINE void transpose(float *to, const float *from, const int rows, const int columns) {
  for (int i = 0; i < rows; i += 4)
    for (int j = 0; j < columns; j += 4) {
#define FROM(k) (*(const four *)(from + (i + k) * columns + j))
#define TO(k) (*(four *)(to + (j + k) * rows + i))
      const four top_left = SHUFFLE(FROM(0), FROM(1), 0, 4, 1, 5), top_right = SHUFFLE(FROM(0), FROM(1), 2, 6, 3, 7);
      const four low_left = SHUFFLE(FROM(2), FROM(3), 0, 4, 1, 5), low_right = SHUFFLE(FROM(2), FROM(3), 2, 6, 3, 7);
      TO(0) = SHUFFLE(top_left, low_left, 0, 1, 4, 5);
      TO(1) = SHUFFLE(top_left, low_left, 2, 3, 6, 7);
      TO(2) = SHUFFLE(top_right, low_right, 0, 1, 4, 5);
      TO(3) = SHUFFLE(top_right, low_right, 2, 3, 6, 7);
    }
}

// The block's part of x, times `scale`, in both orders. Spare lanes get 0.
static void gather(const Block *block, const float *x, float scale, float rows[][SIZE], float columns[][QUERIES]) {
  for (int q = 0; q < QUERIES; q++)
    for (int v = 0; v < SIZE / LANES; v++)
      AS_VEC(rows[q], v) = q < block->count ? scale * AS_VEC(x + block->at[q] * SIZE, v) : each(0);
  transpose(*columns, *rows, QUERIES, SIZE);
}

// Sets the block's part of x to the columns, times `scale`, and over each one's total if there are totals.
// rows: room to work in.
static void scatter(const Block *block, float *x, float scale, const float *totals, float rows[][SIZE],
                    float columns[][QUERIES]) {
  transpose(*rows, *columns, SIZE, QUERIES);
  for (int q = 0; q < block->count; q++) {
    const float factor = totals ? scale / totals[q] : scale;
    for (int v = 0; v < SIZE / LANES; v++) AS_VEC(x + block->at[q] * SIZE, v) = factor * AS_VEC(rows[q], v);
  }
}

// query, out: [tokens, heads, SIZE]. keys, values: [key_heads, past + tokens, SIZE]. log_sum: [tokens, heads].
// sinks: [heads], or null.
void forward(const float *query, const float *keys, const float *values, const float *sinks, float *out, float *log_sum,
             const int32_t *ends, const int32_t *positions, const int32_t *oldest, int64_t tokens, int64_t past,
             int64_t key_heads, int64_t group, int64_t threads, float scale) {
  const Forest f = {ends, positions, oldest, tokens, past, key_heads, group};
  const int64_t blocks = blocks_in(f);
#pragma omp parallel for num_threads(threads) schedule(dynamic, 2)
  for (int64_t task = 0; task < key_heads * blocks; task++) {
    const int64_t own = task / blocks * (past + tokens) * SIZE;
    const Block block = block_of(f, task / blocks, task % blocks);
    float rows[QUERIES][SIZE] ALIGNED, columns[SIZE][QUERIES] ALIGNED, mixed[SIZE][QUERIES] ALIGNED = {0};
    float weights[RUN][QUERIES] ALIGNED, top[QUERIES] ALIGNED, total[QUERIES] ALIGNED;
    gather(&block, query, scale, rows, columns);
    for (int q = 0; q < QUERIES; q++) {  // a query with no finite score and no sink ends as 0 / 0, so the fault shows
      const float sink = sinks ? sinks[block.at[q] % (key_heads * group)] : -INFINITY;
      top[q] = sink == -INFINITY ? -1e30f : sink;
      total[q] = sink != -INFINITY;
    }
    for (int from = 0, count; (count = next_run(f, &block, &from)); from += count) {
      dots(*weights, keys + own + (int64_t)from * SIZE, count, *columns);
      for (int v = 0; v < VECTORS; v++) {
        vec new_top = AS_VEC(top, v), sum = {0};
        for (int j = 0; j < count; j++) {
          const vec score = AS_VEC(weights[j], v) = masked(f, &block, from + j, v, AS_VEC(weights[j], v));
          new_top = where(score > new_top, score, new_top);
        }
        for (int j = 0; j < count; j++) sum += AS_VEC(weights[j], v) = exp_below_zero(AS_VEC(weights[j], v) - new_top);
        const vec shrink = exp_below_zero(AS_VEC(top, v) - new_top);
        for (int d = 0; d < SIZE; d++) AS_VEC(mixed[d], v) *= shrink;
        AS_VEC(total, v) = AS_VEC(total, v) * shrink + sum;
        AS_VEC(top, v) = new_top;
      }
      add_to_queries(*mixed, values + own + (int64_t)from * SIZE, count, *weights);
    }
    scatter(&block, out, 1, total, rows, mixed);
    for (int q = 0; q < block.count; q++) log_sum[block.at[q]] = top[q] + logf(total[q]);
  }
}

// d_keys, d_values: [parts, key_heads, past + tokens, SIZE], zeros. A part has every so-manyth block and its own sums.
void backward(const float *query, const float *keys, const float *values, const float *out, const float *log_sum,
              const float *d_out, float *d_query, float *d_keys, float *d_values, int64_t parts, const int32_t *ends,
              const int32_t *positions, const int32_t *oldest, int64_t tokens, int64_t past, int64_t key_heads,
              int64_t group, int64_t threads, float scale) {
  const Forest f = {ends, positions, oldest, tokens, past, key_heads, group};
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t task = 0; task < parts * key_heads; task++)
    for (int64_t number = task / key_heads; number < blocks_in(f); number += parts) {
      const Block block = block_of(f, task % key_heads, number);
      float rows[QUERIES][SIZE] ALIGNED, columns[SIZE][QUERIES] ALIGNED, d_columns[SIZE][QUERIES] ALIGNED = {0};
      float up_rows[QUERIES][SIZE] ALIGNED, up_columns[SIZE][QUERIES] ALIGNED, log_sums[QUERIES] ALIGNED;
      float weights[RUN][QUERIES] ALIGNED, d_scores[RUN][QUERIES] ALIGNED, along[QUERIES] ALIGNED;
      gather(&block, query, scale, rows, columns);
      gather(&block, d_out, 1, up_rows, up_columns);
      for (int q = 0; q < QUERIES; q++) {
        vec products = {0};
        for (int v = 0; v < SIZE / LANES; v++) products += AS_VEC(up_rows[q], v) * AS_VEC(out + block.at[q] * SIZE, v);
        along[q] = sum_of(products);  // the gradient's part along the output, which the softmax removes
        log_sums[q] = q < block.count ? log_sum[block.at[q]] : INFINITY;
      }
      for (int from = 0, count; (count = next_run(f, &block, &from)); from += count) {
        const int64_t read = (task % key_heads * (past + tokens) + from) * SIZE;
        const int64_t written = (task * (past + tokens) + from) * SIZE;
        dots(*weights, keys + read, count, *columns);
        dots(*d_scores, values + read, count, *up_columns);
        for (int j = 0; j < count; j++)
          for (int v = 0; v < VECTORS; v++) {
            const vec score = masked(f, &block, from + j, v, AS_VEC(weights[j], v));
            const vec weight = AS_VEC(weights[j], v) = exp_below_zero(score - AS_VEC(log_sums, v));
            AS_VEC(d_scores[j], v) = weight * (AS_VEC(d_scores[j], v) - AS_VEC(along, v));
          }
        add_to_keys(d_values + written, *weights, count, *up_rows);
        add_to_keys(d_keys + written, *d_scores, count, *rows);
        add_to_queries(*d_columns, keys + read, count, *d_scores);
      }
      scatter(&block, d_query, scale, NULL, rows, d_columns);
    }
}
