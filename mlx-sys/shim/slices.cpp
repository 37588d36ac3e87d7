#include "slices.h"

#include <span>

#include "mlx/backend/cuda/cuda.h"
#include "mlx/memory.h"

using namespace shim;

namespace {

// These bound how long the lock is held, and how much is allocated ahead of the work.
constexpr size_t kMaxNodes = 4096, kMaxCpuBytes = 32 << 20, kSlicesPerMemoryLimit = 64;
constexpr size_t kMaxSlicesQueued = 64;
// Queued work keeps its inputs from being donated, so a decoder that ran a whole step ahead would
// copy its cache at each token. These keep it about as close to the device as MLX's own throttle
// does, which on CUDA allows a whole step. Work that reads little has little to copy.
constexpr size_t kMaxCpuNodes = 128, kMaxMetalNodes = 256, kFewBytesRead = 1 << 20;
// How many branches of a graph are in progress at once. More would keep more results alive.
constexpr size_t kMaxWidth = 20;

size_t max_nodes(mx::Stream stream, const Load& load) {
  if (load.bytes_read < kFewBytesRead) {
    return kMaxNodes;
  } else if (stream.device == mx::Device::cpu) {
    return kMaxCpuNodes;
  }
  return mx::cu::is_available() ? kMaxNodes : kMaxMetalNodes;
}

size_t max_bytes(mx::Stream stream) {
  size_t share = mx::get_memory_limit() / kSlicesPerMemoryLimit;
  return stream.device == mx::Device::cpu ? std::min(share, kMaxCpuBytes) : share;
}

Load load_of_one(const mx::array& node) {
  // The cap keeps sums from overflowing.
  auto size_of = [](auto& array) { return std::min<size_t>(array.nbytes(), 1ull << 40); };
  bool is_view = node.nbytes() > 4096 &&
      is_one_of(name_of(node),
                {"Transpose", "Broadcast", "Slice", "Squeeze", "ExpandDims", "AsStrided", "Copy",
                 "StopGradient", "Depends", "Split"});
  Load load{1, is_view ? 0 : size_of(node) + expanded_bytes(node)};
  for (auto& input : node.inputs()) {
    load.bytes_read += size_of(input);
  }
  return load;
}

mx::Stream stream_at(const mx::array& node) {
  return node.primitive().stream();
}

// On CUDA, MLX's evaluator itself waits wherever work passes to or from a CPU stream.
bool waits_between(mx::Stream a, mx::Stream b) {
  return a != b && (a.device == mx::Device::cpu || b.device == mx::Device::cpu) &&
      mx::cu::is_available();
}

// Fills one slice after another with nodes in the order of their evaluation.
class Filler {
 public:
  // Whether the node has to start a new slice.
  bool overflows(const mx::array& node) {
    auto stream = stream_at(node);
    bool is_alone = fails_late(node);
    auto own = load_of_one(node);
    bool is_full = stream_ &&
        (is_alone || was_alone_ || load_.nodes >= max_nodes(stream, load_) ||
         waits_between(*stream_, stream) ||
         (own.bytes > 0 && load_.bytes > 0 && load_.bytes + own.bytes > max_bytes_));
    if (stream != stream_) {
      max_bytes_ = max_bytes(stream);
    }
    load_ = is_full ? Load{} : load_;
    load_ += own;
    stream_ = stream;
    was_alone_ = is_alone;
    return is_full;
  }

 private:
  Load load_;
  size_t max_bytes_ = 0;
  std::optional<mx::Stream> stream_;
  bool was_alone_ = false;
};

// The order that MLX would evaluate in, backwards: a node as late as its users allow, breadth first
// until too many branches are open. Ranks of a distributed program rely on it.
std::vector<size_t> users_first(
    const Arrays& nodes, const Arrays& results, const Numbers& numbers) {
  std::vector<int> users(nodes.size());
  auto count = [&](const Arrays& inputs) {
    for (auto& input : inputs) {
      if (auto number = numbers.find(input.id())) {
        users[*number]++;
      }
    }
  };
  count(results);
  for (auto& node : nodes) {
    count(node.inputs());
  }

  std::vector<size_t> order;
  using Rest = std::span<const mx::array>;
  std::vector<Rest> postponed{results};
  for (size_t opened = 0; opened < order.size() || !postponed.empty();) {
    Rest rest;
    if (opened < order.size()) {
      rest = nodes[order[opened++]].inputs();
    } else {
      rest = postponed.back();
      postponed.pop_back();
    }
    for (; !rest.empty() && order.size() - opened < kMaxWidth; rest = rest.subspan(1)) {
      if (auto number = numbers.find(rest[0].id()); number && --users[*number] == 0) {
        order.push_back(*number);
      }
    }
    if (!rest.empty()) {
      postponed.push_back(rest);
    }
  }
  return order;
}

} // namespace

