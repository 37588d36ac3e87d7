//! Low-rank adaptation (Hu et al., 2021): fine-tuning by small corrections to frozen weights.
//!
//! An adapter lives inside its [`Linear`](super::Linear), [`Embedding`](super::Embedding) or
//! [`SwitchLinear`](super::SwitchLinear), dense or quantized, so a model needs no code for it. It
//! adds the `float32` parameters `lora_a` and `lora_b`, named and shaped as in mlx-lm, and the
//! layer's own paths stay as they were.
//!
//! ```
//! use mlx_rs::nn::lora::{self, LoraOptions};
//! use mlx_rs::nn::{self, MultiHeadAttention};
//!
//! let mut model = MultiHeadAttention::new(64, 4, ())?;
//! let is_chosen = |path: &str| ["query_proj", "value_proj"].contains(&path);
//! assert_eq!(lora::attach(&mut model, is_chosen, LoraOptions::new().rank(2))?, 2);
//! assert_eq!(nn::count_parameters(&model).trainable(), 2 * (64 * 2 + 2 * 64));
//! # Ok::<(), mlx_rs::Error>(())
//! ```

mod adapter;
mod file;

pub(super) use adapter::Adaptable;
use adapter::{Adapter, Kind};
pub use file::{LoadOptions, load, save};

use super::parameters::replace_nodes;
use crate::error::{Result, ensure};
use crate::options::options;
use crate::{Tree, tree};

options! {
    /// Options of [`attach`].
    pub struct LoraOptions {
        /// The inner size of the two factors. The default is 8.
        rank: i32 = 8,
        /// Multiplies the correction: PEFT's `lora_alpha / r`. The default is 20, as in mlx-lm.
        scale: f64 = 20.0,
        /// The probability of dropout on the way through the adapter. The default is 0.
        dropout: f64 = 0.0,
        /// Whether a [`SwitchLinear`](super::SwitchLinear) can be chosen too. Each of its experts
        /// then gets factors of its own. Off by default.
        experts: bool = false,
    }
}

options! {
    /// Options of [`fuse`].
    pub struct FuseOptions {
        /// Leaves a quantized layer dense. By default it is rounded to its format again, which
        /// loses the corrections that are smaller than a quantization step.
        dequantize: bool = false,
    }
}

/// Gives an adapter to each linear or embedding layer whose path `choose` accepts, freezes
/// everything but adapters, and returns how many it added. Layers of experts are offered to
/// `choose` only with [`LoraOptions::experts`].
///
/// It is an error, which changes nothing, if no layer is chosen or a chosen one has an adapter.
pub fn attach(
    model: &mut dyn Tree,
    mut choose: impl FnMut(&str) -> bool,
    options: impl Into<LoraOptions>,
) -> Result<usize> {
    let options = options.into();
    let LoraOptions { rank, scale, .. } = options;
    ensure!(rank > 0, "lora: the rank must be positive, not {rank}");
    ensure!(scale.is_finite(), "lora: the scale must be finite, not {scale}");
    install(model, &mut |path, layer| {
        let is_offered = options.experts || layer.kind != Kind::Experts;
        (is_offered && choose(path)).then(|| layer.fresh_adapter(&options)).transpose()
    })
}

/// Adds every adapter into its layer's weight and removes it, and returns how many there were.
///
/// The model then has its original paths and speed. What was frozen stays frozen.
pub fn fuse(model: &mut dyn Tree, options: impl Into<FuseOptions>) -> Result<usize> {
    let FuseOptions { dequantize } = options.into();
    replace_nodes(model, &mut |_, layer: &Adaptable| layer.fused(dequantize))
}

type Maker<'a> = dyn FnMut(&str, &Adaptable) -> Result<Option<Adapter>> + 'a;

fn install(model: &mut dyn Tree, make: &mut Maker<'_>) -> Result<usize> {
    let count = replace_nodes(model, &mut |path, layer: &Adaptable| {
        let Some(adapter) = make(path, layer)? else { return Ok(None) };
        ensure!(layer.adapter.is_none(), "the layer already has an adapter; fuse that one first");
        let mut adapted = layer.clone();
        adapted.adapter = Some(adapter);
        Ok(Some(adapted))
    })?;
    ensure!(
        count > 0,
        "lora: no linear or embedding layer was chosen, nor any experts with LoraOptions::experts"
    );
    super::freeze(model);
    tree::for_each_node_mut(model, |_, adapter: &mut Adapter| {
        super::unfreeze(adapter);
        Ok(())
    })?;
    Ok(count)
}
