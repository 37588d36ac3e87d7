//! Guesses from where in a tensor the errors lie.

use std::fmt;

use super::Cause;
use super::evidence::{Sides, distance};
use super::inputs::{centred, rows};
use crate::array::Array;
use crate::error::Result;
use crate::ops::{self, keepdims};

/// An error below this comes from a constant that is nearly right, more often than from a weight.
const SMALL: f64 = 1e-2;

/// A mistake that would fit what was seen. Unlike a [`Cause`], it was not confirmed and may be wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hint {
    kind: &'static str,
    message: String,
}

impl Hint {
    /// The [kind](Cause::kind) of cause that it points to first, or else `training_mode` or
    /// `unexplained`.
    pub fn kind(&self) -> &'static str {
        self.kind
    }

    pub(super) fn new(kind: &'static str, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// For a cause whose undoing left this `share` of the error.
    pub(super) fn partly(cause: &Cause, share: f64) -> Self {
        let percent = (100.0 * share).ceil();
        Self::new(cause.kind(), format!("{cause}, but leaves {percent}% of the error"))
    }
}

impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Looks at which sequences, positions and rows are wrong. `limit` is what rounding explains.
pub(super) fn from_rows(suspect: &Sides, limit: f64) -> Result<Option<Hint>> {
    let ndim = suspect.actual.ndim();
    if ndim == 3
        && let Some(hint) = from_sequences(&right_along(suspect, 0, limit)?)
    {
        return Ok(Some(hint));
    }
    if matches!(ndim, 2 | 3)
        && let Some(hint) = from_positions(&right_along(suspect, -2, limit)?)
    {
        return Ok(Some(hint));
    }
    let message = "each row is off by its own factor, as with a norm's wrong epsilon";
    Ok(is_scaled_by_row(suspect)?.then(|| Hint::new("epsilon", message)))
}

pub(super) fn from_size(error: f64) -> Option<Hint> {
    let message = "the error is small and everywhere, as with another variant of the activation or \
                   a norm's wrong epsilon";
    (error < SMALL).then(|| Hint::new("activation", message))
}

/// For each index of `axis`, whether that part of the tensor is right.
pub(super) fn right_along(suspect: &Sides, axis: i32, limit: f64) -> Result<Vec<bool>> {
    let Sides { actual, expected } = suspect.map(|x| x.moveaxis(axis, 0)?.flatten(1, -1))?;
    let squares = |x: &Array| x.square()?.sum(1);
    let errors = (squares(&(actual - &expected)?)? / squares(&expected))?.sqrt()?;
    errors.less_equal(limit.min(distance(&suspect.actual, &suspect.expected)? / 10.0))?.to_vec()
}

fn from_sequences(are_right: &[bool]) -> Option<Hint> {
    let message = "some sequences of the batch are right and others are wrong, as when padding is \
                   not masked";
    (are_right.contains(&true) && are_right.contains(&false)).then(|| Hint::new("mask", message))
}

fn from_positions(are_right: &[bool]) -> Option<Hint> {
    let right = are_right.iter().filter(|&&is_right| is_right).count();
    let leading = are_right.iter().take_while(|&&is_right| is_right).count();
    match (are_right, right) {
        ([false, _, .., true], 1) => Some(Hint::new(
            "mask",
            "only the last position is right, as when one side has no causal mask",
        )),
        ([true, _, .., false], 1) => Some(Hint::new(
            "attention_scale",
            "only the first position, which attends to itself alone, is right, as with a wrong \
             attention scale, RoPE, or query or key weight",
        )),
        ([true, .., false], _) if right == leading => Some(Hint::new(
            "mask",
            format!(
                "the first {right} positions are right, as with a window of {right} on one side, \
                 or padding from there on"
            ),
        )),
        _ => None,
    }
}

/// Whether a factor close to one for each row takes up most of the error.
fn is_scaled_by_row(suspect: &Sides) -> Result<bool> {
    let Sides { actual, expected } = suspect.map(|x| centred(&rows(x)?, -1))?;
    let error = distance(&actual, &expected)?;
    let energy = actual.square()?.sum(keepdims(-1))?;
    let factor = (&actual * &expected)?.sum(keepdims(-1))? / &energy;
    let factor = ops::select(&energy.greater(0)?, factor, 1)?;
    Ok(error < 0.3 && distance(&(actual * factor)?, &expected)? < error / 2.0)
}
