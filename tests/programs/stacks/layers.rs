//! The operations that a stack transforms, each as the library and as the model computes it.

use fastrand::Rng;
use mlx_rs::index::Index as Item;
use mlx_rs::ops::{AddmmOptions, PadMode, ScanOptions, ScatterMode};
use mlx_rs::prelude::*;

use super::image::{Image, Index, at_largest, with};
use super::spatial;

/// How many parameters there are. Each layer takes those that it needs from the front.
pub const PARAMETERS: usize = 12;

/// What a layer's model is given.
pub struct Input<'a> {
    pub x: &'a Image,
    pub w: &'a [f64],
    /// `x` before a finite difference moved it. It decides comparisons, so no step crosses a kink.
    pub ranks: &'a Image,
}

/// A function of the input and the parameters.
type Forward = dyn Fn(&Array, &Array) -> Result<Array> + Send + Sync;

pub struct Layer {
    /// Its settings, for a failure's report.
    pub settings: String,
    pub library: Box<Forward>,
    pub model: Box<dyn Fn(Input<'_>) -> Image + Send + Sync>,
}

impl Layer {
    pub fn new(
        settings: String,
        library: impl Fn(&Array, &Array) -> Result<Array> + Send + Sync + 'static,
        model: impl Fn(Input<'_>) -> Image + Send + Sync + 'static,
    ) -> Self {
        Self { settings, library: Box::new(library), model: Box::new(model) }
    }
}

/// Makes a layer that suits an input of this shape.
pub type Builder = fn(&mut Rng, Index) -> Layer;

pub const KINDS: &[(&str, Builder)] = &[
    ("element-wise", element_wise),
    ("element-wise", element_wise),
    ("scan", scan),
    ("lanes", lanes),
    ("lanes", lanes),
    ("rearrange", rearrange),
    ("update", update),
    ("product", product),
    ("attention", attention),
    ("convolution", spatial::convolution),
    ("convolution", spatial::convolution),
    ("transposed convolution", spatial::transposed_convolution),
    ("pooling", spatial::pooling),
];

/// The parameters, repeated as often as it takes to fill `shape`.
pub fn parameters(w: &Array, shape: &[usize]) -> Result<Array> {
    let count: usize = shape.iter().product();
    w.tile([count.div_ceil(PARAMETERS) as i32])?.get(..count as i32)?.reshape(shape)
}

pub fn parameter(w: &[f64], position: usize) -> f64 {
    w[position % PARAMETERS]
}

/// A function of each element and of the parameter of its channel.
fn element_wise(rng: &mut Rng, _: Index) -> Layer {
    type Pair = (&'static str, fn(&Array, &Array) -> Result<Array>, fn(f64, f64, f64) -> f64);
    const PAIRS: &[Pair] = &[
        ("tanh", |x, w| (x * w)?.tanh(), |x, w, _| (x * w).tanh()),
        ("sigmoid", |x, w| (x + w)?.sigmoid(), |x, w, _| 1.0 / (1.0 + (-x - w).exp())),
        ("divide", |x, w| w / (x.square()? + 1.0), |x, w, _| w / (x * x + 1.0)),
        ("power", |x, w| (x.cos()? + 2.0)?.power(w), |x, w, _| (x.cos() + 2.0).powf(w)),
        ("log2", |x, _| (x.square()? + 1.0)?.log2(), |x, _, _| (x * x + 1.0).log2()),
        ("rsqrt", |x, _| (x.square()? + 1.0)?.rsqrt(), |x, _, _| (x * x + 1.0).powf(-0.5)),
        ("logaddexp", |x, w| x.logaddexp(w), |x, w, _| (x.exp() + w.exp()).ln()),
        ("full", |x, w| ops::full(x.shape(), w, x.dtype())? * x, |x, w, _| x * w),
        ("abs", |x, w| x.abs()? * w, |x, w, rank| if rank > 0.0 { x * w } else { -x * w }),
        (
            "select",
            |x, w| ops::select(&ops::scalar_like(0, x)?.not_equal(x.maximum(0))?, x, x * w),
            |x, w, rank| if rank > 0.0 { x } else { x * w },
        ),
    ];
    let &(name, library, model) = rng.choice(PAIRS).unwrap();
    Layer::new(
        name.into(),
        move |x, w| library(x, &parameters(w, &[x.shape()[2] as usize])?),
        move |Input { x, w, ranks }| {
            Image::from_fn(x.shape, |at| model(x.at(at), parameter(w, at[2]), ranks.at(at)))
        },
    )
}

fn scan(rng: &mut Rng, _: Index) -> Layer {
    let name = rng.choice(["cumsum", "cumprod", "cummax", "logcumsumexp"]).unwrap();
    // The other two would start with an infinity.
    let inclusive = rng.bool() || !["cumsum", "cumprod"].contains(&name);
    let (axis, reverse) = (rng.usize(..3), rng.bool());
    let library = move |x: &Array, _: &Array| {
        let options = ScanOptions::new().reverse(reverse).inclusive(inclusive);
        match name {
            "cumsum" => x.cumsum(axis as i32, options),
            "cumprod" => x.sin()?.cumprod(axis as i32, options),
            "cummax" => x.cummax(axis as i32, options),
            _ => x.logcumsumexp(axis as i32, options),
        }
    };
    let model = move |Input { x, ranks, .. }: Input<'_>| {
        Image::from_fn(x.shape, |at| {
            let (own, end) = (usize::from(inclusive), x.shape[axis]);
            let seen = if reverse { at[axis] + 1 - own..end } else { 0..at[axis] + own };
            let values = x.lane(at, axis)[seen.clone()].to_vec().into_iter();
            match name {
                "cumsum" => values.sum(),
                "cumprod" => values.map(f64::sin).product(),
                "cummax" => at_largest(values.zip(ranks.lane(at, axis)[seen].to_vec())),
                _ => values.map(f64::exp).sum::<f64>().ln(),
            }
        })
    };
    let settings = format!("{name}, axis {axis}, reverse {reverse}, inclusive {inclusive}");
    Layer::new(settings, library, model)
}

/// Operations in which each result depends on a whole lane.
fn lanes(rng: &mut Rng, _: Index) -> Layer {
    const REDUCING: [&str; 4] = ["sum", "prod", "max", "logsumexp"];
    const OTHERS: [&str; 5] = ["softmax", "sort", "fft", "rms_norm", "layer_norm"];
    const EPSILON: f32 = 0.25;
    let name = rng.choice([&REDUCING[..], &OTHERS].concat()).unwrap();
    let axis = if name.ends_with("norm") { 2 } else { rng.usize(..3) };
    let library = move |x: &Array, w: &Array| {
        let (axis, length) = (axis as i32, x.shape()[axis]);
        let (gain, along) = (parameters(w, &[length as usize])?, fft::FftOptions::new().axis(axis));
        match name {
            "sum" => x.sum(keepdims(axis)),
            "prod" => x.sin()?.prod(keepdims(axis)),
            "max" => x.max(keepdims(axis)),
            "logsumexp" => x.logsumexp(keepdims(axis)),
            "softmax" => x.softmax(axis),
            "sort" => x.sort(axis),
            "fft" => fft::irfft(&fft::rfft(&x.sin()?, along.clone())?.square()?, along.n(length)),
            "rms_norm" => fast::rms_norm(x, &gain, EPSILON),
            _ => fast::layer_norm(x, &gain, &gain, EPSILON),
        }
    };
    let model = move |Input { x, w, ranks }: Input<'_>| {
        let length = x.shape[axis];
        Image::from_fn(
            with(x.shape, axis, if REDUCING.contains(&name) { 1 } else { length }),
            |at| {
                let (lane, ranks, own) = (x.lane(at, axis), ranks.lane(at, axis), at[axis]);
                let total = |term: &dyn Fn(f64) -> f64| lane.iter().map(|&x| term(x)).sum::<f64>();
                let normalized = |mean: f64| {
                    let variance = total(&|x| (x - mean).powi(2)) / length as f64;
                    (lane[own] - mean) / (variance + f64::from(EPSILON)).sqrt()
                };
                match name {
                    "sum" => total(&|x| x),
                    "prod" => lane.iter().map(|x| x.sin()).product(),
                    "max" => at_largest(lane.iter().copied().zip(ranks)),
                    "logsumexp" => total(&f64::exp).ln(),
                    "softmax" => lane[own].exp() / total(&f64::exp),
                    "sort" => {
                        let mut order = Vec::from_iter(0..length);
                        order.sort_by(|&a, &b| ranks[a].total_cmp(&ranks[b]));
                        lane[order[own]]
                    }
                    // Squaring a spectrum convolves the signal with itself.
                    "fft" => (0..length)
                        .map(|i| lane[i].sin() * lane[(own + length - i) % length].sin())
                        .sum(),
                    "rms_norm" => normalized(0.0) * parameter(w, own),
                    _ => (normalized(total(&|x| x) / length as f64) + 1.0) * parameter(w, own),
                }
            },
        )
    };
    Layer::new(format!("{name}, axis {axis}"), library, model)
}

/// `item` on `axis`, and everything on the axes before it.
fn on_axis<'a>(axis: usize, item: impl Into<Item<'a>>) -> Vec<Item<'a>> {
    (0..axis).map(|_| (..).into()).chain([item.into()]).collect()
}

