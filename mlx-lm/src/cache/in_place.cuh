// Copies a run of positions into or out of one row of a pool. A block takes one position.

// The keys or the values.
struct Side {
  const T* stored;  // [height, heads, columns, features]
  const T* given;   // [1, heads, positions, features], or null to copy out
  long long head_stride, position_stride, feature_stride;
  T* out;  // like `given`, without gaps
};

__device__ inline void copy_run(const Side& side, int heads, int columns, int features, int row,
                                int first_column) {
  size_t position = blockIdx.x, column = (first_column + position) % columns;
  for (int i = threadIdx.y; i < heads * features; i += THREADS) {
    int head = i / features, feature = i % features;
    size_t line = (size_t(row) * heads + head) * columns + column;
    T& stored = const_cast<T*>(side.stored)[line * features + feature];
    if (side.given) {
      stored = side.given[head * side.head_stride + (long long)position * side.position_stride +
                          feature * side.feature_stride];
    } else {
      side.out[(size_t(head) * gridDim.x + position) * features + feature] = stored;
    }
  }
  if (side.given) *side.out = T(0.0f);
}
