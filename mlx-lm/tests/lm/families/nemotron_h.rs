use mlx_rs::prelude::*;
use serde_json::json;

use super::edits::{assert_each_is_refused, dtypes};
use crate::fixtures::{Copy, assert_verifies, load};

super::family_tests!("nemotron_h", "published", "mlx", "4bit");

mod latent {
    crate::families::family_tests!("nemotron_h_latent");
}

#[test]
fn rates_of_decay_and_the_router_stay_in_f32() -> Result<()> {
    let paths = [
        "0.mixer.A_log",
        "0.mixer.dt_bias",
        "0.mixer.D",
        "4.mixer.gate.weight",
        "4.mixer.gate.e_score_correction_bias",
    ];
    let paths = paths.map(|path| format!("backbone.layers.{path}"));
    assert_eq!(dtypes("nemotron_h", paths)?, [Dtype::Float32; 5]);
    Ok(())
}

#[test]
fn older_spellings_mean_the_same() -> Result<()> {
    let folder = Copy::of("families/nemotron_h").edit_json("config.json", |file| {
        let file = file.as_object_mut().unwrap();
        for (key, older) in [
            ("head_dim", "attention_head_dim"),
            ("n_groups", "mamba_n_groups"),
            ("conv_kernel", "mamba_d_conv"),
        ] {
            let value = file.remove(key).unwrap();
            file.insert(older.into(), value);
        }
        file["layers_block_type"] = json!(["mamba", "mlp", "attention", "mamba", "moe"]);
    });
    let folder = folder.edit_weights(|weights| {
        let table = weights.remove("backbone.embeddings.weight").unwrap();
        weights.insert("backbone.embedding.weight".into(), table);
    });
    assert_verifies(&load(folder)?, "families/nemotron_h");
    Ok(())
}

#[test]
fn settings_that_cannot_be_followed_are_named() {
    let changes = json!({
        "mlp_hidden_act": "gelu", "mamba_hidden_act": "relu", "sliding_window": 16,
        "attention_bias": true, "n_shared_experts": 2, "n_groups": 3, "n_group": 4, "topk_group": 4,
        "time_step_limit": [2.0, 1.0], "layers_block_type": ["mamba", "rwkv"],
        "routed_scaling_factor": 0,
    });
    assert_each_is_refused("nemotron_h_latent", changes);
    assert_each_is_refused("nemotron_h-4bit", json!({ "hybrid_override_pattern": "M-*Mé" }));
}
