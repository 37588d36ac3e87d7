//! The encoder and decoder of "Attention Is All You Need". Inputs are `[batch, positions, dims]`.

use super::support::{check_sizes, product};
use super::{Activation, Dropout, LayerNorm, Linear, MultiHeadAttention};
use crate::error::{Result, ensure};
use crate::fast::Mask;
use crate::options::options;
use crate::{Array, Tree, transforms};

options! {
    /// Options of [`Transformer`] and its parts.
    pub struct TransformerOptions {
        /// The width inside the feed-forward block. The default is `4 · dims`.
        mlp_dims: i32,
        /// The probability of dropout after attention and after the activation. The default is 0.
        dropout: f64 = 0.0,
        /// The default is [`Activation::Relu`].
        activation: Activation = Activation::Relu,
        /// Whether each block normalizes its input, as by default, or its sum with that input.
        norm_first: bool = true,
        /// Whether a gradient computes each layer's activations again instead of keeping them.
        checkpoint: bool = false,
    }
}

/// What both kinds of layer have besides attention and norms.
#[derive(Clone, Debug, Tree)]
struct Body {
    linear1: Linear,
    linear2: Linear,
    activation: Activation,
    dropout: Dropout,
    norm_first: bool,
    checkpoint: bool,
}

impl Body {
    fn new(dims: i32, options: TransformerOptions) -> Result<Self> {
        let TransformerOptions { mlp_dims, dropout, activation, norm_first, checkpoint } = options;
        let mlp_dims = mlp_dims.map_or_else(|| product(&[4, dims]), Ok)?;
        let (linear1, linear2) =
            (Linear::new(dims, mlp_dims, ())?, Linear::new(mlp_dims, dims, ())?);
        Ok(Self {
            linear1,
            linear2,
            activation,
            dropout: Dropout::new(dropout)?,
            norm_first,
            checkpoint,
        })
    }

    fn residual(
        &self,
        x: &Array,
        norm: &LayerNorm,
        block: impl FnOnce(&Array) -> Result<Array>,
    ) -> Result<Array> {
        if self.norm_first { x + block(&norm.forward(x)?) } else { norm.forward(&(x + block(x))?) }
    }

    /// Attends to `memory` or, without any, to `x` itself.
    fn attend(
        &self,
        x: &Array,
        (norm, attention): (&LayerNorm, &MultiHeadAttention),
        memory: Option<&Array>,
        mask: Mask<'_>,
    ) -> Result<Array> {
        self.residual(x, norm, |x| {
            let source = memory.unwrap_or(x);
            self.dropout.forward(&attention.forward(x, source, source, mask)?)
        })
    }

    fn feed_forward(&self, x: &Array, norm: &LayerNorm) -> Result<Array> {
        self.residual(x, norm, |x| {
            let hidden = self.activation.forward(&self.linear1.forward(x)?)?;
            self.linear2.forward(&self.dropout.forward(&hidden)?)
        })
    }
}

/// A [`Mask`] that can be the input of a transform.
#[derive(Clone, Tree)]
enum OwnedMask {
    None,
    Causal,
    Array(Array),
}

impl OwnedMask {
    fn new(mask: Mask<'_>) -> Self {
        match mask {
            Mask::None => Self::None,
            Mask::Causal => Self::Causal,
            Mask::Array(array) => Self::Array(array.clone()),
        }
    }

    fn borrow(&self) -> Mask<'_> {
        match self {
            Self::None => Mask::None,
            Self::Causal => Mask::Causal,
            Self::Array(array) => Mask::Array(array),
        }
    }
}

/// Self-attention and a feed-forward block, each added to its input.
#[derive(Clone, Debug, Tree)]
pub struct TransformerEncoderLayer {
    attention: MultiHeadAttention,
    ln1: LayerNorm,
    ln2: LayerNorm,
    #[tree(flatten)]
    body: Body,
}

impl TransformerEncoderLayer {
    /// A layer with random parameters.
    pub fn new(dims: i32, heads: i32, options: impl Into<TransformerOptions>) -> Result<Self> {
        Ok(Self {
            attention: MultiHeadAttention::new(dims, heads, ())?,
            ln1: LayerNorm::new(dims, ())?,
            ln2: LayerNorm::new(dims, ())?,
            body: Body::new(dims, options.into())?,
        })
    }

    /// Maps `[batch, positions, dims]` to the same shape.
    pub fn forward(&self, x: &Array, mask: Mask<'_>) -> Result<Array> {
        if !self.body.checkpoint {
            return self.apply(x, mask);
        }
        let input = (self.clone(), x.clone(), OwnedMask::new(mask));
        transforms::checkpoint(|(layer, x, mask)| layer.apply(x, mask.borrow()), &input)
    }

    fn apply(&self, x: &Array, mask: Mask<'_>) -> Result<Array> {
        let x = self.body.attend(x, (&self.ln1, &self.attention), None, mask)?;
        self.body.feed_forward(&x, &self.ln2)
    }
}

