// Attention for tokens that each see a run of columns in one row of a pool.
//
// A block takes one token, and SHARE query heads that have the same keys, which it reads once.
// Constants: HEADS, KV_HEADS, SHARE

struct Pool {
  const T* keys;  // [height, KV_HEADS, columns, HEAD_DIM]
  const T* values;
  int height, columns;
};

// `queries` and `out` are [tokens, HEADS, HEAD_DIM]. `places` is [3, tokens]: each token's row, its
// column, and how many columns it sees. They end with its own, and may wrap around.
__device__ inline void attend_in_pool(const T* queries, float score_scale, const Pool& pool,
                                      const unsigned* places, T* out, float* partials) {
  __shared__ Partial warps[SHARE][WARPS];
  constexpr int BLOCKS = HEADS / SHARE;
  // The end of a prompt has the most to read, so it starts first.
  int block = gridDim.x - 1 - blockIdx.x, tokens = gridDim.x / BLOCKS;
  int token = block / BLOCKS, head = block % BLOCKS * SHARE;
  int row = min(places[token], unsigned(pool.height - 1));
  int column = min(places[tokens + token], unsigned(pool.columns - 1));
  int seen = min(places[2 * tokens + token], unsigned(pool.columns));

  int team = threadIdx.x / TEAM, packet = threadIdx.x % TEAM;
  bool idle = packet >= HEAD_PACKETS;
  size_t start = (size_t(row) * KV_HEADS + head / (HEADS / KV_HEADS)) * pool.columns * HEAD_PACKETS;
  const uint4* keys = reinterpret_cast<const uint4*>(pool.keys) + start + packet;
  const uint4* values = reinterpret_cast<const uint4*>(pool.values) + start + packet;

  Softmax softmax[SHARE];
  int first_head = token * HEADS + head;
#pragma unroll
  for (int h = 0; h < SHARE; h++) {
    const T* query = queries + (first_head + h) * HEAD_DIM + packet * PER_PACKET;
#pragma unroll
    for (int i = 0; i < PER_PACKET; i++) {
      softmax[h].query[i] = idle ? 0 : float(query[i]) * (score_scale * LOG2_E);
    }
  }

  // These count backwards from the token's own column.
  int stretch = (seen + gridDim.y - 1) / gridDim.y;
  int begin = blockIdx.y * stretch, end = min(begin + stretch, seen);
  for (int first = begin; first < end; first += UNROLL * TEAMS) {
    Batch<UNROLL> batch = {};
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      int back = first + team + u * TEAMS;
      if (back < end && !idle) {
        size_t at = size_t(column - back + (back > column ? pool.columns : 0)) * HEAD_PACKETS;
        batch.keys[u] = to_packet(__ldg(keys + at));
        batch.values[u] = to_packet(__ldg(values + at));
      }
    }
#pragma unroll
    for (int h = 0; h < SHARE; h++) softmax[h].add(batch, first + team, end);
  }
#pragma unroll
  for (int h = 0; h < SHARE; h++) softmax[h].store(warps[h][threadIdx.x / 32]);
  __syncthreads();

  for (int i = threadIdx.x; i < SHARE * HEAD_DIM; i += THREADS) {
    join_warps(warps[i / HEAD_DIM], first_head + i / HEAD_DIM, i % HEAD_DIM, out, partials);
  }
}
