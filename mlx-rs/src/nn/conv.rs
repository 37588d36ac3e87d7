//! Convolution layers. Channels are the last axis, as everywhere in MLX.

use super::module::modules;
use super::support::{add_bias, check_sizes, initial, product, spatial_options};
use crate::error::{Result, ensure, invalid};
use crate::ops::{self, PerAxis};
use crate::{Array, Dtype, Tree, probe};

spatial_options! {
    /// Options of [`Conv`].
    ConvOptions {
        /// The step between windows. The default is 1.
        stride = 1,
        /// The zeros added at both ends of the input. The default is 0.
        padding = 0,
        /// The step between the taps of the kernel. The default is 1.
        dilation = 1;
        /// Splits the channels into this many separate convolutions. The default is 1.
        groups: i32 = 1,
        /// Whether there is a bias. On by default.
        bias: bool = true,
    }
}

spatial_options! {
    /// Options of [`ConvTranspose`].
    ConvTransposeOptions {
        /// The step in the output between neighbours in the input. The default is 1.
        stride = 1,
        /// The positions removed from both ends of the output. The default is 0.
        padding = 0,
        /// The step between the taps of the kernel. The default is 1.
        dilation = 1,
        /// The positions added at the end of the output. The default is 0.
        output_padding = 0;
        /// Splits the channels into this many separate convolutions. The default is 1.
        groups: i32 = 1,
        /// Whether there is a bias. On by default.
        bias: bool = true,
    }
}

macro_rules! convolution {
    (
        $(#[$doc:meta])* $layer:ident, $options:ident { $($setting:ident),+ },
        transposed: $transposed:literal, $($axes:literal: $alias:ident $function:ident),+
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Tree)]
        pub struct $layer<const N: usize> {
            #[tree(flatten)]
            kernel: Kernel,
            bias: Option<Array>,
            #[tree(constant)]
            options: $options,
        }

        $(
            #[doc = concat!("[`ops::", stringify!($function), "`] as a layer.")]
            pub type $alias = $layer<$axes>;
        )+

        impl<const N: usize> $layer<N> {
            /// A layer with a random weight and a bias of zeros.
            pub fn new(
                in_channels: i32,
                out_channels: i32,
                kernel_size: impl Into<PerAxis>,
                options: impl Into<$options>,
            ) -> Result<Self> {
                let options: $options = options.into();
                let size = kernel_size.into().expand_from(1, "kernel size", N)?;
                let kernel = Kernel::new(in_channels, out_channels, &size, options.groups, $transposed)?;
                let bias = options.bias.then(|| ops::zeros(out_channels, Dtype::Float32));
                Ok(Self { kernel, bias: bias.transpose()?, options })
            }

            /// The weight, `[out_channels, kernel..., in_channels / groups]`.
            pub fn weight(&self) -> &Array {
                &self.kernel.weight
            }

            /// The bias.
            pub fn bias(&self) -> Option<&Array> {
                self.bias.as_ref()
            }

            /// Maps `[batch, positions..., in_channels]` to `[batch, positions..., out_channels]`.
            pub fn forward(&self, x: &Array) -> Result<Array> {
                let options = ops::$options::new()$(.$setting(self.options.$setting.clone()))+;
                let options = options.groups(self.options.groups);
                let weight = probe::weight(self.weight());
                let y = match N {
                    $($axes => ops::$function(x, &weight, options)?,)+
                    _ => return Err(invalid!("a convolution has 1 to 3 spatial axes, not {N}")),
                };
                add_bias(y, self.bias())
            }
        }

        modules!(const N, $layer<N>);
    };
}

convolution! {
    /// A convolution over `N` spatial axes, with the parameters `weight` and `bias`.
    Conv, ConvOptions { stride, padding, dilation },
    transposed: false, 1: Conv1d conv1d, 2: Conv2d conv2d, 3: Conv3d conv3d
}

convolution! {
    /// A transposed convolution over `N` spatial axes, with the parameters `weight` and `bias`.
    ConvTranspose, ConvTransposeOptions { stride, padding, dilation, output_padding },
    transposed: true,
    1: ConvTranspose1d conv_transpose1d,
    2: ConvTranspose2d conv_transpose2d,
    3: ConvTranspose3d conv_transpose3d
}

/// The order of the axes of a stored convolution weight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConvLayout {
    /// `[out, kernel..., in / groups]`, whether or not the convolution is transposed.
    #[default]
    Mlx,
    /// `[out, in / groups, kernel...]`, or `[in, out / groups, kernel...]` if it is transposed.
    PyTorch,
}

/// A convolution's weight, with what it takes to convert its layout.
#[derive(Clone, Debug, Tree)]
pub(super) struct Kernel {
    weight: Array,
    groups: i32,
    transposed: bool,
}

impl Kernel {
    fn new(inputs: i32, outputs: i32, size: &[i32], groups: i32, transposed: bool) -> Result<Self> {
        let axes = size.len();
        ensure!((1..=3).contains(&axes), "a convolution has 1 to 3 spatial axes, not {axes}");
        check_sizes("Conv", &[inputs, outputs, groups])?;
        ensure!(
            inputs % groups == 0 && outputs % groups == 0,
            "Conv: {inputs} input and {outputs} output channels do not split into {groups} groups"
        );
        let fan_in = f64::from(inputs / groups) * f64::from(product(size)?);
        let weight = initial(&[&[outputs], size, &[inputs / groups]].concat(), fan_in)?;
        Ok(Self { weight, groups, transposed })
    }

    /// `stored`, which is in `layout`, in MLX's.
    pub(super) fn import(&self, stored: &Array, layout: ConvLayout) -> Result<Array> {
        match layout {
            ConvLayout::Mlx => Ok(stored.clone()),
            ConvLayout::PyTorch => self.exchange_channels(stored)?.moveaxis(1, -1)?.contiguous(),
        }
    }

    pub(super) fn export(&self, layout: ConvLayout) -> Result<Array> {
        match layout {
            ConvLayout::Mlx => Ok(self.weight.clone()),
            ConvLayout::PyTorch => self.exchange_channels(&self.weight.moveaxis(-1, 1)?),
        }
    }

    /// If the convolution is transposed, swaps the two leading axes within each group.
    fn exchange_channels(&self, weight: &Array) -> Result<Array> {
        if !self.transposed {
            return Ok(weight.clone());
        }
        weight.unflatten(0, [self.groups, -1])?.swapaxes(1, 2)?.flatten(0, 1)
    }
}
