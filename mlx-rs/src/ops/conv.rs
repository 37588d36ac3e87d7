//! Convolutions over one to three spatial axes.

use std::borrow::Cow;

use smallvec::smallvec;

use super::promote::promote;
use super::support::channels_last_advice;
use crate::array::{Array, Dims};
use crate::dtype::Dtype;
use crate::error::{Result, ensure, invalid};
use crate::ffi::ops as ffi;
use crate::index::{Index, slice};
use crate::options::options;

/// A setting of a convolution: one `i32` for every spatial axis, or a list with one for each.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PerAxis(Dims);

impl PerAxis {
    fn expand(&self, what: &str, axes: usize) -> Result<Dims> {
        match self.0[..] {
            [all] => Ok(smallvec![all; axes]),
            ref each if each.len() == axes => Ok(self.0.clone()),
            ref each => Err(invalid!("the {what} {each:?} does not suit {axes} spatial axes")),
        }
    }

    pub(crate) fn expand_from(&self, least: i32, what: &str, axes: usize) -> Result<Dims> {
        let each = self.expand(what, axes)?;
        ensure!(each.iter().all(|&value| value >= least), "the {what} {each:?} is below {least}");
        Ok(each)
    }
}

impl From<i32> for PerAxis {
    fn from(all: i32) -> Self {
        Self(smallvec![all])
    }
}

impl From<&[i32]> for PerAxis {
    fn from(each: &[i32]) -> Self {
        Self(each.into())
    }
}

impl<const N: usize> From<[i32; N]> for PerAxis {
    fn from(each: [i32; N]) -> Self {
        each[..].into()
    }
}

impl From<Vec<i32>> for PerAxis {
    fn from(each: Vec<i32>) -> Self {
        Self(each.into())
    }
}

