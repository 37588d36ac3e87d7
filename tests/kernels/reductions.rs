use anyhow::{Context, Result};
use fastrand::Rng;
use mlx_rs::prelude::*;

use crate::check::{Truth, expect, for_cases, largest};
use crate::sample::{Sample, length, offsets};

/// The values that go into each element of a reduction of `shape` over `axes`.
fn groups(values: &[f64], shape: &[usize], axes: &[i32]) -> Vec<Vec<f64>> {
    let part = |reduced| {
        let chosen = (0..shape.len()).filter(|&axis| axes.contains(&(axis as i32)) == reduced);
        let axis = |axis: usize| (shape[axis], shape[axis + 1..].iter().product::<usize>());
        let (sizes, strides): (Vec<_>, Vec<_>) = chosen.map(axis).unzip();
        offsets(&sizes, &strides)
    };
    let members = part(true);
    part(false).iter().map(|start| members.iter().map(|at| values[start + at]).collect()).collect()
}

fn check_reductions(rng: &mut Rng, dtype: Dtype, shape: &[usize], axes: &[i32]) -> Result<()> {
    let x = Sample::any(rng, shape, dtype)?;
    let groups = groups(&x.values, shape, axes);
    let each = |truth: fn(Vec<f64>) -> Truth| groups.iter().cloned().map(truth);
    let smallest = |group: Vec<f64>| Truth::within(0.0, -largest(group.iter().map(|x| -x)));
    // Broadcast terms are all alike, so their roundings do not cancel.
    let total =
        |group| Truth { slack: 4.0 * Truth::sum(Vec::clone(&group)).slack, ..Truth::sum(group) };
    expect(&x.array.sum(axes)?, dtype, each(total)).context("sum")?;
    expect(&x.array.max(axes)?, dtype, each(|group| Truth::within(0.0, largest(group))))?;
    expect(&x.array.min(axes)?, dtype, each(smallest)).context("min")
}

fn random_axes(rng: &mut Rng, rank: i32) -> Vec<i32> {
    let chosen = rng.u32(1..1 << rank);
    (0..rank).filter(|axis| chosen >> axis & 1 == 1).collect()
}

#[test]
fn any_axes_of_any_layout() -> Result<()> {
    for_cases(180, |rng, dtype| {
        let mut shape = [2, 4, 12, 70].map(|most| length(rng, most));
        rng.shuffle(&mut shape);
        let axes = random_axes(rng, 4);
        check_reductions(rng, dtype, &shape, &axes)
    })
}

#[test]
fn reductions_that_several_threads_share() -> Result<()> {
    for_cases(18, |rng, dtype| {
        let shape = [[1, 140_001], [3, 45_001], [130, 1031]][rng.usize(..3)];
        let axes = random_axes(rng, 2);
        check_reductions(rng, dtype, &shape, &axes)
    })
}

#[test]
fn products_of_elements() -> Result<()> {
    for_cases(60, |rng, dtype| {
        let (shape, axes) = ([length(rng, 20), length(rng, 70)], random_axes(rng, 2));
        let x = Sample::drawn(rng, &shape, dtype, |rng| 0.99 + rng.f64() / 50.0)?;
        let product = |group: Vec<f64>| Truth::within(group.len() as f64, group.iter().product());
        let truths = groups(&x.values, &shape, &axes).into_iter().map(product);
        expect(&x.array.prod(&axes[..])?, dtype, truths)
    })
}

/// The sum here is one that MLX's gradient rule makes, which no Rust wrapper can widen.
#[test]
fn half_precision_sums_do_not_stall() -> Result<()> {
    for_cases(3, |_, dtype| {
        for shape in [[20_000, 1], [20_000, 9]] {
            let (x, bias) = (ops::zeros(shape, dtype)?, ops::zeros([shape[1]], dtype)?);
            let counts = grad(|bias: &Array| (&x + bias)?.sum(..), &bias)?;
            expect(&counts, dtype, vec![Truth::within(0.0, 20_000.0); shape[1] as usize])?;
        }
        Ok(())
    })
}

#[test]
fn the_first_extreme_is_found() -> Result<()> {
    for_cases(120, |rng, dtype| {
        let shape = [length(rng, 5), length(rng, 700)];
        let x = Sample::any(rng, &shape, dtype)?;
        for (sign, found) in [(1.0, x.array.argmax(-1)?), (-1.0, x.array.argmin(-1)?)] {
            // As in NumPy, the first NaN wins.
            let leader = |row: &[f64]| {
                let better =
                    |best, i: usize| if sign * row[i] > sign * row[best] { i } else { best };
                row.iter().position(|x| x.is_nan()).unwrap_or((0..row.len()).fold(0, better))
            };
            let expected = Vec::from_iter(x.values.chunks(shape[1]).map(|row| leader(row) as u32));
            anyhow::ensure!(found.to_vec::<u32>()? == expected, "{found} is not {expected:?}");
        }
        Ok(())
    })
}
