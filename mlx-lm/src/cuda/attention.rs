//! Attention in which every token has a row and a position of its own.
//!
//! MLX would need a mask. With one it runs a token's attention as a dozen plain operations, and for a
//! prompt it has cuDNN compile a plan for each new length.

use mlx_rs::cuda::{Buffer, CHUNK, Grid, Program, Source, arguments, multiprocessors, parts};
use mlx_rs::{Dtype, Result};

use super::rows::Bound;

const MAX_HEADS: i32 = 1 << 10;
/// A wider head would not fit a warp's registers.
const MAX_HEAD_DIM: i32 = 256;

const PROMPT_WARPS: i32 = 8;
const SHORT_WARPS: i32 = 4;

/// A block that would take more turns at a row than this shares it with idle multiprocessors.
const MAX_UNSPLIT_TURNS: i32 = 4;
const MAX_SPLITS: i32 = 32;

macro_rules! source {
    ($name:literal) => {
        Source {
            name: $name,
            text: concat!(
                include_str!("rows.cuh"),
                include_str!("softmax.cuh"),
                include_str!(concat!($name, ".cuh"))
            ),
        }
    };
}

static SHORT: Source = source!("attend_short");
static JOIN: Source = source!("join");
static PROMPTS: Source = source!("attend_prompts");

/// An attention's sizes, and what it does to its scores.
#[derive(Clone, Copy)]
pub(crate) struct Heads {
    pub heads: i32,
    pub kv_heads: i32,
    pub head_dim: i32,
    pub scale: f32,
    pub softcap: Option<f32>,
}

/// The queries of a pass and the place for its result, both `[tokens, heads, head_dim]`.
#[derive(Clone, Copy)]
pub(crate) struct Queries {
    pub queries: Buffer,
    pub out: Buffer,
    /// The first token's first gate, and the elements from one token to the next. A head's gates
    /// follow its query.
    pub gates: Option<(Buffer, i32)>,
}

impl Heads {
    /// Whether the kernels can take these sizes. The other functions need that.
    pub fn are_served(&self) -> bool {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        (1..=MAX_HEADS).contains(&heads)
            && kv_heads > 0
            && heads % kv_heads == 0
            && (1..=MAX_HEAD_DIM).contains(&head_dim)
            && head_dim % CHUNK == 0
    }

    /// Attends from the tokens of some spans to their rows.
    pub fn attend(&self, program: &mut Program, rows: &Bound<'_>, queries: Queries) -> Result<()> {
        let (Self { heads, kv_heads, head_dim, scale, softcap }, spans) = (*self, rows.spans);
        let (Queries { queries, out, gates }, cap) = (queries, softcap.unwrap_or(0.0));
        let positions = if head_dim > 128 { 32 } else { 64 };
        // Shared memory has no room for a prompt's keys in `f32`.
        let is_staged = spans.are_prompts && program.dtype() != Dtype::Float32;
        let warps = if is_staged { PROMPT_WARPS } else { SHORT_WARPS };
        let constants = [
            ("HEADS", heads),
            ("KV_HEADS", kv_heads),
            ("HEAD_DIM", head_dim),
            ("CAPPED", softcap.is_some().into()),
            ("GATED", gates.is_some().into()),
            ("WARPS", warps),
            ("POSITIONS", positions),
        ];
        let (gates, stride) = gates.unwrap_or((Buffer::NULL, 0));
        let launch = |program: &mut Program, source, grid, partials: Buffer, splits: i32| {
            let own = arguments![queries, out, gates, stride, scale, cap, partials, splits];
            program.launch(source, &constants, grid, &[&rows.arguments[..], &own].concat())
        };
        let (most_queries, count) = (spans.longest.saturating_mul(heads / kv_heads), spans.count());

        if is_staged {
            let stage = positions * (16 * parts(head_dim, 64) + 5) * 16;
            let blocks = [parts(most_queries, 16 * warps), kv_heads, count];
            let grid = Grid(blocks, 32 * warps, 2 * stage as usize);
            return launch(program, &PROMPTS, grid, Buffer::NULL, 1);
        }
        let (tiles, turns) = (parts(most_queries, 8), parts(rows.most_seen, 16 * warps));
        let idle = 2 * multiprocessors() / tiles.saturating_mul(kv_heads * count);
        let splits =
            if turns > MAX_UNSPLIT_TURNS { idle.clamp(1, turns.min(MAX_SPLITS)) } else { 1 };
        let partial = head_dim + 2;
        let shared = (warps * 8 * partial) as usize * size_of::<f32>();
        let grid = Grid([tiles * splits, kv_heads, count], 32 * warps, shared);
        if splits == 1 {
            return launch(program, &SHORT, grid, Buffer::NULL, 1);
        }
        program.scope(|program| {
            let shape = [count, kv_heads, 8 * tiles, splits, partial];
            let partials = program.scratch_of(&shape, Dtype::Float32);
            launch(program, &SHORT, grid, partials, splits)?;
            launch(
                program,
                &JOIN,
                Grid([8 * tiles, kv_heads, count], head_dim, 0),
                partials,
                splits,
            )
        })
    }
}
