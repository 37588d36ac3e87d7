use mlx_lm::lora::{self, Dataset, TrainOptions};
use mlx_lm::{Config, LoadOptions, Model, Source, quantize};
use mlx_rs::nn::SwitchLinear;
use mlx_rs::ops::{Quantization, QuantizationMode};
use mlx_rs::prelude::*;
use mlx_rs::{io::Weights, tree};
use serde_json::json;

use super::checks::{matches_pytorch, model};
use super::edits::assert_each_is_refused;
use crate::fixtures::{Copy, assert_verifies, load, path, tokenizer};
use crate::support::assert_error;

super::family_tests!("gpt_oss");

const PUBLISHED: &str = "families/gpt_oss-mxfp4";

/// The codes and scales of all nine stacks of experts, which must be in MXFP4.
fn packed_experts(model: &Model) -> Vec<(Vec<u32>, Vec<u8>)> {
    let mut stacks = Vec::new();
    tree::for_each_node(model, |path, experts: &SwitchLinear| {
        let weight = experts.weight().quantized().expect(path);
        assert_eq!(weight.quantization().mode(), QuantizationMode::Mxfp4, "{path}");
        stacks.push((weight.packed().to_vec().unwrap(), weight.scales().to_vec().unwrap()));
    });
    assert_eq!(stacks.len(), 9);
    stacks
}

#[test]
fn each_rounded_form_matches_pytorch_with_the_same_weights() -> Result<()> {
    let names = ["gpt_oss-mxfp4", "gpt_oss-mlx-mxfp4", "gpt_oss-mlx-affine"];
    names.into_iter().try_for_each(|name| matches_pytorch(name, name))
}

#[test]
fn the_default_rope_and_another_swiglu_match_pytorch() -> Result<()> {
    let folder = Copy::of("families/gpt_oss").edit_json("config.json", |config| {
        for key in ["rope_parameters", "layer_types", "attention_bias", "rms_norm_eps"] {
            config.as_object_mut().unwrap().remove(key).unwrap();
        }
        (config["swiglu_limit"], config["swiglu_alpha"]) = (json!(3.0), json!(1.2));
    });
    assert_verifies(&load(folder)?, "families/gpt_oss-other-settings");
    Ok(())
}

#[test]
fn published_experts_stay_packed_in_a_quantized_folder() -> Result<()> {
    let (source, folder) = (Source::open(path(PUBLISHED))?, tempfile::tempdir()?);
    let published = Model::load(&source, ())?;
    quantize(&source, &folder, Quantization::affine(32, 8)?, ())?;
    let saved = Model::load(&Source::open(&folder)?, LoadOptions::new())?;
    assert_eq!(packed_experts(&saved), packed_experts(&published));
    assert_eq!([published.dtype(), saved.dtype()], [Dtype::Bfloat16; 2]);

    let weights = Weights::from_iter(tree::flatten(&saved));
    let dtype = |layer| weights[&format!("model.layers.0.{layer}.weight")].dtype();
    assert_eq!(["mlp.router", "self_attn.q_proj"].map(dtype), [Dtype::Bfloat16, Dtype::Uint32]);
    Ok(())
}

#[test]
fn published_experts_stay_packed_while_they_are_fine_tuned() -> Result<()> {
    let mut tuned = Model::load(&Source::open(path(PUBLISHED))?, ())?;
    let data = Dataset::parse(r#"{"text": "The ships arrived."}"#, &tokenizer("llama3"))?;
    let options = TrainOptions::new().steps(6).learning_rate(1e-3);
    let losses = lora::train(&mut tuned, &data, options)?.collect::<Result<Vec<_>>>()?;
    assert!(losses[5] < 0.9 * losses[0], "{losses:?}");
    assert_eq!(packed_experts(&tuned), packed_experts(&model("gpt_oss-mxfp4")));
    let weights = Weights::from_iter(tree::flatten(&tuned));
    let factor = &weights["model.layers.0.mlp.experts.gate_proj.lora_b"];
    assert!(factor.abs()?.max(..)?.item::<f32>()? > 0.0);
    Ok(())
}

#[test]
fn damaged_experts_are_named() {
    const BLOCKS: &str = "model.layers.1.mlp.experts.gate_up_proj_blocks";
    let edited = |edit: fn(&mut Weights)| load(Copy::of(PUBLISHED).edit_weights(edit));
    let odd = edited(|weights| {
        weights.insert(BLOCKS.into(), weights[BLOCKS].get((.., 1..)).unwrap());
    });
    assert_error(odd, &[BLOCKS, "127 outputs"]);
    let unscaled = edited(|weights| {
        weights.remove("model.layers.1.mlp.experts.down_proj_scales").unwrap();
    });
    assert_error(unscaled, &["model.layers.1.mlp.experts.down_proj.weight"]);
}

#[test]
fn bad_settings_are_named() {
    let changes = json!({
        "num_experts_per_tok": 4, "swiglu_limit": -7, "attn_logit_softcapping": 30,
        "partial_rotary_factor": 0.5,
        "layer_types": ["chunked_attention", "full_attention", "full_attention"],
    });
    assert_each_is_refused("gpt_oss-mxfp4", changes);
}

#[test]
fn the_full_size_settings_are_accepted() -> Result<()> {
    let config = Config::from_json(
        r#"{"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880,
            "num_hidden_layers": 36, "num_local_experts": 128}"#,
    )?;
    assert_eq!((config.layer_count(), config.context_length()), (36, 131_072));
    Ok(())
}
