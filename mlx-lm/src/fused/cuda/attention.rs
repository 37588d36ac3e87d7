//! An attention layer.

use mlx_rs::cuda::{Grid, Input, Matrix, Program, Source, arguments, parts};
use mlx_rs::nn::Rope;
use mlx_rs::{Dtype, Result};

use super::Format;
use super::norm::{Norm, Output};
use crate::cache::{Part, no_keys};
use crate::cuda::{Heads, Queries, Spans, is};
use crate::layers::recipe::{self, AttentionRecipe};
use crate::model::Model;

const WARPS: i32 = 4;

static ROTATE: Source = Source {
    name: "rotate",
    text: concat!(include_str!("../../cuda/rows.cuh"), include_str!("rotate.cuh")),
};

pub(super) struct Attention<'a> {
    pub heads: Heads,
    /// Their outputs, end to end, are the queries, keys and values.
    pub qkv: Vec<Matrix<'a>>,
    output: Matrix<'a>,
    norms: [Option<Norm<'a>>; 2],
    rope: Option<&'a Rope>,
    is_gated: bool,
    turning_gain: f32,
}

impl<'a> Attention<'a> {
    pub fn new(recipe: AttentionRecipe<'a>, format: Format, model: &'a Model) -> Option<Self> {
        let AttentionRecipe {
            qkv,
            output,
            norms,
            rope,
            head_dim,
            scale,
            softcap,
            is_gated,
            turning_gain,
        } = recipe;
        let matrix = |layer| format.matrix(recipe::Matrix::of_plain(layer), format.hidden);
        let [query, key, value] = qkv.map(matrix);
        let (apart, query_dim) = ([query?, key?, value?], head_dim << i32::from(is_gated));
        let (heads, kv_heads) = (apart[0].rows() / query_dim, apart[1].rows() / head_dim);
        let rows = [heads * query_dim, kv_heads * head_dim, kv_heads * head_dim];
        let output = format.output(output, heads * head_dim)?;
        let heads = Heads { heads, kv_heads, head_dim, scale, softcap };
        let turns = |rope: &Rope| {
            rope.dims() <= head_dim
                && rope
                    .freqs()
                    .is_none_or(|periods| is(periods, &[rope.dims() / 2], Dtype::Float32))
        };
        let fits =
            heads.are_served() && apart.map(|it| it.rows()) == rows && rope.is_none_or(turns);
        let [query_norm, key_norm] = norms.map(|norm| {
            norm.map_or(Some(None), |norm| Norm::new(norm, head_dim, format.dtype).map(Some))
        });
        let whole = model.factors.as_ref().and_then(|factors| matrix(&factors.find(&qkv)?.whole));
        fits.then_some(Self {
            heads,
            qkv: whole.map_or_else(|| apart.into(), |whole| vec![whole]),
            output,
            norms: [query_norm?, key_norm?],
            rope,
            is_gated,
            turning_gain,
        })
    }

    /// Stores the tokens' keys and values in block `block` of their rows, and gives the output.
    pub fn record(
        &self,
        program: &mut Program,
        input: Input,
        spans: &[(Spans, &Part<'_>)],
        block: usize,
    ) -> Result<Output<'_>> {
        let (Heads { heads, kv_heads, head_dim, .. }, bytes) = (self.heads, program.dtype().size());
        let width = self.qkv.iter().map(Matrix::rows).sum();
        let [qkv, queries, out] = [width, heads * head_dim, heads * head_dim]
            .map(|it| program.scratch(&[input.tokens, it]));
        let mut part = qkv;
        for matrix in &self.qkv {
            program.product(matrix, input, part, width)?;
            part = part.plus(matrix.rows() as usize * bytes);
        }

        let constants = [
            ("HEADS", heads),
            ("KV_HEADS", kv_heads),
            ("HEAD_DIM", head_dim),
            ("GATED", self.is_gated.into()),
            ("TURNING", self.rope.map_or(0, Rope::dims)),
            ("INTERLEAVED", self.rope.is_some_and(Rope::is_traditional).into()),
            ("WARPS", WARPS),
        ];
        let (base, scale) = self.rope.map_or((1.0, 1.0), |rope| (rope.base(), rope.scale()));
        let rotation = [
            &arguments![qkv, queries][..],
            &Norm::bind(self.norms[0].as_ref(), program)?,
            &Norm::bind(self.norms[1].as_ref(), program)?,
            &arguments![
                program.input(self.rope.and_then(Rope::freqs))?,
                base,
                scale,
                self.turning_gain
            ],
        ];
        let gates = self.is_gated.then(|| (qkv.plus(head_dim as usize * bytes), width));
        for (spans, part) in spans {
            let rows = part.blocks[block].ok_or_else(|| no_keys(block))?;
            let rows = rows.bind(program, &self.heads, spans)?;
            let blocks = [parts(spans.longest * (heads + 2 * kv_heads), WARPS), spans.count(), 1];
            let all = [&rows.arguments[..], &rotation.concat()].concat();
            program.launch(&ROTATE, &constants, Grid(blocks, 32 * WARPS, 0), &all)?;
            self.heads.attend(program, &rows, Queries { queries, out, gates })?;
        }
        Ok(Output::Product(&self.output, Input::new(out, input.tokens)))
    }
}
