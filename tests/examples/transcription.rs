//! The `whisper` example.

use std::f32::consts::TAU;
use std::fs;
use std::path::Path;

use hound::SampleFormat::{Float, Int};
use hound::{WavSpec, WavSpecEx, WavWriter};
use mlx_rs::assert_close;
use mlx_rs::compare::record;
use mlx_rs::io::{self, Weights};
use mlx_rs::prelude::*;

use crate::whisper::features::{self, SAMPLE_RATE};
use crate::whisper::{Transcriber, wav};
use crate::{strict, support};

fn speech() -> anyhow::Result<Vec<f32>> {
    wav::read(&support::data("examples/speech.wav"), SAMPLE_RATE)
}

#[test]
fn whisper_matches_pytorch_in_every_layer_and_token() -> anyhow::Result<()> {
    let transcriber = Transcriber::download()?;
    let mut expected = io::load_weights(support::data("examples/whisper.safetensors"), ())?;
    let tokens = expected.remove("tokens").unwrap();
    let features = features::log_mel(&speech()?, transcriber.config.num_mel_bins)?;
    let (encoder, decoder) = (&transcriber.model.encoder, &transcriber.model.decoder);
    let (_, layers) =
        record(|| decoder.forward(&tokens, &mut decoder.new_cache(&encoder.forward(&features)?)?))?;

    // The reference keeps evenly spaced positions and logits.
    let every = |step| slice(None, None).step(step);
    let mut actual = Weights::from([("features".to_owned(), features.get((.., every(15)))?)]);
    for (name, layer) in layers.iter() {
        let kept = match name {
            "logits" => layer.get((.., .., every(100)))?,
            _ if name.starts_with("encoder") => layer.get((.., every(60)))?,
            _ => layer.clone(),
        };
        actual.insert(name.to_owned(), kept);
    }
    assert_close!(&actual, &expected, strict());
    assert_eq!(transcriber.decode(&features)?, tokens.astype(Dtype::Uint32)?.to_vec::<u32>()?);
    Ok(())
}

#[test]
fn whisper_writes_pytorchs_text_for_each_window() -> anyhow::Result<()> {
    let text = fs::read_to_string(support::data("examples/speech.txt"))?;
    // The second sentence runs across the 30-second mark.
    let mut samples = speech()?;
    samples.resize(28 * SAMPLE_RATE, 0.0);
    samples.extend(speech()?);
    let transcriber = Transcriber::download()?;
    let lines: Vec<_> = transcriber.transcribe(&samples).collect::<anyhow::Result<_>>()?;
    assert_eq!(lines, [text.trim(); 2]);
    assert_eq!(transcriber.transcribe(&[]).count(), 0);
    Ok(())
}

#[test]
fn whisper_can_be_told_the_language() -> anyhow::Result<()> {
    let mut transcriber = Transcriber::download()?;
    let refusal = transcriber.set_language("german").unwrap_err().to_string();
    assert!(refusal.contains("\"german\" is not one of af, am"), "{refusal}");
    transcriber.set_language("de")?;
    let features = features::log_mel(&speech()?, transcriber.config.num_mel_bins)?;
    // `generation_config.json` gives German this token.
    assert_eq!(transcriber.decode(&features)?[1], 50261);
    Ok(())
}

#[test]
fn whisper_windows_end_in_pauses_and_lose_nothing() {
    let mut samples = vec![0.5; 70 * SAMPLE_RATE];
    for pause in [10, 27, 55] {
        samples[pause * SAMPLE_RATE..][..SAMPLE_RATE / 4].fill(0.0);
    }
    let windows = Vec::from_iter(features::windows(&samples));
    let seconds = windows.iter().map(|window| (window.len() + SAMPLE_RATE / 2) / SAMPLE_RATE);
    assert_eq!(Vec::from_iter(seconds), [27, 28, 15]);
    assert!(windows.concat() == samples);
    assert_eq!(features::windows(&samples[..30 * SAMPLE_RATE]).count(), 1);
}

fn tone(index: usize, rate: usize) -> f32 {
    0.4 * (TAU * 200.0 * index as f32 / rate as f32).sin()
}

/// Writes half a second in which the mean of the channels is the tone, and all but one are silent.
fn write_tone(path: &Path, spec: WavSpec) -> anyhow::Result<()> {
    let (mut writer, rate) = (WavWriter::create(path, spec)?, spec.sample_rate as usize);
    for index in 0..rate / 2 {
        for channel in 1..=spec.channels {
            let gain = if channel == spec.channels { channel } else { 0 };
            let sample = tone(index, rate) * f32::from(gain);
            match spec.sample_format {
                Float => writer.write_sample(sample)?,
                Int => {
                    let full_scale = (1u32 << (spec.bits_per_sample - 1)) as f32;
                    writer.write_sample((sample * full_scale).round() as i32)?;
                }
            }
        }
    }
    Ok(writer.finalize()?)
}

#[test]
fn whisper_reads_the_same_tone_from_every_kind_of_wav() -> anyhow::Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    for (sample_format, bits_per_sample, channels, sample_rate, tolerance) in [
        (Int, 8, 1, 16_000, 4e-3),
        (Int, 16, 2, 16_000, 1e-4),
        (Int, 24, 1, 16_000, 1e-6),
        (Int, 32, 1, 16_000, 1e-6),
        (Float, 32, 2, 16_000, 1e-6),
        // Resampling may shift the sound by up to one sample, over which the tone moves by 0.032.
        (Int, 16, 1, 8_000, 0.032),
        (Int, 16, 2, 44_100, 0.032),
        (Float, 32, 1, 48_000, 0.032),
    ] {
        let spec = WavSpec { sample_format, bits_per_sample, channels, sample_rate };
        write_tone(file.path(), spec)?;
        let samples = wav::read(file.path(), SAMPLE_RATE)?;
        assert_eq!(samples.len(), SAMPLE_RATE / 2, "{spec:?}");
        // The resampler's filter rings at both ends.
        let errors = (500..7500).map(|index| (samples[index] - tone(index, SAMPLE_RATE)).abs());
        let worst = errors.fold(0.0, f32::max);
        assert!(worst <= tolerance, "{spec:?} is off by {worst}");
    }
    Ok(())
}

#[test]
fn whisper_says_why_it_cannot_read_a_file() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let path = &folder.path().join("sound.wav");
    let assert_refused = |fragment: &str| {
        let message = wav::read(path, SAMPLE_RATE).unwrap_err().to_string();
        assert!(message.contains(fragment), "{message:?} does not mention {fragment:?}");
    };
    assert_refused("No such file");

    let whole = fs::read(support::data("examples/speech.wav"))?;
    for bytes in [b"", b"ID3, as an MP3 file starts".as_slice(), &whole[..1000]] {
        fs::write(path, bytes)?;
        assert_refused("Convert it with: ffmpeg");
    }

    let spec = WavSpec { sample_format: Float, bits_per_sample: 32, channels: 1, sample_rate: 10 };
    write_tone(path, spec)?;
    assert_refused("sample rate, 10,");

    let spec = WavSpec { sample_rate: 16_000, ..spec };
    let mut writer = WavWriter::create(path, spec)?;
    writer.write_sample(f32::NAN).and_then(|()| writer.finalize())?;
    assert_refused("NaN");

    let spec = WavSpec { sample_format: Int, bits_per_sample: 24, ..spec };
    let padded = WavSpecEx { spec, bytes_per_sample: 4 };
    let mut writer = WavWriter::new_with_spec_ex(fs::File::create(path)?, padded)?;
    writer.write_sample(1).and_then(|()| writer.finalize())?;
    assert_refused("padded");
    Ok(())
}
