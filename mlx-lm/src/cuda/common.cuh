// Helpers for every kernel. The Rust side puts the kernel's constants in front of this file;
// all kernels have `T`, the model's float type, and `THREADS`, the largest block size.

// MLX writes the kernel's signature, so this is the only way to bound its registers.
#undef __global__
#define __global__ __attribute__((global)) __launch_bounds__(fused::THREADS)

constexpr unsigned ALL_LANES = 0xffffffff;

// Memory is read in 16-byte packets, the widest load there is.
constexpr int PER_PACKET = 16 / sizeof(T);

struct alignas(16) Packet {
  unsigned word[4];
};

__device__ inline Packet to_packet(uint4 bits) {
  return {{bits.x, bits.y, bits.z, bits.w}};
}

__device__ inline float element(const Packet& packet, int i, const float*) {
  return __uint_as_float(packet.word[i]);
}

__device__ inline float element(const Packet& packet, int i, const __nv_bfloat16*) {
  unsigned pair = packet.word[i / 2];
  return __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
}

__device__ inline float element(const Packet& packet, int i, const __half*) {
  return __half2float(__ushort_as_half(packet.word[i / 2] >> i % 2 * 16));
}

// Element `i` of a packet of `T`.
__device__ inline float element(const Packet& packet, int i) {
  return element(packet, i, static_cast<const T*>(nullptr));
}

// Sums over the lanes whose numbers differ only in the bits from `LOW` up to, but without, `HIGH`.
template <int LOW = 1, int HIGH = 32>
__device__ inline float lane_sum(float value) {
#pragma unroll
  for (int bit = LOW; bit < HIGH; bit *= 2) {
    value += __shfl_xor_sync(ALL_LANES, value, bit);
  }
  return value;
}
