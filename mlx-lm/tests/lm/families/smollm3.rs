use mlx_lm::verify;
use mlx_rs::Result;
use serde_json::json;

use super::checks::matches_pytorch;
use super::edits::load_with;
use crate::fixtures::{path, tight};
use crate::support::assert_error;

super::family_tests!("smollm3", "published", "mlx");

#[test]
fn a_folder_that_mlx_lm_quantized_matches_pytorch() -> Result<()> {
    matches_pytorch("smollm3-4bit", "smollm3-4bit")
}

#[test]
fn the_list_of_layers_overrules_the_interval() -> Result<()> {
    let passes = |changes| {
        let model = load_with("smollm3-published", changes)?;
        verify(&model, path("families/smollm3.safetensors"), tight()).map(|result| result.passed())
    };
    assert!(!passes(json!({ "no_rope_layer_interval": 2 }))?);
    assert!(passes(json!({ "no_rope_layer_interval": 2, "no_rope_layers": [1, 1, 1, 0, 1] }))?);
    Ok(())
}

#[test]
fn an_impossible_or_unsupported_setting_is_named() {
    for (key, value) in [
        ("no_rope_layers", json!([1, 1, 0])),
        ("no_rope_layers", json!([1, 1, 2, 0])),
        ("no_rope_layer_interval", json!(0)),
        ("attention_chunk_size", json!(8)),
    ] {
        assert_error(load_with("smollm3-published", json!({ key: value })), &[key]);
    }
}
