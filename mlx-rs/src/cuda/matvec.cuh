// One token times the transpose of a matrix, in a 16-bit type.
//
// The blocks share the rows out evenly, and a team of warps takes ROWS of them at a time. A thread
// always has the same OWN packets of a row, so its part of the token stays in its registers. The
// grid's second axis is the experts. Constants:
//   GATE    0, or the activation of `upper`'s product, which then multiplies `lower`'s
//   ROUTED  whether the matrix has experts
//   NORMED  whether the token goes through an RMS norm first

struct Args {
  Matrix upper, lower;             // the same, without a GATE
  Int rows, packets, group_shift;  // a row's packets, and the logarithm of a group's
  Int team_warps;
  const Chunk* x;
  const Chunk* gain;
  Float gain_offset, eps;
  T* out;
  Int accumulates;
  const unsigned* experts;
  const unsigned* sources;  // each expert's row of `x`; null if `copies` in turn share one
  Int copies;
};

// The part of the token that meets one packet.
struct Segment {
#if BITS
  // Integer products are the quickest, so these are 16-bit multiples of `step`.
  unsigned pairs[PACKET_CHUNKS][4];
  float step, sum;

  void set(const Floats (&values)[PACKET_CHUNKS]) {
    float largest = 1e-30f, spoilt = 0;
#pragma unroll
    for (int i = 0; i < 8 * PACKET_CHUNKS; i++) {
      largest = fmaxf(largest, fabsf(values[i / 8].at[i % 8]));
      spoilt = fmaf(values[i / 8].at[i % 8], 0, spoilt);
    }
    float inverse = __fdividef(32760, largest);
    // Adding this rounds a float to an integer, and leaves that in its last bits.
    auto rounded = [&](int chunk, int i) {
      return __float_as_uint(fmaf(values[chunk].at[i], inverse, 0x1.8p23f));
    };
    int total = 0;
#pragma unroll
    for (int i = 0; i < 4 * PACKET_CHUNKS; i++) {
      // At 4 bits the even weights are the bytes' lower halves, and the odd ones their upper
      // halves.
      int pair = i % 4, first = BITS == 8 ? 2 * pair : pair % 2 * 4 + pair / 2;
      pairs[i / 4][pair] =
          __byte_perm(rounded(i / 4, first), rounded(i / 4, first + 8 / BITS), 0x5410);
      total = __dp2a_lo(int(pairs[i / 4][pair]), 0x0101, total);
    }
    step = largest / 32760 + spoilt, sum = total * step;
  }

  static int add_bytes(int total, const unsigned* pairs, unsigned bytes) {
    asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(total) : "r"(pairs[0]), "r"(bytes));
    asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(total) : "r"(pairs[1]), "r"(bytes));
    return total;
  }

  float times(const Piece& piece) const {
    int first = 0, second = 0;
#pragma unroll
    for (int c = 0; c < PACKET_CHUNKS; c++) {
      const unsigned* words = piece.packet.words + c * (BITS / 4);
      first = add_bytes(first, pairs[c], BITS == 8 ? words[0] : words[0] & 0x0f0f0f0f);
      second = add_bytes(second, pairs[c] + 2, BITS == 8 ? words[1] : words[0] & 0xf0f0f0f0);
    }
    float product = step * (first + (second >> (8 - BITS)));
    return product * widen(piece.scale) + sum * widen(piece.bias);
  }
#else
  Floats own;

  void set(const Floats (&values)[1]) { own = values[0]; }

  float times(const Piece& piece) const {
    Floats weights = widen(piece.packet);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) sum += weights.at[i] * own.at[i];
    return sum;
  }
#endif
};

// Leaves in each lane the warp's sum of row `lane * ROWS / 32`. A lane hands half of its rows to
// its partner at each step, which takes far fewer shuffles than summing every row on its own.
template <int HELD = ROWS, int BIT = 16>
inline float row_sum(float (&rows)[ROWS]) {
  if constexpr (HELD == 1) {
    return lane_sum<32 / ROWS>(rows[0]);
  } else {
    bool is_upper = threadIdx.x & BIT;
#pragma unroll
    for (int r = 0; r < HELD / 2; r++) {
      float low = rows[r], high = rows[r + HELD / 2];
      rows[r] = (is_upper ? high : low) + __shfl_xor_sync(ALL_LANES, is_upper ? low : high, BIT);
    }
    return row_sum<HELD / 2, BIT / 2>(rows);
  }
}

