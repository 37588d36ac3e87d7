//! A port of the decoder in `scripts/fixtures/mistakes.py`, with every setting open to a mistake.

use mlx_rs::compare::{CompareOptions, Report, check, compare, record, tap_scope, tapped};
use mlx_rs::io::{Checkpoint, Weights, load_weights};
use mlx_rs::nn::{Activation, Dropout, Embedding, Linear};
use mlx_rs::prelude::*;

use crate::support::data;

pub const LENGTH: i32 = 10;
const WIDTH: i32 = 32;
const HEAD: i32 = 16;

#[derive(Clone, Tree)]
pub struct Decoder {
    pub tokens: Embedding,
    pub positions: Embedding,
    pub blocks: Vec<Block>,
    pub first_position: i32,
}

#[derive(Clone, Tree)]
pub struct Block {
    #[tree(rename = "norm.weight")]
    pub gain: Array,
    #[tree(rename = "norm.bias")]
    pub bias: Array,
    #[tree(rename = "mlp_norm.weight")]
    pub mlp_gain: Array,
    pub q: Linear,
    pub k: Linear,
    pub v: Linear,
    pub out: Linear,
    pub up: Linear,
    pub down: Linear,
    pub dropout: Dropout,
    pub activation: Activation,
    #[tree(skip)]
    pub settings: Settings,
}

#[derive(Clone)]
pub struct Settings {
    pub eps: f32,
    pub mlp_eps: f32,
    pub scale: f32,
    pub is_causal: bool,
    pub mask: Option<Array>,
    /// Whether attention is written with a softmax, and not as the library's one call.
    pub is_by_hand: bool,
    pub base: f32,
    pub is_traditional: bool,
    pub query_offset: i32,
}

impl Block {
    fn new() -> Result<Self> {
        let (linear, vector) =
            (|| Linear::new(WIDTH, WIDTH, ()), || ops::ones(WIDTH, Dtype::Float32));
        Ok(Self {
            gain: vector()?,
            bias: vector()?,
            mlp_gain: vector()?,
            q: linear()?,
            k: linear()?,
            v: linear()?,
            out: linear()?,
            up: linear()?,
            down: linear()?,
            dropout: Dropout::new(0.0)?,
            activation: Activation::Gelu,
            settings: Settings {
                eps: 1e-5,
                mlp_eps: 1e-5,
                scale: 0.25,
                is_causal: true,
                mask: None,
                is_by_hand: false,
                base: 1e4,
                is_traditional: false,
                query_offset: 0,
            },
        })
    }

    fn forward(&self, x: &Array) -> Result<Array> {
        let s = &self.settings;
        let normed = tapped("norm", fast::layer_norm(x, &self.gain, &self.bias, s.eps)?);
        let heads = |name, projection: &Linear| {
            tapped(name, projection.forward(&normed)?).unflatten(-1, [-1, HEAD])?.swapaxes(1, 2)
        };
        let (q, k, v) = (heads("q", &self.q)?, heads("k", &self.k)?, heads("v", &self.v)?);
        let rope = fast::RopeOptions::new().base(s.base).traditional(s.is_traditional);
        let q = tapped("rope", fast::rope(&q, HEAD, s.query_offset, rope.clone())?);
        let k = tapped("rope", fast::rope(&k, HEAD, 0, rope)?);
        let attended = self.attend(&q, &k, &v)?.swapaxes(1, 2)?.flatten(2, 3)?;
        let x = (x + tapped("out", self.out.forward(&attended)?))?;

        let normed = tapped("mlp_norm", fast::rms_norm(&x, &self.mlp_gain, s.mlp_eps)?);
        let wide = tapped("up", self.up.forward(&normed)?);
        let wide = tapped("activation", self.activation.forward(&wide)?);
        x + self.dropout.forward(&tapped("down", self.down.forward(&wide)?))
    }

    fn attend(&self, q: &Array, k: &Array, v: &Array) -> Result<Array> {
        let Settings { scale, is_causal, is_by_hand, ref mask, .. } = self.settings;
        if !is_by_hand {
            let plain = if is_causal { Mask::Causal } else { Mask::None };
            let mask = mask.as_ref().map_or(plain, Mask::Array);
            return fast::scaled_dot_product_attention(q, k, v, scale, mask);
        }
        let mut scores = (q.matmul(&k.swapaxes(2, 3)?)? * scale)?;
        if is_causal {
            scores = ops::select(&nn::causal_mask(LENGTH, LENGTH)?, scores, f32::NEG_INFINITY)?;
        }
        scores.softmax(-1)?.matmul(v)
    }
}

impl Decoder {
    /// The right port.
    pub fn new() -> Result<Self> {
        Self::with_weights(|_| Ok(()))
    }

    pub fn with_weights(edit: impl FnOnce(&mut Weights) -> Result<()>) -> Result<Self> {
        let mut model = Self {
            tokens: Embedding::new(20, WIDTH)?,
            positions: Embedding::new(LENGTH + 2, WIDTH)?,
            blocks: vec![Block::new()?; 3],
            first_position: 0,
        };
        let mut weights = load_weights(data("mistakes/decoder"), ())?;
        edit(&mut weights)?;
        nn::load(&mut model, weights, ())?;
        Ok(model)
    }

    pub fn forward(&self) -> Result<Array> {
        let ids = tapped("input", reference()?.read("input")?);
        let first = self.first_position;
        let positions = ops::arange(first, first + LENGTH, 1, Dtype::Int32)?;
        let tokens = tapped("tokens", self.tokens.forward(&ids)?);
        let mut x = (tokens + tapped("positions", self.positions.forward(&positions)?))?;
        for (index, block) in self.blocks.iter().enumerate() {
            let name = format!("blocks.{index}");
            x = tapped(&name, tap_scope(&name, || block.forward(&x))?);
        }
        Ok(x)
    }

    /// Checks the output of each block alone, so that only running it again can tell a cause.
    pub fn check_blocks(&self, options: CompareOptions<'_>) -> Result<Report> {
        let is_block = |name: &str| name.starts_with("blocks.") && name.len() == "blocks.0".len();
        check(reference()?, options.filter(is_block).weights(self), || self.forward())
    }

    /// Compares a recording of every submodule, as `mlx compare` does with two files.
    pub fn compare_recording(&self) -> Result<Report> {
        compare(record(|| self.forward())?.1, reference()?, ())
    }
}

pub fn reference() -> Result<Checkpoint> {
    Checkpoint::open(data("mistakes/decoder-reference"), ())
}
