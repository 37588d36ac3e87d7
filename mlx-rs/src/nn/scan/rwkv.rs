//! RWKV's recurrences.

use super::steps::{column, recur, row};
use super::{sequence, start};
use crate::Array;
use crate::error::Result;
use crate::nn::support::check_shape;

/// The time mixing of RWKV 6 (Peng et al., 2024): `y = rᵀ (s + diag(bonus) k vᵀ)`, then
/// `s = diag(decay) s + k vᵀ`. It returns every `y` and the last `s`.
///
/// `r`, `k` and `decay`, which lies between 0 and 1, are `[batch, steps, heads, size]`, and `bonus` is
/// `[heads, size]`. `v` and `y` are `[batch, steps, heads, width]`. `state` is
/// `[batch, heads, size, width]`, by default zeros.
#[doc(alias = "wkv6")]
pub fn rwkv6(
    r: &Array,
    k: &Array,
    v: &Array,
    decay: &Array,
    bonus: &Array,
    state: Option<&Array>,
) -> Result<(Array, Array)> {
    const NAME: &str = "rwkv6";
    let [batch, heads, width, size] =
        state_shape(NAME, v, &[("r", r), ("k", k), ("decay", decay)])?;
    check_shape(NAME, "bonus", bonus, &[heads, size])?;
    let (bonus, state) = (column(bonus)?, start(NAME, state, &[batch, heads, size, width])?);
    recur([row(r)?, column(k)?, row(v)?, column(decay)?], state, v, |[r, k, v, decay], s| {
        let written = (k * v)?;
        Ok((r.matmul(&(s + &bonus * &written)?)?, (written + decay * s)?))
    })
}

/// The time mixing of RWKV 7 (Peng et al., 2025): `s = s (diag(decay) + a bᵀ) + v kᵀ`, then
/// `y = s r`. It returns every `y` and the last `s`.
///
/// `r`, `decay`, `k`, `a` and `b` are `[batch, steps, heads, size]`. `v` and `y` are
/// `[batch, steps, heads, width]`. `state` is `[batch, heads, width, size]`, by default zeros.
#[doc(alias = "wkv7")]
pub fn rwkv7(
    r: &Array,
    decay: &Array,
    k: &Array,
    v: &Array,
    a: &Array,
    b: &Array,
    state: Option<&Array>,
) -> Result<(Array, Array)> {
    const NAME: &str = "rwkv7";
    let shape = state_shape(NAME, v, &[("r", r), ("decay", decay), ("k", k), ("a", a), ("b", b)])?;
    let inputs = [column(r)?, row(decay)?, row(k)?, column(v)?, column(a)?, row(b)?];
    recur(inputs, start(NAME, state, &shape)?, v, |[r, decay, k, v, a, b], s| {
        let s = (((s * decay)? + s.matmul(a)? * b)? + v * k)?;
        Ok((s.matmul(r)?, s))
    })
}

/// `[batch, heads, width, size]`, after checking that the `keyed` inputs suit `values` and each other.
fn state_shape(function: &str, values: &Array, keyed: &[(&str, &Array)]) -> Result<[i32; 4]> {
    let [batch, steps, heads, width] = sequence(function, values)?;
    let [.., size] = sequence::<4>(function, keyed[0].1)?;
    for (name, input) in keyed {
        check_shape(function, name, input, &[batch, steps, heads, size])?;
    }
    Ok([batch, heads, width, size])
}
