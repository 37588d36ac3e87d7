//! The array handle, and access to the memory behind it.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::{ptr, slice};

use mlx_sys as sys;

use super::bind::{Argument, Output, bind, handle};
use super::disposal;
use super::lock::lock;
use super::runtime::take_error;
use crate::dtype::Dtype;
use crate::error::{Error, ErrorKind, Result};

/// An n-dimensional array, or the recipe for one.
///
/// Operations are lazy: they return at once, and nothing is computed until a value is read or
/// [`eval`](crate::eval) is called. An array never changes, so cloning one only adds a reference.
///
/// ```
/// use mlx_rs::Array;
///
/// let a = Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
/// let [rows, columns] = a.dims()?;
/// assert_eq!((rows, columns), (2, 3));
/// assert_eq!(a.to_vec::<f32>()?[4], 5.0);
/// # Ok::<(), mlx_rs::Error>(())
/// ```
pub struct Array {
    handle: sys::mlx_array,
    shape: *const i32,
    size: usize,
    ndim: u32,
    dtype: Dtype,
    /// Whether training leaves this alone, when it is a leaf of a tree.
    pub(crate) frozen: bool,
}

// SAFETY: apart from cloning, the handle is used only under the lock, and the shape never changes.
unsafe impl Send for Array {}
// SAFETY: as above.
unsafe impl Sync for Array {}

impl Array {
    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[i32] {
        // SAFETY: MLX keeps `ndim` lengths at this non-null address while the handle lives.
        unsafe { slice::from_raw_parts(self.shape, self.ndim as usize) }
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The number of axes.
    #[inline]
    pub fn ndim(&self) -> usize {
        self.ndim as usize
    }

    /// The number of elements.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Takes ownership of an mlx-c handle.
    ///
    /// # Safety
    /// `handle` is a live array that nothing else frees or sets. Unless it is evaluated, it was
    /// built on a stream that any thread may use, from arguments that MLX can evaluate.
    pub unsafe fn from_raw(handle: sys::mlx_array) -> Result<Self> {
        let _guard = lock();
        // SAFETY: the lock is held, and the caller hands over the handle.
        unsafe { Self::adopt(handle) }
    }

    /// Gives up the mlx-c handle, which the caller must free.
    ///
    /// # Safety
    /// MLX is not thread-safe: no other thread may use this crate while the handle is passed to C.
    pub unsafe fn into_raw(self) -> sys::mlx_array {
        ManuallyDrop::new(self).handle
    }

    /// The dtype and shape, as error messages show them.
    pub(crate) fn summary(&self) -> String {
        format!("{}{:?}", self.dtype, self.shape())
    }

    /// The strides in elements, and whether they are row-major with no gaps. Evaluate first.
    pub(crate) fn layout(&self) -> Result<(Vec<i64>, bool)> {
        let _guard = lock();
        let layout = get_layout(self)?;
        // SAFETY: there is one stride for each axis, and nothing changes them under the lock.
        let strides = unsafe { slice::from_raw_parts(layout.strides, self.ndim()) };
        Ok((strides.to_vec(), layout.row_contiguous))
    }

    /// The array's own memory, if it is row-major with no gaps. Evaluate first.
    pub(crate) fn contiguous_bytes(&self) -> Result<Option<&[u8]>> {
        if self.size == 0 {
            return Ok(Some(&[]));
        }
        if !get_layout(self)?.row_contiguous {
            return Ok(None);
        }
        let data = get_data(self)?;
        // SAFETY: the finished array has this many bytes there. MLX overwrites or frees a buffer
        // only when no handle refers to it, and this one is borrowed.
        Ok(Some(unsafe { slice::from_raw_parts(data.0, self.size * self.dtype.size()) }))
    }

    /// A new array of zeros, which `fill` overwrites in row-major order. The lock is not held.
    pub(crate) fn from_fill(
        shape: &[i32],
        dtype: Dtype,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let write = |memory: &mut [MaybeUninit<u8>]| {
            memory.fill(MaybeUninit::new(0));
            // SAFETY: every byte has just been written.
            fill(unsafe { &mut *(ptr::from_mut(memory) as *mut [u8]) })
        };
        // SAFETY: `write` initializes all of the memory.
        unsafe { Self::from_uninit(shape, dtype, write) }
    }

    /// A new array with a copy of `bytes`, which must be exactly its size.
    pub(crate) fn from_copy(shape: &[i32], dtype: Dtype, bytes: &[u8]) -> Result<Self> {
        let write = |memory: &mut [MaybeUninit<u8>]| {
            assert_eq!(memory.len(), bytes.len());
            // SAFETY: the lengths are equal, and the new buffer overlaps nothing.
            unsafe {
                bytes.as_ptr().copy_to_nonoverlapping(memory.as_mut_ptr().cast(), bytes.len())
            };
            Ok(())
        };
        // SAFETY: `write` initializes all of the memory.
        unsafe { Self::from_uninit(shape, dtype, write) }
    }

    /// # Safety
    /// If `write` succeeds, it has initialized every byte.
    pub(super) unsafe fn from_uninit(
        shape: &[i32],
        dtype: Dtype,
        write: impl FnOnce(&mut [MaybeUninit<u8>]) -> Result<()>,
    ) -> Result<Self> {
        let guard = lock();
        let array = allocate(shape, dtype)?;
        let data = get_data(&array)?;
        drop(guard);
        write(match array.size * dtype.size() {
            0 => &mut [],
            // SAFETY: the buffer has this size, and nothing else refers to the array yet.
            bytes => unsafe { slice::from_raw_parts_mut(data.0.cast(), bytes) },
        })?;
        Ok(array)
    }
}

impl Output for Array {
    type Raw = sys::mlx_array;