Load shim::load_of(const Arrays& nodes) {
  Load load;
  for (auto& node : nodes) {
    load += load_of_one(node);
  }
  return load;
}

Arrays shim::unscheduled_below(const Arrays& results) {
  Arrays nodes;
  auto enter = [](const mx::array& node) {
    if (is_placeholder(node)) {
      throw std::invalid_argument(
          "this depends on a placeholder of vmap, compile or export, which has no value: it was "
          "read inside the traced function, kept after that had returned, or captured by a "
          "checkpointed or custom function instead of being its input");
    } else if (!is_unscheduled(node)) {
      check_not_failed(node);
    }
    return is_unscheduled(node);
  };
  walk(results, enter, [&](const mx::array& node) {
    check_size(node.shape(), node.dtype());
    leave_first_gpu_stream(node.primitive());
    nodes.push_back(node);
  });
  return nodes;
}

bool shim::is_one_gpu_slice(const Arrays& nodes, const Load& load) {
  if (nodes.empty()) {
    return true;
  }
  auto stream = stream_at(nodes[0]);
  return stream.device == mx::Device::gpu && load.nodes <= max_nodes(stream, load) &&
      load.bytes <= max_bytes(stream) &&
      std::ranges::all_of(nodes, [&](auto& node) { return stream_at(node) == stream; });
}

std::vector<Step> shim::cut(const Arrays& nodes, const Arrays& results) {
  auto needs_cut = [trial = Filler()](const mx::array& node) mutable {
    return trial.overflows(node) || fails_late(node);
  };
  if (std::none_of(nodes.begin(), nodes.end(), std::ref(needs_cut))) {
    return {};
  }
  Numbers numbers(nodes.size());
  for (size_t number = 0; number < nodes.size(); number++) {
    numbers.insert(nodes[number].id(), number);
    for (auto& sibling : nodes[number].siblings()) {
      numbers.insert(sibling.id(), number);
    }
  }
  auto order = users_first(nodes, results, numbers);
  std::reverse(order.begin(), order.end());

  // A step names only the nodes that no other in it uses, so that the rest can be donated.
  std::vector<size_t> slice_of(nodes.size());
  std::vector<bool> is_used(nodes.size());
  size_t slice = 0;
  Filler filler;
  for (size_t number : order) {
    slice_of[number] = slice += filler.overflows(nodes[number]);
    for (auto& input : nodes[number].inputs()) {
      if (auto used = numbers.find(input.id()); used && slice_of[*used] == slice) {
        is_used[*used] = true;
      }
    }
  }
  std::vector<Step> steps(slice + 1);
  for (auto number = order.rbegin(); number != order.rend(); ++number) {
    if (!is_used[*number]) {
      auto& step = steps[slice - slice_of[*number]];
      step.results.push_back(nodes[*number]);
      step.is_fallible |= fails_late(nodes[*number]);
    }
  }
  // The caller's own step takes the place of the last.
  steps.erase(steps.begin(), steps.begin() + !steps.front().is_fallible);
  return steps;
}

std::optional<Wait> shim::obstacle(const Arrays& nodes, const Load& load) {
  std::optional<mx::Stream> checked;
  for (auto& node : nodes) {
    auto stream = stream_at(node);
    // Across evaluations MLX would read a GPU's buffer for the CPU without waiting. And LAPACK is
    // better not given what a failure has left.
    for (auto& input : node.inputs()) {
      if (!is_unscheduled(input) && input.event().valid() &&
          (waits_between(input.event().stream(), stream) || fails_late(node))) {
        if (auto wait = poll(submit({}, {input}, {}))) {
          return wait;
        }
      }
    }
    if (std::exchange(checked, stream) == stream) {
      continue;
    }
    // Two slices keep a device busy. A light one need not wait for room.
    auto [slices, queued, oldest] = backlog_of(stream);
    size_t room = max_bytes(stream);
    bool is_heavy = load.bytes > room / 16 || load.nodes > max_nodes(stream, load) / 16;
    bool is_full =
        slices >= 2 && (queued.bytes >= room || queued.nodes >= max_nodes(stream, queued));
    bool is_over_limit = slices > 0 && mx::get_active_memory() > mx::get_memory_limit();
    if ((is_heavy && is_full) || is_over_limit || slices >= kMaxSlicesQueued) {
      return oldest;
    }
  }
  return {};
}
