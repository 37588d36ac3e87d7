//! The calls of `fft`, `audio`, `linalg`, `random` and `fast`, and the scans of `nn`.

use mlx_rs::audio::{self, MelOptions, MelScale};
use mlx_rs::fast::{AttentionOptions, GatedDeltaOptions, RopeOptions};
use mlx_rs::fft::{
    FftOptions, FftnOptions, FrequencyOptions, IstftOptions, Norm, ShiftOptions, StftOptions,
};
use mlx_rs::linalg::{CrossOptions, NormOptions, Order, Triangle};
use mlx_rs::ops::UniqueOptions;
use mlx_rs::prelude::*;
use mlx_rs::random::*;

use crate::arguments::Arguments;
use crate::call::{Op, table};

macro_rules! fourier {
    ($($one:ident $two:ident $many:ident),+) => {
        table!(g; $(
            $one => fft::$one(&g.array(), along_one(g)),
            $two => along_many(g, |a, options| fft::$two(a, options)),
            $many => along_many(g, |a, options| fft::$many(a, options)),
        )+)
    };
}

macro_rules! of_a_matrix {
    ($g:ident, $options:tt: $($name:ident)+) => {
        table!($g; $($name => of_a_matrix!(@call $name (&matrix($g)) $options),)+)
    };
    (@call $name:ident ($matrix:expr) [$($options:expr)?]) => {
        linalg::$name($matrix $(, $options)?)
    };
}

pub fn table() -> Vec<Op> {
    let fourier = fourier!(fft fft2 fftn, ifft ifft2 ifftn, rfft rfft2 rfftn, irfft irfft2 irfftn);
    let plain = of_a_matrix!(g, []: inv pinv det slogdet qr svd svdvals lu lu_factor eig eigvals);
    let halves = of_a_matrix!(g, [triangle(g)]: tri_inv cholesky cholesky_inv eigh eigvalsh);
    let others = table! { g;
        fftshift => fft::fftshift(&g.array(), ShiftOptions::new().axes(&g.axes())),
        ifftshift => fft::ifftshift(&g.array(), ()),
        fftfreq => fft::fftfreq(g.integer(), FrequencyOptions::new().spacing(g.real())),
        rfftfreq => fft::rfftfreq(g.integer(), FrequencyOptions::new().spacing(g.real())),
        stft => {
            let (points, window) = frames(g);
            let options = StftOptions::new().center(g.flag()).hop_length(g.count());
            fft::stft(&g.array(), points, set(options, window.as_ref(), StftOptions::window))
        },
        istft => {
            let ((points, window), count) = (frames(g), length(g));
            let options = IstftOptions::new().center(g.flag()).hop_length(g.count());
            let options = set(options, maybe(g, Arguments::integer), IstftOptions::length);
            let (shape, dtype) = (batch_of(g, &[points / 2 + 1, count]), g.dtype());
            let spectra = g.array_near(&shape, dtype);
            fft::istft(&spectra, points, set(options, window.as_ref(), IstftOptions::window))
        },
        hann_window => audio::hann_window(g.integer()),
        mel_filters => {
            let scale = g.pick(&[MelScale::Slaney, MelScale::Htk]);
            let options = MelOptions::new().scale(scale).normalize(g.flag());
            let options = set(options, maybe(g, Arguments::real), MelOptions::f_min);
            let options = set(options, maybe(g, Arguments::real), MelOptions::f_max);
            audio::mel_filters(g.integer(), g.integer(), g.integer(), options)
        },
        unique => {
            let options = set(UniqueOptions::new(), maybe(g, Arguments::integer), UniqueOptions::size);
            g.array().unique(options).map(|all| [all.values, all.indices, all.inverse, all.counts])
        },
        solve => system(g, linalg::solve),
        solve_triangular => system(g, |a, b| linalg::solve_triangular(a, b, Triangle::Upper)),
        cross => linalg::cross(&g.array(), &g.array(), CrossOptions::new().axis(g.axis())),
        norm => norm(g),

        split_key => random::split(&key(g)),
        split_n => random::split_n(&key(g), g.integer()),
        bits => random::bits(g.shape(), RandomOptions::from(&key(g)).dtype(g.dtype())),
        uniform => random::uniform(&g.array(), g.real(), g.shape(), g.float_dtype()),
        normal => {
            let (loc, scale) = (g.array(), g.real());
            random::normal(g.shape(), NormalOptions::from(g.dtype()).loc(&loc).scale(scale))
        },
        truncated_normal => random::truncated_normal(g.real(), &g.array(), g.shape(), g.dtype()),
        multivariate_normal => system(g, |covariance, mean| {
            random::multivariate_normal(mean, covariance, [2], ())
        }),
        gumbel => random::gumbel(g.shape(), g.dtype()),
        laplace => random::laplace(g.shape(), LaplaceOptions::from(g.dtype()).scale(g.real() as f32)),
        randint => random::randint(g.integer(), g.integer(), g.shape(), g.dtype()),
        randint_arrays => random::randint(&g.indices(), &g.array(), g.shape(), g.dtype()),
        bernoulli => random::bernoulli(&g.array(), g.shape(), &key(g)),
        categorical => {
            let (options, shape) = (CategoricalOptions::new().axis(g.axis()), g.shape());
            random::categorical(&g.array(), match g.between(0, 2) {
                0 => options.num_samples(g.count()),
                1 => options.shape(&shape),
                _ => options,
            })
        },
        permutation => random::permutation(&g.array(), PermutationOptions::new().axis(g.axis())),
        permutation_count => random::permutation(g.integer(), &key(g)),

        rms_norm => fast::rms_norm(&g.array(), features(g).as_ref(), g.real() as f32),
        layer_norm => fast::layer_norm(&g.array(), features(g).as_ref(), features(g).as_ref(), 0.1),
        cross_entropy => {
            let rows = g.usual_shape.split_last().map_or(vec![], |(_, rows)| rows.to_vec());
            fast::cross_entropy(&g.array(), &g.indices_of(&rows))
        },
        rope => rope(g),
        attention => attention(g),
        gated_delta_update => gated_delta_update(g),
        selective_scan => {
            let [x, b, c, dt, _] = recurrence_inputs(g);
            let (heads, dtype) = (dt.shape().last().copied().unwrap_or(1), g.float_dtype());
            nn::selective_scan(&x, &dt, &g.array_near(&[heads], dtype), &b, &c, None)
        },
        gated_delta_rule => {
            let [v, q, k, decay, beta] = recurrence_inputs(g);
            nn::gated_delta_rule(&q, &k, &v, &decay, &beta, None)
        },
        ssm_conv => {
            let ([batch, steps, channels, taps], dtype) = ([(); 4].map(|()| length(g)), g.dtype());
            let x = g.array_near(&[batch, steps, channels], dtype);
            nn::ssm_conv(&x, &g.array_near(&[channels, taps], dtype), None)
        },
    };
    [fourier, plain, halves, others].into_iter().flatten().collect()
}

