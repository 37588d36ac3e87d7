//! Which expert each token of a product goes to.

use super::{Buffer, Grid, Program, Source, arguments, parts};
use crate::Dtype;
use crate::error::Result;

/// The sorting kernel has a thread for each.
pub const MAX_EXPERTS: i32 = 1024;

/// So few tokens seldom share an expert, and are not worth a launch to sort them.
const MAX_UNSORTED: i32 = 32;

static ROUTES: Source = Source { name: "routes", text: include_str!("routes.cuh") };

/// The tokens of a product, in runs that each have one expert.
#[derive(Clone, Copy)]
pub struct Routes {
    pub(super) run_count: i32,
    pub(super) run_length: i32,
    /// The kernel's `experts`, `runs` and `order`.
    pub(super) buffers: [Buffer; 3],
}

/// Which row of its input each routed token reads.
#[derive(Clone, Copy)]
pub enum Sources {
    /// So many tokens in turn share a row.
    Shared(i32),
    /// A `u32` for each token.
    Listed(Buffer),
}

impl Sources {
    /// The kernels' `sources` and `copies`.
    pub(super) fn arguments(sources: Option<Self>) -> (Buffer, i32) {
        match sources.unwrap_or(Self::Shared(1)) {
            Self::Listed(sources) => (sources, 1),
            Self::Shared(copies) => (Buffer::NULL, copies),
        }
    }
}

impl Program {
    /// `experts` has a `u32` below `count` for each token.
    pub fn routes(&mut self, experts: Buffer, count: i32, tokens: i32) -> Result<Routes> {
        if tokens <= MAX_UNSORTED {
            let buffers = [experts, Buffer::NULL, Buffer::NULL];
            return Ok(Routes { run_count: tokens, run_length: 1, buffers });
        }
        let run_length = if tokens / count < 8 { 8 } else { 32 };
        let run_count = tokens.min(parts(tokens, run_length) + count);
        let order = self.scratch_of(&[tokens], Dtype::Int32);
        let runs = self.scratch_of(&[run_count, 3], Dtype::Int32);
        self.launch(
            &ROUTES,
            &[("THREADS", MAX_EXPERTS)],
            Grid([1; 3], MAX_EXPERTS, 0),
            &arguments![experts, tokens, run_length, order, runs, run_count],
        )?;
        Ok(Routes { run_count, run_length, buffers: [experts, runs, order] })
    }
}
