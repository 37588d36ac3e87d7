// gates = activate(gates) * ups. A block takes part of one token. Constants: GATE

struct Args {
  Chunk* gates;
  const Chunk* ups;
  Int chunks;
};

KERNEL(THREADS) {
  let_next_kernel_start();
  wait_for_last_kernel();
  int chunk = blockIdx.y * THREADS + threadIdx.x;
  if (chunk >= args.chunks) return;
  size_t at = size_t(blockIdx.x) * args.chunks + chunk;
  Floats gate = widen(Chunk(args.gates[at])), up = widen(Chunk(args.ups[at]));
#pragma unroll
  for (int i = 0; i < 8; i++) gate.at[i] = activate(gate.at[i], GATE) * up.at[i];
  args.gates[at] = narrow(gate);
}
