//! Plain `f32` products, which stand in for MLX's where it calls a BLAS.
//!
//! OpenBLAS picks its kernel by processor, and their errors differ by a factor of two.

use anyhow::Result;
use fastrand::Rng;
use mlx_rs::Dtype;

use crate::attention::SCALE;
use crate::check::{CHANCE, rms_error};
use crate::products::product;
use crate::sample::Sample;

/// An order in which to add up a dot product, by fused multiply-adds.
#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// One running sum, which is set aside after this many terms.
    Blocks(usize),
    /// This many interleaved running sums, which are then added in pairs.
    Lanes(usize),
}

/// For a few vectors, whose sums can spread over a vector register.
pub const THIN: Order = Order::Lanes(16);
/// For two large factors, where each lane of a register holds another output.
pub const LARGE: Order = Order::Blocks(256);

impl Order {
    fn dot(self, terms: impl Iterator<Item = (f64, f64)>) -> f32 {
        let terms = Vec::from_iter(terms);
        let add = |sum, &(a, b): &(f64, f64)| (a as f32).mul_add(b as f32, sum);
        match self {
            Self::Blocks(size) => terms.chunks(size).map(|block| block.iter().fold(0.0, add)).sum(),
            Self::Lanes(count) => {
                let lane = |first| terms.iter().skip(first).step_by(count).fold(0.0, add);
                let mut sums = Vec::from_iter((0..count).map(lane));
                while sums.len() > 1 {
                    sums = sums.chunks(2).map(|pair| pair.iter().sum()).collect();
                }
                sums[0]
            }
        }
    }

    /// The product of row-major `[rows, depth]` and `[depth, columns]` matrices.
    pub fn product(self, a: &[f64], b: &[f64], depth: usize) -> Vec<f64> {
        let columns = b.len() / depth;
        let dot = |row: &[f64], j| self.dot((0..depth).map(|k| (row[k], b[k * columns + j])));
        a.chunks(depth).flat_map(|row| (0..columns).map(move |j| dot(row, j).into())).collect()
    }
}

/// What `query` reads from rows that are both the keys and the values.
pub fn attention(query: &[f64], rows: &[f64]) -> Vec<f64> {
    let score = |key| SCALE * LARGE.product(query, key, query.len())[0] as f32;
    let scores = Vec::from_iter(rows.chunks(query.len()).map(score));
    let peak = scores.iter().copied().fold(f32::MIN, f32::max);
    let shares = Vec::from_iter(scores.iter().map(|score| f64::from(score - peak).exp() as f32));
    let total = THIN.dot(shares.iter().map(|&share| (share.into(), 1.0)));
    let weights = Vec::from_iter(shares.iter().map(|share| f64::from(share / total)));
    LARGE.product(&weights, rows, weights.len())
}

#[test]
fn running_sums_of_twice_the_length_would_fail() -> Result<()> {
    let rng = &mut Rng::with_seed(0);
    let b = Sample::plain(rng, &[1024, 96], Dtype::Float32)?.values;
    for (rows, model, worse) in [(2, THIN, Order::Lanes(8)), (16, LARGE, Order::Blocks(512))] {
        let a = Sample::plain(rng, &[rows, 1024], Dtype::Float32)?.values;
        let truths = product(&a, &b, 1024);
        let error = |order: Order| rms_error(order.product(&a, &b, 1024), &truths);
        assert!(error(worse) > CHANCE * error(model), "{worse:?}");
    }
    Ok(())
}
