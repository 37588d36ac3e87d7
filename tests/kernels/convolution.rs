use anyhow::{Context, Result};
use fastrand::Rng;
use mlx_rs::ops::ConvGeneralOptions;
use mlx_rs::prelude::*;

use crate::check::{Truth, expect, for_cases};
use crate::sample::{Sample, length};

#[derive(Clone, Copy, Debug)]
struct Window {
    input: usize,
    taps: usize,
    stride: usize,
    padding: [usize; 2],
    dilation: usize,
    input_dilation: usize,
}

impl Window {
    fn random(rng: &mut Rng, longest: usize, most_taps: usize) -> Self {
        let mut step = || if rng.bool() { 1 } else { rng.usize(1..=4) };
        let (stride, dilation, input_dilation) = (step(), step(), step());
        let (input, taps) = (rng.usize(1..=longest), rng.usize(1..=most_taps));
        let shortfall = ((taps - 1) * dilation).saturating_sub((input - 1) * input_dilation);
        let padding = [rng.usize(..4), shortfall + rng.usize(..4)];
        Self { input, taps, stride, padding, dilation, input_dilation }
    }

    /// For each output, the pairs of a tap and the input that it meets.
    fn meetings(self, flipped: bool) -> Vec<Vec<(usize, usize)>> {
        let spread = (self.input - 1) * self.input_dilation + 1;
        let last = spread + self.padding[0] + self.padding[1] - 1 - (self.taps - 1) * self.dilation;
        let meeting = |start: usize, tap: usize| {
            let place = if flipped { self.taps - 1 - tap } else { tap };
            let at = (start + place * self.dilation).checked_sub(self.padding[0])?;
            (at < spread && at % self.input_dilation == 0)
                .then_some((tap, at / self.input_dilation))
        };
        let starts = (0..=last).step_by(self.stride);
        starts.map(|start| (0..self.taps).filter_map(|tap| meeting(start, tap)).collect()).collect()
    }
}

/// `channels` are the groups, and the inputs and outputs of each.
fn check(rng: &mut Rng, dtype: Dtype, windows: &[Window], channels: [usize; 3]) -> Result<()> {
    let ([groups, inputs, outputs], batch, flipped) = (channels, rng.usize(1..=2), rng.bool());
    let each = |field: fn(&Window) -> usize| Vec::from_iter(windows.iter().map(field));
    let shape = [vec![batch], each(|it| it.input), vec![groups * inputs]].concat();
    let x = Sample::any(rng, &shape, dtype)?;
    let w = Sample::finite(
        rng,
        &[vec![groups * outputs], each(|it| it.taps), vec![inputs]].concat(),
        dtype,
    )?;

    // For each output pixel, the pairs of a tap and a pixel.
    let mut pixels = Vec::from_iter((0..batch).map(|image| vec![(0, image)]));
    for window in windows {
        let join = |outer: &[(usize, usize)], inner: &[(usize, usize)]| {
            let pairs = outer.iter().flat_map(|a| inner.iter().map(move |b| (a, b)));
            Vec::from_iter(pairs.map(|(a, b)| (a.0 * window.taps + b.0, a.1 * window.input + b.1)))
        };
        let meetings = window.meetings(flipped);
        let joined =
            pixels.iter().flat_map(|outer| meetings.iter().map(|inner| join(outer, inner)));
        pixels = joined.collect();
    }
    let taps: usize = each(|it| it.taps).iter().product();
    let output = |pairs: &[(usize, usize)], channel: usize| {
        Truth::sum(pairs.iter().flat_map(|(tap, pixel)| {
            let filter = &w.values[(channel * taps + tap) * inputs..][..inputs];
            let features = &x.values[(pixel * groups + channel / outputs) * inputs..];
            filter.iter().zip(features).map(|(w, x)| w * x)
        }))
    };
    let truths = pixels.iter().flat_map(|pairs| (0..groups * outputs).map(|o| output(pairs, o)));

    let setting = |field| Vec::from_iter(each(field).into_iter().map(|value| value as i32));
    let options = ConvGeneralOptions::new()
        .stride(setting(|it| it.stride))
        .padding_low(setting(|it| it.padding[0]))
        .padding_high(setting(|it| it.padding[1]))
        .kernel_dilation(setting(|it| it.dilation))
        .input_dilation(setting(|it| it.input_dilation))
        .groups(groups as i32)
        .flip(flipped);
    expect(&ops::conv_general(&x.array, &w.array, options)?, dtype, truths)
        .with_context(|| format!("{windows:?}, {channels:?}"))
}

#[test]
fn any_geometry() -> Result<()> {
    for_cases(240, |rng, dtype| {
        let axes = rng.usize(1..=3);
        let windows =
            Vec::from_iter((0..axes).map(|_| Window::random(rng, [40, 9, 3][axes - 1], 3)));
        let groups = if axes == 3 { 1 } else { [1, 1, 2, 9][rng.usize(..4)] };
        let channels = [groups, length(rng, 18), length(rng, 40 / groups)];
        check(rng, dtype, &windows, channels)
    })
}

#[test]
fn depthwise() -> Result<()> {
    for_cases(90, |rng, dtype| {
        let windows = match rng.u8(..4) {
            0 => vec![Window::random(rng, 300, 300)],
            _ => vec![Window::random(rng, 9, 5), Window::random(rng, 9, 5)],
        };
        let groups = 1 + length(rng, if windows.len() == 1 { 3 } else { 90 });
        check(rng, dtype, &windows, [groups, 1, 1])
    })
}

#[test]
fn products_of_several_blocks() -> Result<()> {
    for_cases(18, |rng, dtype| {
        let (longest, channels) =
            [(5, [1, 70, 140]), (30, [1, 33, 3]), (3, [2, 300, 5])][rng.usize(..3)];
        let plain = |taps| Window {
            input: longest,
            taps,
            stride: 1,
            padding: [1, 1],
            dilation: 1,
            input_dilation: 1,
        };
        let windows =
            [plain(3), if rng.bool() { plain(2) } else { Window::random(rng, longest, 3) }];
        check(rng, dtype, &windows, channels)
    })
}
