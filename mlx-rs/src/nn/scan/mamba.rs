//! Mamba's recurrence.

use super::chunks::{Decays, in_chunks};
use super::steps::{column, recur, row};
use super::{group_shape, sequence, start};
use crate::Array;
use crate::error::Result;
use crate::nn::support::{check_shape, widen};

/// Mamba's selective scan (Gu and Dao, 2023): `h = exp(dt · a) h + dt · x bᵀ`, then `y = h c`. It
/// returns every `y` and the last `h`.
///
/// | | Shape |
/// |---|---|
/// | `x`, `y` | `[batch, steps, heads, width]`; for Mamba 1, a head is a channel and `width` is 1 |
/// | `dt` | `[batch, steps, heads]`, after its bias and softplus |
/// | `a` | `[heads]` for Mamba 2, or `[heads, size]` |
/// | `b`, `c` | `[batch, steps, groups, size]`; neighbouring heads share a group |
/// | `state` | `[batch, heads, width, size]`, by default zeros |
///
/// The skip connection, `d · x`, is the caller's to add. A position whose `dt` is 0 leaves the state as
/// it is, which masks padding.
///
/// With Mamba 2's `a`, the sequence is read in chunks of 64 positions (Dao and Gu, 2024), and a NaN or
/// infinity in the input can spoil the earlier outputs of its chunk.
#[doc(alias = "ssm_scan")]
pub fn selective_scan(
    x: &Array,
    dt: &Array,
    a: &Array,
    b: &Array,
    c: &Array,
    state: Option<&Array>,
) -> Result<(Array, Array)> {
    const NAME: &str = "selective_scan";
    let ([batch, steps, heads, width], [.., size]) = (sequence(NAME, x)?, sequence::<4>(NAME, b)?);
    check_shape(NAME, "dt", dt, &[batch, steps, heads])?;
    check_shape(NAME, "a", a, &[heads, size][..a.ndim().clamp(1, 2)])?;
    let [groups, _] = group_shape(NAME, x, [("b", b), ("c", c)])?;
    let (a, state) = (widen(a)?, start(NAME, state, &[batch, heads, width, size])?);
    if a.ndim() == 1 && steps > 1 {
        let (a, dt) = (a.reshape([groups, -1, 1, 1])?, column(dt)?);
        return in_chunks(NAME, [x, &dt, b, c], groups, state, |[x, dt, b, c], h| {
            Decays::from_logarithms(&(dt * &a)?)?.advance(h, c, b, &(dt * x)?)
        });
    }
    let a = a.reshape([heads, 1, -1])?;
    let (b, c) = (b.repeat(heads / groups, 2)?, c.repeat(heads / groups, 2)?);
    let inputs = [column(x)?, dt.expand_dims([3, 4])?, row(&b)?, column(&c)?];
    recur(inputs, state, x, |[x, dt, b, c], h| {
        let h = ((h * (dt * &a)?.exp())? + (dt * x)? * b)?;
        Ok((h.matmul(c)?, h))
    })
}
