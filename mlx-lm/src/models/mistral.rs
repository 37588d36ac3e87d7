//! Mistral: Llama with a sliding window in every layer, or in none.

use mlx_rs::Result;

use super::{Built, Family};
use crate::config::Config;
use crate::fields::Fields;
use crate::layers::{DenseBlock, Settings};

const DEFAULTS: &str =
    r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}"#;

// transformers saves a `mistral3` wrapper as tied, even if the model in it has its own head.
pub(super) const FAMILY: Family =
    Family { prefers_stored_head: true, ..Family::new(&["mistral"], DEFAULTS, build) };

fn build(config: &Config) -> Result<Built> {
    let (mut settings, fields) = (Settings::read(config, &[])?, config.fields());
    settings.slide(fields, Settings::stated_window(fields)?, |_| true)?;
    Built::transformer(config, &settings, DenseBlock::new)
}

/// For the families in which transformers gives a window to all layers, whatever `layer_types` says.
pub(super) fn slide_every_layer(settings: &mut Settings, fields: Fields) -> Result<()> {
    let window = Settings::stated_window(fields)?;
    settings.slide(fields, window, |_| true)?;
    if window.is_some_and(|size| size < settings.context_length) && settings.slides.contains(&false)
    {
        return Err(fields.unsupported("layer_types"));
    }
    Ok(())
}
