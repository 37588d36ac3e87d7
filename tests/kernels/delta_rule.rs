use anyhow::{Result, ensure};
use mlx_rs::prelude::*;
use mlx_rs::transforms::graph_to_text;

use crate::check::{ROUNDING, Truth, expect, for_cases};
use crate::sample::{Sample, length};

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[test]
fn the_state_follows_the_rule() -> Result<()> {
    for_cases(90, |rng, dtype| {
        let [batch, steps, groups, sharing, size, width] =
            [2, 12, 2, 3, 70, 19].map(|most| length(rng, most));
        let heads = groups * sharing;
        // Keys no longer than one keep errors from growing.
        let mut key = || {
            Sample::drawn(rng, &[batch, steps, groups, size], dtype, |rng| {
                (2.0 * rng.f64() - 1.0) / (size as f64).sqrt()
            })
        };
        let (q, k) = (key()?, key()?);
        let mut gate = || Sample::drawn(rng, &[batch, steps, heads], dtype, |rng| rng.f64());
        let (decay, beta) = (gate()?, gate()?);
        let v = Sample::finite(rng, &[batch, steps, heads, width], dtype)?;
        let before = Sample::finite(rng, &[batch, heads, width, size], Dtype::Float32)?;

        let (mut state, mut outputs) = (before.values.clone(), Vec::new());
        for (at, value) in v.values.iter().enumerate() {
            let (place, head, token) = (at / width, at / width % heads, at / width / heads);
            let line =
                &mut state[((token / steps * heads + head) * width + at % width) * size..][..size];
            let [query, key] =
                [&q, &k].map(|all| &all.values[(token * groups + head / sharing) * size..]);
            line.iter_mut().for_each(|s| *s *= decay.values[place]);
            let write = beta.values[place] * (value - dot(line, key));
            line.iter_mut().zip(key).for_each(|(s, k)| *s += write * k);
            outputs.push(dot(line, query));
        }

        let (y, after) = nn::gated_delta_rule(
            &q.array,
            &k.array,
            &v.array,
            &decay.array,
            &beta.array,
            Some(&before.array),
        )?;
        ensure!(graph_to_text(&y, &[])?.contains("GatedDeltaRule"));
        // With no other handle left, the new state may take over the old one's buffer.
        drop(before.array);
        let near = |values: Vec<f64>| {
            values.into_iter().map(|value| Truth { value, slack: 32.0 * ROUNDING })
        };
        expect(&y, dtype, near(outputs))?;
        expect(&after, Dtype::Float32, near(state))
    })
}
