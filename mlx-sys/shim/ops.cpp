// Operations that mlx-c lacks, or that need to know what MLX made of them.
#include "mlx/c/private/enums.h"
#include "mlx/fast.h"
#include "mlx/fft.h"
#include "old_signatures.h"
#include "transforms.h"

using namespace shim;

namespace {

std::optional<mx::array> optional(mlx_array handle) {
  return handle.ctx ? std::optional(unwrap<mx::array>(handle)) : std::nullopt;
}

// Whether MLX would keep a 16-bit attention's scores in f32, as only its fused kernels do. There is
// one for the first gradient too, where the forward kernel has a second output for it.
bool is_precise(const mx::array& attended) {
  return name_of(attended) == "ScaledDotProductAttention" && tracing.forward == 0 &&
      tracing.mapping == 0 && tracing.reverse <= int(attended.siblings().size());
}

[[maybe_unused]] [[noreturn]] void needs_version(const char* version) {
  throw std::invalid_argument(
      std::string("this needs MLX ") + version + ", and the program has " + mx::version());
}

} // namespace

int mlx_rs_attention(
    mlx_array* res,
    mlx_array queries,
    mlx_array keys,
    mlx_array values,
    float scale,
    const char* mask_mode,
    mlx_array mask,
    mlx_array sinks,
    bool force_fused,
    mlx_stream stream) {
  return guarded([&] {
    auto s = unwrap<mx::Stream>(stream);
    auto attend = [&](auto cast) {
      return mx::fast::scaled_dot_product_attention(
          cast(queries), cast(keys), cast(values), scale, std::string(mask_mode), optional(mask),
          optional(sinks), force_fused, s);
    };
    auto attended = attend([](mlx_array x) { return unwrap<mx::array>(x); });
    if (attended.itemsize() == 2 && !force_fused && !is_precise(attended)) {
      auto widen = [&](mlx_array x) { return mx::astype(unwrap<mx::array>(x), mx::float32, s); };
      attended = mx::astype(attend(widen), attended.dtype(), s);
    }
    res->ctx = new mx::array(std::move(attended));
  });
}

int mlx_rs_gated_delta_update(
    mlx_vector_array* res,
    mlx_vector_array inputs,
    mlx_array state,
    mlx_array mask,
    mlx_stream stream) {
  return guarded([&] {
#if MLX_VERSION_NUMERIC >= 32003
    auto& x = unwrap<Arrays>(inputs);
    give(res, mx::fast::gated_delta_update(
        x.at(0), x.at(1), x.at(2), x.at(3), x.at(4), optional(state), optional(mask),
        unwrap<mx::Stream>(stream)));
#else
    needs_version("0.32.3");
#endif
  });
}

int mlx_rs_unique(mlx_vector_array* res, mlx_array a, int size, mlx_array fill, mlx_stream stream) {
  return guarded([&] {
#if MLX_VERSION_NUMERIC >= 32004
    give(res, mx::unique(
        unwrap<mx::array>(a), size, true, true, true, optional(fill), unwrap<mx::Stream>(stream)));
#else
    needs_version("0.32.4");
#endif
  });
}

int mlx_rs_stft(
    mlx_array* res,
    mlx_array signal,
    int n_fft,
    int hop_length,
    mlx_array window,
    mlx_fft_norm norm,
    bool onesided,
    mlx_stream stream) {
  return guarded([&] {
#if MLX_VERSION_NUMERIC >= 32004
    res->ctx = new mx::array(mx::fft::stft(
        unwrap<mx::array>(signal), n_fft, hop_length, {}, optional(window), false, "",
        mlx_fft_norm_to_cpp(norm), onesided, unwrap<mx::Stream>(stream)));
#else
    needs_version("0.32.4");
#endif
  });
}

int mlx_rs_istft(
    mlx_array* res,
    mlx_array frames,
    int n_fft,
    int hop_length,
    mlx_array window,
    bool center,
    mlx_fft_norm norm,
    bool onesided,
    mlx_optional_int length,
    mlx_stream stream) {
  return guarded([&] {
#if MLX_VERSION_NUMERIC >= 32004
    res->ctx = new mx::array(mx::fft::istft(
        unwrap<mx::array>(frames), n_fft, hop_length, {}, optional(window), center,
        mlx_fft_norm_to_cpp(norm), onesided,
        length.has_value ? std::optional(length.value) : std::nullopt, unwrap<mx::Stream>(stream)));
#else
    needs_version("0.32.4");
#endif
  });
}
