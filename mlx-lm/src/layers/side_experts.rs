//! Gemma 4's experts, which run beside a block's dense feed-forward layer.

use mlx_rs::fast;
use mlx_rs::nn::Linear;
use mlx_rs::prelude::*;

use super::{Experts, Norm, Settings, linear, placeholder, top_k};

#[derive(Clone, Debug, Tree)]
pub(crate) struct SideExperts {
    router: Router,
    #[tree(rename = "experts.switch_glu")]
    experts: Experts,
    #[tree(rename = "post_feedforward_layernorm_1")]
    dense_norm: Norm,
    #[tree(rename = "pre_feedforward_layernorm_2")]
    input_norm: Norm,
    #[tree(rename = "post_feedforward_layernorm_2")]
    output_norm: Norm,
}

impl SideExperts {
    pub fn new(settings: &Settings, count: i32, top_k: i32, width: i32) -> Result<Self> {
        let Settings { hidden_size, activation, norm_eps, .. } = *settings;
        Ok(Self {
            router: Router {
                proj: linear(hidden_size, count, false)?,
                scale: placeholder([hidden_size])?,
                per_expert_scale: placeholder([count])?,
                eps: norm_eps as f32,
                top_k,
            },
            experts: Experts::new(count, hidden_size, width, activation)?,
            dense_norm: settings.norm(hidden_size)?,
            input_norm: settings.norm(hidden_size)?,
            output_norm: settings.norm(hidden_size)?,
        })
    }

    /// Adds the experts' output to `dense`, that of the dense layer. `x` has had no norm.
    pub fn forward(&self, x: &Array, dense: &Array) -> Result<Array> {
        let (chosen, weights) = self.router.forward(x)?;
        let mixed = self.experts.forward(&self.input_norm.forward(x)?, &chosen, &weights)?;
        self.dense_norm.forward(dense)? + self.output_norm.forward(&mixed)
    }
}

#[derive(Clone, Debug, Tree)]
struct Router {
    proj: Linear,
    scale: Array,
    per_expert_scale: Array,
    eps: f32,
    top_k: i32,
}

impl Router {
    /// The chosen experts and their weights.
    fn forward(&self, x: &Array) -> Result<(Array, Array)> {
        let shrink = f64::from(x.dim(-1)?).sqrt().recip();
        let normed = (fast::rms_norm(x, &self.scale, self.eps)? * shrink)?;
        let scores = self.proj.forward(&normed)?.astype(Dtype::Float32)?;
        let chosen = top_k(&scores, self.top_k)?;
        let chances = scores.take_along_axis(&chosen, -1)?.softmax(-1)?;
        let weights = (chances * self.per_expert_scale.take(&chosen, 0))?;
        Ok((chosen, weights))
    }
}