/// Self-attention, attention to an encoder's output, and a feed-forward block.
#[derive(Clone, Debug, Tree)]
pub struct TransformerDecoderLayer {
    self_attention: MultiHeadAttention,
    cross_attention: MultiHeadAttention,
    ln1: LayerNorm,
    ln2: LayerNorm,
    ln3: LayerNorm,
    #[tree(flatten)]
    body: Body,
}

impl TransformerDecoderLayer {
    /// A layer with random parameters.
    pub fn new(dims: i32, heads: i32, options: impl Into<TransformerOptions>) -> Result<Self> {
        Ok(Self {
            self_attention: MultiHeadAttention::new(dims, heads, ())?,
            cross_attention: MultiHeadAttention::new(dims, heads, ())?,
            ln1: LayerNorm::new(dims, ())?,
            ln2: LayerNorm::new(dims, ())?,
            ln3: LayerNorm::new(dims, ())?,
            body: Body::new(dims, options.into())?,
        })
    }

    /// Maps `[batch, positions, dims]` to the same shape, attending to `memory` too.
    pub fn forward(
        &self,
        x: &Array,
        memory: &Array,
        x_mask: Mask<'_>,
        memory_mask: Mask<'_>,
    ) -> Result<Array> {
        if !self.body.checkpoint {
            return self.apply(x, memory, x_mask, memory_mask);
        }
        let input =
            (self.clone(), x.clone(), memory.clone(), [x_mask, memory_mask].map(OwnedMask::new));
        transforms::checkpoint(
            |(layer, x, memory, masks)| {
                layer.apply(x, memory, masks[0].borrow(), masks[1].borrow())
            },
            &input,
        )
    }

    fn apply(
        &self,
        x: &Array,
        memory: &Array,
        x_mask: Mask<'_>,
        memory_mask: Mask<'_>,
    ) -> Result<Array> {
        let x = self.body.attend(x, (&self.ln1, &self.self_attention), None, x_mask)?;
        let x =
            self.body.attend(&x, (&self.ln2, &self.cross_attention), Some(memory), memory_mask)?;
        self.body.feed_forward(&x, &self.ln3)
    }
}

const MAX_LAYERS: i32 = 4096;

macro_rules! stack {
    ($(#[$doc:meta])* $stack:ident of $layer:ident($($argument:ident: $type:ty),+)) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Tree)]
        pub struct $stack {
            layers: Vec<$layer>,
            ln: LayerNorm,
        }

        impl $stack {
            /// `depth` layers, at most 4,096, with random parameters.
            pub fn new(
                depth: i32,
                dims: i32,
                heads: i32,
                options: impl Into<TransformerOptions>,
            ) -> Result<Self> {
                check_sizes(stringify!($stack), &[depth, dims, heads])?;
                ensure!(depth <= MAX_LAYERS, "{depth} layers is over the limit of {MAX_LAYERS}");
                let options = options.into();
                let layers = (0..depth).map(|_| $layer::new(dims, heads, options.clone()));
                Ok(Self { layers: layers.collect::<Result<_>>()?, ln: LayerNorm::new(dims, ())? })
            }

            /// The layers, without the final norm.
            pub fn layers(&self) -> &[$layer] {
                &self.layers
            }

            /// Applies each layer, and then the norm.
            pub fn forward(&self, x: &Array, $($argument: $type),+) -> Result<Array> {
                let apply = |x: Array, layer: &$layer| layer.forward(&x, $($argument),+);
                self.ln.forward(&self.layers.iter().try_fold(x.clone(), apply)?)
            }
        }
    };
}

stack! {
    /// Encoder layers and a final norm. With [`Mask::Causal`] it is the body of a language model.
    TransformerEncoder of TransformerEncoderLayer(mask: Mask<'_>)
}

stack! {
    /// Decoder layers and a final norm.
    TransformerDecoder of TransformerDecoderLayer(
        memory: &Array, x_mask: Mask<'_>, memory_mask: Mask<'_>
    )
}

/// An encoder, and a decoder that attends to its output.
#[derive(Clone, Debug, Tree)]
pub struct Transformer {
    encoder: TransformerEncoder,
    decoder: TransformerDecoder,
}

impl Transformer {
    /// A model with random parameters.
    pub fn new(
        dims: i32,
        heads: i32,
        encoder_depth: i32,
        decoder_depth: i32,
        options: impl Into<TransformerOptions>,
    ) -> Result<Self> {
        let options = options.into();
        let encoder = TransformerEncoder::new(encoder_depth, dims, heads, options.clone())?;
        Ok(Self { encoder, decoder: TransformerDecoder::new(decoder_depth, dims, heads, options)? })
    }

    /// The encoder, to run once for a whole generation.
    pub fn encoder(&self) -> &TransformerEncoder {
        &self.encoder
    }

    /// The decoder.
    pub fn decoder(&self) -> &TransformerDecoder {
        &self.decoder
    }

    /// Encodes `source`, and decodes `target` against it.
    pub fn forward(
        &self,
        source: &Array,
        target: &Array,
        source_mask: Mask<'_>,
        target_mask: Mask<'_>,
        memory_mask: Mask<'_>,
    ) -> Result<Array> {
        let memory = self.encoder.forward(source, source_mask)?;
        self.decoder.forward(target, &memory, target_mask, memory_mask)
    }
}
