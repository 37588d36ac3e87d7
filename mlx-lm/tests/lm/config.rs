//! What `config.json` may and may not say.

use mlx_lm::Config;
use mlx_rs::{ErrorKind, Result};
use serde_json::{Value, json};

use crate::fixtures;
use crate::support::assert_error;

fn with(model: &str, changes: &Value) -> Result<Config> {
    let mut file = fixtures::json(&format!("{model}/config.json"));
    file.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Config::from_json(&file.to_string())
}

#[test]
fn a_setting_that_would_be_ignored_is_named() {
    let scaled =
        |extra: &str| json!({ "rope_scaling": { "type": "yarn", "factor": 2, extra: 0.7 } });
    for (changes, name) in [
        (json!({ "model_type": "mamba" }), "mamba"),
        (json!({ "architectures": ["LlamaForSequenceClassification"] }), "SequenceClassification"),
        (json!({ "hidden_act": "relu2" }), "relu2"),
        (json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } }), "dynamic"),
        (json!({ "rope_parameters": { "rope_type": "longrope" } }), "longrope"),
        (json!({ "rope_parameters": { "partial_rotary_factor": 0.5 } }), "partial_rotary_factor"),
        (scaled("mscale"), "mscale"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "attn_logit_softcapping": 50.0 }), "attn_logit_softcapping"),
        (json!({ "use_bidirectional_attention": true }), "use_bidirectional_attention"),
        (json!({ "is_causal": false }), "is_causal"),
        (json!({ "num_local_experts": 8 }), "num_local_experts"),
        (json!({ "sliding_window": 16 }), "sliding_window"),
        (json!({ "layer_types": ["full_attention", "linear_attention"] }), "linear_attention"),
        (json!({ "quantization_config": { "quant_method": "gptq" } }), "gptq"),
    ] {
        let error = with("llama2", &changes).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(name),
            "{error:?}"
        );
    }
}

#[test]
fn a_setting_that_changes_nothing_is_accepted() -> Result<()> {
    let harmless = json!({
        "partial_rotary_factor": 1, "rope_interleaved": false, "rope_scaling": null, "pretraining_tp": 4,
        "sliding_window": 4096, "hidden_size": 64.0, "eos_token_id": [7, 2, -1], "attention_dropout": 0.1,
    });
    let config = with("llama2", &harmless)?;
    assert_eq!((config.hidden_size(), config.eos_tokens()), (64, &[2, 7][..]));
    Ok(())
}

#[test]
fn yarn_extends_the_context() -> Result<()> {
    let yarn = json!({ "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024 });
    assert_eq!(with("qwen2", &json!({ "rope_scaling": yarn }))?.context_length(), 4096);
    Ok(())
}

#[test]
fn an_impossible_value_is_named() {
    for (key, value) in [
        ("hidden_size", json!(null)),
        ("hidden_size", json!("64")),
        ("vocab_size", json!(0)),
        ("num_attention_heads", json!(-4)),
        ("num_key_value_heads", json!(3)),
        ("num_hidden_layers", json!(1_000_000_000)),
        ("head_dim", json!(7)),
        ("sliding_window", json!(0)),
        ("sliding_window", json!(null)),
        ("rms_norm_eps", json!(1e-300)),
        ("layer_types", json!(["full_attention"])),
        ("eos_token_id", json!("</s>")),
        ("tie_word_embeddings", json!("yes")),
        ("quantization", json!({ "bits": 7 })),
    ] {
        assert_error(with("gemma3", &json!({ key: value })), &[key]);
    }
    assert_error(
        with("llama2", &json!({ "rope_scaling": { "type": "llama3" } })),
        &["RoPE", "missing"],
    );
    assert_error(Config::from_json("[]"), &["not a JSON object"]);
}

#[test]
fn pythons_bare_infinity_is_read_and_is_no_number() -> Result<()> {
    let file = fixtures::json("llama2/config.json").to_string();
    let with = |extra: &str| Config::from_json(&format!("{},{extra}}}", &file[..file.len() - 1]));
    let config = with(r#""note": "é \" NaN \\", "range": [-Infinity, Infinity, NaN]"#)?;
    let settings = config.settings::<Value>()?;
    assert_eq!(settings["note"], r#"é " NaN \"#);
    let tagged = ["-Infinity", "Infinity", "NaN"].map(|word| json!({ "__float__": word }));
    assert_eq!(settings["range"], json!(tagged));
    assert_error(with(r#""rms_norm_eps": Infinity"#), &["rms_norm_eps", "Infinity"]);
    assert_error(with(r#""range": Infinity2"#), &["not a JSON object"]);
    Ok(())
}
