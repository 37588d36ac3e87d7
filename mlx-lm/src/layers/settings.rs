//! The settings that models like Llama share. A family reads them, and changes those that it must.

use mlx_rs::Result;
use mlx_rs::nn::Activation;
use serde_json::{Value, json};

use super::Norm;
use crate::config::{Config, MAX_HEADS, MAX_POSITIONS, MAX_WIDTH, RopeConfig};
use crate::error::{ensure, error};
use crate::fields::Fields;
use crate::files::Object;

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

/// Keys that ask for something that a family may lack, unless they are null or false.
const FEATURES: &[&str] = &[
    "alibi",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "model_file",
    "no_rope_layers",
    "num_experts",
    "num_local_experts",
    "quantize_activations",
    "rope_interleaved",
    "scale_depth",
    "use_bidirectional_attention",
    "use_mrope",
];

/// Keys that do so unless they are null or 1.
const FACTORS: &[&str] = &[
    "embedding_multiplier",
    "logit_scale",
    "logits_scaling",
    "partial_rotary_factor",
    "residual_multiplier",
    "rotary_pct",
    "scale_emb",
];

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub hidden_size: i32,
    pub intermediate_size: i32,
    pub heads: i32,
    pub kv_heads: i32,
    pub head_dim: i32,
    pub context_length: i32,
    pub norm_eps: f64,
    pub has_zero_centered_norms: bool,
    pub has_head_norms: bool,
    pub has_sandwich_norms: bool,
    pub activation: Activation,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    /// Attention scores are divided by the square root of this.
    pub query_pre_attn_scalar: f64,
    pub attention_softcap: Option<f64>,
    /// How many positions a sliding layer sees, its own included.
    pub window: Option<i32>,
    /// For each layer, whether it slides.
    pub slides: Vec<bool>,
    pub rope: RopeConfig,
    pub sliding_rope: RopeConfig,
    pub interleaved_rope: bool,
}

impl Settings {
    /// Reads them as transformers does for Llama, with no layer sliding.
    ///
    /// It refuses every key or kind of RoPE that would change the output, except for those that
    /// the family says it `implements`.
    pub fn read(config: &Config, implements: &[&str]) -> Result<Self> {
        let fields = config.fields();
        refuse_unsupported(fields, implements)?;
        let flag = |key| Ok::<_, mlx_rs::Error>(fields.flag(key)?.unwrap_or(false));
        let heads = fields.size("num_attention_heads", MAX_HEADS)?;
        let kv_heads = fields.integer("num_key_value_heads", 1, MAX_HEADS)?.unwrap_or(heads);
        ensure!(
            heads % kv_heads == 0,
            InvalidFile,
            "\"num_attention_heads\" ({heads}) is not a multiple of \"num_key_value_heads\" ({kv_heads})"
        );
        let head_dim =
            fields.integer("head_dim", 1, MAX_HEADS)?.unwrap_or(config.hidden_size / heads);
        ensure!(
            (2..=MAX_HEADS).contains(&head_dim) && head_dim % 2 == 0,
            InvalidFile,
            "\"head_dim\" is {head_dim}, not an even number from 2 to {MAX_HEADS}"
        );
        let rope = RopeConfig::read(config, FULL, head_dim, implements)?;
        let extended = rope.extended_context.unwrap_or(0.0).min(MAX_POSITIONS.into());
        Ok(Self {
            hidden_size: config.hidden_size,
            intermediate_size: fields.size("intermediate_size", MAX_WIDTH)?,
            heads,
            kv_heads,
            head_dim,
            context_length: config.max_position_embeddings.max(extended as i32),
            norm_eps: fields.positive("rms_norm_eps")?.unwrap_or(1e-6),
            has_zero_centered_norms: false,
            has_head_norms: false,
            has_sandwich_norms: false,
            activation: activation(fields)?,
            qkv_bias: flag("attention_bias")?,
            output_bias: flag("attention_bias")?,
            mlp_bias: flag("mlp_bias")?,
            query_pre_attn_scalar: fields
                .positive("query_pre_attn_scalar")?
                .unwrap_or(head_dim.into()),
            attention_softcap: fields.positive("attn_logit_softcapping")?,
            window: None,
            slides: vec![false; config.layer_count()],
            rope,
            sliding_rope: RopeConfig::read(config, SLIDING, head_dim, implements)?,
            interleaved_rope: flag("rope_traditional")?,
        })
    }

