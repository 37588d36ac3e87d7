//! A whole pass on CUDA, from its tokens to its logits, as one node of MLX's graph.
//!
//! Each part's `new` checks every shape and type that its kernels rely on, and gives `None` if they
//! cannot take it. Its `record` adds its launches to the pass's program.

mod attention;
mod delta_net;
mod feed_forward;
mod norm;

use mlx_rs::cuda::{self, CHUNK, Matrix, Program};
use mlx_rs::nn::Weight;
use mlx_rs::ops::QuantizationMode;
use mlx_rs::prelude::*;

use self::attention::Attention;
use self::delta_net::DeltaNet;
use self::feed_forward::FeedForward;
use self::norm::{Norm, Output, Stream};
use crate::cache::InPlace;
use crate::cuda::{Heads, Spans};
use crate::error::ensure;
use crate::layers::recipe::{self, BlockRecipe, MixerRecipe, Recipe};
use crate::model::Model;
use crate::models;

/// A wider token would not fit the registers of a norm's block.
const MAX_HIDDEN: i32 = 1 << 15;
/// This keeps the rows of a pass, and the runs of its experts, within the side of a grid.
const MAX_TOKENS: usize = 60_000;

pub(crate) struct CudaPlan<'a> {
    dtype: Dtype,
    embedding: Matrix<'a>,
    embedding_scale: f32,
    blocks: Vec<Block<'a>>,
    norm: Norm<'a>,
    head: Matrix<'a>,
    logit_softcap: Option<f64>,
}

struct Block<'a> {
    input_norms: [Norm<'a>; 2],
    mixer: Mixer<'a>,
    feed_forward: FeedForward<'a>,
    output_norms: [Option<Norm<'a>>; 2],
}

enum Mixer<'a> {
    Attention(Attention<'a>),
    DeltaNet(DeltaNet<'a>),
}

/// What all the parts of a model must agree on.
#[derive(Clone, Copy)]
struct Format {
    dtype: Dtype,
    hidden: i32,
}

impl Format {
    /// A layer that has no experts, and `columns` inputs.
    fn matrix<'a>(self, layer: recipe::Matrix<'a>, columns: i32) -> Option<Matrix<'a>> {
        self.stack(layer, columns).filter(|matrix| matrix.experts().is_none())
    }

    /// One whose output is added to the residual stream.
    fn output<'a>(self, layer: recipe::Matrix<'a>, columns: i32) -> Option<Matrix<'a>> {
        self.matrix(layer, columns).filter(|matrix| matrix.rows() == self.hidden)
    }

    fn stack<'a>(self, layer: recipe::Matrix<'a>, columns: i32) -> Option<Matrix<'a>> {
        let (weight, groups) = match layer.weight {
            Weight::Dense(weight) => (weight, None),
            Weight::Quantized(it) if it.quantization().mode() == QuantizationMode::Affine => {
                (it.packed(), Some([it.scales(), it.biases()?]))
            }
            _ => return None,
        };
        let matrix = Matrix::new(self.dtype, columns, weight, groups, layer.bias);
        matrix.filter(|_| layer.weight.shape().last() == Some(&columns))
    }
}

impl<'a> CudaPlan<'a> {
    /// `None` for a model or device that the kernels do not serve.
    pub(crate) fn new(model: &'a Model) -> Option<Self> {
        cuda::is_enabled().then(|| Self::for_any_device(model)).flatten()
    }

    pub(super) fn for_any_device(model: &'a Model) -> Option<Self> {
        let Recipe { embedding, embedding_scale, blocks, norm, head, logit_softcap } =
            models::recipe(&*model.decoder).filter(|recipe| !recipe.blocks.is_empty())?;
        let (dtype, hidden) = (model.dtype(), model.config.hidden_size);
        let format = Some(Format { dtype, hidden })
            .filter(|_| hidden <= MAX_HIDDEN && hidden % CHUNK == 0)?;
        let vocabulary =
            |layer| format.matrix(layer, hidden).filter(|it| it.rows() == model.config.vocab_size);
        let blocks = blocks.into_iter().map(|block| Block::new(block, format, model));
        Some(Self {
            dtype,
            embedding: vocabulary(embedding)?,
            embedding_scale: embedding_scale.unwrap_or(1.0) as f32,
            blocks: blocks.collect::<Option<_>>()?,
            norm: Norm::new(norm, hidden, dtype)?,
            head: vocabulary(head)?,
            logit_softcap,
        })
    }

    /// For each block, the heads whose keys and values it keeps.
    pub(super) fn heads(&self) -> impl Iterator<Item = Option<Heads>> {
        self.blocks.iter().map(|block| match &block.mixer {
            Mixer::Attention(attention) => Some(attention.heads),
            Mixer::DeltaNet(_) => None,
        })
    }

