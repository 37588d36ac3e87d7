// Walking and rewriting unevaluated graphs.
#pragma once

#include <algorithm>
#include <functional>
#include <string_view>
#include <unordered_set>

#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "numbers.h"
#include "support.h"

namespace shim {

using Arrays = std::vector<mx::array>;
using Kernel = std::function<void(const Arrays& inputs, Arrays& outputs)>;

// Calls `leave` once for each operation that `enter` admits, after those of its inputs. It does
// not recurse, so a graph may have any depth.
template <typename Enter, typename Leave>
void walk(const Arrays& roots, Enter enter, Leave leave) {
  Numbers seen;
  std::vector<std::pair<const mx::array*, size_t>> path;
  auto visit = [&](const mx::array& node) {
    if (enter(node) && node.has_primitive() && seen.insert(node.id())) {
      for (auto& sibling : node.siblings()) {
        seen.insert(sibling.id());
      }
      path.emplace_back(&node, 0);
    }
  };
  for (auto& root : roots) {
    visit(root);
    while (!path.empty()) {
      auto& node = *path.back().first;
      if (size_t next = path.back().second++; next < node.inputs().size()) {
        visit(node.inputs()[next]);
      } else {
        path.pop_back();
        leave(node);
      }
    }
  }
}

inline bool is_unscheduled(const mx::array& array) {
  return array.status() == mx::array::unscheduled;
}

inline bool is_placeholder(const mx::array& array) {
  return is_unscheduled(array) && !array.has_primitive();
}

template <typename Ids>
bool has_input_in(const mx::array& node, const Ids& ids) {
  auto is_in = [&](const mx::array& input) { return ids.contains(input.id()); };
  return std::any_of(node.inputs().begin(), node.inputs().end(), is_in);
}

inline void insert_outputs(const mx::array& node, std::unordered_set<uintptr_t>& ids) {
  ids.insert(node.id());
  for (auto& sibling : node.siblings()) {
    ids.insert(sibling.id());
  }
}

inline bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

inline bool is_reduction(std::string_view name) {
  return is_one_of(name, {"Sum", "Prod", "Min", "Max", "And", "Or"});
}

// A primitive with another kernel. MLX neither fuses nor merges it.
class Replaced : public mx::Primitive {
 public:
  static constexpr std::string_view kName = "Replaced";

  Replaced(std::shared_ptr<mx::Primitive> original, Kernel kernel)
      : Primitive(original->stream()), original(std::move(original)), kernel_(std::move(kernel)) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    kernel_(inputs, outputs);
  }
  void eval_gpu(const Arrays& inputs, Arrays& outputs) override {
    kernel_(inputs, outputs);
  }
  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    return original->output_shapes(inputs);
  }
  const char* name() const override {
    return kName.data();
  }

  const std::shared_ptr<mx::Primitive> original;

 private:
  Kernel kernel_;
};

// The primitive that the node was built with, even if its kernel has been replaced.
inline const std::shared_ptr<mx::Primitive>& original(const mx::array& node) {
  auto& primitive = node.primitive_ptr();
  bool is_replaced = primitive->name() == Replaced::kName;
  return is_replaced ? static_cast<Replaced&>(*primitive).original : primitive;
}

// The name of that primitive. A shared MLX hides the types, so nodes are told apart by this.
inline std::string_view name_of(const mx::array& node) {
  return original(node)->name();
}

template <typename Primitive>
auto state_of(const mx::array& node) {
  return static_cast<const Primitive&>(*original(node)).state();
}

// Whether the node is on the CPU, in a build that has our kernels for it.
inline bool runs_on_our_kernels(const mx::array& node) {
  return node.primitive().device() == mx::Device::cpu && mlx_rs_cpu_vector_bits() > 0;
}

inline void set_primitive(const mx::array& node, std::shared_ptr<mx::Primitive> primitive) {
  for (auto& output : node.outputs()) {
    output.primitive_ptr() = primitive;
  }
}

inline void replace_kernel(const mx::array& node, Kernel kernel) {
  set_primitive(node, std::make_shared<Replaced>(original(node), std::move(kernel)));
}

// Makes `node` be computed as `twin` is, which has the same outputs.
inline void become(const mx::array& node, const mx::array& twin) {
  for (auto& output : node.outputs()) {
    output.inputs() = twin.inputs();
  }
  set_primitive(node, twin.primitive_ptr());
}

// Makes unevaluated nodes, each after its inputs, safe to hand to MLX's evaluator.
void guard(const Arrays& nodes);

// Whether the node throws on its stream's thread for some values.
bool fails_late(const mx::array& node);

// Gives an f64 node a kernel of full precision, if MLX's works in f32.
void keep_double_precision(const mx::array& node);

// Gives a fused kernel a name that no kernel with other constants has.
void distinguish_constants(const mx::array& node);

// Rewrites or refuses a node whose arrays have more elements than its kernel can count.
void guard_large(const mx::array& node);

// Each of these mends one kind of node, if MLX's kernel would get it wrong.
void guard_split(const mx::array& node);
void guard_reduction(const mx::array& node);
void guard_convolution(const mx::array& node);
void widen_quantized_product(const mx::array& node);

// And this mends the kinds that CUDA's kernels would get wrong.
void guard_cuda(const mx::array& node, std::string_view name);

// The bytes of the weights that a quantized product on CUDA may have to expand.
size_t expanded_bytes(const mx::array& node);

// A new row-major copy of an input, if that turns out to have a misread layout. The second gives it
// to the node.
using LayoutTest = std::function<bool(const mx::array&)>;
mx::array packed_if(const mx::array& input, mx::Stream stream, LayoutTest is_misread);
void pack_if(const mx::array& node, size_t position, LayoutTest is_misread);

// Whether a scheduled array starts where a GPU's widest loads cannot.
inline bool is_misaligned(const mx::array& array) {
  return array.offset() % 16 != 0;
}

// Whether two of a finished array's elements may lie at one address, other than by broadcasting.
bool overlaps(const mx::array& array);

} // namespace shim