// With a GATE, a row of `upper` and the same row of `lower` take turns.
constexpr int MATRICES = GATE ? 2 : 1;

KERNEL(MAX_THREADS, 1) {
  // For each of the block's lines, and before those for the squares of the token: [team_warps]
  extern __shared__ float shares[];
  int lane = threadIdx.x % 32, team_threads = 32 * args.team_warps;
  int team = threadIdx.x / team_threads, member = threadIdx.x % team_threads;
  int height = args.rows / gridDim.x, taller = args.rows % gridDim.x;
  int first_row = blockIdx.x * height + min(blockIdx.x, taller);
  int lines = MATRICES * (height + (blockIdx.x < taller)),
      stride = blockDim.x / team_threads * ROWS;

  let_next_kernel_start();
  if (ROUTED) wait_for_last_kernel();
  unsigned top = (ROUTED ? args.experts[blockIdx.y] * args.rows : 0) + first_row;
  int packets[OWN];
#pragma unroll
  for (int i = 0; i < OWN; i++) packets[i] = min(member + i * team_threads, args.packets - 1);

  Piece pieces[ROWS][OWN];
  auto request = [&](int first_line) {
    if (first_line >= lines) return;
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      unsigned start = (top + min(first_line + r, lines - 1) / MATRICES) * args.packets;
#pragma unroll
      for (int i = 0; i < OWN; i++) {
        pieces[r][i] =
            load(r % MATRICES ? args.lower : args.upper, start + packets[i], args.group_shift);
      }
    }
  };
  request(team * ROWS);
  if (!ROUTED) wait_for_last_kernel();

  size_t source = !ROUTED ? 0 : args.sources ? args.sources[blockIdx.y] : blockIdx.y / args.copies;
  Segment segments[OWN];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    Floats values[PACKET_CHUNKS];
#pragma unroll
    for (int c = 0; c < PACKET_CHUNKS; c++) {
      int chunk = packets[i] * PACKET_CHUNKS + c;
      Chunk given = {};
      if (member + i * team_threads < args.packets)
        given = args.x[source * args.packets * PACKET_CHUNKS + chunk];
      values[c] = widen(given);
      if (!NORMED) continue;
      Floats gain = widen(Chunk(args.gain[chunk]));
#pragma unroll
      for (int j = 0; j < 8; j++) {
        squares += values[c].at[j] * values[c].at[j];
        values[c].at[j] *= gain.at[j] + args.gain_offset;
      }
    }
    segments[i].set(values);
  }
  float* own_shares = shares + member / 32;
  if (NORMED && team == 0) {
    squares = lane_sum(squares);
    if (lane == 0) *own_shares = squares;
  }

  for (int first_line = team * ROWS; first_line < lines; first_line += stride) {
    float sums[ROWS] = {};
#pragma unroll
    for (int i = 0; i < ROWS * OWN; i++) {
      sums[i / OWN] += segments[i % OWN].times(pieces[i / OWN][i % OWN]);
    }
    request(first_line + stride);
    float sum = row_sum(sums);
    int line = first_line + lane / (32 / ROWS);
    if (lane % (32 / ROWS) == 0 && line < lines) own_shares[(1 + line) * args.team_warps] = sum;
  }

  T* out = args.out + size_t(blockIdx.y) * args.rows + first_row;
  int row = threadIdx.x;
  auto read = [&](const T* from) { return row < lines / MATRICES ? widen(from[row]) : 0; };
  float before = args.accumulates ? read(out) : 0;
  float bias = args.upper.bias ? read(args.upper.bias + top) : 0;
  float lower_bias = GATE && args.lower.bias ? read(args.lower.bias + top) : 0;
  __syncthreads();
  if (row >= lines / MATRICES) return;
  auto total = [&](int index) {
    float sum = 0;
#pragma unroll 4
    for (int warp = 0; warp < args.team_warps; warp++)
      sum += shares[index * args.team_warps + warp];
    return sum;
  };
  // The norm divides the whole token by one number, so that can wait until after the product.
  float shrink = NORMED ? rsqrtf(total(0) / (8 * PACKET_CHUNKS * args.packets) + args.eps) : 1;
  float value = total(1 + MATRICES * row) * shrink + bias;
  if (GATE) value = activate(value, GATE) * (total(2 + MATRICES * row) * shrink + lower_bias);
  out[row] = narrow(before + value);
}
