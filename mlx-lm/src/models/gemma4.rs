//! Gemma 4: full layers have larger heads than sliding ones. The small models add per-layer
//! embeddings and share keys among layers, and the large ones use keys as values and may have experts.

use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::nn::{Embedding, Linear};
use mlx_rs::prelude::*;
use serde_json::json;

use super::{Built, Family};
use crate::cache::Memory;
use crate::config::{Config, MAX_HEADS, MAX_WIDTH, RopeConfig};
use crate::decoder::{Decoder, Pass};
use crate::error::{ensure, error};
use crate::fields::{Fields, missing};
use crate::files;
use crate::layers::{
    Experts, Heads, Mlp, Norm, PerLayerEmbedding, PerLayerGate, Settings, SharingAttention,
    SideExperts, Transformer, placeholder, stack_experts,
};

const DEFAULTS: &str = r#"{
    "max_position_embeddings": 131072, "vocab_size": 262144, "hidden_size": 2304,
    "intermediate_size": 9216, "num_hidden_layers": 30, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "sliding_window": 512,
    "tie_word_embeddings": true, "hidden_activation": "gelu_pytorch_tanh",
    "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
    "final_logit_softcapping": null
}"#;
/// It stands for `rope_parameters` that are absent or null.
const DEFAULT_ROPE: &str = r#"{
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25}
}"#;
const IMPLEMENTS: &[&str] =
    &["num_experts", "use_bidirectional_attention", "partial_rotary_factor", "proportional"];

pub(super) const FAMILY: Family = Family::new(&["gemma4_text", "gemma4"], DEFAULTS, build);

fn build(config: &Config) -> Result<Built> {
    let (settings, fields) = (&settings(config)?, config.fields());
    let flag = |key| Ok::<_, Error>(fields.flag(key)?.unwrap_or(false));
    let (sliding, full) = (heads(config, settings, true)?, heads(config, settings, false)?);
    let shared = fields.integer("num_kv_shared_layers", 0, config.layer_count - 1)?.unwrap_or(0);
    let first_shared = config.layer_count() - shared as usize;
    let widens = flag("use_double_wide_mlp")?;
    let per_layer_width = fields.integer("hidden_size_per_layer_input", 0, MAX_HEADS)?;
    let per_layer_width = per_layer_width.filter(|&width| width > 0);
    let has_experts = flag("enable_moe_block")?;
    let experts = || {
        let (count, top_k) = Experts::counts(fields, "num_experts", "top_k_experts")?;
        SideExperts::new(settings, count, top_k, fields.size("moe_intermediate_size", MAX_WIDTH)?)
    };

    let norm = || settings.norm(config.hidden_size);
    let block = |layer| {
        let heads = if settings.slides[layer] { &sliding } else { &full };
        let times = if widens && layer >= first_shared { 2 } else { 1 };
        let memory = memory(settings, layer, first_shared)?;
        Ok(Block {
            input_layernorm: norm()?,
            self_attn: SharingAttention::new(settings, heads, memory)?,
            post_attention_layernorm: norm()?,
            pre_feedforward_layernorm: norm()?,
            mlp: Mlp::new(settings, times * settings.intermediate_size)?,
            experts: has_experts.then(experts).transpose()?,
            post_feedforward_layernorm: norm()?,
            gate: per_layer_width.map(|width| PerLayerGate::new(settings, width)).transpose()?,
            layer_scalar: placeholder([1])?,
        })
    };
    let per_layer = per_layer_width.map(|width| {
        // Every token needs a row.
        let key = "vocab_size_per_layer_input";
        let rows =
            fields.integer(key, config.vocab_size, MAX_WIDTH)?.ok_or_else(|| missing(key))?;
        PerLayerEmbedding::new(settings, rows, config.layer_count, width)
    });
    let Transformer { embed_tokens, layers, norm, lm_head, logit_softcap, .. } =
        Transformer::new(config, norm()?, block)?;
    let model = Body { embed_tokens, per_layer: per_layer.transpose()?, layers, norm };

    let mut built = Built::new(Gemma4 { model, lm_head, logit_softcap }, settings);
    // These would give the layers of both types one RoPE.
    built.for_mlx_lm.retain(|key, _| !key.starts_with("rope_"));
    built.for_mlx_lm.extend([
        ("layer_types".into(), settings.slides.iter().copied().map(layer_type).collect()),
        ("global_head_dim".into(), json!(full.head_dim)),
        ("num_global_key_value_heads".into(), json!(full.kv_heads)),
        ("num_kv_shared_layers".into(), json!(shared)),
        ("use_double_wide_mlp".into(), json!(widens)),
    ]);
    Ok(built)
}

