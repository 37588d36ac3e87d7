// The derivatives that MLX lacks or gets wrong. A vjp rule is linear in its cotangent, so that it
// can itself be differentiated, and transposed into a jvp.
#include <cmath>

#include "old_signatures.h"
#include "transforms.h"

using namespace shim;

namespace {

mx::array constant(double value, const mx::array& like) {
  return mx::array(value, like.dtype());
}

// The derivative of an element-wise operation by one input, where MLX's overflows early, is NaN at
// zero, has only the precision of f32, or is not for complex numbers.
mx::array slope(const mx::array& y, std::string_view name, int input, mx::Stream s) {
  auto &a = y.inputs()[0], &b = y.inputs().back();
  auto zero = constant(0, y), one = constant(1, y);
  if (name == "Tanh") {
    return mx::subtract(one, mx::square(y, s), s);
  } else if (name == "LogAddExp") {
    return mx::exp(mx::subtract(y.inputs()[input], y, s), s);
  } else if (name == "Divide") {
    return mx::negative(mx::divide(y, b, s), s);
  } else if (name != "Power") {
    return mx::divide(constant(1 / std::log(name == "Log2" ? 2.0 : 10.0), y), a, s);
  }
  auto at_zero = mx::equal(a, zero, s);
  if (input == 1) {
    return mx::multiply(y, mx::log(mx::where(at_zero, one, a, s), s), s);
  }
  auto is_flat = mx::logical_and(at_zero, mx::equal(b, zero, s), s);
  return mx::multiply(b, mx::power(a, mx::where(is_flat, one, mx::subtract(b, one, s), s), s), s);
}

bool is_element_wise(const mx::array& node, std::string_view name) {
  return is_one_of(name, {"Tanh", "Divide", "Power", "Log2", "Log10", "Select", "Full"}) ||
      (node.dtype() == mx::complex64 && is_one_of(name, {"Sign", "LogAddExp"}));
}

// Carries a tangent forward from one input of an element-wise operation, or a cotangent back to it.
mx::array carry(const mx::array& y, int input, const mx::array& derivative, bool back) {
  auto name = name_of(y);
  auto s = y.primitive().stream();
  auto& a = y.inputs()[0];
  auto adjoint = [&](const mx::array& factor) { return back ? mx::conjugate(factor, s) : factor; };
  if (name == "Full") {
    return derivative;
  } else if (name == "Select") {
    // Not a product with the mask, which would let the other side's infinities through as NaN.
    auto zero = constant(0, y);
    return input == 1 ? mx::where(a, derivative, zero, s) : mx::where(a, zero, derivative, s);
  } else if (name == "Sign") {
    // Only the part across the direction of a complex number turns it.
    auto mirrored = mx::multiply(mx::square(y, s), mx::conjugate(derivative, s), s);
    auto length = mx::where(mx::equal(a, constant(0, a), s), mx::array(INFINITY), mx::abs(a, s), s);
    return mx::divide(mx::subtract(derivative, mirrored, s), mx::add(length, length, s), s);
  } else if (name == "Divide" && input == 0) {
    return mx::divide(derivative, adjoint(y.inputs()[1]), s);
  }
  return mx::multiply(derivative, adjoint(slope(y, name, input, s)), s);
}

// Each element replaced by the one `by` places later on `axis`, or earlier if that is negative.
mx::array shifted(const mx::array& x, int axis, int by, double fill, mx::Stream s) {
  mx::Shape start(x.ndim(), 0), stop = x.shape(), gap = x.shape();
  (by > 0 ? start : stop)[axis] += by;
  gap[axis] = std::abs(by);
  auto kept = mx::slice(x, start, stop, s), filled = mx::full(gap, constant(fill, x), s);
  return mx::concatenate(by > 0 ? Arrays{kept, filled} : Arrays{filled, kept}, axis, s);
}

// A running product or log-sum-exp. Each result depends on the one before, so the cotangents obey
// a linear recurrence, which doubling solves. MLX divides by the input or takes the cotangent's
// logarithm, and both fail at zeros.
mx::array scan_vjp(const mx::array& node, const mx::array& cotangent) {
  auto [type, axis, reverse, inclusive] = state_of<mx::Scan>(node);
  auto s = node.primitive().stream();
  auto& x = node.inputs()[0];
  int64_t onward = reverse ? -1 : 1;
  // How a result depends on its own element, and how the next result depends on it.
  auto by_element = x, link = x;
  if (type == mx::Scan::Prod) {
    by_element = mx::conjugate(mx::cumprod(x, axis, reverse, false, s), s);
    link = mx::conjugate(shifted(x, axis, onward, 0, s), s);
  } else {
    auto y = inclusive ? node : mx::logcumsumexp(x, axis, reverse, true, s);
    auto finite = mx::where(mx::isneginf(y, s), constant(0, y), y, s);
    auto share = [&](auto& part, auto whole) {
      return mx::conjugate(mx::exp(mx::subtract(part, whole, s), s), s);
    };
    by_element = share(x, finite);
    link = share(y, shifted(finite, axis, onward, INFINITY, s));
  }
  auto total = inclusive ? cotangent : shifted(cotangent, axis, onward, 0, s);
  for (int64_t by = onward; std::abs(by) < x.shape(axis); by *= 2) {
    total = mx::add(total, mx::multiply(link, shifted(total, axis, by, 0, s), s), s);
    link = mx::multiply(link, shifted(link, axis, by, 0, s), s);
  }
  return mx::multiply(by_element, total, s);
}

// MLX takes each update to span the whole of the axes that are not indexed.
mx::array scatter_updates_vjp(const mx::array& node, const mx::array& cotangent) {
  auto [type, axes] = state_of<mx::Scatter>(node);
  auto s = node.primitive().stream();
  auto& updates = node.inputs().back();
  Arrays indices(node.inputs().begin() + 1, node.inputs().end() - 1);
  mx::Shape sizes(updates.shape().end() - node.ndim(), updates.shape().end());
  auto gathered = mx::gather(cotangent, indices, axes, sizes, s);
  if (type == mx::Scatter::None || type == mx::Scatter::Sum) {
    return gathered;
  }
  auto has_won = mx::equal(mx::gather(node, indices, axes, sizes, s), updates, s);
  return mx::where(has_won, gathered, constant(0, node), s);
}

// MLX scatters a strided view's cotangent one element at a time. Where the view is made of whole
// rows of its input, as the windows of pooling are, this scatters rows.
std::optional<mx::array> rows_vjp(const mx::array& node, const mx::array& cotangent) {
  auto [shape, strides, offset] = state_of<mx::AsStrided>(node);
  auto s = node.primitive().stream();
  auto& input = node.inputs()[0];
  if (shape.size() < 2 || strides.back() != 1 || std::max(input.size(), node.size()) > INT32_MAX) {
    return {};
  }
  int length = shape.back();
  shape.pop_back();
  strides.pop_back();
  bool is_whole = offset % length == 0 && input.size() % length == 0;
  for (auto& stride : strides) {
    is_whole = is_whole && stride % length == 0;
    stride /= length;
  }
  if (!is_whole) {
    return {};
  }
  int rows = input.size() / length;
  auto places = mx::as_strided(mx::arange(rows, s), shape, strides, offset / length, s);
  auto sums = mx::scatter_add(
      mx::zeros({rows, length}, node.dtype(), s), mx::flatten(places, s),
      mx::reshape(cotangent, {-1, 1, length}, s), 0, s);
  return mx::reshape(sums, input.shape(), s);
}

// The cotangent convolved with the weight turned round. MLX crops that by positions of the spread
// input, and not of the input itself.
mx::array convolution_input_vjp(const mx::array& node, const mx::array& cotangent) {
  auto [stride, low, high, dilation, input_dilation, groups, flip] =
      state_of<mx::Convolution>(node);
  auto s = node.primitive().stream();
  auto &input = node.inputs()[0], &weight = node.inputs()[1];
  mx::Shape start(node.ndim(), 0), stop = input.shape();
  for (size_t axis = 0; axis < stride.size(); axis++) {
    auto reach = [&](const mx::array& of, int64_t step) { return (of.shape(axis + 1) - 1) * step; };
    int64_t step = input_dilation[axis], before = reach(weight, dilation[axis]) - low[axis];
    int64_t after = reach(input, step) - reach(node, stride[axis]) + low[axis];
    // Padding cannot be negative, so whole steps are added in front and cut off again.
    int64_t extra = before < 0 ? (step - 1 - before) / step : 0;
    low[axis] = before + extra * step;
    high[axis] = std::max<int64_t>(after, 0);
    start[axis + 1] += extra;
    stop[axis + 1] += extra;
  }
  auto turned = mx::swapaxes(mx::unflatten(weight, 0, {groups, -1}, s), 1, -1, s);
  auto spread = mx::conv_general(
      cotangent, mx::flatten(turned, 0, 1, s), input_dilation, low, high, dilation, stride, groups,
      !flip, s);
  return mx::slice(spread, start, stop, s);
}

// If a stride leaves the end of a dilated input unread, MLX's gradient for the weight cuts too much
// off it. One more position in the cotangent leaves nothing to cut.
mx::array covering_input(const mx::array& node, mx::array cotangent) {
  auto [stride, low, high, dilation, input_dilation, groups, flip] =
      state_of<mx::Convolution>(node);
  auto s = node.primitive().stream();
  for (size_t axis = 0; axis < stride.size(); axis++) {
    if (stride[axis] > 1 && input_dilation[axis] > 1) {
      auto shape = cotangent.shape();
      shape[axis + 1] = 1;
      cotangent = mx::concatenate({cotangent, mx::zeros(shape, node.dtype(), s)}, axis + 1, s);
    }
  }
  return cotangent;
}

// MLX's gradients of a gathered product assume a stack on the left, that sorted indices are a list
// with one for each of its matrices, and that quantized weights are transposed. Otherwise this
// gives them through a product that meets those terms.
std::optional<Arrays>
gathered_vjp(const mx::array& node, const mx::array& cotangent, const Positions& varied) {
  auto s = node.primitive().stream();
  auto& inputs = node.inputs();
  auto &x = inputs[0], &left = inputs[inputs.size() - 2], &right = inputs.back();
  bool is_quantized = name_of(node) == "GatherQMM", transposed = true, left_sorted, right_sorted;
  int group_size = 0, bits = 0;
  mx::QuantizationMode mode{};
  if (is_quantized) {
    std::tie(group_size, bits, mode, transposed, left_sorted, right_sorted) =
        state_of<mx::GatherQMM>(node);
  } else {
    std::tie(left_sorted, right_sorted) = state_of<mx::GatherMM>(node);
  }
  bool is_list = x.ndim() == 3 && right.shape() == mx::Shape{x.shape(0)};
  bool is_misread = x.ndim() < 3 || left_sorted || (right_sorted && !is_list);
  bool by_weights = varied.back() > 0;
  if (!is_misread && (transposed || !by_weights)) {
    return {};
  }
  auto product = [&](const Arrays& moving) {
    auto all = inputs;
    for (size_t index = 0; index < varied.size(); index++) {
      all[varied[index]] = moving[index];
    }
    auto stack = x.ndim() < 3 ? mx::expand_dims(all[0], 0, s) : all[0], weights = all[1];
    if (is_quantized) {
      bool is_affine = mode == mx::QuantizationMode::Affine;
      auto biases = is_affine ? std::optional(all[3]) : std::nullopt;
      const char* names[] = {"affine", "mxfp4", "mxfp8", "nvfp4"};
      std::string name = names[int(mode)];
      if (!by_weights) {
        return Arrays{mx::gather_qmm(
            stack, weights, all[2], biases, left, right, transposed, group_size, bits, name, false,
            s)};
      }
      weights = mx::dequantize(weights, all[2], biases, group_size, bits, name, {}, {}, s);
      weights = transposed ? mx::swapaxes(weights, -1, -2, s) : weights;
    }
    return Arrays{mx::gather_mm(stack, weights, left, right, false, s)};
  };
  Arrays moving;
  for (int input : varied) {
    moving.push_back(inputs[input]);
  }
  return vjp(product, moving, {cotangent}).second;
}

// MLX has no rule for this, though its gradient of a sorted, gathered product is made of it. Each
// segment contributes to the positions of the shared axis that it spans.
mx::array segmented_vjp(const mx::array& node, const mx::array& cotangent, int input) {
  auto s = node.primitive().stream();
  auto &a = node.inputs()[0], &b = node.inputs()[1];
  auto bounds = mx::split(mx::reshape(node.inputs()[2], {-1, 2, 1}, s), 2, 1, s);
  auto positions = mx::arange(a.shape(1), mx::uint32, s);
  auto spans = mx::logical_and(
      mx::less_equal(bounds[0], positions, s), mx::less(positions, bounds[1], s), s);
  auto stack = mx::reshape(cotangent, {-1, a.shape(0), b.shape(1)}, s);
  auto each = input == 0 ? mx::matmul(stack, mx::transpose(b, s), s)
                         : mx::matmul(mx::swapaxes(stack, 1, 2, s), a, s);
  auto sum = mx::sum(mx::where(spans, each, mx::array(0, each.dtype()), s), 0, false, s);
  return input == 0 ? sum : mx::transpose(sum, s);
}

template <typename Rule>
Arrays for_each(const Positions& varied, Rule rule) {
  Arrays results;
  for (int input : varied) {
    results.push_back(rule(input));
  }
  return results;
}

// The sum of `term(input, its tangent)` over the inputs that vary.
template <typename Term>
Arrays total(const mx::array& node, const Arrays& tangents, const Positions& varied, Term term) {
  auto sum = term(varied[0], tangents[0]);
  for (size_t index = 1; index < varied.size(); index++) {
    sum = mx::add(sum, term(varied[index], tangents[index]), node.primitive().stream());
  }
  return {sum};
}

} // namespace

