// Stands in for mlx-c's error functions. A message is text, never a format, and nothing exits.
#include <cstdio>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>

#include "mlx/c/error.h"
#include "shim.h"

namespace {

struct Handler {
  mlx_error_handler_func report;
  void* data;
  void (*release)(void*);
} handler;

// The allocators of Metal and CUDA throw a plain runtime_error.
bool is_from_gpu_allocator(std::string_view message) {
  return message.starts_with("[metal::malloc] ") || message.starts_with("[malloc] Unable") ||
      (message.starts_with("cudaMalloc") && message.ends_with("out of memory"));
}

} // namespace

void mlx_set_error_handler(mlx_error_handler_func report, void* data, void (*release)(void*)) {
  if (handler.release) {
    handler.release(handler.data);
  }
  handler = {report, data, release};
}

void _mlx_error(const char*, const int, const char* message, ...) {
  std::string explained;
  if (is_from_gpu_allocator(message)) {
    explained = std::string("out of memory: ") + message;
    message = explained.c_str();
  }
  if (handler.report) {
    handler.report(message, handler.data);
  } else {
    std::fprintf(stderr, "MLX: %s\n", message);
  }
}

mlx_rs_error_class mlx_rs_current_error_class(void) {
  try {
    if (auto current = std::current_exception()) {
      std::rethrow_exception(current);
    }
  } catch (const std::logic_error&) {
    return MLX_RS_INVALID_ARGUMENT;
  } catch (const std::overflow_error&) {
    return MLX_RS_INVALID_ARGUMENT;
  } catch (const std::bad_alloc&) {
    return MLX_RS_OUT_OF_MEMORY;
  } catch (const std::runtime_error& error) {
    return is_from_gpu_allocator(error.what()) ? MLX_RS_OUT_OF_MEMORY : MLX_RS_OTHER_FAILURE;
  } catch (...) {
  }
  return MLX_RS_OTHER_FAILURE;
}
