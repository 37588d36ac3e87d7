//! Making arrays from host data, and reading them back.

mod display;
pub(crate) mod shape;

pub(crate) use shape::{Dims, element_count, normalize_axis};
pub use shape::{IntoShape, ShapeLength};

use crate::dtype::{Dtype, Element};
use crate::error::{Error, ErrorKind, Result, ensure, invalid};
pub use crate::ffi::array::Array;
use crate::ffi::{self, ArrayList};
use crate::stream::on_cpu;

impl Array {
    /// Copies `data`, in row-major order, into an array of the given shape.
    pub fn from_slice<T: Element>(data: &[T], shape: impl IntoShape) -> Result<Self> {
        let shape = shape.into_dims()?;
        let (count, found) = (element_count(&shape)?, data.len());
        ensure!(
            count == found,
            "from_slice: the shape {shape:?} needs {count} values, not {found}"
        );
        Self::from_copy(&shape, T::DTYPE, bytemuck::cast_slice(data))
    }

    /// An array with no axes that holds `value`.
    pub fn scalar<T: Element>(value: T) -> Result<Self> {
        Self::from_copy(&[], T::DTYPE, bytemuck::bytes_of(&value))
    }

    /// Copies little-endian elements, in row-major order, into an array of the given shape.
    pub fn from_bytes(bytes: &[u8], shape: impl IntoShape, dtype: Dtype) -> Result<Self> {
        let shape = shape.into_dims()?;
        let (needed, found) = (element_count(&shape)?.saturating_mul(dtype.size()), bytes.len());
        ensure!(needed == found, "from_bytes: {dtype}{shape:?} needs {needed} bytes, not {found}");
        if dtype != Dtype::Bool {
            return Self::from_copy(&shape, dtype, bytes);
        }
        Self::from_fill(&shape, dtype, |flags| {
            flags.iter_mut().zip(bytes).for_each(|(flag, &byte)| *flag = u8::from(byte != 0));
            Ok(())
        })
    }

    /// The shape, checked to have `N` axes: `let [batch, length, _] = x.dims()?`.
    pub fn dims<const N: usize>(&self) -> Result<[i32; N]> {
        self.shape().try_into().map_err(|_| invalid!("expected {N} axes in {}", self.summary()))
    }

    /// The length of one axis. A negative `axis` counts from the end.
    pub fn dim(&self, axis: i32) -> Result<i32> {
        self.axis_length("dim", axis)
    }

    /// `axis` counted from the start. If there is none, the error names `operation` and this array.
    #[inline]
    pub(crate) fn check_axis(&self, operation: &str, axis: i32) -> Result<usize> {
        self.checking(operation, || normalize_axis(axis, self.ndim()))
    }

    /// [`check_axis`](Self::check_axis) for each of `axes`.
    #[inline]
    pub(crate) fn check_axes(&self, operation: &str, axes: &[i32]) -> Result<()> {
        axes.iter().try_for_each(|&axis| self.check_axis(operation, axis).map(drop))
    }

    /// [`dim`](Self::dim) for an axis that the caller of `operation` chose.
    pub(crate) fn axis_length(&self, operation: &str, axis: i32) -> Result<i32> {
        Ok(self.shape()[self.check_axis(operation, axis)?])
    }

    /// Runs the checks of `operation`, and names it and this array in their error.
    pub(crate) fn checking<R>(
        &self,
        operation: &str,
        checks: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        checks().map_err(|error| error.context(format_args!("{operation} of {}", self.summary())))
    }

    /// The bytes that the elements would fill with no gaps or repeats.
    pub fn nbytes(&self) -> usize {
        self.size() * self.dtype().size()
    }

    /// The step in memory along each axis, in elements. It is zero on a broadcast axis and negative
    /// on a reversed one. This evaluates the array, because only then does MLX choose a layout.
    pub fn strides(&self) -> Result<Vec<i64>> {
        self.eval()?;
        Ok(self.layout()?.0)
    }

    /// Computes the array now, if that has not been done. [`eval`](crate::eval) takes several.
    pub fn eval(&self) -> Result<()> {
        ffi::event::evaluate(&ArrayList::new([self])?)
    }

    /// Evaluates the array and copies out its elements in row-major order, whatever its strides.
    ///
    /// `T` must be the array's own type; nothing is converted.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.require::<T>("to_vec")?;
        self.with_bytes(|bytes| {
            let mut values = reserve(self.size())?;
            match bytemuck::checked::try_cast_slice(bytes) {
                Ok(elements) => values.extend_from_slice(elements),
                Err(_) => values.extend(bytes.chunks_exact(size_of::<T>()).map(T::read)),
            }
            Ok(values)
        })
    }

    /// Evaluates the array and copies out its little-endian elements in row-major order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.with_bytes(|bytes| {
            let mut copy = reserve(bytes.len())?;
            copy.extend_from_slice(bytes);
            Ok(copy)
        })
    }

    /// Evaluates an array of one element, which must be a `T`, and returns that element.
    pub fn item<T: Element>(&self) -> Result<T> {
        self.require::<T>("item")?;
        ensure!(self.size() == 1, "item: {} does not have exactly one element", self.summary());
        self.with_bytes(|bytes| Ok(T::read(bytes)))
    }

    /// Evaluates the array and borrows its elements without a copy.
    ///
    /// It is an error if they are not laid out as a Rust slice, as in a transposed or broadcast
    /// view. [`to_vec`](Self::to_vec) reads any layout.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.require::<T>("as_slice")?;
        self.eval()?;
        let unfit = |why| invalid!("as_slice: {} {why}; use to_vec", self.summary());
        match self.contiguous_bytes()? {
            None => Err(unfit("is not contiguous in row-major order")),
            Some([]) => Ok(&[]),
            Some(bytes) => bytemuck::checked::try_cast_slice(bytes)
                .map_err(|_| unfit("is a view of bytes that are misaligned or not of its type")),
        }
    }

    /// Evaluates the array and lends its row-major bytes, which may be misaligned. Only a view
    /// that is not contiguous is copied. The lock is not held.
    pub(crate) fn with_bytes<R>(&self, read: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        self.eval()?;
        if let Some(bytes) = self.contiguous_bytes()? {
            return read(bytes);
        }
        let packed = on_cpu(|| ffi::ops::contiguous(self, false))?;
        packed.eval()?;
        let unpacked = || Error::new(ErrorKind::Backend, "MLX did not make a contiguous copy");
        read(packed.contiguous_bytes()?.ok_or_else(unpacked)?)
    }

    fn require<T: Element>(&self, function: &str) -> Result<()> {
        let (wanted, found) = (T::DTYPE, self.dtype());
        ensure!(wanted == found, "{function}: asked for {wanted} from {found}; use astype first");
        Ok(())
    }
}

impl AsRef<Array> for Array {
    fn as_ref(&self) -> &Array {
        self
    }
}

fn reserve<T>(count: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(count).map_err(|error| Error::new(ErrorKind::OutOfMemory, error))?;
    Ok(values)
}
