// vmap. Every mapped array has its mapped axis first, the case that MLX's rules get right most.
#include <numeric>
#include <unordered_map>

#include "transforms.h"
// It does not include what it needs.
#include "mlx/transforms_impl.h"

using namespace shim;

namespace {

mx::Shape with_batch(mx::Shape shape, int batch) {
  shape.insert(shape.begin(), batch);
  return shape;
}

// MLX's rules often build nodes without checking them, and a later kernel would trust the shape.
bool is_batch_of(const Batched& result, const Arrays& outputs, int batch) {
  auto& [arrays, axes] = result;
  if (arrays.size() < outputs.size() || axes.size() < outputs.size()) {
    return false;
  }
  for (size_t index = 0; index < outputs.size(); index++) {
    auto shape = outputs[index].shape();
    if (axes[index] > int(shape.size())) {
      return false;
    } else if (axes[index] >= 0) {
      shape.insert(shape.begin() + axes[index], batch);
    }
    if (arrays[index].shape() != shape || arrays[index].dtype() != outputs[index].dtype()) {
      return false;
    }
  }
  return true;
}

Batched all_mapped(Arrays arrays) {
  std::vector<int> axes(arrays.size(), 0);
  return {std::move(arrays), axes};
}

// The rule of last resort, which is right for any operation: once for each slice.
Batched loop(const mx::array& node, const Batched& given, int batch) {
  if (constexpr int kMaxSlices = 1 << 20; batch > kMaxSlices) {
    throw std::invalid_argument(
        std::string(name_of(node)) + " has no batched form, and is repeated for at most " +
        std::to_string(kMaxSlices) + " slices");
  }
  auto s = node.primitive().stream();
  std::vector<Arrays> slices(node.outputs().size());
  for (int slice = 0; slice < batch; slice++) {
    auto inputs = given.first;
    for (size_t index = 0; index < inputs.size(); index++) {
      if (given.second[index] >= 0) {
        mx::Shape start(inputs[index].ndim(), 0), stop = inputs[index].shape();
        stop[0] = (start[0] = slice) + 1;
        auto part = mx::squeeze(mx::slice(inputs[index], start, stop, s), 0, s);
        inputs[index] = mx::contiguous(part, false, s);
      }
    }
    auto outputs = reapply(node, inputs);
    for (size_t index = 0; index < outputs.size(); index++) {
      slices[index].push_back(outputs[index]);
    }
  }
  Arrays stacked;
  for (auto& parts : slices) {
    stacked.push_back(mx::stack(parts, 0, s));
  }
  return all_mapped(stacked);
}

// MLX has no rule for the first of these views. Those for the others change the primitive, which
// an imported function shares between its calls.
std::optional<mx::array> batched_view(const mx::array& node, const mx::array& x, int batch) {
  auto name = name_of(node);
  auto s = node.primitive().stream();
  auto shape = with_batch(node.shape(), batch);
  if (name == "AsStrided") {
    auto [slice_shape, strides, offset] = state_of<mx::AsStrided>(node);
    strides.insert(strides.begin(), x.size() / batch);
    return mx::as_strided(mx::contiguous(x, false, s), shape, strides, offset, s);
  } else if (name == "Reshape") {
    return mx::reshape(x, shape, s);
  } else if (name == "Broadcast") {
    std::vector<int> added(shape.size() - x.ndim());
    std::iota(added.begin(), added.end(), 1);
    return mx::broadcast_to(mx::expand_dims(x, added, s), shape, s);
  } else if (name == "Transpose") {
    std::vector<int> order{0};
    for (int axis : state_of<mx::Transpose>(node)) {
      order.push_back(axis + 1);
    }
    return mx::transpose(x, order, s);
  }
  return {};
}

// Whether the operation treats leading axes as a batch already, and MLX's rule is absent or wrong.
bool takes_batches(std::string_view name) {
  return name.starts_with("Bitwise") || name.ends_with("Shift") ||
      is_one_of(name, {"NaNEqual", "NotEqual", "DivMod", "ConvertFP8", "Inverse", "QRF", "LUF"});
}

// How many of the node's first inputs MLX's rule needs to have mapped.
size_t inputs_to_spread(const mx::array& node, std::string_view name) {
  if (name.starts_with("Scatter") || name.starts_with("SliceUpdate") || takes_batches(name)) {
    return node.inputs().size();
  } else if (name == "DynamicSliceUpdate") {
    return 2;
  }
  // It mixes up the groups if the weight alone is mapped.
  return name == "Convolution" && std::get<5>(state_of<mx::Convolution>(node)) > 1;
}

// The nodes below `outputs` that depend on `inputs`, each after its own inputs.
Arrays users_of(const Arrays& inputs, const Arrays& outputs) {
  std::unordered_set<uintptr_t> traced;
  for (auto& input : inputs) {
    traced.insert(input.id());
  }
  Arrays users;
  walk(outputs, is_unscheduled, [&](const mx::array& node) {
    if (has_input_in(node, traced)) {
      insert_outputs(node, traced);
      users.push_back(node);
    }
  });
  return users;
}

// Stands for an operation on placeholders, and answers MLX's own vmap with our rule.
class Batchable : public Replaced {
 public:
  explicit Batchable(const mx::array& node)
      : Replaced(shim::original(node), nullptr), twin_(reapply(node, node.inputs())[0]) {}

