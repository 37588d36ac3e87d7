// Our own grad, jvp and vmap. They walk a traced graph and apply a rule to each operation: MLX's
// where that is right, and otherwise ours.
#pragma once

#include "graph.h"

namespace shim {

using Function = std::function<Arrays(const Arrays&)>;
using Positions = std::vector<int>;

// The name of the primitive that carries a user's rules. Its inputs are the function's, followed
// by the function's outputs.
constexpr std::string_view kCustomName = "CustomFunction";

// The transforms that are tracing on this thread.
struct Tracing {
  int reverse = 0, forward = 0, mapping = 0;
};
inline thread_local Tracing tracing;

// Counts one of them while it lives.
class Counted {
 public:
  explicit Counted(int& count) : count_(++count) {}
  Counted(const Counted&) = delete;
  ~Counted() {
    --count_;
  }

 private:
  int& count_;
};

inline bool has_derivatives(const mx::array& array) {
  return mx::issubdtype(array.dtype(), mx::inexact);
}

inline Arrays concatenated(Arrays first, const Arrays& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// The node's operation on other inputs. A `batch` is a new first axis of each output.
inline Arrays reapply(const mx::array& node, Arrays inputs, std::optional<int> batch = {}) {
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (auto& output : node.outputs()) {
    auto& shape = shapes.emplace_back(output.shape());
    if (batch) {
      shape.insert(shape.begin(), *batch);
    }
    dtypes.push_back(output.dtype());
  }
  return mx::array::make_arrays(std::move(shapes), dtypes, original(node), inputs);
}

// The function's outputs, and its inputs' cotangents for those of its first outputs.
std::pair<Arrays, Arrays> vjp(const Function&, const Arrays& inputs, const Arrays& cotangents);

// The cotangents of the node's inputs at `varied`, from those of all its outputs.
Arrays vjp_rule(const mx::array& node, const Arrays& cotangents, const Positions& varied);
// The tangents of all the node's outputs, from those of its inputs at `varied`.
Arrays jvp_rule(const mx::array& node, const Arrays& tangents, const Positions& varied);

// Arrays, each with its mapped axis or with -1 if all slices share it.
using Batched = std::pair<Arrays, std::vector<int>>;

// The node's operation on `batch` slices at once. Each input's mapped axis is its first.
Batched vmap_rule(const mx::array& node, Batched inputs, int batch);

// The array with a first axis of length `batch`, which it has already unless `axis` is -1.
inline mx::array spread(const mx::array& array, int axis, int batch, mx::Stream stream) {
  auto shape = array.shape();
  shape.insert(shape.begin(), batch);
  return axis < 0 ? mx::broadcast_to(array, shape, stream) : array;
}

// The stream of the operation that makes `array`, or else one that can compute with it.
inline mx::Stream stream_of(const mx::array& array) {
  if (array.has_primitive()) {
    return array.primitive().stream();
  }
  return mx::default_stream(array.dtype() == mx::float64 ? mx::Device::cpu : mx::default_device());
}

// Hands `arrays` over through an out-parameter that was empty.
inline void give(mlx_vector_array* res, Arrays arrays) {
  res->ctx = new Arrays(std::move(arrays));
}

} // namespace shim
