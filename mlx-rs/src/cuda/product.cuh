// A few tokens times the transpose of a matrix, on the tensor cores.
//
// The weights go straight from memory to registers, in the layout that the checkpoint has. A block
// takes 16 * ROW_TILES rows and 8 * TOKEN_TILES tokens, and its warps share out the columns.
// Constants:
//   GATE    0, or the activation of `upper`'s product, which then multiplies `lower`'s
//   ROUTED  whether each token has an expert of its own
//   DEPTH   how many packets of each row a lane requests at a time

constexpr int HALF_ROWS = 8 * ROW_TILES, TOKENS = 8 * TOKEN_TILES;
// Two sums in turn keep a lone tile from waiting on each product.
constexpr int TURNS = ROW_TILES * TOKEN_TILES == 1 ? 2 : 1;

// Tokens that have the same expert.
struct Run {
  int expert, first, count;
};

struct Args {
  Matrix upper, lower;             // the same, without a GATE
  Int rows, packets, group_shift;  // a row's packets, and the logarithm of a group's
  const Chunk* x;
  Int tokens;
  T* out;
  Int out_stride;
  const unsigned* experts;  // one for each token
  const Run* runs;          // of `order`; null if each token is a run
  const int* order;
  const unsigned* sources;  // each token's row of `x`; null if `copies` tokens in turn share one
  Int copies;
};

inline Run find_run(const Args& args) {
  int index = blockIdx.y;
  if (!ROUTED) return {0, index * TOKENS, min(TOKENS, args.tokens - index * TOKENS)};
  return args.runs ? args.runs[index] : Run{int(args.experts[index]), index, 1};
}

inline int token_of(const Args& args, Run run, int slot) {
  int place = run.first + min(slot, run.count - 1);
  return ROUTED && args.runs ? args.order[place] : place;
}

// The matrix's row for one of a block's. Those past its end repeat the last.
inline unsigned row_of(const Args& args, Run run, int half, int index) {
  int row = GATE ? blockIdx.x * HALF_ROWS + index : (2 * blockIdx.x + half) * HALF_ROWS + index;
  return run.expert * args.rows + min(row, args.rows - 1);
}

KERNEL(MAX_THREADS, MIN_BLOCKS) {
  // [warps, TOKENS, 2 * HALF_ROWS], with padding that spreads the lanes over the banks.
  extern __shared__ float shares[][TOKENS][2 * HALF_ROWS + 4];
  int warp = threadIdx.x / 32, warps = blockDim.x / 32;
  int line = threadIdx.x % 32 / 4, part = threadIdx.x % 4;

  let_next_kernel_start();
  if (ROUTED) wait_for_last_kernel();
  Run run = find_run(args);
  if (run.count == 0) return;

  Piece pieces[DEPTH][ROW_TILES][2];
  auto request = [&](int first) {
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      int packet = min(first + 4 * d + part, args.packets - 1);
#pragma unroll
      for (int r = 0; r < 2 * ROW_TILES; r++) {
        unsigned at = row_of(args, run, r % 2, r / 2 * 8 + line) * args.packets + packet;
        pieces[d][r / 2][r % 2] =
            load(GATE && r % 2 ? args.lower : args.upper, at, args.group_shift);
      }
    }
  };
  int first = 4 * DEPTH * warp, stride = 4 * DEPTH * warps;
  request(first);
  if (!ROUTED) wait_for_last_kernel();

  const Chunk* x[TOKEN_TILES];
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; t++) {
    int source = token_of(args, run, 8 * t + line);
    if (ROUTED) source = args.sources ? args.sources[source] : source / args.copies;
    x[t] = args.x + size_t(source) * args.packets * PACKET_CHUNKS;
  }

  float sums[TURNS][ROW_TILES][TOKEN_TILES][4] = {};
  while (true) {
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      int packet = first + 4 * d + part;
#pragma unroll
      for (int c = 0; c < PACKET_CHUNKS; c++) {
        Chunk columns[TOKEN_TILES];
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; t++) {
          Chunk column = {};
          if (packet < args.packets) column = x[t][packet * PACKET_CHUNKS + c];
          columns[t] = shuffled(column);
        }
#pragma unroll
        for (int r = 0; r < ROW_TILES; r++) {
          Chunk upper = pieces[d][r][0].chunk(c), lower = pieces[d][r][1].chunk(c);
#pragma unroll
          for (int i = 0; i < 2 * TOKEN_TILES; i++) {
            int t = i % TOKEN_TILES, half = i / TOKEN_TILES;
            add_product(sums[half % TURNS][r][t], upper, lower, columns[t], half);
          }
        }
      }
    }
    first += stride;
    if (first >= args.packets) break;
    request(first);
  }

#pragma unroll
  for (int r = 0; r < ROW_TILES; r++) {
#pragma unroll
    for (int i = 0; i < 4 * TOKEN_TILES; i++) {
      int t = i / 4, at = i % 4;
      float sum = sums[0][r][t][at] + (TURNS == 2 ? sums[TURNS - 1][r][t][at] : 0);
      shares[warp][8 * t + 2 * part + at % 2][at / 2 * HALF_ROWS + 8 * r + line] = sum;
    }
  }
  __syncthreads();

  constexpr int OUTPUTS = GATE ? HALF_ROWS : 2 * HALF_ROWS;
  for (int i = threadIdx.x; i < run.count * OUTPUTS; i += blockDim.x) {
    int slot = i / OUTPUTS, index = i % OUTPUTS, row = blockIdx.x * OUTPUTS + index;
    if (row >= args.rows) continue;
    auto total = [&](const Matrix& matrix, int index) {
      float sum = matrix.bias ? widen(matrix.bias[run.expert * args.rows + row]) : 0;
#pragma unroll 4
      for (int w = 0; w < warps; w++) sum += shares[w][slot][index];
      return sum;
    };
    float value = total(args.upper, index);
    if (GATE) value = activate(value, GATE) * total(args.lower, index + HALF_ROWS);
    args.out[size_t(token_of(args, run, slot)) * args.out_stride + row] = narrow(value);
  }
}
