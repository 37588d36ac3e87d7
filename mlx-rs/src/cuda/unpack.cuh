// Reads the weights of a matrix. Constants:
//   BITS  4 or 8 for affine quantization, or 0 for weights of type T

struct Matrix {
  const void* weights;
  const T* scales;
  const T* biases;
  const T* bias;  // added to the product; may be null
};

// Four bits become a 16-bit float quickest in pairs of elements `i` and `i + 4`.
constexpr bool IS_SHUFFLED = BITS == 4 && !IS_F32;

inline Chunk shuffled(const Chunk& chunk) {
  const Pair* p = chunk.pairs;
  if (!IS_SHUFFLED) return chunk;
  return {zip(p[0], p[2], 0), zip(p[0], p[2], 1), zip(p[1], p[3], 0), zip(p[1], p[3], 1)};
}

inline Chunk unshuffled(const Chunk& chunk) {
  const Pair* p = chunk.pairs;
  if (!IS_SHUFFLED) return chunk;
  return {zip(p[0], p[1], 0), zip(p[2], p[3], 0), zip(p[0], p[1], 1), zip(p[2], p[3], 1)};
}

// Eight weights from BITS / 4 words, in the order of `shuffled`. Converting an integer is slow, so
// each is written into the last bits of a float, whose leading one is then taken away.
inline Chunk unpack(const unsigned* words, T scale, T bias) {
#if BITS == 4 && !IS_F32
  auto fma = [](Pair a, Pair b, Pair c) {
    asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  };
  constexpr Pair LEAD = IS_F16 ? 0x64006400 : 0x43004300, ONE = IS_F16 ? 0x3c003c00 : 0x3f803f80;
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    Pair led;
    // This is `word & mask | LEAD` in one instruction.
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(led) : "r"(words[0] >> 4 * i), "n"(LEAD));
    chunk.pairs[i] =
        fma(fma(led, ONE, LEAD | 0x80008000), zip(scale, scale, 0), zip(bias, bias, 0));
  }
  return chunk;
#else
  Floats wide;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    unsigned led = BITS == 8 ? __byte_perm(words[i / 4], 0x4b000000, 0x7440 + i % 4)
                             : words[0] >> 4 * i & 15 | 0x4b000000;
    wide.at[i] = fmaf(__uint_as_float(led) - 0x1p23f, widen(scale), widen(bias));
  }
  return narrow(wide);
#endif
}

// What a lane loads of a row at a time.
#if BITS
struct alignas(16) Packet {
  unsigned words[4];
};
#else
using Packet = Chunk;
#endif

constexpr int PACKET_CHUNKS = BITS ? 16 / (BITS + !BITS) : 1;

struct Piece {
  Packet packet;
  T scale, bias;

  Chunk chunk(int i) const {
#if BITS
    return unpack(packet.words + i * (BITS / 4), scale, bias);
#else
    return packet;
#endif
  }
};

// These loads are volatile so that they stay ahead of the wait for the last kernel.
inline Piece load(const Matrix& matrix, unsigned at, int group_shift) {
  Piece piece;
  const uint4* from =
      reinterpret_cast<const uint4*>(static_cast<const Packet*>(matrix.weights) + at);
  uint4* to = reinterpret_cast<uint4*>(&piece.packet);
#pragma unroll
  for (int i = 0; i < sizeof(Packet) / sizeof(uint4); i++) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[i].x), "=r"(to[i].y), "=r"(to[i].z), "=r"(to[i].w)
                 : "l"(from + i));
  }
  if (BITS) {
    piece.scale = __ldg(matrix.scales + (at >> group_shift));
    piece.bias = __ldg(matrix.biases + (at >> group_shift));
  }
  return piece;
}
