// Chooses a token's experts by the softmax of its logits. A block is one warp, and takes one token.
// Constants: EXPERTS; CHOSEN, at most 32; NORMALIZES, whether the weights are to add up to one

constexpr int OWN = (EXPERTS + 31) / 32;

struct Args {
  const T* logits;
  unsigned* experts;  // [tokens, CHOSEN], as is `weights`
  float* weights;
};

// An integer that is in the order of the floats, and never 0.
inline unsigned rank_of(float x) {
  unsigned bits = __float_as_uint(x);
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

inline float value_of(unsigned rank) {
  return __uint_as_float(rank >> 31 ? rank & 0x7fffffff : ~rank);
}

KERNEL(32) {
  let_next_kernel_start();
  wait_for_last_kernel();
  size_t token = blockIdx.x;
  int lane = threadIdx.x;
  float logits[OWN];
  unsigned ranks[OWN];
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    bool exists = 32 * i + lane < EXPERTS;
    logits[i] =
        exists ? widen(args.logits[token * EXPERTS + 32 * i + lane]) : __uint_as_float(0xff800000);
    ranks[i] = exists ? rank_of(logits[i]) : 0;
  }

  // Lane `n` keeps choice `n`.
  unsigned expert = 0, rank = 0;
  for (int choice = 0; choice < CHOSEN; choice++) {
    unsigned own = 0, index = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      if (ranks[i] > own) own = ranks[i], index = 32 * i + lane;
    }
    unsigned best = __reduce_max_sync(ALL_LANES, own);
    index = __reduce_min_sync(ALL_LANES, own == best ? index : EXPERTS);
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      if (32 * i + lane == index) ranks[i] = 0;
    }
    if (lane == choice) expert = index, rank = best;
  }

  float top = value_of(__shfl_sync(ALL_LANES, rank, 0));
  float weight = lane < CHOSEN ? expf(value_of(rank) - top) : 0, total = NORMALIZES ? weight : 0;
#pragma unroll
  for (int i = 0; i < OWN && !NORMALIZES; i++) total += expf(logits[i] - top);
  total = lane_sum(total);
  if (lane < CHOSEN) {
    args.experts[token * CHOSEN + lane] = expert;
    args.weights[token * CHOSEN + lane] = weight / total;
  }
}
