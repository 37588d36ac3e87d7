// Attention on the tensor cores. The queries of a span that share one head of keys are numbered
// token by token, and a warp takes 8 or 16 of them. Constants:
//   HEADS
//   CAPPED  whether the scores go through a tanh
//   GATED   whether the output is multiplied by the sigmoid of `gates`

constexpr int GROUP = HEADS / KV_HEADS;
// A warp takes 4 chunks of a key at a time, and 8 of a value.
constexpr int KEY_STEPS = (HEAD_CHUNKS + 3) / 4, VALUE_STEPS = (HEAD_CHUNKS + 7) / 8;

// Scores are kept in base 2. The lowest is finite, so that a query that sees nothing gives no NaN.
constexpr float LOG2_E = 1.44269504f, LOWEST_SCORE = -3e38f;

// A softmax-weighted sum over some of the positions, not yet divided by its total weight.
struct Partial {
  float sums[HEAD_DIM], top, weight;
};

struct Args {
  Rows rows;
  const Chunk* queries;  // [tokens, HEADS, HEAD_DIM], as is `out`
  T* out;
  const T* gates;  // for each token, the heads are 2 * HEAD_DIM apart
  Int gate_stride;
  Float scale, cap;
  Partial* partials;  // [spans, KV_HEADS, queries, splits]; null with one split
  Int splits;
};

inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Query {
  int token, head, position;
  bool exists;  // if not, it repeats the span's last

  Query(const Span& span, int index) {
    exists = index < span.count * GROUP;
    index = min(index, span.count * GROUP - 1);
    token = span.first_token + index / GROUP, position = span.position + index / GROUP;
    head = blockIdx.y * GROUP + index % GROUP;
  }

  size_t offset() const { return (size_t(token) * HEADS + head) * HEAD_DIM; }

  float output(const Args& args, int dim, float sum, float weight) const {
    float value = weight == 0 ? 0 : __fdividef(sum, weight);
    if (!GATED) return value;
    return value *
           sigmoid(widen(args.gates[size_t(token) * args.gate_stride + 2 * head * HEAD_DIM + dim]));
  }
};

// The positions that any of some queries sees.
struct Visible {
  int begin, end, first_column, columns;

  Visible(const Rows& rows, const Span& span, int first_query, int count) {
    begin = rows.first_visible(span, Query(span, first_query).position);
    end = Query(span, first_query + count - 1).position + 1;
    first_column = rows.column(begin), columns = rows.columns;
  }

  // Where a position starts, in chunks. One past the end repeats the last, since the columns
  // there may hold anything.
  int offset(int position) const {
    int column = first_column + min(position, end - 1) - begin;
    return (column < columns ? column : column - columns) * HEAD_CHUNKS;
  }
};

// Joins partial results for one feature, reading BATCH of them at a time.
template <int BATCH, class Parts>
inline void merge(Parts part, int count, int dim, float& sum, float& top, float& weight) {
  sum = weight = 0, top = LOWEST_SCORE;
  for (int first = 0; first < count; first += BATCH) {
    float sums[BATCH], tops[BATCH], weights[BATCH], best = top;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const Partial& partial = part(min(first + i, count - 1));
      sums[i] = partial.sums[dim], tops[i] = partial.top, weights[i] = partial.weight;
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) best = fmaxf(best, tops[i]);
    float factor = power_of_two(top - best);
    sum *= factor, weight *= factor, top = best;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      factor = first + i < count ? power_of_two(tops[i] - best) : 0;
      sum += factor * sums[i], weight += factor * weights[i];
    }
  }
}

// One lane's part of a warp's running softmax, for query `line` and, with two HALVES, `line + 8`.
template <int HALVES>
struct Softmax {
  int line = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
  Chunk queries[KEY_STEPS][2] = {};
  int first[HALVES], last[HALVES];
  float top[HALVES], weight[HALVES] = {};
  // Element `[step][i][2 * half + odd]` is feature `i` of chunk `8 * step + 2 * part + odd`.
  float sums[VALUE_STEPS][8][4] = {};

