// Finishes a split attention, a block to a query and a thread to a feature.

KERNEL(HEAD_DIM) {
  let_next_kernel_start();
  Query query(args.rows.spans[blockIdx.z], blockIdx.x);
  if (!query.exists) return;
  wait_for_last_kernel();
  size_t head = blockIdx.z * KV_HEADS + blockIdx.y;
  const Partial* partials = args.partials + (head * gridDim.x + blockIdx.x) * args.splits;
  float sum, top, weight;
  merge<16>([&](int i) -> const Partial& { return partials[i]; }, args.splits, threadIdx.x, sum,
            top, weight);
  args.out[query.offset() + threadIdx.x] = narrow(query.output(args, threadIdx.x, sum, weight));
}
