//! A model's settings, as far as they are the same for every architecture.

pub(crate) mod quantization;
mod rope;

use mlx_rs::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::quantization::QuantizationPlan;
pub use self::rope::RopeConfig;
use crate::error::error;
use crate::fields::Fields;
use crate::files::Object;

// Far beyond any real model, and small enough that products of sizes fit in an `i32`.
pub(crate) const MAX_LAYERS: i32 = 1 << 10;
pub(crate) const MAX_HEADS: i32 = 1 << 12;
pub(crate) const MAX_WIDTH: i32 = 1 << 24;
pub(crate) const MAX_POSITIONS: i32 = 1 << 30;

/// A model's checked settings.
///
/// ```
/// use mlx_lm::{Architecture, Config};
///
/// let config = Config::from_json(
///     r#"{"model_type": "llama", "vocab_size": 1000, "hidden_size": 64,
///         "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}"#,
/// )?;
/// assert_eq!((config.architecture(), config.layer_count()), (Architecture::Llama, 2));
/// # Ok::<(), mlx_rs::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) model_type: String,
    /// Whether the caller's own code builds the model.
    pub(crate) is_custom: bool,
    /// Whether the file is that of a multimodal model, of which this is the text part.
    pub(crate) is_wrapped: bool,
    /// The text model's part of the file, over its family's defaults.
    pub(crate) settings: Object,
    pub(crate) vocab_size: i32,
    pub(crate) hidden_size: i32,
    pub(crate) layer_count: i32,
    /// As the file states it. RoPE's scaling may provide more.
    pub(crate) max_position_embeddings: i32,
    pub(crate) context_length: i32,
    pub(crate) tied_head: bool,
    pub(crate) eos_tokens: Vec<u32>,
    pub(crate) quantization: QuantizationPlan,
    /// A GGUF file's own factor for each of RoPE's periods.
    pub(crate) rope_factors: Option<Vec<f32>>,
}

impl Config {
    /// Reads what every architecture has. A multimodal model's text part is in `text_config`.
    pub(crate) fn parse(file: &Object, model_type: &str, mut settings: Object) -> Result<Self> {
        let outer = Fields(file);
        let generates = |class: &&str| {
            ["CausalLM", "Generation", "LMHeadModel"].iter().any(|end| class.ends_with(end))
        };
        if outer.texts("architectures")?.is_some_and(|classes| !classes.iter().all(generates)) {
            return Err(outer.unsupported("architectures"));
        }
        settings.extend(outer.object("text_config")?.unwrap_or(outer).0.clone());
        let fields = Fields(&settings);

        // The first key is the usual one, and the others are those of GPT-2 and its relatives.
        let required = |keys: &[&str], most| fields.size(fields.first_present(keys), most);
        let key = fields.first_present(&["max_position_embeddings", "n_positions"]);
        let positions = fields.integer(key, 1, MAX_POSITIONS)?;
        let is_tied = outer.flag("tie_word_embeddings")?.or(fields.flag("tie_word_embeddings")?);
        let mut config = Self {
            model_type: model_type.to_owned(),
            is_custom: false,
            is_wrapped: file.get("text_config").is_some_and(Value::is_object),
            vocab_size: required(&["vocab_size"], MAX_WIDTH)?,
            hidden_size: required(&["hidden_size", "n_embd", "d_model"], MAX_WIDTH)?,
            layer_count: required(&["num_hidden_layers", "n_layer", "n_layers"], MAX_LAYERS)?,
            max_position_embeddings: positions.unwrap_or(MAX_POSITIONS),
            context_length: positions.unwrap_or(MAX_POSITIONS),
            tied_head: is_tied.unwrap_or(false),
            eos_tokens: fields.token_ids("eos_token_id")?,
            quantization: QuantizationPlan::parse(outer)?,
            rope_factors: None,
            settings,
        };
        config.add_eos_tokens(outer.token_ids("eos_token_id")?);
        Ok(config)
    }

    /// The `model_type` in `config.json`. For a multimodal model it is that of the text part.
    pub fn model_type(&self) -> &str {
        &self.model_type
    }

    /// Reads `config.json`, or a multimodal model's `text_config`, into a type of your own.
    ///
    /// ```
    /// # let config = mlx_lm::Config::from_json(
    /// #     r#"{"model_type": "llama", "vocab_size": 1000, "hidden_size": 64,
    /// #         "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}"#,
    /// # )?;
    /// #[derive(serde::Deserialize)]
    /// struct Settings {
    ///     num_attention_heads: i32,
    /// }
    ///
    /// assert_eq!(config.settings::<Settings>()?.num_attention_heads, 4);
    /// # Ok::<(), mlx_rs::Error>(())
    /// ```
    pub fn settings<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(Value::Object(self.settings.clone()))
            .map_err(|cause| error!(InvalidFile, "{cause}"))
    }

    /// One more than the largest token id.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size as usize
    }

    /// The width of the embedding and of each layer's output.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size as usize
    }

    /// The number of transformer blocks.
    pub fn layer_count(&self) -> usize {
        self.layer_count as usize
    }

    /// The most tokens that the model can read.
    pub fn context_length(&self) -> usize {
        self.context_length as usize
    }

    /// The tokens that end a text.
    pub fn eos_tokens(&self) -> &[u32] {
        &self.eos_tokens
    }

    pub(crate) fn fields(&self) -> Fields<'_> {
        Fields(&self.settings)
    }

    pub(crate) fn add_eos_tokens(&mut self, tokens: impl IntoIterator<Item = u32>) {
        self.eos_tokens.extend(tokens);
        self.eos_tokens.sort_unstable();
        self.eos_tokens.dedup();
    }
}
