//! The list of steps that the kernels are built from, computed with plain operations. It needs no
//! GPU, so a feature that the list leaves out fails here.

use anyhow::{Context, Result};
use mlx_rs::nn::RmsNorm;
use mlx_rs::prelude::*;
use serde_json::json;

use super::check;
use super::decoding::model;
use crate::cache::{Memory, first_visible};
use crate::fused::heads::Settings;
use crate::fused::products::{Matrix, Recipe};
use crate::fused::steps;
use crate::model::Model;
use crate::models::FAMILIES;

pub(super) fn product(recipe: &Recipe, x: &Array, residual: &Array) -> mlx_rs::Result<Array> {
    let apply = |Matrix { weight, bias }: &Matrix, x: &Array| match bias {
        Some(bias) => weight.project(x)? + *bias,
        None => weight.project(x),
    };
    match recipe {
        Recipe::Normed(norm, matrices) => {
            let parts = matrices.iter().map(|matrix| apply(matrix, &norm.forward(x)?));
            ops::concatenate(parts.collect::<mlx_rs::Result<Vec<_>>>()?, -1)
        }
        Recipe::Swiglu(norm, [gate, up]) => {
            let x = norm.forward(x)?;
            nn::swiglu(&apply(gate, &x)?, &apply(up, &x)?)
        }
        Recipe::Residual(matrix) => residual + apply(matrix, x),
    }
}

/// Attention for the newest of the positions whose projections are `qkv`, `[positions, width]`.
fn attend(settings: Settings, qkv: &Array, memory: Memory) -> mlx_rs::Result<Array> {
    let Settings { heads, kv_heads, head_dim, scale, rope, query_norm, key_norm } = settings;
    let all = qkv.unflatten(-1, [-1, head_dim])?.swapaxes(0, 1)?.expand_dims(0)?;
    let [q, k, v] = &all.split_at([heads, heads + kv_heads], 1)?[..] else { unreachable!() };
    let rotated = |x: &Array, norm: Option<&RmsNorm>| {
        rope.apply(&norm.map_or(Ok(x.clone()), |norm| norm.forward(x))?, 0)
    };
    let window = if let Memory::Window(window) = memory { Some(window) } else { None };
    let first = first_visible(qkv.dim(0)? - 1, window);
    let (keys, values) = (rotated(k, key_norm)?.get((.., .., first..))?, v.get((.., .., first..))?);
    let query = rotated(q, query_norm)?.get((.., .., -1..))?;
    fast::scaled_dot_product_attention(&query, &keys, &values, scale, Mask::None)?.reshape([1, -1])
}

fn compare_with_the_decoder(model: &Model) -> Result<()> {
    let steps = steps(model).context("the model has no steps")?;
    let (layers, head) = steps.products.as_chunks();
    let (mut cache, mut past) = (model.new_cache(), vec![Vec::new(); layers.len()]);
    for position in 0..8u32 {
        let token = Array::from_slice(&[position * 37], [1, 1])?;
        let mut x = model.decoder.embed(&token.reshape([1])?)?;
        for (index, [qkv, output, gated, down]) in layers.iter().enumerate() {
            past[index].push(product(qkv, &x, &x)?);
            let all = ops::concatenate(&past[index], 0)?;
            x = product(output, &attend(steps.attention[index], &all, model.memory[index])?, &x)?;
            x = product(down, &product(gated, &x, &x)?, &x)?;
        }
        let expected = model.next_logits(&token, &mut cache)?;
        check(&format!("the logits at {position}"), &product(&head[0], &x, &x)?, &expected, 5.0)?;
    }
    Ok(())
}

#[test]
fn the_steps_of_every_family_that_has_them_compute_what_its_decoder_does() -> Result<()> {
    let window = json!({
        "sliding_window": 3, "use_sliding_window": true,
        "layer_types": ["sliding_attention", "full_attention"],
    });
    let rope = json!({ "rope_scaling": { "type": "yarn", "factor": 4 }, "rope_traditional": true });
    let biases = json!({ "attention_bias": true, "mlp_bias": true, "tie_word_embeddings": true });
    let caps = json!({ "final_logit_softcapping": 2.0 });
    let mut fused = Vec::new();
    for (architecture, _) in FAMILIES {
        for mut settings in [window.clone(), rope.clone(), biases.clone(), caps.clone()] {
            settings["model_type"] = architecture.name().into();
            // A family that needs more settings has blocks of its own, which have no steps.
            let model = Device::cpu().scope(|| model(settings.clone()));
            if let Some(model) = model.ok().filter(|model| steps(model).is_some()) {
                let compared = Device::cpu().scope(|| compare_with_the_decoder(&model));
                compared.with_context(|| settings.to_string())?;
                fused.push(architecture.name());
            }
        }
    }
    assert_eq!(fused[..12], ["llama", "mistral", "qwen2", "qwen3"].map(|name| [name; 3]).concat());
    Ok(())
}
