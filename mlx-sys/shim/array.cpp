#include <string>

#include "journal.h"

using shim::guarded;
using shim::unwrap;

namespace {

// In the order of mlx_dtype, which is also that of MLX's own enumeration.
constexpr mx::Dtype dtypes[] = {
    mx::bool_, mx::uint8, mx::uint16,  mx::uint32,  mx::uint64,  mx::int8,     mx::int16,
    mx::int32, mx::int64, mx::float16, mx::float32, mx::float64, mx::bfloat16, mx::complex64};
static_assert([] {
  for (size_t index = 0; index < std::size(dtypes); ++index) {
    if (static_cast<size_t>(dtypes[index].val()) != index) {
      return false;
    }
  }
  return std::size(dtypes) == MLX_COMPLEX64 + 1;
}());

[[noreturn]] void reject(const mx::Shape& shape, const char* reason) {
  std::string text;
  for (int length : shape) {
    text += (text.empty() ? "" : ", ") + std::to_string(length);
  }
  throw std::invalid_argument("the shape [" + text + "] " + reason);
}

mx::array& finished(mlx_array handle) {
  auto& array = unwrap<mx::array>(handle);
  shim::check_not_failed(array);
  if (!array.is_available()) {
    throw std::runtime_error("the array has not been evaluated");
  }
  return array;
}

} // namespace

void shim::check_size(const mx::Shape& shape, mx::Dtype dtype) {
  int64_t bytes = dtype.size();
  for (int length : shape) {
    if (length < 0) {
      reject(shape, "has a negative dimension");
    }
    // An empty array still has strides, and those must not overflow either.
    if (__builtin_mul_overflow(bytes, length ? length : 1, &bytes)) {
      reject(shape, "has too many elements");
    }
  }
}

int mlx_rs_array_describe(mlx_rs_array_header* res, mlx_array handle) {
  return guarded([&] {
    auto& array = unwrap<mx::array>(handle);
    shim::check_size(array.shape(), array.dtype());
    *res = {
        array.shape().data(),
        array.size(),
        static_cast<uint32_t>(array.ndim()),
        static_cast<mlx_dtype>(array.dtype().val())};
  });
}

int mlx_rs_array_get_layout(mlx_rs_array_layout* res, mlx_array handle) {
  return guarded([&] {
    auto& array = finished(handle);
    *res = {array.strides().data(), array.flags().row_contiguous};
  });
}

int mlx_rs_array_get_data(void** res, mlx_array handle) {
  return guarded([&] {
    shim::check_memory_is_mapped();
    auto& array = finished(handle);
    *res = array.size() ? array.data<void*>() : nullptr;
  });
}

int mlx_rs_array_allocate(mlx_array* res, const int* dims, size_t ndim, mlx_dtype dtype) {
  return guarded([&] {
    mx::Shape shape(dims, dims + ndim);
    shim::check_size(shape, dtypes[dtype]);
    size_t bytes = dtypes[dtype].size();
    for (int length : shape) {
      bytes *= length;
    }
    shim::check_memory_is_mapped();
    mx::array array(mx::allocator::malloc(bytes), std::move(shape), dtypes[dtype]);
    // An MLX without our patches returns null instead of throwing.
    if (bytes && !array.buffer().ptr()) {
      throw std::bad_alloc();
    }
    res->ctx = new mx::array(std::move(array));
  });
}
