//! Discrete Fourier transforms, with NumPy's conventions. They compute in single precision.
//!
//! ```
//! use mlx_rs::{Array, Complex32, fft};
//!
//! let wave = Array::from_slice(&[1.0f32, 0.0, -1.0, 0.0], [4])?;
//! let spectrum = fft::rfft(&wave, ())?;
//! assert_eq!(spectrum.to_vec::<Complex32>()?, [0.0, 2.0, 0.0].map(Complex32::from));
//! assert_eq!(fft::rfftfreq(4, ())?.to_vec::<f32>()?, [0.0, 0.25, 0.5]);
//! assert_eq!(fft::irfft(&spectrum, ())?.to_vec::<f32>()?, [1.0, 0.0, -1.0, 0.0]);
//! # Ok::<(), mlx_rs::Error>(())
//! ```

mod short_time;

pub use short_time::{IstftOptions, StftOptions, istft, stft};

use std::slice;

use crate::array::{Array, Dims};
use crate::error::{Result, ensure};
use crate::ffi::fft as ffi;
use crate::options::options;

/// Which direction of a transform of `n` points is scaled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Norm {
    /// The inverse is divided by `n`.
    #[default]
    Backward,
    /// Both are divided by `√n`.
    Ortho,
    /// The forward transform is divided by `n`.
    Forward,
}

impl Norm {
    fn code(self) -> u32 {
        match self {
            Self::Backward => ffi::BACKWARD,
            Self::Ortho => ffi::ORTHO,
            Self::Forward => ffi::FORWARD,
        }
    }
}

options! {
    /// Options of a transform along one axis.
    pub struct FftOptions {
        /// The length of the signal. The input is cut, or padded with zeros, to suit.
        n: i32,
        /// The axis to transform. The default is the last.
        axis: i32 = -1,
        /// Which direction is scaled. The default is the inverse.
        norm: Norm = Norm::Backward,
    }
}

options! {
    /// Options of a transform along several axes.
    pub struct FftnOptions<'a> {
        /// The length of the signal along each transformed axis, which NumPy calls `s`. The input
        /// is cut, or padded with zeros, to suit.
        lengths: &'a [i32],
        /// The axes to transform. The default is one for each of the `lengths`, at the end; without
        /// those, the last two for the 2-D functions and all for the others.
        axes: &'a [i32],
        /// Which direction is scaled. The default is the inverse.
        norm: Norm = Norm::Backward,
    }
}

options! {
    /// Options of [`fftshift`] and [`ifftshift`].
    pub struct ShiftOptions<'a> {
        /// The axes to shift. The default is all of them.
        axes: &'a [i32],
    }
}

options! {
    /// Options of [`fftfreq`] and [`rfftfreq`].
    pub struct FrequencyOptions {
        /// The time between samples, which NumPy calls `d`. The default is 1.
        spacing: f64 = 1.0,
    }
}

/// The transform along one axis.
pub fn fft(a: &Array, options: impl Into<FftOptions>) -> Result<Array> {
    Transform::Forward.along_one("fft", a, options.into())
}

/// The inverse of [`fft`].
pub fn ifft(a: &Array, options: impl Into<FftOptions>) -> Result<Array> {
    Transform::Inverse.along_one("ifft", a, options.into())
}

/// The `n / 2 + 1` non-negative frequencies of a real signal, along one axis.
pub fn rfft(a: &Array, options: impl Into<FftOptions>) -> Result<Array> {
    Transform::FromReal.along_one("rfft", a, options.into())
}

/// The inverse of [`rfft`]. By default `m` frequencies give a signal of `2 (m - 1)` points.
pub fn irfft(a: &Array, options: impl Into<FftOptions>) -> Result<Array> {
    Transform::ToReal.along_one("irfft", a, options.into())
}

/// The transform along two axes.
pub fn fft2<'a>(a: &Array, options: impl Into<FftnOptions<'a>>) -> Result<Array> {
    Transform::Forward.along("fft2", a, 2, options.into())
}

/// The inverse of [`fft2`].
pub fn ifft2<'a>(a: &Array, options: impl Into<FftnOptions<'a>>) -> Result<Array> {
    Transform::Inverse.along("ifft2", a, 2, options.into())
}

