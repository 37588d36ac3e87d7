// What every kernel starts with. It includes no header, so that it compiles in a moment.

// A kernel's one argument is a struct `Args`, each of whose fields takes 8 bytes.
typedef int __attribute__((aligned(8))) Int;
typedef float __attribute__((aligned(8))) Float;

#define KERNEL(...)                         \
  static_assert(sizeof(Args) == 8 * WORDS); \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) NAME(const __grid_constant__ Args args)

constexpr unsigned ALL_LANES = 0xffffffff;

// From Hopper on, a kernel starts while the ones before it still run. Until it has waited for them
// it may read only the program's table, and inputs that no launch writes. Every kernel must wait,
// or the next would not be waiting for the earlier ones.
inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// `T` is the program's float type, and a `Pair` is two of them.
#if IS_F32

using T = float;
using Pair = float2;

inline float widen(T x) { return x; }
inline float2 widen(Pair pair) { return pair; }
inline T narrow(float x) { return x; }
inline Pair narrow(float x, float y) { return {x, y}; }

// The first or second elements of two pairs.
inline Pair zip(Pair a, Pair b, int which) { return which ? Pair{a.y, b.y} : Pair{a.x, b.x}; }

// Tensor cores keep only 11 bits of an f32, so each is split into those and the rest.
inline void add_tf32_product(float (&sums)[4], const float (&a)[4], const float (&b)[2]) {
  auto part = [](float x, bool is_rest) {
    unsigned leading = __float_as_uint(x) & 0xffffe000;
    return is_rest ? __float_as_uint(x - __uint_as_float(leading)) : leading;
  };
  // Tensor cores round their sums towards zero, which a long sum would show.
  float own[4] = {};
#pragma unroll
  for (int term = 0; term < 3; term++) {
    bool of_a = term == 0, of_b = term == 1;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(own[0]), "+f"(own[1]), "+f"(own[2]), "+f"(own[3])
        : "r"(part(a[0], of_a)), "r"(part(a[1], of_a)), "r"(part(a[2], of_a)),
          "r"(part(a[3], of_a)), "r"(part(b[0], of_b)), "r"(part(b[1], of_b)));
  }
#pragma unroll
  for (int i = 0; i < 4; i++) sums[i] += own[i];
}

inline void add_product(float (&sums)[4], const Pair (&a)[4], const Pair (&b)[2]) {
  add_tf32_product(sums, {a[0].x, a[1].x, a[0].y, a[1].y}, {b[0].x, b[0].y});
  add_tf32_product(sums, {a[2].x, a[3].x, a[2].y, a[3].y}, {b[1].x, b[1].y});
}

#else

using T = unsigned short;
using Pair = unsigned;

#if IS_F16
#define HALF "f16"
#else
#define HALF "bf16"
#endif

inline float widen(T x) {
  float wide = __uint_as_float(unsigned(x) << 16);
  if (IS_F16) asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}

inline float2 widen(Pair pair) { return {widen(T(pair)), widen(T(pair >> 16))}; }

inline Pair narrow(float x, float y) {
  Pair pair;
  asm("cvt.rn." HALF "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x), "f"(y));
  return pair;
}

inline T narrow(float x) { return T(narrow(x, 0)); }

inline Pair zip(Pair a, Pair b, int which) { return __byte_perm(a, b, which ? 0x7632 : 0x5410); }

// A warp adds a 16 × 16 matrix times a 16 × 8 one to a 16 × 8 one. Lane `4 * line + part` holds:
// - in `a`, inner pair `part` of rows `line` and `line + 8`, and then their pair `part + 4`;
// - in `b`, the same two inner pairs of column `line`;
// - in `sums`, columns `2 * part` and `2 * part + 1` of row `line`, and then of row `line + 8`.
// The inner axis may be in any order, if `a` and `b` agree.
inline void add_product(float (&sums)[4], const Pair (&a)[4], const Pair (&b)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF
      ".f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#endif

// Eight elements, which is the widest load there is of a 16-bit type.
struct alignas(16) Chunk {
  Pair pairs[4];
};

struct Floats {
  float at[8];
};

inline Floats widen(const Chunk& chunk) {
  Floats wide;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    float2 pair = widen(chunk.pairs[i]);
    wide.at[2 * i] = pair.x, wide.at[2 * i + 1] = pair.y;
  }
  return wide;
}

inline Chunk narrow(const Floats& wide) {
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < 4; i++) chunk.pairs[i] = narrow(wide.at[2 * i], wide.at[2 * i + 1]);
  return chunk;
}

// Adds one `half` of the products of a chunk of each of two rows with a chunk of a column.
inline void add_product(float (&sums)[4], const Chunk& row, const Chunk& lower_row,
                        const Chunk& column, int half) {
  int i = 2 * half, j = i + 1;
  add_product(sums, {row.pairs[i], lower_row.pairs[i], row.pairs[j], lower_row.pairs[j]},
              {column.pairs[i], column.pairs[j]});
}

// The sum over each group of so many neighbouring lanes.
template <int LANES = 32>
inline float lane_sum(float value) {
#pragma unroll
  for (int bit = 1; bit < LANES; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}

inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// `kind` is a `Gate`.
inline float activate(float x, int kind) {
  return x * sigmoid(kind == 1 ? x : 1.5957691216f * (x + 0.044715f * x * x * x));
}
