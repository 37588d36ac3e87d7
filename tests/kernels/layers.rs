use anyhow::{Context, Result};
use mlx_rs::fast::RopeOptions;
use mlx_rs::prelude::*;

use crate::check::{ROUNDING, Truth, expect, for_cases, largest, softmax};
use crate::sample::{Sample, from_values, length};

pub const EPSILON: f32 = 1e-5;

/// A row scaled to unit variance, with slack for rounding its mean.
pub fn normalized(row: &[f64], centered: bool) -> Vec<Truth> {
    let count = row.len() as f64;
    let total = if centered { Truth::sum(row.iter().copied()) } else { Truth::sum([]) };
    let mean = total.value / count;
    let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count;
    let scale = (variance + f64::from(EPSILON)).sqrt().recip();
    let drift = total.slack / count * scale;
    row.iter().map(|x| Truth::within(8.0, (x - mean) * scale).plus_slack(drift)).collect()
}

#[test]
fn softmax_and_logsumexp() -> Result<()> {
    for_cases(120, |rng, dtype| {
        let shape = [length(rng, 20), length(rng, 3000)];
        let x = match rng.u8(..3) {
            0 => Sample::drawn(rng, &shape, dtype, |rng| 1000.0 - 120.0 * rng.f64())?,
            _ => Sample::any(rng, &shape, dtype)?,
        };
        let rows = || x.values.chunks(shape[1]);
        // Subtracting the peak rounds the exponent, and subnormal shares become zero.
        let share = |share: f64| {
            Truth::within(8.0 - share.max(1e-40).ln(), share)
                .plus_slack(2.0 * f64::from(f32::MIN_POSITIVE))
        };
        expect(&x.array.softmax(-1)?, dtype, rows().flat_map(softmax).map(share))?;

        let logsumexp = |row: &[f64]| match largest(row.iter().copied()) {
            peak if peak.is_infinite() => Truth::within(0.0, peak),
            peak => {
                let total: f64 = row.iter().map(|x| (x - peak).exp()).sum();
                Truth::within(0.0, peak + total.ln()).plus_slack(8.0 * ROUNDING)
            }
        };
        expect(&x.array.logsumexp(-1)?, dtype, rows().map(logsumexp)).context("logsumexp")
    })
}

#[test]
fn sorting_is_stable_and_puts_nan_last() -> Result<()> {
    for_cases(90, |rng, dtype| {
        let shape = [length(rng, 5), rng.usize(400..3000)];
        let odd = [0.0, -0.0, 1e-40, -1e-40, f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
        let x = match rng.bool() {
            true => Sample::any(rng, &shape, dtype)?,
            false => Sample::drawn(rng, &shape, dtype, |rng| match rng.usize(..16) {
                which @ ..8 => odd[which],
                _ => (rng.f64() - 0.5) * 10f64.powi(rng.i32(-30..30)),
            })?,
        };
        let found = x.array.sort(-1)?.astype(Dtype::Float64)?.to_vec::<f64>()?;
        for (row, found) in x.values.chunks(shape[1]).zip(found.chunks(shape[1])) {
            let mut row = row.to_vec();
            row.sort_by(|a, b| a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan())));
            let is_same =
                |(a, b): (&f64, &f64)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
            anyhow::ensure!(row.iter().zip(found).all(is_same), "{dtype} {shape:?}");
        }
        Ok(())
    })
}

#[test]
fn rms_and_layer_norm() -> Result<()> {
    for_cases(150, |rng, dtype| {
        let shape = [length(rng, 3), length(rng, 9), length(rng, 2500)];
        let (x, centered) = (Sample::any(rng, &shape, dtype)?, rng.bool());
        let mut parameter = |allowed: bool| {
            (allowed && rng.bool()).then(|| Sample::finite(rng, &shape[2..], dtype)).transpose()
        };
        let (weight, bias) = (parameter(true)?, parameter(centered)?);
        let [w, b] = [&weight, &bias].map(|given| given.as_ref().map(|sample| &sample.array));
        let found = match centered {
            true => fast::layer_norm(&x.array, w, b, EPSILON)?,
            false => fast::rms_norm(&x.array, w, EPSILON)?,
        };
        drop(x.array);
        let units = x.values.chunks(shape[2]).flat_map(|row| normalized(row, centered));
        let truths = units.enumerate().map(|(at, unit)| {
            let gain = weight.as_ref().map_or(1.0, |weight| weight.values[at % shape[2]]);
            let shift = bias.as_ref().map_or(0.0, |bias| bias.values[at % shape[2]]);
            Truth::within(1.0, unit.value * gain + shift).plus_slack(unit.slack * gain.abs())
        });
        expect(&found, dtype, truths)
    })
}

/// One position's features, with each pair turned by its angle.
pub fn rotated(features: &[f64], angles: &[f64], interleaved: bool) -> Vec<Truth> {
    let mut truths = Vec::from_iter(features.iter().map(|&x| Truth::within(0.0, x)));
    for (pair, angle) in angles.iter().enumerate() {
        let (i, j) =
            if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + angles.len()) };
        let ((sin, cos), x, y) = (angle.sin_cos(), features[i], features[j]);
        // The angle is an f32, from an exponential whose argument is one too.
        let drift = 24.0 * ROUNDING * angle.abs() * (x.abs() + y.abs());
        truths[i] = Truth::sum([x * cos, -y * sin]).plus_slack(drift);
        truths[j] = Truth::sum([x * sin, y * cos]).plus_slack(drift);
    }
    truths
}

#[test]
fn rope() -> Result<()> {
    for_cases(150, |rng, dtype| {
        let [batches, positions, pairs, unrotated] = [3, 40, 40, 4].map(|most| length(rng, most));
        let features = 2 * pairs + unrotated - 1;
        let heads = Vec::from_iter((0..rng.usize(..3)).map(|_| rng.usize(1..=3)));
        let shape = [&[batches], &heads[..], &[positions, features]].concat();
        let (x, interleaved) = (Sample::any(rng, &shape, dtype)?, rng.bool());

        let count = if rng.bool() { batches } else { 1 };
        let offsets = Vec::from_iter((0..count).map(|_| rng.i32(-5..200)));
        let offset = Array::from_slice(&offsets, [count])?;
        let periods = Vec::from_iter((0..pairs).map(|i| 500f64.powf(i as f64 / pairs as f64)));
        let given = from_values(&periods, &[pairs], Dtype::Float32)?;
        let options = RopeOptions::new().traditional(interleaved).scale(0.25);
        let options = if rng.bool() { options.freqs(&given) } else { options.base(500.0) };

        let rows_per_batch = x.values.len() / features / batches;
        let truths = x.values.chunks(features).enumerate().flat_map(|(row, values)| {
            let first = f64::from(offsets[row / rows_per_batch % count]);
            let position = 0.25 * (first + (row % positions) as f64);
            rotated(values, &Vec::from_iter(periods.iter().map(|p| position / p)), interleaved)
        });
        expect(&fast::rope(&x.array, 2 * pairs as i32, &offset, options)?, dtype, truths)
    })
}
