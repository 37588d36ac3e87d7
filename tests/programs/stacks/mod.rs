//! Stacks of two or three transforms over a few layers, against loops and finite differences.

mod function;
mod image;
mod layers;
mod spatial;

use std::fmt;

use fastrand::Rng;

use crate::runner::Program;
use function::{By, Function, Point, Transform, array, size};
use image::{Image, Index};
use layers::{Input, KINDS, PARAMETERS};

/// Of the largest expected element, or of 1. A wrong rule is off by far more, and `f32` by far less.
const TOLERANCE: f64 = 2e-3;
/// The most elements that are checked one by one. A weighted sum covers the rest.
const MAX_PROBES: usize = 12;

/// With `COMPILED`, the outermost transform is always `compile`.
#[derive(Clone)]
pub struct Stack<const COMPILED: bool> {
    shape: Index,
    /// Each layer's place in `KINDS`, and the seed of its settings.
    layers: Vec<(usize, u64)>,
    /// Innermost first, each with whether the function that it is given reads its result.
    transforms: Vec<(Transform, bool)>,
    data_seed: u64,
}

impl<const COMPILED: bool> Stack<COMPILED> {
    pub fn coverage() -> Vec<&'static str> {
        let transforms = ["grad", "jvp", "vmap", "compile", "checkpoint", "read"];
        transforms.into_iter().chain(KINDS.iter().map(|(name, _)| *name)).collect()
    }

    /// The function, and each layer's settings.
    fn build(&self) -> (Function, Vec<String>) {
        let (mut x, mut layers) = (Image::from_fn(self.shape, |_| 0.0), Vec::new());
        for &(kind, seed) in &self.layers {
            let layer = KINDS[kind].1(&mut Rng::with_seed(seed), x.shape);
            x = (layer.model)(Input { x: &x, w: &[0.0; PARAMETERS], ranks: &x });
            layers.push(layer);
        }
        let settings = layers.iter().map(|layer| layer.settings.clone()).collect();
        let mut function = Function::new(layers, self.shape, x.shape, self.reads(0));
        for (level, &(transform, _)) in self.transforms.iter().enumerate() {
            function = function.transformed(transform, self.reads(level + 1));
        }
        (function, settings)
    }

    /// Whether the function with `level` transforms reads. Under `vmap` or `compile` it cannot.
    fn reads(&self, level: usize) -> bool {
        let outer = &self.transforms[level..];
        let forbids =
            |(transform, _): &_| matches!(transform, Transform::Vmap { .. } | Transform::Compile);
        outer.first().is_some_and(|&(_, reads)| reads) && !outer.iter().any(forbids)
    }
}

fn transform(rng: &mut Rng) -> Transform {
    let by = rng.choice([By::X, By::W, By::Both, By::Each]).unwrap();
    match rng.usize(..10) {
        0..3 => Transform::Grad(by),
        3..5 => Transform::Jvp(by),
        5..8 => {
            let mut axis = |is_mapped: bool| is_mapped.then(|| rng.usize(..60));
            let axes = [axis(by != By::W), axis(by != By::X)];
            Transform::Vmap { batch: rng.usize(1..=3), axes, out_axis: rng.usize(..60) }
        }
        8 => Transform::Compile,
        _ => Transform::Checkpoint,
    }
}

impl<const COMPILED: bool> Program for Stack<COMPILED> {
    fn generate(rng: &mut Rng) -> Self {
        let shape = [rng.usize(1..=4), rng.usize(1..=4), rng.usize(1..=4)];
        let layers =
            (0..rng.usize(1..=3)).map(|_| (rng.usize(..KINDS.len()), rng.u64(..))).collect();
        let mut transforms: Vec<_> =
            (0..rng.usize(2..=3)).map(|_| (transform(rng), rng.bool())).collect();
        if COMPILED {
            transforms.splice(1.., [(Transform::Compile, false)]);
        }
        Self { shape, layers, transforms, data_seed: rng.u64(..) }
    }

