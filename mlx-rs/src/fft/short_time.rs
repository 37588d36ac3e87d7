//! The short-time Fourier transform and its inverse, with PyTorch's conventions.

use super::Norm;
use crate::array::Array;
use crate::error::{Result, ensure};
use crate::ffi::fft as ffi;
use crate::ops::PadMode;
use crate::options::options;

options! {
    /// Options of [`stft`].
    pub struct StftOptions<'a> {
        /// The step between frames. The default is a quarter of `n_fft`.
        hop_length: i32,
        /// Real weights for each frame. A short window is centred between zeros, and the default
        /// is all ones.
        window: &'a Array,
        /// Pads each end with half a frame, so that frame `t` is centred on `t * hop_length`. On
        /// by default.
        center: bool = true,
        /// How `center` pads. The default is [`PadMode::Reflect`].
        pad_mode: PadMode = PadMode::Reflect,
        /// Which direction is scaled. The default is the inverse.
        norm: Norm = Norm::Backward,
        /// Keeps only the `n_fft / 2 + 1` non-negative frequencies, as by default for real signals.
        onesided: bool,
    }
}

options! {
    /// Options of [`istft`]. All but `length` should be those that [`stft`] had.
    pub struct IstftOptions<'a> {
        /// The step between frames. The default is a quarter of `n_fft`.
        hop_length: i32,
        /// The weights that each frame had. The default is all ones.
        window: &'a Array,
        /// Whether the signal was padded with half a frame at each end. On by default.
        center: bool = true,
        /// Which direction is scaled. The default is the inverse.
        norm: Norm = Norm::Backward,
        /// The length of the signal, which is cut or padded with zeros to suit.
        length: i32,
    }
}

/// The spectra of frames of `n_fft` points along the last axis, as `[..., frequencies, frames]`.
///
/// ```
/// use mlx_rs::fft::{self, IstftOptions, StftOptions};
/// use mlx_rs::{ops, random};
///
/// let (sound, window) = (random::normal([16_000], ())?, ops::hanning(400)?);
/// let spectra = fft::stft(&sound, 400, StftOptions::new().hop_length(160).window(&window))?;
/// assert_eq!(spectra.shape(), [201, 101]);
/// let again = fft::istft(&spectra, 400, IstftOptions::new().hop_length(160).window(&window))?;
/// assert!((again - sound)?.abs()?.max(..)?.item::<f32>()? < 1e-4);
/// # Ok::<(), mlx_rs::Error>(())
/// ```
pub fn stft<'a>(signal: &Array, n_fft: i32, options: impl Into<StftOptions<'a>>) -> Result<Array> {
    let StftOptions { hop_length, window, center, pad_mode, norm, onesided } = options.into();
    let is_real = !signal.dtype().is_complex();
    let onesided = onesided.unwrap_or(is_real);
    let hop_length = signal.checking("stft", || {
        ensure!(signal.ndim() > 0 && signal.size() > 0, "the signal has no points");
        ensure!(is_real || !onesided, "a complex signal has no one-sided spectrum");
        check_frames(n_fft, hop_length, window)
    })?;
    let mut widths = vec![(0, 0); signal.ndim()];
    widths[signal.ndim() - 1] = (n_fft / 2, n_fft / 2);
    let padded = if center { signal.pad(widths, pad_mode)? } else { signal.clone() };
    ffi::stft(&padded.contiguous()?, n_fft, hop_length, window, norm.code(), onesided)
}

/// The real signal whose [`stft`] is `spectra`, which may be one-sided or not.
///
/// A point to which every window gives no weight cannot be recovered, and is zero.
pub fn istft<'a>(
    spectra: &Array,
    n_fft: i32,
    options: impl Into<IstftOptions<'a>>,
) -> Result<Array> {
    let IstftOptions { hop_length, window, center, norm, length } = options.into();
    let (hop_length, onesided) = spectra.checking("istft", || {
        let hop_length = check_frames(n_fft, hop_length, window)?;
        ensure!(spectra.ndim() > 1 && spectra.size() > 0, "it needs frequencies and frames");
        let (frequencies, frames) = (spectra.dim(-2)?, spectra.dim(-1)?);
        let onesided = frequencies == n_fft / 2 + 1;
        ensure!(
            onesided || frequencies == n_fft,
            "{frequencies} frequencies do not suit {n_fft} points"
        );
        ensure!(hop_length <= n_fft, "a hop of {hop_length} leaves gaps between the frames");
        let length = length.unwrap_or_default();
        ensure!(length >= 0, "the length {length} is negative");
        let reach = (i64::from(frames) * i64::from(hop_length)).max(length.into());
        ensure!(reach + 2 * i64::from(n_fft) <= i32::MAX.into(), "the signal is too long");
        Ok((hop_length, onesided))
    })?;
    ffi::istft(spectra, n_fft, hop_length, window, center, norm.code(), onesided, length)
}

/// Returns the step between frames.
fn check_frames(n_fft: i32, hop_length: Option<i32>, window: Option<&Array>) -> Result<i32> {
    let hop_length = hop_length.unwrap_or((n_fft / 4).max(1));
    ensure!(n_fft > 0 && hop_length > 0, "n_fft {n_fft} and the hop {hop_length} must be positive");
    if let Some(window) = window {
        let fits = matches!(window.shape(), &[length] if (1..=n_fft).contains(&length));
        let is_usable = fits && window.dtype().is_float();
        ensure!(is_usable, "the window {} is not 1 to {n_fft} floats", window.summary());
    }
    Ok(hop_length)
}
