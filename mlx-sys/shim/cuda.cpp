// Nodes that MLX's CUDA back end would get wrong, or take too long over.
#include "mlx/backend/cuda/cuda.h"

#include <bit>
#include <numeric>

#include "graph.h"
#include "mlx/fast_primitives.h"

using namespace shim;

namespace {

// Whether the matrices of a stack follow each other with no gaps, each by rows or by columns.
bool is_packed_stack(const mx::array& stack) {
  int64_t expected = 1;
  int last = stack.ndim() - 1;
  bool by_columns = stack.strides(last - 1) == 1 && stack.shape(last - 1) > 1;
  for (int step = last; step >= 0; step--) {
    int axis = by_columns && step >= last - 1 ? 2 * last - 1 - step : step;
    if (stack.shape(axis) > 1 && stack.strides(axis) != expected) {
      return false;
    }
    expected *= stack.shape(axis);
  }
  return true;
}

// The kernels step from one matrix to the next by its size, whatever the stride.
void guard_gathered_product(const mx::array& node) {
  for (size_t side : {0, 1}) {
    pack_if(node, side, [](auto& all) { return !is_packed_stack(all) || is_misaligned(all); });
  }
}

// MLX lets cuBLAS assume that a matrix is aligned, and the product of a view then fails. Few are
// views, so this spares the others the nodes of `pack_if`.
void guard_product(const mx::array& node) {
  replace_kernel(node, [product = node.primitive_ptr()](const Arrays& inputs, Arrays& outputs) {
    if (std::ranges::none_of(inputs, is_misaligned)) {
      return product->eval_gpu(inputs, outputs);
    }
    auto aligned = inputs;
    for (auto& input : aligned) {
      Arrays packed{packed_if(input, product->stream(), is_misaligned)};
      if (is_unscheduled(packed[0])) {
        packed[0].primitive().eval_gpu({input}, packed);
        // MLX keeps a node's inputs until its kernels have run.
        const_cast<Arrays&>(inputs).push_back(input = packed[0]);
      }
    }
    product->eval_gpu(aligned, outputs);
  });
}

// Below this many rows, MLX has a quick kernel for a product with a transposed weight.
constexpr size_t kFewRows = 8;

// Never freed: it belongs to the caller's language.
using OwnProduct = std::function<Arrays(const Arrays&)>;
OwnProduct* own_product = nullptr;

template <typename Product>
bool is_affine_layer(const mx::array& node) {
  auto state = state_of<Product>(node);
  return std::get<2>(state) == mx::QuantizationMode::Affine && std::get<3>(state);
}

bool use_own_product(const mx::array& node, bool is_gathered) {
  auto is_offered =
      is_gathered ? is_affine_layer<mx::GatherQMM> : is_affine_layer<mx::QuantizedMatmul>;
  auto twins = own_product && is_offered(node) ? (*own_product)(node.inputs()) : Arrays{};
  if (twins.empty()) {
    return false;
  }
  // They were made on the calling thread's stream.
  auto is_new = [&](const mx::array& part) {
    auto is_same = [&](const mx::array& input) { return input.id() == part.id(); };
    return is_unscheduled(part) && std::ranges::none_of(node.inputs(), is_same);
  };
  walk(twins, is_new, [stream = node.primitive().stream()](const mx::array& part) {
    const_cast<mx::Stream&>(part.primitive().stream()) = stream;
  });
  become(node, twins[0]);
  return true;
}

// MLX's kernels for many rows are slower than cuBLAS on the expanded weight, and take a minute to
// compile. On Hopper it also has one for rows of a single group, which gives garbage.
bool is_better_expanded(const mx::array& node) {
  auto [group_size, bits, mode, transposed] = state_of<mx::QuantizedMatmul>(node);
  auto& x = node.inputs()[0];
  return (own_product && (!transposed || x.size() >= kFewRows * x.shape(-1))) ||
      (is_affine_layer<mx::QuantizedMatmul>(node) && x.shape(-1) == group_size);
}

void expand_product(const mx::array& node) {
  auto [group_size, bits, mode, transposed] = state_of<mx::QuantizedMatmul>(node);
  auto s = node.primitive().stream();
  auto& inputs = node.inputs();
  auto biases = inputs.size() > 3 ? std::optional(inputs[3]) : std::nullopt;
  auto name = std::array{"affine", "mxfp4", "mxfp8", "nvfp4"}.at(size_t(mode));
  auto weights =
      mx::dequantize(inputs[1], inputs[2], biases, group_size, bits, name, {}, node.dtype(), s);
  auto product = mx::matmul(inputs[0], transposed ? mx::swapaxes(weights, -1, -2, s) : weights, s);
  become(node, mx::copy(product, s));
}

void guard_quantized_product(const mx::array& node, bool is_gathered) {
  if (use_own_product(node, is_gathered)) {
    return;
  }
  auto& inputs = node.inputs();
  for (size_t position = 0; position < inputs.size(); position++) {
    pack_if(node, position, is_misaligned);
  }
  if (!is_gathered && is_better_expanded(node)) {
    return expand_product(node);
  }
  // No kernel takes weights, scales or biases with gaps.
  for (size_t position = 1; position < inputs.size() - (is_gathered ? 2 : 0); position++) {
    pack_if(node, position, [](const mx::array& part) {
      return part.ndim() > 1 &&
          !(part.flags().contiguous && part.strides(-1) == 1 && part.strides(-2) == part.shape(-1));
    });
  }
}

// MLX hands a flipped convolution to cuDNN as the gradient of another, which has no stride and
// leaves unwritten the outputs that no tap reaches. Any other loses its input's dilation, and so
// does the key under which the plan is cached. So only the usual transposed convolution, which
// doubles every axis, stays flipped and dilated.
void guard_dilated_convolution(const mx::array& node) {
  auto [stride, low, high, dilation, input_dilation, groups, flip] =
      state_of<mx::Convolution>(node);
  auto s = node.primitive().stream();
  auto input = node.inputs()[0], weight = node.inputs()[1];
  mx::Shape spread = input.shape(), steps(node.ndim(), 1);
  bool is_usual = flip;
  for (size_t axis = 0; axis < stride.size(); axis++) {
    is_usual &= input_dilation[axis] == 2 && stride[axis] == 1 && dilation[axis] == 1 &&
        weight.shape(axis + 1) > std::max({1, low[axis], high[axis]});
    steps[axis + 1] = input_dilation[axis];
    spread[axis + 1] = (spread[axis + 1] - 1) * input_dilation[axis] + 1;
  }
  if (is_usual || (!flip && steps == mx::Shape(node.ndim(), 1))) {
    return;
  }
  if (spread != input.shape()) {
    auto zeros = mx::zeros(spread, node.dtype(), s);
    input = mx::slice_update(zeros, input, mx::Shape(node.ndim(), 0), spread, steps, s);
  }
  if (flip) {
    std::vector<int> taps(stride.size());
    std::iota(taps.begin(), taps.end(), 1);
    weight = mx::contiguous(mx::flip(weight, taps, s), false, s);
  }
  become(node, mx::conv_general(input, weight, stride, low, high, dilation, {1}, groups, false, s));
}

// MLX gives a block up to 1,024 threads, in powers of two along the pairs, the positions, and the
// batch's heads in fours. The last axis may have only 64, so the first two must come to 16.
void guard_rope(const mx::array& node) {
  auto inputs = node.inputs();
  unsigned pairs = std::get<1>(state_of<mx::fast::RoPE>(node)) / 2;
  int length = node.shape(-2), enough = 16 / std::bit_floor(std::max(pairs, 1u));
  if (length >= enough || node.size() < size_t{128} * length * node.shape(-1)) {
    return;
  }
  auto s = node.primitive().stream();
  mx::Shape shape = node.shape(), start(node.ndim(), 0);
  shape[node.ndim() - 2] = enough;
  inputs[0] = mx::slice_update(mx::zeros(shape, node.dtype(), s), inputs[0], start, node.shape(), s);
  mx::array longer(shape, node.dtype(), node.primitive_ptr(), inputs);
  become(node, mx::contiguous(mx::slice(longer, start, node.shape(), s), false, s));
}

} // namespace

void shim::guard_cuda(const mx::array& node, std::string_view name) {
  if (node.primitive().device() != mx::Device::gpu || !mx::cu::is_available()) {
    return;
  } else if (name == "Convolution") {
    guard_dilated_convolution(node);
  } else if (name == "RoPE") {
    guard_rope(node);
  } else if (is_one_of(name, {"Matmul", "AddMM"})) {
    guard_product(node);
  } else if (name == "GatherMM") {
    guard_gathered_product(node);
  } else if (name == "QuantizedMatmul" || name == "GatherQMM") {
    guard_quantized_product(node, name == "GatherQMM");
  }
}

size_t shim::expanded_bytes(const mx::array& node) {
  if (!own_product || name_of(node) != "QuantizedMatmul" || !is_better_expanded(node)) {
    return 0;
  }
  int group_size = std::get<0>(state_of<mx::QuantizedMatmul>(node));
  return node.inputs()[2].size() * group_size * node.itemsize();
}

int mlx_rs_cuda_replace_products(mlx_closure product) {
  return guarded([&] { own_product = new auto(unwrap<OwnProduct>(product)); });
}
