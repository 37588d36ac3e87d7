//! How numbers, options, dtypes and text cross into C and back.

use std::ffi::{CStr, CString, c_char};
use std::path::Path;

use mlx_sys as sys;

use super::bind::{Argument, Output, bind, handle};
use crate::dtype::Dtype;
use crate::error::{Result, invalid};

macro_rules! by_value {
    ($($rust:ty => $raw:ty: |$value:ident| $lowered:expr;)+) => {$(
        impl Argument for $rust {
            type Raw = $raw;
            type Keep = ();

            #[inline]
            fn lower(self) -> Result<($raw, ())> {
                let $value = self;
                Ok(($lowered, ()))
            }
        }
    )+};
}

macro_rules! unchanged {
    ($($type:ty),+) => {$(
        by_value!($type => $type: |value| value;);

        impl Output for $type {
            type Raw = $type;

            unsafe fn adopt(raw: $type) -> Result<Self> {
                Ok(raw)
            }
        }
    )+};
}

unchanged!(bool, i32, u32, u64, usize, f32, f64);

by_value! {
    Dtype => sys::mlx_dtype: |dtype| dtype as _;
    Option<i32> => sys::mlx_optional_int: |value| {
        sys::mlx_optional_int { value: value.unwrap_or_default(), has_value: value.is_some() }
    };
    Option<f32> => sys::mlx_optional_float: |value| {
        sys::mlx_optional_float { value: value.unwrap_or_default(), has_value: value.is_some() }
    };
    Option<Dtype> => sys::mlx_optional_dtype: |dtype| {
        sys::mlx_optional_dtype { value: dtype.map_or(0, |d| d as _), has_value: dtype.is_some() }
    };
}

const _: () = assert!(
    Dtype::Bfloat16 as u32 == sys::MLX_BFLOAT16 && Dtype::Complex64 as u32 == sys::MLX_COMPLEX64
);

impl Argument for &str {
    type Raw = *const c_char;
    type Keep = CString;

    fn lower(self) -> Result<(Self::Raw, CString)> {
        Path::new(self).lower()
    }
}

impl Argument for &Path {
    type Raw = *const c_char;
    type Keep = CString;

    fn lower(self) -> Result<(Self::Raw, CString)> {
        let text = CString::new(self.as_os_str().as_encoded_bytes())
            .map_err(|_| invalid!("{self:?} contains a NUL character"))?;
        Ok((text.as_ptr(), text))
    }
}

/// Text that C only lends, copied before the lock is released.
pub(crate) struct Lent(pub(crate) String);

impl Output for Lent {
    type Raw = *const c_char;

    unsafe fn adopt(raw: Self::Raw) -> Result<Self> {
        if raw.is_null() {
            return Err(super::runtime::take_error());
        }
        // SAFETY: a successful call leaves a C string, which nothing changes under the lock.
        Ok(Self(unsafe { CStr::from_ptr(raw) }.to_string_lossy().into_owned()))
    }
}

handle!(Text(mlx_string), freed by mlx_string_free);
handle!(TextList(mlx_vector_string), freed by mlx_vector_string_free);

impl Output for String {
    type Raw = sys::mlx_string;

    unsafe fn adopt(raw: Self::Raw) -> Result<Self> {
        Ok(text_data(&Text(raw))?.0)
    }
}

impl TextList {
    pub(crate) fn to_vec(&self) -> Result<Vec<String>> {
        (0..text_list_len(self)?).map(|index| Ok(text_list_get(self, index)?.0)).collect()
    }
}

bind! { returning:
    fn text_data = mlx_string_data(text: &Text) -> Lent;
    fn text_list_len = mlx_vector_string_size(list: &TextList) -> usize;
}

/// [`Lent`], for the functions that write a `char*`.
pub(crate) struct LentMut(String);

impl Output for LentMut {
    type Raw = *mut c_char;

    unsafe fn adopt(raw: Self::Raw) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        Ok(Self(unsafe { Lent::adopt(raw) }?.0))
    }
}

bind! { plain:
    fn text_list_get = mlx_vector_string_get(list: &TextList, index: usize) -> LentMut;
}
