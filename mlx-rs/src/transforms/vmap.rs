//! Mapping a function over an axis, as one batched computation.

use super::leaks;
use super::trace::{Flat, Once, rebuild, transform, with_closure};
use crate::array::Array;
use crate::error::{Result, ensure, invalid};
use crate::ffi::{self, ArrayList};
use crate::options::options;
use crate::tree::{self, Tree};

options! {
    /// Which axes [`vmap`] maps. By default it is the first of every input and output.
    pub struct VmapOptions {
        in_axes(manual): Vec<Option<i32>> = vec![Some(0)],
        out_axes(manual): Vec<i32> = vec![0],
    }
}

impl VmapOptions {
    /// The axis to map of each input array in order, or one axis for all. An array with `None` is
    /// passed whole to every call.
    pub fn in_axes(mut self, axes: impl IntoIterator<Item = impl Into<Option<i32>>>) -> Self {
        self.in_axes = axes.into_iter().map(Into::into).collect();
        self
    }

    /// Where the mapped axis goes in each output array in order, or one place for all.
    pub fn out_axes(mut self, axes: impl IntoIterator<Item = i32>) -> Self {
        self.out_axes = axes.into_iter().collect();
        self
    }
}

/// Applies `function` to each slice of `input` along an axis, and stacks the results.
///
/// `function` runs once. A random draw in it without a mapped key is the same for every slice.
///
/// ```
/// use mlx_rs::prelude::*;
/// use mlx_rs::transforms::VmapOptions;
///
/// let columns = Array::from_slice(&[1, 2, 3, 4], [2, 2])?;
/// let weights = Array::from_slice(&[10, 1], [2])?;
/// let options = VmapOptions::new().in_axes([Some(1), None]);
/// let dots = vmap(|(column, weights)| (column * weights)?.sum(..), &(columns, weights), options)?;
/// assert_eq!(dots.to_vec::<i32>()?, [13, 24]);
/// # Ok::<(), Error>(())
/// ```
pub fn vmap<X: Tree + Clone, Y: Tree>(
    function: impl FnOnce(&X) -> Result<Y>,
    input: &X,
    options: impl Into<VmapOptions>,
) -> Result<Y> {
    leaks::watching(|| {
        let mut once = Once::new(function);
        let flat = &mut |arrays| once.call(&rebuild(input, arrays)?);
        let outputs = vmap_flat(flat, &tree::leaves(input), &options.into())?;
        once.finish(outputs)
    })
}

fn vmap_flat(function: Flat<'_>, inputs: &[Array], options: &VmapOptions) -> Result<Vec<Array>> {
    let (inputs, mapped): (Vec<_>, Vec<_>) =
        with_axes("in_axes", &options.in_axes, inputs, |input, axis| match axis {
            Some(axis) => Ok((move_axis("vmap's in_axes", input, axis, 0)?, true)),
            None => Ok((input.clone(), false)),
        })?;
    let outputs = map_first_axis(function, &inputs, &mapped)?;
    with_axes("out_axes", &options.out_axes, &outputs, |output, axis| {
        move_axis("vmap's out_axes", output, 0, axis)
    })
}

/// Maps over the first axis of each input that is `mapped`, and gives every output that axis.
pub(super) fn map_first_axis(
    function: Flat<'_>,
    inputs: &[Array],
    mapped: &[bool],
) -> Result<Vec<Array>> {
    let batches = inputs.iter().zip(mapped).filter(|&(_, &mapped)| mapped);
    let mut lengths = batches.map(|(input, _)| input.shape()[0]);
    let batch = lengths.next().ok_or_else(|| invalid!("vmap: no input array is mapped"))?;
    if let Some(other) = lengths.find(|&length| length != batch) {
        return Err(invalid!("vmap: the mapped axes differ in length: {batch} and {other}"));
    }
    // MLX's batching rules divide by the length.
    ensure!(batch > 0, "vmap: the mapped axis is empty");
    let axes: Vec<_> = mapped.iter().map(|&mapped| if mapped { 0 } else { -1 }).collect();
    let inputs = ArrayList::new(inputs)?;
    let map = |closure: &_| ffi::transforms::vmap(closure, &inputs, &axes);
    leaks::watching(|| transform(|| with_closure(function, map)))
}

fn move_axis(name: &str, array: &Array, from: i32, to: i32) -> Result<Array> {
    let stays = array.check_axis(name, from)? == array.check_axis(name, to)?;
    if stays { Ok(array.clone()) } else { array.moveaxis(from, to) }
}

/// Applies `apply` to each of `arrays` and its axis.
fn with_axes<A: Copy, T, All: FromIterator<T>>(
    name: &str,
    axes: &[A],
    arrays: &[Array],
    apply: impl Fn(&Array, A) -> Result<T>,
) -> Result<All> {
    let (given, needed) = (axes.len(), arrays.len());
    ensure!(given == 1 || given == needed, "vmap: {given} {name} were given for {needed} arrays");
    arrays.iter().zip(axes.iter().cycle()).map(|(array, &axis)| apply(array, axis)).collect()
}
