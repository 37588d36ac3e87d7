// Nodes whose kernels in MLX are wrong for some layouts, shapes or constants.
#include <numeric>

#include "graph.h"
#include "mlx/version.h"

using namespace shim;

namespace {

constexpr bool kIsOldMlx = MLX_VERSION_NUMERIC < 32004;

// MLX fills a reduction's result in blocks as long as a reduced axis's stride, if that many of the
// last elements adjoin. In an overlapping view the blocks need not divide the result.
bool misleads_reduction(const mx::array& input, const std::vector<int>& reduced) {
  auto is_reduced = [&](int axis) { return std::count(reduced.begin(), reduced.end(), axis); };
  int64_t adjoining = 1, adjoining_outputs = 1;
  for (int axis = input.ndim() - 1; axis >= 0; axis--) {
    if (axis == reduced.back() || input.shape(axis) == 1) {
      continue;
    } else if (input.strides(axis) != adjoining) {
      break;
    }
    if (adjoining == adjoining_outputs && !is_reduced(axis)) {
      adjoining_outputs *= input.shape(axis);
    }
    adjoining *= input.shape(axis);
  }
  return std::any_of(reduced.begin(), reduced.end(), [&](int axis) {
    int64_t block = input.shape(axis) > 1 ? input.strides(axis) : 0;
    return block > 1 && block <= adjoining && adjoining_outputs % block != 0;
  });
}

// An explicit instantiation may name a private member, which reaches it in a prebuilt MLX too.
std::string& kernel_name(mx::Compiled&);
const std::function<bool(size_t)>& constant_test(mx::Compiled&);

template <auto name, auto test>
struct CompiledAccess {
  friend std::string& kernel_name(mx::Compiled& fused) {
    return fused.*name;
  }
  friend const std::function<bool(size_t)>& constant_test(mx::Compiled& fused) {
    return fused.*test;
  }
};
template struct CompiledAccess<&mx::Compiled::kernel_lib_, &mx::Compiled::is_constant_>;

} // namespace

// A layout is known only once its array is scheduled, so a node in between decides then.
mx::array shim::packed_if(const mx::array& input, mx::Stream stream, LayoutTest is_misread) {
  if (!is_unscheduled(input) && !is_misread(input)) {
    return input;
  }
  auto packed = mx::contiguous(input, false, stream);
  auto pack = packed.primitive_ptr();
  replace_kernel(packed, [pack, is_misread](const Arrays& inputs, Arrays& outputs) {
    auto& given = inputs[0];
    if (!is_misread(given)) {
      return outputs[0].copy_shared_buffer(given);
    }
    // MLX would not copy an array that says it is row-major.
    auto view = placeholder(given.shape(), given.dtype());
    view.copy_shared_buffer(given, given.strides(), {false, false, false}, given.data_size());
    if (pack->device() == mx::Device::gpu) {
      pack->eval_gpu({view}, outputs);
    } else {
      pack->eval_cpu({view}, outputs);
    }
  });
  return packed;
}

void shim::pack_if(const mx::array& node, size_t position, LayoutTest is_misread) {
  auto& input = mx::array(node).inputs()[position];
  input = packed_if(input, node.primitive().stream(), std::move(is_misread));
}

bool shim::overlaps(const mx::array& array) {
  if (array.flags().contiguous) {
    return false;
  }
  mx::SmallVector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < int(array.ndim()); axis++) {
    if (array.shape(axis) > 1 && array.strides(axis) != 0) {
      axes.push_back({std::abs(array.strides(axis)), array.shape(axis)});
    }
  }
  std::sort(axes.begin(), axes.end());
  int64_t reach = 0;
  for (auto [stride, length] : axes) {
    if (stride <= reach) {
      return true;
    }
    reach += stride * (length - 1);
  }
  return false;
}

void shim::guard_reduction(const mx::array& node) {
  pack_if(node, 0, [reduced = state_of<mx::Reduce>(node).second](const mx::array& input) {
    return misleads_reduction(input, reduced);
  });
}

// MLX 0.32.2 takes the parts of a reversed view to be contiguous, or even to hold one element.
void shim::guard_split(const mx::array& node) {
  if (!kIsOldMlx) {
    return;
  }
  auto split = node.primitive_ptr();
  int axis = state_of<mx::Split>(node).second;
  replace_kernel(node, [split, axis](const Arrays& inputs, Arrays& parts) {
    auto& whole = inputs[0];
    auto& strides = whole.strides();
    if (std::none_of(strides.begin(), strides.end(), [](auto stride) { return stride < 0; })) {
      return split->eval_cpu(inputs, parts); // It only makes views, on any device.
    }
    int64_t offset = 0;
    for (auto& part : parts) {
      size_t span = 1;
      for (size_t index = 0; index < strides.size(); index++) {
        span += std::abs(strides[index]) * (part.shape(index) - 1);
      }
      part.copy_shared_buffer(whole, strides, {false, false, false}, span, offset);
      offset += part.shape(axis) * strides[axis];
    }
  });
}

// The CPU's kernels in MLX 0.32.2 write one row for each step through the leading padding, even if
// the output has fewer. Such a convolution gets an input that is padded already.
void shim::guard_convolution(const mx::array& node) {
  if (!kIsOldMlx || node.primitive().device() != mx::Device::cpu) {
    return;
  }
  auto [stride, low, high, dilation, input_dilation, groups, flip] =
      state_of<mx::Convolution>(node);
  mx::Shape before(node.ndim(), 0), after(node.ndim(), 0);
  bool overruns = false;
  for (int axis = 0; axis < int(low.size()); axis++) {
    if (input_dilation[axis] != 1) {
      return;
    }
    before[axis + 1] = low[axis];
    after[axis + 1] = high[axis];
    overruns |= low[axis] > int64_t(stride[axis]) * node.shape(axis + 1);
  }
  if (overruns) {
    auto stream = node.primitive().stream();
    auto input = node.inputs()[0];
    // The gradient of a pad is right only if every axis is listed.
    std::vector<int> axes(node.ndim());
    std::iota(axes.begin(), axes.end(), 0);
    input = mx::pad(input, axes, before, after, mx::array(0, input.dtype()), "constant", stream);
    become(
        node,
        mx::conv_general(
            input, node.inputs()[1], stride, {0}, {0}, dilation, {1}, groups, flip, stream));
  }
}

// MLX caches a fused kernel under a name made from its constants with nothing between them, so
// `x * 21 + 0` would run the kernel of `x * 2 + 10`.
void shim::distinguish_constants(const mx::array& node) {
  auto& fused = static_cast<mx::Compiled&>(node.primitive());
  auto& name = kernel_name(fused);
  if (name.ends_with('K')) {
    return;
  }
  std::string constants;
  for (size_t index = 0; index < node.inputs().size(); index++) {
    if (auto constant = node.inputs()[index]; constant_test(fused)(index)) {
      constant.wait();
      constants += char(constant.dtype().val());
      constants.append(constant.data<char>(), constant.itemsize());
    }
  }
  name += "_" + std::to_string(std::hash<std::string>{}(constants)) + "K";
}
