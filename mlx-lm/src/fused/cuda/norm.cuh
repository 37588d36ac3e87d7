// Adds a layer's output to the residual stream, and gives the next layer its norm of that.
// A block takes one token. Constants:
//   CHUNKS  those of one token

constexpr int OWN = (CHUNKS + THREADS - 1) / THREADS;

struct Norm {
  const Chunk* gain;  // null for no norm
  Float offset, eps;  // the offset is added to the gain
};

struct Args {
  Chunk* stream;
  const Chunk* outputs;  // [tokens, copies, CHUNKS]
  Int copies;
  const float* weights;  // [tokens, copies]; null for ones
  const Chunk* shared;   // one more output; may be null
  const T* shared_gates;
  Norm output_norm, input_norm;
  const int*
      picks;  // the only tokens that are needed, whose stream then stays as it is; may be null
  Chunk* out;
};

struct Vector {
  Floats own[OWN] = {};

  template <class Body>
  static void for_each_chunk(Body body) {
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      if (int chunk = i * THREADS + threadIdx.x; chunk < CHUNKS) body(i, chunk);
    }
  }

  void add(const Chunk* from, float weight) {
    for_each_chunk([&](int i, int chunk) {
      Floats wide = widen(Chunk(from[chunk]));
#pragma unroll
      for (int j = 0; j < 8; j++) own[i].at[j] += weight * wide.at[j];
    });
  }

  void store(Chunk* to) const {
    for_each_chunk([&](int i, int chunk) { to[chunk] = narrow(own[i]); });
  }

  void normalize(const Norm& norm, const Vector& gain, float (&warps)[THREADS / 32]) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8 * OWN; i++) squares += own[i / 8].at[i % 8] * own[i / 8].at[i % 8];
    squares = lane_sum(squares);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0;
    for (float share : warps) squares += share;
    float shrink = rsqrtf(squares / (8 * CHUNKS) + norm.eps);
#pragma unroll
    for (int i = 0; i < 8 * OWN; i++) {
      own[i / 8].at[i % 8] *= shrink * (gain.own[i / 8].at[i % 8] + norm.offset);
    }
  }
};

KERNEL(THREADS) {
  __shared__ float warps[2][THREADS / 32];
  let_next_kernel_start();
  size_t token = args.picks ? args.picks[blockIdx.x] : blockIdx.x;
  Vector x, before, gains[2];
  if (args.output_norm.gain) gains[0].add(args.output_norm.gain, 1);
  gains[1].add(args.input_norm.gain, 1);
  wait_for_last_kernel();

  before.add(args.stream + token * CHUNKS, 1);
  if (args.weights) {
#pragma unroll 4
    for (int copy = 0; copy < args.copies; copy++) {
      size_t at = token * args.copies + copy;
      x.add(args.outputs + at * CHUNKS, args.weights[at]);
    }
  } else if (args.copies) {
    x.add(args.outputs + token * CHUNKS, 1);
  }
  if (args.shared) x.add(args.shared + token * CHUNKS, sigmoid(widen(args.shared_gates[token])));
  if (args.output_norm.gain) x.normalize(args.output_norm, gains[0], warps[0]);
#pragma unroll
  for (int i = 0; i < 8 * OWN; i++) x.own[i / 8].at[i % 8] += before.own[i / 8].at[i % 8];
  if (!args.picks) x.store(args.stream + token * CHUNKS);
  x.normalize(args.input_norm, gains[1], warps[1]);
  x.store(args.out + size_t(blockIdx.x) * CHUNKS);
}
