// Copies a run of columns from one pair of keys and values to another, and zeroes some after it.
// The grid's first axis is the heads of all rows, and its last is the keys and the values.

struct Columns {
  Chunk* sides[2];
  Int count, first;

  Chunk& at(int index, int chunks) const {
    size_t column = (first + index / chunks) % count;
    return sides[blockIdx.z][(size_t(blockIdx.x) * count + column) * chunks + index % chunks];
  }
};

struct Args {
  Columns from, to;
  Int chunks, copied, written;  // those of one column, and of all that a head takes
};

KERNEL(THREADS) {
  let_next_kernel_start();
  wait_for_last_kernel();
  for (int i = blockIdx.y * THREADS + threadIdx.x; i < args.written; i += gridDim.y * THREADS) {
    Chunk chunk = {};
    if (i < args.copied) chunk = args.from.at(i, args.chunks);
    args.to.at(i, args.chunks) = chunk;
  }
}
