// MLX computes exponentials, sines and error functions in f32 whatever the dtype. These kernels
// take their place for f64, which only the CPU has.
#include <cmath>
#include <numbers>

#include "graph.h"
#include "mlx/backend/cpu/encoder.h"

using namespace shim;

namespace {

// An array's elements in row-major order. It holds no reference: MLX keeps a node's inputs alive
// until its stream has passed it.
class Elements {
 public:
  explicit Elements(const mx::array& array)
      : data_(array.data<double>()),
        shape_(array.flags().row_contiguous ? mx::Shape{} : array.shape()),
        strides_(array.strides()) {}

  double operator[](int64_t index) const {
    int64_t offset = shape_.empty() ? index : 0;
    for (int axis = int(shape_.size()) - 1; axis >= 0; axis--) {
      offset += index % shape_[axis] * strides_[axis];
      index /= shape_[axis];
    }
    return data_[offset];
  }

 private:
  const double* data_;
  mx::Shape shape_;
  mx::Strides strides_;
};

// One lane of an array along an axis.
struct Lane {
  int64_t first, step, length;

  int64_t at(int64_t index) const {
    return first + index * step;
  }
};

// Queues `fill(first input, last input, output, lane, its number)` for each lane along `axis`.
template <typename Fill>
void fill_lanes(const mx::array& node, int axis, Fill fill) {
  replace_kernel(node, [=, stream = node.primitive().stream()](auto& inputs, Arrays& outputs) {
    auto& shape = inputs[0].shape();
    int along = axis < 0 ? int(shape.size()) - 1 : axis;
    int64_t length = shape.empty() ? 1 : shape[along], step = 1;
    for (size_t inner = along + 1; inner < shape.size(); inner++) {
      step *= shape[inner];
    }
    int64_t lanes = length ? inputs[0].size() / length : 0;
    outputs[0].set_data(mx::allocator::malloc(outputs[0].nbytes()));
    mx::cpu::get_command_encoder(stream).dispatch(
        [=, a = Elements(inputs[0]), b = Elements(inputs.back()), out = outputs[0].data<double>()] {
          for (int64_t lane = 0; lane < lanes; lane++) {
            fill(a, b, out, Lane{lane / step * step * length + lane % step, step, length}, lane);
          }
        });
  });
}

template <typename Function>
void map(const mx::array& node, Function function) {
  fill_lanes(node, -1, [function](auto& a, auto& b, double* out, Lane lane, int64_t) {
    for (int64_t at = lane.first; at < lane.at(lane.length); at++) {
      out[at] = function(a[at], b[at]);
    }
  });
}

double sigmoid(double x) {
  double small = std::exp(-std::abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

double log_add_exp(double a, double b) {
  // Equal infinities have no difference.
  if (a == b) {
    return a + std::numbers::ln2;
  }
  return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

// Newton's method, on the logarithm of erfc in the tails, where that is nearly a parabola.
double inverse_erf(double y) {
  double size = std::abs(y);
  if (!(size < 1)) {
    return size == 1 ? y * INFINITY : NAN;
  }
  bool in_tail = size > 0.5;
  double x = in_tail ? std::sqrt(-std::log1p(-size)) : size;
  for (int round = 0; round < 8; round++) {
    double slope = 2 * std::numbers::inv_sqrtpi * std::exp(-x * x), rest = std::erfc(x);
    x += (in_tail ? rest * std::log(rest / (1 - size)) : size - std::erf(x)) / slope;
  }
  return std::copysign(x, y);
}

// The largest finite element, and the sum of the exponentials less that.
std::pair<double, double> peak_and_total(const Elements& x, Lane lane) {
  double peak = -INFINITY, total = 0;
  for (int64_t index = 0; index < lane.length; index++) {
    peak = std::max(peak, x[lane.at(index)]);
  }
  peak = std::isfinite(peak) ? peak : 0;
  for (int64_t index = 0; index < lane.length; index++) {
    total += std::exp(x[lane.at(index)] - peak);
  }
  return {peak, total};
}

void softmax(const Elements& x, const Elements&, double* out, Lane lane, int64_t) {
  auto [peak, total] = peak_and_total(x, lane);
  for (int64_t index = 0; index < lane.length; index++) {
    out[lane.at(index)] = std::exp(x[lane.at(index)] - peak) / total;
  }
}

void log_sum_exp(const Elements& x, const Elements&, double* out, Lane lane, int64_t number) {
  auto [peak, total] = peak_and_total(x, lane);
  out[number] = peak + std::log(total);
}

void scan_log_add_exp(const mx::array& node) {
  auto state = state_of<mx::Scan>(node);
  fill_lanes(node, std::get<1>(state), [state](auto& x, auto&, double* out, Lane lane, int64_t) {
    auto [type, axis, reverse, inclusive] = state;
    double total = -INFINITY;
    for (int64_t index = 0; index < lane.length; index++) {
      int64_t at = lane.at(reverse ? lane.length - 1 - index : index);
      double before = std::exchange(total, log_add_exp(total, x[at]));
      out[at] = inclusive ? total : before;
    }
  });
}

} // namespace

void shim::keep_double_precision(const mx::array& node) {
  if (node.dtype() != mx::float64 || node.size() == 0) {
    return;
  }
  std::string_view name = node.primitive().name();
  if (name == "Exp") {
    map(node, [](double x, double) { return std::exp(x); });
  } else if (name == "Sin") {
    map(node, [](double x, double) { return std::sin(x); });
  } else if (name == "Cos") {
    map(node, [](double x, double) { return std::cos(x); });
  } else if (name == "Erf") {
    map(node, [](double x, double) { return std::erf(x); });
  } else if (name == "ErfInv") {
    map(node, [](double x, double) { return inverse_erf(x); });
  } else if (name == "Sigmoid") {
    map(node, [](double x, double) { return sigmoid(x); });
  } else if (name == "LogAddExp") {
    map(node, log_add_exp);
  } else if (name == "Softmax") {
    fill_lanes(node, -1, softmax);
  } else if (name == "LogSumExp") {
    fill_lanes(node, -1, log_sum_exp);
  } else if (name == "CumLogAddExp") {
    scan_log_add_exp(node);
  }
}
