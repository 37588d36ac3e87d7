//! The attention kernels alone, on rows that wrap around and have NaN wherever nothing may be read.

use anyhow::Result;
use mlx_rs::cuda::Program;
use mlx_rs::fast;
use mlx_rs::prelude::*;

use super::{Samples, check, has_kernels, wide};
use crate::cuda::{Heads, Queries, Rows, Span, Spans};

const SCALE: f32 = 0.17;
const COLUMNS: i32 = 1500;
const WINDOW: i32 = 1300;

fn visible(span: &Span) -> std::ops::Range<i32> {
    span.padding.max(span.len + 1 - WINDOW)..span.len + span.count
}

/// `queries` are `[count, heads, head_dim]`, and so is the result.
fn reference(queries: &Array, pool: &[Array; 2], span: &Span) -> mlx_rs::Result<Array> {
    let columns = Vec::from_iter(visible(span).map(|position| position % COLUMNS));
    let sees = |at: i32| visible(span).map(move |position| (0..WINDOW).contains(&(at - position)));
    let mask = Vec::from_iter(span.positions().flat_map(sees));
    let mask = Array::from_slice(&mask, [span.count as usize, columns.len()])?;
    let columns = Array::from_slice(&columns, columns.len())?;
    let [keys, values] =
        pool.each_ref().map(|all| wide(&all.get(span.row..span.row + 1)?)?.take(&columns, 2));
    let queries = wide(queries)?.swapaxes(0, 1)?.expand_dims(0)?;
    let result =
        fast::scaled_dot_product_attention(&queries, &keys?, &values?, SCALE, Mask::Array(&mask))?;
    result.squeeze(0)?.swapaxes(0, 1)
}

fn matches_plain_operations(dtype: Dtype, [heads, kv_heads, head_dim]: [i32; 3]) -> Result<()> {
    if !has_kernels() {
        return Ok(());
    }
    let sizes = Heads { heads, kv_heads, head_dim, scale: SCALE, softcap: None };
    let all = [
        (0, 1, 0),
        (32, 1, 0),
        (0, 131, 0),
        (70, 3, 61),
        (1450, 67, 0),
        (2990, 16, 0),
        (40, 17, 9),
    ];
    let spans = Vec::from_iter((0..).zip(all).map(|(row, (len, count, padding))| Span {
        row,
        len,
        count,
        padding,
    }));
    let long = [Span { row: 5, len: 3005, count: 1, padding: 0 }];
    let mut samples = Samples::new(dtype);
    let mut is_used = vec![false; spans.len() * COLUMNS as usize];
    for span in &spans {
        visible(span).for_each(|at| is_used[(span.row * COLUMNS + at % COLUMNS) as usize] = true);
    }
    let is_used = Array::from_slice(&is_used, [spans.len() as i32, 1, COLUMNS, 1])?;
    let shape = [spans.len() as i32, kv_heads, COLUMNS, head_dim];
    let mut buffer = || ops::select(&is_used, samples.normal(&shape, 1.0)?, f64::NAN);
    let pool = [buffer()?, buffer()?];

    // Alone, a long row is split among blocks.
    for spans in [&spans[..], &spans[..2], &long] {
        let tokens = spans.iter().map(|span| span.count).sum();
        let queries = samples.normal(&[tokens, heads, head_dim], 1.0)?;
        let mut program = Program::new(dtype)?;
        let out = program.output(queries.shape(), dtype);
        let buffers = Queries { queries: program.input(&queries)?, out, gates: None };
        for spans in Spans::sort(&mut program, spans, 0) {
            let rows = Rows { arrays: pool.each_ref(), start: 0, window: Some(WINDOW) };
            let rows = rows.bind(&mut program, &sizes, &spans)?;
            sizes.attend(&mut program, &rows, buffers)?;
        }
        // SAFETY: The queries are those of the spans.
        let actual = unsafe { program.finish() }?.remove(0);
        actual.eval()?;
        let mut first = 0;
        for span in spans {
            let own = first..first + span.count;
            first = own.end;
            Device::cpu().scope(|| {
                let expected = reference(&queries.get(own.clone())?, &pool, span)?;
                check(&format!("{:?}", span.positions()), &actual.get(own)?, &expected, 3.0)
            })?;
        }
    }
    Ok(())
}

#[test]
fn bf16_heads_of_which_sixteen_share_their_keys() -> Result<()> {
    matches_plain_operations(Dtype::Bfloat16, [32, 2, 128])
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
fn f32_narrowest_heads() -> Result<()> {
    matches_plain_operations(Dtype::Float32, [2, 2, 8])
}

#[test]
fn a_span_outside_its_rows_is_refused() -> Result<()> {
    let heads = Heads { heads: 2, kv_heads: 1, head_dim: 8, scale: SCALE, softcap: None };
    let buffer = ops::zeros([2, 1, 10, 8], Dtype::Float32)?;
    let binds = |[row, len, count, start]: [i32; 4], window| -> Result<bool> {
        let mut program = Program::new(Dtype::Float32)?;
        let spans = Spans::sort(&mut program, &[Span { row, len, count, padding: 0 }], 0);
        Ok(Rows { arrays: [&buffer; 2], start, window }
            .bind(&mut program, &heads, &spans[0])
            .is_ok())
    };
    assert!(binds([1, 7, 3, 0], None)? && binds([0, 50, 7, 47], Some(4))?);
    assert!(!binds([2, 7, 3, 0], None)? && !binds([1, 7, 4, 0], None)?);
    assert!(!binds([0, 50, 8, 47], Some(4))? && !binds([0, 50, 7, 48], Some(4))?);
    Ok(())
}
