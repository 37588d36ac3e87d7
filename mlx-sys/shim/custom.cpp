// A node that hands a function's outputs on, and answers transforms with its caller's rules.
#include "transforms.h"

using namespace shim;

namespace {

class CustomFunction : public mx::Primitive {
 public:
  CustomFunction(mx::Stream stream, size_t outputs, Function vjp, Function jvp, Function vmap)
      : Primitive(stream), outputs_(outputs), vjp_(vjp), jvp_(jvp), vmap_(vmap) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    for (size_t index = 0; index < outputs_; index++) {
      outputs[index].copy_shared_buffer(inputs[inputs.size() - outputs_ + index]);
    }
  }
  void eval_gpu(const Arrays& inputs, Arrays& outputs) override {
    eval_cpu(inputs, outputs);
  }

  Arrays vjp(
      const Arrays& inputs,
      const Arrays& cotangents,
      const Positions& varied,
      const Arrays& outputs) override {
    Arrays all = vjp_(concatenated(concatenated(arguments(inputs), cotangents), outputs)), wanted;
    for (int position : varied) {
      wanted.push_back(all.at(position));
    }
    return wanted;
  }

  Arrays jvp(const Arrays& inputs, const Arrays& tangents, const Positions& varied) override {
    auto all = arguments(inputs);
    for (auto& tangent : all) {
      tangent = mx::zeros_like(tangent, stream());
    }
    for (size_t index = 0; index < varied.size(); index++) {
      all.at(varied[index]) = tangents[index];
    }
    return jvp_(concatenated(arguments(inputs), all));
  }

  Batched vmap(const Arrays& inputs, const std::vector<int>&) override {
    return {vmap_(inputs), std::vector<int>(outputs_, 0)};
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    std::vector<mx::Shape> shapes;
    for (auto output = inputs.end() - outputs_; output != inputs.end(); ++output) {
      shapes.push_back(output->shape());
    }
    return shapes;
  }

  const char* name() const override {
    return kCustomName.data();
  }

 private:
  Arrays arguments(const Arrays& inputs) const {
    return {inputs.begin(), inputs.end() - outputs_};
  }

  size_t outputs_;
  Function vjp_, jvp_, vmap_;
};

} // namespace

int mlx_rs_attach_rules(
    mlx_vector_array* res,
    mlx_vector_array inputs,
    mlx_vector_array outputs,
    mlx_closure vjp,
    mlx_closure jvp,
    mlx_closure vmap) {
  return guarded([&] {
    auto all = unwrap<Arrays>(inputs);
    auto& results = unwrap<Arrays>(outputs);
    std::vector<mx::Dtype> dtypes;
    for (auto& result : results) {
      all.push_back(mx::stop_gradient(result, stream_of(result)));
      dtypes.push_back(result.dtype());
    }
    auto primitive = std::make_shared<CustomFunction>(
        stream_of(results.at(0)),
        results.size(),
        unwrap<Function>(vjp),
        unwrap<Function>(jvp),
        unwrap<Function>(vmap));
    give(res, mx::array::make_arrays(primitive->output_shapes(all), dtypes, primitive, all));
  });
}