    #[inline]
    unsafe fn adopt(handle: Self::Raw) -> Result<Self> {
        let mut header = sys::mlx_rs_array_header::default();
        // SAFETY: the lock is held and the handle is ours.
        unsafe {
            if sys::mlx_rs_array_describe(&mut header, handle) != 0 {
                sys::mlx_array_free(handle);
                return Err(take_error());
            }
        }
        let sys::mlx_rs_array_header { shape, size, ndim, dtype } = header;
        Ok(Self { handle, shape, size, ndim, dtype: Dtype::ALL[dtype as usize], frozen: false })
    }
}

impl Clone for Array {
    fn clone(&self) -> Self {
        let mut handle = sys::mlx_array::default();
        // SAFETY: the source is live and the target is empty. This only adds to an atomic count that
        // is above zero already, so it needs no lock.
        if unsafe { sys::mlx_array_set(&mut handle, self.handle) } != 0 {
            // Only the allocation of the handle itself can fail.
            std::alloc::handle_alloc_error(std::alloc::Layout::new::<[usize; 2]>());
        }
        Self { handle, ..*self }
    }
}

impl Drop for Array {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        unsafe {
            disposal::free(self.handle.ctx, |ctx| {
                sys::mlx_array_free(sys::mlx_array { ctx });
            });
        }
    }
}

impl Argument for &Array {
    type Raw = sys::mlx_array;
    type Keep = ();

    #[inline]
    fn lower(self) -> Result<(Self::Raw, ())> {
        Ok((self.handle, ()))
    }

    fn describe(self, arrays: &mut Vec<String>) {
        arrays.push(self.summary());
    }
}

impl Argument for Option<&Array> {
    type Raw = sys::mlx_array;
    type Keep = ();

    fn lower(self) -> Result<(Self::Raw, ())> {
        Ok((self.map(|array| array.handle).unwrap_or_default(), ()))
    }

    fn describe(self, arrays: &mut Vec<String>) {
        arrays.extend(self.map(Array::summary));
    }
}

handle! {
    /// Several arrays, as C takes them.
    ArrayList(mlx_vector_array), freed by mlx_vector_array_free, described by describe_list
}

impl ArrayList {
    pub(crate) fn new(arrays: impl IntoIterator<Item = impl AsRef<Array>>) -> Result<Self> {
        let mut list = Self::empty()?;
        arrays.into_iter().try_for_each(|array| list.push(array.as_ref()))?;
        Ok(list)
    }

    pub(crate) fn empty() -> Result<Self> {
        list_new()
    }

    pub(crate) fn push(&mut self, array: &Array) -> Result<()> {
        list_append(self, array)
    }

    pub(crate) fn to_vec(&self) -> Result<Vec<Array>> {
        let _guard = lock();
        (0..list_len(self)?).map(|index| list_get(self, index)).collect()
    }
}

fn describe_list(list: &ArrayList, arrays: &mut Vec<String>) {
    arrays.extend(list.to_vec().iter().flatten().map(Array::summary));
}

/// Several arrays, as a table's return type.
pub(crate) type Arrays = Vec<Array>;

pub(crate) fn exactly<const N: usize>(arrays: Arrays) -> Result<[Array; N]> {
    let miscount =
        |_| Error::new(ErrorKind::Backend, format_args!("MLX did not return {N} arrays"));
    arrays.try_into().map_err(miscount)
}

impl Output for Arrays {
    type Raw = sys::mlx_vector_array;

    unsafe fn adopt(raw: Self::Raw) -> Result<Self> {
        ArrayList(raw).to_vec()
    }
}

type Layout = sys::mlx_rs_array_layout;

impl Output for Layout {
    type Raw = Self;

    unsafe fn adopt(raw: Self) -> Result<Self> {
        Ok(raw)
    }
}

pub(crate) struct Address(pub(super) *mut u8);

impl Output for Address {
    type Raw = *mut std::ffi::c_void;

    unsafe fn adopt(raw: Self::Raw) -> Result<Self> {
        Ok(Self(raw.cast()))
    }
}

bind! { returning:
    fn list_new = mlx_vector_array_new() -> ArrayList;
    fn list_len = mlx_vector_array_size(list: &ArrayList) -> usize;
}

bind! { plain:
    fn list_append = mlx_vector_array_append_value(list: &ArrayList, array: &Array) -> ();
    fn list_get = mlx_vector_array_get(list: &ArrayList, index: usize) -> Array;
    fn allocate = mlx_rs_array_allocate(shape: &[i32], dtype: Dtype) -> Array;
    fn get_layout = mlx_rs_array_get_layout(array: &Array) -> Layout;
    fn get_data = mlx_rs_array_get_data(array: &Array) -> Address;
}
