//! The parts that the families are made of. Their constructors give them placeholders for weights.

mod attention;
mod delta_net;
mod dense;
mod experts;
mod grouped_router;
mod joined;
mod latent;
mod long_rope;
mod mamba;
mod mlp;
mod per_layer;
pub(crate) mod recipe;
mod settings;
mod sharing_attention;
mod short_conv;
mod side_experts;
#[cfg(test)]
pub(crate) mod tests;
mod transformer;

use mlx_rs::fast;
use mlx_rs::nn::{Embedding, Linear, RmsNorm};
use mlx_rs::prelude::*;

pub(crate) use self::attention::Attention;
pub(crate) use self::delta_net::DeltaNet;
pub(crate) use self::dense::DenseBlock;
pub(crate) use self::experts::{Experts, stack_experts, top_k};
pub(crate) use self::grouped_router::GroupedRouter;
pub(crate) use self::joined::{ALIGNMENT, join};
pub(crate) use self::latent::LatentAttention;
pub(crate) use self::long_rope::LongRope;
pub(crate) use self::mamba::Mamba;
pub(crate) use self::mlp::Mlp;
pub(crate) use self::per_layer::{PerLayerEmbedding, PerLayerGate};
pub(crate) use self::settings::Settings;
pub(crate) use self::sharing_attention::{Heads, SharingAttention};
pub(crate) use self::short_conv::ShortConv;
pub(crate) use self::side_experts::SideExperts;
pub(crate) use self::transformer::{Block, Transformer};

#[derive(Clone, Debug, Tree)]
pub(crate) struct Norm {
    #[tree(flatten)]
    pub rms: RmsNorm,
    /// Gemma stores each gain less one.
    pub is_zero_centered: bool,
}

impl Norm {
    pub fn new(size: i32, eps: f64) -> Result<Self> {
        let rms = RmsNorm::from_weight(placeholder([size])?, eps as f32)?;
        Ok(Self { rms, is_zero_centered: false })
    }

    pub fn forward(&self, x: &Array) -> Result<Array> {
        if self.is_zero_centered {
            let weight = self.rms.weight().astype(x.dtype())?;
            fast::rms_norm(x, &(weight + 1.0)?, self.rms.eps())
        } else {
            self.rms.forward(x)
        }
    }
}

pub(crate) fn linear(input: i32, output: i32, has_bias: bool) -> Result<Linear> {
    let bias = has_bias.then(|| placeholder([output])).transpose()?;
    Linear::from_parts(placeholder([output, input])?, bias)
}

pub(crate) fn embedding(count: i32, dims: i32) -> Result<Embedding> {
    Embedding::from_weight(placeholder([count, dims])?)
}

/// It is replaced before it is ever evaluated, so it takes no memory.
pub(crate) fn placeholder<const N: usize>(shape: [i32; N]) -> Result<Array> {
    ops::zeros(shape, Dtype::Float32)
}

/// `[rows, count, heads · head_dim]` as `[rows, count, heads, head_dim]`.
pub(crate) fn split_heads(x: &Array, head_dim: i32) -> Result<Array> {
    let [rows, count, _] = x.dims()?;
    x.reshape([rows, count, -1, head_dim])
}

/// `[rows, heads, count, head_dim]` as `[rows, count, heads · head_dim]`.
pub(crate) fn merge_heads(x: &Array) -> Result<Array> {
    let [rows, _, count, _] = x.dims()?;
    x.swapaxes(1, 2)?.reshape([rows, count, -1])
}