/// Operations that pick elements along an axis.
fn rearrange(rng: &mut Rng, shape: Index) -> Layer {
    let names = ["flip", "step", "take", "take_along_axis", "unstack", "edge pad", "dynamic slice"];
    let (name, axis) = (rng.choice(names).unwrap(), rng.usize(..3));
    let length = shape[axis];
    let sources: Vec<usize> = match name {
        "flip" | "unstack" => (0..length).rev().collect(),
        "step" => (0..length).rev().step_by(2).collect(),
        "edge pad" => [0].into_iter().chain(0..length).collect(),
        "dynamic slice" => (length / 2..length).collect(),
        _ => (0..rng.usize(1..4)).map(|_| rng.usize(..length)).collect(),
    };
    let picks = Vec::from_iter(sources.iter().map(|&source| source as i32));
    let library = move |x: &Array, _: &Array| {
        let (along, indices) = (axis as i32, Array::from_slice(&picks, picks.len())?);
        match name {
            "flip" => x.flip(along),
            "step" => x.get(on_axis(axis, slice(None, None).step(-2))),
            "take" => x.take(&indices, along),
            "take_along_axis" => {
                x.take_along_axis(&indices.reshape(with([1; 3], axis, picks.len()))?, along)
            }
            "unstack" => ops::stack(x.unstack(along)?.iter().rev(), along),
            "edge pad" => x.pad([0, 1, 2].map(|on| (i32::from(on == axis), 0)), PadMode::Edge),
            _ => x.slice_dynamic(&indices.get(..1)?, [along], with(shape, axis, picks.len())),
        }
    };
    let settings = format!("{name}, axis {axis}, {sources:?}");
    Layer::new(settings, library, move |Input { x, .. }| {
        let shape = with(x.shape, axis, sources.len());
        Image::from_fn(shape, |at| x.at(with(at, axis, sources[at[axis]])))
    })
}