fn settings(config: &Config) -> Result<Settings> {
    let fields = config.fields();
    // "vision" concerns only the tokens of an image.
    if fields.get("use_bidirectional_attention").is_some_and(|v| v != "vision" && v != false) {
        return Err(fields.unsupported("use_bidirectional_attention"));
    }
    if fields.get("rope_scaling").is_some() {
        return Err(fields.unsupported("rope_scaling"));
    }
    let mut settings = Settings::read(config, IMPLEMENTS)?;
    settings.slide(fields, Settings::stated_window(fields)?, |layer| (layer + 1) % 6 != 0)?;
    // In transformers the last layer is full, whatever the file says.
    settings.slides[config.layer_count() - 1] = false;
    Ok(settings)
}

fn layer_type(slides: bool) -> &'static str {
    if slides { "sliding_attention" } else { "full_attention" }
}

/// The heads of the layers that slide, or of those that do not.
fn heads(config: &Config, settings: &Settings, slides: bool) -> Result<Heads> {
    let (fields, name) = (config.fields(), layer_type(slides));
    let keys_are_values = !slides && fields.flag("attention_k_eq_v")? == Some(true);
    let (head_dim, kv_heads) = match fields.object("per_layer_config")? {
        Some(layers) => sizes_by_layer(layers, settings, slides)
            .map_err(|error| error.context("per_layer_config"))?,
        None if slides => (settings.head_dim, settings.kv_heads),
        None => {
            let own = fields.integer("num_global_key_value_heads", 1, MAX_HEADS)?;
            let kv_heads = own.filter(|_| keys_are_values).unwrap_or(settings.kv_heads);
            (fields.size("global_head_dim", MAX_HEADS)?, kv_heads)
        }
    };
    let count = settings.heads;
    ensure!(
        count % kv_heads == 0,
        InvalidFile,
        "\"num_attention_heads\" ({count}) is not a multiple of the {kv_heads} key heads of {name}"
    );

    let default = files::parse_object(DEFAULT_ROPE)?;
    let by_type = fields.object("rope_parameters")?.unwrap_or(Fields(&default));
    let own = by_type.object(name)?.ok_or_else(|| missing(name).context("rope_parameters"))?;
    let rope = RopeConfig::parse(config, 1e4, &[Some(own)], head_dim, IMPLEMENTS)?;
    ensure!(
        rope.dims() == head_dim,
        Unsupported,
        "\"partial_rotary_factor\" is supported only with \"proportional\" RoPE"
    );
    Ok(Heads { head_dim, kv_heads, keys_are_values, rope })
}

/// The head size and the number of key heads of one type of layer. transformers 5 saves them for
/// each layer in which they are not the model's.
fn sizes_by_layer(layers: Fields, settings: &Settings, slides: bool) -> Result<(i32, i32)> {
    const KEYS: [&str; 2] = ["head_dim", "num_key_value_heads"];
    let usual = (settings.head_dim, settings.kv_heads);
    let mut sizes = vec![usual; settings.slides.len()];
    for number in layers.0.keys() {
        let Some(own) = layers.object(number)? else { continue };
        if let Some(other) = own.0.keys().find(|key| !KEYS.contains(&key.as_str())) {
            return Err(own.unsupported(other));
        }
        let size = number.parse().ok().and_then(|layer: usize| sizes.get_mut(layer));
        let size = size.ok_or_else(|| error!(InvalidFile, "there is no layer {number:?}"))?;
        let [head_dim, kv_heads] = KEYS.map(|key| own.integer(key, 1, MAX_HEADS));
        *size = (head_dim?.unwrap_or(usual.0), kv_heads?.unwrap_or(usual.1));
    }
    let mut of_type = sizes.into_iter().zip(&settings.slides).filter(|&(_, &own)| own == slides);
    let (first, name) = (of_type.next().map_or(usual, |(size, _)| size), layer_type(slides));
    ensure!(of_type.all(|(size, _)| size == first), Unsupported, "the layers of {name} differ");
    Ok(first)
}