    #[cfg(test)]
    pub(super) fn qkv_products(&self) -> Vec<usize> {
        let count = |block: &Block<'_>| match &block.mixer {
            Mixer::Attention(attention) => attention.qkv.len(),
            Mixer::DeltaNet(_) => 0,
        };
        self.blocks.iter().map(count).collect()
    }

    /// Whether one pass can take so many tokens.
    pub(crate) fn takes(&self, tokens: usize) -> bool {
        (1..=MAX_TOKENS).contains(&tokens)
    }

    /// Adds `tokens`, which are those of the cache's spans in turn, to its rows. It gives the logits
    /// after each token that `picks` numbers, and an array that is ready when the rows are.
    ///
    /// # Safety
    /// Whatever reads the cache's buffers after these are computed must be meant to see the change.
    pub(crate) unsafe fn pass(
        &self,
        tokens: &Array,
        picks: &[u32],
        cache: InPlace<'_>,
    ) -> Result<(Array, Array)> {
        let InPlace { parts, mut states, after } = cache;
        let mut program = Program::new(self.dtype)?;
        let (mut count, mut sorted, mut all_spans) = (0, Vec::new(), Vec::new());
        for part in &parts {
            sorted.extend(
                Spans::sort(&mut program, &part.spans, count).into_iter().map(|it| (it, part)),
            );
            count += part.spans.iter().map(|span| span.count).sum::<i32>();
            all_spans.extend(&part.spans);
        }
        let fits = self.takes(tokens.size())
            && tokens.size() == count as usize
            && picks.iter().all(|&pick| pick < count as u32)
            && states.len() == self.blocks.len();
        ensure!(fits, InvalidArgument, "a fused pass cannot take {:?} tokens", tokens.shape());

        let (hidden, picked) = (self.embedding.columns(), picks.len() as i32);
        let logits = program.output(&[picked, self.head.rows()], self.dtype);
        program.output(&[1], Dtype::Uint8);
        program.input(after.as_ref())?;
        let ids = program.input(&tokens.astype(Dtype::Uint32)?)?;
        let [values, normed] =
            [count, count.max(picked)].map(|rows| program.scratch(&[rows, hidden]));
        let stream = Stream { values, normed, tokens: count };
        program.take_rows(&self.embedding, (ids, count), self.embedding_scale, stream.values)?;

        let first_norm = &self.blocks[0].input_norms[0];
        let mut input = stream.add(&mut program, Output::None, None, first_norm, None)?;
        let picks = (program.table(picks.iter().map(|&pick| pick as i32)), picked);
        let mut rows = delta_net::Rows::new(&all_spans);
        for (index, block) in self.blocks.iter().enumerate() {
            let Block { input_norms, mixer, feed_forward, output_norms } = block;
            input = program.scope(|program| {
                let mixed = match mixer {
                    Mixer::Attention(it) => it.record(program, input, &sorted, index)?,
                    Mixer::DeltaNet(it) => it.record(
                        program,
                        input,
                        &mut rows,
                        states[index].as_deref().map_or(&[], |it| it),
                    )?,
                };
                stream.add(program, mixed, output_norms[0].as_ref(), &input_norms[1], None)
            })?;
            let (next_norm, picks) = match self.blocks.get(index + 1) {
                Some(next) => (&next.input_norms[0], None),
                None if picked > 0 => (&self.norm, Some(picks)),
                None => break,
            };
            input = program.scope(|program| {
                let output = feed_forward.record(program, input)?;
                stream.add(program, output, output_norms[1].as_ref(), next_norm, picks)
            })?;
        }
        if picked > 0 {
            program.product(&self.head, input, logits, self.head.rows())?;
        }

        // SAFETY: Each part has checked its own arrays, and its rows hold its spans. The second output
        // is never read. The caller answers for the change to the buffers.
        let mut outputs = unsafe { program.finish() }?.into_iter();
        let [logits, done] = [(); 2].map(|()| outputs.next().expect("there are two outputs"));
        for (block, state) in self.blocks.iter().zip(&mut states) {
            if let (Mixer::DeltaNet(_), Some(state)) = (&block.mixer, state) {
                **state = outputs.by_ref().take(DeltaNet::STATES).collect();
            }
        }
        match self.logit_softcap {
            Some(cap) => Ok((((logits / cap)?.tanh()? * cap)?, done)),
            None => Ok((logits, done)),
        }
    }
}

impl<'a> Block<'a> {
    fn new(recipe: BlockRecipe<'a>, format: Format, model: &'a Model) -> Option<Self> {
        let BlockRecipe { input_norms, mixer, feed_forward, output_norms } = recipe;
        let norms = |both: [_; 2]| {
            let [first, second] = both.map(|norm| Norm::new(norm, format.hidden, format.dtype));
            Some([first?, second?])
        };
        Some(Self {
            input_norms: norms(input_norms)?,
            mixer: match mixer {
                MixerRecipe::Attention(it) => Mixer::Attention(Attention::new(it, format, model)?),
                MixerRecipe::DeltaNet(it) => Mixer::DeltaNet(DeltaNet::new(it, format)?),
            },
            feed_forward: FeedForward::new(feed_forward, format)?,
            output_norms: match output_norms {
                Some(both) => norms(both)?.map(Some),
                None => [None, None],
            },
        })
    }
}
