//! Reads a WAV file as one channel at a given rate.

use std::io::Seek;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{anyhow, ensure};
use hound::{SampleFormat, WavReader};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler};

/// The rates of real recordings. Resampling from others could take any amount of memory.
const RATES: RangeInclusive<u32> = 4_000..=768_000;

/// The mean of the file's channels, from -1 to 1, with `rate` samples a second.
pub fn read(path: &Path, rate: usize) -> anyhow::Result<Vec<f32>> {
    let (samples, stored_rate) = decode(path).map_err(|error| match error {
        hound::Error::IoError(error) if error.raw_os_error().is_some() => error.into(),
        error => anyhow!(
            "it is not a whole WAV file of 8, 16, 24 or 32-bit samples ({error}). \
             Convert it with: ffmpeg -i INPUT -ar {rate} -ac 1 OUTPUT.wav"
        ),
    })?;
    ensure!(RATES.contains(&stored_rate), "its sample rate, {stored_rate}, is outside {RATES:?}");
    ensure!(samples.iter().all(|sample| sample.is_finite()), "some samples are NaN or infinite");
    if stored_rate as usize == rate || samples.is_empty() {
        return Ok(samples);
    }
    let mut resampler = Fft::new(stored_rate as usize, rate, 1024, 1, FixedSync::Both)?;
    let input = InterleavedSlice::new(&samples, 1, samples.len())?;
    Ok(resampler.process_all(&input, samples.len(), None)?.take_data())
}

fn decode(path: &Path) -> hound::Result<(Vec<f32>, u32)> {
    let mut reader = WavReader::open(path)?;
    let spec = reader.spec();
    let interleaved: Vec<f32> = match spec.sample_format {
        SampleFormat::Float => reader.samples().collect::<hound::Result<_>>()?,
        SampleFormat::Int => {
            let unit = (1.0 - f32::from(spec.bits_per_sample)).exp2();
            let scaled = reader.samples::<i32>().map(|sample| Ok(sample? as f32 * unit));
            scaled.collect::<hound::Result<_>>()?
        }
    };
    // Writers put 24 bits at either end of 32, and hound would read only the low end.
    let start = WavReader::open(path)?.into_inner().stream_position()?;
    let bits = 8 * (reader.into_inner().stream_position()? - start);
    if bits != interleaved.len() as u64 * u64::from(spec.bits_per_sample) {
        return Err(hound::Error::FormatError("the samples are padded"));
    }
    let frames = interleaved.chunks(spec.channels.into());
    let mono = frames.map(|frame| frame.iter().sum::<f32>() / f32::from(spec.channels));
    Ok((mono.collect(), spec.sample_rate))
}
