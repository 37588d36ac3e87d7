//! State-space models and linear attention.
//!
//! A recurrence runs either one position at a time (`steps`) or many at once (`chunks`). Both cost
//! time linear in the length, backwards too. The state is kept in at least `float32`, and the output
//! has the values' dtype.

mod chunks;
mod conv;
mod delta;
mod mamba;
mod rwkv;
mod steps;

pub use conv::ssm_conv;
pub use delta::gated_delta_rule;
pub use mamba::selective_scan;
pub use rwkv::{rwkv6, rwkv7};

use super::support::{check_shape, widen};
use crate::error::{Result, ensure, invalid};
use crate::{Array, Dtype, ops};

fn sequence<const N: usize>(function: &str, x: &Array) -> Result<[i32; N]> {
    let dims = x.dims().ok().filter(|_| x.size() > 0);
    dims.ok_or_else(|| invalid!("{function}: {} must have {N} axes, none empty", x.summary()))
}

fn start(function: &str, state: Option<&Array>, shape: &[i32]) -> Result<Array> {
    let Some(state) = state else { return ops::zeros(shape, Dtype::Float32) };
    check_shape(function, "the state", state, shape)?;
    widen(state)
}

/// The groups and size of two inputs that have a vector for each group of the heads of `values`.
fn group_shape(function: &str, values: &Array, keyed: [(&str, &Array); 2]) -> Result<[i32; 2]> {
    let [batch, steps, heads, _] = values.dims()?;
    let [_, _, groups, size] = sequence(function, keyed[0].1)?;
    ensure!(heads % groups == 0, "{function}: {heads} heads do not split into {groups} groups");
    for (name, input) in keyed {
        check_shape(function, name, input, &[batch, steps, groups, size])?;
    }
    Ok([groups, size])
}
