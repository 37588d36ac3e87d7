// A node whose kernels the caller launches itself, on MLX's CUDA stream.
//
// MLX's CUDA headers need the toolkit, which a build against a wheel lacks. So the few functions
// that it exports are declared here, and are null in an MLX without CUDA. A shared
// library before 0.32.4 hides most of them.
#include <bit>

#include "graph.h"
#include "mlx/c/private/enums.h"

using namespace shim;

#ifdef __linux__

struct CUfunc_st;
struct dim3 {
  unsigned x, y, z;
};

namespace mlx::core::cu {

class Device;

class CommandEncoder {
 public:
  [[gnu::weak]] void commit();
  [[gnu::weak]] void set_input_array(const array&);
  [[gnu::weak]] void set_output_array(const array&);
  [[gnu::weak]] void add_kernel_node_raw(CUfunc_st*, dim3, dim3, dim3, uint32_t, void**);

  // The first two members of MLX's class.
  Device* device;
  void* stream;
};

[[gnu::weak]] Device& device(int index);
[[gnu::weak]] CommandEncoder& get_command_encoder(Stream stream);

} // namespace mlx::core::cu

namespace {

constexpr int kWorkspaceUnit = 1 << 16;

// What the caller's `launch` is given.
struct Context {
  mx::cu::CommandEncoder& encoder;
  const Arrays &inputs, &outputs;
  bool has_workspace;
};

// MLX does not export its allocator of device memory. But a conversion allocates as many elements
// as its input's memory spans, and launches nothing if the shape is empty.
void allocate_on_device(mx::array& array, mx::Stream stream) {
  auto nothing = placeholder({0}, mx::int8), span = placeholder({0}, mx::int8);
  nothing.set_data(mx::allocator::malloc(0));
  span.copy_shared_buffer(nothing, {1}, {true, true, true}, array.nbytes());
  Arrays memory{mx::astype(span, mx::uint8, stream)};
  memory[0].primitive().eval_gpu({span}, memory);
  bool is_line = std::ranges::count_if(array.shape(), [](int size) { return size > 1; }) <= 1;
  auto strides = array.strides();
  array.copy_shared_buffer(memory[0], strides, {true, true, is_line}, array.size());
}

uint64_t address_of(const mx::array& array) {
  // A buffer's first member is its address on the device.
  auto* buffer = static_cast<const uint64_t*>(array.buffer().ptr());
  return buffer ? *buffer + array.offset() : 0;
}

class CudaPrimitive : public mx::Primitive {
 public:
  using Primitive::Primitive;

  void eval_cpu(const Arrays&, Arrays&) override {
    throw std::invalid_argument("a CUDA kernel cannot run on the CPU");
  }
};

// Working memory. A stream runs one node after another, so all that it has queued can share it.
class Workspace : public CudaPrimitive {
 public:
  using CudaPrimitive::CudaPrimitive;

  void eval_gpu(const Arrays&, Arrays& outputs) override {
    auto& out = outputs[0];
    std::erase_if(queued, [](auto& other) { return other.data.expired(); });
    for (auto& other : queued) {
      // One that is far too large would otherwise be handed on for ever.
      bool fits = other.bytes >= out.nbytes() && other.bytes <= 2 * out.nbytes();
      if (auto data = other.data.lock(); data && fits && other.stream == stream()) {
        out.set_data(mx::allocator::malloc(0));
        const_cast<std::shared_ptr<mx::array::Data>&>(out.data_shared_ptr()) = data;
        return;
      }
    }
    allocate_on_device(out, stream());
    queued.push_back({stream(), out.nbytes(), out.data_shared_ptr()});
  }
  const char* name() const override {
    return "CudaWorkspace";
  }

 private:
  struct Queued {
    mx::Stream stream;
    size_t bytes;
    std::weak_ptr<mx::array::Data> data;
  };
  static inline auto& queued = *new std::vector<Queued>;
};

// MLX reuses a freed buffer only for the same size, so there are eight sizes to each doubling.
mx::array workspace(size_t bytes, mx::Stream stream) {
  size_t units = (bytes + kWorkspaceUnit - 1) / kWorkspaceUnit;
  size_t step = std::max<size_t>(std::bit_floor(units) / 8, 1);
  units = (units + step - 1) / step * step;
  if (units > INT32_MAX) {
    throw std::bad_alloc();
  }
  return {{int(units), kWorkspaceUnit}, mx::uint8, std::make_shared<Workspace>(stream), {}};
}

class Launches : public CudaPrimitive {
 public:
  Launches(
      mx::Stream stream, mlx_rs_cuda_launch launch, std::shared_ptr<void> payload,
      bool has_workspace)
      : CudaPrimitive(stream),
        launch_(launch),
        payload_(std::move(payload)),
        has_workspace_(has_workspace) {}