/// A small length, which is sometimes zero.
pub fn length(g: &mut Arguments) -> i32 {
    g.pick(&[0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5, 9])
}

/// Leading axes, followed by `last`.
pub fn batch_of(g: &mut Arguments, last: &[i32]) -> Vec<i32> {
    let count = g.pick(&[0, 0, 1, 1, 2]);
    [&g.several(count, length), last].concat()
}

pub fn maybe<T>(g: &mut Arguments, draw: impl FnOnce(&mut Arguments) -> T) -> Option<T> {
    g.flag().then(|| draw(g))
}

/// Calls a setter if there is a value for it.
pub fn set<O, T>(options: O, value: Option<T>, setter: impl FnOnce(O, T) -> O) -> O {
    match value {
        Some(value) => setter(options, value),
        None => options,
    }
}

fn frames(g: &mut Arguments) -> (i32, Option<Array>) {
    let (points, taps, dtype) = (length(g), length(g), g.float_dtype());
    (points, maybe(g, |g| g.array_near(&[taps], dtype)))
}

fn gated_delta_update(g: &mut Arguments) -> Result<(Array, Array)> {
    let ([batch, positions, heads, width], dtype) = ([(); 4].map(|()| length(g)), g.float_dtype());
    let (shape, gate_axes) = ([batch, positions, heads, width], g.pick(&[3, 4]));
    let [q, k, v, gates, beta] =
        [4, 4, 4, gate_axes, 3].map(|axes| g.array_near(&shape[..axes], dtype));
    let mask = maybe(g, |g| g.array_near(&shape[..2], Dtype::Bool));
    let options = set(GatedDeltaOptions::new(), mask.as_ref(), GatedDeltaOptions::mask);
    fast::gated_delta_update(&q, &k, &v, &gates, &beta, options)
}

/// Values, two inputs for each group, and two gates. The longest take two chunks.
fn recurrence_inputs(g: &mut Arguments) -> [Array; 5] {
    let [batch, groups, sharing] = [(); 3].map(|()| g.between(1, 2));
    let (steps, dtype) = (g.pick(&[0, 1, 2, 3, 5, 65]), g.float_dtype());
    let values = [batch, steps, groups * sharing, length(g)];
    let keys = [batch, steps, groups, length(g)];
    [&values[..], &keys, &keys, &values[..3], &values[..3]].map(|shape| g.array_near(shape, dtype))
}

