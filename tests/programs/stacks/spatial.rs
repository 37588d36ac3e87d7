//! Convolution and pooling over an image's rows and columns.

use fastrand::Rng;
use mlx_rs::nn::{AvgPool2d, MaxPool2d, PoolOptions};
use mlx_rs::ops::{ConvGeneralOptions, ConvTransposeOptions};
use mlx_rs::prelude::*;

use super::image::{Image, Index, at_largest};
use super::layers::{Input, Layer, parameter, parameters};

/// The windows along one axis.
#[derive(Clone, Copy, Debug)]
struct Windows {
    taps: i32,
    stride: i32,
    low: i32,
    high: i32,
    dilation: i32,
    input_dilation: i32,
}

impl Windows {
    const SINGLE: Self =
        Self { taps: 1, stride: 1, low: 0, high: 0, dilation: 1, input_dilation: 1 };

    fn span(self) -> i32 {
        (self.taps - 1) * self.dilation + 1
    }

    /// The positions left over after the first window, which are negative if it does not fit.
    fn slack(self, length: usize) -> i32 {
        (length as i32 - 1) * self.input_dilation + 1 + self.low + self.high - self.span()
    }

    fn count(self, length: usize) -> usize {
        (self.slack(length) / self.stride + 1) as usize
    }

    /// Each tap of a window that falls on an element, and that element's position.
    fn sources(self, window: usize, length: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
        (0..self.taps).filter_map(move |tap| {
            let spread = window as i32 * self.stride + tap * self.dilation - self.low;
            let position = usize::try_from(spread.div_euclid(self.input_dilation)).ok()?;
            (spread % self.input_dilation == 0 && position < length)
                .then_some((tap as usize, position))
        })
    }
}

#[derive(Clone, Copy, Debug)]
struct Convolution {
    windows: [Windows; 2],
    groups: usize,
    outputs: usize,
    flip: bool,
}

impl Convolution {
    fn new(rng: &mut Rng, windows: [Windows; 2], groups: usize, flip: bool) -> Self {
        Self {
            windows,
            groups,
            outputs: groups * rng.usize(1..=if groups > 2 { 1 } else { 2 }),
            flip,
        }
    }

    fn each(self, setting: fn(Windows) -> i32) -> [i32; 2] {
        self.windows.map(setting)
    }

    fn weight(self, x: &Array, w: &Array) -> Result<Array> {
        let [rows, columns] = self.each(|axis| axis.taps).map(|taps| taps as usize);
        parameters(w, &[self.outputs, rows, columns, x.shape()[2] as usize / self.groups])
    }

    fn model(self, Input { x, w, .. }: Input<'_>) -> Image {
        let ([height, width, depth], [down, across]) = (x.shape, self.windows);
        let (inputs, taps) = (depth / self.groups, (down.taps * across.taps) as usize);
        Image::from_fn([down.count(height), across.count(width), self.outputs], |[i, j, output]| {
            let first_input = output / (self.outputs / self.groups) * inputs;
            let mut sum = 0.0;
            for (p, row) in down.sources(i, height) {
                for (q, column) in across.sources(j, width) {
                    let tap = p * across.taps as usize + q;
                    let tap = output * taps + if self.flip { taps - 1 - tap } else { tap };
                    for input in 0..inputs {
                        sum += x.at([row, column, first_input + input])
                            * parameter(w, tap * inputs + input);
                    }
                }
            }
            sum
        })
    }
}

fn groups(rng: &mut Rng, depth: usize) -> usize {
    rng.choice(Vec::from_iter((1..=depth).filter(|&groups| depth.is_multiple_of(groups)))).unwrap()
}

