// What mlx-rs needs and mlx-c lacks. As in mlx-c, a function that returns an int returns 0 on
// success, and otherwise has called the error handler.
#pragma once

#include "mlx/c/array.h"
#include "mlx/c/closure.h"
#include "mlx/c/compile.h"
#include "mlx/c/distributed_group.h"
#include "mlx/c/fft.h"
#include "mlx/c/graph_utils.h"
#include "mlx/c/optional.h"
#include "mlx/c/stream.h"
#include "mlx/c/vector.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum mlx_rs_error_class_ {
  MLX_RS_INVALID_ARGUMENT,
  MLX_RS_OUT_OF_MEMORY,
  MLX_RS_OTHER_FAILURE,
} mlx_rs_error_class;

// The class of the exception being reported. Call it from the error handler.
mlx_rs_error_class mlx_rs_current_error_class(void);

// The caller's lock, which every other function here expects to be held. Those that wait release it
// meanwhile, so another thread may have changed any unevaluated graph by the time that they return.
typedef struct mlx_rs_host_ {
  void (*lock)(void);
  void (*unlock)(void);
  // Releases it however often this thread holds it, and returns what `resume` needs to undo that.
  size_t (*suspend)(void);
  void (*resume)(size_t depth);
  // Says that this thread's share of MLX's state is about to be destroyed.
  void (*end_thread)(void);
} mlx_rs_host;
// Call it first, if at all.
void mlx_rs_set_host(mlx_rs_host host);

// mlx-c's functions of these names, which here wait without the lock.
int mlx_rs_clear_cache(void);
int mlx_rs_set_cache_limit(size_t* res, size_t bytes);
int mlx_rs_distributed_init(mlx_distributed_group* res, bool strict, const char* backend);

// Creates MLX's process-wide objects, which makes the calling thread its main thread.
int mlx_rs_start(void);
// Runs one small job on an ordinary GPU stream. CUDA aborts at exit unless that came first.
int mlx_rs_start_gpu(void);
// Makes these the calling thread's defaults, for the ops that ignore the stream they are given.
int mlx_rs_adopt_streams(mlx_stream current, mlx_stream cpu);
// Waits for every adopted stream, ignoring their errors, and ends CUDA's. Call it at exit, on the
// thread that called mlx_rs_start.
int mlx_rs_stop(void);
// From now on, an exit with a non-zero status skips the handlers registered so far. They would wait
// for other ranks, which are waiting for this one. Only glibc tells a handler the status.
int mlx_rs_exit_at_once_on_failure(void);
int mlx_rs_finalize_mpi(void);

// Our CPU kernels. None of these can fail.
// Sizes their thread pool and caps OpenBLAS's. Call it once, before any work is scheduled.
void mlx_rs_start_cpu(int threads);
// The width of the kernels in use, or 0 where MLX's own run.
int mlx_rs_cpu_vector_bits(void);
int mlx_rs_cpu_threads(void);
void mlx_rs_set_cpu_threads(int count);

typedef struct mlx_rs_array_header_ {
  const int* shape; // Lives as long as the handle, and never changes.
  size_t size;
  uint32_t ndim;
  mlx_dtype dtype;
} mlx_rs_array_header;

// Fails if a dimension is negative or the size in bytes overflows.
int mlx_rs_array_describe(mlx_rs_array_header* res, mlx_array array);

typedef struct mlx_rs_array_layout_ {
  const int64_t* strides;
  bool row_contiguous;
} mlx_rs_array_layout;

// These two fail unless the array has been evaluated and waited for.
int mlx_rs_array_get_layout(mlx_rs_array_layout* res, mlx_array array);
int mlx_rs_array_get_data(void** res, mlx_array array);

// A row-major array whose memory the caller fills.
int mlx_rs_array_allocate(mlx_array* res, const int* shape, size_t ndim, mlx_dtype dtype);

