//! The Mamba-2 layer.

use mlx_rs::fast;
use mlx_rs::nn::{self, Linear};
use mlx_rs::prelude::*;
use serde_json::Value;

use super::{Norm, Settings, ShortConv, linear, placeholder, split_heads};
use crate::config::MAX_HEADS;
use crate::decoder::Pass;
use crate::error::{ensure, error};
use crate::fields::Fields;

#[derive(Clone, Debug, Tree)]
pub(crate) struct Mamba {
    /// It gives the gate, the convolution's input and each head's time step, in that order.
    in_proj: Linear,
    conv1d: ShortConv,
    dt_bias: Array,
    #[tree(rename = "A_log")]
    a_log: Array,
    #[tree(rename = "D")]
    skip: Array,
    /// It normalizes each group of heads on its own.
    norm: Norm,
    out_proj: Linear,
    heads: i32,
    head_dim: i32,
    groups: i32,
    state_size: i32,
    min_step: f64,
    max_step: f64,
}

impl Mamba {
    pub fn new(settings: &Settings, fields: Fields) -> Result<Self> {
        let size = |key| fields.size(key, MAX_HEADS);
        let flag = |key| Ok::<_, Error>(fields.flag(key)?.unwrap_or(false));
        let (heads, head_dim) = (size("mamba_num_heads")?, size("mamba_head_dim")?);
        let (groups, state_size) = (size("n_groups")?, size("ssm_state_size")?);
        ensure!(
            heads % groups == 0,
            InvalidFile,
            "\"mamba_num_heads\" ({heads}) is not a multiple of \"n_groups\" ({groups})"
        );
        if !matches!(fields.text("mamba_hidden_act")?, None | Some("silu" | "swish")) {
            return Err(fields.unsupported("mamba_hidden_act"));
        }
        let (hidden_size, width) = (settings.hidden_size, heads * head_dim);
        let channels = width + 2 * groups * state_size;
        let [min_step, max_step] = Self::step_limits(fields)?;
        Ok(Self {
            in_proj: linear(hidden_size, width + channels + heads, flag("use_bias")?)?,
            conv1d: ShortConv::new(fields, "conv_kernel", channels, flag("use_conv_bias")?)?,
            dt_bias: placeholder([heads])?,
            a_log: placeholder([heads])?,
            skip: placeholder([heads])?,
            norm: Norm::new(width, settings.norm_eps)?,
            out_proj: linear(width, hidden_size, flag("use_bias")?)?,
            heads,
            head_dim,
            groups,
            state_size,
            min_step,
            max_step,
        })
    }

    /// The file's `time_step_limit`, with the greatest `f32` in place of infinity.
    pub fn step_limits(fields: Fields) -> Result<[f64; 2]> {
        let most = f64::from(f32::MAX);
        let Some(limits) = fields.get("time_step_limit") else { return Ok([0.0, most]) };
        let number = |limit: &Value| match limit["__float__"] == "Infinity" {
            true => Some(most),
            false => limit.as_f64().map(|limit| limit.min(most)),
        };
        let numbers = limits.as_array().map(|list| list.iter().map(number).collect::<Vec<_>>());
        match numbers.as_deref() {
            Some(&[Some(low), Some(high)]) if (0.0..=high).contains(&low) => Ok([low, high]),
            _ => Err(error!(
                InvalidFile,
                "\"time_step_limit\" must be two numbers from zero up, the lesser first"
            )),
        }
    }

    /// A rounding error in a rate of decay would compound over the positions.
    pub fn stays_f32(path: &str) -> bool {
        [".A_log", ".dt_bias", ".D"].iter().any(|end| path.ends_with(end))
    }

    pub fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let (width, keyed) = (self.heads * self.head_dim, self.groups * self.state_size);
        let projected = self.in_proj.forward(x)?.split_at([width, 2 * (width + keyed)], -1)?;
        let steps = nn::softplus(&(&projected[2] + &self.dt_bias)?)?;
        let steps = pass.mask_padding(&steps.clip(self.min_step, self.max_step)?)?;
        let rates = (self.a_log.exp()? * -1.0)?;
        let scanned = pass.recur(|before, pass| {
            let (inputs, state) = before.as_ref().map(|[inputs, state]| (inputs, state)).unzip();
            let (mixed, inputs) = self.conv1d.forward(&projected[1], inputs, pass)?;
            let mixed = nn::silu(&mixed.astype(Dtype::Float32)?)?;
            let parts = mixed.split_at([width, width + keyed], -1)?;
            let values = split_heads(&parts[0], self.head_dim)?;
            let [b, c] = [&parts[1], &parts[2]].map(|part| split_heads(part, self.state_size));
            let (y, state) = nn::selective_scan(&values, &steps, &rates, &b?, &c?, state)?;
            Ok(((y + values * self.skip.expand_dims(-1)?)?, [inputs, state]))
        })?;
        let gated = nn::swiglu(&projected[0].astype(Dtype::Float32)?, &scanned.flatten(2, 3)?)?;
        let groups = split_heads(&gated, width / self.groups)?;
        let normed = fast::rms_norm(&groups, None, self.norm.rms.eps())?.flatten(2, 3)?;
        self.out_proj.forward(&(normed * self.norm.rms.weight())?.astype(x.dtype())?)
    }
}
