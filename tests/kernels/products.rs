use anyhow::Result;
use fastrand::Rng;
use mlx_rs::ops::{AddmmOptions, GatherMmOptions};
use mlx_rs::prelude::*;

use crate::check::{FLOATS, Truth, expect, for_cases, with_our_kernels};
use crate::sample::{Sample, length};

/// The product of row-major `[rows, depth]` and `[depth, columns]` matrices.
pub fn product(a: &[f64], b: &[f64], depth: usize) -> Vec<Truth> {
    let columns = b.len() / depth;
    let dot = |row: &[f64], j| Truth::sum((0..depth).map(|k| row[k] * b[k * columns + j]));
    a.chunks(depth).flat_map(|row| (0..columns).map(move |j| dot(row, j))).collect()
}

/// Indices below `limit`, in order half of the time so that neighbouring products can merge.
pub fn indices(rng: &mut Rng, count: usize, limit: usize) -> Result<(Array, Vec<usize>)> {
    let mut chosen = Vec::from_iter((0..count).map(|_| rng.usize(..limit)));
    if rng.bool() {
        chosen.sort_unstable();
    }
    let words = Vec::from_iter(chosen.iter().map(|&index| index as u32));
    Ok((Array::from_slice(&words, [count])?, chosen))
}

fn check_matmul(rng: &mut Rng, dtype: Dtype, [m, k, n]: [usize; 3]) -> Result<()> {
    let (a, b) = (Sample::any(rng, &[m, k], dtype)?, Sample::any(rng, &[k, n], dtype)?);
    expect(&a.array.matmul(&b.array)?, dtype, product(&a.values, &b.values, k))
}

#[test]
fn matrices() -> Result<()> {
    for_cases(150, |rng, dtype| {
        let sizes = [length(rng, 70), length(rng, 300), length(rng, 70)];
        check_matmul(rng, dtype, sizes)
    })
}

#[test]
fn a_few_vectors_on_either_side() -> Result<()> {
    for_cases(90, |rng, dtype| {
        let (few, depth, many) = (rng.usize(1..=8), length(rng, 400), length(rng, 400));
        let sizes = if rng.bool() { [few, depth, many] } else { [many, depth, few] };
        check_matmul(rng, dtype, sizes)
    })
}

#[test]
fn products_of_several_blocks_in_every_orientation() -> Result<()> {
    let shapes = [[131, 19, 601], [601, 19, 131], [37, 531, 41], [2, 4500, 35], [3, 9, 4500]];
    with_our_kernels(|| {
        let rng = &mut Rng::with_seed(0);
        for ([m, k, n], dtype) in shapes.into_iter().zip(FLOATS.into_iter().cycle()) {
            let (a, b) = (Sample::plain(rng, &[m, k], dtype)?, Sample::plain(rng, &[k, n], dtype)?);
            let truths = product(&a.values, &b.values, k);
            let layouts = |x: &Array| anyhow::Ok([x.clone(), x.t()?.contiguous()?.t()?]);
            for left in layouts(&a.array)? {
                for right in layouts(&b.array)? {
                    expect(&left.matmul(&right)?, dtype, truths.iter().copied())?;
                }
            }
        }
        Ok(())
    })
}

#[test]
fn bf16_products_of_odd_and_even_depths() -> Result<()> {
    with_our_kernels(|| {
        let rng = &mut Rng::with_seed(0);
        let depths = [1, 2, 31, 32, 33, 34, 511, 512, 513, 545, 1030];
        let mut cases =
            depths.into_iter().flat_map(|depth| [[13, depth, 35], [35, depth, 13]].repeat(3));
        cases.try_for_each(|sizes| check_matmul(rng, Dtype::Bfloat16, sizes))
    })
}

#[test]
fn batches_broadcast_and_add() -> Result<()> {
    for_cases(90, |rng, dtype| {
        let [batch, m, k, n] = [20, 12, 40, 40].map(|most| length(rng, most));
        let [a_batch, b_batch] = [[batch, batch], [batch, 1], [1, batch]][rng.usize(..3)];
        let a = Sample::any(rng, &[a_batch, m, k], dtype)?;
        let b = Sample::any(rng, &[b_batch, k, n], dtype)?;
        let pairs = a.values.chunks(m * k).cycle().zip(b.values.chunks(k * n).cycle());
        let truths = Vec::from_iter(pairs.take(batch).flat_map(|(a, b)| product(a, b, k)));
        expect(&a.array.matmul(&b.array)?, dtype, truths.iter().copied())?;

        let c_shape = if rng.bool() { vec![n] } else { vec![batch, m, n] };
        let c = Sample::any(rng, &c_shape, dtype)?;
        let options = AddmmOptions::new().alpha(0.5).beta(-3.0);
        let sums = truths.iter().zip(c.values.iter().cycle()).map(|(product, addend)| {
            Truth::sum([0.5 * product.value, -3.0 * addend]).plus_slack(product.slack)
        });
        expect(&ops::addmm(&c.array, &a.array, &b.array, options)?, dtype, sums)
    })
}

#[test]
fn a_batch_of_thousands() -> Result<()> {
    for_cases(3, |rng, dtype| {
        let a = Sample::plain(rng, &[9001, 2, 3], dtype)?;
        let b = Sample::plain(rng, &[9001, 3, 2], dtype)?;
        let pairs = a.values.chunks(6).zip(b.values.chunks(6));
        expect(&a.array.matmul(&b.array)?, dtype, pairs.flat_map(|(a, b)| product(a, b, 3)))
    })
}

#[test]
fn gathered_matrices() -> Result<()> {
    for_cases(60, |rng, dtype| {
        let [count, m, k, n] = [12, 10, 40, 40].map(|most| length(rng, most));
        let (a, b) = (Sample::any(rng, &[5, m, k], dtype)?, Sample::any(rng, &[3, k, n], dtype)?);
        let ((lhs, left), (rhs, right)) = (indices(rng, count, 5)?, indices(rng, count, 3)?);
        let truths = left.iter().zip(right).flat_map(|(i, j)| {
            product(&a.values[i * m * k..][..m * k], &b.values[j * k * n..][..k * n], k)
        });
        let options = GatherMmOptions::new().lhs_indices(&lhs).rhs_indices(&rhs);
        expect(&ops::gather_mm(&a.array, &b.array, options)?, dtype, truths)
    })
}