/// Combines parameters with some channels of some rows, by a scatter or through a slice.
fn update(rng: &mut Rng, [height, width, depth]: Index) -> Layer {
    let mode = rng.choice([ScatterMode::Replace, ScatterMode::Add, ScatterMode::Max]).unwrap();
    let (is_slice, channels, first) = (rng.bool(), rng.usize(1..=depth), rng.usize(..height));
    let mut rows = Vec::from_iter(first..height.min(first + 2));
    if !is_slice && mode == ScatterMode::Add {
        rows.push(first);
    }
    let settings = format!("{mode:?}, slice {is_slice}, rows {rows:?}, {channels} channels");
    let indices = Vec::from_iter(rows.iter().map(|&row| row as i32));
    // Far from every element, on one side or the other, so that a maximum has no kink.
    let offset =
        move |channel: usize| if mode == ScatterMode::Max && channel == 0 { -3.0 } else { 3.0 };
    let library = move |x: &Array, w: &Array| {
        let offsets = Vec::from_iter((0..channels).map(|channel| offset(channel) as f32));
        let updates = parameters(w, &[indices.len(), width, channels])?;
        let (x, updates) = (x.sin()?, (updates + Array::from_slice(&offsets, channels)?)?);
        if !is_slice {
            let indices = Array::from_slice(&indices, indices.len())?;
            return x.scatter([indices], &updates.expand_dims(1)?, [0], mode);
        }
        let part = x.at((indices[0]..indices[0] + indices.len() as i32, .., ..channels as i32));
        match mode {
            ScatterMode::Replace => part.set(updates),
            ScatterMode::Add => part.add(updates),
            _ => part.maximum(updates),
        }
    };
    Layer::new(settings, library, move |Input { x, w, .. }| {
        Image::from_fn(x.shape, |at @ [row, column, channel]| {
            let hits = (0..rows.len()).filter(|&hit| rows[hit] == row && channel < channels);
            hits.fold(x.at(at).sin(), |old, hit| {
                let new =
                    parameter(w, (hit * width + column) * channels + channel) + offset(channel);
                match mode {
                    ScatterMode::Replace => new,
                    ScatterMode::Add => old + new,
                    _ => old.max(new),
                }
            })
        })
    })
}

