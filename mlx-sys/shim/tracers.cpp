#include "tracers.h"

#include "weak.h"

using namespace shim;

namespace {

auto& live = *new std::unordered_set<uintptr_t>;
// The evaluated nodes that still have their graph. Inputs come before the nodes that use them.
auto& kept = *new std::vector<WeakArray>;

bool is_inside_transform() {
  auto probe = placeholder({}, mx::bool_);
  probe.set_tracer(true);
  return probe.is_tracer();
}

void unmark(mx::array array) {
  array.set_tracer(false);
}

void release_dead_graphs() {
  std::unordered_set<uintptr_t> traced;
  std::vector<WeakArray> remaining;
  for (auto& entry : kept) {
    auto node = entry.lock();
    if (!node || is_unscheduled(*node)) {
      continue;
    } else if (live.contains(node->id()) || has_input_in(*node, traced)) {
      insert_outputs(*node, traced);
      remaining.push_back(entry);
    } else {
      node->detach();
    }
  }
  kept = std::move(remaining);
}

template <typename Test>
bool any_below(const Arrays& arrays, Test test) {
  bool is_found = false;
  walk(arrays, [&](const mx::array& node) { return !(is_found |= test(node)); }, [](auto&) {});
  return is_found;
}

} // namespace

void LiveInputs::add(const mx::array& input) {
  live.insert(inputs_.emplace_back(input).id());
}

LiveInputs::~LiveInputs() {
  for (auto& input : inputs_) {
    live.erase(input.id());
  }
  release_dead_graphs();
}

bool shim::depends_on_live_input(const Arrays& arrays) {
  return !live.empty() && any_below(arrays, [](auto& node) { return live.contains(node.id()); });
}

HiddenTracers::HiddenTracers(const Arrays& nodes) {
  if (live.empty() && !is_inside_transform()) {
    return;
  }
  std::unordered_set<uintptr_t> traced;
  auto hide = [&](const mx::array& node) {
    hidden_.push_back({node.primitive_ptr(), node.inputs(), node.outputs()});
    insert_outputs(node, traced);
  };
  for (auto& node : nodes) {
    for (auto input : node.inputs()) {
      if (!is_unscheduled(input) && input.has_primitive()) {
        hide(input);
        input.detach();
      }
      unmark(input);
    }
    unmark(node);
    std::for_each(node.siblings().begin(), node.siblings().end(), unmark);
    if (live.contains(node.id()) || has_input_in(node, traced)) {
      hide(node);
      kept.emplace_back(node);
    }
  }
}

HiddenTracers::~HiddenTracers() {
  for (auto& [primitive, inputs, outputs] : hidden_) {
    for (size_t position = 0; position < outputs.size(); position++) {
      auto siblings = outputs;
      siblings.erase(siblings.begin() + position);
      auto& output = outputs[position];
      output.primitive_ptr() = primitive;
      output.inputs() = inputs;
      output.set_siblings(std::move(siblings), position);
      output.set_tracer(true);
    }
  }
}

int mlx_rs_graph_has_tracer(bool* res, mlx_vector_array arrays) {
  return guarded([&] {
    auto is_tracer = [](auto& node) { return is_placeholder(node) || live.contains(node.id()); };
    *res = any_below(unwrap<Arrays>(arrays), is_tracer);
  });
}

int mlx_rs_graph_has_placeholder(bool* res, mlx_vector_array arrays, mlx_vector_array ignored) {
  return guarded([&] {
    std::unordered_set<uintptr_t> own;
    for (auto& input : unwrap<Arrays>(ignored)) {
      own.insert(input.id());
    }
    auto is_foreign = [&](auto& node) { return is_placeholder(node) && !own.contains(node.id()); };
    *res = any_below(unwrap<Arrays>(arrays), is_foreign);
  });
}
