use std::f64::consts::{FRAC_2_SQRT_PI, FRAC_PI_2};

use anyhow::{Context, Result};
use fastrand::Rng;
use mlx_rs::prelude::*;

use crate::check::{
    FLOATS, ROUNDING, Truth, erf, expect, for_cases, largest, rounded, values_of, with_our_kernels,
};
use crate::sample::{Sample, from_values, length, offsets};

pub struct Function {
    pub name: &'static str,
    pub kernel: fn(&Array) -> mlx_rs::Result<Array>,
    pub exact: fn(f64) -> f64,
    /// The bound that docs/cpu.md states, in roundings to `f32`.
    roundings: f64,
}

#[rustfmt::skip]
pub const FUNCTIONS: [Function; 21] = [
    Function { name: "exp", kernel: Array::exp, exact: f64::exp, roundings: 2.0 },
    Function { name: "sigmoid", kernel: Array::sigmoid, exact: sigmoid, roundings: 3.0 },
    Function { name: "tanh", kernel: Array::tanh, exact: f64::tanh, roundings: 2.0 },
    Function { name: "erf", kernel: Array::erf, exact: |x| erf(x), roundings: 2.0 },
    Function { name: "square", kernel: Array::square, exact: |x| x * x, roundings: 0.0 },
    Function { name: "sqrt", kernel: Array::sqrt, exact: f64::sqrt, roundings: 0.0 },
    Function { name: "rsqrt", kernel: Array::rsqrt, exact: |x| 1.0 / x.sqrt(), roundings: 2.0 },
    Function { name: "log", kernel: Array::log, exact: f64::ln, roundings: 0.01 },
    Function { name: "log2", kernel: Array::log2, exact: f64::log2, roundings: 0.01 },
    Function { name: "log10", kernel: Array::log10, exact: f64::log10, roundings: 0.01 },
    Function { name: "log1p", kernel: Array::log1p, exact: f64::ln_1p, roundings: 0.01 },
    Function { name: "expm1", kernel: Array::expm1, exact: f64::exp_m1, roundings: 0.01 },
    Function { name: "sin", kernel: Array::sin, exact: f64::sin, roundings: 2.0 },
    Function { name: "cos", kernel: Array::cos, exact: f64::cos, roundings: 2.0 },
    Function { name: "erfinv", kernel: Array::erfinv, exact: erfinv, roundings: 5.0 },
    Function { name: "negative", kernel: Array::negative, exact: |x| -x, roundings: 0.0 },
    Function { name: "abs", kernel: Array::abs, exact: f64::abs, roundings: 0.0 },
    Function { name: "sign", kernel: Array::sign, exact: |x| f64::from(i8::from(x > 0.0) - i8::from(x < 0.0)), roundings: 0.0 },
    Function { name: "floor", kernel: Array::floor, exact: f64::floor, roundings: 0.0 },
    Function { name: "ceil", kernel: Array::ceil, exact: f64::ceil, roundings: 0.0 },
    Function { name: "round", kernel: |x| x.round(0), exact: f64::round_ties_even, roundings: 0.0 },
];