  Softmax(const Args& args, const Span& span, int first_query) {
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
      Query query(span, first_query + 8 * half + line);
      first[half] = args.rows.first_visible(span, query.position), last[half] = query.position;
      top[half] = LOWEST_SCORE;
#pragma unroll
      for (int step = 0; step < KEY_STEPS; step++) {
        int chunk = 4 * step + part;
        if (chunk < HEAD_CHUNKS) queries[step][half] = args.queries[query.offset() / 8 + chunk];
      }
    }
  }

  // Chunks past a head's end repeat its last. They meet zeros in the query, or give unused sums.
  int key_chunk(int step) const { return min(4 * step + part, HEAD_CHUNKS - 1); }
  int value_chunk(int step) const { return min(8 * step + line, HEAD_CHUNKS - 1); }

  // The positions whose keys and values this lane needs, of each 16.
  int key_position(int i) const { return 8 * i + line; }
  int value_position(int i) const { return i / 2 * 8 + 2 * part + i % 2; }

  // Adds 16 * BLOCKS positions. `key(i, step)` and `value(i, step)` give this lane's chunks.
  template <int BLOCKS, class Key, class Value>
  void add(const Args& args, int begin, Key key, Value value) {
    float scores[2 * BLOCKS][4] = {};
#pragma unroll
    for (int step = 0; step < KEY_STEPS; step++) {
#pragma unroll
      for (int i = 0; i < 2 * BLOCKS; i++) {
        Chunk chunk = key(i, step);
        add_product(scores[i], queries[step][0], queries[step][1], chunk, 0);
        add_product(scores[i], queries[step][0], queries[step][1], chunk, 1);
      }
    }
#pragma unroll
    for (int half = 0; half < HALVES; half++) weigh(args, begin, half, scores);
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      Pair weights[4] = {};
#pragma unroll
      for (int i = 0; i < 2 * HALVES; i++) {
        const float* pair = &scores[2 * block + i % 2][i / 2 * 2];
        weights[i % 2 * 2 + i / 2] = narrow(pair[0], pair[1]);
      }
#pragma unroll
      for (int step = 0; step < VALUE_STEPS; step++) {
        Chunk v[4];
#pragma unroll
        for (int i = 0; i < 4; i++) v[i] = value(4 * block + i, step);
#pragma unroll
        for (int i = 0; i < 8; i++) {
          add_product(sums[step][i], weights,
                      {zip(v[0].pairs[i / 2], v[1].pairs[i / 2], i % 2),
                       zip(v[2].pairs[i / 2], v[3].pairs[i / 2], i % 2)});
        }
      }
    }
  }

  // Turns one query's products into the weights of its values.
  template <int COUNT>
  void weigh(const Args& args, int begin, int half, float (&scores)[COUNT][4]) {
    bool is_masked = begin < first[half] || begin + 8 * COUNT > last[half] + 1;
    float best = top[half];
#pragma unroll
    for (int i = 0; i < 2 * COUNT; i++) {
      float& score = scores[i / 2][2 * half + i % 2];
      score = CAPPED ? tanhf(score * (args.scale / args.cap)) * (args.cap * LOG2_E)
                     : score * (args.scale * LOG2_E);
    }
    if (is_masked) {
#pragma unroll
      for (int i = 0; i < 2 * COUNT; i++) {
        int position = begin + value_position(i);
        if (position < first[half] || position > last[half]) {
          scores[i / 2][2 * half + i % 2] = __uint_as_float(0xff800000);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * COUNT; i++) best = fmaxf(best, scores[i / 2][2 * half + i % 2]);
    for (int bit = 1; bit < 4; bit *= 2) best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, bit));
    float factor = power_of_two(top[half] - best);
    top[half] = best, weight[half] *= factor;
#pragma unroll
    for (int i = 0; i < 2 * COUNT; i++) {
      float& score = scores[i / 2][2 * half + i % 2];
      weight[half] += score = power_of_two(score - best);
    }
#pragma unroll
    for (int i = 0; i < 16 * VALUE_STEPS; i++) sums[i / 16][i / 2 % 8][2 * half + i % 2] *= factor;
  }
};