    /// Gives `window` to the layers that `layer_types` lists as sliding. If the file has no such
    /// list, `slides` says for each layer's number whether it does.
    pub fn slide(
        &mut self,
        fields: Fields,
        window: Option<i32>,
        slides: impl Fn(i32) -> bool,
    ) -> Result<()> {
        let count = self.slides.len();
        self.slides = match Self::layer_types(fields, count, &[FULL, SLIDING])? {
            Some(types) => types.into_iter().map(|name| name == SLIDING).collect(),
            None => (0..count as i32).map(|layer| window.is_some() && slides(layer)).collect(),
        };
        let any_slides = self.slides.contains(&true);
        ensure!(
            window.is_some() || !any_slides,
            InvalidFile,
            "some layers slide, but there is no \"sliding_window\" in use"
        );
        // A window that spans the whole context hides nothing.
        self.window = window.filter(|&window| any_slides && window < self.context_length);
        Ok(())
    }

    /// The file's `sliding_window`.
    pub fn stated_window(fields: Fields) -> Result<Option<i32>> {
        fields.integer("sliding_window", 1, i32::MAX)
    }

    /// The file's `layer_types`, if it has them. There must be `count`, each of them `known`.
    pub fn layer_types<'a>(
        fields: Fields<'a>,
        count: usize,
        known: &[&str],
    ) -> Result<Option<Vec<&'a str>>> {
        let Some(types) = fields.texts("layer_types")? else { return Ok(None) };
        let found = types.len();
        ensure!(found == count, InvalidFile, "\"layer_types\" lists {found} of {count} layers");
        match types.iter().find(|name| !known.contains(name)) {
            Some(other) => {
                Err(error!(Unsupported, "{other:?} in \"layer_types\" is not supported"))
            }
            None => Ok(Some(types)),
        }
    }

    pub fn window_of(&self, layer: usize) -> Option<i32> {
        self.window.filter(|_| self.slides[layer])
    }

    pub fn rope_of(&self, layer: usize) -> &RopeConfig {
        if self.slides[layer] { &self.sliding_rope } else { &self.rope }
    }

    pub fn norm(&self, size: i32) -> Result<Norm> {
        let norm = Norm::new(size, self.norm_eps)?;
        Ok(Norm { is_zero_centered: self.has_zero_centered_norms, ..norm })
    }

    /// The settings that Python's mlx-lm would otherwise misread: parts of it know only the keys of
    /// transformers 4, and its defaults are its own.
    pub fn spelled_for_mlx_lm(&self) -> Object {
        let mut keys = vec![
            ("intermediate_size", json!(self.intermediate_size)),
            ("num_attention_heads", json!(self.heads)),
            ("num_key_value_heads", json!(self.kv_heads)),
            ("head_dim", json!(self.head_dim)),
            ("max_position_embeddings", json!(self.context_length)),
            ("rope_theta", json!(self.rope.base)),
            ("rope_scaling", json!(self.rope.scaling())),
            ("rms_norm_eps", json!(self.norm_eps)),
        ];
        // mlx-lm cannot load a list in which every layer slides.
        if self.window.is_some() && self.slides.contains(&false) {
            let name = |&slides| if slides { SLIDING } else { FULL };
            keys.push(("layer_types", self.slides.iter().map(name).collect::<Value>()));
            keys.push(("sliding_window", json!(self.window)));
        }
        keys.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
    }
}

fn refuse_unsupported(fields: Fields, implements: &[&str]) -> Result<()> {
    let features = FEATURES.iter().filter(|key| fields.get(key).is_some_and(|v| v != false));
    let factors = FACTORS.iter().filter(|key| fields.get(key).is_some_and(|v| v != 1.0));
    let acausal = (fields.flag("is_causal")? == Some(false)).then_some(&"is_causal");
    let mut asked = features.chain(factors).chain(acausal);
    asked.find(|key| !implements.contains(key)).map_or(Ok(()), |key| Err(fields.unsupported(key)))
}

/// Gemma's `hidden_activation` overrules the `hidden_act` that its files also have.
fn activation(fields: Fields) -> Result<Activation> {
    let is_gemma = fields.0.contains_key("hidden_activation");
    let (key, default) = match is_gemma {
        true => ("hidden_activation", "gelu_pytorch_tanh"),
        false => ("hidden_act", "silu"),
    };
    match fields.text(key)?.unwrap_or(default) {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluApprox),
        _ => Err(fields.unsupported(key)),
    }
}
