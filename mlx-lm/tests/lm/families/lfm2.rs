use serde_json::json;

use super::edits::assert_each_is_refused;
use crate::fixtures::{Copy, load};
use crate::support::assert_error;

super::family_tests!("lfm2", "published", "vision", "mlx", "4bit");

#[test]
fn an_untied_model_needs_a_head() {
    let folder = Copy::of("families/lfm2-published")
        .edit_json("config.json", |file| file["tie_embedding"] = false.into());
    assert_error(load(folder), &["lm_head"]);
}

#[test]
fn settings_that_cannot_be_followed_are_named() {
    let changes = json!({
        "block_use_swiglu": false, "use_pos_enc": false, "conv_L_cache": 0, "block_ff_dim": -1,
        "block_multiple_of": 0, "layer_types": ["conv", "conv", "sliding_attention", "conv"],
    });
    assert_each_is_refused("lfm2", changes);
}
