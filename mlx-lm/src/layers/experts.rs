//! Mixtures of gated feed-forward layers.

use mlx_rs::io::Weights;
use mlx_rs::nn::{Activation, SwitchLinear};
use mlx_rs::prelude::*;

use super::placeholder;
use crate::config::MAX_HEADS;
use crate::error::ensure;
use crate::fields::Fields;

/// The experts' weights, each stacked on a first axis, under the names that mlx-lm gives them.
#[derive(Clone, Debug, Tree)]
pub(crate) struct Experts {
    pub gate_proj: SwitchLinear,
    pub up_proj: SwitchLinear,
    pub down_proj: SwitchLinear,
    pub activation: Activation,
}

impl Experts {
    /// Reads how many experts there are, under `key`, and how many each token uses.
    pub fn counts(fields: Fields, key: &str, chosen_key: &str) -> Result<(i32, i32)> {
        let count = fields.size(key, MAX_HEADS)?;
        Ok((count, fields.size(chosen_key, count)?))
    }

    pub fn new(count: i32, hidden_size: i32, width: i32, activation: Activation) -> Result<Self> {
        let stack =
            |input, output| SwitchLinear::from_parts(placeholder([count, output, input])?, None);
        Ok(Self {
            gate_proj: stack(hidden_size, width)?,
            up_proj: stack(hidden_size, width)?,
            down_proj: stack(width, hidden_size)?,
            activation,
        })
    }

    /// The sum of the `chosen` experts' outputs times their `weights`, both `[rows, count, k]`.
    pub fn forward(&self, x: &Array, chosen: &Array, weights: &Array) -> Result<Array> {
        let x = x.expand_dims(-2)?;
        let (gate, up) = (self.gate_proj.forward(&x, chosen)?, self.up_proj.forward(&x, chosen)?);
        let outputs = self.down_proj.forward(&(self.activation.forward(&gate)? * up)?, chosen)?;
        (&outputs * weights.astype(outputs.dtype())?.expand_dims(-1))?.sum(-2)
    }
}

/// The indices of the `k` greatest scores on the last axis, in no order.
pub(crate) fn top_k(scores: &Array, k: i32) -> Result<Array> {
    let first = scores.dim(-1)? - k;
    scores.stop_gradient()?.argpartition(first, -1)?.get((mlx_rs::index::Ellipsis, first..))
}

/// Gives a checkpoint's experts the names and shapes of [`Experts`], from either way of storing them.
///
/// `from` is the step that holds them, such as `mlp.experts`, and `to` is that of the [`Experts`].
/// Single experts are `from.N.NAME.weight`, and `names` pairs each NAME with its new one. Stacked
/// ones are `from.gate_up_proj`, with the gate first, and `from.down_proj`.
pub(crate) fn stack_experts(
    tensors: &mut Weights,
    [from, to]: [&str; 2],
    names: &[(&str, &str)],
) -> Result<()> {
    let marker = format!(".{from}.");
    let stored: Vec<_> = tensors.keys().filter(|name| name.contains(&marker)).cloned().collect();
    for name in stored {
        let Some((block, rest)) = name.split_once(&marker) else { continue };
        let target = |layer: &str, part: &str| format!("{block}.{to}.{layer}.{part}");
        match rest.split('.').collect::<Vec<_>>()[..] {
            ["0", layer, part] => {
                let Some((_, layer_to)) = names.iter().find(|(own, _)| *own == layer) else {
                    continue;
                };
                let of_expert = |expert: usize| format!("{block}{marker}{expert}.{layer}.{part}");
                let each: Vec<_> = (0..).map_while(|n| tensors.remove(&of_expert(n))).collect();
                let stacked = ops::stack(each, 0).map_err(|error| error.context(&name))?;
                tensors.insert(target(layer_to, part), stacked);
            }
            [layer @ ("up_proj" | "down_proj")] => {
                let Some(stacked) = tensors.remove(&name) else { continue };
                let renamed = names.iter().find(|(own, _)| *own == layer);
                tensors.insert(target(renamed.map_or(layer, |(_, to)| to), "weight"), stacked);
            }
            ["gate_up_proj"] => {
                let Some(joined) = tensors.remove(&name) else { continue };
                let shape = joined.shape();
                let fits = matches!(shape, [_, rows, _] if rows % 2 == 0);
                ensure!(fits, InvalidFile, "{name} is {shape:?}, not [experts, 2 × width, hidden]");
                let layers = ["gate_proj", "up_proj"].map(|layer| target(layer, "weight"));
                tensors.extend(layers.into_iter().zip(joined.split(2, 1)?));
            }
            _ => {}
        }
    }
    Ok(())
}
