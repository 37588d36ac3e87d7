// Reading and adjusting unevaluated graphs, without recursion.
#include <sstream>
#include <unordered_map>

#include "graph.h"
#include "mlx/graph_utils.h"
#include "transforms.h"

using namespace shim;

namespace {

// The arrays that the graph starts from, and that have been scheduled.
template <typename Test>
Arrays constants_below(const Arrays& roots, Test is_wanted) {
  Arrays constants;
  std::unordered_set<uintptr_t> seen;
  auto enter = [&](const mx::array& node) {
    bool is_constant = !is_unscheduled(node) && !node.has_primitive();
    if (is_constant && is_wanted(node) && seen.insert(node.id()).second) {
      constants.push_back(node);
    }
    return true;
  };
  walk(roots, enter, [](auto&) {});
  return constants;
}

// MLX's exporter writes a constant's memory as it lies, so each gets a finished row-major twin.
class PackedConstants {
 public:
  explicit PackedConstants(const Arrays& roots) {
    // During a wait, another thread may turn more of the graph into constants.
    auto is_new = [&](const mx::array& constant) { return !twins_.contains(constant.id()); };
    for (Arrays found; !(found = constants_below(roots, is_new)).empty();) {
      auto twins = found;
      for (auto& twin : twins) {
        bool is_packed = twin.flags().row_contiguous;
        twin = is_packed ? twin : mx::contiguous(twin, false, mx::Device(mx::Device::cpu));
      }
      evaluate(twins);
      for (size_t index = 0; index < found.size(); index++) {
        twins[index].wait();
        twins_.emplace(found[index].id(), std::pair(found[index], twins[index]));
      }
    }
  }

  void substitute(Arrays& arrays) const {
    for (auto& array : arrays) {
      if (auto entry = twins_.find(array.id()); entry != twins_.end()) {
        array = entry->second.second;
      }
    }
  }

 private:
  // The constant is held, so that its number stays its own.
  std::unordered_map<uintptr_t, std::pair<mx::array, mx::array>> twins_;
};

// Rewrites a node that MLX cannot write to a file as one that it can.
void lower_for_export(const mx::array& node) {
  auto name = name_of(node);
  auto stream = node.primitive().stream();
  auto& inputs = node.inputs();
  if (inputs.empty()) {
    return;
  } else if (name == "Contiguous") {
    // A pad always writes a new row-major array.
    become(node, mx::pad(inputs[0], {}, {}, {}, mx::array(0, node.dtype()), "constant", stream));
  } else if (name == "BitwiseInvert") {
    become(node, mx::bitwise_xor(inputs[0], mx::array(-1, node.dtype()), stream));
  } else if (name == kCustomName) {
    become(node, mx::depends(Arrays(inputs.end() - node.outputs().size(), inputs.end()), {})[0]);
  } else {
    set_primitive(node, original(node));
  }
}

// When MLX merges equal operations that have several outputs, it can put a use before its input.
// It never merges nodes that share a primitive, so here the equal ones are made to.
class KeptApart {
 public:
  void operator()(const mx::array& node) {
    auto& inputs = node.inputs();
    // Only what depends on a placeholder belongs to the trace.
    if (std::none_of(inputs.begin(), inputs.end(), is_placeholder) &&
        !has_input_in(node, traced_)) {
      return;
    }
    insert_outputs(node, traced_);
    if (node.siblings().empty()) {
      return;
    }
    auto& primitive = node.primitive_ptr();
    auto is_equal = [&](auto& other) {
      return std::string_view(other->name()) == primitive->name() &&
          other->stream() == primitive->stream() && other->is_equivalent(*primitive);
    };
    if (auto found = std::find_if(seen_.begin(), seen_.end(), is_equal); found != seen_.end()) {
      set_primitive(node, *found);
    } else if (primitive->is_equivalent(*primitive)) {
      seen_.push_back(primitive);
    }
  }

 private:
  std::unordered_set<uintptr_t> traced_;
  std::vector<std::shared_ptr<mx::Primitive>> seen_;
};

bool any(const mx::array&) {
  return true;
}

} // namespace

int mlx_rs_graph_depth(size_t* res, mlx_vector_array outputs, mlx_vector_array inputs) {
  return guarded([&] {
    std::unordered_map<uintptr_t, size_t> depths;
    for (auto& input : unwrap<Arrays>(inputs)) {
      depths.emplace(input.id(), 0);
    }
    *res = 0;
    auto enter = [&](const mx::array& node) {
      return !node.inputs().empty() && !depths.contains(node.id());
    };
    walk(unwrap<Arrays>(outputs), enter, [&](const mx::array& node) {
      size_t depth = 1;
      for (auto& input : node.inputs()) {
        auto known = depths.find(input.id());
        depth = std::max(depth, known == depths.end() ? 0 : known->second + 1);
      }
      for (auto& output : node.outputs()) {
        depths.emplace(output.id(), depth);
      }
      *res = std::max(*res, depth);
    });
  });
}

int mlx_rs_graph_prepare_export(mlx_vector_array outputs) {
  return guarded([&] {
    auto& roots = unwrap<Arrays>(outputs);
    PackedConstants constants(roots);
    constants.substitute(roots);
    KeptApart keep_apart;
    walk(roots, any, [&](const mx::array& node) {
      lower_for_export(node);
      keep_apart(node);
      auto packed = node;
      constants.substitute(packed.inputs());
      become(node, packed); // Each output has its own list of the inputs.
    });
  });
}

int mlx_rs_graph_pack_constants(mlx_vector_array outputs) {
  return mlx_rs_graph_prepare_export(outputs);
}

int mlx_rs_graph_prepare_fusion(mlx_vector_array outputs) {
  return guarded([&] {
    // MLX merges scalars by their values, which one that has failed does not have.
    evaluate(constants_below(unwrap<Arrays>(outputs), [](auto& x) { return x.size() == 1; }));
    KeptApart keep_apart;
    walk(unwrap<Arrays>(outputs), is_unscheduled, [&](const mx::array& node) {
      keep_double_precision(node);
      keep_apart(node);
    });
  });
}

int mlx_rs_graph_text(mlx_string* res, mlx_node_namer namer, mlx_vector_array outputs, bool dot) {
  return guarded([&] {
    std::ostringstream text;
    auto& names = unwrap<mx::NodeNamer>(namer);
    const auto& arrays = unwrap<Arrays>(outputs);
    if (dot) {
      mx::export_to_dot(text, names, arrays);
    } else {
      mx::print_graph(text, names, arrays);
    }
    res->ctx = new std::string(text.str());
  });
}
