// Parts the tokens' projections into queries, keys and values, and rotates the first two.
// A warp takes one head of one token. Constants: HEADS, KV_HEADS

struct Destination {
  const T* keys;  // [height, KV_HEADS, columns, HEAD_DIM]
  const T* values;
  int height, columns;
  const unsigned* places;  // the tokens' rows and then their columns
};

__device__ inline void split_heads(const T* qkv, const int* positions, int tokens, Norm query_norm,
                                   Norm key_norm, Rope rope, T* queries, const Destination& to) {
  constexpr int ALL_HEADS = HEADS + 2 * KV_HEADS;
  int warp = (blockIdx.x * THREADS + threadIdx.x) / 32;
  int token = warp / ALL_HEADS, head = warp % ALL_HEADS;
  if (token >= tokens) return;
  const T* from = qkv + size_t(warp) * HEAD_DIM;
  if (head < HEADS) {
    T* query = queries + (size_t(token) * HEADS + head) * HEAD_DIM;
    return rotate(from, query_norm, rope, positions[token], query);
  }
  size_t row = min(to.places[token], unsigned(to.height - 1));
  size_t column = min(to.places[tokens + token], unsigned(to.columns - 1));
  size_t at = ((row * KV_HEADS + (head - HEADS) % KV_HEADS) * to.columns + column) * HEAD_DIM;
  if (head < HEADS + KV_HEADS) {
    return rotate(from, key_norm, rope, positions[token], const_cast<T*>(to.keys) + at);
  }
  for (int i = threadIdx.x % 32; i < HEAD_DIM; i += 32) const_cast<T*>(to.values)[at + i] = from[i];
}
