//! The macro that turns a table of C signatures into Rust functions.

use super::runtime::take_error;
use crate::error::{Error, Result};

/// A value that can be passed to C.
pub(crate) trait Argument: Copy {
    type Raw;
    /// What must stay alive during the call.
    type Keep;

    fn lower(self) -> Result<(Self::Raw, Self::Keep)>;

    /// Adds the arrays in this argument to an error message.
    fn describe(self, _arrays: &mut Vec<String>) {}
}

/// A value that C writes through a pointer, or returns.
pub(crate) trait Output: Sized {
    /// It starts as zeros: overwriting a live handle would leak what it held.
    type Raw: Default;

    /// # Safety
    /// The lock is held, and `raw` came from a successful call and has no other owner.
    unsafe fn adopt(raw: Self::Raw) -> Result<Self>;
}

#[cold]
pub(super) fn failure(function: &str, describe: &dyn Fn(&mut Vec<String>)) -> Error {
    let error = take_error();
    if let Some(from_callback) = super::closure::resume_failure() {
        return from_callback;
    }
    let mut arrays = Vec::new();
    describe(&mut arrays);
    if arrays.len() > 6 {
        let more = format!("{} more", arrays.len() - 5);
        arrays.splice(5.., [more]);
    }
    let name = function.trim_end_matches("_axis").trim_end_matches("_axes");
    let name = if name.ends_with("along") { function } else { name }.trim_start_matches("r#");
    if arrays.is_empty() {
        error.context(name)
    } else {
        error.context(format_args!("{name} of {}", arrays.join(", ")))
    }
}

/// Defines `fn name(arguments) -> Result<Return>` for each row `fn name = c_name(arguments) -> Return;`.
///
/// The table starts with the shape of its C functions:
/// - `on_stream:` is `int f(out*..., arguments..., stream)`, and runs on the current stream;
/// - `plain:` is `int f(out*..., arguments...)`;
/// - `returning:` is `out f(arguments...)`, where an empty handle means failure.
///
/// `Return` is `()`, one [`Output`] or a pair of them, each a single token. An argument is an
/// [`Argument`], or `&[i32]`, `&[i64]`, `&[u64]` or `Option<&[i32]>` for a pointer and a length.
macro_rules! bind {
    ($form:ident: $(fn $name:ident = $c:ident($($arguments:tt)*) -> $ret:tt;)+) => {
        $($crate::ffi::bind::bind!(@next [$form $name $c $ret] [] [] [] $($arguments)*,);)+
    };

    (@next $row:tt [$($typed:tt)*] [$($raw:tt)*] $named:tt $arg:ident: &[$item:ty], $($rest:tt)*) => {
        $crate::ffi::bind::bind!(@next $row [$($typed)* $arg: &[$item],]
            [$($raw)* $arg.as_ptr(), $arg.len(),] $named $($rest)*);
    };
    (@next $row:tt [$($typed:tt)*] [$($raw:tt)*] $named:tt
        $arg:ident: Option<&[i32]>, $($rest:tt)*) => {
        $crate::ffi::bind::bind!(@next $row [$($typed)* $arg: Option<&[i32]>,]
            [$($raw)* $arg.map_or(std::ptr::null(), <[i32]>::as_ptr), $arg.map_or(0, <[i32]>::len),]
            $named $($rest)*);
    };
    (@next $row:tt [$($typed:tt)*] [$($raw:tt)*] [$($named:tt)*] $arg:ident: $type:ty, $($rest:tt)*) => {
        $crate::ffi::bind::bind!(@next $row [$($typed)* $arg: $type,]
            [$($raw)* $crate::ffi::bind::Argument::lower($arg)?.0,] [$($named)* $arg] $($rest)*);
    };
    (@next [$form:ident $name:ident $c:ident $ret:tt] [$($typed:tt)*] $raw:tt [$($named:ident)*] $(,)?) => {
        #[allow(clippy::too_many_arguments)]
        #[inline]
        pub(crate) fn $name($($typed)*) -> $crate::Result<$ret> {
            let _guard = $crate::ffi::lock();
            let _fail = || $crate::ffi::bind::failure(stringify!($name), &|_arrays| {
                $($crate::ffi::bind::Argument::describe($named, _arrays);)*
            });
            // SAFETY: the lock is held, the arguments live to the end of the call, and the outputs
            // start empty and are adopted only after a success.
            unsafe { $crate::ffi::bind::bind!(@$form _guard _fail $c $ret $raw) }
        }
    };

    (@on_stream $guard:ident $fail:ident $c:ident $ret:tt [$($raw:tt)*]) => {
        $crate::ffi::bind::bind!(@plain $guard $fail $c $ret
            [$($raw)* $crate::ffi::context::current_raw(&$guard)?,])
    };
    (@plain $guard:ident $fail:ident $c:ident () [$($raw:tt)*]) => {
        if mlx_sys::$c($($raw)*) == 0 { Ok(()) } else { Err($fail()) }
    };
    (@plain $guard:ident $fail:ident $c:ident ($first:ty, $second:ty) [$($raw:tt)*]) => {{
        let (mut first, mut second) = Default::default();
        if mlx_sys::$c(&mut first, &mut second, $($raw)*) != 0 {
            return Err($fail());
        }
        let first = <$first as $crate::ffi::bind::Output>::adopt(first);
        let second = <$second as $crate::ffi::bind::Output>::adopt(second);
        Ok((first?, second?))
    }};
    (@plain $guard:ident $fail:ident $c:ident $ret:tt [$($raw:tt)*]) => {{
        let mut out = Default::default();
        if mlx_sys::$c(&mut out, $($raw)*) != 0 {
            return Err($fail());
        }
        <$ret as $crate::ffi::bind::Output>::adopt(out)
    }};
    (@returning $guard:ident $fail:ident $c:ident $ret:tt [$($raw:tt)*]) => {{
        let out = mlx_sys::$c($($raw)*);
        <$ret as $crate::ffi::bind::Output>::adopt(out)
    }};
}

/// Defines the owner of an mlx-c handle: an [`Output`], and an [`Argument`] by reference.
macro_rules! handle {
    ($(#[$doc:meta])* $name:ident($raw:ident), freed by $free:ident $(, described by $describe:path)?) => {
        $(#[$doc])*
        pub(crate) struct $name(pub(in crate::ffi) mlx_sys::$raw);

        // SAFETY: the object behind the handle is touched only under the lock.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: this is the handle's only owner.
                unsafe {
                    $crate::ffi::disposal::free(self.0.ctx, |ctx| {
                        mlx_sys::$free(mlx_sys::$raw { ctx });
                    });
                }
            }
        }

        impl $crate::ffi::bind::Output for $name {
            type Raw = mlx_sys::$raw;

            unsafe fn adopt(raw: Self::Raw) -> $crate::Result<Self> {
                if raw.ctx.is_null() { Err($crate::ffi::runtime::take_error()) } else { Ok(Self(raw)) }
            }
        }

        impl $crate::ffi::bind::Argument for &$name {
            type Raw = mlx_sys::$raw;
            type Keep = ();

            fn lower(self) -> $crate::Result<(Self::Raw, ())> {
                Ok((self.0, ()))
            }

            $(fn describe(self, arrays: &mut Vec<String>) {
                $describe(self, arrays);
            })?
        }

        impl $crate::ffi::bind::Argument for Option<&$name> {
            type Raw = mlx_sys::$raw;
            type Keep = ();

            fn lower(self) -> $crate::Result<(Self::Raw, ())> {
                Ok((self.map(|handle| handle.0).unwrap_or_default(), ()))
            }
        }
    };
}

pub(super) use {bind, handle};