Arrays shim::vjp_rule(const mx::array& node, const Arrays& cotangents, const Positions& varied) {
  auto name = name_of(node);
  auto s = node.primitive().stream();
  auto& cotangent = cotangents[0];
  auto by_mlx = [&](const mx::array& given, int input) {
    return original(node)->vjp(node.inputs(), {given}, {input}, {node}).at(0);
  };
  if (node.size() == 0 && node.siblings().empty()) {
    return for_each(varied, [&](int input) { return mx::zeros_like(node.inputs()[input], s); });
  } else if (is_element_wise(node, name)) {
    return for_each(varied, [&](int input) { return carry(node, input, cotangent, true); });
  } else if (is_one_of(name, {"CumProd", "CumLogAddExp"})) {
    return {scan_vjp(node, cotangent)};
  } else if (is_one_of(name, {"Scatter", "Scatter Sum", "Scatter Max", "Scatter Min"})) {
    return for_each(varied, [&](int input) {
      return input == 0 ? by_mlx(cotangent, 0) : scatter_updates_vjp(node, cotangent);
    });
  } else if (name == "AsStrided") {
    if (auto result = rows_vjp(node, cotangent)) {
      return {*result};
    }
  } else if (name == "Convolution") {
    return for_each(varied, [&](int input) {
      return input == 0 ? convolution_input_vjp(node, cotangent)
                        : by_mlx(covering_input(node, cotangent), 1);
    });
  } else if (is_one_of(name, {"GatherMM", "GatherQMM"})) {
    if (auto results = gathered_vjp(node, cotangent, varied)) {
      return *results;
    }
  } else if (name == "SegmentedMM") {
    return for_each(varied, [&](int input) { return segmented_vjp(node, cotangent, input); });
  } else if (name == "QuantizedMatmul" && node.ndim() == 1) {
    // MLX's rule for the scales needs a matrix.
    auto inputs = node.inputs();
    inputs[0] = mx::expand_dims(inputs[0], 0, s);
    auto results = original(node)->vjp(inputs, {mx::expand_dims(cotangent, 0, s)}, varied, {node});
    if (varied[0] == 0) {
      results[0] = mx::squeeze(results[0], 0, s);
    }
    return results;
  } else if (is_one_of(name, {"AddMM", "SliceUpdate Prod"})) {
    // MLX leaves the other factor unconjugated.
    return for_each(varied, [&](int input) {
      return mx::conjugate(by_mlx(mx::conjugate(cotangent, s), input), s);
    });
  }
  return original(node)->vjp(node.inputs(), cotangents, varied, node.outputs());
}

