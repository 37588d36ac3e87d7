// Guards that act on the graph just before it is evaluated. There they also cover the nodes that
// MLX adds by itself: those of composite ops, gradients, vmap and compiled functions.
#include "graph.h"
#include "mlx/transforms.h"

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

// These throw on the stream's thread for some values, after their outputs count as computed.
bool fails_late(const mx::array& node, std::string_view name) {
  return is_one_of(name, {"Inverse", "SVD", "Eig", "Eigh", "Cholesky", "LUF", "MaskedScatter"}) &&
      node.primitive().device() == mx::Device::cpu;
}

// LAPACK never returns from some of these, and complains on standard output about others.
void require_finite(const mx::array& matrix, std::string_view name, mx::Stream stream) {
  auto finite = [&](const mx::array& part) {
    auto verdict = mx::all(mx::isfinite(part, stream), stream);
    return is_empty(part) || verdict.item<bool>();
  };
  bool is_complex = matrix.dtype() == mx::complex64;
  if (!finite(mx::real(matrix, stream)) || (is_complex && !finite(mx::imag(matrix, stream)))) {
    throw std::invalid_argument(std::string(name) + " needs a matrix without NaN or infinity");
  }
}

// LAPACK stops at the first pivot that is not positive and leaves it in place. MLX carries on.
template <typename Real>
void require_positive_diagonal(const mx::array& factor) {
  size_t side = factor.shape(-1);
  for (size_t row = 0; row < factor.size() / side; row++) {
    if (!(factor.data<Real>()[row * side + row % side] > 0)) {
      throw std::runtime_error("cholesky: the matrix is not positive definite");
    }
  }
}

void evaluate_and_check(const Arrays& outputs, std::string_view name) {
  try {
    mx::eval(outputs);
  } catch (const std::runtime_error& error) {
    if (name == "Inverse" && std::string_view(error.what()).find("error code") != name.npos) {
      throw std::runtime_error("cannot invert or solve: the matrix is singular");
    }
    throw;
  }
  if (name == "Cholesky") {
    bool is_double = outputs[0].dtype() == mx::float64;
    is_double ? require_positive_diagonal<double>(outputs[0])
              : require_positive_diagonal<float>(outputs[0]);
  }
}

// Evaluates one node by itself. If it fails it becomes unevaluated again, with a kernel that
// repeats the error, so that neither it nor anything built on it can ever be read.
void evaluate_alone(const mx::array& node) {
  auto primitive = node.primitive_ptr(), built_with = original(node);
  auto outputs = node.outputs();
  mx::eval(node.inputs());
  if (is_one_of(primitive->name(), {"SVD", "Eig"})) {
    require_finite(node.inputs()[0], primitive->name(), primitive->stream());
  }
  try {
    evaluate_and_check(outputs, primitive->name());
  } catch (const std::exception& error) {
    shim::drain(primitive->stream());
    if (node.status() != mx::array::unscheduled) {
      auto repeat = [message = std::string(error.what())](const Arrays&, Arrays&) {
        throw std::runtime_error(message);
      };
      auto failed = std::make_shared<Replaced>(built_with, repeat);
      for (auto& output : outputs) {
        output.primitive_ptr() = failed;
        output.set_status(mx::array::unscheduled);
      }
    }
    throw;
  }
}

void guard_kernel(const mx::array& node, std::string_view name, bool has_windows) {
  if (name == "Split") {
    guard_split(node);
  } else if (name == "Convolution") {
    guard_convolution(node);
  } else if (name.starts_with("Compiled")) {
    distinguish_constants(node);
  } else if (has_windows && is_reduction(name)) {
    guard_reduction(node);
  } else {
    keep_double_precision(node);
  }
  guard_cuda(node, name);
}

} // namespace

void shim::prepare(Arrays& arrays) {
  Arrays fallible;
  // Whether the graph so far holds an overlapping view. Most never do, and pay nothing for them.
  bool has_windows = false;

  auto enter = [&](const mx::array& node) {
    if (!is_unscheduled(node)) {
      check_event(node.event());
      has_windows = has_windows || overlaps(node);
    } else if (!node.has_primitive() && !node.is_tracer()) {
      throw std::invalid_argument(
          "this depends on a placeholder that was kept after vmap, compile or export had returned, "
          "or that a checkpointed or custom function captured instead of taking it as an input");
    }
    return is_unscheduled(node);
  };
  walk(arrays, enter, [&](const mx::array& node) {
    check_size(node.shape(), node.dtype());
    leave_first_gpu_stream(node.primitive());
    guard_large(node);
    // A guard may give the node another primitive, and the name belongs to this one.
    auto primitive = node.primitive_ptr();
    std::string_view name = primitive->name();
    has_windows = has_windows || name_of(node) == "AsStrided";
    if (fails_late(node, name)) {
      fallible.push_back(node);
    }
    if (name != Replaced::kName && !bypass_if_empty(node, name)) {
      guard_kernel(node, name, has_windows);
    }
  });
  // Inputs come before the nodes that use them.
  std::for_each(fallible.begin(), fallible.end(), evaluate_alone);
}
