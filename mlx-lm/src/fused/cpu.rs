//! One row's step on the CPU, where each block is a single node.

use mlx_rs::DeviceKind;
use mlx_rs::cpu::{self, DecoderBlock, Kernels};
use mlx_rs::nn::{Activation, RmsNorm, Weight};
use mlx_rs::ops::QuantizationMode;
use mlx_rs::prelude::*;

use super::past::{Past, extend};
use crate::cache::Cache;
use crate::layers::recipe::{
    AttentionRecipe, BlockRecipe, FeedForwardRecipe, Gated, Matrix, MixerRecipe,
};
use crate::model::Model;
use crate::models;

pub(super) struct CpuPlan {
    blocks: Vec<DecoderBlock>,
}

impl CpuPlan {
    /// `None` for a model or device that the kernel does not serve.
    pub(super) fn new(model: &Model) -> Result<Option<Self>> {
        let is_served =
            Device::current().kind() == DeviceKind::Cpu && cpu::kernels() != Kernels::Stock;
        let Some(recipe) = models::recipe(&*model.decoder).filter(|_| is_served) else {
            return Ok(None);
        };
        let parameters = recipe.blocks.into_iter().map(parameters);
        let Some(parameters) = parameters.collect::<Result<Option<Vec<_>>>>()? else {
            return Ok(None);
        };
        eval(&parameters)?;
        // The kernel refuses parameters of mixed types, and those that are not row-major.
        let blocks = parameters.iter().map(|each| DecoderBlock::new(each).ok());
        Ok(blocks.collect::<Option<_>>().map(|blocks| Self { blocks }))
    }

    /// The output of the last block for `token`, which has shape `[1]`.
    pub(super) fn hidden(&self, model: &Model, token: &Array, cache: &mut Cache) -> Result<Array> {
        let mut x = model.decoder.embed(token)?.astype(model.dtype())?;
        for (block, (slot, memory)) in
            self.blocks.iter().zip(cache.slots.iter_mut().enumerate().zip(&*model.memory))
        {
            x = extend(slot, *memory, cache.len, |past| {
                let Past { keys, values, stored, recent, hidden, position } = *past;
                let places = Array::from_slice(&[stored, hidden, position], [3])?;
                block.apply([&places, &x, keys, values].into_iter().chain(recent))
            })?;
        }
        Ok(x)
    }
}

/// The list that [`DecoderBlock::new`] takes, if the block is like Llama's.
fn parameters(block: BlockRecipe<'_>) -> Result<Option<Vec<Array>>> {
    let BlockRecipe {
        input_norms: [first_norm, second_norm],
        mixer:
            MixerRecipe::Attention(AttentionRecipe {
                qkv,
                output,
                norms: [query_norm, key_norm],
                rope: Some(rope),
                head_dim,
                scale,
                softcap: None,
                is_gated: false,
                turning_gain: 1.0,
            }),
        feed_forward:
            FeedForwardRecipe::Dense(Gated { gate, up, down, activation: Activation::Silu }),
        output_norms: None,
    } = block
    else {
        return Ok(None);
    };
    let norms = [Some(first_norm), query_norm, key_norm, Some(second_norm)];
    if norms.iter().flatten().any(|norm| norm.is_zero_centered) {
        return Ok(None);
    }
    let norms = norms.map(|norm| norm.map(|norm| &norm.rms));
    let sizes = [head_dim, rope.dims(), rope.is_traditional().into()];
    let epsilons = norms.map(|norm| norm.map_or(0.0, RmsNorm::eps));
    let numbers = [&epsilons[..], &[scale, rope.base(), rope.scale()]].concat();

    let mut arrays = Vec::from(norms.map(|norm| norm.map(RmsNorm::weight)));
    arrays.push(rope.freqs());
    let [query, key, value] = qkv.map(Matrix::of_plain);
    for Matrix { weight, bias } in [query, key, value, output, gate, up, down] {
        arrays.extend(match weight {
            Weight::Dense(weight) => [Some(weight), None, None, bias],
            Weight::Quantized(it) if it.quantization().mode() == QuantizationMode::Affine => {
                [Some(it.packed()), Some(it.scales()), it.biases(), bias]
            }
            _ => return Ok(None),
        });
    }
    let absent = Array::from_bytes(&[], [0], Dtype::Float32)?;
    let settings = [Array::from_slice(&sizes, [3])?, Array::from_slice(&numbers, [7])?];
    let arrays = arrays.into_iter().map(|array| array.unwrap_or(&absent).clone());
    Ok(Some(settings.into_iter().chain(arrays).collect()))
}