Arrays shim::jvp_rule(const mx::array& node, const Arrays& tangents, const Positions& varied) {
  auto name = name_of(node);
  auto s = node.primitive().stream();
  bool is_quantized = is_one_of(name, {"QuantizedMatmul", "GatherQMM"});
  if (is_element_wise(node, name)) {
    return total(node, tangents, varied, [&](int input, const mx::array& tangent) {
      return carry(node, input, tangent, false);
    });
  } else if (is_one_of(name, {"Contiguous", "FFT", "Depends", "Scatter", "Scatter Sum"})) {
    // Linear in all inputs together.
    auto inputs = node.inputs();
    for (auto& input : inputs) {
      input = has_derivatives(input) ? mx::zeros_like(input, s) : input;
    }
    for (size_t index = 0; index < varied.size(); index++) {
      inputs[varied[index]] = tangents[index];
    }
    return reapply(node, inputs);
  } else if (
      is_one_of(name, {"Convolution", "GatherMM", "SegmentedMM", "BlockMaskedMM"}) ||
      (is_quantized && varied.back() == 0)) {
    // Linear in each input.
    return total(node, tangents, varied, [&](int input, const mx::array& tangent) {
      auto inputs = node.inputs();
      inputs[input] = tangent;
      return reapply(node, inputs)[0];
    });
  } else if (
      is_quantized ||
      is_one_of(
          name,
          {"AddMM", "Max", "Min", "CumProd", "CumMax", "CumMin", "CumLogAddExp", "Scatter Max",
           "Scatter Min", "SliceUpdate Prod", "SliceUpdate Max", "SliceUpdate Min"})) {
    auto backward = [&](const Arrays& cotangents) { return vjp_rule(node, cotangents, varied); };
    return vjp(backward, {mx::zeros_like(node, s)}, tangents).second;
  }
  return original(node)->jvp(node.inputs(), tangents, varied);
}
