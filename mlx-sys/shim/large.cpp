// Arrays of more than 2^31 elements. MLX handles them in views, copies and element-wise kernels,
// but elsewhere it keeps some count or offset in an int.
#include <climits>

#include "graph.h"

using namespace shim;

namespace {

bool is_large(const mx::array& array) {
  return array.size() > INT_MAX;
}

bool has_large_matrices(const mx::array& array) {
  return array.ndim() > 1 && int64_t(array.shape(-1)) * array.shape(-2) > INT_MAX;
}

// MLX joins the reduced axes into one, whose length would overflow. So the longest goes first.
void reduce_in_steps(const mx::array& node) {
  auto [type, axes] = state_of<mx::Reduce>(node);
  auto reduce = [&, type = type, s = node.primitive().stream()](auto& x, std::vector<int> over) {
    switch (type) {
      case mx::Reduce::And:
        return mx::all(x, over, true, s);
      case mx::Reduce::Or:
        return mx::any(x, over, true, s);
      case mx::Reduce::Sum:
        return mx::sum(x, over, true, s);
      case mx::Reduce::Prod:
        return mx::prod(x, over, true, s);
      case mx::Reduce::Min:
        return mx::min(x, over, true, s);
      default:
        return mx::max(x, over, true, s);
    }
  };
  auto& input = node.inputs()[0];
  auto is_shorter = [&](int a, int b) { return input.shape(a) < input.shape(b); };
  auto first = reduce(input, {*std::max_element(axes.begin(), axes.end(), is_shorter)});
  guard_large(first);
  guard_reduction(first);
  become(node, reduce(first, axes));
  guard_large(node);
}

// Whether our own CPU kernels, which count in 64 bits, take the node.
bool is_ours(const mx::array& node, std::string_view name) {
  return runs_on_our_kernels(node) && mx::issubdtype(node.dtype(), mx::floating) &&
      node.dtype() != mx::float64 &&
      is_one_of(
             name,
             {"Sum", "Prod", "Min", "Max", "Softmax", "LogSumExp", "Matmul", "AddMM", "GatherMM",
              "QuantizedMatmul", "GatherQMM"});
}

bool overflows_on_cpu(const mx::array& node, std::string_view name) {
  auto& inputs = node.inputs();
  auto lanes = [&](int axis) { return inputs[0].size() / inputs[0].shape(axis); };
  if (is_reduction(name) || is_one_of(name, {"ArgReduce", "LogSumExp"})) {
    return is_large(node);
  } else if (name == "Softmax") {
    return lanes(-1) > INT_MAX;
  } else if (name == "Sort" || name == "ArgSort") {
    return lanes(name == "Sort" ? state_of<mx::Sort>(node) : state_of<mx::ArgSort>(node)) > INT_MAX;
  } else if (name == "Partition" || name == "ArgPartition") {
    auto state =
        name == "Partition" ? state_of<mx::Partition>(node) : state_of<mx::ArgPartition>(node);
    return lanes(state.second) > INT_MAX;
  } else if (name.starts_with("Cum")) {
    int axis = std::get<1>(state_of<mx::Scan>(node));
    return lanes(axis) > INT_MAX || node.strides(axis) * (node.shape(axis) - 1) > INT_MAX;
  } else if (is_one_of(name.substr(0, name.find(' ')), {"Gather", "Scatter"})) {
    auto& moved = name == "Gather" ? node : inputs.back();
    size_t slices = inputs.size() > 1 + (name != "Gather") ? inputs[1].size() : 1;
    return slices > INT_MAX || moved.size() / std::max<size_t>(slices, 1) > INT_MAX;
  } else if (is_one_of(name, {"Matmul", "AddMM", "GatherMM"})) {
    bool is_wide = has_large_matrices(node) || has_large_matrices(inputs[0]) ||
        has_large_matrices(inputs[1]);
    return is_wide && node.itemsize() == 2;
  }
  return is_one_of(
      name,
      {"Convolution", "Hadamard", "BlockMaskedMM", "SegmentedMM", "QuantizedMatmul", "GatherQMM",
       "Inverse", "Cholesky", "SVD", "QRF", "LUF", "Eig", "Eigh"});
}

} // namespace

void shim::guard_large(const mx::array& node) {
  auto& inputs = node.inputs();
  bool has_large = is_large(node) || std::any_of(inputs.begin(), inputs.end(), is_large);
  if (node.size() == 0 || !has_large) {
    return;
  }
  auto name = name_of(node);
  bool is_on_cpu = node.primitive().device() == mx::Device::cpu;
  if (is_ours(node, name)) {
    return;
  } else if (is_reduction(name) && inputs[0].size() / node.size() > INT_MAX) {
    reduce_in_steps(node);
  } else if (is_on_cpu && overflows_on_cpu(node, name)) {
    throw std::invalid_argument(
        "MLX's CPU kernel for " + std::string(name) +
        " cannot count past 2147483647 elements; apply it to parts of the array");
  }
}