/// The transform of a real signal along two axes, of which the second is halved as in [`rfft`].
pub fn rfft2<'a>(a: &Array, options: impl Into<FftnOptions<'a>>) -> Result<Array> {
    Transform::FromReal.along("rfft2", a, 2, options.into())
}

/// The inverse of [`rfft2`].
pub fn irfft2<'a>(a: &Array, options: impl Into<FftnOptions<'a>>) -> Result<Array> {
    Transform::ToReal.along("irfft2", a, 2, options.into())
}

/// The transform along any number of axes.
pub fn fftn<'a>(a: &Array, options: impl Into<FftnOptions<'a>>) -> Result<Array> {
    Transform::Forward.along("fftn", a, a.ndim(), options.into())
}

/// The inverse of [`fftn`].
pub fn ifftn<'a>(a: &Array, options: impl Into<FftnOptions<'a>>) -> Result<Array> {
    Transform::Inverse.along("ifftn", a, a.ndim(), options.into())
}

/// The transform of a real signal along any number of axes, of which the last is halved as in
/// [`rfft`].
pub fn rfftn<'a>(a: &Array, options: impl Into<FftnOptions<'a>>) -> Result<Array> {
    Transform::FromReal.along("rfftn", a, a.ndim(), options.into())
}

/// The inverse of [`rfftn`].
pub fn irfftn<'a>(a: &Array, options: impl Into<FftnOptions<'a>>) -> Result<Array> {
    Transform::ToReal.along("irfftn", a, a.ndim(), options.into())
}

/// Rolls a spectrum so that frequency zero is in the middle.
pub fn fftshift<'a>(a: &Array, options: impl Into<ShiftOptions<'a>>) -> Result<Array> {
    ffi::fftshift(a, &axes_or_last(options.into().axes, a.ndim()))
}

/// Undoes [`fftshift`].
pub fn ifftshift<'a>(a: &Array, options: impl Into<ShiftOptions<'a>>) -> Result<Array> {
    ffi::ifftshift(a, &axes_or_last(options.into().axes, a.ndim()))
}

/// The frequency of each result of an [`fft`] of `n` points, in cycles for each unit of time.
pub fn fftfreq(n: i32, options: impl Into<FrequencyOptions>) -> Result<Array> {
    ensure!(n < i32::MAX, "fftfreq: {n} points are too many");
    ffi::fftfreq(n, options.into().spacing)
}

/// The frequency of each result of an [`rfft`] of `n` points, in cycles for each unit of time.
pub fn rfftfreq(n: i32, options: impl Into<FrequencyOptions>) -> Result<Array> {
    ffi::rfftfreq(n, options.into().spacing)
}

fn axes_or_last(axes: Option<&[i32]>, count: usize) -> Dims {
    axes.map_or_else(|| (-(count as i32)..0).collect(), Dims::from)
}

#[derive(Clone, Copy, PartialEq)]
enum Transform {
    Forward,
    Inverse,
    FromReal,
    ToReal,
}

impl Transform {
    fn along_one(self, name: &str, a: &Array, options: FftOptions) -> Result<Array> {
        let FftOptions { n, axis, norm } = options;
        let (lengths, axes) = (n.as_ref().map(slice::from_ref), Some(slice::from_ref(&axis)));
        self.along(name, a, 1, FftnOptions { lengths, axes, norm })
    }

    fn along(
        self,
        name: &str,
        a: &Array,
        usual_count: usize,
        options: FftnOptions,
    ) -> Result<Array> {
        let drops_imaginary = self == Self::FromReal && a.dtype().is_complex();
        ensure!(!drops_imaginary, "{name}: the signal {} is not real", a.summary());
        let axes = axes_or_last(options.axes, options.lengths.map_or(usual_count, <[i32]>::len));
        let mut lengths =
            axes.iter().map(|&axis| a.axis_length(name, axis)).collect::<Result<Dims>>()?;
        if let (Self::ToReal, Some(frequencies)) = (self, lengths.last_mut()) {
            *frequencies = (*frequencies - 1).saturating_mul(2);
        }
        let transform = match self {
            Self::Forward => ffi::fftn,
            Self::Inverse => ffi::ifftn,
            Self::FromReal => ffi::rfftn,
            Self::ToReal => ffi::irfftn,
        };
        transform(a, options.lengths.unwrap_or(&lengths), &axes, options.norm.code())
    }
}
