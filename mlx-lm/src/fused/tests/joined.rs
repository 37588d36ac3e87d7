use anyhow::Result;
use mlx_rs::nn::{Linear, lora};
use mlx_rs::prelude::*;
use mlx_rs::tree;
use serde_json::json;

use super::models::model;
use crate::fused::CudaPlan;
use crate::layers::join;
use crate::model::Model;

/// How many products each block takes for its queries, keys and values.
fn products(model: &Model) -> Vec<usize> {
    CudaPlan::for_any_device(model).expect("the kernels serve it").qkv_products()
}

#[test]
fn joined_layers_keep_their_values() -> Result<()> {
    let biases = json!({"model_type": "llama", "attention_bias": true, "mlp_bias": true});
    let quantization = json!({
        "group_size": 64, "bits": 4, "model.layers.1.self_attn.v_proj": {"group_size": 64, "bits": 8},
    });
    let mixed = json!({"model_type": "qwen2", "quantization": quantization});
    Device::cpu().scope(|| {
        for (settings, last) in [(biases, 1), (mixed, 3)] {
            let original = model(settings)?;
            let mut joined = original.clone();
            joined.join_projections()?;
            assert_eq!(products(&original), [3, 3]);
            assert_eq!(products(&joined), [1, last]);
            for ((path, new), old) in tree::flatten(&joined).iter().zip(tree::leaves(&original)) {
                assert_eq!(
                    (new.shape(), new.to_bytes()?),
                    (old.shape(), old.to_bytes()?),
                    "{path}"
                );
            }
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
        assert_eq!(products(&model), [1, 3]);
        assert_eq!(
            [&model, &untouched].map(|it| it.factors.as_ref().map(|all| all.len())),
            [Some(7), Some(8)]
        );
        Ok(())
    })
}

#[test]
fn layers_that_one_product_cannot_serve_stay_apart() -> Result<()> {
    let can_join = |other: &mut Linear| -> Result<bool> {
        Ok(join(&mut [&mut Linear::new(64, 64, ())?, other])?.is_some())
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
