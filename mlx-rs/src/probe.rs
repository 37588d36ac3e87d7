//! The settings that ports get wrong, as the operations receive them.
//!
//! [`compare::check`](crate::compare::check) lists the settings that a port uses, and runs it again
//! with some of them replaced. At any other time, each function here reads one flag and returns its
//! argument.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::mem;

use crate::array::Array;
use crate::error::Result;
use crate::ops::curve::Curve;
use crate::{ffi, ops};

thread_local! {
    static IS_OBSERVING: Cell<bool> = const { Cell::new(false) };
    static OBSERVATION: RefCell<Observation> = RefCell::default();
}

/// One setting of one call.
#[derive(Clone, Debug)]
pub(crate) enum Setting {
    Number(Knob, f32),
    Activation(Curve),
    Mask(Masking),
    RopeOffset(i32),
    RopeIsTraditional(bool),
    /// The indices into an embedding.
    Rows(Array),
    Weight(Array),
    /// The name of a layer that is in training mode.
    Training(&'static str),
}

/// What a number is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Knob {
    Epsilon,
    AttentionScale {
        head_dim: i32,
    },
    /// A factor on the input of a softmax, which is where attention written by hand can be reached.
    ScoreFactor,
    RopeBase,
}

/// Which keys each query attends to. A replacement spells a causal mask out as an array.
#[derive(Clone, Debug)]
pub(crate) struct Masking {
    pub array: Option<Array>,
    pub is_causal: bool,
    pub queries: i32,
    pub keys: i32,
}

/// A setting, and the number of the one that it replaces, counted from the start of the run.
pub(crate) type Change = (usize, Setting);

#[derive(Default)]
struct Observation {
    seen: Vec<Setting>,
    changes: Vec<Change>,
}

/// Runs `body` with `changes`, and returns the settings that it asked for, in order.
pub(crate) fn observe<R>(changes: Vec<Change>, body: impl FnOnce() -> R) -> (R, Vec<Setting>) {
    struct Restore(bool, Observation);

    impl Drop for Restore {
        fn drop(&mut self) {
            IS_OBSERVING.set(self.0);
            OBSERVATION.set(mem::take(&mut self.1));
        }
    }

    let observation = Observation { seen: Vec::new(), changes };
    let _restore = Restore(IS_OBSERVING.replace(true), OBSERVATION.replace(observation));
    (body(), OBSERVATION.take().seen)
}

/// How many settings the run has asked for so far.
pub(crate) fn count() -> usize {
    OBSERVATION.with_borrow(|observation| observation.seen.len())
}

#[inline]
pub(crate) fn number(knob: Knob, value: f32) -> f32 {
    match replacement(|| Setting::Number(knob, value)) {
        Some(Setting::Number(other, replaced)) if other == knob => replaced,
        _ => value,
    }
}

#[inline]
pub(crate) fn activation(curve: Curve) -> Curve {
    match replacement(|| Setting::Activation(curve)) {
        Some(Setting::Activation(replaced)) => replaced,
        _ => curve,
    }
}

/// The mask to use instead, if there is one.
#[inline]
pub(crate) fn mask(own: impl FnOnce() -> Masking) -> Option<Masking> {
    match replacement(|| Setting::Mask(own())) {
        Some(Setting::Mask(replaced)) => Some(replaced),
        _ => None,
    }
}

/// The input of a softmax, which counts as attention's scores if it is a stack of matrices.
#[inline]
pub(crate) fn scores<'a>(scores: &'a Array, axes: &[i32]) -> Result<Cow<'a, Array>> {
    let mut scores = Cow::Borrowed(scores);
    let &[_, .., queries, keys] = scores.shape() else { return Ok(scores) };
    if axes != [scores.ndim() as i32 - 1] {
        return Ok(scores);
    }
    let factor = number(Knob::ScoreFactor, 1.0);
    if factor != 1.0 {
        scores = Cow::Owned((&*scores * factor)?);
    }
    let tried = mask(|| Masking { array: None, is_causal: false, queries, keys });
    if let Some(Masking { array: Some(is_visible), .. }) = tried {
        scores = Cow::Owned(ops::select(&is_visible, &*scores, f32::NEG_INFINITY)?);
    }
    Ok(scores)
}

#[inline]
pub(crate) fn rope_offset(offset: i32) -> i32 {
    match replacement(|| Setting::RopeOffset(offset)) {
        Some(Setting::RopeOffset(replaced)) => replaced,
        _ => offset,
    }
}

#[inline]
pub(crate) fn rope_is_traditional(is_traditional: bool) -> bool {
    match replacement(|| Setting::RopeIsTraditional(is_traditional)) {
        Some(Setting::RopeIsTraditional(replaced)) => replaced,
        _ => is_traditional,
    }
}

#[inline]
pub(crate) fn rows(ids: &Array) -> Cow<'_, Array> {
    match replacement(|| Setting::Rows(ids.clone())) {
        Some(Setting::Rows(replaced)) if replaced.shape() == ids.shape() => Cow::Owned(replaced),
        _ => Cow::Borrowed(ids),
    }
}

#[inline]
pub(crate) fn weight(weight: &Array) -> Cow<'_, Array> {
    match replacement(|| Setting::Weight(weight.clone())) {
        Some(Setting::Weight(replaced)) if replaced.shape() == weight.shape() => {
            Cow::Owned(replaced)
        }
        _ => Cow::Borrowed(weight),
    }
}

/// The right side of a product, which counts as a weight if it is a matrix.
#[inline]
pub(crate) fn factor(factor: &Array) -> Cow<'_, Array> {
    if factor.ndim() == 2 { weight(factor) } else { Cow::Borrowed(factor) }
}

#[inline]
pub(crate) fn training(layer: &'static str) {
    replacement(|| Setting::Training(layer));
}

#[inline]
fn replacement(setting: impl FnOnce() -> Setting) -> Option<Setting> {
    // A compiled function would keep a changed setting for good.
    if IS_OBSERVING.get() && !ffi::tracing::is_tracing() { note(setting()) } else { None }
}

#[cold]
fn note(setting: Setting) -> Option<Setting> {
    OBSERVATION.with_borrow_mut(|Observation { seen, changes }| {
        let change = changes.iter().find(|(site, _)| *site == seen.len());
        seen.push(setting);
        change.map(|(_, replaced)| replaced.clone())
    })
}
