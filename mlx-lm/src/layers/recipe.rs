//! A decoder as the fused kernels take it.
//!
//! The functions that make a recipe name every field of every struct, so that a new one cannot be
//! passed over. Each gives `None` for a part that the kernels lack.

use std::any::Any;

use mlx_rs::Array;
use mlx_rs::nn::{Activation, Embedding, Linear, Rope, SwitchLinear, Weight};

use super::dense::Sandwich;
use super::{Attention, Block, DenseBlock, Experts, Mlp, Norm, Transformer};

pub(crate) struct Recipe<'a> {
    pub embedding: Matrix<'a>,
    pub embedding_scale: Option<f64>,
    pub blocks: Vec<BlockRecipe<'a>>,
    pub norm: &'a Norm,
    pub head: Matrix<'a>,
    pub logit_softcap: Option<f64>,
}

/// Two layers, each of which takes a norm of the residual stream and adds its output to that.
pub(crate) struct BlockRecipe<'a> {
    pub input_norms: [&'a Norm; 2],
    pub mixer: MixerRecipe<'a>,
    pub feed_forward: FeedForwardRecipe<'a>,
    pub output_norms: Option<[&'a Norm; 2]>,
}

pub(crate) enum MixerRecipe<'a> {
    Attention(AttentionRecipe<'a>),
    DeltaNet(DeltaRecipe<'a>),
}

/// The model's `Memory` has the window.
pub(crate) struct AttentionRecipe<'a> {
    /// They have no adapter.
    pub qkv: [&'a Linear; 3],
    pub output: Matrix<'a>,
    /// Of the queries and of the keys.
    pub norms: [Option<&'a Norm>; 2],
    pub rope: Option<&'a Rope>,
    pub head_dim: i32,
    pub scale: f32,
    pub softcap: Option<f32>,
    /// Whether each head's query is followed by a gate, whose sigmoid multiplies its output.
    pub is_gated: bool,
    /// It multiplies the features of a query that turn.
    pub turning_gain: f32,
}

/// The parts of a [`DeltaNet`](super::DeltaNet) whose activation is SiLU.
pub(crate) struct DeltaRecipe<'a> {
    /// The queries, keys and values; the output's gate; the rate of writing; that of forgetting.
    pub inputs: [Matrix<'a>; 4],
    /// `[channels, taps, 1]`
    pub taps: &'a Array,
    pub dt_bias: &'a Array,
    pub a_log: &'a Array,
    pub norm: &'a Norm,
    pub output: Matrix<'a>,
    pub key_heads: i32,
    pub key_dim: i32,
    pub value_dim: i32,
    /// Added to the squared length of a query or key.
    pub length_eps: f32,
}

pub(crate) enum FeedForwardRecipe<'a> {
    Dense(Gated<'a>),
    Sparse(MixtureRecipe<'a>),
}

/// `down(activation(gate x) * (up x))`
pub(crate) struct Gated<'a> {
    pub gate: Matrix<'a>,
    pub up: Matrix<'a>,
    pub down: Matrix<'a>,
    pub activation: Activation,
}

/// The `top_k` experts that the softmax of the router favours, weighted by it.
pub(crate) struct MixtureRecipe<'a> {
    pub router: Matrix<'a>,
    pub experts: Gated<'a>,
    pub top_k: i32,
    pub normalizes: bool,
    /// One more expert for every token, and the product whose sigmoid is its weight.
    pub shared: Option<(Gated<'a>, Matrix<'a>)>,
}

/// A weight, and the bias that is added to its product. A layer with an adapter has none.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub weight: &'a Weight,
    pub bias: Option<&'a Array>,
}

impl<'a> Matrix<'a> {
    pub fn of(layer: &'a Linear) -> Option<Self> {
        layer.is_plain().then(|| Self::of_plain(layer))
    }

    pub fn of_plain(layer: &'a Linear) -> Self {
        Self { weight: layer.weight(), bias: layer.bias() }
    }

    fn of_experts(layer: &'a SwitchLinear) -> Option<Self> {
        layer.is_plain().then(|| Self { weight: layer.weight(), bias: layer.bias() })
    }

    fn of_embedding(layer: &'a Embedding) -> Option<Self> {
        layer.is_plain().then(|| Self { weight: layer.weight(), bias: None })
    }
}

/// A block that the fused kernels may serve.
pub(crate) trait Fusable: Block {
    fn recipe(&self) -> Option<BlockRecipe<'_>>;
}

impl<'a> Recipe<'a> {
    /// The recipe of a decoder that is a [`Transformer`] of blocks `B`.
    pub fn of<B: Fusable>(decoder: &'a dyn Any) -> Option<Self> {
        let Transformer::<B> {
            embed_tokens,
            layers,
            norm,
            lm_head,
            embedding_scale,
            logit_softcap,
        } = decoder.downcast_ref()?;
        let embedding = Matrix::of_embedding(embed_tokens)?;
        Some(Self {
            embedding,
            embedding_scale: *embedding_scale,
            blocks: layers.iter().map(B::recipe).collect::<Option<_>>()?,
            norm,
            head: lm_head.as_ref().map_or(Some(embedding), Matrix::of)?,
            logit_softcap: *logit_softcap,
        })
    }
}

impl Fusable for DenseBlock {
    fn recipe(&self) -> Option<BlockRecipe<'_>> {
        let Self { input_layernorm, self_attn, post_attention_layernorm, mlp, sandwich } = self;
        let (second, output_norms) = match sandwich {
            Some(Sandwich { pre_feedforward_layernorm: pre, post_feedforward_layernorm: post }) => {
                (pre, Some([post_attention_layernorm, post]))
            }
            None => (post_attention_layernorm, None),
        };
        Some(BlockRecipe {
            input_norms: [input_layernorm, second],
            mixer: MixerRecipe::Attention(self_attn.recipe()?),
            feed_forward: FeedForwardRecipe::Dense(mlp.recipe()?),
            output_norms,
        })
    }
}

impl Attention {
    pub fn recipe(&self) -> Option<AttentionRecipe<'_>> {
        let Self {
            q_proj,
            k_proj,
            v_proj,
            o_proj,
            q_norm,
            k_norm,
            rope,
            head_dim,
            scale,
            softcap,
            window: _,
        } = self;
        Some(AttentionRecipe {
            qkv: Some([q_proj, k_proj, v_proj]).filter(|all| all.iter().all(|it| it.is_plain()))?,
            output: Matrix::of(o_proj)?,
            norms: [q_norm.as_ref(), k_norm.as_ref()],
            rope: rope.as_ref(),
            head_dim: *head_dim,
            scale: *scale,
            softcap: *softcap,
            is_gated: false,
            turning_gain: 1.0,
        })
    }
}

impl Mlp {
    pub fn recipe(&self) -> Option<Gated<'_>> {
        let Self { gate_proj, up_proj, down_proj, activation } = self;
        let [gate, up, down] = [gate_proj, up_proj, down_proj].map(Matrix::of);
        Some(Gated { gate: gate?, up: up?, down: down?, activation: *activation })
    }
}

impl Experts {
    pub fn recipe(&self) -> Option<Gated<'_>> {
        let Self { gate_proj, up_proj, down_proj, activation } = self;
        let [gate, up, down] = [gate_proj, up_proj, down_proj].map(Matrix::of_experts);
        Some(Gated { gate: gate?, up: up?, down: down?, activation: *activation })
    }
}
