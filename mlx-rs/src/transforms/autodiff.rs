//! Derivatives.

use super::trace::{Flat, Once, check_shapes, rebuild, transform, with_closure};
use crate::array::Array;
use crate::error::{Result, ensure, invalid};
use crate::ffi::{self, ArrayList};
use crate::tree::{self, Tree};

/// The gradient of `function` at `input`, in the form of `input`.
///
/// `function` returns a real scalar. Integer and boolean arrays get a gradient of zeros.
pub fn grad<X: Tree + Clone>(function: impl FnOnce(&X) -> Result<Array>, input: &X) -> Result<X> {
    Ok(value_and_grad(function, input)?.1)
}

/// What `function` returns at `input`, and its [gradient](grad).
///
/// The first array of the result is the scalar that is differentiated. Any others are auxiliary
/// outputs, through which no gradient flows.
///
/// ```
/// use mlx_rs::prelude::*;
///
/// let x = Array::from_slice(&[1.0f32, 2.0], [2])?;
/// let ((loss, squares), gradient) = value_and_grad(
///     |x| {
///         let squares = x.square()?;
///         Ok((squares.sum(..)?, squares))
///     },
///     &x,
/// )?;
/// assert_eq!(loss.item::<f32>()?, 5.0);
/// assert_eq!(squares.to_vec::<f32>()?, [1.0, 4.0]);
/// assert_eq!(gradient.to_vec::<f32>()?, [2.0, 4.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn value_and_grad<X: Tree + Clone, Y: Tree>(
    function: impl FnOnce(&X) -> Result<Y>,
    input: &X,
) -> Result<(Y, X)> {
    let mut once = Once::new(function);
    let flat = &mut |arrays| once.call(&rebuild(input, arrays)?);
    let (outputs, gradients) = value_and_grad_flat(flat, &tree::leaves(input))?;
    Ok((once.finish(outputs)?, rebuild(input, gradients)?))
}

/// What `function` returns at `input`, and the product of `cotangent` with its Jacobian there.
///
/// `cotangent` has the form of the result, and the product has the form of `input`.
pub fn vjp<X: Tree + Clone, Y: Tree>(
    function: impl FnOnce(&X) -> Result<Y>,
    input: &X,
    cotangent: &Y,
) -> Result<(Y, X)> {
    let mut once = Once::new(function);
    let flat = &mut |arrays| once.call(&rebuild(input, arrays)?);
    let (outputs, products) = vjp_flat(flat, &tree::leaves(input), &tree::leaves(cotangent))?;
    Ok((once.finish(outputs)?, rebuild(input, products)?))
}

/// What `function` returns at `input`, and the product of its Jacobian there with `tangent`.
///
/// `tangent` has the form of `input`, and the product has the form of the result.
pub fn jvp<X: Tree + Clone, Y: Tree + Clone>(
    function: impl FnOnce(&X) -> Result<Y>,
    input: &X,
    tangent: &X,
) -> Result<(Y, Y)> {
    let mut once = Once::new(function);
    let flat = &mut |arrays| once.call(&rebuild(input, arrays)?);
    let (outputs, products) = jvp_flat(flat, &tree::leaves(input), &tree::leaves(tangent))?;
    let output = once.finish(outputs)?;
    let product = rebuild(&output, products)?;
    Ok((output, product))
}

type Pair = (Vec<Array>, Vec<Array>);

fn value_and_grad_flat(function: Flat<'_>, inputs: &[Array]) -> Result<Pair> {
    let mut traced = |inputs| {
        let mut outputs = function(inputs)?;
        let (value, auxiliary) = (outputs.split_first_mut())
            .ok_or_else(|| invalid!("grad: the function returned no array"))?;
        let is_real_scalar = value.ndim() == 0 && value.dtype().is_float();
        ensure!(
            is_real_scalar,
            "grad: the function returned {}, not a real scalar",
            value.summary()
        );
        for output in auxiliary {
            *output = output.stop_gradient()?;
        }
        Ok(outputs)
    };
    differentiate(&mut traced, inputs, &[Array::scalar(1.0f32)?], true)
}

pub(super) fn vjp_flat(function: Flat<'_>, inputs: &[Array], cotangents: &[Array]) -> Result<Pair> {
    let mut traced = |inputs| {
        let outputs = function(inputs)?;
        check_shapes("the cotangent", cotangents, &outputs)?;
        Ok(outputs)
    };
    differentiate(&mut traced, inputs, cotangents, true)
}

pub(super) fn jvp_flat(function: Flat<'_>, inputs: &[Array], tangents: &[Array]) -> Result<Pair> {
    check_shapes("the tangent", tangents, inputs)?;
    differentiate(function, inputs, tangents, false)
}

fn differentiate(
    function: Flat<'_>,
    inputs: &[Array],
    seeds: &[Array],
    reverse: bool,
) -> Result<Pair> {
    let (inputs, seeds) = (ArrayList::new(inputs)?, ArrayList::new(seeds)?);
    transform(|| {
        with_closure(function, |closure| {
            ffi::transforms::differentiate(closure, &inputs, &seeds, reverse)
        })
    })
}
