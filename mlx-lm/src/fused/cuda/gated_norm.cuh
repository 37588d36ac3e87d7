// heads = norm(heads) * silu(gates). A block is one warp, and takes one head of one token.

struct Args {
  T* heads;
  const T* gates;
  Int features;
  const T* gain;
  Float offset, eps;
};

KERNEL(32) {
  let_next_kernel_start();
  wait_for_last_kernel();
  size_t start = size_t(blockIdx.x) * args.features;
  float squares = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < args.features; i += 32) {
    squares += widen(args.heads[start + i]) * widen(args.heads[start + i]);
  }
  float shrink = rsqrtf(lane_sum(squares) / args.features + args.eps);
#pragma unroll 4
  for (int i = threadIdx.x; i < args.features; i += 32) {
    float gate = widen(args.gates[start + i]), gain = widen(args.gain[i]) + args.offset;
    args.heads[start + i] =
        narrow(widen(args.heads[start + i]) * shrink * gain * gate * sigmoid(gate));
  }
}
