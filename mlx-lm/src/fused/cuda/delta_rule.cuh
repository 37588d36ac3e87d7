// The gated delta rule, token after token. Eight lanes hold one line of a head's state, which is
// what it recalls for one feature of the values. The grid's last two axes are the heads and the
// rows. Constants: HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM

constexpr int KEY_CHUNKS = KEY_DIM / 8, OWN = (KEY_CHUNKS + 7) / 8;
constexpr int CHANNELS = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM;

struct Args {
  const T* qkv;     // [rows, count, CHANNELS]
  const T* writes;  // [rows, count, HEADS], as is `forgets`
  const T* forgets;
  const float* dt_bias;
  const float* a_log;
  const float* before;  // [rows, HEADS, VALUE_DIM, KEY_DIM], as is `after`; null for zeros
  float* after;
  T* out;  // [rows, count, HEADS, VALUE_DIM]
  Int count;
  Float length_eps;
};

struct Token {
  Chunk query[OWN] = {}, key[OWN] = {};
  T value, write, forget;
};

KERNEL(THREADS) {
  int head = blockIdx.y, part = threadIdx.x % 8,
      own_line = (blockIdx.x * THREADS + threadIdx.x) / 8;
  int line = min(own_line, VALUE_DIM - 1);
  size_t row = blockIdx.z, first_token = row * args.count;
  size_t state_at = ((row * HEADS + head) * VALUE_DIM + line) * KEY_DIM;
  let_next_kernel_start();

  float state[OWN][8] = {};
#pragma unroll
  for (int i = 0; i < 8 * OWN; i++) {
    int chunk = i / 8 * 8 + part;
    if (args.before && chunk < KEY_CHUNKS)
      state[i / 8][i % 8] = args.before[state_at + 8 * chunk + i % 8];
  }
  float dt_bias = args.dt_bias[head], speed = expf(args.a_log[head]);
  wait_for_last_kernel();

  auto load = [&](int index) {
    size_t at = first_token + min(index, args.count - 1);
    const T* all = args.qkv + at * CHANNELS;
    auto* query = reinterpret_cast<const Chunk*>(all) + head / (HEADS / KEY_HEADS) * KEY_CHUNKS;
    Token token;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      if (int chunk = 8 * i + part; chunk < KEY_CHUNKS) {
        token.query[i] = query[chunk], token.key[i] = query[KEY_HEADS * KEY_CHUNKS + chunk];
      }
    }
    token.value = all[2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + line];
    token.write = args.writes[at * HEADS + head], token.forget = args.forgets[at * HEADS + head];
    return token;
  };
  Token next = load(0);
  for (int index = 0; index < args.count; index++) {
    Token token = next;
    next = load(index + 1);
    // All the sums use the old state, so that they need not wait for each other.
    Floats keys[OWN];
    float qq = 0, kk = 0, qk = 0, sq = 0, sk = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      Floats query = widen(token.query[i]);
      keys[i] = widen(token.key[i]);
#pragma unroll
      for (int j = 0; j < 8; j++) {
        float q = query.at[j], k = keys[i].at[j];
        qq += q * q, kk += k * k, qk += q * k, sq += state[i][j] * q, sk += state[i][j] * k;
      }
    }
    float query_scale = rsqrtf((lane_sum<8>(qq) + args.length_eps) * KEY_DIM);
    float key_scale = rsqrtf(lane_sum<8>(kk) + args.length_eps);
    float rate = widen(token.forget) + dt_bias;
    float decay = expf(-speed * (fmaxf(rate, 0) + log1pf(expf(-fabsf(rate)))));
    float surprise = widen(token.value) - decay * key_scale * lane_sum<8>(sk);
    float written = sigmoid(widen(token.write)) * surprise * key_scale;
#pragma unroll
    for (int i = 0; i < 8 * OWN; i++) {
      state[i / 8][i % 8] = decay * state[i / 8][i % 8] + written * keys[i / 8].at[i % 8];
    }
    float recalled = query_scale * lane_sum<8>(decay * sq + written * qk);
    if (part == 0 && own_line == line) {
      args.out[((first_token + index) * HEADS + head) * VALUE_DIM + line] = narrow(recalled);
    }
  }

#pragma unroll
  for (int i = 0; i < 8 * OWN; i++) {
    int chunk = i / 8 * 8 + part;
    if (own_line == line && chunk < KEY_CHUNKS)
      args.after[state_at + 8 * chunk + i % 8] = state[i / 8][i % 8];
  }
}
