// Copies rows of a matrix out as type T, a block to a row.

struct Args {
  Matrix matrix;
  Int rows, chunks, group_shift;  // a row's chunks, and the logarithm of a group's
  const unsigned* indices;        // null for the rows from `first_row` on
  Int first_row;
  Float factor;
  Chunk* out;
};

KERNEL(THREADS) {
  let_next_kernel_start();
  wait_for_last_kernel();
  size_t row =
      args.indices ? min(args.indices[blockIdx.x], args.rows - 1u) : args.first_row + blockIdx.x;
  const Matrix& matrix = args.matrix;
  float factor = widen(narrow(args.factor));
  for (int first = threadIdx.x; first < args.chunks; first += 4 * THREADS) {
    Chunk chunks[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      size_t at = row * args.chunks + min(first + i * THREADS, args.chunks - 1);
      size_t group = at >> args.group_shift;
      chunks[i] =
          BITS ? unshuffled(unpack(static_cast<const unsigned*>(matrix.weights) + at * (BITS / 4),
                                   matrix.scales[group], matrix.biases[group]))
               : static_cast<const Chunk*>(matrix.weights)[at];
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (factor != 1) {
        Floats wide = widen(chunks[i]);
        for (float& value : wide.at) value *= factor;
        chunks[i] = narrow(wide);
      }
      int chunk = first + i * THREADS;
      if (chunk < args.chunks) args.out[size_t(blockIdx.x) * args.chunks + chunk] = chunks[i];
    }
  }
}
