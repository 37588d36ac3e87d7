// Attention for spans of few tokens. A block takes 8 queries, and its warps and the `splits` blocks
// that have those queries take turns at the positions, 16 at a time.

// So many of a warp's turns are brought into the L2 cache ahead of time.
constexpr int PREFETCHED_TURNS = 8;

KERNEL(32 * WARPS) {
  extern __shared__ Partial shares[][8];
  const Rows& rows = args.rows;
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int first_query = blockIdx.x / args.splits * 8, split = blockIdx.x % args.splits;

  let_next_kernel_start();
  Span span = rows.spans[blockIdx.z];
  if (first_query >= span.count * GROUP) return;
  Visible visible(rows, span, first_query, 8);
  const Chunk* keys = rows.keys + rows.offset(span, blockIdx.y);
  const Chunk* values = rows.values + rows.offset(span, blockIdx.y);
  int start = visible.begin + 16 * (split * WARPS + warp), stride = 16 * WARPS * args.splits;
  for (int turn = 0, at = start + lane % 16; turn < PREFETCHED_TURNS && at < visible.end; turn++) {
    const char* from =
        reinterpret_cast<const char*>((lane < 16 ? keys : values) + visible.offset(at));
    for (int byte = 0; byte < HEAD_DIM * sizeof(T); byte += 128) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(from + byte));
    }
    at += stride;
  }
  wait_for_last_kernel();

  Softmax<1> softmax(args, span, first_query);
  for (int begin = start; begin < visible.end; begin += stride) {
    Chunk own_keys[2][KEY_STEPS], own_values[4][VALUE_STEPS];
#pragma unroll
    for (int i = 0; i < 2 * KEY_STEPS; i++) {
      int at = visible.offset(begin + softmax.key_position(i % 2));
      own_keys[i % 2][i / 2] = keys[at + softmax.key_chunk(i / 2)];
    }
#pragma unroll
    for (int i = 0; i < 4 * VALUE_STEPS; i++) {
      int at = visible.offset(begin + softmax.value_position(i % 4));
      own_values[i % 4][i / 4] = values[at + softmax.value_chunk(i / 4)];
    }
    softmax.add<1>(
        args, begin, [&](int i, int step) { return own_keys[i][step]; },
        [&](int i, int step) { return own_values[i][step]; });
  }

  Partial& own = shares[warp][softmax.line];
  float total = lane_sum<4>(softmax.weight[0]);
  if (softmax.part == 0) own.top = softmax.top[0], own.weight = total;
#pragma unroll
  for (int i = 0; i < 16 * VALUE_STEPS; i++) {
    int step = i / 16, odd = i / 8 % 2, dim = 8 * (8 * step + 2 * softmax.part + odd) + i % 8;
    if (dim < HEAD_DIM) own.sums[dim] = softmax.sums[step][i % 8][odd];
  }
  __syncthreads();

  int queries = min(8, span.count * GROUP - first_query);
  for (int i = threadIdx.x; i < queries * HEAD_DIM; i += 32 * WARPS) {
    int line = i / HEAD_DIM, dim = i % HEAD_DIM;
    float sum, top, weight;
    merge<WARPS>([&](int w) -> const Partial& { return shares[w][line]; }, WARPS, dim, sum, top,
                 weight);
    if (args.partials) {
      size_t head = blockIdx.z * KV_HEADS + blockIdx.y;
      Partial& partial =
          args.partials[head * gridDim.x * 8 + (first_query + line) * args.splits + split];
      partial.sums[dim] = sum;
      if (dim == 0) partial.top = top, partial.weight = weight;
    } else {
      Query query(span, first_query + line);
      args.out[query.offset() + dim] = narrow(query.output(args, dim, sum, weight));
    }
  }
}
