//! A Gated DeltaNet layer. Its state is not written in place: each pass gives a new one.

use mlx_rs::cuda::{Buffer, CHUNK, Grid, Input, Matrix, Program, Source, arguments, parts};
use mlx_rs::{Array, Dtype, Result};

use super::Format;
use super::norm::{Norm, Output};
use crate::cuda::{Span, is};
use crate::error::ensure;
use crate::layers::recipe::DeltaRecipe;

const THREADS: i32 = 128;
const MAX_HEADS: i32 = 1 << 10;
/// A longer line of the state would not fit the registers of its lanes.
const MAX_KEY_DIM: i32 = 256;

static CONVOLVE: Source = Source { name: "convolve", text: include_str!("convolve.cuh") };
static RULE: Source = Source { name: "delta_rule", text: include_str!("delta_rule.cuh") };
static GATED_NORM: Source = Source { name: "gated_norm", text: include_str!("gated_norm.cuh") };

pub(super) struct DeltaNet<'a> {
    inputs: [Matrix<'a>; 4],
    taps: &'a Array,
    rates: [&'a Array; 2],
    norm: Norm<'a>,
    output: Matrix<'a>,
    key_heads: i32,
    key_dim: i32,
    value_dim: i32,
    length_eps: f32,
}

/// The rows of a pass, which all its DeltaNet layers share.
pub(super) struct Rows<'a> {
    spans: &'a [Span],
    /// How many of each row's first tokens are padding, once a layer has needed that.
    padding: Option<Buffer>,
}

impl<'a> Rows<'a> {
    pub fn new(spans: &'a [Span]) -> Self {
        Self { spans, padding: None }
    }
}

impl<'a> DeltaNet<'a> {
    /// It adds so many outputs to the program: the convolution's state, and the rule's.
    pub const STATES: usize = 2;

    pub fn new(recipe: DeltaRecipe<'a>, format: Format) -> Option<Self> {
        let DeltaRecipe {
            inputs,
            taps,
            dt_bias,
            a_log,
            norm,
            output,
            key_heads,
            key_dim,
            value_dim,
            length_eps,
        } = recipe;
        let [qkv, gate, write, forget] = inputs.map(|layer| format.matrix(layer, format.hidden));
        let (inputs, rates) = ([qkv?, gate?, write?, forget?], [dt_bias, a_log]);
        let heads = Some(inputs[2].rows()).filter(|&heads| heads <= MAX_HEADS)?;
        let (width, &tap_count) = (heads * value_dim, taps.shape().get(1)?);
        let channels = 2 * key_heads * key_dim + width;
        let fits = inputs.map(|matrix| matrix.rows()) == [channels, width, heads, heads]
            && heads % key_heads == 0
            && key_dim % CHUNK == 0
            && key_dim <= MAX_KEY_DIM
            && tap_count > 1
            && is(taps, &[channels, tap_count, 1], format.dtype)
            && rates.iter().all(|rate| is(rate, &[heads], Dtype::Float32));
        let (norm, output) =
            (Norm::new(norm, value_dim, format.dtype)?, format.output(output, width)?);
        let layer =
            Self { inputs, taps, rates, norm, output, key_heads, key_dim, value_dim, length_eps };
        fits.then_some(layer)
    }

    /// `state` has a line for each row, or is empty at the start of their texts.
    pub fn record(
        &self,
        program: &mut Program,
        input: Input,
        Rows { spans, padding }: &mut Rows<'_>,
        state: &[Array],
    ) -> Result<Output<'_>> {
        let (&Self { key_heads, key_dim, value_dim, .. }, dtype) = (self, program.dtype());
        let ([channels, tap_count, _], heads) = (self.taps.dims()?, self.inputs[2].rows());
        let (rows, tokens) = (spans.len() as i32, input.tokens);
        let (kept, recalled) = ([rows, tap_count - 1, channels], [rows, heads, value_dim, key_dim]);
        let count = tokens / rows;
        let fits = spans.iter().all(|span| span.count == count)
            && match state {
                [first, second] => is(first, &kept, dtype) && is(second, &recalled, Dtype::Float32),
                _ => state.is_empty(),
            };
        ensure!(fits, InvalidArgument, "the recurrent state does not fit {rows} rows");
        // Padding comes first, and its zeros leave a state of zeros as it is.
        let skipped = spans.iter().map(|span| span.padding - span.len);
        let padding = *padding.get_or_insert_with(|| program.table(skipped));

        let [qkv, gates, writes, forgets] =
            self.inputs.each_ref().map(|it| program.project(it, input));
        let (mixed, out) =
            (program.scratch(&[tokens, channels]), program.scratch(&[tokens, heads, value_dim]));
        let (taps, before) = (program.input(self.taps)?, program.input(state.first())?);
        let after = program.output(&kept, dtype);
        program.launch(
            &CONVOLVE,
            &[("THREADS", THREADS)],
            Grid([tokens, parts(channels, THREADS), 1], THREADS, 0),
            &arguments![qkv?, mixed, taps, before, after, padding, count, channels, tap_count],
        )?;

        let [dt_bias, a_log] = self.rates.map(|rate| program.input(rate));
        let (before, after) =
            (program.input(state.get(1))?, program.output(&recalled, Dtype::Float32));
        program.launch(
            &RULE,
            &[
                ("HEADS", heads),
                ("KEY_HEADS", key_heads),
                ("KEY_DIM", key_dim),
                ("VALUE_DIM", value_dim),
                ("THREADS", THREADS),
            ],
            Grid([parts(8 * value_dim, THREADS), heads, rows], THREADS, 0),
            &arguments![
                mixed,
                writes?,
                forgets?,
                dt_bias?,
                a_log?,
                before,
                after,
                out,
                count,
                self.length_eps
            ],
        )?;

        let all = [arguments![out, gates?, value_dim], Norm::bind(Some(&self.norm), program)?];
        program.launch(
            &GATED_NORM,
            &[],
            Grid([tokens * heads, 1, 1], 32, 0),
            all.as_flattened(),
        )?;
        Ok(Output::Product(&self.output, Input::new(out, tokens)))
    }
}
