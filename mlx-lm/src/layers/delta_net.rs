//! Gated DeltaNet: linear attention whose state is corrected by the delta rule.

use mlx_rs::fast;
use mlx_rs::nn::{self, Activation, Linear};
use mlx_rs::prelude::*;

use super::recipe::{DeltaRecipe, Matrix};
use super::{Norm, Settings, ShortConv, linear, placeholder, split_heads};
use crate::config::MAX_HEADS;
use crate::decoder::Pass;
use crate::error::ensure;
use crate::fields::Fields;

/// Added to the squared length of a query or key.
const LENGTH_EPS: f64 = 1e-6;

#[derive(Clone, Debug, Tree)]
pub(crate) struct DeltaNet {
    in_proj_qkv: Linear,
    /// The gate of the output.
    in_proj_z: Linear,
    /// How strongly each head writes.
    in_proj_b: Linear,
    /// How fast each head forgets.
    in_proj_a: Linear,
    conv1d: ShortConv,
    dt_bias: Array,
    #[tree(rename = "A_log")]
    a_log: Array,
    norm: Norm,
    out_proj: Linear,
    activation: Activation,
    key_heads: i32,
    key_dim: i32,
    value_dim: i32,
}

impl DeltaNet {
    pub fn new(settings: &Settings, fields: Fields) -> Result<Self> {
        let size = |key| fields.size(key, MAX_HEADS);
        let (key_heads, key_dim) = (size("linear_num_key_heads")?, size("linear_key_head_dim")?);
        let (heads, value_dim) = (size("linear_num_value_heads")?, size("linear_value_head_dim")?);
        ensure!(
            heads % key_heads == 0,
            InvalidFile,
            "\"linear_num_value_heads\" ({heads}) is not a multiple of \"linear_num_key_heads\" ({key_heads})"
        );
        let (hidden_size, width) = (settings.hidden_size, heads * value_dim);
        let channels = 2 * key_heads * key_dim + width;
        Ok(Self {
            in_proj_qkv: linear(hidden_size, channels, false)?,
            in_proj_z: linear(hidden_size, width, false)?,
            in_proj_b: linear(hidden_size, heads, false)?,
            in_proj_a: linear(hidden_size, heads, false)?,
            conv1d: ShortConv::new(fields, "linear_conv_kernel_dim", channels, false)?,
            dt_bias: placeholder([heads])?,
            a_log: placeholder([heads])?,
            norm: Norm::new(value_dim, settings.norm_eps)?,
            out_proj: linear(width, hidden_size, false)?,
            activation: settings.activation,
            key_heads,
            key_dim,
            value_dim,
        })
    }

    /// A rounding error in a rate of decay would compound over the positions.
    pub fn stays_f32(path: &str) -> bool {
        path.ends_with(".A_log") || path.ends_with(".dt_bias")
    }

    pub fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let wide = |layer: &Linear| layer.forward(x)?.astype(Dtype::Float32);
        let rates = (nn::softplus(&(wide(&self.in_proj_a)? + &self.dt_bias)?)? * self.a_log.exp())?;
        let decay = (pass.mask_padding(&rates)? * -1.0)?.exp()?;
        let beta = pass.mask_padding(&wide(&self.in_proj_b)?.sigmoid()?)?;
        let recalled = pass.recur(|before, pass| {
            let (inputs, state) = before.as_ref().map(|[inputs, state]| (inputs, state)).unzip();
            let (mixed, inputs) =
                self.conv1d.forward(&self.in_proj_qkv.forward(x)?, inputs, pass)?;
            let width = self.key_heads * self.key_dim;
            let parts = self.activation.forward(&mixed)?.split_at([width, 2 * width], -1)?;
            let queries = (self.unit_heads(&parts[0])? / f64::from(self.key_dim).sqrt())?;
            let (keys, values) =
                (self.unit_heads(&parts[1])?, split_heads(&parts[2], self.value_dim)?);
            let (y, state) = nn::gated_delta_rule(&queries, &keys, &values, &decay, &beta, state)?;
            Ok((y, [inputs, state]))
        })?;
        let gated =
            nn::swiglu(&wide(&self.in_proj_z)?, &self.norm.forward(&recalled)?.flatten(2, 3)?)?;
        self.out_proj.forward(&gated.astype(x.dtype())?)
    }

    pub fn recipe(&self) -> Option<DeltaRecipe<'_>> {
        let Self {
            in_proj_qkv,
            in_proj_z,
            in_proj_b,
            in_proj_a,
            conv1d: ShortConv { weight: taps, bias: None },
            dt_bias,
            a_log,
            norm,
            out_proj,
            activation: Activation::Silu,
            key_heads,
            key_dim,
            value_dim,
        } = self
        else {
            return None;
        };
        let [qkv, z, b, a] = [in_proj_qkv, in_proj_z, in_proj_b, in_proj_a].map(Matrix::of);
        Some(DeltaRecipe {
            inputs: [qkv?, z?, b?, a?],
            taps,
            dt_bias,
            a_log,
            norm,
            output: Matrix::of(out_proj)?,
            key_heads: *key_heads,
            key_dim: *key_dim,
            value_dim: *value_dim,
            length_eps: LENGTH_EPS as f32,
        })
    }

    /// Splits queries or keys into heads of length one.
    fn unit_heads(&self, x: &Array) -> Result<Array> {
        let (heads, size) = (split_heads(x, self.key_dim)?, f64::from(self.key_dim));
        fast::rms_norm(&heads.astype(Dtype::Float32)?, None, (LENGTH_EPS / size) as f32)?
            / size.sqrt()
    }
}
