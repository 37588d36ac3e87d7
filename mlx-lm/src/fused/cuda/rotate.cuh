// Gives the queries and keys their norms and RoPE, and stores the keys and values in the cache.
// A warp takes one head of one token, and the grid's second axis is the spans. Constants:
//   HEADS
//   GATED        whether a gate follows each query
//   TURNING      how many of a head's features turn
//   INTERLEAVED  whether neighbours turn together, and not the two halves of those

constexpr int ALL_HEADS = HEADS + 2 * KV_HEADS, PAIRS = (HEAD_DIM / 2 + 31) / 32;

struct Norm {
  const T* gain;      // null for no norm
  Float offset, eps;  // the offset is added to the gain
};

struct Args {
  Rows rows;
  const T* qkv;
  T* queries;
  Norm query_norm, key_norm;
  const float* periods;  // null for the powers of `base`
  Float base, scale, turning_gain;
};

KERNEL(32 * WARPS) {
  let_next_kernel_start();
  const Rows& rows = args.rows;
  Span span = rows.spans[blockIdx.y];
  int warp = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  int index = warp / ALL_HEADS, head = warp % ALL_HEADS;
  if (index >= span.count) return;
  size_t token = span.first_token + index;
  int position = span.position + index;
  bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
  const Norm& norm = is_query ? args.query_norm : args.key_norm;
  bool is_normed = norm.gain && !is_value;

  int2 features[PAIRS];
  float2 gains[PAIRS], turns[PAIRS];
#pragma unroll
  for (int i = 0; i < PAIRS; i++) {
    int pair = min(32 * i + lane, HEAD_DIM / 2 - 1);
    bool is_turning = pair < TURNING / 2 && !is_value;
    features[i] =
        is_turning && !INTERLEAVED ? int2{pair, pair + TURNING / 2} : int2{2 * pair, 2 * pair + 1};
    gains[i] = {1, 1}, turns[i] = {1, 0};
    if (is_normed) {
      gains[i] = {widen(norm.gain[features[i].x]) + norm.offset,
                  widen(norm.gain[features[i].y]) + norm.offset};
    }
    if (is_turning) {
      float period =
          args.periods ? args.periods[pair] : powf(args.base, 2.0f * pair / max(TURNING, 1));
      sincosf(position * args.scale / period, &turns[i].y, &turns[i].x);
      if (is_query) turns[i].x *= args.turning_gain, turns[i].y *= args.turning_gain;
    }
  }
  const T* from =
      args.qkv + (token * (ALL_HEADS + GATED * HEADS) + head + GATED * min(head, HEADS)) * HEAD_DIM;
  T* to = args.queries + (token * HEADS + head) * HEAD_DIM;
  if (!is_query) {
    size_t at = rows.offset(span, (head - HEADS) % KV_HEADS) + rows.column(position) * HEAD_CHUNKS;
    to = reinterpret_cast<T*>((is_value ? rows.values : rows.keys) + at);
  }
  wait_for_last_kernel();

  float2 pairs[PAIRS];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < PAIRS; i++) {
    pairs[i] = {widen(from[features[i].x]), widen(from[features[i].y])};
    if (32 * i + lane < HEAD_DIM / 2) squares += pairs[i].x * pairs[i].x + pairs[i].y * pairs[i].y;
  }
  float shrink = is_normed ? rsqrtf(lane_sum(squares) / HEAD_DIM + norm.eps) : 1;
#pragma unroll
  for (int i = 0; i < PAIRS; i++) {
    if (32 * i + lane >= HEAD_DIM / 2) break;
    float a = pairs[i].x * shrink * gains[i].x, b = pairs[i].y * shrink * gains[i].y;
    to[features[i].x] = narrow(a * turns[i].x - b * turns[i].y);
    to[features[i].y] = narrow(a * turns[i].y + b * turns[i].x);
  }
}