/// [`options!`] for a convolution, whose settings before the semicolon are each a [`PerAxis`].
macro_rules! conv_options {
    ($(#[$meta:meta])* $name:ident {
        $($(#[$doc:meta])* $field:ident = $default:literal),+; $($other:tt)*
    }) => {
        options! {
            $(#[$meta])*
            pub struct $name {
                $($field(manual): PerAxis = $default.into(),)+
                /// Splits the input and output channels into this many separate convolutions. The
                /// default is 1, which is all that MLX allows over three axes.
                groups: i32 = 1,
                $($other)*
            }
        }

        impl $name {$(
            $(#[$doc])*
            pub fn $field(self, $field: impl Into<PerAxis>) -> Self {
                Self { $field: $field.into(), ..self }
            }
        )+}
    };
}

conv_options! {
    /// Options of [`conv1d`], [`conv2d`] and [`conv3d`].
    ConvOptions {
        /// The step between windows. The default is 1.
        stride = 1,
        /// The zeros added at both ends of the input. The default is 0.
        padding = 0,
        /// The step between the taps of the kernel. The default is 1.
        dilation = 1;
    }
}

conv_options! {
    /// Options of [`conv_transpose1d`], [`conv_transpose2d`] and [`conv_transpose3d`].
    ConvTransposeOptions {
        /// The step in the output between neighbours in the input. The default is 1.
        stride = 1,
        /// The positions removed from both ends of the output. The default is 0.
        padding = 0,
        /// The step between the taps of the kernel. The default is 1.
        dilation = 1,
        /// The positions added at the end of the output. The default is 0.
        output_padding = 0;
    }
}

conv_options! {
    /// Options of [`conv_general`].
    ConvGeneralOptions {
        /// The step between windows. The default is 1.
        stride = 1,
        /// The zeros added before the input, or if negative the positions removed.
        padding_low = 0,
        /// The zeros added after the input, or if negative the positions removed.
        padding_high = 0,
        /// The step between the taps of the kernel. The default is 1.
        kernel_dilation = 1,
        /// Spreads the input out by this step, with zeros between. The default is 1.
        input_dilation = 1;
        /// Reverses the kernel, which gives a true convolution instead of a cross-correlation.
        flip: bool = false,
    }
}

/// Convolves `[batch, length, in]` with a weight of `[out, length, in / groups]`.
pub fn conv1d(input: &Array, weight: &Array, options: impl Into<ConvOptions>) -> Result<Array> {
    named("conv1d", input, weight, forward(1, input, weight, options.into()))
}

/// Convolves `[batch, height, width, in]` with a weight of `[out, height, width, in / groups]`.
///
/// ```
/// use mlx_rs::ops::{self, ConvOptions};
/// use mlx_rs::random;
///
/// let (images, weight) = (random::normal([2, 8, 8, 3], ())?, random::normal([16, 3, 3, 3], ())?);
/// let halved = ops::conv2d(&images, &weight, ConvOptions::new().stride(2).padding(1))?;
/// assert_eq!(halved.shape(), [2, 4, 4, 16]);
/// # Ok::<(), mlx_rs::Error>(())
/// ```
pub fn conv2d(input: &Array, weight: &Array, options: impl Into<ConvOptions>) -> Result<Array> {
    named("conv2d", input, weight, forward(2, input, weight, options.into()))
}

/// Convolves `[batch, depth, height, width, in]` with a weight of `[out, depth, height, width, in]`.
pub fn conv3d(input: &Array, weight: &Array, options: impl Into<ConvOptions>) -> Result<Array> {
    named("conv3d", input, weight, forward(3, input, weight, options.into()))
}

/// The transpose of [`conv1d`], with its arguments laid out the same way.
pub fn conv_transpose1d(
    input: &Array,
    weight: &Array,
    options: impl Into<ConvTransposeOptions>,
) -> Result<Array> {
    named("conv_transpose1d", input, weight, transposed(1, input, weight, options.into()))
}

/// The transpose of [`conv2d`], with its arguments laid out the same way.
pub fn conv_transpose2d(
    input: &Array,
    weight: &Array,
    options: impl Into<ConvTransposeOptions>,
) -> Result<Array> {
    named("conv_transpose2d", input, weight, transposed(2, input, weight, options.into()))
}

/// The transpose of [`conv3d`], with its arguments laid out the same way.
pub fn conv_transpose3d(
    input: &Array,
    weight: &Array,
    options: impl Into<ConvTransposeOptions>,
) -> Result<Array> {
    named("conv_transpose3d", input, weight, transposed(3, input, weight, options.into()))
}

/// A convolution over one to three spatial axes, with uneven padding and a dilated input.
pub fn conv_general(
    input: &Array,
    weight: &Array,
    options: impl Into<ConvGeneralOptions>,
) -> Result<Array> {
    let axes = input.ndim().clamp(3, 5) - 2;
    named("conv_general", input, weight, general(axes, input, weight, options.into()))
}

fn named(function: &str, input: &Array, weight: &Array, result: Result<Array>) -> Result<Array> {
    result.map_err(|error| {
        error.context(format_args!("{function} of {}, {}", input.summary(), weight.summary()))
    })
}

fn forward(axes: usize, input: &Array, weight: &Array, options: ConvOptions) -> Result<Array> {
    let ConvOptions { stride, padding, dilation, groups } = options;
    let padding = PerAxis(padding.expand_from(0, "padding", axes)?);
    let options = ConvGeneralOptions::new().stride(stride).kernel_dilation(dilation).groups(groups);
    general(axes, input, weight, options.padding_low(padding.clone()).padding_high(padding))
}

fn transposed(
    axes: usize,
    input: &Array,
    weight: &Array,
    options: ConvTransposeOptions,
) -> Result<Array> {
    check_ranks(axes, input, weight)?;
    let stride = options.stride.expand_from(1, "stride", axes)?;
    let dilation = options.dilation.expand_from(1, "dilation", axes)?;
    let padding = options.padding.expand_from(0, "padding", axes)?;
    let extra = options.output_padding.expand_from(0, "output padding", axes)?;
    let (mut low, mut high) = (Dims::new(), Dims::new());
    for axis in 0..axes {
        let border =
            spread(weight.shape()[axis + 1], dilation[axis]) - 1 - i64::from(padding[axis]);
        low.push(narrow(border)?);
        high.push(narrow(border + i64::from(extra[axis]))?);
    }
    let options = ConvGeneralOptions::new().groups(options.groups).flip(true);
    let options = options.kernel_dilation(PerAxis(dilation)).input_dilation(PerAxis(stride));
    general(axes, input, weight, options.padding_low(PerAxis(low)).padding_high(PerAxis(high)))
}

fn general(
    axes: usize,
    input: &Array,
    weight: &Array,
    options: ConvGeneralOptions,
) -> Result<Array> {
    check_ranks(axes, input, weight)?;
    let ConvGeneralOptions { groups, flip, .. } = options;
    ensure!(groups > 0, "there must be at least one group, not {groups}");
    let is_hollow = weight.size() == 0 || input.shape()[1..].contains(&0);
    ensure!(!is_hollow, "only the batch axis may be empty");
    let (found, channels) = (input.dim(-1)?, i64::from(weight.dim(-1)?) * i64::from(groups));
    ensure!(
        i64::from(found) == channels,
        "the weight takes {channels} channels, and the input's last axis has {found}{}",
        match channels_last_advice(input, channels) {
            "" if i64::from(weight.dim(1)?) * i64::from(groups) == i64::from(found) => {
                "; if the weight is in PyTorch's layout, try `weight.moveaxis(1, -1)`"
            }
            advice => advice,
        }
    );

    let mut stride = options.stride.expand_from(1, "stride", axes)?;
    let mut kernel_step = options.kernel_dilation.expand_from(1, "dilation", axes)?;
    let mut input_step = options.input_dilation.expand_from(1, "input dilation", axes)?;
    let mut low = options.padding_low.expand("padding", axes)?;
    let mut high = options.padding_high.expand("padding", axes)?;
    let mut input = Cow::Borrowed(input);
    let mut output_margins = Vec::new();

    for axis in 0..axes {
        let (length, taps) = (input.shape()[axis + 1], weight.shape()[axis + 1]);
        let (extent, window) = (spread(length, input_step[axis]), spread(taps, kernel_step[axis]));
        let (before, after) = (i64::from(low[axis]), i64::from(high[axis]));
        let padded = extent + before + after;
        ensure!(window <= padded, "the kernel spans {window} positions, and the input {padded}");
        // MLX's kernels work in 32 bits, so cut each step to the most that has an effect.
        let step = narrow((padded - window + 1).min(stride[axis].into()))?;
        let spacing = narrow(extent.min(input_step[axis].into()))?;
        kernel_step[axis] = narrow(window.min(kernel_step[axis].into()))?;
        (stride[axis], input_step[axis]) = (step, spacing);
        narrow(i64::from(spacing) * i64::from(kernel_step[axis]))?;
        narrow(extent + before.abs() + after.abs() + 2 * window + i64::from(step))?;

        // MLX's gradients, and with a dilated input its values, are right only for this padding.
        let is_even = (0..spacing.into()).contains(&(after - before));
        if is_even && (0..window).contains(&before) && (step == 1 || spacing == 1) {
            continue;
        }
        if spacing == 1 {
            input = Cow::Owned(with_margins(&input, axis + 1, (low[axis], high[axis]), 1)?);
            (low[axis], high[axis]) = (0, 0);
        } else {
            let full = narrow(window - 1)?;
            output_margins.push((axis + 1, (low[axis] - full, high[axis] - full), step));
            (low[axis], high[axis], stride[axis]) = (full, full, 1);
        }
    }

    let is_double = promote(input.dtype(), weight.dtype()) == Dtype::Float64;
    let convolve = if is_double { super::conv_f64::conv_general } else { ffi::conv_general };
    let mut output =
        convolve(&input, weight, &stride, &low, &high, &kernel_step, &input_step, groups, flip)?;
    for (axis, margins, step) in output_margins {
        output = with_margins(&output, axis, margins, step)?;
    }
    // The weight's gradient would be a convolution over no channels, which divides by zero.
    if input.size() == 0 { ffi::zeros(output.shape(), output.dtype()) } else { Ok(output) }
}

/// Adds zeros at each end of an axis, or removes positions, and then keeps every `step`th one.
fn with_margins(x: &Array, axis: usize, (low, high): (i32, i32), step: i32) -> Result<Array> {
    let mut widths = vec![(0, 0); x.ndim()];
    widths[axis] = (low.max(0), high.max(0));
    let padded = x.pad(&widths[..], ())?;
    let (first, end) = (-low.min(0), padded.shape()[axis] + high.min(0));
    let mut kept: Vec<Index> = (0..axis).map(|_| (..).into()).collect();
    kept.push(slice(first, end).step(step).into());
    padded.get(kept)
}

fn check_ranks(axes: usize, input: &Array, weight: &Array) -> Result<()> {
    let rank = axes + 2;
    ensure!(input.ndim() == rank && weight.ndim() == rank, "both must have {rank} axes");
    Ok(())
}

/// The positions from the first to the last of `count` points that are `step` apart.
fn spread(count: i32, step: i32) -> i64 {
    (i64::from(count) - 1) * i64::from(step) + 1
}

fn narrow(length: i64) -> Result<i32> {
    length.try_into().map_err(|_| invalid!("the padding, strides or dilations are too large"))
}
