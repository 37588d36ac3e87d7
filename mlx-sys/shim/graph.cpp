// Reading and adjusting unevaluated graphs, without recursion.
#include <sstream>
#include <unordered_map>

#include "graph.h"
#include "mlx/graph_utils.h"
#include "transforms.h"

using namespace shim;

namespace {

// MLX's exporter writes a constant's memory as it lies.
void pack_constants(Arrays& arrays) {
  for (auto& array : arrays) {
    if (is_unscheduled(array) || array.has_primitive()) {
      continue;
    }
    check_event(array.event());
    array.wait();
    if (!array.flags().row_contiguous) {
      auto packed = mx::contiguous(array, false, mx::Device(mx::Device::cpu));
      packed.eval();
      array = packed;
    }
  }
}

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
    // Anything but a tracer outlives the trace.
    if (node.siblings().empty() || !node.is_tracer()) {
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
    pack_constants(roots);
    KeptApart keep_apart;
    walk(roots, any, [&](const mx::array& node) {
      lower_for_export(node);
      keep_apart(node);
      auto packed = node;
      pack_constants(packed.inputs());
      become(node, packed); // Each output has its own list of the inputs.
    });
  });
}

int mlx_rs_graph_pack_constants(mlx_vector_array outputs) {
  return mlx_rs_graph_prepare_export(outputs);
}

int mlx_rs_graph_prepare_fusion(mlx_vector_array outputs) {
  return guarded([&] {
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
