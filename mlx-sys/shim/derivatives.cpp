// Reverse and forward mode. MLX's own unmark an enclosing transform's tracers, after which a read
// or a second derivative cuts its graph.
#include <unordered_map>

#include "mlx/transforms.h"
#include "tracers.h"
#include "transforms.h"

using namespace shim;

namespace {

using Derivatives = std::unordered_map<uintptr_t, mx::array>;

// Runs `body` while MLX takes itself to be differentiating, which a shared MLX has no other way in
// to. Its fused operations then take a form that has a derivative.
void differentiating(const std::function<void()>& body) {
  mx::vjp(Function([&](const Arrays&) { return body(), Arrays{}; }), Arrays{}, Arrays{});
}

mx::array zeros_for(const mx::array& array) {
  return mx::zeros_like(array, stream_of(array));
}

// One run of a function, and the operations in it that derivatives pass through.
class Tape {
 public:
  Arrays inputs, outputs, nodes;

  Tape(const Function& function, const Arrays& given, int& count) : inputs(given) {
    for (auto& input : inputs) {
      if (has_derivatives(input)) {
        input = mx::copy(input, stream_of(input));
        // Or the rules of fused operations, which run MLX's transforms, would skip this copy.
        input.set_tracer(true);
        live_.add(input);
        varied_.insert(input.id());
      }
    }
    {
      Counted counted(count);
      outputs = function(inputs);
    }
    auto enter = [&](const mx::array& node) {
      return node.has_primitive() && has_derivatives(node) && !varied_.contains(node.id()) &&
          name_of(node) != "StopGradient";
    };
    walk(outputs, enter, [&](const mx::array& node) { record(node); });
  }

  Positions varied_inputs(const mx::array& node) const {
    Positions positions;
    for (size_t index = 0; index < node.inputs().size(); index++) {
      if (varied_.contains(node.inputs()[index].id())) {
        positions.push_back(index);
      }
    }
    return positions;
  }

  // Checks what a rule gave for `arrays`, since later kernels would trust its shapes.
  Arrays conform(const mx::array& node, Arrays results, const Arrays& arrays) {
    for (size_t index = 0; index < arrays.size(); index++) {
      if (index >= results.size() || results[index].shape() != arrays[index].shape()) {
        std::string name(name_of(node));
        throw std::runtime_error("MLX's derivative of " + name + " has a wrong shape");
      }
      results[index] = mx::astype(results[index], arrays[index].dtype(), stream_of(node));
    }
    return results;
  }

  // The function's outputs, and the derivative of each of `arrays`.
  std::pair<Arrays, Arrays> finish(const Derivatives& derivatives, const Arrays& arrays) const {
    Arrays results;
    for (auto& array : arrays) {
      auto found = derivatives.find(array.id());
      bool is_known = found != derivatives.end() && has_derivatives(array);
      results.push_back(is_known ? found->second : zeros_for(array));
    }
    return {outputs, results};
  }

 private:
  void record(const mx::array& node) {
    if (varied_inputs(node).empty()) {
      return;
    }
    nodes.push_back(node);
    for (auto& output : node.outputs()) {
      if (has_derivatives(output)) {
        varied_.insert(output.id());
      }
    }
  }

  std::unordered_set<uintptr_t> varied_;
  LiveInputs live_;
};

void accumulate(Derivatives& totals, const mx::array& of, const mx::array& term, mx::Stream s) {
  if (auto [total, is_first] = totals.emplace(of.id(), term); !is_first) {
    total->second = mx::add(total->second, term, s);
  }
}

Derivatives pull_back(Tape& tape, const Arrays& cotangents) {
  Derivatives totals;
  for (size_t index = 0; index < cotangents.size(); index++) {
    auto& output = tape.outputs.at(index);
    auto stream = stream_of(output);
    accumulate(totals, output, mx::astype(cotangents[index], output.dtype(), stream), stream);
  }
  for (auto node = tape.nodes.rbegin(); node != tape.nodes.rend(); ++node) {
    auto outputs = node->outputs();
    auto is_reached = [&](const mx::array& output) { return totals.contains(output.id()); };
    if (std::none_of(outputs.begin(), outputs.end(), is_reached)) {
      continue;
    }
    Arrays given, inputs;
    for (auto& output : outputs) {
      auto total = totals.extract(output.id());
      given.push_back(total ? total.mapped() : zeros_for(output));
    }
    auto varied = tape.varied_inputs(*node);
    for (int position : varied) {
      inputs.push_back(node->inputs()[position]);
    }
    auto terms = tape.conform(*node, vjp_rule(*node, given, varied), inputs);
    for (size_t index = 0; index < inputs.size(); index++) {
      accumulate(totals, inputs[index], terms[index], stream_of(*node));
    }
  }
  return totals;
}

Derivatives push_forward(Tape& tape, const Arrays& tangents) {
  Derivatives known;
  for (size_t index = 0; index < tape.inputs.size(); index++) {
    auto& input = tape.inputs[index];
    known.emplace(input.id(), mx::astype(tangents.at(index), input.dtype(), stream_of(input)));
  }
  for (auto& node : tape.nodes) {
    Arrays given, outputs = node.outputs();
    auto varied = tape.varied_inputs(node);
    for (int position : varied) {
      given.push_back(known.at(node.inputs()[position].id()));
    }
    auto results = tape.conform(node, jvp_rule(node, given, varied), outputs);
    for (size_t index = 0; index < outputs.size(); index++) {
      known.emplace(outputs[index].id(), results[index]);
    }
  }
  return known;
}

std::pair<Arrays, Arrays>
differentiate(const Function& function, const Arrays& inputs, const Arrays& seeds, bool reverse) {
  std::pair<Arrays, Arrays> result;
  differentiating([&] {
    Tape tape(function, inputs, reverse ? tracing.reverse : tracing.forward);
    result = reverse ? tape.finish(pull_back(tape, seeds), tape.inputs)
                     : tape.finish(push_forward(tape, seeds), tape.outputs);
  });
  return result;
}

} // namespace

std::pair<Arrays, Arrays>
shim::vjp(const Function& function, const Arrays& inputs, const Arrays& cotangents) {
  return differentiate(function, inputs, cotangents, true);
}

int mlx_rs_differentiate(
    mlx_vector_array* outputs,
    mlx_vector_array* derivatives,
    mlx_closure function,
    mlx_vector_array inputs,
    mlx_vector_array seeds,
    bool reverse) {
  return guarded([&] {
    auto result = differentiate(
        unwrap<Function>(function), unwrap<Arrays>(inputs), unwrap<Arrays>(seeds), reverse);
    give(outputs, std::move(result.first));
    give(derivatives, std::move(result.second));
  });
}
