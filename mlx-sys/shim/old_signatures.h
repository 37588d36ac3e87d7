// mlx-c calls two functions as MLX 0.32.2 declared them. Later versions have one more parameter in
// the middle of each, so its sources are compiled with these overloads.
#pragma once

#include "mlx/fast.h"
#include "mlx/ops.h"
#include "mlx/version.h"

namespace mlx::core {

#if MLX_VERSION_NUMERIC >= 32003
inline array gather_qmm(
    const array& x, const array& w, const array& scales, const std::optional<array>& biases,
    const std::optional<array>& left, const std::optional<array>& right, bool transpose,
    std::optional<int> group_size, std::optional<int> bits, const std::string& mode, bool sorted,
    Stream stream) {
  const std::optional<array> no_global_scale;
  return gather_qmm(x, w, scales, biases, left, right, transpose, group_size, bits, mode,
                    no_global_scale, sorted, stream);
}
#endif

#if MLX_VERSION_NUMERIC >= 32005
namespace fast {
inline array scaled_dot_product_attention(
    const array& queries, const array& keys, const array& values, float scale,
    const std::string& mask_mode, const std::optional<array>& mask,
    const std::optional<array>& sinks, bool force_fused, Stream stream) {
  constexpr int no_window = -1;
  return scaled_dot_product_attention(
      queries, keys, values, scale, no_window, mask_mode, mask, sinks, force_fused, stream);
}
} // namespace fast
#endif

} // namespace mlx::core
