//! Checking arrays against a reference, and finding the layer where a port goes wrong.
//!
//! A model marks its activations with [`tapped`] or [`tap`]. [`check`] runs it against a reference in
//! any format that [`io`](crate::io) reads, names the first layer that is wrong, and looks for the
//! cause. [`record`] only collects the activations, and [`compare`] or
//! [`assert_close!`](crate::assert_close) compares any two sets of tensors.
//!
//! ```
//! use mlx_rs::Array;
//! use mlx_rs::compare::{Cause, compare};
//!
//! let expected = Array::from_slice(&[1.0f32, -2.0, 3.0, 5.0], 4)?;
//! let actual = Array::from_slice(&[2.0f32, -4.0, 6.0, 10.0], 4)?;
//!
//! let report = compare(&actual, &expected, ())?;
//! let failure = report.first_divergence().unwrap();
//! assert_eq!(failure.metrics().unwrap().relative_l2(), 1.0);
//! assert!(matches!(failure.cause(), Some(Cause::Scaled { factor: 2.0, .. })));
//! # Ok::<(), mlx_rs::Error>(())
//! ```
//!
//! Everything is computed in `f64` on the host. Cosine similarity alone would pass `2x` against
//! `x`, so a tensor must meet both of these limits, which [`CompareOptions`] can change:
//!
//! | Stored types | Cosine | Relative L2 error |
//! |---|---|---|
//! | Both are floats of 32 bits or more | at least 0.9999 | at most 0.001 |
//! | Either is a float of 16 bits or fewer, or quantized | at least 0.999 | at most 0.05 |
//! | Either is an integer or a boolean | every value equal | |
//!
//! A NaN or an infinity must be matched by the same on the other side.
//!
//! A small mistake, such as a norm's epsilon, passes these limits. It still makes the error jump, so
//! the report names its tensor as a [suspect](Report::first_suspect), and
//! [`strict`](CompareOptions::strict) makes that a failure.

mod cause;
mod check;
mod diagnose;
mod display;
mod evidence;
mod experiments;
mod hint;
mod inputs;
mod judge;
mod layout;
mod map;
mod metrics;
mod options;
mod report;
mod rotary;
mod rounding;
mod side;
mod taps;
mod trials;

pub use cause::Cause;
pub use check::check;
pub use hint::Hint;
pub use layout::Layout;
pub use map::DifferenceMap;
pub use metrics::Metrics;
pub use options::{CompareOptions, Tolerance};
pub use report::{Comparison, Report};
pub use side::Comparable;
pub use taps::{Activations, is_recording, record, tap, tap_scope, tapped};

use crate::error::{Result, ensure};

/// Compares each tensor of `expected` with the one of the same name in `actual`.
///
/// A tensor that `actual` lacks, or has in another shape, fails. One that only `actual` has is
/// listed as [`unchecked`](Report::unchecked). An `Err` means that the comparison could not be
/// made, as when a file is damaged or there is nothing to compare.
///
/// The report is in execution order where a side knows it: [`Activations`] do, and so does a file
/// whose metadata has `order`, a JSON list of names. Otherwise it is in the order of `expected`.
///
/// Files are streamed. Only a pair of tensors that has failed or is a suspect is held, with the
/// activations just before it, to look for its [`Cause`].
pub fn compare<'a>(
    actual: impl Comparable,
    expected: impl Comparable,
    options: impl Into<CompareOptions<'a>>,
) -> Result<Report> {
    let (actual, expected, options) = (actual.side()?, expected.side()?, options.into());
    options.check()?;
    ensure!(!options.isolate, "compare: isolating layers runs the port, so it needs `check`");
    judge::judge(&side::pair_up(actual, expected, &options)?, &options, &|_| false, &mut |_| {
        Ok(None)
    })
}

/// Panics with the whole [`Report`] unless [`compare`] passes.
///
/// It takes the same arguments, and borrows the first two. The options may be left out. For a port's
/// activations, give it `CompareOptions::new().strict(true)`, so that a small mistake fails too.
///
/// ```
/// use mlx_rs::compare::CompareOptions;
/// use mlx_rs::{Array, assert_close};
///
/// let actual = Array::from_slice(&[1.0f32, 2.01], 2)?;
/// let expected = Array::from_slice(&[1.0f32, 2.0], 2)?;
/// assert_close!(actual, expected, CompareOptions::new().max_relative_l2(0.01));
/// # Ok::<(), mlx_rs::Error>(())
/// ```
#[macro_export]
macro_rules! assert_close {
    ($actual:expr, $expected:expr $(,)?) => {
        $crate::assert_close!($actual, $expected, ())
    };
    ($actual:expr, $expected:expr, $options:expr $(,)?) => {
        match $crate::compare::compare(&$actual, &$expected, $options) {
            ::core::result::Result::Ok(report) if report.passed() => {}
            ::core::result::Result::Ok(report) => ::core::panic!(
                "`{}` is not close to `{}`\n{report}",
                ::core::stringify!($actual),
                ::core::stringify!($expected),
                report = report,
            ),
            ::core::result::Result::Err(error) => ::core::panic!("cannot compare: {}", error),
        }
    };
}
