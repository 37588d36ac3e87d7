use anyhow::{Context, Result};
use mlx_rs::nn::{Linear, lora};
use mlx_rs::prelude::*;
use mlx_rs::tree;
use serde_json::{Value, json};

use super::decoding::model;
use super::interpreter::product;
use super::{Samples, check, has_kernels};
use crate::fused::batch::Products;
use crate::fused::products::Recipe;
use crate::fused::{FusedBatch, FusedStep, steps};
use crate::layers::Joined;
use crate::model::Model;

/// The recipes' `[qkv, gate and up]` that have a group, for each layer.
fn joined_recipes(model: &Model) -> Result<Vec<[bool; 2]>> {
    let steps = steps(model).context("the model has no steps")?;
    let is_joined = |recipe| Ok::<_, Error>(Products::new(recipe, model)?.matrices.len() == 1);
    let layers = steps.products.as_chunks().0.iter();
    layers.map(|[qkv, _, gated, _]| Ok([is_joined(qkv)?, is_joined(gated)?])).collect()
}

/// Checks each product of `model` against the separate layers of `original`.
fn compare_products(model: &Model, original: &Model) -> Result<()> {
    let [own, plain] = [model, original].map(|model| steps(model).context("there are no steps"));
    let mut samples = Samples::new(Dtype::Float32);
    for (index, (own, plain)) in own?.products.iter().zip(&plain?.products).enumerate() {
        let [rows, columns] = own.parts().1[0].weight.shape()[..] else { unreachable!() };
        let (x, residual) = (samples.normal(&[3, columns], 1.0)?, samples.normal(&[3, rows], 1.0)?);
        let has_residual = matches!(own, Recipe::Residual(_));
        let mut actual = Products::new(own, model)?.apply(&x, has_residual.then_some(&residual))?;
        if matches!(own, Recipe::Swiglu(..)) {
            actual = nn::swiglu(&actual.get((.., ..rows))?, &actual.get((.., rows..))?)?;
        }
        check(&format!("product {index}"), &actual, &product(plain, &x, &residual)?, 2.0)?;
    }
    Ok(())
}

#[test]
fn joined_layers_keep_their_values_and_give_the_same_products() -> Result<()> {
    let biases = json!({"model_type": "llama", "attention_bias": true, "mlp_bias": true});
    let quantization = json!({
        "group_size": 64, "bits": 4, "model.layers.1.mlp.up_proj": {"group_size": 64, "bits": 8},
    });
    let mixed = json!({"model_type": "qwen2", "quantization": quantization});
    Device::cpu().scope(|| {
        for (settings, is_last_joined) in [(biases, true), (mixed, false)] {
            let original = model(settings)?;
            let mut joined = original.clone();
            joined.join_projections()?;
            assert_eq!(joined_recipes(&original)?, [[false; 2]; 2]);
            assert_eq!(joined_recipes(&joined)?, [[true; 2], [true, is_last_joined]]);
            for ((path, new), old) in tree::flatten(&joined).iter().zip(tree::leaves(&original)) {
                assert_eq!(
                    (new.shape(), new.to_bytes()?),
                    (old.shape(), old.to_bytes()?),
                    "{path}"
                );
            }
            compare_products(&original, &original)?;
            compare_products(&joined, &original)?;
        }
        Ok(())
    })
}

#[test]
fn a_replaced_weight_ends_its_group_and_no_other() -> Result<()> {
    Device::cpu().scope(|| {
        let mut model = model(json!({"model_type": "llama"}))?;
        model.join_projections()?;
        let untouched = model.clone();
        tree::for_each_mut(&mut model, |mut leaf| {
            if leaf.path() == "model.layers.1.self_attn.k_proj.weight" {
                leaf.set((leaf.array() * 2)?);
            }
            Ok(())
        })?;
        assert_eq!(joined_recipes(&model)?, [[true; 2], [false, true]]);
        assert_eq!((model.joined.len(), untouched.joined.len()), (3, 4));
        compare_products(&model, &model)
    })
}

#[test]
fn layers_that_one_product_cannot_serve_stay_apart() -> Result<()> {
    let can_join = |other: &mut Linear| -> Result<bool> {
        Ok(Joined::new(&mut [&mut Linear::new(64, 64, ())?, other])?.is_some())
    };
    let mut adapted = Linear::new(64, 64, ())?;
    assert!(can_join(&mut adapted)?);
    lora::attach(&mut adapted, |_| true, ())?;
    let narrow = tree::map(&Linear::new(64, 128, ())?, |leaf| leaf.astype(Dtype::Float16))?;
    let unbiased = Linear::new(64, 64, nn::LinearOptions::new().bias(false))?;
    // A bias of 63 floats would leave the next one out of line.
    let (misaligned, wider) = (Linear::new(64, 63, ())?, Linear::new(128, 64, ())?);
    for (index, mut other) in [adapted, narrow, unbiased, misaligned, wider].into_iter().enumerate()
    {
        assert!(!can_join(&mut other)?, "layer {index}");
    }
    Ok(())
}

fn matches_the_plain_decoder(settings: Value, padding: &[i32]) -> Result<()> {
    if !has_kernels() {
        return Ok(());
    }
    let model = model(settings)?;
    assert_eq!(joined_recipes(&model)?, [[true; 2]; 2]);
    let tokens = |position: u32| Array::from_slice(&[position, 37, 300 - position], [3, 1]);
    let start = || -> Result<_> {
        let mut cache = model.new_cache();
        cache.padding = padding.to_vec();
        for position in 0..5 {
            model.next_logits(&tokens(position)?, &mut cache)?.eval()?;
        }
        Ok(cache)
    };
    let (mut step, mut cache, mut plain_cache) = (FusedStep::new(&model), start()?, start()?);
    // The buffers are replaced on the way.
    for position in 5..270 {
        let actual =
            step.next_logits(&tokens(position)?, &mut cache)?.context("the model is refused")?;
        let expected = model.next_logits(&tokens(position)?, &mut plain_cache)?;
        check(&format!("the logits at {position}"), &actual, &expected, 20.0)?;
    }
    Ok(())
}

#[test]
fn llama_with_every_bias() -> Result<()> {
    let settings = json!({"model_type": "llama", "attention_bias": true, "mlp_bias": true});
    matches_the_plain_decoder(settings, &[])
}

#[test]
fn mistral_with_a_short_window_and_padding() -> Result<()> {
    matches_the_plain_decoder(json!({"model_type": "mistral", "sliding_window": 9}), &[0, 4, 1])
}

#[test]
fn quantized_qwen3() -> Result<()> {
    let quantization = json!({"group_size": 64, "bits": 4});
    matches_the_plain_decoder(json!({"model_type": "qwen3", "quantization": quantization}), &[])
}

#[test]
fn a_weight_of_another_type_needs_the_plain_decoder() -> Result<()> {
    if !has_kernels() {
        return Ok(());
    }
    let mut model = model(json!({"model_type": "llama"}))?;
    assert!(FusedBatch::new(&model)?.is_some());
    tree::for_each_mut(&mut model, |mut leaf| {
        if !leaf.path().ends_with("0.mlp.down_proj.weight") {
            leaf.set(leaf.array().astype(Dtype::Bfloat16)?);
        }
        Ok(())
    })?;
    assert!(FusedBatch::new(&model)?.is_none());
    Ok(())
}
