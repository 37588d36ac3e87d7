// Stands in for mlx-c's error functions. A message is text, never a format, and nothing exits.
#include <cstdio>
#include <exception>
#include <new>
#include <stdexcept>

#include "mlx/c/error.h"
#include "shim.h"

namespace {

struct Handler {
  mlx_error_handler_func report;
  void* data;
  void (*release)(void*);
} handler;

} // namespace

void mlx_set_error_handler(mlx_error_handler_func report, void* data, void (*release)(void*)) {
  if (handler.release) {
    handler.release(handler.data);
  }
  handler = {report, data, release};
}

void _mlx_error(const char*, const int, const char* message, ...) {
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
  } catch (...) {
  }
  return MLX_RS_OTHER_FAILURE;
}