  void eval_gpu(const Arrays& inputs, Arrays& outputs) override {
    auto& encoder = mx::cu::get_command_encoder(stream());
    if (encoder.device != &mx::cu::device(stream().device.index)) {
      throw std::runtime_error("this MLX hides its CUDA stream; set MLX_RS_CUDA_KERNELS=stock");
    }
    std::vector<uint64_t> addresses;
    for (auto& output : outputs) {
      allocate_on_device(output, stream());
      addresses.push_back(address_of(output));
    }
    std::ranges::transform(inputs, std::back_inserter(addresses), address_of);
    Context context{encoder, inputs, outputs, has_workspace_};
    if (auto* failure = launch_(payload_.get(), addresses.data(), addresses.size(), &context)) {
      throw std::runtime_error(failure);
    }
  }
  const char* name() const override {
    return "CudaLaunches";
  }

 private:
  mlx_rs_cuda_launch launch_;
  std::shared_ptr<void> payload_;
  bool has_workspace_;
};

} // namespace

int mlx_rs_cuda_can_launch(bool* res) {
  using Encoder = mx::cu::CommandEncoder;
  *res = &mx::cu::get_command_encoder && &mx::cu::device && &Encoder::commit &&
      &Encoder::set_input_array && &Encoder::set_output_array && &Encoder::add_kernel_node_raw;
  return 0;
}

int mlx_rs_cuda_node(
    mlx_vector_array* res, mlx_vector_array inputs, const mlx_rs_array_header* outputs,
    size_t count, size_t workspace_bytes, mlx_rs_cuda_launch launch, void* payload,
    void (*release)(void*), mlx_stream handle) {
  return guarded([&] {
    std::shared_ptr<void> owned(payload, release);
    auto stream = unwrap<mx::Stream>(handle);
    bool can_launch;
    mlx_rs_cuda_can_launch(&can_launch);
    if (!can_launch || stream.device.type != mx::Device::gpu) {
      throw std::invalid_argument("the kernels need a CUDA GPU");
    }
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
    for (auto* output = outputs; output < outputs + count; output++) {
      shapes.emplace_back(output->shape, output->shape + output->ndim);
      dtypes.push_back(mlx_dtype_to_cpp(output->dtype));
    }
    auto all = unwrap<Arrays>(inputs);
    for (auto& input : all) {
      input = packed_if(input, stream, [](const mx::array& array) {
        return !array.flags().row_contiguous || is_misaligned(array);
      });
    }
    if (workspace_bytes > 0) {
      all.push_back(workspace(workspace_bytes, stream));
    }
    auto primitive = std::make_shared<Launches>(stream, launch, owned, workspace_bytes > 0);
    res->ctx = new Arrays(mx::array::make_arrays(std::move(shapes), dtypes, primitive, all));
  });
}

int mlx_rs_cuda_add_kernel(
    void* context, void* function, const uint32_t* grid, uint32_t threads, uint32_t shared_bytes,
    void** arguments) {
  return guarded([&] {
    auto& [encoder, inputs, outputs, has_workspace] = *static_cast<Context*>(context);
    for (auto& input : inputs) {
      encoder.set_input_array(input);
    }
    // Each kernel counts as writing all of these, which keeps them in order.
    for (auto& output : outputs) {
      encoder.set_output_array(output);
    }
    if (has_workspace) {
      encoder.set_output_array(inputs.back());
    }
    encoder.add_kernel_node_raw(
        static_cast<CUfunc_st*>(function), {grid[0], grid[1], grid[2]}, {threads, 1, 1}, {1, 1, 1},
        shared_bytes, arguments);
  });
}

int mlx_rs_cuda_flush(void** stream, void* context) {
  return guarded([&] {
    auto& encoder = static_cast<Context*>(context)->encoder;
    encoder.commit();
    *stream = encoder.stream;
  });
}

#else

namespace {

int lacks_cuda() {
  return guarded([] { throw std::invalid_argument("the kernels need a CUDA GPU"); });
}

} // namespace

int mlx_rs_cuda_can_launch(bool* res) {
  *res = false;
  return 0;
}

int mlx_rs_cuda_node(
    mlx_vector_array*, mlx_vector_array, const mlx_rs_array_header*, size_t, size_t,
    mlx_rs_cuda_launch, void* payload, void (*release)(void*), mlx_stream) {
  release(payload);
  return lacks_cuda();
}

int mlx_rs_cuda_add_kernel(void*, void*, const uint32_t*, uint32_t, uint32_t, void**) {
  return lacks_cuda();
}

int mlx_rs_cuda_flush(void**, void*) {
  return lacks_cuda();
}

#endif
