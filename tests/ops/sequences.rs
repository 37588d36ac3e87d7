//! `unique`, the short-time Fourier transform and the gated delta rule, against plain models.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use fastrand::Rng;
use mlx_rs::Complex32;
use mlx_rs::fast::GatedDeltaOptions;
use mlx_rs::fft::{IstftOptions, StftOptions};
use mlx_rs::ops::UniqueOptions;
use mlx_rs::prelude::*;

use crate::support::{assert_error, has_mlx};

fn sample(rng: &mut Rng, shape: &[usize]) -> Result<(Array, Vec<f32>)> {
    let values = Vec::from_iter((0..shape.iter().product()).map(|_| rng.f32() - 0.25));
    Ok((Array::from_slice(&values, shape)?, values))
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    let is_close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(is_close && found.len() == expected.len(), "{found:?} is not {expected:?}");
}

#[test]
fn unique_finds_values_positions_and_counts() -> Result<()> {
    if !has_mlx("0.32.4") {
        assert_error(Array::scalar(1)?.unique(()), &["needs MLX 0.32.4"]);
        return Ok(());
    }
    let mut rng = Rng::with_seed(0);
    for rows in [0, 1, 7, 200] {
        let values = Vec::from_iter((0..2 * rows).map(|_| rng.i32(-9..9)));
        let mut expected = BTreeMap::new();
        for (at, &value) in (0..).zip(&values) {
            expected.entry(value).or_insert((at, 0)).1 += 1;
        }
        let found = Array::from_slice(&values, [rows, 2])?.unique(())?;
        assert_eq!(found.values.to_vec::<i32>()?, Vec::from_iter(expected.keys().copied()));
        let (indices, counts) = expected.into_values().unzip();
        assert_eq!(
            (found.indices.to_vec::<u32>()?, found.counts.to_vec::<i32>()?),
            (indices, counts)
        );
        assert_eq!(found.inverse.shape(), [rows, 2]);
        assert_eq!(found.values.take(&found.inverse, 0)?.to_vec::<i32>()?, values);
    }

    let (rows, filler) = (Array::from_slice(&[4, 2, 4, 1, 3, 2], [2, 3])?, Array::scalar(-1)?);
    let options = UniqueOptions::new().size(3).fill_value(&filler);
    let each = vmap(|row| Ok(row.unique(options)?.values), &rows, ())?;
    assert_eq!(each.to_vec::<i32>()?, [2, 4, -1, 1, 2, 3]);
    assert_error(rows.unique(UniqueOptions::new().size(-1)), &["negative"]);
    assert_eq!(Array::scalar(5)?.unique(())?.values.to_vec::<i32>()?, [5]);
    Ok(())
}

#[test]
fn stft_is_the_transform_of_each_windowed_frame() -> Result<()> {
    if !has_mlx("0.32.4") {
        return Ok(());
    }
    let rng = &mut Rng::with_seed(0);
    for (points, hop, taps, center) in [(8, 2, 8, true), (7, 3, 5, true), (6, 6, 6, false)] {
        // Every other element, so that the signal is not contiguous.
        let (signal, values) = sample(rng, &[2, 48])?;
        let signal = signal.get((.., slice(None, None).step(2)))?;
        let weights = Vec::from_iter((0..taps).map(|_| 0.5 + rng.f32()));
        let window = Array::from_slice(&weights, taps)?;
        let options = StftOptions::new().hop_length(hop).window(&window).center(center);
        let spectra = fft::stft(&signal, points, options)?;

        let margin = if center { points / 2 } else { 0 };
        let (frequencies, frames) = (points / 2 + 1, (24 + 2 * margin - points) / hop + 1);
        assert_eq!(spectra.shape(), [2, frequencies, frames]);
        for (at, found) in (0..).zip(spectra.to_vec::<Complex32>()?) {
            let (row, frequency, frame) =
                (at / frames / frequencies, at / frames % frequencies, at % frames);
            let terms = ((points - taps) / 2..).zip(&weights).map(|(point, weight)| {
                let reflected = 23 - (23 - (frame * hop + point - margin).abs()).abs();
                let angle = -TAU * f64::from(frequency * point) / f64::from(points);
                Complex32::from_polar(
                    weight * values[(row * 48 + 2 * reflected) as usize],
                    angle as f32,
                )
            });
            let expected: Complex32 = terms.sum();
            assert_close(&[found.re, found.im], &[expected.re, expected.im]);
        }
        let options = IstftOptions::new().hop_length(hop).window(&window).center(center);
        let again = fft::istft(&spectra, points, options.length(24))?;
        assert_close(&again.to_vec()?, &Vec::from_iter(values.into_iter().step_by(2)));
    }
    Ok(())
}