/// Over one axis with the rows as the batch, over two, or over three of which one has length 1.
pub fn convolution(rng: &mut Rng, [height, width, depth]: Index) -> Layer {
    let rank = rng.choice([1, 2, 2, 2, 3]).unwrap();
    let mut windows = [height, width].map(|length| {
        let mut rare = |value: i32| if rng.usize(..3) == 0 { value } else { 1 };
        let (stride, dilation, input_dilation) = (rare(2).max(rare(3)), rare(2), rare(2));
        let (taps, low) = (rng.i32(1..=3), rng.i32(0..=2));
        let high = if rng.bool() { low } else { rng.i32(0..=2) };
        let axis = Windows { taps, stride, low, high, dilation, input_dilation };
        Windows { high: high - axis.slack(length).min(0), ..axis }
    });
    if rank == 1 {
        windows[0] = Windows::SINGLE;
    }
    let (groups, flip) = (if rank == 3 { 1 } else { groups(rng, depth) }, rng.bool());
    let settings = Convolution::new(rng, windows, groups, flip);
    let library = move |x: &Array, w: &Array| {
        let each = |setting: fn(Windows) -> i32| {
            let [rows, columns] = settings.each(setting);
            [setting(Windows::SINGLE), rows, columns][3 - rank..].to_vec()
        };
        let options = ConvGeneralOptions::new()
            .stride(each(|axis| axis.stride))
            .padding_low(each(|axis| axis.low))
            .padding_high(each(|axis| axis.high))
            .kernel_dilation(each(|axis| axis.dilation))
            .input_dilation(each(|axis| axis.input_dilation));
        let (options, weight) = (options.groups(groups as i32).flip(flip), settings.weight(x, w)?);
        let added = Vec::from_iter(0..rank as i32 - 1);
        let weight = match rank {
            1 => weight.squeeze(1)?,
            2 => weight,
            _ => weight.expand_dims(1)?,
        };
        let y = ops::conv_general(&x.expand_dims(&added[..])?, &weight, options)?;
        y.reshape(&y.shape()[rank - 1..])
    };
    Layer::new(format!("{rank} axes, {settings:?}"), library, move |input| settings.model(input))
}

pub fn transposed_convolution(rng: &mut Rng, [height, width, depth]: Index) -> Layer {
    let windows = [height, width].map(|length| {
        let (taps, dilation, input_dilation) = (rng.i32(1..=2), rng.i32(1..=2), rng.i32(1..=2));
        let full = Windows { taps, dilation, input_dilation, ..Windows::SINGLE };
        let low = full.span() - 1 - rng.i32(0..=i32::from(length > 2));
        Windows { low, high: low + rng.i32(0..input_dilation), ..full }
    });
    let groups = groups(rng, depth);
    let settings = Convolution::new(rng, windows, groups, true);
    let library = move |x: &Array, w: &Array| {
        let options = ConvTransposeOptions::new()
            .stride(settings.each(|axis| axis.input_dilation))
            .padding(settings.each(|axis| axis.span() - 1 - axis.low))
            .dilation(settings.each(|axis| axis.dilation))
            .output_padding(settings.each(|axis| axis.high - axis.low));
        let (x, weight) = (x.expand_dims(0)?, settings.weight(x, w)?);
        ops::conv_transpose2d(&x, &weight, options.groups(groups as i32))?.squeeze(0)
    };
    Layer::new(format!("{settings:?}"), library, move |input| settings.model(input))
}

pub fn pooling(rng: &mut Rng, [height, width, _]: Index) -> Layer {
    let windows @ [down, across] = [height, width].map(|length| {
        let taps = rng.i32(1..=3.min(length as i32));
        let padding = rng.i32(0..=taps / 2);
        Windows { taps, stride: rng.i32(1..=2), low: padding, high: padding, ..Windows::SINGLE }
    });
    let is_max = rng.bool();
    let library = move |x: &Array, _: &Array| {
        let (x, size) = (x.expand_dims(0)?, windows.map(|axis| axis.taps));
        let options = PoolOptions::new().stride(windows.map(|axis| axis.stride));
        let options = options.padding(windows.map(|axis| axis.low));
        let y = match is_max {
            true => MaxPool2d::new(size, options)?.forward(&x),
            false => AvgPool2d::new(size, options)?.forward(&x),
        };
        y?.squeeze(0)
    };
    Layer::new(format!("max {is_max}, {windows:?}"), library, move |Input { x, ranks, .. }| {
        Image::from_fn([down.count(height), across.count(width), x.shape[2]], |[i, j, channel]| {
            let row =
                |(_, row)| across.sources(j, width).map(move |(_, column)| [row, column, channel]);
            let pairs = down.sources(i, height).flat_map(row).map(|at| (x.at(at), ranks.at(at)));
            match is_max {
                true => at_largest(pairs),
                false => pairs.map(|(x, _)| x).sum::<f64>() / f64::from(down.taps * across.taps),
            }
        })
    })
}
