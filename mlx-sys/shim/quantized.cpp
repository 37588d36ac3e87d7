// MLX's CPU kernels add up a quantized product in the type of its input. In bf16 that is wrong by
// several percent after a few hundred terms.
#include "graph.h"

using namespace shim;

void shim::widen_quantized_product(const mx::array& node) {
  auto stream = node.primitive().stream();
  if (stream.device != mx::Device::cpu || node.itemsize() != 2 || runs_on_our_kernels(node)) {
    return;
  }
  auto inputs = node.inputs();
  for (auto& input : inputs) {
    if (input.dtype() == node.dtype()) {
      input = mx::astype(input, mx::float32, stream);
    }
  }
  mx::array product(node.shape(), mx::float32, node.primitive_ptr(), std::move(inputs));
  become(node, mx::astype(product, node.dtype(), stream));
}
