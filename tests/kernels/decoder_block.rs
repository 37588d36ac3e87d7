//! The node that `mlx-lm` decodes with.

use anyhow::{Result, ensure};
use fastrand::Rng;
use mlx_rs::cpu::DecoderBlock;
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;

use crate::attention::{SCALE, attend};
use crate::check::{Truth, expect, for_cases, largest, rounded, values_of, with_our_kernels};
use crate::layers::{EPSILON, normalized, rotated};
use crate::quantized::Weights;
use crate::sample::{Sample, from_values};

const BASE: f32 = 100.0;

/// A block's parameters, as the kernel takes them and as numbers.
struct Block {
    parameters: Vec<Array>,
    norms: Vec<Option<Vec<f64>>>,
    /// Each layer's rows and its bias.
    layers: Vec<(Vec<f64>, Vec<f64>)>,
    width: usize,
    key_heads: usize,
    features: usize,
    turning: usize,
    interleaved: bool,
    dtype: Dtype,
}

impl Block {
    fn random(rng: &mut Rng, dtype: Dtype) -> Result<Self> {
        let is_quantized = rng.bool();
        let unit = if is_quantized { 32 } else { 2 };
        let [width, inner, features] = [160, 400, 64].map(|most| unit * rng.usize(1..=most / unit));
        let (key_heads, sharing) = (rng.usize(1..=3), rng.usize(1..=3));
        let (turning, interleaved) = (2 * rng.usize(1..=features / 2), rng.bool());
        let absent = Array::from_bytes(&[], [0], dtype)?;
        let sizes = [features as i32, turning as i32, interleaved.into()];
        let numbers = [EPSILON, EPSILON, EPSILON, EPSILON, SCALE, BASE, 1.0];
        let mut parameters =
            vec![Array::from_slice(&sizes, [3])?, Array::from_slice(&numbers, [7])?];
        let vector = |rng: &mut Rng, size: usize, is_present: bool, parameters: &mut Vec<_>| {
            let sample = is_present.then(|| Sample::plain(rng, &[size], dtype)).transpose()?;
            parameters.push(sample.as_ref().map_or(&absent, |it| &it.array).clone());
            anyhow::Ok(sample.map(|it| it.values))
        };
        let has_head_norms = rng.bool();
        let norms =
            [(width, true), (features, has_head_norms), (features, has_head_norms), (width, true)];
        let norms = norms.map(|(size, is_present)| vector(rng, size, is_present, &mut parameters));
        parameters.push(absent.clone());

        let (keys, queries) = (key_heads * features, key_heads * sharing * features);
        let attention = [[queries, width], [keys, width], [keys, width], [width, queries]];
        let mut layers = Vec::new();
        for [outputs, inputs] in
            attention.into_iter().chain([[inner, width], [inner, width], [width, inner]])
        {
            // A power of two, which rounds nothing, keeps the activations near one.
            let shrink = 0.5f64.powi(inputs.ilog2() as i32 / 2 + 2);
            let rows = if is_quantized {
                let format = Quantization::affine(32, [3, 4, 8][rng.usize(..3)])?;
                let w = Weights::new(rng, format, [1, outputs, inputs], dtype)?;
                let shrunk = |part: &Array| (part.squeeze(0)? * shrink)?.contiguous();
                parameters.extend([
                    w.packed.squeeze(0)?,
                    shrunk(&w.scales)?,
                    shrunk(&w.biases.unwrap())?,
                ]);
                Vec::from_iter(w.terms.iter().map(|[scaled, bias]| (scaled + bias) * shrink))
            } else {
                let rows =
                    (0..outputs * inputs).map(|_| rounded((4.0 * rng.f64() - 2.0) * shrink, dtype));
                let rows = Vec::from_iter(rows);
                parameters.extend([
                    from_values(&rows, &[outputs, inputs], dtype)?,
                    absent.clone(),
                    absent.clone(),
                ]);
                rows
            };
            let has_bias = rng.bool();
            layers.push((
                rows,
                vector(rng, outputs, has_bias, &mut parameters)?.unwrap_or(vec![0.0; outputs]),
            ));
        }
        eval(&parameters)?;
        let norms = norms.into_iter().collect::<Result<_>>()?;
        Ok(Self {
            parameters,
            norms,
            layers,
            width,
            key_heads,
            features,
            turning,
            interleaved,
            dtype,
        })
    }

    fn norm(&self, which: usize, x: &[f64]) -> Vec<f64> {
        let Some(gains) = &self.norms[which] else { return x.to_vec() };
        normalized(x, false).iter().zip(gains).map(|(truth, gain)| truth.value * gain).collect()
    }

    fn project(&self, which: usize, x: &[f64]) -> Vec<f64> {
        let (rows, bias) = &self.layers[which];
        let dot = |row: &[f64]| row.iter().zip(x).map(|(w, x)| w * x).sum::<f64>();
        rows.chunks(x.len()).zip(bias).map(|(row, bias)| dot(row) + bias).collect()
    }