/// By Newton's method, which from zero closes in on the root from one side.
fn erfinv(y: f64) -> f64 {
    if y.abs() >= 1.0 {
        return if y.abs() == 1.0 { y * f64::INFINITY } else { f64::NAN };
    }
    let step = |x: f64| x - (erf(x) - y) / (FRAC_2_SQRT_PI * (-x * x).exp());
    (0..if y.abs() < 0.5 { 5 } else { 25 }).fold(0.0, |x, _| step(x))
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn check_functions(x: &Array, values: &[f64]) -> Result<()> {
    let smallest_step = f64::from(f32::from_bits(1));
    FUNCTIONS.iter().try_for_each(|Function { name, kernel, exact, roundings }| {
        let truth = |&x| Truth::within(*roundings, exact(x)).plus_slack(smallest_step);
        expect(&kernel(x)?, x.dtype(), values.iter().map(truth)).context(*name)
    })
}

/// Every value of a half type; for `f32`, a sweep of all exponents with the special values.
fn whole_range(dtype: Dtype) -> Result<Array> {
    if dtype != Dtype::Float32 {
        return Ok(Array::from_slice(&Vec::from_iter(0..=u16::MAX), [1 << 16])?.view(dtype)?);
    }
    let edges =
        [0.0, f32::INFINITY, f32::MAX, f32::NAN, 88.72283, 88.72284, 103.97, 0.75, 1.0, 4.0];
    // Halfway between two values of f16, or of bf16, and around f16's largest.
    let ties = [1.0 + 0.5f32.powi(11), 1.0 + 3.0 * 0.5f32.powi(8), 65519.0, 65520.0];
    let sweep = (0..=u32::MAX).step_by(30_011).map(f32::from_bits);
    // Where a sine or cosine nearly vanishes, and where `erfinv` is steepest.
    let right_angles = (1..50_000).map(|turns| (f64::from(turns) * FRAC_PI_2) as f32);
    let sweep = sweep
        .chain(right_angles)
        .chain((1..2000).map(|i| 1.0f32.to_bits() - i * i.min(99)).map(f32::from_bits));
    let values = Vec::from_iter(sweep.chain(edges.into_iter().chain(ties).flat_map(|x| [x, -x])));
    Ok(Array::from_slice(&values, [values.len()])?)
}

#[test]
fn functions_over_the_whole_range() -> Result<()> {
    for_cases(3, |_, dtype| {
        let x = whole_range(dtype)?;
        check_functions(&x, &values_of(&x)?)
    })
}

#[test]
fn functions_of_any_layout() -> Result<()> {
    for_cases(90, |rng, dtype| {
        let shape = [3, 9, 70].map(|most| length(rng, most));
        let x = Sample::any(rng, &shape, dtype)?;
        check_functions(&x.array, &x.values)
    })
}

#[test]
fn odd_functions_keep_the_sign_of_zero() -> Result<()> {
    for_cases(3, |_, dtype| {
        let zeros = from_values(&[0.0, -0.0], &[2], dtype)?;
        for odd in [Array::tanh, Array::erf, Array::erfinv, Array::sin, Array::log1p, Array::expm1]
        {
            assert_eq!(odd(&zeros)?.to_bytes()?, zeros.to_bytes()?);
        }
        Ok(())
    })
}

#[test]
fn casts_round_to_nearest_even() -> Result<()> {
    let check = |x: &Array, values: &[f64]| {
        let truths = || values.iter().map(|&value| Truth::within(0.0, value));
        FLOATS.into_iter().try_for_each(|to| expect(&x.astype(to)?, to, truths()))
    };
    for_cases(3, |_, dtype| whole_range(dtype).and_then(|x| check(&x, &values_of(&x)?)))?;
    for_cases(60, |rng, dtype| {
        let shape = [5, 70].map(|most| length(rng, most));
        Sample::any(rng, &shape, dtype).and_then(|x| check(&x.array, &x.values))
    })
}

#[test]
fn integers_and_booleans_become_floats() -> Result<()> {
    for_cases(30, |rng, dtype| {
        let count = length(rng, 700);
        let words = Vec::from_iter((0..count).map(|_| rng.u32(..) >> rng.u8(..32)));
        let unsigned = Array::from_slice(&words, [count])?;
        type Exact = fn(u32) -> f64;
        let cases: [(_, Exact); 4] = [
            (unsigned.clone(), f64::from),
            (unsigned.view(Dtype::Int32)?, |word| f64::from(word as i32)),
            (unsigned.astype(Dtype::Uint8)?, |word| f64::from(word as u8)),
            (unsigned.greater(999)?, |word| f64::from(word > 999)),
        ];
        cases.into_iter().try_for_each(|(array, exact)| {
            let truths = words.iter().map(|&word| Truth::within(0.0, exact(word)));
            expect(&array.astype(dtype)?, dtype, truths)
        })
    })
}

/// An array that broadcasts to `shape`, and its values once it has.
pub fn operand(rng: &mut Rng, shape: [usize; 3], dtype: Dtype) -> Result<(Array, Vec<f64>)> {
    let own = shape.map(|size| if rng.u8(..4) == 0 { 1 } else { size });
    let sample = Sample::any(rng, &own, dtype)?;
    let stride = |axis: usize| own[axis + 1..].iter().product::<usize>();
    let strides = [0, 1, 2].map(|axis| if own[axis] == 1 { 0 } else { stride(axis) });
    let spread = Vec::from_iter(offsets(&shape, &strides).iter().map(|&i| sample.values[i]));
    Ok((sample.array, spread))
}

#[test]
fn comparisons_select() -> Result<()> {
    for_cases(90, |rng, dtype| {
        let shape = [4, 40, 300].map(|most| length(rng, most));
        let mut operand = || operand(rng, shape, dtype);
        let ((a, left), (b, right), (c, other)) = (operand()?, operand()?, operand()?);
        // Whole numbers are often equal.
        let (a, b) = (a.floor()?.broadcast_to(shape)?, b.floor()?);
        let (holds, exact): (_, fn(&f64, &f64) -> bool) = match rng.u8(..6) {
            0 => (a.equal(&b)?, f64::eq),
            1 => (a.not_equal(&b)?, f64::ne),
            2 => (a.less(&b)?, f64::lt),
            3 => (a.less_equal(&b)?, f64::le),
            4 => (a.greater(&b)?, f64::gt),
            _ => (a.greater_equal(&b)?, f64::ge),
        };
        let flags =
            Vec::from_iter(left.iter().zip(right).map(|(a, b)| exact(&a.floor(), &b.floor())));
        assert_eq!(holds.to_bytes()?, Vec::from_iter(flags.iter().map(|&flag| u8::from(flag))));
        let chosen = (0..flags.len()).map(|i| if flags[i] { left[i].floor() } else { other[i] });
        expect(&ops::select(&holds, &a, &c)?, dtype, chosen.map(|x| Truth::within(0.0, x)))
    })
}

#[test]
fn powers_and_sums_of_exponentials() -> Result<()> {
    for_cases(3, |rng, dtype| {
        let special =
            [0.0, 0.5, 1.0, 2.0, 3.0, 6.0, 7.0, 1e-40, 1e4, 1e30, f64::INFINITY, f64::NAN];
        let drawn = (0..150).map(|_| (12.0 * rng.f64() - 8.0).exp());
        let signed = special.into_iter().chain(drawn).flat_map(|x| [x, -x]);
        let values = Vec::from_iter(signed.map(|x| rounded(x, dtype)));
        let x = from_values(&values, &[values.len()], dtype)?;
        let smallest_step = f64::from(f32::from_bits(1));
        let power = |x: f64, y: f64| Truth::within(0.01, x.powf(y)).plus_slack(smallest_step);
        let pairs = || values.iter().flat_map(|&x| values.iter().map(move |&y| (x, y)));
        let column = x.expand_dims(1)?;
        expect(&column.power(&x)?, dtype, pairs().map(|(x, y)| power(x, y)))?;
        // One exponent for all takes another path if it is small and whole.
        for &y in &values[..2 * special.len()] {
            let found = x.power(&from_values(&[y], &[], dtype)?)?;
            expect(&found, dtype, values.iter().map(|&x| power(x, y))).context(y)?;
        }
        let sums = pairs().map(|(x, y)| {
            let (larger, smaller) = (largest([x, y]), -largest([-x, -y]));
            let rest = if larger.is_infinite() { 0.0 } else { (smaller - larger).exp().ln_1p() };
            // The difference is rounded before it is an exponent.
            let drift = ROUNDING * rest * (larger - smaller).min(200.0);
            Truth::sum([larger, rest]).plus_slack(drift + smallest_step)
        });
        expect(&column.logaddexp(&x)?, dtype, sums)
    })
}

#[test]
fn arithmetic_broadcasts_and_rounds_once() -> Result<()> {
    for_cases(150, |rng, dtype| {
        let shape = [4, 40, 300].map(|most| length(rng, most));
        let ((a, left), (b, right)) = (operand(rng, shape, dtype)?, operand(rng, shape, dtype)?);
        let (a, b) = (a.broadcast_to(shape)?, b.broadcast_to(shape)?);
        let (result, exact): (_, fn(f64, f64) -> f64) = match rng.u8(..6) {
            0 => (&a + &b, |a, b| a + b),
            1 => (&a - &b, |a, b| a - b),
            2 => (&a * &b, |a, b| a * b),
            3 => (&a / &b, |a, b| a / b),
            4 => (a.maximum(&b), |a, b| largest([a, b])),
            _ => (a.minimum(&b), |a, b| -largest([-a, -b])),
        };
        // With no other handle left, the result may take over an operand's buffer.
        drop((a, b));
        let truths = left.iter().zip(right).map(|(&a, b)| Truth::within(0.0, exact(a, b)));
        expect(&result?, dtype, truths)
    })
}

#[test]
fn floats_may_start_at_any_byte() -> Result<()> {
    with_our_kernels(|| {
        let values = Vec::from_iter((0..37).map(|i| f64::from(i) / 8.0));
        let bytes = values.iter().flat_map(|&value| (value as f32).to_ne_bytes());
        let bytes = Vec::from_iter([0].into_iter().chain(bytes));
        let x = Array::from_slice(&bytes, [bytes.len()])?.get(1..)?.view(Dtype::Float32)?;
        check_functions(&x, &values)?;
        expect(&x.matmul(&x)?, Dtype::Float32, [Truth::sum(values.iter().map(|x| x * x))])
    })
}
