//! From samples to what Whisper's encoder reads.

use std::iter;

use mlx_rs::audio;
use mlx_rs::fft::StftOptions;
use mlx_rs::prelude::*;

// The model's own preprocessing, from its `preprocessor_config.json`.
pub const SAMPLE_RATE: usize = 16_000;
const WINDOW: usize = 30 * SAMPLE_RATE;
const N_FFT: i32 = 400;
const HOP: i32 = 160;

/// Pieces of at most 30 seconds. So as not to cut a word, each ends in the quietest tenth of a
/// second among its last five seconds.
pub fn windows(mut samples: &[f32]) -> impl Iterator<Item = &[f32]> {
    const PAUSE: usize = SAMPLE_RATE / 10;
    iter::from_fn(move || {
        let mut end = samples.len();
        if end > WINDOW {
            let energy = |start| samples[start..][..PAUSE].iter().map(|x| x * x).sum::<f32>();
            let starts = (WINDOW - 5 * SAMPLE_RATE..WINDOW).step_by(PAUSE);
            end = starts.min_by(|&a, &b| energy(a).total_cmp(&energy(b)))? + PAUSE / 2;
        }
        samples.split_off(..end).filter(|window| !window.is_empty())
    })
}

/// The log-mel spectrogram, `[1, 3000, mels]`, of one of the [`windows`] padded with silence.
pub fn log_mel(window: &[f32], mels: i32) -> Result<Array> {
    let mut padded = window.to_vec();
    padded.resize(WINDOW, 0.0);
    let (signal, hann) = (Array::from_slice(&padded, [1, WINDOW])?, audio::hann_window(N_FFT)?);
    let spectra = fft::stft(&signal, N_FFT, StftOptions::new().hop_length(HOP).window(&hann))?;
    let power = spectra.get((.., .., ..-1))?.abs()?.square()?;
    let filters = audio::mel_filters(SAMPLE_RATE as i32, N_FFT, mels, ())?;
    let level = filters.matmul(&power)?.maximum(1e-10)?.log10()?;
    // Whisper keeps 80 dB below the loudest point, and brings that to about -1 to 1.
    let level = level.maximum((level.max(..)? - 8.0)?)?;
    ((level + 4.0)? / 4.0)?.swapaxes(1, 2)
}