  Batched vmap(const Arrays& inputs, const std::vector<int>& axes) override {
    Batched leading{inputs, axes};
    int batch = 0;
    for (size_t index = 0; index < inputs.size(); index++) {
      if (axes[index] >= 0) {
        batch = inputs[index].shape(axes[index]);
        leading.first[index] = mx::moveaxis(inputs[index], axes[index], 0, stream());
        leading.second[index] = 0;
      }
    }
    return vmap_rule(twin_, leading, batch);
  }

 private:
  mx::array twin_;
};

Arrays map_graph(const Arrays& inputs, const std::vector<int>& axes, const Function& function) {
  Arrays placeholders, traced;
  {
    Counted counted(tracing.mapping);
    std::tie(placeholders, traced) = mx::detail::vmap_trace(function, inputs, axes);
  }
  // What stands for each array that depends on a placeholder, and its mapped axis.
  std::unordered_map<uintptr_t, std::pair<mx::array, int>> mapped;
  Arrays sliced;
  int batch = 0;
  for (size_t index = 0; index < inputs.size(); index++) {
    if (axes[index] >= 0) {
      mapped.emplace(placeholders[index].id(), std::pair(inputs[index], 0));
      sliced.push_back(placeholders[index]);
      batch = inputs[index].shape(0);
    }
  }
  auto look_up = [&](const Arrays& arrays) {
    Batched found;
    for (auto& array : arrays) {
      auto entry = mapped.find(array.id());
      found.first.push_back(entry == mapped.end() ? array : entry->second.first);
      found.second.push_back(entry == mapped.end() ? -1 : entry->second.second);
    }
    return found;
  };
  // A custom rule releases the lock, so the walk has to be over by then.
  for (auto& node : users_of(sliced, traced)) {
    auto outputs = node.outputs();
    auto [results, result_axes] = vmap_rule(node, look_up(node.inputs()), batch);
    for (size_t index = 0; index < outputs.size(); index++) {
      int axis = result_axes[index];
      auto result = results[index];
      result = axis > 0 ? mx::moveaxis(result, axis, 0, stream_of(node)) : result;
      mapped.emplace(outputs[index].id(), std::pair(result, std::min(axis, 0)));
    }
  }
  auto [outputs, output_axes] = look_up(traced);
  for (size_t index = 0; index < outputs.size(); index++) {
    outputs[index] = spread(outputs[index], output_axes[index], batch, stream_of(outputs[index]));
  }
  return outputs;
}

} // namespace

Batched shim::vmap_rule(const mx::array& node, Batched given, int batch) {
  auto& [inputs, axes] = given;
  auto name = name_of(node);
  auto s = node.primitive().stream();
  auto outputs = node.outputs();
  auto mapped_count = std::count(axes.begin(), axes.end(), 0);
  if (mapped_count == 0) {
    return {reapply(node, inputs), std::vector<int>(outputs.size(), -1)};
  } else if (name == kCustomName) {
    return original(node)->vmap(inputs, axes);
  } else if (name == "Depends") {
    auto rest = inputs.begin() + outputs.size();
    return {mx::depends({inputs.begin(), rest}, {rest, inputs.end()}), axes};
  } else if (
      name == "QuantizedMatmul" && mapped_count == 1 && axes[0] == 0 && inputs[1].ndim() == 2) {
    return all_mapped(reapply(node, inputs, batch));
  } else if (auto view = batched_view(node, inputs[0], batch)) {
    return all_mapped({*view});
  }

  for (size_t index = 0; index < inputs_to_spread(node, name); index++) {
    inputs[index] = spread(inputs[index], std::exchange(axes[index], 0), batch, s);
  }
  if (takes_batches(name)) {
    return all_mapped(reapply(node, inputs, batch));
  }
  // MLX's rule for a scatter counts the slices in the type of its indices.
  bool is_scatter = name == "Scatter" || name.starts_with("Scatter ");
  if (!is_scatter || (inputs.size() > 2 && inputs[1].itemsize() >= 4)) {
    try {
      if (auto result = original(node)->vmap(inputs, axes); is_batch_of(result, outputs, batch)) {
        return result;
      }
    } catch (const std::exception&) {
      // There is no rule, or none for these inputs.
    }
  }
  return loop(node, given, batch);
}

int mlx_rs_vmap(
    mlx_vector_array* res,
    mlx_closure function,
    mlx_vector_array inputs,
    const int* axes,
    size_t count) {
  return guarded([&] {
    give(res, map_graph(unwrap<Arrays>(inputs), {axes, axes + count}, unwrap<Function>(function)));
  });
}

int mlx_rs_graph_guard_batching(mlx_vector_array outputs, mlx_vector_array inputs) {
  return guarded([&] {
    auto placeholders = unwrap<Arrays>(inputs);
    std::erase_if(placeholders, std::not_fn(is_placeholder));
    for (auto& node : users_of(placeholders, unwrap<Arrays>(outputs))) {
      set_primitive(node, std::make_shared<Batchable>(node));
    }
  });
}
