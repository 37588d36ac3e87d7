//! Copies, scatters, counts and random bits.

use anyhow::{Result, ensure};
use mlx_rs::nn::{MaxPool1d, PoolOptions};
use mlx_rs::ops::ScatterMode;
use mlx_rs::prelude::*;
use mlx_rs::random::RandomOptions;

use crate::check::{Truth, expect, for_cases, largest, rounded, with_our_kernels};
use crate::sample::{Sample, from_values, length, offsets};

fn exactly(values: impl IntoIterator<Item = f64>) -> impl Iterator<Item = Truth> {
    values.into_iter().map(|value| Truth::within(0.0, value))
}

#[test]
fn any_layout_is_copied_and_joined() -> Result<()> {
    for_cases(150, |rng, dtype| {
        let shape = [3, 4, 80, 150].map(|most| length(rng, most));
        let (x, y) = (Sample::any(rng, &shape, dtype)?, Sample::any(rng, &shape, dtype)?);
        expect(&x.array.contiguous()?, dtype, exactly(x.values.clone()))?;
        let axis = rng.usize(..4);
        let run = shape[axis..].iter().product();
        let joined =
            x.values.chunks(run).zip(y.values.chunks(run)).flat_map(|(x, y)| [x, y].concat());
        expect(&ops::concatenate([&x.array, &y.array], axis as i32)?, dtype, exactly(joined))
    })
}

#[test]
fn elements_of_every_size_are_transposed_bit_for_bit() -> Result<()> {
    for_cases(60, |rng, _| {
        let dtype = [Dtype::Uint8, Dtype::Bfloat16, Dtype::Float32, Dtype::Int64][rng.usize(..4)];
        let [a, b, c] = [3, 140, 140].map(|most| length(rng, most));
        let bytes = Vec::from_iter((0..a * b * c * dtype.size()).map(|_| rng.u8(..)));
        let mut order = [0, 1, 2];
        rng.shuffle(&mut order);
        let places =
            offsets(&order.map(|axis| [a, b, c][axis]), &order.map(|axis| [b * c, c, 1][axis]));
        let expected =
            places.iter().flat_map(|place| &bytes[place * dtype.size()..][..dtype.size()]);
        let turned = Array::from_bytes(&bytes, [a, b, c], dtype)?
            .transpose(order.map(|axis| axis as i32))?;
        ensure!(turned.contiguous()?.to_bytes()?.iter().eq(expected), "{dtype}, {order:?}");
        Ok(())
    })
}

#[test]
fn rows_are_scattered_in_order() -> Result<()> {
    for_cases(120, |rng, dtype| {
        let [outer, rows, width, count] = [3, 9, 70, 20].map(|most| length(rng, most));
        let (x, used) = (Sample::any(rng, &[outer, rows, width], dtype)?, rng.usize(1..=width));
        let updates = Sample::any(rng, &[count, 1, 1, used], dtype)?;
        let mut draw =
            |size: usize| Vec::from_iter((0..count).map(|_| rng.i32(-(size as i32)..size as i32)));
        let (first, second, adds) = (draw(outer), draw(rows), rng.bool());
        let mut expected = x.values.clone();
        for (i, update) in updates.values.chunks(used).enumerate() {
            let row =
                first[i].rem_euclid(outer as i32) * rows as i32 + second[i].rem_euclid(rows as i32);
            for (old, new) in expected[row as usize * width..].iter_mut().zip(update) {
                *old = if adds { rounded(*old + new, dtype) } else { *new };
            }
        }
        let kind = [Dtype::Int32, Dtype::Int64][rng.usize(..2)];
        let index = |values: &[i32]| Array::from_slice(values, [count])?.astype(kind);
        let mode = if adds { ScatterMode::Add } else { ScatterMode::Replace };
        let found =
            x.array.scatter([index(&first)?, index(&second)?], &updates.array, [0, 1], mode)?;
        expect(&found, dtype, exactly(expected))
    })
}

/// This counts ties as booleans, and scatters the windows as rows.
#[test]
fn the_gradient_of_pooling_is_shared_among_ties() -> Result<()> {
    for_cases(45, |rng, dtype| {
        let (size, stride) = (rng.usize(2..=4), rng.usize(1..=3));
        let (positions, channels) = (size + rng.usize(..12), length(rng, 70));
        let values = Vec::from_iter((0..positions * channels).map(|_| f64::from(rng.u8(..3))));
        let mut expected = vec![0.0; values.len()];
        for start in (0..=positions - size).step_by(stride) {
            for channel in 0..channels {
                let window = || (start..start + size).map(|position| position * channels + channel);
                let peak = largest(window().map(|at| values[at]));
                let ties = Vec::from_iter(window().filter(|&at| values[at] == peak));
                // Twelve splits evenly, so every sum is exact.
                ties.iter().for_each(|&at| expected[at] += 12.0 / ties.len() as f64);
            }
        }
        let pool = MaxPool1d::new(size as i32, PoolOptions::new().stride(stride as i32))?;
        let x = from_values(&values, &[1, positions, channels], dtype)?;
        expect(&grad(|x| pool.forward(x)?.sum(..)? * 12, &x)?, dtype, exactly(expected))
    })
}

/// Threefry-2x32, as Salmon et al. (2011) define it.
fn threefry(key: [u32; 2], counter: [u32; 2]) -> [u32; 2] {
    let keys = [key[0], key[1], key[0] ^ key[1] ^ 0x1bd1_1bda];
    let inject = |[a, b]: [u32; 2], n: usize| {
        [a.wrapping_add(keys[n % 3]), b.wrapping_add(keys[(n + 1) % 3]).wrapping_add(n as u32)]
    };
    (0..20).fold(inject(counter, 0), |[a, b], round| {
        let sum = a.wrapping_add(b);
        let mixed = [sum, b.rotate_left([13, 15, 26, 6, 17, 29, 16, 24][round % 8]) ^ sum];
        if round % 4 == 3 { inject(mixed, round / 4 + 1) } else { mixed }
    })
}

#[test]
fn random_bits_are_threefry_s() -> Result<()> {
    // A published test vector.
    assert_eq!(threefry([0, 0], [0, 0]), [0x6b20_0159, 0x99ba_4efe]);
    with_our_kernels(|| {
        let words = [0x1319_8a2e, 0x0370_7344];
        let key = Array::from_slice(&words, [2])?;
        // The first few are too short for our kernel, which ties this model to MLX's order.
        for count in [4, 5, 16, 17, 31, 32, 33, 100, 40_001u32] {
            let half = count.div_ceil(2);
            let pairs = Vec::from_iter((0..half).map(|i| threefry(words, [i, (i + half) % count])));
            let expected =
                [0, 1].into_iter().flat_map(|side| pairs.iter().map(move |pair| pair[side]));
            let found =
                random::bits([count as usize], RandomOptions::new().key(&key))?.to_vec::<u32>()?;
            ensure!(found.into_iter().eq(expected.take(count as usize)), "{count} words");
        }
        Ok(())
    })
}
