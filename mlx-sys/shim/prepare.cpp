// Guards that act on the graph just before it is evaluated. There they also cover the nodes that
// MLX adds by itself: those of composite ops, gradients, vmap and compiled functions.
#include "graph.h"
#include "mlx/backend/cpu/encoder.h"

using namespace shim;

namespace {

bool is_empty(const mx::array& array) {
  return array.size() == 0;
}

void allocate_only(const Arrays&, Arrays& outputs) {
  for (auto& output : outputs) {
    output.set_data(mx::allocator::malloc(0));
  }
}

void pass_first_input(const Arrays& inputs, Arrays& outputs) {
  outputs[0].copy_shared_buffer(inputs[0]);
}

Kernel fill_with(int value) {
  return [value](const Arrays&, Arrays& outputs) {
    auto& output = outputs[0];
    mx::array element(value, output.dtype());
    output.set_data(mx::allocator::malloc(output.nbytes()));
    for (size_t offset = 0; offset < output.nbytes(); offset += output.itemsize()) {
      std::copy_n(element.data<char>(), output.itemsize(), output.data<char>() + offset);
    }
  };
}

// Many of MLX's kernels divide by a length or read an unset bound when an array is empty.
bool bypass_if_empty(const mx::array& node, std::string_view name) {
  auto& siblings = node.siblings();
  auto& inputs = node.inputs();
  if (is_empty(node) && std::all_of(siblings.begin(), siblings.end(), is_empty)) {
    replace_kernel(node, allocate_only);
  } else if (inputs.empty() || !is_empty(inputs.back())) {
    return false;
  } else if (is_one_of(name, {"Sum", "Or"})) {
    replace_kernel(node, fill_with(0));
  } else if (is_one_of(name, {"Prod", "And"})) {
    replace_kernel(node, fill_with(1));
  } else if (name.starts_with("Scatter")) {
    replace_kernel(node, pass_first_input);
  } else {
    return false;
  }
  return true;
}

// LAPACK never returns from some of these, and complains on standard output about others. So it is
// given zeros, and the node fails.
void require_finite(const mx::array& node) {
  auto factorize = node.primitive_ptr();
  auto s = factorize->stream();
  auto matrix = node.inputs()[0];
  auto is_finite = mx::all(mx::isfinite(mx::real(matrix, s), s), s);
  if (matrix.dtype() == mx::complex64) {
    is_finite = mx::logical_and(is_finite, mx::all(mx::isfinite(mx::imag(matrix, s), s), s), s);
  }
  Arrays inputs{mx::where(is_finite, matrix, mx::array(0, matrix.dtype()), s), is_finite};
  for (auto& output : node.outputs()) {
    output.inputs() = inputs;
  }
  replace_kernel(node, [factorize, s](const Arrays& inputs, Arrays& outputs) {
    auto& encoder = mx::cpu::get_command_encoder(s);
    encoder.dispatch([ok = inputs[1].data<bool>(), name = factorize->name()] {
      if (!*ok) {
        throw std::invalid_argument(std::string(name) + " needs a matrix without NaN or infinity");
      }
    });
    factorize->eval_cpu({inputs[0]}, outputs);
  });
}

// LAPACK stops at the first pivot that is not positive and leaves it in place. MLX carries on.
template <typename Real>
void require_positive_diagonal(const mx::array& node) {
  replace_kernel(node, [factorize = node.primitive_ptr()](const Arrays& inputs, Arrays& outputs) {
    factorize->eval_cpu(inputs, outputs);
    size_t side = outputs[0].shape(-1), rows = outputs[0].size() / side;
    mx::cpu::get_command_encoder(factorize->stream()).dispatch([=, at = outputs[0].data<Real>()] {
      for (size_t row = 0; row < rows; row++) {
        if (!(at[row * side + row % side] > 0)) {
          throw std::runtime_error("cholesky: the matrix is not positive definite");
        }
      }
    });
  });
}

// MLX records the size of the factors' memory in bytes, where all its kernels expect elements. An
// element-wise operation on them would run past their end.
void mend_size_of_factors(const mx::array& node) {
  replace_kernel(node, [factorize = node.primitive_ptr()](const Arrays& inputs, Arrays& outputs) {
    factorize->eval_cpu(inputs, outputs);
    auto& factors = outputs[0];
    auto strides = factors.strides();
    factors.copy_shared_buffer(factors, strides, factors.flags(), factors.size());
  });
}

void guard_kernel(const mx::array& node, std::string_view name, bool has_windows) {
  if (name == "Split") {
    guard_split(node);
  } else if (name == "Convolution") {
    guard_convolution(node);
  } else if (is_one_of(name, {"SVD", "Eig"}) && fails_late(node) && !is_empty(node.inputs()[0])) {
    require_finite(node);
  } else if (name == "Cholesky" && fails_late(node)) {
    node.dtype() == mx::float64 ? require_positive_diagonal<double>(node)
                                : require_positive_diagonal<float>(node);
  } else if (name == "LUF" && fails_late(node)) {
    mend_size_of_factors(node);
  } else if (is_one_of(name, {"QuantizedMatmul", "GatherQMM"})) {
    widen_quantized_product(node);
  } else if (name.starts_with("Compiled") && !runs_on_our_kernels(node)) {
    distinguish_constants(node);
  } else if (has_windows && is_reduction(name)) {
    guard_reduction(node);
  } else {
    keep_double_precision(node);
  }
  guard_cuda(node, name);
}

} // namespace

bool shim::fails_late(const mx::array& node) {
  return node.primitive().device() == mx::Device::cpu &&
      is_one_of(name_of(node),
                {"Inverse", "SVD", "Eig", "Eigh", "Cholesky", "LUF", "MaskedScatter"});
}

void shim::guard(const Arrays& nodes) {
  // Whether the graph so far holds an overlapping view. Most never do, and pay nothing for them.
  bool has_windows = false;
  for (auto& node : nodes) {
    for (auto& input : node.inputs()) {
      has_windows = has_windows || (!is_unscheduled(input) && overlaps(input));
    }
    guard_large(node);
    // A guard may give the node another primitive, and the name belongs to this one.
    auto primitive = node.primitive_ptr();
    std::string_view name = primitive->name();
    has_windows = has_windows || name_of(node) == "AsStrided";
    if (name != Replaced::kName && !bypass_if_empty(node, name)) {
      guard_kernel(node, name, has_windows);
    }
  }
}
