// out = silu(gate) * up, where each row of `both` has a gate and then its up.
// The grid's first axis is the rows, and a thread takes PER_THREAD elements of one.

__device__ inline void swiglu(const T* both, int width, T* out) {
  const T* gate = both + size_t(blockIdx.x) * 2 * width;
  out += size_t(blockIdx.x) * width;
#pragma unroll
  for (int part = 0; part < PER_THREAD; part++) {
    int i = (blockIdx.y * PER_THREAD + part) * THREADS + threadIdx.y;
    if (i < width) {
      float x = float(gate[i]);
      out[i] = T(x / (1 + expf(-x)) * float(gate[width + i]));
    }
  }
}