// The longest chain of nodes that leads from `outputs` down to `inputs` or to a constant.
int mlx_rs_graph_depth(size_t* res, mlx_vector_array outputs, mlx_vector_array inputs);
// Whether the arrays depend on a placeholder, or on what any thread is differentiating.
int mlx_rs_graph_has_tracer(bool* res, mlx_vector_array arrays);
int mlx_rs_graph_has_placeholder(bool* res, mlx_vector_array arrays, mlx_vector_array ignored);
// Makes the graph's constants row-major, and rewrites operations that MLX's exporter lacks.
int mlx_rs_graph_prepare_export(mlx_vector_array outputs);
// The same, under the name that it was released with.
int mlx_rs_graph_pack_constants(mlx_vector_array outputs);
// Makes mlx_detail_vmap_replace use the rules of mlx_rs_vmap, from the placeholders among `inputs`
// to `outputs`.
int mlx_rs_graph_guard_batching(mlx_vector_array outputs, mlx_vector_array inputs);
// Keeps MLX's compiler from the fusing and merging that it would get wrong.
int mlx_rs_graph_prepare_fusion(mlx_vector_array outputs);
// What mlx_export_to_dot or mlx_print_graph would write to a FILE.
int mlx_rs_graph_text(mlx_string* res, mlx_node_namer namer, mlx_vector_array outputs, bool dot);

// The function's outputs, and a product with its Jacobian. In `reverse`, the seeds are cotangents
// of its first outputs, and otherwise tangents of all its inputs. Their shapes are not checked.
int mlx_rs_differentiate(
    mlx_vector_array* outputs, mlx_vector_array* derivatives, mlx_closure function,
    mlx_vector_array inputs, mlx_vector_array seeds, bool reverse);
// Maps over the first axis of the inputs whose `axes` are 0. The others have -1.
int mlx_rs_vmap(
    mlx_vector_array* res, mlx_closure function, mlx_vector_array inputs, const int* axes,
    size_t count);
// False if the default device needs a compiler that this machine lacks.
int mlx_rs_can_compile(bool* res);
// Whether no transform but a `compile` with fixed shapes is tracing on this thread.
int mlx_rs_is_only_compiling(bool* res);
// Traces the function once, and gives one that replays it, on arrays like `examples`.
int mlx_rs_compile(
    mlx_closure* res, mlx_closure function, mlx_vector_array examples, bool shapeless,
    mlx_compile_mode mode);
// Copies of a function's `outputs`, with rules for the transforms. Each rule is given the inputs
// and then: `vjp` the cotangents and outputs, `jvp` the tangents, and `vmap` the outputs. Under
// `vmap`, an array that is mapped has one more axis, its first, and so must each result.
int mlx_rs_attach_rules(
    mlx_vector_array* res, mlx_vector_array inputs, mlx_vector_array outputs, mlx_closure vjp,
    mlx_closure jvp, mlx_closure vmap);

// mlx_fast_scaled_dot_product_attention, with the scores in at least f32.
int mlx_rs_attention(
    mlx_array* res, mlx_array queries, mlx_array keys, mlx_array values, float scale,
    const char* mask_mode, mlx_array mask, mlx_array sinks, bool force_fused, mlx_stream stream);

// Nodes of our CPU kernels, which fail elsewhere and have no derivatives.
// `inputs` are the f32 queries, keys, values, decays, rates and state of the gated delta rule. It
// gives the output and the new state.
int mlx_rs_cpu_delta_rule(mlx_vector_array* res, mlx_vector_array inputs, mlx_stream stream);
// One token's step through a block like Llama's. `parameters` are computed and row-major, and an
// empty one is absent. They are, in order:
// - i32: a head's features, how many of them turn, and whether pairs are neighbours;
// - f32: the four norms' epsilons, the scale of the scores, and RoPE's base and scale;
// - the weights of the attention, query, key and feed-forward norms, and RoPE's periods;
// - the weight, scales, biases and bias of the query, key, value, output, gate, up and down layers.
// The closure takes the i32 `stored`, `hidden` and `position` of a `BlockStep`, then its `x`, keys,
// values and any `recent`. It gives the output and the next `recent`.
int mlx_rs_cpu_decoder_block(mlx_closure* res, mlx_vector_array parameters, mlx_stream stream);

