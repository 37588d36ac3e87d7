// Reaches vendor/cpu, or answers for an MLX that was built without it.
#include "graph.h"

#if defined(MLX_STATIC) && defined(__x86_64__) && defined(__linux__)

#include "cpu/own_nodes.h"

using mlx_rs::cpu::decoder_block, mlx_rs::cpu::delta_rule;

#else

void mlx_rs_start_cpu(int) {}
int mlx_rs_cpu_vector_bits(void) { return 0; }
int mlx_rs_cpu_threads(void) { return 1; }
void mlx_rs_set_cpu_threads(int) {}

namespace {

[[noreturn]] void lacks_kernels() {
  throw std::invalid_argument("this build has no CPU kernels of ours");
}
shim::Arrays delta_rule(const shim::Arrays&, mx::Stream) { lacks_kernels(); }
std::function<shim::Arrays(const shim::Arrays&)> decoder_block(const shim::Arrays&, mx::Stream) {
  lacks_kernels();
}

} // namespace

#endif

using namespace shim;

int mlx_rs_cpu_delta_rule(mlx_vector_array* res, mlx_vector_array inputs, mlx_stream stream) {
  return guarded([&] {
    res->ctx = new Arrays(delta_rule(unwrap<Arrays>(inputs), unwrap<mx::Stream>(stream)));
  });
}

int mlx_rs_cpu_decoder_block(mlx_closure* res, mlx_vector_array parameters, mlx_stream stream) {
  return guarded([&] {
    res->ctx = new auto(decoder_block(unwrap<Arrays>(parameters), unwrap<mx::Stream>(stream)));
  });
}
