use anyhow::{Context, Result};
use mlx_rs::fast;
use mlx_rs::nn::{RmsNorm, Rope, RopeOptions};
use mlx_rs::prelude::*;

use super::pointwise::split_heads;
use super::{Samples, check, has_kernels, wide};
use crate::cuda::Float;
use crate::fused::attention::Attention;
use crate::fused::heads::Settings;
use crate::fused::past::Past;

/// The output heads, and the recent positions with the new one.
fn reference(settings: Settings, qkv: &Array, past: &Past) -> mlx_rs::Result<(Array, Array)> {
    let [query, key, value] =
        split_heads(settings, qkv, &Array::from_slice(&[past.position], [1])?)?;
    let new = ops::concatenate([key, value], 0)?;
    let recent = ops::concatenate(past.recent.map(wide).transpose()?.iter().chain([&new]), 2)?;
    let stored =
        wide(&ops::concatenate([past.keys, past.values], 0)?)?.get((.., .., ..past.stored))?;
    let visible = ops::concatenate([&stored, &recent], 2)?.get((.., .., past.hidden..))?;
    let (keys, values) = (visible.get(..1)?, visible.get(1..)?);
    let out =
        fast::scaled_dot_product_attention(&query, &keys, &values, settings.scale, Mask::None)?;
    Ok((out.reshape([1, -1])?, recent))
}

fn matches_plain_operations(
    dtype: Dtype,
    sizes: [i32; 3],
    rope: RopeOptions,
    has_norms: bool,
) -> Result<()> {
    if !has_kernels() {
        return Ok(());
    }
    let ([heads, kv_heads, head_dim], mut samples) = (sizes, Samples::new(dtype));
    let query_norm = RmsNorm::from_weight(samples.normal(&[head_dim], 1.0)?, 0.5)?;
    let key_norm = RmsNorm::from_weight(samples.normal(&[head_dim], 1.0)?, 1e-6)?;
    let settings = Settings {
        heads,
        kv_heads,
        head_dim,
        scale: 1.5 / (head_dim as f32).sqrt(),
        rope: &Rope::new(head_dim, rope)?,
        query_norm: has_norms.then_some(&query_norm),
        key_norm: has_norms.then_some(&key_norm),
    };
    let float = Float::of(dtype).context("the dtype is refused")?;
    let attention = Attention::new(float, settings, None)?.context("the settings are refused")?;

    // The last two are long enough to be split, whatever the size of a head.
    let cases = [
        (0, 0, 0),
        (1, 0, 0),
        (5, 3, 2),
        (5, 9, 7),
        (5, 3, 8),
        (700, 63, 0),
        (8200, 0, 0),
        (9001, 17, 500),
    ];
    for (stored, count, hidden) in cases {
        // Reading a position that is not filled would spread its NaN.
        let unfilled = ops::full([1, kv_heads, 3, head_dim], f64::NAN, dtype)?;
        let mut buffer = || {
            ops::concatenate(
                [&samples.normal(&[1, kv_heads, stored, head_dim], 1.0)?, &unfilled],
                2,
            )
        };
        let (keys, values) = (&buffer()?, &buffer()?);
        let recent = samples.normal(&[2, kv_heads, count, head_dim], 1.0)?;
        let qkv = samples.normal(&[1, (heads + 2 * kv_heads) * head_dim], 1.0)?;
        let recent = (count > 0).then_some(&recent);
        let mut past = Past { keys, values, stored, recent, hidden, position: 11 + count };

        // SAFETY: None of the arrays is a view.
        let actual = unsafe { attention.apply(&qkv, &past) }?;
        eval(&actual)?;
        let expected = Device::cpu().scope(|| reference(settings, &qkv, &past))?;
        let case = format!("{stored} stored, {count} recent, {hidden} hidden");
        check(&format!("the output with {case}"), &actual.0, &expected.0, 3.0)?;
        check(&format!("the recent positions with {case}"), &actual.1, &expected.1, 2.0)?;

        past.stored += 4;
        // SAFETY: As above.
        let overrun = unsafe { attention.apply(&qkv, &past) };
        assert!(overrun.unwrap_err().to_string().contains("the cache does not fit"));
    }
    Ok(())
}

#[test]
fn bf16_grouped_heads() -> Result<()> {
    matches_plain_operations(Dtype::Bfloat16, [9, 3, 64], RopeOptions::new().base(1e5), false)
}

#[test]
fn bf16_widest_heads_with_norms() -> Result<()> {
    matches_plain_operations(Dtype::Bfloat16, [2, 1, 256], RopeOptions::new(), true)
}

#[test]
fn f16_heads_that_leave_lanes_idle() -> Result<()> {
    let rope = RopeOptions::new().traditional(true).scale(0.25);
    matches_plain_operations(Dtype::Float16, [4, 4, 80], rope, false)
}

#[test]
fn f32_given_periods_with_norms() -> Result<()> {
    let periods = ops::arange(1, 129, 2, Dtype::Float32)?;
    matches_plain_operations(Dtype::Float32, [4, 2, 128], RopeOptions::new().freqs(periods), true)
}

#[test]
fn f32_narrow_heads() -> Result<()> {
    matches_plain_operations(Dtype::Float32, [70, 2, 16], RopeOptions::new(), false)
}
