// Shared by the shim's sources. It includes little of MLX, whose headers are slow to compile.
#pragma once

#include <stdexcept>

#include "mlx/array.h"
#include "mlx/c/error.h"
#include "shim.h"

namespace mx = mlx::core;

namespace shim {

// The object behind an mlx-c handle.
template <typename Object, typename Handle>
Object& unwrap(Handle handle) {
  if (!handle.ctx) {
    throw std::invalid_argument("the handle is empty");
  }
  return *static_cast<Object*>(handle.ctx);
}

// Runs `body`, and turns any exception into a call of the error handler and a status.
template <typename Body>
int guarded(Body body) {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    mlx_error(error.what());
  } catch (...) {
    mlx_error("MLX threw something that is not an exception");
  }
  return 1;
}

// Throws unless the array's dimensions are valid and its size in bytes fits an int64_t.
void check_size(const mx::Shape& shape, mx::Dtype dtype);

// An array with no value and no operation, as vmap and compile trace with.
inline mx::array placeholder(mx::Shape shape, mx::Dtype dtype) {
  return {std::move(shape), dtype, nullptr, {}};
}

// Lets other threads into MLX while it lives.
class Unlocked {
 public:
  Unlocked();
  Unlocked(const Unlocked&) = delete;
  ~Unlocked();

 private:
  size_t depth_;
};

// Throws in the child of a fork, which has none of the streams' threads.
void check_not_forked();

// Throws in the child of a fork if arrays are in a GPU's memory, which a child does not inherit.
void check_memory_is_mapped();

// Has this thread hold the lock while it frees its cuBLAS and cuDNN handles. That synchronizes the
// device, which aborts the process if another thread is capturing a CUDA graph.
void lock_while_cuda_thread_ends();

// Moves a primitive off the stream of mlx_rs_start_gpu, which only one thread may use. An imported
// function's primitives start there, because MLX gives them the first stream of their device.
void leave_first_gpu_stream(mx::Primitive& primitive);

// Computes the arrays, and waits without the lock.
void evaluate(const std::vector<mx::array>& arrays);

} // namespace shim
