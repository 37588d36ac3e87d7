// The norm and the rotation of a query or key. Constants:
//   HEAD_DIM
//   INTERLEAVED  RoPE rotates neighbours, not the two halves of a head

struct Norm {
  const T* gain;  // null for no norm
  float eps;
};

struct Rope {
  const float* periods;  // null for the powers of `base`
  float base, scale;
};

// One warp normalizes and rotates one head.
__device__ inline void rotate(const T* head, Norm norm, Rope rope, int position, T* out) {
  const T* gain = norm.gain;
  int lane = threadIdx.x % 32;
  float shrink = 1;
  if (gain) {
    float squares = 0;
    for (int i = lane; i < HEAD_DIM; i += 32) squares += float(head[i]) * float(head[i]);
    shrink = rsqrtf(lane_sum(squares) / HEAD_DIM + norm.eps);
  }
#pragma unroll
  for (int first = 0; first < HEAD_DIM / 2; first += 32) {
    int pair = first + lane;
    if (pair >= HEAD_DIM / 2) break;
    int i = INTERLEAVED ? 2 * pair : pair;
    int j = INTERLEAVED ? i + 1 : i + HEAD_DIM / 2;
    float a = float(head[i]) * (gain ? shrink * float(gain[i]) : 1);
    float b = float(head[j]) * (gain ? shrink * float(gain[j]) : 1);
    float period = rope.periods ? rope.periods[pair] : powf(rope.base, 2.0f * pair / HEAD_DIM);
    float sine, cosine;
    sincosf(position * rope.scale / period, &sine, &cosine);
    out[i] = T(a * cosine - b * sine);
    out[j] = T(a * sine + b * cosine);
  }
}