#[test]
fn frames_that_cannot_be_made_are_refused() -> Result<()> {
    if !has_mlx("0.32.4") {
        return Ok(());
    }
    let (signal, spectra) = (ops::ones(16, Dtype::Float32)?, ops::ones([5, 3], Dtype::Complex64)?);
    assert_error(fft::stft(&signal, 0, ()), &["stft of float32[16]", "positive"]);
    assert_error(fft::stft(&signal, 8, StftOptions::new().window(&signal)), &["window"]);
    assert_error(fft::stft(&signal, 32, StftOptions::new().center(false)), &["too short"]);
    assert_error(fft::stft(&spectra, 2, StftOptions::new().onesided(true)), &["complex"]);
    assert_error(fft::istft(&spectra, 16, ()), &["5 frequencies"]);
    assert_error(fft::istft(&spectra, 8, IstftOptions::new().hop_length(9)), &["gaps"]);
    assert_error(fft::istft(&spectra, 8, IstftOptions::new().length(i32::MAX)), &["too long"]);
    Ok(())
}

#[test]
fn the_gated_delta_rule_follows_its_recurrence() -> Result<()> {
    if !has_mlx("0.32.3") {
        return Ok(());
    }
    let rng = &mut Rng::with_seed(0);
    let (positions, heads, width, key_width) = (5, 4, 3, 6);
    for (gates_per_head, skipped) in [(1, None), (key_width, None), (1, Some(2))] {
        let (q, k) = (
            sample(rng, &[1, positions, 2, key_width])?,
            sample(rng, &[1, positions, 2, key_width])?,
        );
        let (v, beta) =
            (sample(rng, &[1, positions, heads, width])?, sample(rng, &[1, positions, heads])?);
        let gates = sample(
            rng,
            &[1, positions, heads, key_width][..if gates_per_head == 1 { 3 } else { 4 }],
        )?;
        let (first_state, mut state) = sample(rng, &[1, heads, width, key_width])?;
        let mask = Vec::from_iter((0..positions).map(|position| Some(position) != skipped));

        let mut expected = vec![0.0; v.1.len()];
        for (at, output) in
            expected.iter_mut().enumerate().filter(|(at, _)| mask[at / (heads * width)])
        {
            let (step, row) =
                (at / width, &mut state[at % (heads * width) * key_width..][..key_width]);
            let [query, key] = [&q.1, &k.1].map(|all| &all[step / 2 * key_width..][..key_width]);
            let dot =
                |row: &[f32], with: &[f32]| row.iter().zip(with).map(|(a, b)| a * b).sum::<f32>();
            for (feature, element) in row.iter_mut().enumerate() {
                *element *= gates.1[step * gates_per_head + feature % gates_per_head];
            }
            let change = beta.1[step] * (v.1[at] - dot(row, key));
            row.iter_mut().zip(key).for_each(|(element, key)| *element += change * key);
            *output = dot(row, query);
        }

        let (mask, options) = (
            Array::from_slice(&mask, [1, positions])?,
            GatedDeltaOptions::new().state(&first_state),
        );
        let options = if skipped.is_some() { options.mask(&mask) } else { options };
        let (output, last_state) =
            fast::gated_delta_update(&q.0, &k.0, &v.0, &gates.0, &beta.0, options)?;
        assert_close(&output.to_vec()?, &expected);
        assert_close(&last_state.to_vec()?, &state);
        let unfit = fast::gated_delta_update(&q.0, &k.0, &v.0, &gates.0, &v.0, ());
        assert_error(unfit, &["gated_delta_update", "beta", "[1, 5, 4]"]);
    }
    Ok(())
}
