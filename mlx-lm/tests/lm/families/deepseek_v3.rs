use mlx_lm::{Config, LoadOptions, Model, Source, quantize};
use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;
use mlx_rs::{assert_close, tree};
use serde_json::{Value, json};

use super::checks::{matches_pytorch, model, reference};
use super::edits::assert_each_is_refused;
use crate::fixtures::{Copy, load, path, tight};
use crate::support::assert_error;

super::family_tests!("deepseek_v3");

const PUBLISHED: &str = "families/deepseek_v3-fp8";

#[test]
fn each_rounded_form_matches_pytorch_with_the_same_weights() -> Result<()> {
    let names = ["deepseek_v3-fp8", "deepseek_v3-mlx", "deepseek_v3-mlx-older"];
    names.into_iter().try_for_each(|name| matches_pytorch(name, name))
}

#[test]
fn the_cache_holds_only_the_latent_and_the_rotated_key() -> Result<()> {
    let nbytes = |name| {
        let model = model(name);
        let mut cache = model.new_cache();
        model.forward(&reference(name, "input_ids"), Some(&mut cache)).map(|_| cache.nbytes())
    };
    // A model with as many layers, and two heads of 16 keys and 16 values, has the same spare room.
    let per_feature = nbytes("qwen3_moe")? / (2 * (16 + 16));
    assert!(per_feature >= 3 * 70 * size_of::<f32>());
    assert_eq!(nbytes("deepseek_v3")?, per_feature * (32 + 8));
    Ok(())
}

#[test]
fn the_router_stays_in_f32_in_a_quantized_folder() -> Result<()> {
    const BIAS: &str = "model.layers.1.mlp.gate.e_score_correction_bias";
    let folder = tempfile::tempdir()?;
    quantize(&Source::open(path(PUBLISHED))?, &folder, Quantization::affine(32, 4)?, ())?;
    assert_eq!(Model::load(&Source::open(&folder)?, ())?.dtype(), Dtype::Bfloat16);
    let model = Model::load(&Source::open(&folder)?, LoadOptions::new().dtype(Dtype::Float16))?;
    let weights = Weights::from_iter(tree::flatten(&model));
    let stored = Checkpoint::open(path(PUBLISHED), ())?.read(BIAS)?;
    assert_eq!(weights[BIAS].to_vec::<f32>()?, stored.to_vec::<f32>()?);

    let dtype = |layer| weights[&format!("model.layers.1.{layer}.weight")].dtype();
    assert_eq!(dtype("mlp.gate"), Dtype::Float32);
    let packed = ["mlp.switch_mlp.up_proj", "self_attn.embed_q", "self_attn.unembed_out"];
    assert_eq!(packed.map(dtype), [Dtype::Uint32; 3]);
    Ok(())
}

/// Alters the tensor `name` in the file's header, since saving would widen the 8-bit floats.
fn with_header(name: &str, edit: impl FnOnce(&mut Value, &str)) -> Copy {
    let folder = Copy::of(PUBLISHED);
    let bytes = std::fs::read(folder.file("model.safetensors")).unwrap();
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let mut header = serde_json::from_slice(header).unwrap();
    edit(&mut header, name);
    let header = header.to_string();
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat();
    std::fs::write(folder.file("model.safetensors"), bytes).unwrap();
    folder
}

#[test]
fn fp8_scales_that_are_missing_or_do_not_fit_are_named() {
    const SCALES: &str = "model.layers.0.mlp.up_proj.weight_scale_inv";
    let missing = with_header(SCALES, |header, name| {
        header["model.layers.3.unused"] = header.as_object_mut().unwrap().remove(name).unwrap();
    });
    assert_error(load(missing), &[SCALES, "is missing"]);
    let integers = with_header(SCALES, |header, name| header[name]["dtype"] = json!("I32"));
    assert_error(load(integers), &[SCALES, "not floats"]);
    let other_blocks = Copy::of(PUBLISHED).edit_json("config.json", |config| {
        config["quantization_config"]["weight_block_size"] = json!([12, 10]);
    });
    assert_error(load(other_blocks), &["weight_scale_inv", "blocks of [12, 10]"]);
    let undeclared = Copy::of(PUBLISHED)
        .edit_json("config.json", |config| config["quantization_config"] = Value::Null);
    assert_error(load(undeclared), &["unexpected", SCALES]);
}

#[test]
fn only_the_stated_prediction_layers_are_left_out() {
    let folder = Copy::of("families/deepseek_v3").edit_json("config.json", |config| {
        config["num_hidden_layers"] = json!(1);
    });
    assert_error(load(folder), &["unexpected", "model.layers.2.input_layernorm.weight"]);
}

#[test]
fn a_misshapen_kv_b_proj_is_named() {
    const NAME: &str = "model.layers.1.self_attn.kv_b_proj.weight";
    let folder = Copy::of("families/deepseek_v3").edit_weights(|weights| {
        weights.insert(NAME.into(), weights[NAME].t().unwrap());
    });
    assert_error(load(folder), &["misshapen", NAME]);
}

#[test]
fn bad_settings_are_named() {
    let changes = json!({
        "scoring_func": "softmax", "topk_method": "greedy", "moe_layer_freq": 2, "index_topk": 2048,
        "n_group": 4, "topk_group": 4, "qk_rope_head_dim": 7, "kv_lora_rank": 0,
        "n_shared_experts": 1 << 30, "routed_scaling_factor": -1,
    });
    assert_each_is_refused("deepseek_v3-fp8", changes);
    let folder = Copy::of(PUBLISHED)
        .edit_json("config.json", |config| config["rope_scaling"]["mscale_all_dim"] = json!("1"));
    assert_error(load(folder), &["mscale_all_dim"]);
}

#[test]
fn no_shared_experts_are_like_ones_that_add_nothing() -> Result<()> {
    let with_shared = |change: fn(&Array) -> Result<Array>| {
        Copy::of("families/deepseek_v3").edit_weights(|weights| {
            let shared = weights.iter_mut().filter(|(name, _)| name.contains("shared_experts"));
            shared.for_each(|(_, weight)| *weight = change(weight).unwrap());
        })
    };
    let none = with_shared(|weight| weight.get(..0))
        .edit_json("config.json", |config| config["n_shared_experts"] = json!(0));
    let logits = |folder| load(folder)?.forward(&reference("deepseek_v3", "input_ids"), None);
    assert_close!(logits(none)?, logits(with_shared(|weight| weight * 0.0))?, tight());
    Ok(())
}

#[test]
fn the_full_size_settings_are_accepted() -> Result<()> {
    let config = Config::from_json(
        r#"{"model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168,
            "num_hidden_layers": 61, "num_key_value_heads": 128, "max_position_embeddings": 163840,
            "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
            "aux_loss_alpha": 0.001, "seq_aux": true, "pretraining_tp": 1,
            "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0",
                "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
            "rope_scaling": {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1,
                "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}}"#,
    )?;
    assert_eq!((config.layer_count(), config.context_length()), (61, 163_840));
    Ok(())
}
