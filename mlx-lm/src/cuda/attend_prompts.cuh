// Attention for spans of many tokens, in a 16-bit type. A block takes 16 queries to a warp. While
// they all work on POSITIONS keys and values in shared memory, the next ones are on their way.

// The padding spreads the lanes over the banks.
struct Stage {
  Chunk keys[POSITIONS][8 * VALUE_STEPS + 4];
  Chunk values[POSITIONS][8 * VALUE_STEPS + 1];
};

inline void start_copy(Chunk* to, const Chunk* from) {
  unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
}

KERNEL(32 * WARPS) {
  extern __shared__ Stage stages[];
  const Rows& rows = args.rows;
  let_next_kernel_start();
  wait_for_last_kernel();
  Span span = rows.spans[blockIdx.z];
  // The end of a prompt has the most to read, so it starts first.
  int block_query = (gridDim.x - 1 - blockIdx.x) * 16 * WARPS;
  if (block_query >= span.count * GROUP) return;
  int first_query = block_query + threadIdx.x / 32 * 16;
  Visible visible(rows, span, block_query, 16 * WARPS), own(rows, span, first_query, 16);
  size_t head = rows.offset(span, blockIdx.y);

  auto request = [&](Stage& stage, int begin) {
    if (begin >= visible.end) return;
#pragma unroll
    for (int first = 0; first < POSITIONS * HEAD_CHUNKS; first += 32 * WARPS) {
      int i = (first + threadIdx.x) / HEAD_CHUNKS, chunk = (first + threadIdx.x) % HEAD_CHUNKS;
      if (i >= POSITIONS) break;
      size_t at = head + visible.offset(begin + i) + chunk;
      start_copy(&stage.keys[i][chunk], rows.keys + at);
      start_copy(&stage.values[i][chunk], rows.values + at);
    }
  };
  request(stages[0], visible.begin);
  Softmax<2> softmax(args, span, first_query);
  for (int begin = visible.begin, turn = 0; begin < visible.end; begin += POSITIONS, turn ^= 1) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    request(stages[turn ^ 1], begin + POSITIONS);
    if (begin >= own.end || begin + POSITIONS <= own.begin) continue;
    const Stage& stage = stages[turn];
    softmax.add<POSITIONS / 16>(
        args, begin,
        [&](int i, int step) {
          return stage.keys[softmax.key_position(i)][softmax.key_chunk(step)];
        },
        [&](int i, int step) {
          return stage.values[softmax.value_position(i)][softmax.value_chunk(step)];
        });
  }

#pragma unroll
  for (int half = 0; half < 2; half++) {
    Query query(span, first_query + 8 * half + softmax.line);
    float weight = lane_sum<4>(softmax.weight[half]);
#pragma unroll
    for (int i = 0; i < 2 * VALUE_STEPS; i++) {
      int step = i / 2, odd = i % 2, chunk = 8 * step + 2 * softmax.part + odd;
      if (!query.exists || chunk >= HEAD_CHUNKS) continue;
      Floats wide;
#pragma unroll
      for (int j = 0; j < 8; j++) {
        wide.at[j] =
            query.output(args, 8 * chunk + j, softmax.sums[step][j][2 * half + odd], weight);
      }
      reinterpret_cast<Chunk*>(args.out + query.offset())[chunk] = narrow(wide);
    }
  }
}
