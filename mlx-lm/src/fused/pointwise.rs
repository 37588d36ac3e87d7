//! The two kernels that stand between a batch's matrix products.

use mlx_rs::fast::{CustomKernel, Launch};
use mlx_rs::{Array, Dtype, Result};

use super::heads::{Bound, Layout, Settings};
use crate::cache::in_place::Destination;
use crate::cuda::{Float, Header, is};
use crate::error::{ensure, error};

const THREADS: i32 = 256;
const PER_THREAD: i32 = 4;

/// Parts a layer's joined projections into heads, with their norms and RoPE, and stores the keys
/// and values.
pub(super) struct SplitHeads(Bound<CustomKernel>);

impl SplitHeads {
    /// As [`Bound::new`].
    pub(super) fn new(
        float: Float,
        settings: Settings,
        previous: Option<&Self>,
    ) -> Result<Option<Self>> {
        Ok(Bound::new(float, settings, previous.map(|it| &it.0), Self::kernel)?.map(Self))
    }

    fn kernel(layout: &Layout) -> Result<CustomKernel> {
        let header =
            layout.header(&[("THREADS", THREADS)], &[include_str!("cuda/split_heads.cuh")]);
        let inputs =
            ["qkv", "positions", "places", "keys", "values", "query_gain", "key_gain", "periods"];
        let body = format!(
            "fused::split_heads(qkv, positions, qkv_shape[0], {}, queries, \
             {{keys, values, keys_shape[0], keys_shape[2], places}});",
            layout.rotation
        );
        header.kernel("split_heads", &inputs, &["queries"], &body)
    }

    /// Takes a row and a position for each token, and gives a row of queries for each. The keys and
    /// values are in their places once those have been computed.
    ///
    /// # Safety
    /// Whatever reads the destination's buffers after that must be meant to see the change.
    pub(super) unsafe fn apply(
        &self,
        qkv: &Array,
        positions: &Array,
        Destination { buffers: [keys, values], places }: Destination<'_>,
    ) -> Result<Array> {
        let Layout { float: Float { dtype, .. }, heads, kv_heads, head_dim, .. } = self.0.layout;
        let (tokens, [height, _, columns, _]) = (qkv.dim(0)?, keys.dims()?);
        let all_heads = heads + 2 * kv_heads;
        let fits = is(qkv, &[tokens, all_heads * head_dim], dtype)
            && is(positions, &[tokens], Dtype::Int32)
            && is(places, &[3, tokens], Dtype::Uint32)
            && is(keys, &[height, kv_heads, columns, head_dim], dtype)
            && is(values, keys.shape(), dtype)
            && keys.size() > 0;
        let threads = tokens.checked_mul(all_heads * 32).filter(|_| fits).ok_or_else(|| {
            error!(InvalidArgument, "{:?} does not fit the cache {:?}", qkv.shape(), keys.shape())
        })?;
        let launch = Launch::new([threads, 1, 1], [THREADS, 1, 1]);
        let launch = launch.output([tokens, heads * head_dim], dtype)?;
        let inputs = [qkv, positions, places, keys, values].into_iter().chain(&self.0.constants);
        // SAFETY: `Layout::of` and the check above hold every array to the shape and type that the
        // kernel indexes, and it clamps the places. A whole warp writes each head of the queries. The
        // caller answers for the change to the buffers.
        Ok(unsafe { self.0.kernels.apply(inputs, &launch) }?.remove(0))
    }
}

/// `silu(gate) * up`, from one array that has both.
pub(super) struct Swiglu(Dtype, CustomKernel);

impl Swiglu {
    pub(super) fn new(float: Float) -> Result<Self> {
        let constants = [("THREADS", THREADS), ("PER_THREAD", PER_THREAD)];
        let header = Header::new(float, &constants, &[include_str!("cuda/swiglu.cuh")]);
        let body = "fused::swiglu(both, both_shape[1] / 2, out);";
        Ok(Self(float.dtype, header.kernel("swiglu", &["both"], &["out"], body)?))
    }

    /// Each row of `both` has a token's gate, and then its up.
    pub(super) fn apply(&self, both: &Array) -> Result<Array> {
        let (Self(dtype, kernel), [tokens, columns]) = (self, both.dims()?);
        let (width, shape) = (columns / 2, both.shape());
        let fits = is(both, &[tokens, 2 * width], *dtype);
        ensure!(fits, InvalidArgument, "{shape:?} is not a gate and an up in {dtype}");
        let blocks = (width - 1) / (THREADS * PER_THREAD) + 1;
        let launch = Launch::new([tokens, blocks * THREADS, 1], [1, THREADS, 1]);
        // SAFETY: The kernel stays inside each row, writes all of the output, and writes no input.
        Ok(unsafe { kernel.apply([both], &launch.output([tokens, width], *dtype)?) }?.remove(0))
    }
}
