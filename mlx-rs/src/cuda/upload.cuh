// Writes its own arguments to memory.

struct Args {
  long long* to;
  long long words[WORDS - 1];
};

KERNEL(WORDS - 1) {
  wait_for_last_kernel();
  args.to[threadIdx.x] = args.words[threadIdx.x];
}