    fn check(&self) -> Result<(), String> {
        let ((function, _), mut rng) = (self.build(), Rng::with_seed(self.data_seed));
        let mut draw = |shape: &[usize]| -> Vec<f64> {
            (0..size(shape)).map(|_| f64::from(rng.f32() * 2.0 - 1.0)).collect()
        };
        let (base, mixed) =
            (function.inputs.each_ref().map(|shape| draw(shape)), draw(&function.output));
        let run = || {
            let [x, w] = [0, 1].map(|at| array(&base[at], &function.inputs[at]));
            let y = function.call(&x?, &w?)?;
            Ok::<_, mlx_rs::Error>((y.shape().to_vec(), y.to_vec::<f32>()?))
        };
        let (shape, found) = run().map_err(|error| format!("refused: {error}"))?;
        if !shape.iter().map(|&length| length as usize).eq(function.output.iter().copied()) {
            return Err(format!("the shape is {shape:?}, not {:?}", function.output));
        }

        let point = Point { moved: base.clone(), base };
        let mut places = Vec::from_iter(0..found.len());
        rng.shuffle(&mut places);
        let one_hot =
            |&place: &usize| Vec::from_iter((0..found.len()).map(|at| f64::from(at == place)));
        let probes = places.iter().take(MAX_PROBES).map(one_hot).chain([mixed]);
        let sums = Vec::from_iter(probes.map(|weights| {
            let sum: f64 =
                found.iter().zip(&weights).map(|(&y, weight)| f64::from(y) * weight).sum();
            (sum, function.weighted_sum(&point, &weights))
        }));
        let scale = sums.iter().fold(1.0, |scale: f64, (_, expected)| scale.max(expected.abs()));
        let is_close =
            |(found, expected): &(f64, f64)| (found - expected).abs() <= TOLERANCE * scale;
        match sums.iter().position(|pair| !is_close(pair)) {
            Some(probe) if probe + 1 == sums.len() => {
                Err(format!("a weighted sum is {}, not {}", sums[probe].0, sums[probe].1))
            }
            Some(probe) => Err(format!(
                "element {} is {}, not {}",
                places[probe], sums[probe].0, sums[probe].1
            )),
            None => Ok(()),
        }
    }

    fn simpler(&self) -> Vec<Self> {
        let mut all = Vec::new();
        let mut add = |change: &dyn Fn(&mut Self)| {
            all.push(self.clone());
            all.last_mut().map(change);
        };
        for at in 0..self.layers.len() {
            add(&|stack| _ = stack.layers.remove(at));
        }
        for at in 0..self.transforms.len() {
            add(&|stack| _ = stack.transforms.remove(at));
            if self.reads(at) {
                add(&|stack| stack.transforms[at].1 = false);
            }
        }
        for axis in (0..3).filter(|&axis| self.shape[axis] > 1) {
            add(&|stack| stack.shape[axis] -= 1);
        }
        all
    }

    fn operations(&self) -> Vec<&'static str> {
        let transforms = self.transforms.iter().map(|(transform, _)| match transform {
            Transform::Grad(_) => "grad",
            Transform::Jvp(_) => "jvp",
            Transform::Vmap { .. } => "vmap",
            Transform::Compile => "compile",
            Transform::Checkpoint => "checkpoint",
        });
        let reads = (0..self.transforms.len()).any(|level| self.reads(level)).then_some("read");
        transforms.chain(reads).chain(self.layers.iter().map(|&(kind, _)| KINDS[kind].0)).collect()
    }
}

impl<const COMPILED: bool> fmt::Display for Stack<COMPILED> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "  x of {:?}", self.shape)?;
        for (&(kind, _), settings) in self.layers.iter().zip(self.build().1) {
            write!(f, "\n  {}: {settings}", KINDS[kind].0)?;
        }
        for (level, (transform, _)) in self.transforms.iter().enumerate() {
            write!(
                f,
                "{}\n  under {transform:?}",
                if self.reads(level) { "\n  read" } else { "" }
            )?;
        }
        Ok(())
    }
}
