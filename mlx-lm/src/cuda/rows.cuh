// Where a pass's tokens are in one block's keys and values. Constants: KV_HEADS, HEAD_DIM

constexpr int HEAD_CHUNKS = HEAD_DIM / 8;

// Tokens that follow each other in one row. None of them sees a position below `floor`.
struct Span {
  int first_token, count, row, position, floor;
};

struct Rows {
  const Span* spans;
  Chunk* keys;  // [height, KV_HEADS, columns, HEAD_DIM]
  Chunk* values;
  Int columns, start, window;

  // A sliding window is a ring.
  int column(int position) const { return (position - start) % columns; }

  // How many chunks come before a head's first column.
  size_t offset(const Span& span, int kv_head) const {
    return (size_t(span.row) * KV_HEADS + kv_head) * columns * HEAD_CHUNKS;
  }

  int first_visible(const Span& span, int position) const {
    return max(span.floor, position + 1 - window);
  }
};
