// Which arrays a derivative is being taken of, on any thread. MLX's own mark counts only on the
// thread that traces, and evaluating a tracer on another would cut its graph.
#pragma once

#include "graph.h"

namespace shim {

// The inputs of one differentiation. While it lasts, what depends on them keeps its graph.
class LiveInputs {
 public:
  LiveInputs() = default;
  LiveInputs(const LiveInputs&) = delete;
  ~LiveInputs();

  void add(const mx::array& input);

 private:
  Arrays inputs_;
};

bool depends_on_live_input(const Arrays& arrays);

// Hides the tracers among `nodes` and their inputs from MLX's evaluator, which would refuse them or
// discard their graph. They get back the operations that they had, whatever a guard did meanwhile.
class HiddenTracers {
 public:
  explicit HiddenTracers(const Arrays& nodes);
  HiddenTracers(const HiddenTracers&) = delete;
  ~HiddenTracers();

 private:
  struct Operation {
    std::shared_ptr<mx::Primitive> primitive;
    Arrays inputs, outputs;
  };

  std::vector<Operation> hidden_;
};

} // namespace shim
