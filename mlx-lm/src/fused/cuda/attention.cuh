// Attention for one new position: query and key norms, RoPE, the cache update and the softmax.
//
// Block (head, split) attends over one stretch of the past. KV_HEADS more blocks in the first
// row of the grid write the recent positions out again, with the new one added.
// Constants: HEADS, KV_HEADS

struct Step {
  const T* qkv;  // the new position's query, key and value heads
  Norm query_norm, key_norm;
  Rope rope;
  float score_scale;
  const T* keys;  // [KV_HEADS, capacity, HEAD_DIM], of which `stored` positions are filled
  const T* values;
  int capacity, stored;
  const T* recent;  // [2, KV_HEADS, recent_count, HEAD_DIM]: the positions after those
  int recent_count;
  int hidden;    // how many of the past positions have left the window
  int position;  // of the new token in the whole text

  __device__ int past() const { return stored + recent_count; }

  // The key (side 0) or value (side 1) of a past position.
  __device__ const uint4* row(int side, int kv_head, int position) const {
    size_t in_store = size_t(kv_head) * capacity + position;
    int in_recent = (side * KV_HEADS + kv_head) * recent_count + position - stored;
    return reinterpret_cast<const uint4*>(position < stored
                                              ? (side ? values : keys) + in_store * HEAD_DIM
                                              : recent + in_recent * HEAD_DIM);
  }
};

struct NewPosition {
  Packet query[HEAD_PACKETS];
  Packet sides[2][HEAD_PACKETS];
};

__device__ inline void prepare(const Step& step, int head, int kv_head, NewPosition& fresh) {
  const T* key = step.qkv + (HEADS + kv_head) * HEAD_DIM;
  const T* value = key + KV_HEADS * HEAD_DIM;
  int warp = threadIdx.x / 32;
  if (warp == 0) {
    rotate(step.qkv + head * HEAD_DIM, step.query_norm, step.rope, step.position,
           reinterpret_cast<T*>(fresh.query));
  } else if (warp == 1) {
    rotate(key, step.key_norm, step.rope, step.position, reinterpret_cast<T*>(fresh.sides[0]));
  } else {
    for (int i = threadIdx.x - 64; i < HEAD_DIM; i += THREADS - 64) {
      reinterpret_cast<T*>(fresh.sides[1])[i] = value[i];
    }
  }
  __syncthreads();
}

__device__ inline void write_recent(const Step& step, int kv_head, NewPosition& fresh, T* out) {
  prepare(step, 0, kv_head, fresh);
  int old_packets = step.recent_count * HEAD_PACKETS;
  int packets = old_packets + HEAD_PACKETS;
  for (int i = threadIdx.x; i < packets; i += THREADS) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
      reinterpret_cast<Packet*>(out)[(side * KV_HEADS + kv_head) * packets + i] =
          i < old_packets ? to_packet(__ldg(step.row(side, kv_head, step.stored) + i))
                          : fresh.sides[side][i - old_packets];
    }
  }
}

__device__ inline Batch<UNROLL> load_batch(const Step& step, int kv_head, int first, int end) {
  Batch<UNROLL> batch = {};
  int packet = threadIdx.x % TEAM;
#pragma unroll
  for (int u = 0; u < UNROLL; u++) {
    int position = first + u * TEAMS;
    if (position < end && packet < HEAD_PACKETS) {
      batch.keys[u] = to_packet(__ldg(step.row(0, kv_head, position) + packet));
      batch.values[u] = to_packet(__ldg(step.row(1, kv_head, position) + packet));
    }
  }
  return batch;
}

__device__ inline void attend(const Step& step, T* out, float* partials, T* recent_out) {
  __shared__ NewPosition fresh;
  __shared__ Partial warps[WARPS];
  int head = blockIdx.x, split = blockIdx.y, splits = gridDim.y;
  if (head >= HEADS) {
    if (split == 0) write_recent(step, head - HEADS, fresh, recent_out);
    return;
  }

  int kv_head = head / (HEADS / KV_HEADS);
  int team = threadIdx.x / TEAM, packet = threadIdx.x % TEAM;
  int stretch = (step.past() - step.hidden + splits - 1) / splits;
  int begin = step.hidden + split * stretch, end = min(begin + stretch, step.past());
  // Each batch is requested while the work before it is still going on.
  Batch<UNROLL> next = load_batch(step, kv_head, begin + team, end);
  prepare(step, head, kv_head, fresh);

  Softmax softmax;
  bool idle = packet >= HEAD_PACKETS;
  Packet query = idle ? Packet{} : fresh.query[packet];
  float scale = step.score_scale * LOG2_E;
#pragma unroll
  for (int i = 0; i < PER_PACKET; i++) softmax.query[i] = element(query, i) * scale;
  for (int first = begin; first < end; first += UNROLL * TEAMS) {
    Batch<UNROLL> batch = next;
    next = load_batch(step, kv_head, first + UNROLL * TEAMS + team, end);
    softmax.add(batch, first + team, end);
  }
  if (split == 0 && threadIdx.x < 32) {
    Batch<1> own = {};
    if (!idle) own = {{fresh.sides[0][packet]}, {fresh.sides[1][packet]}};
    softmax.add(own, team, 1);
  }
  softmax.store(warps[threadIdx.x / 32]);
  __syncthreads();

  for (int dim = threadIdx.x; dim < HEAD_DIM; dim += THREADS) {
    join_warps(warps, head, dim, out, partials);
  }
}
