//! The distinct elements of an array.

use crate::array::Array;
use crate::error::{Result, invalid};
use crate::ffi;
use crate::options::options;

options! {
    /// Options of [`Array::unique`].
    pub struct UniqueOptions<'a> {
        /// The length of the result, which is cut or padded to suit. Without it the array is
        /// evaluated at once to find the length, which `vmap` and `compile` do not allow.
        size: i32,
        /// The one element to pad with. The default is the smallest of the array.
        fill_value: &'a Array,
    }
}

/// What [`Array::unique`] finds. Each part is computed only if it is read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unique {
    /// The distinct elements, in ascending order.
    pub values: Array,
    /// Where each first occurs in the flattened array, as `Uint32`.
    pub indices: Array,
    /// In the shape of the array, where each element is among `values`, as `Uint32`. Those that
    /// a `size` cut off point to the last.
    pub inverse: Array,
    /// How often each occurs, as `Int32`. That is zero for padding.
    pub counts: Array,
}

impl Array {
    /// The distinct elements, with their positions and counts. Each NaN is distinct, as in PyTorch.
    ///
    /// ```
    /// use mlx_rs::prelude::*;
    ///
    /// let found = Array::from_slice(&[30, 10, 30], 3)?.unique(())?;
    /// assert_eq!(found.values.to_vec::<i32>()?, [10, 30]);
    /// assert_eq!(found.counts.to_vec::<i32>()?, [1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn unique<'a>(&self, options: impl Into<UniqueOptions<'a>>) -> Result<Unique> {
        let UniqueOptions { size, fill_value } = options.into();
        let with_size = |size| match <[_; 4]>::try_from(ffi::ops::unique(self, size, fill_value)?) {
            Ok([values, indices, inverse, counts]) => {
                Ok(Unique { values, indices, inverse, counts })
            }
            Err(parts) => Err(invalid!("unique: MLX gave {} arrays", parts.len())),
        };
        if let Some(size) = size {
            return with_size(size);
        }
        let padded = with_size(self.flatten(0, -1)?.shape()[0])?;
        let size: i32 = padded.counts.greater(0)?.sum(..)?.item()?;
        // Copies, so that the padded arrays can be freed.
        let cut = |part: &Array| part.get(..size)?.contiguous();
        let Unique { values, indices, inverse, counts } = padded;
        Ok(Unique {
            values: cut(&values)?,
            indices: cut(&indices)?,
            inverse,
            counts: cut(&counts)?,
        })
    }
}
