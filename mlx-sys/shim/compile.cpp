// A compiled function that any thread can replay. MLX keeps its own for each thread, and would free
// them without the lock.
#include <unordered_map>

#include "mlx/compile.h"
#include "mlx/compile_impl.h"
#include "mlx/transforms_impl.h"
#include "tracers.h"
#include "transforms.h"

using namespace shim;

namespace {

// The operations that lead from some placeholders to some outputs, to be applied to real arrays.
class Program {
 public:
  Program(const Arrays& inputs, const Arrays& outputs, bool shapeless)
      : input_count_(inputs.size()), shapeless_(shapeless) {
    std::unordered_map<uintptr_t, int> places;
    int value_count = 0;
    for (auto& input : inputs) {
      places.emplace(input.id(), value_count++);
    }
    auto locate = [&](const Arrays& arrays) {
      std::vector<int> found;
      for (auto& array : arrays) {
        auto [place, is_new] = places.emplace(array.id(), ~int(constants_.size()));
        if (is_new) {
          constants_.push_back(array);
        }
        found.push_back(place->second);
      }
      return found;
    };
    // An imported constant is read from its file once.
    auto enter = [](auto& node) { return node.has_primitive() && name_of(node) != "Load"; };
    walk(outputs, enter, [&](const mx::array& node) {
      Operation operation{node.primitive_ptr(), locate(node.inputs())};
      for (auto& output : node.outputs()) {
        operation.shapes.push_back(output.shape());
        operation.dtypes.push_back(output.dtype());
        places.emplace(output.id(), value_count++);
      }
      operations_.push_back(std::move(operation));
    });
    outputs_ = locate(outputs);
  }

  Arrays operator()(Arrays values) const {
    if (values.size() != input_count_) {
      throw std::invalid_argument("a compiled function was given a wrong number of arrays");
    }
    values.reserve(values.size() + operations_.size());
    auto fetch = [&](const std::vector<int>& places) {
      Arrays arrays;
      arrays.reserve(places.size());
      for (int place : places) {
        arrays.push_back(place < 0 ? constants_[~place] : values[place]);
      }
      return arrays;
    };
    for (auto& [primitive, places, shapes, dtypes] : operations_) {
      auto inputs = fetch(places);
      if (shapes.size() == 1 && !shapeless_) {
        values.emplace_back(shapes[0], dtypes[0], primitive, std::move(inputs));
        continue;
      }
      auto actual = shapeless_ ? primitive->output_shapes(inputs) : shapes;
      for (auto& output : mx::array::make_arrays(std::move(actual), dtypes, primitive, inputs)) {
        values.push_back(std::move(output));
      }
    }
    return fetch(outputs_);
  }

 private:
  // A place is the number of an input or a result, or the complement of a constant's.
  struct Operation {
    std::shared_ptr<mx::Primitive> primitive;
    std::vector<int> inputs;
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
  };

  size_t input_count_;
  bool shapeless_;
  Arrays constants_;
  std::vector<Operation> operations_;
  std::vector<int> outputs_;
};

// The array that some views lead back to, if together they change nothing.
mx::array without_round_trip(const mx::array& array) {
  auto is_any = [](const mx::array& node, std::initializer_list<std::string_view> names) {
    return is_unscheduled(node) && node.has_primitive() && is_one_of(name_of(node), names);
  };
  if (is_any(array, {"Transpose"}) && is_any(array.inputs()[0], {"Transpose"})) {
    auto outer = state_of<mx::Transpose>(array);
    auto inner = state_of<mx::Transpose>(array.inputs()[0]);
    auto is_back = [&, axis = 0](int from) mutable { return inner[from] == axis++; };
    return std::all_of(outer.begin(), outer.end(), is_back) ? array.inputs()[0].inputs()[0] : array;
  }
  // Longer chains are rare, and following each would take quadratic time.
  auto* source = &array;
  for (int step = 0; step < 4; step++) {
    if (!is_any(*source, {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims"})) {
      break;
    } else if (source = &source->inputs()[0]; source->shape() == array.shape()) {
      return *source;
    }
  }
  return array;
}

// Gradients are full of these, and a GPU's host pays for each at every call.
void skip_round_trips(const Arrays& outputs) {
  walk(outputs, is_unscheduled, [](const mx::array& node) {
    auto inputs = node.inputs();
    std::ranges::transform(inputs, inputs.begin(), without_round_trip);
    for (auto& output : node.outputs()) {
      output.inputs() = inputs;
    }
  });
}

// Names a function in MLX's cache, and erases it from there.
struct CacheEntry {
  uintptr_t id() const {
    return reinterpret_cast<uintptr_t>(this);
  }
  ~CacheEntry() {
    mx::detail::compile_erase(mx::detail::compile_cache(), id());
  }
};

// Without our patch, MLX compiles CPU kernels into a folder that any user can write to.
bool can_fuse() {
#ifdef MLX_STATIC
  return true;
#else
  return mx::default_device() == mx::Device::gpu;
#endif
}

Arrays identity(const Arrays& arrays) {
  return arrays;
}

} // namespace

int mlx_rs_can_compile(bool* res) {
  return guarded([&] {
    // Otherwise MLX hands the function back.
    mx::enable_compile();
    *res = !mx::detail::compile(Function(identity), 0).target<decltype(&identity)>();
  });
}

int mlx_rs_is_only_compiling(bool* res) {
  return guarded([&] {
#ifdef MLX_STATIC
    *res = tracing.reverse + tracing.forward + tracing.mapping == 0 &&
        !mx::detail::in_export_tracing() && !mx::detail::in_dynamic_tracing();
#else
    // A shared MLX hides what it traces. Only our kernels ask, and it lacks those.
    *res = false;
#endif
  });
}

int mlx_rs_compile(
    mlx_closure* res,
    mlx_closure function,
    mlx_vector_array examples,
    bool shapeless,
    mlx_compile_mode mode) {
  return guarded([&] {
    mode = mode == MLX_COMPILE_MODE_NO_FUSE || can_fuse() ? mode : MLX_COMPILE_MODE_NO_FUSE;
    Function traced = [&](const Arrays& inputs) {
      auto outputs = unwrap<Function>(function)(inputs);
      if (depends_on_live_input(outputs)) {
        throw std::invalid_argument(
            "the function captures an array that another thread is differentiating, and would cut "
            "its gradient; pass that array as an input");
      }
      // Another thread may have changed it meanwhile.
      mlx_set_compile_mode(mode);
      return outputs;
    };
    Arrays inputs;
    for (auto& example : unwrap<Arrays>(examples)) {
      inputs.push_back(placeholder(example.shape(), example.dtype()));
    }
    CacheEntry entry;
    mx::enable_compile();
    auto outputs = mx::detail::compile(traced, entry.id(), shapeless)(inputs);
    if (!shapeless && mode != MLX_COMPILE_MODE_NO_SIMPLIFY) {
      skip_round_trips(outputs);
    }
    res->ctx = new Function(Program(inputs, outputs, shapeless));
  });
}