    /// The queries, for 0, or the keys, for 1.
    fn heads(&self, which: usize, x: &[f64], position: usize) -> Vec<Vec<f64>> {
        let period = |pair: usize| f64::from(BASE).powf(2.0 * pair as f64 / self.turning as f64);
        let angles =
            Vec::from_iter((0..self.turning / 2).map(|pair| position as f64 / period(pair)));
        let turn = |head: &[f64]| {
            let turned = rotated(&self.norm(1 + which, head), &angles, self.interleaved);
            turned.iter().map(|truth| truth.value).collect()
        };
        self.project(which, x).chunks(self.features).map(turn).collect()
    }

    /// Several roundings to the block's type lie between its input and any result.
    fn expect(&self, found: &Array, expected: &[f64]) -> Result<()> {
        let share = match self.dtype {
            Dtype::Float32 => 1e-5,
            Dtype::Float16 => 3e-3,
            _ => 2e-2,
        };
        let slack = share * largest(expected.iter().map(|x| x.abs()));
        expect(found, self.dtype, expected.iter().map(|&value| Truth { value, slack }))
    }
}

#[test]
fn a_token_passes_through_attention_and_swiglu() -> Result<()> {
    for_cases(60, |rng, dtype| {
        let block = Block::random(rng, dtype)?;
        let Block { width, key_heads, features, .. } = block;
        let (capacity, recent_count) = (rng.usize(1..40), rng.usize(..5));
        let (stored, position) = (rng.usize(..=capacity), rng.usize(..50));
        let hidden = if rng.bool() { 0 } else { rng.usize(..=stored + recent_count) };
        let x = Sample::finite(rng, &[1, width], dtype)?;
        let mut buffer = || Sample::finite(rng, &[1, key_heads, capacity, features], dtype);
        let buffers = [buffer()?, buffer()?];
        let recent = Sample::plain(rng, &[2, key_heads, recent_count, features], dtype)?;

        let normed = block.norm(0, &x.values);
        let newest =
            [block.heads(1, &normed, position).concat(), block.project(2, &normed)].concat();
        let old_size = recent_count * features;
        let extended = |(head, new): (usize, &[f64])| {
            [&recent.values[head * old_size..][..old_size], new].concat()
        };
        let next_recent = Vec::from_iter(newest.chunks(features).enumerate().map(extended));
        let visible = |side: usize, head: usize| {
            let early = &buffers[side].values[head * capacity * features..][..stored * features];
            [early, &next_recent[side * key_heads + head]].concat().split_off(hidden * features)
        };
        let queries = block.heads(0, &normed, position);
        let read = queries.iter().enumerate().flat_map(|(number, query)| {
            let head = number / (queries.len() / key_heads);
            attend(query, [&visible(0, head), &visible(1, head)], None, |_, score| score)
        });
        let sum = |a: &[f64], b: Vec<f64>| Vec::from_iter(a.iter().zip(b).map(|(a, b)| a + b));
        let halfway =
            sum(&x.values, block.project(3, &Vec::from_iter(read.map(|truth| truth.value))));
        let normed = block.norm(3, &halfway);
        let gated = block.project(4, &normed).into_iter().zip(block.project(5, &normed));
        let gated = Vec::from_iter(gated.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up));

        let places = Array::from_slice(&[stored, hidden, position].map(|n| n as i32), [3])?;
        let inputs = [&places, &x.array, &buffers[0].array, &buffers[1].array];
        let inputs = inputs.into_iter().chain((recent_count > 0).then_some(&recent.array));
        let (y, after) = DecoderBlock::new(&block.parameters)?.apply(inputs)?;
        block.expect(&y, &sum(&halfway, block.project(6, &gated)))?;
        block.expect(&after, &next_recent.concat())
    })
}

#[test]
fn arrays_that_do_not_fit_are_refused() -> Result<()> {
    with_our_kernels(|| {
        for seed in 0..4 {
            let block = Block::random(&mut Rng::with_seed(seed), Dtype::Float32)?;
            let Block { width, key_heads, features, ref parameters, .. } = block;
            ensure!(DecoderBlock::new(&parameters[..parameters.len() - 1]).is_err());
            for at in (0..parameters.len()).filter(|&at| parameters[at].size() > 0) {
                let mut changed = parameters.clone();
                changed[at] = parameters[at].get(1..)?.contiguous()?;
                changed[at].eval()?;
                ensure!(
                    changed[at].size() == 0 || DecoderBlock::new(&changed).is_err(),
                    "parameter {at}"
                );
            }
            let kernel = DecoderBlock::new(parameters)?;
            let step = |places: [i32; 3], width: usize, features: usize| {
                let x = ops::ones([1, width], Dtype::Float32)?;
                let cache = ops::ones([1, key_heads, 4, features], Dtype::Float32)?;
                values_of(&kernel.apply([&Array::from_slice(&places, [3])?, &x, &cache, &cache])?.0)
            };
            step([4, 4, 0], width, features)?;
            for places in [[5, 0, 0], [-1, 0, 0], [2, 3, 0], [2, -1, 0]] {
                ensure!(step(places, width, features).is_err(), "{places:?}");
            }
            ensure!(
                step([1; 3], width + 1, features).is_err()
                    && step([1; 3], width, features - 1).is_err()
            );
        }
        Ok(())
    })
}