fn scaling(g: &mut Arguments) -> Norm {
    g.pick(&[Norm::Backward, Norm::Ortho, Norm::Forward])
}

fn along_one(g: &mut Arguments) -> FftOptions {
    let options = FftOptions::new().axis(g.axis()).norm(scaling(g));
    set(options, maybe(g, Arguments::integer), FftOptions::n)
}

fn along_many(
    g: &mut Arguments,
    transform: fn(&Array, FftnOptions) -> Result<Array>,
) -> Result<Array> {
    let axes = maybe(g, Arguments::axes);
    let lengths = maybe(g, |g| g.several(axes.as_ref().map_or(2, Vec::len), Arguments::count));
    let options = set(FftnOptions::new().norm(scaling(g)), axes.as_deref(), FftnOptions::axes);
    transform(&g.array(), set(options, lengths.as_deref(), FftnOptions::lengths))
}

fn triangle(g: &mut Arguments) -> Triangle {
    g.pick(&[Triangle::Lower, Triangle::Upper])
}

fn matrix(g: &mut Arguments) -> Array {
    let rows = length(g);
    let columns = if g.percent(70) { rows } else { length(g) };
    let shape = batch_of(g, &[rows, columns]);
    let dtype = g.pick(&[Dtype::Float32, Dtype::Float32, Dtype::Float64, Dtype::Complex64]);
    g.array_near(&shape, dtype)
}

fn system(g: &mut Arguments, solve: fn(&Array, &Array) -> Result<Array>) -> Result<Array> {
    let a = matrix(g);
    let (rows, columns) = (a.dim(-1).unwrap_or(1), length(g));
    let shape = if g.flag() { vec![rows] } else { batch_of(g, &[rows, columns]) };
    solve(&a, &g.array_near(&shape, a.dtype()))
}

fn norm(g: &mut Arguments) -> Result<Array> {
    let orders = [Order::Frobenius, Order::Nuclear, Order::P(2.0), Order::P(g.real())];
    let (order, axes) = (g.percent(80).then(|| g.pick(&orders)), maybe(g, Arguments::axes));
    let options = set(NormOptions::new().keepdims(g.flag()), order, NormOptions::ord);
    linalg::norm(&g.array(), set(options, axes.as_deref(), NormOptions::axes))
}

fn key(g: &mut Arguments) -> Array {
    g.array_near(&[2], Dtype::Uint32)
}

fn features(g: &mut Arguments) -> Option<Array> {
    let count = g.usual_shape.last().copied().unwrap_or(1);
    maybe(g, |g| g.array_near(&[count], g.usual_dtype))
}

fn rope(g: &mut Arguments) -> Result<Array> {
    let last = [length(g), length(g), g.pick(&[2, 4, 5, 32])];
    let (shape, dtype) = (batch_of(g, &last), g.float_dtype());
    let dims = if g.percent(80) { 2 * g.between(1, last[2] / 2) } else { g.integer() };
    let x = g.array_near(&shape, dtype);
    let freqs = maybe(g, |g| g.array_near(&[(dims / 2).clamp(0, 16)], g.usual_dtype));
    let options = RopeOptions::new().traditional(g.flag()).base(g.real() as f32);
    let options = set(options.scale(g.real() as f32), freqs.as_ref(), RopeOptions::freqs);
    match g.between(0, 2) {
        0 => fast::rope(&x, dims, g.integer(), options),
        axes => fast::rope(&x, dims, &g.indices_of(&shape[..axes as usize - 1]), options),
    }
}

fn attention(g: &mut Arguments) -> Result<Array> {
    let [batch, key_heads, repeats, queries, keys, width] = [(); 6].map(|()| length(g));
    let (heads, depth, dtype) = (key_heads * repeats, g.pick(&[width, 1, 16, 64]), g.float_dtype());
    let q = g.array_near(&[batch, heads, queries, depth], dtype);
    let k = g.array_near(&[batch, key_heads, keys, depth], dtype);
    let width = g.pick(&[width, depth]);
    let v = g.array_near(&[batch, key_heads, keys, width], dtype);
    let (first, mask_dtype) = (g.between(0, 4) as usize, g.pick(&[Dtype::Bool, dtype]));
    let array = g.array_near(&[batch, heads, queries, keys][first..], mask_dtype);
    let mask = g.pick(&[Mask::None, Mask::Causal, Mask::Array(&array)]);
    let sinks = maybe(g, |g| g.array_near(&[heads], dtype));
    let options = AttentionOptions::from(mask).force_fused(g.percent(10));
    let options = set(options, sinks.as_ref(), AttentionOptions::sinks);
    fast::scaled_dot_product_attention(&q, &k, &v, g.real() as f32, options)
}
