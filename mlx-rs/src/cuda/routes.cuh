// One block sorts tokens by their experts, and cuts each expert's into runs.
// THREADS is at least the number of experts.

struct Run {
  int expert, first, count;
};

struct Args {
  const unsigned* experts;  // one for each token
  Int tokens, run_length;
  int* order;
  Run* runs;
  Int run_count;  // those that are left over get no tokens
};

KERNEL(THREADS) {
  __shared__ int places[THREADS];
  __shared__ int2 warps[THREADS / 32];
  int own = threadIdx.x, lane = own % 32;
  let_next_kernel_start();
  places[own] = 0;
  wait_for_last_kernel();
  __syncthreads();
  for (int token = own; token < args.tokens; token += THREADS) {
    atomicAdd(&places[args.experts[token] % THREADS], 1);
  }
  __syncthreads();

  // The tokens and the runs up to the end of this expert's, and those of all experts.
  int count = places[own], runs = (count + args.run_length - 1) / args.run_length;
  int2 end = {count, runs};
  for (int back = 1; back < 32; back *= 2) {
    int2 before = {__shfl_up_sync(ALL_LANES, end.x, back), __shfl_up_sync(ALL_LANES, end.y, back)};
    if (lane >= back) end.x += before.x, end.y += before.y;
  }
  if (lane == 31) warps[own / 32] = end;
  __syncthreads();
  int all_runs = 0;
  for (int warp = 0; warp < THREADS / 32; warp++) {
    if (warp < own / 32) end.x += warps[warp].x, end.y += warps[warp].y;
    all_runs += warps[warp].y;
  }

  places[own] = end.x - count;
  for (int i = 0; i < runs; i++) {
    int done = i * args.run_length;
    args.runs[end.y - runs + i] = {own, end.x - count + done, min(args.run_length, count - done)};
  }
  for (int i = all_runs + own; i < args.run_count; i += THREADS) args.runs[i] = {};
  __syncthreads();
  for (int token = own; token < args.tokens; token += THREADS) {
    args.order[atomicAdd(&places[args.experts[token] % THREADS], 1)] = token;
  }
}
