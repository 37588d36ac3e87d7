//! The recipe that the kernels are built from, computed with plain operations. It needs no GPU, so a
//! feature that the recipe leaves out fails here.

use anyhow::Context;
use mlx_rs::nn::{AttentionOptions, expert_matmul};
use mlx_rs::prelude::*;
use serde_json::{Value, json};

use super::check;
use super::models::{VOCABULARY, for_each_model, model};
use crate::cache::Memory;
use crate::fused::CudaPlan;
use crate::layers::recipe::{
    AttentionRecipe, BlockRecipe, DeltaRecipe, FeedForwardRecipe, Gated, Matrix, MixerRecipe,
    MixtureRecipe, Recipe,
};
use crate::layers::{Norm, merge_heads, split_heads, top_k};
use crate::models::{FAMILIES, recipe};

const COUNT: i32 = 50;

fn product(Matrix { weight, bias }: Matrix<'_>, x: &Array) -> Result<Array> {
    bias.into_iter().try_fold(weight.project(x)?, |sum, bias| sum + bias)
}

fn normed(norm: Option<&Norm>, x: Array) -> Result<Array> {
    norm.map_or(Ok(x.clone()), |norm| norm.forward(&x))
}

fn attention(recipe: AttentionRecipe<'_>, x: &Array, memory: Memory) -> Result<Array> {
    let AttentionRecipe {
        qkv,
        output,
        norms,
        rope,
        head_dim,
        scale,
        softcap,
        is_gated,
        turning_gain,
    } = recipe;
    let [q, k, v] = qkv.map(|layer| split_heads(&layer.forward(x)?, head_dim));
    let (mut q, mut gates) = (q?, None);
    if is_gated {
        let pairs = q.unflatten(2, [-1, 2])?;
        (q, gates) =
            (pairs.get((.., .., .., 0))?, Some(pairs.get((.., .., .., 1))?.flatten(2, 3)?));
    }
    let rotated = |heads, norm| {
        let heads = normed(norm, heads)?.swapaxes(1, 2)?;
        rope.map_or(Ok(heads.clone()), |rope| rope.apply(&heads, 0))
    };
    let gain =
        |feature| if rope.is_some_and(|rope| feature < rope.dims()) { turning_gain } else { 1.0 };
    let q = (rotated(q, norms[0])?
        * Array::from_slice(&Vec::from_iter((0..head_dim).map(gain)), [head_dim])?)?;
    let window = if let Memory::Window(window) = memory { window } else { COUNT };
    let sees = |at| (0..window).contains(&(at / COUNT - at % COUNT));
    let mask = Array::from_slice(&Vec::from_iter((0..COUNT * COUNT).map(sees)), [COUNT, COUNT])?;
    let options = softcap
        .into_iter()
        .fold(AttentionOptions::new().mask(Mask::Array(&mask)), |all, cap| all.softcap(cap));
    let attended = merge_heads(&nn::attention(
        &q,
        &rotated(k?, norms[1])?,
        &v?.swapaxes(1, 2)?,
        scale,
        options,
    )?)?;
    product(output, &gates.into_iter().try_fold(attended, |all, gates| all * gates.sigmoid())?)
}

fn delta_net(recipe: DeltaRecipe<'_>, x: &Array) -> Result<Array> {
    let DeltaRecipe {
        inputs,
        taps,
        dt_bias,
        a_log,
        norm,
        output,
        key_heads,
        key_dim,
        value_dim,
        length_eps,
    } = recipe;
    let [qkv, gates, writes, forgets] = inputs.map(|matrix| product(matrix, x));
    let mixed = nn::silu(&nn::ssm_conv(&qkv?, &taps.squeeze(-1)?, None)?.0)?;
    let parts = mixed.split_at([key_heads * key_dim, 2 * key_heads * key_dim], -1)?;
    let unit = |part| {
        let heads = split_heads(part, key_dim)?;
        &heads / (heads.square()?.sum(keepdims(-1))? + f64::from(length_eps))?.sqrt()
    };
    let (q, k) = ((unit(&parts[0])? / f64::from(key_dim).sqrt())?, unit(&parts[1])?);
    let decay = ((nn::softplus(&(forgets? + dt_bias)?)? * a_log.exp())? * -1.0)?.exp()?;
    let v = split_heads(&parts[2], value_dim)?;
    let (y, _) = nn::gated_delta_rule(&q, &k, &v, &decay, &writes?.sigmoid()?, None)?;
    product(output, &nn::swiglu(&gates?, &norm.forward(&y)?.flatten(2, 3)?)?)
}

