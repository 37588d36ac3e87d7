use anyhow::{Context, Result};
use mlx_rs::fast;
use mlx_rs::prelude::*;

use super::{Samples, check, has_kernels, wide};
use crate::cache::in_place::RowCopier;
use crate::cache::kernel::Kernels;

const SCALE: f32 = 0.17;
/// No token sees this column.
const UNSEEN: i32 = 1400;

/// For a token with this row, column and number of columns.
fn reference(query: &Array, pool: &[Array; 2], place: [i32; 3]) -> mlx_rs::Result<Array> {
    let ([row, column, seen], columns) = (place, pool[0].dim(2)?);
    let visible: Vec<_> = (column + 1 - seen..=column).map(|at| at.rem_euclid(columns)).collect();
    let visible = Array::from_slice(&visible, visible.len())?;
    let [keys, values] =
        pool.each_ref().map(|all| wide(&all.get(row..row + 1)?)?.take(&visible, 2));
    fast::scaled_dot_product_attention(&wide(query)?, &keys?, &values?, SCALE, Mask::None)
}

fn matches_plain_operations(dtype: Dtype, [heads, kv_heads, head_dim]: [i32; 3]) -> Result<()> {
    if !has_kernels() {
        return Ok(());
    }
    let (mut samples, mut kernels) = (Samples::new(dtype), Kernels::default());
    let mut buffer = || {
        let mut all = samples.normal(&[3, kv_heads, 1500, head_dim], 1.0)?;
        all.set((.., .., UNSEEN), f64::NAN).map(|()| all)
    };
    let pool = [buffer()?, buffer()?];
    // The fourth wraps around. With the last, the rows are long enough to be split.
    let all = [[0, 0, 1], [2, 32, 33], [2, 700, 300], [1, 5, 105], [0, UNSEEN - 1, UNSEEN]];
    for places in [&all[..4], &all] {
        let tokens = places.len() as i32;
        let queries = samples.normal(&[tokens, heads, 1, head_dim], 1.0)?;
        let by_token = Array::from_slice(places.as_flattened(), [tokens, 3])?;
        let lines = by_token.swapaxes(0, 1)?.astype(Dtype::Uint32)?;
        let longest = places.iter().map(|place| place[2]).max().unwrap_or(0);
        // SAFETY: Neither buffer is a view.
        let actual = unsafe { kernels.attend(&queries, &pool, (&lines, longest), SCALE) }?;
        let actual = actual.context("the sizes are refused")?;
        actual.eval()?;
        for (token, &place) in (0..).zip(places) {
            let query = queries.get(token..token + 1)?;
            let expected = Device::cpu().scope(|| reference(&query, &pool, place))?;
            check(&format!("{place:?}"), &actual.get(token..token + 1)?, &expected, 3.0)?;
        }
    }
    Ok(())
}

#[test]
fn bf16_heads_that_share_their_keys_in_two_blocks() -> Result<()> {
    matches_plain_operations(Dtype::Bfloat16, [16, 2, 128])
}

#[test]
fn bf16_widest_heads() -> Result<()> {
    matches_plain_operations(Dtype::Bfloat16, [7, 1, 256])
}

#[test]
fn f16_heads_that_leave_lanes_idle() -> Result<()> {
    matches_plain_operations(Dtype::Float16, [9, 3, 80])
}

#[test]
fn f32_narrow_heads() -> Result<()> {
    matches_plain_operations(Dtype::Float32, [4, 2, 12])
}

#[test]
fn a_run_that_wraps_around_is_copied_in_and_out_and_nothing_else_changes() -> Result<()> {
    if !has_kernels() {
        return Ok(());
    }
    for (dtype, heads, features) in [(Dtype::Bfloat16, 3, 104), (Dtype::Float32, 1, 4)] {
        let (mut samples, copier) = (Samples::new(dtype), RowCopier::new(dtype)?);
        let mut pair = |shape: [i32; 4]| -> Result<_> {
            Ok([samples.normal(&shape, 1.0)?, samples.normal(&shape, 1.0)?])
        };
        let (pool, [keys, values]) =
            (pair([3, heads, 7, features])?, pair([1, features, 9, heads])?);
        // Every stride of these views is unusual.
        let view = |all: &Array| all.swapaxes(1, 3)?.get((.., .., 2..7));
        let new = [view(&keys)?, view(&values)?];
        let [keys, values] = pool.each_ref().map(|all| all * 1);
        let mut expected = [keys?, values?];
        let columns = Array::from_slice(&[4, 5, 6, 0, 1], [5])?;
        let [keys, values] = pool.each_ref().map(|all| all.get(1..2)?.take(&columns, 2));
        let old = [keys?, values?];
        for (all, new) in expected.iter_mut().zip(&new) {
            all.set((1..2, .., 4..), new.get((.., .., ..3))?)?;
            all.set((1..2, .., ..2), new.get((.., .., 3..))?)?;
        }
        eval((&pool, &expected, &old))?;

        let copy = |row, positions, new| {
            // SAFETY: The pool has no gaps and no lazy readers, and each copy is started at once.
            let copied = unsafe { copier.copy(&pool, row, positions, new) }?;
            async_eval(&copied).map(|()| copied)
        };
        let (before, written) = (copy(1, 11..16, None)?, copy(1, 11..16, Some(&new))?);
        let after = copy(1, 11..16, None)?;
        eval((&written, &after))?;
        for (name, actual, expected) in
            [("before", &before, &old), ("after", &after, &new), ("pool", &pool, &expected)]
        {
            for (actual, expected) in actual.iter().zip(expected) {
                check(name, actual, expected, 0.0)?;
            }
        }
        for (row, positions, new) in [(3, 0..5, None), (0, 0..8, None), (0, 0..4, Some(&new))] {
            assert!(copy(row, positions, new).is_err());
        }
    }
    Ok(())
}
