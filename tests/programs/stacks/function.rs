//! A function of an input `x` and parameters `w`, and the transforms that make others from it.

use std::sync::Arc;

use mlx_rs::prelude::*;
use mlx_rs::transforms::{VmapOptions, checkpoint, jvp};

use super::image::{Image, Index};
use super::layers::{Input, Layer, PARAMETERS};

/// Small enough for the curvature, and large enough that three nested differences keep 5 digits.
const STEP: f64 = 3e-4;

/// Which arguments a derivative is by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum By {
    X,
    W,
    Both,
    /// Two transforms, each of which captures the other's argument.
    Each,
}

impl By {
    fn includes(self) -> [bool; 2] {
        [self != Self::W, self != Self::X]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transform {
    /// The gradients of a weighted sum of the result, flattened and joined.
    Grad(By),
    Jvp(By),
    /// The axes are taken modulo the number of places that there are.
    Vmap {
        batch: usize,
        axes: [Option<usize>; 2],
        out_axis: usize,
    },
    Compile,
    Checkpoint,
}

enum Body {
    Layers(Vec<Layer>),
    Transformed(Transform, Arc<Function>),
}

pub struct Function {
    body: Body,
    /// Whether it reads its result before returning it.
    reads: bool,
    pub inputs: [Vec<usize>; 2],
    pub output: Vec<usize>,
}

/// The arguments, and what they were before any finite difference moved them.
#[derive(Clone)]
pub struct Point {
    pub moved: [Vec<f64>; 2],
    pub base: [Vec<f64>; 2],
}

impl Function {
    /// The layers in turn, and then a curve, so that no derivative is zero throughout.
    pub fn new(layers: Vec<Layer>, input: Index, output: Index, reads: bool) -> Self {
        let inputs = [input.to_vec(), vec![PARAMETERS]];
        Self { body: Body::Layers(layers), reads, inputs, output: output.to_vec() }
    }

    pub fn transformed(self, mut transform: Transform, reads: bool) -> Self {
        let (mut inputs, mut output) = (self.inputs.clone(), self.output.clone());
        match &mut transform {
            Transform::Grad(by) => {
                let included = inputs.iter().zip(by.includes()).filter(|&(_, included)| included);
                output = vec![included.map(|(shape, _)| size(shape)).sum()];
            }
            Transform::Vmap { batch, axes, out_axis } => {
                let axes = axes.iter_mut().map(Option::as_mut).chain([Some(out_axis)]);
                for (shape, axis) in inputs.iter_mut().chain([&mut output]).zip(axes) {
                    let Some(axis) = axis else { continue };
                    *axis %= shape.len() + 1;
                    shape.insert(*axis, *batch);
                }
            }
            _ => {}
        }
        Self { body: Body::Transformed(transform, Arc::new(self)), reads, inputs, output }
    }

    /// What the library computes.
    pub fn call(&self, x: &Array, w: &Array) -> Result<Array> {
        let y = match &self.body {
            Body::Layers(layers) => {
                let y = layers.iter().try_fold(x.clone(), |y, layer| (layer.library)(&y, w))?;
                ((y * 0.5)? * (w.get(-1)? + 1.0))?.sin()?
            }
            Body::Transformed(transform, inner) => inner.under(*transform, x, w)?,
        };
        if self.reads {
            y.to_vec::<f32>()?;
        }
        Ok(y)
    }

    fn under(self: &Arc<Self>, transform: Transform, x: &Array, w: &Array) -> Result<Array> {
        let (both, this) = ((x.clone(), w.clone()), self.clone());
        let call = move |(x, w): &(Array, Array)| this.call(x, w);
        match transform {
            Transform::Grad(by) => {
                let weights = array(&pattern(&self.output), &self.output)?;
                let loss = |x: &Array, w: &Array| (self.call(x, w)? * &weights)?.sum(..);
                let (by_x, by_w) = (|| grad(|x| loss(x, w), x), || grad(|w| loss(x, w), w));
                let parts = match by {
                    By::X => vec![by_x()?],
                    By::W => vec![by_w()?],
                    By::Both => <[_; 2]>::from(grad(|(x, w)| loss(x, w), &both)?).into(),
                    By::Each => vec![by_x()?, by_w()?],
                };
                let flat: Result<Vec<_>> = parts.iter().map(|part| part.reshape(-1)).collect();
                ops::concatenate(flat?, 0)
            }
            Transform::Jvp(by) => {
                let [dx, dw] = self.inputs.each_ref().map(|shape| array(&pattern(shape), shape));
                let (dx, dw) = (dx?, dw?);
                let by_x = || Ok(jvp(|x| self.call(x, w), x, &dx)?.1);
                let by_w = || Ok(jvp(|w| self.call(x, w), w, &dw)?.1);
                match by {
                    By::X => by_x(),
                    By::W => by_w(),
                    By::Both => Ok(jvp(call, &both, &(dx.clone(), dw.clone()))?.1),
                    By::Each => by_x()? + by_w()?,
                }
            }
            Transform::Vmap { axes, out_axis, .. } => {
                let options =
                    VmapOptions::new().in_axes(axes.map(|axis| axis.map(|axis| axis as i32)));
                vmap(call, &both, options.out_axes([out_axis as i32]))
            }
            Transform::Compile => compile(call).call(&both),
            Transform::Checkpoint => checkpoint(call, &both),
        }
    }

    /// The model's result, summed with `weights`. In this form a gradient is one finite difference.
    pub fn weighted_sum(&self, point: &Point, weights: &[f64]) -> f64 {
        let (transform, inner) = match &self.body {
            Body::Layers(layers) => return self.through(layers, point, weights),
            Body::Transformed(transform, inner) => (*transform, inner),
        };
        match transform {
            Transform::Grad(by) => {
                let (dx, dw) =
                    weights.split_at(if by == By::W { 0 } else { size(&inner.inputs[0]) });
                inner.slope(point, [dx, dw], &pattern(&inner.output))
            }
            Transform::Jvp(by) => {
                let tangent =
                    |at: usize| if by.includes()[at] { pattern(&inner.inputs[at]) } else { vec![] };
                inner.slope(point, [&tangent(0), &tangent(1)], weights)
            }
            Transform::Vmap { batch, axes, out_axis } => {
                let one = |position| {
                    let weights = slice_of(weights, &self.output, out_axis, position);
                    let slices = |arguments: &[Vec<f64>; 2]| {
                        [0, 1].map(|at| match axes[at] {
                            Some(axis) => {
                                slice_of(&arguments[at], &self.inputs[at], axis, position)
                            }
                            None => arguments[at].clone(),
                        })
                    };
                    if weights.iter().all(|&weight| weight == 0.0) {
                        return 0.0;
                    }
                    let point = Point { moved: slices(&point.moved), base: slices(&point.base) };
                    inner.weighted_sum(&point, &weights)
                };
                (0..batch).map(one).sum()
            }
            Transform::Compile | Transform::Checkpoint => inner.weighted_sum(point, weights),
        }
    }

    /// The central difference along `direction`, in which an empty part is zeros.
    fn slope(&self, point: &Point, direction: [&[f64]; 2], weights: &[f64]) -> f64 {
        let [ahead, behind] = [STEP, -STEP].map(|step| {
            let mut point = point.clone();
            for (argument, direction) in point.moved.iter_mut().zip(direction) {
                argument.iter_mut().zip(direction).for_each(|(value, by)| *value += step * by);
            }
            self.weighted_sum(&point, weights)
        });
        (ahead - behind) / (2.0 * STEP)
    }

    fn through(&self, layers: &[Layer], Point { moved, base }: &Point, weights: &[f64]) -> f64 {
        let shape = self.inputs[0][..].try_into().unwrap();
        let [mut x, mut ranks] = [moved, base].map(|[x, _]| Image { shape, values: x.clone() });
        for (number, layer) in layers.iter().enumerate() {
            x = (layer.model)(Input { x: &x, w: &moved[1], ranks: &ranks });
            if number + 1 < layers.len() {
                ranks = (layer.model)(Input { x: &ranks, w: &base[1], ranks: &ranks });
            }
        }
        let y = x.map(|y| (y * 0.5 * (moved[1][PARAMETERS - 1] + 1.0)).sin());
        y.values.iter().zip(weights).map(|(y, weight)| y * weight).sum()
    }
}

pub fn size(shape: &[usize]) -> usize {
    shape.iter().product()
}

pub fn array(values: &[f64], shape: &[usize]) -> Result<Array> {
    Array::from_slice(&Vec::from_iter(values.iter().map(|&value| value as f32)), shape)
}

/// Fixed values of both signs, which `f32` holds exactly, for weights and tangents.
fn pattern(shape: &[usize]) -> Vec<f64> {
    (0..size(shape)).map(|at| ((at * 7 + 3) % 17) as f64 / 8.0 - 1.0625).collect()
}

fn slice_of(values: &[f64], shape: &[usize], axis: usize, position: usize) -> Vec<f64> {
    let runs = values.chunks(size(&shape[axis + 1..]));
    runs.skip(position).step_by(shape[axis]).flatten().copied().collect()
}
