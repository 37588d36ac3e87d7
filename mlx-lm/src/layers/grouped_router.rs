//! The router of "DeepSeek-V3 Technical Report" (DeepSeek-AI, 2024).

use mlx_rs::nn::Linear;
use mlx_rs::prelude::*;

use super::{linear, placeholder, top_k};
use crate::error::ensure;
use crate::fields::Fields;

/// Gives each expert a sigmoid score, and chooses among those in the best few groups.
#[derive(Clone, Debug, Tree)]
pub(crate) struct GroupedRouter {
    #[tree(flatten)]
    linear: Linear,
    /// It evens out the load: it sways the choice, but not the weights.
    e_score_correction_bias: Array,
    groups: i32,
    top_groups: i32,
    top_k: i32,
    /// Whether the chosen experts' weights add up to one, before they are scaled.
    normalizes: bool,
    scale: f64,
}

impl GroupedRouter {
    /// One that chooses `top_k` of `count` experts.
    pub fn new(fields: Fields, hidden_size: i32, count: i32, top_k: i32) -> Result<Self> {
        for (key, implemented) in [("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")] {
            if fields.text(key)?.is_some_and(|asked| asked != implemented) {
                return Err(fields.unsupported(key));
            }
        }
        let groups = fields.integer("n_group", 1, count)?.unwrap_or(1);
        let top_groups = fields.integer("topk_group", 1, groups)?.unwrap_or(groups);
        let size = count / groups;
        ensure!(
            count % groups == 0 && (size >= 2 || top_groups == groups),
            InvalidFile,
            "\"n_group\" ({groups}) does not split {count} experts into equal groups of two or more"
        );
        ensure!(
            top_k <= top_groups * size,
            InvalidFile,
            "\"topk_group\" ({top_groups}) leaves fewer experts than the {top_k} that a token uses"
        );
        Ok(Self {
            linear: linear(hidden_size, count, false)?,
            e_score_correction_bias: placeholder([count])?,
            groups,
            top_groups,
            top_k,
            normalizes: fields.flag("norm_topk_prob")?.unwrap_or(false),
            scale: fields.positive("routed_scaling_factor")?.unwrap_or(1.0),
        })
    }

    /// The chosen experts and their weights, both `[rows, count, top_k]`.
    pub fn forward(&self, x: &Array) -> Result<(Array, Array)> {
        let scores = self.linear.forward(&x.astype(Dtype::Float32)?)?.sigmoid()?;
        let biased = (&scores + &self.e_score_correction_bias)?.stop_gradient()?;
        let chosen = top_k(&self.in_best_groups(biased)?, self.top_k)?;
        let mut weights = scores.take_along_axis(&chosen, -1)?;
        if self.normalizes {
            // Every sigmoid may have underflowed.
            weights = (&weights / (weights.sum(keepdims(-1))? + 1e-20))?;
        }
        Ok((chosen, (weights * self.scale)?))
    }

    /// Rules out the experts of the other groups. A group is as good as its best two together.
    fn in_best_groups(&self, scores: Array) -> Result<Array> {
        if self.top_groups == self.groups {
            return Ok(scores);
        }
        let grouped = scores.unflatten(-1, [self.groups, -1])?;
        let merits = grouped.take_along_axis(&top_k(&grouped, 2)?, -1)?.sum(-1)?;
        let best = top_k(&merits, self.top_groups)?.expand_dims(-2)?;
        let numbers = ops::arange(0, self.groups, 1, best.dtype())?.expand_dims(-1)?;
        let is_kept = best.equal(&numbers)?.any(keepdims(-1))?;
        ops::select(&is_kept, grouped, f32::NEG_INFINITY)?.flatten(-2, -1)
    }
}
