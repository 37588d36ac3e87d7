//! The gated delta rule of linear attention.

use crate::array::Array;
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::ffi::{self, ArrayList};
use crate::ops::promote::{floating, promote};
use crate::ops::{ones, zeros};
use crate::options::options;

options! {
    /// Options of [`gated_delta_update`].
    pub struct GatedDeltaOptions<'a> {
        /// The state that an earlier call returned. The default is zeros.
        state: &'a Array,
        /// `[batch, positions]` booleans. Where one is false the state stays and the output is zero.
        mask: &'a Array,
    }
}

/// Runs the gated delta rule over a sequence, and returns the output and the last state.
///
/// At each position the state decays, `S = g S`, moves towards the value,
/// `S += beta (v - S k) kᵀ`, and is read, `y = S q`. The state is `f32`; the other inputs are first
/// rounded to the type of `q` and `k`. Several value heads may share a key head. One call takes
/// at most 2²⁰ positions.
///
/// | Array | Shape |
/// |---|---|
/// | `q`, `k` | `[batch, positions, key heads, key features]` |
/// | `v`, the output | `[batch, positions, value heads, value features]` |
/// | `gates` | `[batch, positions, value heads]`, or with `key features` after that |
/// | `beta` | `[batch, positions, value heads]` |
/// | The state | `[batch, value heads, value features, key features]` |
pub fn gated_delta_update<'a>(
    q: &Array,
    k: &Array,
    v: &Array,
    gates: &Array,
    beta: &Array,
    options: impl Into<GatedDeltaOptions<'a>>,
) -> Result<(Array, Array)> {
    update([q, k, v, gates, beta], options.into())
        .map_err(|error| error.context("gated_delta_update"))
}

fn update(inputs: [&Array; 5], options: GatedDeltaOptions<'_>) -> Result<(Array, Array)> {
    let ([q, k, v, gates, beta], GatedDeltaOptions { state, mask }) = (inputs, options);
    let ([batch, positions, key_heads, key_width], [_, _, heads, width]) = (q.dims()?, v.dims()?);
    let state_shape = [batch, heads, width, key_width];
    let by_feature = [batch, positions, heads, key_width];
    let needs: [(_, _, &[i32]); 6] = [
        ("k", Some(k), q.shape()),
        ("v", Some(v), &[batch, positions, heads, width]),
        ("gates", Some(gates), &by_feature[..gates.ndim().clamp(3, 4)]),
        ("beta", Some(beta), &by_feature[..3]),
        ("state", state, &state_shape),
        ("mask", mask, &by_feature[..2]),
    ];
    for (name, array, shape) in needs {
        let Some(array) = array else { continue };
        ensure!(array.shape() == shape, "{name} is {}, but must be {shape:?}", array.summary());
    }
    let is_complex = inputs.into_iter().chain(state).any(|array| array.dtype().is_complex());
    ensure!(!is_complex, "the inputs must be real");
    let is_shared = key_heads > 0 && heads % key_heads == 0;
    ensure!(is_shared, "{heads} value heads cannot share {key_heads} key heads");

    if q.size() == 0 || v.size() == 0 {
        let state = state.map_or_else(
            || zeros(state_shape, Dtype::Float32),
            |state| state.astype(Dtype::Float32),
        );
        return Ok((zeros(v.shape(), floating(promote(q.dtype(), k.dtype())))?, state?));
    }
    // Without a fused kernel, MLX adds nodes for each.
    const MAX_POSITIONS: i32 = 1 << 20;
    ensure!(
        positions <= MAX_POSITIONS,
        "{positions} positions is over the limit of {MAX_POSITIONS}"
    );
    // Metal's kernel reads one gate for each head. MLX does not use it if there is a mask.
    let all = (gates.ndim() == 4).then(|| ones([batch, positions], Dtype::Bool)).transpose()?;
    let results =
        ffi::fast::gated_delta_update(&ArrayList::new(inputs)?, state, mask.or(all.as_ref()))?;
    ffi::array::exactly(results).map(Into::into)
}