fn product(rng: &mut Rng, [height, _, depth]: Index) -> Layer {
    let name = rng.choice(["matmul", "addmm", "gather_mm"]).unwrap();
    let outputs = rng.usize(1..4);
    // Which of two matrices each row is multiplied by.
    let picks =
        Vec::from_iter((0..height).map(|_| if name == "gather_mm" { rng.u32(..2) } else { 0 }));
    let (settings, indices) = (format!("{name}, {outputs} outputs, {picks:?}"), picks.clone());
    let library = move |x: &Array, w: &Array| {
        let matrices = parameters(w, &[2, depth, outputs])?;
        match name {
            "matmul" => x.matmul(&matrices.get(0)?),
            "addmm" => {
                let options = AddmmOptions::new().alpha(0.5).beta(-2.0);
                ops::addmm(&parameters(w, &[outputs])?, x, &matrices.get(0)?, options)
            }
            _ => {
                let indices = Array::from_slice(&indices, height)?;
                ops::gather_mm(x, &matrices, ops::GatherMmOptions::new().rhs_indices(&indices))
            }
        }
    };
    Layer::new(settings, library, move |Input { x, w, .. }| {
        Image::from_fn(with(x.shape, 2, outputs), |at @ [row, _, output]| {
            let weight =
                |input| parameter(w, (picks[row] as usize * depth + input) * outputs + output);
            let sum = x.lane(at, 2).iter().enumerate().map(|(input, x)| x * weight(input)).sum();
            if name == "addmm" { 0.5 * sum - 2.0 * parameter(w, output) } else { sum }
        })
    })
}

/// Each row is a head, whose keys are parameters.
fn attention(rng: &mut Rng, [height, width, depth]: Index) -> Layer {
    let is_causal = rng.bool();
    let library = move |x: &Array, w: &Array| {
        let (x, keys) = (x.expand_dims(0)?, parameters(w, &[1, height, width, depth])?);
        let mask = if is_causal { Mask::Causal } else { Mask::None };
        fast::scaled_dot_product_attention(&x, &keys, &x, 0.5, mask)?.squeeze(0)
    };
    Layer::new(format!("causal {is_causal}"), library, move |Input { x, w, .. }| {
        Image::from_fn(x.shape, |at @ [head, position, _]| {
            let weights = (0..if is_causal { position + 1 } else { width }).map(|key| {
                let terms = x.lane(at, 2).into_iter().enumerate();
                let score: f64 =
                    terms.map(|(i, q)| q * parameter(w, (head * width + key) * depth + i)).sum();
                (0.5 * score).exp()
            });
            let read: f64 = weights.clone().zip(x.lane(at, 1)).map(|(weight, x)| weight * x).sum();
            read / weights.sum::<f64>()
        })
    })
}
