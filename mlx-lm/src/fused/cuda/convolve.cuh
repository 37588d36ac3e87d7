// DeltaNet's causal convolution, and SiLU. Each row has `count` tokens. A thread takes one channel
// of one token, and those of a row's first token also write its next state.

struct Args {
  const T* inputs;  // [rows, count, channels], as is `out`
  T* out;
  const T* taps;    // [channels, tap_count]
  const T* before;  // [rows, tap_count - 1, channels], as is `after`; null at the start of a text
  T* after;
  const int* padding;  // how many of each row's first tokens count as zeros
  Int count, channels, tap_count;
};

KERNEL(THREADS) {
  let_next_kernel_start();
  wait_for_last_kernel();
  int channel = blockIdx.y * THREADS + threadIdx.x, kept = args.tap_count - 1;
  if (channel >= args.channels) return;
  size_t row = blockIdx.x / args.count;
  int index = blockIdx.x % args.count;
  auto input = [&](int at) -> T {
    if (at < 0)
      return args.before ? args.before[(row * kept + kept + at) * args.channels + channel] : 0;
    return at < args.padding[row] ? 0
                                  : args.inputs[(row * args.count + at) * args.channels + channel];
  };
  float sum = 0;
#pragma unroll 4
  for (int tap = 0; tap <= kept; tap++) {
    sum +=
        widen(args.taps[size_t(channel) * args.tap_count + tap]) * widen(input(index - kept + tap));
  }
  args.out[size_t(blockIdx.x) * args.channels + channel] = narrow(sum * sigmoid(sum));
  for (int i = 0; i < kept && index == 0; i++) {
    args.after[(row * kept + i) * args.channels + channel] = input(args.count - kept + i);
  }
}
