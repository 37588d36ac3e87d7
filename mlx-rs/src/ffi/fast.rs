//! `fast.h`.

use super::array::{Array, ArrayList, Arrays};
use super::bind::bind;

bind! { on_stream:
    fn cross_entropy = mlx_fast_cross_entropy(logits: &Array, targets: &Array) -> Array;
    fn gated_delta_update = mlx_rs_gated_delta_update(
        inputs: &ArrayList, state: Option<&Array>, mask: Option<&Array>
    ) -> Arrays;
    fn layer_norm = mlx_fast_layer_norm(
        x: &Array, weight: Option<&Array>, bias: Option<&Array>, eps: f32
    ) -> Array;
    fn rms_norm = mlx_fast_rms_norm(x: &Array, weight: Option<&Array>, eps: f32) -> Array;
    fn rope = mlx_fast_rope(
        x: &Array, dims: i32, traditional: bool, base: Option<f32>, scale: f32, offset: i32,
        freqs: Option<&Array>
    ) -> Array;
    fn rope_dynamic = mlx_fast_rope_dynamic(
        x: &Array, dims: i32, traditional: bool, base: Option<f32>, scale: f32, offset: &Array,
        freqs: Option<&Array>
    ) -> Array;
    fn scaled_dot_product_attention = mlx_rs_attention(
        queries: &Array, keys: &Array, values: &Array, scale: f32, mask_mode: &str,
        mask_arr: Option<&Array>, sinks: Option<&Array>, force_fused: bool
    ) -> Array;
}
