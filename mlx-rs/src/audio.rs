//! The window and the filters that turn a [short-time spectrum](crate::fft::stft) into the mel
//! spectrogram that speech models read.
//!
//! ```
//! use mlx_rs::fft::{self, StftOptions};
//! use mlx_rs::{audio, random};
//!
//! let (sound, window) = (random::normal([16_000], ())?, audio::hann_window(400)?);
//! let spectra = fft::stft(&sound, 400, StftOptions::new().hop_length(160).window(&window))?;
//! let mel = audio::mel_filters(16_000, 400, 80, ())?.matmul(&spectra.abs()?.square()?)?;
//! assert_eq!(mel.shape(), [80, 101]);
//! # Ok::<(), mlx_rs::Error>(())
//! ```

use crate::array::Array;
use crate::dtype::Dtype;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::ops;
use crate::options::options;

/// A bank is computed on the host, so its size is bounded. Whisper's has 16,080 weights.
const MAX_WEIGHTS: i64 = 1 << 25;

/// The periodic Hann window, in `Float32`, as `torch.hann_window` gives it.
///
/// It is the one for spectra. [`ops::hanning`] is the symmetric one, which also ends in zero.
///
/// ```
/// let window = mlx_rs::audio::hann_window(4)?.to_vec::<f32>()?;
/// assert!(window.iter().zip([0.0, 0.5, 1.0, 0.5]).all(|(a, b)| (a - b).abs() < 1e-6));
/// # Ok::<(), mlx_rs::Error>(())
/// ```
pub fn hann_window(length: i32) -> Result<Array> {
    const LONGEST: i32 = i32::MAX - 1;
    ensure!(
        (0..=LONGEST).contains(&length),
        "hann_window: the length {length} is not from 0 to {LONGEST}"
    );
    if length <= 1 {
        return ops::ones(length, Dtype::Float32);
    }
    ops::hanning(length + 1)?.get(..length)
}

/// How frequencies map to mels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MelScale {
    /// Linear up to 1 kHz and logarithmic above, as in librosa and Whisper.
    #[default]
    Slaney,
    /// `2595 log10(1 + f / 700)`, as in torchaudio.
    Htk,
}

impl MelScale {
    /// Where Slaney's scale turns logarithmic, in hertz and in mels.
    const KNEE: (f64, f64) = (1000.0, 15.0);
    /// Above the knee, 27 mels multiply the frequency by 6.4.
    const SPAN: (f64, f64) = (6.4, 27.0);

    fn to_mels(self, hertz: f64) -> f64 {
        let ((knee, knee_mels), (ratio, span)) = (Self::KNEE, Self::SPAN);
        match self {
            Self::Slaney if hertz < knee => knee_mels * hertz / knee,
            Self::Slaney => knee_mels + span * (hertz / knee).log(ratio),
            Self::Htk => 2595.0 * (1.0 + hertz / 700.0).log10(),
        }
    }

    fn to_hertz(self, mels: f64) -> f64 {
        let ((knee, knee_mels), (ratio, span)) = (Self::KNEE, Self::SPAN);
        match self {
            Self::Slaney if mels < knee_mels => knee * mels / knee_mels,
            Self::Slaney => knee * ratio.powf((mels - knee_mels) / span),
            Self::Htk => 700.0 * (10f64.powf(mels / 2595.0) - 1.0),
        }
    }
}

options! {
    /// Options of [`mel_filters`]. The defaults are librosa's, which Whisper uses.
    pub struct MelOptions {
        /// Where the first filter starts, in hertz. The default is 0.
        f_min: f64 = 0.0,
        /// Where the last filter ends, in hertz. The default, and the limit, is half the sample rate.
        f_max: f64,
        /// The scale on which the filters are evenly spaced. The default is [`MelScale::Slaney`].
        scale: MelScale = MelScale::Slaney,
        /// Gives each triangle an area of 1, which is Slaney's normalization, as by default.
        /// Otherwise each has a height of 1.
        normalize: bool = true,
    }
}

/// Triangular filters, `[n_mels, n_fft / 2 + 1]` in `Float32`, to multiply the magnitudes or powers
/// of a one-sided [`stft`](crate::fft::stft) from the left.
///
/// A filter so narrow that it falls between two frequencies of the spectrum is all zeros, as in other
/// libraries. A bank of more than 2²⁵ weights is refused.
///
/// ```
/// use mlx_rs::audio::{self, MelOptions, MelScale};
///
/// let torchaudio = MelOptions::new().scale(MelScale::Htk).normalize(false);
/// let filters = audio::mel_filters(22_050, 1024, 64, torchaudio.f_max(8000.0))?;
/// assert_eq!(filters.shape(), [64, 513]);
/// # Ok::<(), mlx_rs::Error>(())
/// ```
#[doc(alias = "mel_filter_bank", alias = "melscale_fbanks")]
pub fn mel_filters(
    sample_rate: i32,
    n_fft: i32,
    n_mels: i32,
    options: impl Into<MelOptions>,
) -> Result<Array> {
    let MelOptions { f_min, f_max, scale, normalize } = options.into();
    for (name, value) in [("the sample rate", sample_rate), ("n_fft", n_fft), ("n_mels", n_mels)] {
        ensure!(value > 0, "mel_filters: {name} must be positive, not {value}");
    }
    let nyquist = f64::from(sample_rate) / 2.0;
    let f_max = f_max.unwrap_or(nyquist);
    ensure!(
        0.0 <= f_min && f_min < f_max && f_max <= nyquist,
        "mel_filters: f_min {f_min} and f_max {f_max} must rise within 0 to {nyquist} Hz, \
         which is half the sample rate"
    );
    let bins = n_fft / 2 + 1;
    let size = i64::from(n_mels) * i64::from(bins);
    ensure!(
        size <= MAX_WEIGHTS,
        "mel_filters: {n_mels} filters of {bins} frequencies are more than {MAX_WEIGHTS} weights"
    );

    let mut weights = Vec::new();
    weights.try_reserve_exact(size as usize).map_err(|error| {
        Error::new(ErrorKind::OutOfMemory, format_args!("mel_filters: {error}"))
    })?;
    let (lowest, highest) = (scale.to_mels(f_min), scale.to_mels(f_max));
    let step = (highest - lowest) / f64::from(n_mels + 1);
    let spacing = f64::from(sample_rate) / f64::from(n_fft);
    for filter in 0..n_mels {
        let [start, peak, end] =
            [0, 1, 2].map(|corner| scale.to_hertz(lowest + step * f64::from(filter + corner)));
        let height = if normalize { 2.0 / (end - start) } else { 1.0 };
        ensure!(
            start < peak && peak < end && (height as f32).is_finite(),
            "mel_filters: f_min {f_min} and f_max {f_max} are too close for {n_mels} filters"
        );
        weights.extend((0..bins).map(|bin| {
            let hertz = f64::from(bin) * spacing;
            let (rise, fall) = ((hertz - start) / (peak - start), (end - hertz) / (end - peak));
            (height * rise.min(fall).max(0.0)) as f32
        }));
    }
    Array::from_slice(&weights, [n_mels, bins])
}
