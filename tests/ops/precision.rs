//! `f64` keeps its precision, 16-bit attention keeps its scores, and NaN stays NaN.

use mlx_rs::ops::ScanOptions;
use mlx_rs::prelude::*;
use mlx_rs::transforms::jvp;

use crate::support::has_mlx;

unsafe extern "C" {
    safe fn erf(x: f64) -> f64;
}

const POINTS: [f64; 6] = [0.123_456_789_012_345, -0.7, 3.1, -30.5, 120.0, 1e-9];

#[track_caller]
fn assert_precise(name: &str, found: &Array, expected: impl IntoIterator<Item = f64>) {
    let (found, expected) = (found.to_vec::<f64>().unwrap(), Vec::from_iter(expected));
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-13 * b.abs();
    let matches = found.len() == expected.len() && found.iter().zip(&expected).all(is_close);
    assert!(matches, "{name} is {found:?}, not {expected:?}");
}

#[test]
fn f64_functions_have_f64_precision_compiled_or_not() -> Result<()> {
    type Case = (&'static str, fn(&Array) -> Result<Array>, fn(f64) -> f64);
    let cases: [Case; 8] = [
        ("exp", Array::exp, f64::exp),
        ("sin", Array::sin, f64::sin),
        ("cos", Array::cos, f64::cos),
        ("erf", Array::erf, |x| erf(x)),
        ("sigmoid", Array::sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        ("logaddexp", |x| x.logaddexp(1.0), |x| (x.exp() + 1f64.exp()).ln()),
        ("round", |x| x.round(11), |x| (x * 1e11).round() / 1e11),
        (
            "the slope of log2",
            |x| Ok(jvp(|x| x.abs()?.log2(), x, &x.ones_like()?)?.1),
            |x| 1.0 / (x * std::f64::consts::LN_2),
        ),
    ];
    Device::cpu().scope(|| {
        let x = Array::from_slice(&POINTS, 6)?;
        for (name, function, exact) in cases {
            assert_precise(name, &function(&x.flip(0)?)?, POINTS.map(exact).into_iter().rev());
        }
        let fused = compile(|x: &Array| x.negative()?.exp()? * x.sin()).call(&x)?;
        assert_precise("a compiled product", &fused, POINTS.map(|x| (-x).exp() * x.sin()));
        // Near 1, erf keeps too few digits to come back from.
        let inner = [1e-200, -1e-9, 0.3, 0.49, -0.9, 1.5];
        assert_precise("erfinv", &Array::from_slice(&inner.map(|x| erf(x)), 6)?.erfinv()?, inner);
        // From mpmath, for the largest f64 below 1.
        let last = Array::scalar(1.0 - f64::EPSILON / 2.0)?;
        assert_precise("erfinv", &last.erfinv()?, [5.863_584_748_755_168]);
        Ok(())
    })
}

#[test]
fn f64_lanes_have_f64_precision() -> Result<()> {
    Device::cpu().scope(|| {
        let x = Array::from_slice(&POINTS, [2, 3])?;
        let total = |values: &[f64]| values.iter().map(|x| x.exp()).sum::<f64>();
        let shares = POINTS.chunks(3).flat_map(|row| row.iter().map(move |x| x.exp() / total(row)));
        assert_precise("softmax", &x.softmax(1)?, shares.clone());
        assert_precise("softmax down", &x.t()?.softmax(0)?.t()?, shares);
        assert_precise("logsumexp", &x.logsumexp(1)?, POINTS.chunks(3).map(|row| total(row).ln()));
        let onward = x.logcumsumexp(0, ScanOptions::new().reverse(true))?;
        let pairs = (0..3).map(|at| total(&[POINTS[at], POINTS[at + 3]]).ln());
        assert_precise("logcumsumexp", &onward, pairs.chain(POINTS[3..].iter().copied()));

        let y = ops::conv1d(&x.reshape([1, 6, 1])?, &x.get((0, ..2))?.reshape([1, 2, 1])?, ())?;
        assert_precise(
            "conv1d",
            &y,
            POINTS.windows(2).map(|w| w[0] * POINTS[0] + w[1] * POINTS[1]),
        );
        Ok(())
    })
}

#[test]
fn the_first_nan_is_the_largest_and_the_smallest() -> Result<()> {
    if !has_mlx("0.32.4") {
        return Ok(());
    }
    for dtype in [Dtype::Float32, Dtype::Float16, Dtype::Bfloat16] {
        for repeats in [1, 700] {
            let x = Array::from_slice(&[2.0, 7.0, f32::NAN, -4.0].repeat(repeats), 4 * repeats)?;
            let x = x.astype(dtype)?;
            assert_eq!((x.argmax(0)?.item::<u32>()?, x.argmin(0)?.item::<u32>()?), (2, 2));
        }
    }
    Ok(())
}

#[test]
fn an_8_bit_nan_is_nan() -> Result<()> {
    let values = ops::from_fp8(&Array::from_slice(&[0x7fu8, 0xff, 0x7e], 3)?, Dtype::Float32)?;
    let values = values.to_vec::<f32>()?;
    assert!(values[0].is_nan() && values[1].is_nan() && values[2] == 448.0, "{values:?}");
    let x = Array::from_slice(&[f32::NAN, f32::INFINITY, -1.0], 3)?;
    assert_eq!(ops::to_fp8(&x)?.to_vec::<u8>()?, [0x7f, 0x7e, 0xb8]);
    Ok(())
}

#[test]
fn attention_keeps_16_bit_scores_in_f32_under_every_transform() -> Result<()> {
    for (dtype, bias) in [(Dtype::Float16, 500.0), (Dtype::Bfloat16, 175.0)] {
        // The second key scores 1 more than the first, on top of far more than 16 bits can tell apart.
        let rows = |rows: &[[f32; 2]]| {
            let firsts = Array::from_slice(rows.as_flattened(), [1, 1, rows.len(), 2])?;
            firsts.pad([(0, 0), (0, 0), (0, 0), (0, 62)], ())?.astype(dtype)
        };
        let (q, k) = (rows(&[[bias, 1.0]])?, rows(&[[bias, 0.0], [bias, 1.0]])?);
        let v = rows(&[[0.0, 0.0], [1.0, 0.0]])?;
        let attend = |q: &Array| fast::scaled_dot_product_attention(q, &k, &v, 1.0, ())?.sum(..);
        let share = 1.0 / (1.0 + (-1f32).exp());
        let slope = share * (1.0 - share);

        let (value, gradient) = value_and_grad(attend, &q)?;
        let cases = [
            ("alone", attend(&q)?, share),
            ("under grad", value, share),
            ("the gradient", gradient.get((0, 0, 0, 1))?, slope),
            ("under jvp", jvp(attend, &q, &rows(&[[0.0, 1.0]])?)?.1, slope),
            ("under vmap", vmap(attend, &q.expand_dims(0)?, ())?, share),
        ];
        for (name, found, expected) in cases {
            let found = found.astype(Dtype::Float32)?.item::<f32>()?;
            assert!((found - expected).abs() < 0.01, "{dtype} {name} is {found}, not {expected}");
        }
    }
    Ok(())
}
