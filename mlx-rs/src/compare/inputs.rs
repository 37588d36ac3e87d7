//! The mistakes that recorded activations confirm, without running the port again.

use super::Cause;
use super::evidence::{Findings, Sides, distance, dot};
use super::rotary::SHIFTS;
use crate::array::Array;
use crate::error::Result;
use crate::index::slice;
use crate::ops::curve::Curve;
use crate::ops::{self, keepdims};

/// The epsilons of well-known models, the commonest first. The last is PyTorch's for `RMSNorm`.
pub(super) const EPSILONS: [f64; 8] =
    [1e-5, 1e-6, 1e-12, 1e-8, 1e-7, 1e-4, 1e-3, f32::EPSILON as f64];

/// A guess is tried on this many rows before it is tried on all of them.
const SAMPLED_ROWS: i32 = 32;
/// A line through each channel would fit fewer rows than this by luck.
const MIN_ROWS: i32 = 6;

/// Tests whether the two sides of `output` come from those of `input`, which has the same shape, by
/// two versions of one step. `limit` is the error that rounding explains.
pub(super) fn try_as_input(
    input: &Sides,
    output: &Sides,
    limit: f64,
    findings: &mut Findings,
) -> Result<()> {
    let (input, output) = (input.map(rows)?, output.map(rows)?);
    let (few_in, few_out) = (input.map(sample)?, output.map(sample)?);

    let closest = |x: &Array, y: &Array| least(Curve::ALL, |curve| distance(&curve.apply(x)?, y));
    if let Some((actual, error)) = closest(&few_in.actual, &few_out.actual)?
        && error <= limit
        && let Some((expected, _)) = closest(&few_in.expected, &few_out.expected)?
        && expected != actual
    {
        let left = distance(&expected.apply(&input.actual)?, &output.expected)?;
        let (actual, expected) = (actual.name(), expected.name());
        findings.offer(left, Cause::Activation { actual, expected });
    }

    if few_in.actual.dim(0)? < MIN_ROWS {
        return Ok(());
    }
    for is_centred in [false, true] {
        let norm = |x: &Array, eps| normalized(x, eps, is_centred);
        let (gain, bias) = line(&norm(&few_in.actual, EPSILONS[0])?, &few_out.actual)?;
        // No usual epsilon would make up for this much.
        if distance(&(norm(&few_in.actual, EPSILONS[0])? * gain + bias)?, &few_out.actual)? > 0.3 {
            continue;
        }
        // The port's own output gives the norm's weight and bias, for each epsilon that it may have.
        let error = |[actual, expected]: [f64; 2], input: &Sides, output: &Sides| {
            let own = norm(&input.actual, actual)?;
            let (gain, bias) = line(&own, &output.actual)?;
            let misfit = distance(&(own * &gain + &bias)?, &output.actual)?;
            let redone = (norm(&input.actual, expected)? * gain + bias)?;
            Ok(distance(&redone, &output.expected)?.max(misfit))
        };
        let pairs = EPSILONS.into_iter().flat_map(|a| EPSILONS.map(|e| [a, e]));
        let pairs = pairs.filter(|[actual, expected]| actual != expected);
        if let Some((pair, _)) = least(pairs, |pair| error(pair, &few_in, &few_out))? {
            let [actual, expected] = pair;
            findings.offer(error(pair, &input, &output)?, Cause::Epsilon { actual, expected });
        }
    }
    transposed_weight(&few_in, &few_out, findings)
}

/// If the port computes `x W` and the reference `x Wᵀ`, then multiplying each by `xᵀ` gives two
/// matrices that are each other's transpose. So the test needs no weight.
fn transposed_weight(input: &Sides, output: &Sides, findings: &mut Findings) -> Result<()> {
    // Taking away the mean row takes away a bias.
    let x = centred(&input.actual, 0)?.t()?;
    let Sides { actual, expected } = output.map(|y| centred(y, 0)?.matmul(&x))?;
    let share = distance(&actual.t()?, &expected)? / distance(&actual, &expected)?;
    let left = share * distance(&output.actual, &output.expected)?;
    findings.offer(left, Cause::TransposedWeight { weight: "that of this product".into() });
    Ok(())
}

