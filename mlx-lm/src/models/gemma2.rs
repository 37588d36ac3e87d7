//! Gemma 2: four norms in a block, a window in every other layer, and capped scores and logits.

use mlx_rs::Result;

use super::{Built, Family, gemma3};
use crate::config::Config;
use crate::layers::Settings;

const DEFAULTS: &str = r#"{
    "max_position_embeddings": 8192, "vocab_size": 256000, "hidden_size": 2304,
    "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
    "sliding_window": 4096, "tie_word_embeddings": true, "hidden_activation": "gelu_pytorch_tanh",
    "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0
}"#;

pub(super) const FAMILY: Family = Family::new(&["gemma2"], DEFAULTS, build);

fn build(config: &Config) -> Result<Built> {
    let (mut settings, fields) =
        (Settings::read(config, &["attn_logit_softcapping"])?, config.fields());
    settings.slide(fields, Settings::stated_window(fields)?, |layer| layer % 2 == 0)?;
    gemma3::gemma(config, &mut settings)
}
