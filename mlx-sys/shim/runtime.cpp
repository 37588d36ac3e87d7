// Start-up, the caller's lock, default streams and exit.
#include <pthread.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <thread>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/backend/cuda/cuda.h"
#include "mlx/compile_impl.h"
#include "mlx/memory.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "support.h"

using shim::guarded;
using shim::unwrap;

namespace {

// Never freed: it is read at exit.
auto& adopted = *new std::vector<mx::Stream>;
std::optional<mx::Stream> first_gpu_stream;
bool is_forked = false;

// A caller that names none has one thread.
mlx_rs_host host{[] {}, [] {}, [] { return size_t(0); }, [](size_t) {}, [] {}};

struct AtThreadEnd {
  void (*action)();

  ~AtThreadEnd() {
    action();
  }
};

// C++ creates these on first use and destroys them in reverse order, so the last one here tells the
// host before any has gone. A thread-local of Rust's could not: on macOS it may be destroyed later.
void create_thread_locals(mx::Stream cpu) {
  mx::detail::compile_cache();
  mx::cpu::get_command_encoder(cpu);
  auto probe = shim::placeholder({}, mx::bool_);
  probe.set_tracer(true);
  probe.is_tracer();
  thread_local AtThreadEnd notice{host.end_thread};
}

auto count_threads() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

// Each CUDA stream has a detached thread, which frees CUDA objects as it ends and aborts the
// process if the driver is already shutting down. MLX offers no way to join it.
void end_cuda_streams() {
  auto streams = mx::get_streams();
  auto on_gpu = [](mx::Stream stream) { return stream.device.type == mx::Device::gpu; };
  auto remaining = count_threads() - std::count_if(streams.begin(), streams.end(), on_gpu);
  mx::clear_streams();
  for (int waited = 0; waited < 2000 && count_threads() > remaining; ++waited) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// Waits for a stream and clears its pending error.
void drain(mx::Stream stream) {
  try {
    mx::synchronize(stream);
  } catch (const std::exception&) {
  }
}

// Without a GPU, MLX waits for every stream before it shrinks its cache. That is thread-safe.
template <typename Change>
void change_cache(Change change) {
  shim::check_not_forked();
  std::optional<shim::Unlocked> unlocked;
  if (!first_gpu_stream) {
    unlocked.emplace();
  }
  change();
}

} // namespace

shim::Unlocked::Unlocked() : depth_(host.suspend()) {}

shim::Unlocked::~Unlocked() {
  host.resume(depth_);
}

void shim::check_not_forked() {
  if (is_forked) {
    throw std::runtime_error("MLX cannot compute in the child of a fork; start a new process");
  }
}

void shim::check_memory_is_mapped() {
  if (is_forked && first_gpu_stream) {
    throw std::runtime_error("the child of a fork cannot use a GPU's memory; start a new process");
  }
}

void shim::lock_while_cuda_thread_ends() {
  thread_local AtThreadEnd after{host.unlock};
  // A scheduler's constructor is the one exported function that makes their caches.
  [[maybe_unused]] thread_local bool has_caches = (mx::scheduler::Scheduler(), true);
  thread_local AtThreadEnd before{[] { host.end_thread(), host.lock(); }};
}

void shim::leave_first_gpu_stream(mx::Primitive& primitive) {
  if (primitive.stream() != first_gpu_stream) {
    return;
  }
  for (auto stream : adopted) {
    if (stream.device == first_gpu_stream->device) {
      const_cast<mx::Stream&>(primitive.stream()) = stream;
      return;
    }
  }
}

void mlx_rs_set_host(mlx_rs_host given) {
  host = given;
}

int mlx_rs_clear_cache(void) {
  return guarded([] { change_cache(mx::clear_cache); });
}

int mlx_rs_set_cache_limit(size_t* res, size_t bytes) {
  return guarded([&] { change_cache([&] { *res = mx::set_cache_limit(bytes); }); });
}

int mlx_rs_start(void) {
  return guarded([] {
    pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
    mx::allocator::allocator();
    mx::scheduler::scheduler();
  });
}

int mlx_rs_start_gpu(void) {
  return guarded([] {
    first_gpu_stream = mx::default_stream(mx::Device::gpu);
    mx::zeros({2}, *first_gpu_stream).eval();
  });
}

int mlx_rs_adopt_streams(mlx_stream current, mlx_stream cpu) {
  return guarded([&] {
    for (auto stream : {unwrap<mx::Stream>(cpu), unwrap<mx::Stream>(current)}) {
      mx::set_default_stream(stream);
      if (std::find(adopted.begin(), adopted.end(), stream) == adopted.end()) {
        adopted.push_back(stream);
      }
    }
    mx::set_default_device(unwrap<mx::Stream>(current).device);
    create_thread_locals(unwrap<mx::Stream>(cpu));
  });
}

int mlx_rs_stop(void) {
  return guarded([] {
    for (auto stream : adopted) {
      // On this thread a pending error ends the first wait early.
      drain(stream);
      drain(stream);
    }
    if (first_gpu_stream && mx::cu::is_available()) {
      end_cuda_streams();
    }
  });
}