fn gated(
    recipe: Gated<'_>,
    x: &Array,
    apply: impl Fn(Matrix<'_>, &Array) -> Result<Array>,
) -> Result<Array> {
    let Gated { gate, up, down, activation } = recipe;
    apply(down, &(activation.forward(&apply(gate, x)?)? * apply(up, x))?)
}

fn mixture(recipe: MixtureRecipe<'_>, x: &Array) -> Result<Array> {
    let MixtureRecipe { router, experts, top_k: count, normalizes, shared } = recipe;
    let chances = product(router, x)?.softmax(-1)?;
    let chosen = top_k(&chances, count)?;
    let mut weights = chances.take_along_axis(&chosen, -1)?;
    if normalizes {
        weights = (&weights / weights.sum(keepdims(-1)))?;
    }
    let each =
        gated(experts, &x.expand_dims(-2)?, |matrix, x| expert_matmul(x, matrix.weight, &chosen))?;
    let sum = (each * weights.expand_dims(-1))?.sum(-2)?;
    let Some((expert, gate)) = shared else { return Ok(sum) };
    sum + gated(expert, x, product)? * product(gate, x)?.sigmoid()
}

fn logits(recipe: Recipe<'_>, memory: &[Memory], tokens: &Array) -> Result<Array> {
    let Recipe { embedding, embedding_scale, blocks, norm, head, logit_softcap } = recipe;
    let mut x = (embedding.weight.rows(tokens)? * embedding_scale.unwrap_or(1.0))?;
    for (BlockRecipe { input_norms, mixer, feed_forward, output_norms }, &memory) in
        blocks.into_iter().zip(memory)
    {
        let input = input_norms[0].forward(&x)?;
        let mixed = match mixer {
            MixerRecipe::Attention(recipe) => attention(recipe, &input, memory)?,
            MixerRecipe::DeltaNet(recipe) => delta_net(recipe, &input)?,
        };
        x = (x + normed(output_norms.map(|both| both[0]), mixed))?;
        let input = input_norms[1].forward(&x)?;
        let fed = match feed_forward {
            FeedForwardRecipe::Dense(recipe) => gated(recipe, &input, product)?,
            FeedForwardRecipe::Sparse(recipe) => mixture(recipe, &input)?,
        };
        x = (x + normed(output_norms.map(|both| both[1]), fed))?;
    }
    let logits = product(head, &norm.forward(&x)?)?;
    logit_softcap.into_iter().try_fold(logits, |logits, cap| (logits / cap)?.tanh()? * cap)
}

fn computes_what_the_decoder_does(settings: Value) -> anyhow::Result<()> {
    Device::cpu().scope(|| {
        let model = model(settings)?;
        assert!(CudaPlan::for_any_device(&model).is_some());
        let tokens = Vec::from_iter((0..COUNT as u32).map(|at| at * 37 % VOCABULARY));
        let tokens = Array::from_slice(&tokens, [1, COUNT])?;
        let recipe = recipe(&*model.decoder).context("there is no recipe")?;
        check(
            "the logits",
            &logits(recipe, &model.memory, &tokens)?,
            &model.forward(&tokens, None)?,
            10.0,
        )
    })
}

for_each_model!(computes_what_the_decoder_does);

#[test]
fn so_does_every_family_that_has_a_recipe_with_common_settings() -> anyhow::Result<()> {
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
            // A family that needs more settings has a test of its own.
            let model = Device::cpu().scope(|| model(settings.clone()));
            if model.is_ok_and(|model| recipe(&*model.decoder).is_some()) {
                computes_what_the_decoder_does(settings.clone())
                    .with_context(|| settings.to_string())?;
                fused.push(architecture.name());
            }
        }
    }
    assert_eq!(fused[..16], ["llama", "mistral", "qwen2", "qwen3"].map(|name| [name; 4]).concat());
    Ok(())
}