/// From `first_shared` on, a layer uses the keys of the last one of its type that has any.
fn memory(settings: &Settings, layer: usize, first_shared: usize) -> Result<Memory> {
    if layer < first_shared {
        return Ok(settings.window_of(layer).map_or(Memory::Attention, Memory::Window));
    }
    let slides = &settings.slides;
    let source = slides[..first_shared].iter().rposition(|&other| other == slides[layer]);
    source.map(Memory::Shared).ok_or_else(|| {
        error!(InvalidFile, "\"num_kv_shared_layers\" leaves no keys for layer {layer} to share")
    })
}

#[derive(Clone, Debug, Tree)]
struct Gemma4 {
    model: Body,
    /// Absent if the embedding serves as the head.
    lm_head: Option<Linear>,
    logit_softcap: Option<f64>,
}

#[derive(Clone, Debug, Tree)]
struct Body {
    /// A tied head is the first embedding in the tree.
    embed_tokens: Embedding,
    #[tree(flatten)]
    per_layer: Option<PerLayerEmbedding>,
    layers: Vec<Block>,
    norm: Norm,
}

#[derive(Clone, Debug, Tree)]
struct Block {
    input_layernorm: Norm,
    self_attn: SharingAttention,
    post_attention_layernorm: Norm,
    pre_feedforward_layernorm: Norm,
    mlp: Mlp,
    #[tree(flatten)]
    experts: Option<SideExperts>,
    post_feedforward_layernorm: Norm,
    #[tree(flatten)]
    gate: Option<PerLayerGate>,
    #[tree(buffer)]
    layer_scalar: Array,
}

impl Block {
    fn forward(&self, (x, vector): &(Array, Option<Array>), pass: &mut Pass<'_>) -> Result<Array> {
        let attended = self.self_attn.forward(&self.input_layernorm.forward(x)?, pass)?;
        let x = (x + self.post_attention_layernorm.forward(&attended))?;
        let mut mixed = self.mlp.forward(&self.pre_feedforward_layernorm.forward(&x)?)?;
        if let Some(experts) = &self.experts {
            mixed = experts.forward(&x, &mixed)?;
        }
        let mut x = (x + self.post_feedforward_layernorm.forward(&mixed))?;
        if let (Some(gate), Some(vector)) = (&self.gate, vector) {
            x = (&x + gate.forward(&x, vector))?;
        }
        x * &self.layer_scalar
    }
}

impl Decoder for Gemma4 {
    fn memory(&self) -> Vec<Memory> {
        self.model.layers.iter().map(|block| block.self_attn.memory).collect()
    }

    fn embed(&self, tokens: &Array) -> Result<Array> {
        // An embedding in a block-float format has no dtype of its own.
        let dtype = self.model.norm.rms.weight().dtype();
        let x = self.model.embed_tokens.forward(tokens)?.astype(dtype)?;
        &x * f64::from(x.dim(-1)?).sqrt()
    }

    fn layers(&self, x: Array, pass: &mut Pass<'_>) -> Result<Array> {
        let Body { per_layer, layers, .. } = &self.model;
        let vectors = per_layer.as_ref().map(|all| all.forward(pass.tokens(), &x)).transpose()?;
        layers.iter().zip(0..).try_fold(x, |x, (block, layer): (_, i32)| {
            let vector = vectors.as_ref().map(|all| all.get((.., .., layer))).transpose()?;
            pass.block(block, (x, vector), Block::forward)
        })
    }

    fn norm(&self, x: &Array) -> Result<Array> {
        self.model.norm.forward(x)
    }

    fn head(&self, x: &Array) -> Result<Array> {
        let logits = match &self.lm_head {
            Some(head) => head.forward(x)?,
            None => self.model.embed_tokens.as_linear(x)?,
        };
        match self.logit_softcap {
            Some(cap) => (logits / cap)?.tanh()? * cap,
            None => Ok(logits),
        }
    }

    /// The published files have weights for keys and values even in the layers that share them.
    fn rename(&self, name: &str) -> Option<String> {
        let block = self.block_of(name).and_then(|block| self.model.layers.get(block));
        let shares = block.is_some_and(|block| matches!(block.self_attn.memory, Memory::Shared(_)));
        let is_unused =
            shares && [".k_proj.", ".k_norm.", ".v_proj."].iter().any(|part| name.contains(part));
        (!is_unused).then(|| name.to_owned())
    }

    fn convert(&self, tensors: &mut Weights, _: &Checkpoint) -> Result<()> {
        let names = ["gate_proj", "up_proj", "down_proj"].map(|name| (name, name));
        stack_experts(tensors, ["experts", "experts.switch_glu"], &names)
    }

    fn is_tunable(&self, path: &str) -> bool {
        !path.ends_with(".router.proj")
    }
}
