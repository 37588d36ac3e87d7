// The softmax of one query over many positions, which lanes, warps and blocks each take a part of.
// Constants:
//   HEAD_DIM
//   SPLITS    rows of the grid when it has more than one. Each takes one stretch of the positions

constexpr int WARPS = THREADS / 32;
constexpr int HEAD_PACKETS = HEAD_DIM / PER_PACKET;

// A team of lanes takes one position at a time, a packet to a lane.
constexpr int TEAM = HEAD_PACKETS > 16 ? 32 : HEAD_PACKETS > 8 ? 16 : HEAD_PACKETS > 4 ? 8 : 4;
constexpr int TEAMS = THREADS / TEAM;

// Positions that a lane requests before it uses the first.
constexpr int UNROLL = 4;

// Scores are kept in base 2. The lowest is finite, so that an empty stretch gives no NaN.
constexpr float LOG2_E = 1.44269504f;
constexpr float LOWEST_SCORE = -3e38f;

// A softmax-weighted sum over some of the positions, not yet divided by its total weight.
struct Partial {
  float sums[HEAD_DIM];
  float top_score, weight;
};

struct Merged {
  float sum, top_score, weight;
};

template <int COUNT>
__device__ inline Merged merge(const Partial* partials, int dim) {
  Merged merged = {0, LOWEST_SCORE, 0};
#pragma unroll
  for (int i = 0; i < COUNT; i++) merged.top_score = fmaxf(merged.top_score, partials[i].top_score);
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    float factor = exp2f(partials[i].top_score - merged.top_score);
    merged.sum += factor * partials[i].sums[dim];
    merged.weight += factor * partials[i].weight;
  }
  return merged;
}

// One lane's packets of COUNT positions, TEAMS apart.
template <int COUNT>
struct Batch {
  Packet keys[COUNT], values[COUNT];
};

// One lane's part of its team's running softmax.
struct Softmax {
  float query[PER_PACKET];
  float sums[PER_PACKET] = {};
  float top_score = LOWEST_SCORE, weight = 0;

  __device__ void raise_top(float top) {
    float factor = exp2f(top_score - top);
    top_score = top;
    weight *= factor;
    for (float& sum : sums) sum *= factor;
  }

  template <int COUNT>
  __device__ void add(const Batch<COUNT>& batch, int first, int end) {
    float scores[COUNT];
    float top = top_score;
#pragma unroll
    for (int u = 0; u < COUNT; u++) {
      float dot = 0;
#pragma unroll
      for (int i = 0; i < PER_PACKET; i++) dot += query[i] * element(batch.keys[u], i);
      scores[u] = lane_sum<1, TEAM>(dot);
      if (first + u * TEAMS < end) top = fmaxf(top, scores[u]);
    }
    raise_top(top);
#pragma unroll
    for (int u = 0; u < COUNT; u++) {
      float share = first + u * TEAMS < end ? exp2f(scores[u] - top) : 0;
      weight += share;
#pragma unroll
      for (int i = 0; i < PER_PACKET; i++) sums[i] += share * element(batch.values[u], i);
    }
  }

  // Joins the teams of a warp.
  __device__ void store(Partial& partial) {
    float top = top_score;
#pragma unroll
    for (int bit = TEAM; bit < 32; bit *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, bit));
    raise_top(top);
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < PER_PACKET; i++) {
      float sum = lane_sum<TEAM>(sums[i]);
      if (lane < HEAD_PACKETS) partial.sums[lane * PER_PACKET + i] = sum;
    }
    float total = lane_sum<TEAM>(weight);
    if (lane == 0) partial.top_score = top, partial.weight = total;
  }
};

// Finishes one feature of a head's stretch. It writes `out` if the grid has one row, and otherwise
// `partials` as [heads, SPLITS].
__device__ inline void join_warps(const Partial* warps, int head, int dim, T* out, float* partials) {
  Merged merged = merge<WARPS>(warps, dim);
  if (gridDim.y > 1) {
    Partial& partial = reinterpret_cast<Partial*>(partials)[head * SPLITS + blockIdx.y];
    partial.sums[dim] = merged.sum;
    if (dim == 0) partial.top_score = merged.top_score, partial.weight = merged.weight;
  } else {
    out[head * HEAD_DIM + dim] = T(merged.sum / merged.weight);
  }
}

// Finishes a split attention, a block to a head.
__device__ inline void join_splits(const float* partials, T* out) {
  const Partial* own = reinterpret_cast<const Partial*>(partials) + blockIdx.x * SPLITS;
  for (int dim = threadIdx.x; dim < HEAD_DIM; dim += THREADS) {
    Merged merged = merge<SPLITS>(own, dim);
    out[blockIdx.x * HEAD_DIM + dim] = T(merged.sum / merged.weight);
  }
}
