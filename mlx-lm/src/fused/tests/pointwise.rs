use anyhow::{Context, Result};
use mlx_rs::fast;
use mlx_rs::nn::{RmsNorm, Rope, RopeOptions};
use mlx_rs::prelude::*;

use super::{Samples, check, has_kernels, wide};
use crate::cache::in_place::Destination;
use crate::cuda::Float;
use crate::fused::heads::Settings;
use crate::fused::pointwise::{SplitHeads, Swiglu};

/// The queries, keys and values of `qkv`, `[tokens, width]`.
pub(super) fn split_heads(
    settings: Settings,
    qkv: &Array,
    positions: &Array,
) -> mlx_rs::Result<[Array; 3]> {
    let Settings { heads, kv_heads, head_dim, rope, query_norm, key_norm, .. } = settings;
    let all = wide(qkv)?.reshape([qkv.dim(0)?, -1, 1, head_dim])?;
    let parts = all.split_at([heads, heads + kv_heads], 1)?;
    let rotate = |x: &Array, norm: Option<&RmsNorm>| {
        let x = match norm {
            Some(norm) => fast::rms_norm(x, &wide(norm.weight())?, norm.eps())?,
            None => x.clone(),
        };
        wide(&rope.apply(&x, positions)?.astype(qkv.dtype())?)
    };
    Ok([rotate(&parts[0], query_norm)?, rotate(&parts[1], key_norm)?, parts[2].clone()])
}

fn matches_plain_operations(
    dtype: Dtype,
    [heads, kv_heads, head_dim]: [i32; 3],
    rope: RopeOptions,
    has_norms: bool,
) -> Result<()> {
    if !has_kernels() {
        return Ok(());
    }
    let (mut samples, float) = (Samples::new(dtype), Float::of(dtype).context("no such float")?);
    let norm = RmsNorm::from_weight(samples.normal(&[head_dim], 1.0)?, 0.5)?;
    let (rope, query_norm) = (&Rope::new(head_dim, rope)?, has_norms.then_some(&norm));
    let other = RmsNorm::from_weight(samples.normal(&[head_dim], 1.0)?, 1e-6)?;
    let key_norm = has_norms.then_some(&other);
    let settings = Settings { heads, kv_heads, head_dim, scale: 1.0, rope, query_norm, key_norm };
    let split = SplitHeads::new(float, settings, None)?.context("the settings are refused")?;
    let swiglu = Swiglu::new(float)?;
    for (tokens, width) in [(1, 1), (3, 1025), (67, 300)] {
        let qkv = samples.normal(&[tokens, (heads + 2 * kv_heads) * head_dim], 1.0)?;
        let positions = Vec::from_iter((0..tokens).map(|token| (token * 29 + 5) % 41));
        let positions = Array::from_slice(&positions, [tokens])?;
        let both = samples.normal(&[tokens, 2 * width], 3.0)?;
        // Token `t` goes to row `t % 2` and column `t + 1` of buffers that are full of sevens.
        let sevens = |dtype| ops::full([2, kv_heads, tokens + 2, head_dim], 7.0, dtype);
        let buffers = &[sevens(dtype)?.contiguous()?, sevens(dtype)?.contiguous()?];
        let lines = Vec::from_iter((0..tokens as u32).map(|token| [token % 2, token + 1, 0]));
        let places = &Array::from_slice(lines.as_flattened(), [tokens, 3])?.swapaxes(0, 1)?;
        // SAFETY: Nothing reads the buffers until the queries have been computed.
        let apply = |qkv: &Array, positions: &Array| unsafe {
            split.apply(qkv, positions, Destination { buffers, places })
        };
        let (queries, gated) = (apply(&qkv, &positions)?, swiglu.apply(&both)?);
        eval((&queries, &gated))?;
        Device::cpu().scope(|| {
            let [expected, stored @ ..] = split_heads(settings, &qkv, &positions)?;
            check(&format!("{tokens} queries"), &queries, &expected.flatten(1, -1)?, 2.0)?;
            for (buffer, new) in buffers.iter().zip(stored) {
                let mut expected = sevens(Dtype::Float32)?;
                for at in 0..tokens {
                    expected.set((at % 2, .., at + 1..at + 2), new.get(at)?)?;
                }
                check(&format!("a buffer with {tokens} tokens"), buffer, &expected, 2.0)?;
            }
            let halves = wide(&both)?.split_at([width], 1)?;
            check(&format!("{width} gates"), &gated, &nn::swiglu(&halves[0], &halves[1])?, 2.0)
        })?;
        assert!(apply(&qkv.get((.., 1..))?, &positions).is_err());
        assert!(apply(&qkv, &positions.get(1..)?).is_err());
        assert!(swiglu.apply(&both.get((.., 1..))?).is_err());
    }
    Ok(())
}

#[test]
fn bf16_widest_heads_with_norms() -> Result<()> {
    matches_plain_operations(Dtype::Bfloat16, [9, 3, 256], RopeOptions::new().base(1e5), true)
}

#[test]
fn f16_heads_that_leave_lanes_idle() -> Result<()> {
    let rope = RopeOptions::new().traditional(true).scale(0.25);
    matches_plain_operations(Dtype::Float16, [1, 1, 80], rope, false)
}

#[test]
fn f32_narrow_heads_with_given_periods() -> Result<()> {
    let periods = ops::arange(1, 13, 2, Dtype::Float32)?;
    matches_plain_operations(Dtype::Float32, [70, 2, 12], RopeOptions::new().freqs(periods), false)
}