// Whether this MLX has all that the functions below need.
int mlx_rs_cuda_can_launch(bool* res);
// Launches a node's kernels, under the lock. `addresses` are those of its outputs, its inputs and
// any workspace, on the device. It returns null, or a message that lives as long as `payload`.
typedef const char* (*mlx_rs_cuda_launch)(
    void* payload, const uint64_t* addresses, size_t count, void* context);
// A node of the caller's CUDA kernels, which has no derivatives. Its inputs are made row-major and
// aligned to 16 bytes. It takes over `payload` even if it fails.
int mlx_rs_cuda_node(
    mlx_vector_array* res, mlx_vector_array inputs, const mlx_rs_array_header* outputs,
    size_t count, size_t workspace_bytes, mlx_rs_cuda_launch launch, void* payload,
    void (*release)(void*), mlx_stream stream);
// A launch either adds its kernels to the graph that MLX is building,
int mlx_rs_cuda_add_kernel(
    void* context, void* function, const uint32_t* grid, uint32_t threads, uint32_t shared_bytes,
    void** arguments);
// or has MLX start that graph, and then uses the CUstream itself.
int mlx_rs_cuda_flush(void** stream, void* context);
// From now on, MLX's slow quantized products on CUDA are replaced. `product` is given the inputs of
// an affine one, with any indices. It gives a node of mlx_rs_cuda_node, or nothing.
int mlx_rs_cuda_replace_products(mlx_closure product);

// These fail with an MLX that is too old to have them. An empty handle is an absent argument.
// `inputs` are the queries, keys, values, gates and beta. It gives the output and the new state.
int mlx_rs_gated_delta_update(
    mlx_vector_array* res, mlx_vector_array inputs, mlx_array state, mlx_array mask,
    mlx_stream stream);
// The values, their first positions, the inverse and the counts.
int mlx_rs_unique(mlx_vector_array* res, mlx_array a, int size, mlx_array fill, mlx_stream stream);
// The signal is row-major, and padded already.
int mlx_rs_stft(
    mlx_array* res, mlx_array signal, int n_fft, int hop_length, mlx_array window,
    mlx_fft_norm norm, bool onesided, mlx_stream stream);
int mlx_rs_istft(
    mlx_array* res, mlx_array frames, int n_fft, int hop_length, mlx_array window, bool center,
    mlx_fft_norm norm, bool onesided, mlx_optional_int length, mlx_stream stream);

// Computes the arrays, and waits.
int mlx_rs_evaluate(mlx_vector_array arrays);

// One evaluation, whose graph is handed to the devices a slice at a time.
typedef struct mlx_rs_event_ {
  void* ctx;
} mlx_rs_event;

typedef struct mlx_rs_progress_ {
  bool is_over;
  // If not empty, polling is useless until mlx_rs_event_wait has returned for this. The caller
  // frees it. The obstacles on one stream end in the order in which they were given out.
  mlx_rs_event obstacle;
  int stream;
} mlx_rs_progress;

// Hands nothing over yet.
int mlx_rs_event_new(mlx_rs_event* res, mlx_vector_array arrays);
// Hands over every slice, and with `finish` also waits for the last.
int mlx_rs_schedule(mlx_rs_event* res, mlx_vector_array arrays, bool finish);
// Hands over at most one slice, and never waits.
int mlx_rs_event_poll(mlx_rs_progress* res, mlx_rs_event event);
// Hands over the rest, and waits.
int mlx_rs_event_finish(mlx_rs_event event);
// For an obstacle, or an event from mlx_rs_schedule. It needs no lock.
void mlx_rs_event_wait(mlx_rs_event event);
int mlx_rs_event_is_signaled(bool* res, mlx_rs_event event);
// Reports the evaluation's failure, each time that it is called. Call it after waiting.
int mlx_rs_event_check(mlx_rs_event event);
int mlx_rs_event_free(mlx_rs_event event);
// Lets an idle GPU stream free what its last work used.
int mlx_rs_release_buffers(mlx_stream stream);

#ifdef __cplusplus
}
#endif