/// Tests whether the port gave `suspect` the values that the reference has under another name.
pub(super) fn try_as_namesake(
    name: &str,
    other: &Sides,
    suspect: &Sides,
    findings: &mut Findings,
) -> Result<()> {
    findings
        .offer(distance(&suspect.actual, &other.expected)?, Cause::SameAs { name: name.into() });
    Ok(())
}

/// Tests for differences that repeat in every row, and for rows that have moved.
pub(super) fn try_patterns(suspect: &Sides, findings: &mut Findings) -> Result<()> {
    let Sides { actual, expected } = suspect.map(rows)?;
    let variation = centred(&expected, 0)?;
    // Any error repeats in every row, if the rows are alike.
    if expected.dim(0)? < MIN_ROWS
        || dot(&variation, &variation)? < 0.01 * dot(&expected, &expected)?
    {
        return Ok(());
    }
    let offset = (&expected - &actual)?.mean(0)?;
    findings.offer(distance(&(&actual + offset)?, &expected)?, Cause::ChannelOffset);
    // With a flat line through the mean, even unrelated values would seem closer.
    let (gain, bias) = line(&actual, &expected)?;
    let redone = (&actual * gain + bias)?;
    if distance(&centred(&redone, 0)?, &variation)? < 0.1 {
        findings.offer(distance(&redone, &expected)?, Cause::ChannelScale);
    }

    let positions = suspect.map(|x| x.moveaxis(-2, 0))?;
    let length = positions.actual.dim(0)?;
    for shift in SHIFTS.into_iter().filter(|_| length >= MIN_ROWS) {
        let part = |x: &Array, shift: i32| x.get(shift.max(0)..length + shift.min(0));
        let left = distance(&part(&positions.actual, shift)?, &part(&positions.expected, -shift)?)?;
        findings.offer(left, Cause::PositionOffset { shift });
    }
    Ok(())
}

/// The guess with the least error. In a near tie the earlier one stays.
fn least<T: Copy>(
    guesses: impl IntoIterator<Item = T>,
    error_of: impl Fn(T) -> Result<f64>,
) -> Result<Option<(T, f64)>> {
    let mut best = None;
    for guess in guesses {
        let error = error_of(guess)?;
        if error < best.map_or(f64::INFINITY, |(_, least)| 0.9 * least) {
            best = Some((guess, error));
        }
    }
    Ok(best)
}

impl Sides {
    pub(super) fn map(&self, change: impl Fn(&Array) -> Result<Array>) -> Result<Self> {
        Ok(Self { actual: change(&self.actual)?, expected: change(&self.expected)? })
    }
}

/// As a matrix whose rows are the last axis.
pub(super) fn rows(x: &Array) -> Result<Array> {
    x.reshape([-1, x.dim(-1)?])
}

fn sample(rows: &Array) -> Result<Array> {
    rows.get(slice(None, None).step((rows.dim(0)? - 1) / SAMPLED_ROWS + 1))
}

pub(super) fn centred(x: &Array, axis: i32) -> Result<Array> {
    x - x.mean(keepdims(axis))
}

fn normalized(x: &Array, eps: f64, is_centred: bool) -> Result<Array> {
    let x = if is_centred { centred(x, -1)? } else { x.clone() };
    &x / (x.square()?.mean(keepdims(-1))? + eps)?.sqrt()
}

/// The factor and the offset that bring each column of `x` closest to that of `y`.
fn line(x: &Array, y: &Array) -> Result<(Array, Array)> {
    let spread = centred(x, 0)?;
    let variance = spread.square()?.sum(0)?;
    let gain = ops::select(&variance.greater(0)?, (spread * y)?.sum(0)? / &variance, 0)?;
    let bias = (y - (x * &gain))?.mean(0)?;
    Ok((gain, bias))
}
