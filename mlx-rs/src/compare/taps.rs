//! Collecting a model's intermediate results by name.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::Display;
use std::path::Path;
use std::rc::Rc;

use super::side::ORDER_KEY;
use crate::array::Array;
use crate::error::Result;
use crate::io::{self, Metadata, SaveOptions, TensorInfo};
use crate::probe;

thread_local! {
    static LISTENING: Cell<bool> = const { Cell::new(false) };
    static RECORDING: RefCell<Recording> = RefCell::default();
}

/// What [`tapped`] returns in place of its array, by the tap's full name.
pub(super) type Substitutes = Rc<HashMap<String, Array>>;

/// What is known of one tap besides its array.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    /// Whether it was [`tapped`], and so can take a substitute.
    pub returns_array: bool,
    /// How many settings had been [probed](probe) before it.
    pub settings_before: usize,
}

#[derive(Default)]
struct Recording {
    activations: Activations,
    /// One for each activation.
    marks: Vec<Mark>,
    substitutes: Substitutes,
    /// The names of the enclosing scopes, each followed by a dot.
    prefix: String,
}

/// Offers an array to [`record`] under a name.
///
/// If this thread is not recording, it reads one flag and returns: the name is not even formatted.
/// So taps can stay in a finished model.
///
/// ```
/// use mlx_rs::Array;
/// use mlx_rs::compare::{record, tap, tap_scope};
///
/// let x = Array::scalar(1.0f32)?;
/// let ((), activations) = record(|| {
///     tap("embed", &x);
///     for layer in 0..2 {
///         tap_scope(format_args!("layers.{layer}"), || tap("mlp", &x));
///     }
///     Ok(())
/// })?;
/// let names: Vec<_> = activations.iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["embed", "layers.0.mlp", "layers.1.mlp"]);
/// # Ok::<(), mlx_rs::Error>(())
/// ```
#[inline]
pub fn tap(name: impl Display, array: &Array) {
    if LISTENING.get() {
        keep(name.to_string(), array.clone(), false);
    }
}

/// [`tap`], returning the array for the model to go on with.
///
/// When [`check`](super::check) [isolates](super::CompareOptions::isolate) the layers, it returns
/// the reference's value instead, so that the next layer starts from a right input.
#[inline]
#[must_use = "the model should go on with the returned array; `tap` only records"]
pub fn tapped(name: impl Display, array: Array) -> Array {
    if LISTENING.get() { keep(name.to_string(), array, true) } else { array }
}

#[cold]
fn keep(name: String, array: Array, returns_array: bool) -> Array {
    RECORDING.with_borrow_mut(|Recording { activations, marks, substitutes, prefix }| {
        activations.push(format!("{prefix}{name}"), array.clone());
        marks.push(Mark { returns_array, settings_before: probe::count() });
        let substitute = activations.arrays.last().and_then(|(name, _)| substitutes.get(name));
        substitute.filter(|value| value.shape() == array.shape()).cloned().unwrap_or(array)
    })
}

#[doc(hidden)]
pub fn is_recording() -> bool {
    LISTENING.get()
}

/// Runs `body` with `name` and a dot before the name of each [`tap`] in it, so that a layer need
/// not know where it is in the model.
#[inline]
pub fn tap_scope<R>(name: impl Display, body: impl FnOnce() -> R) -> R {
    struct Leave(usize);

    impl Drop for Leave {
        fn drop(&mut self) {
            RECORDING.with_borrow_mut(|recording| recording.prefix.truncate(self.0));
        }
    }

    let _leave = LISTENING.get().then(|| {
        let name = format!("{name}.");
        RECORDING.with_borrow_mut(|Recording { prefix, .. }| {
            prefix.push_str(&name);
            Leave(prefix.len() - name.len())
        })
    });
    body()
}

/// Runs `body`, and returns its result with every array that it gave to [`tap`] or [`tapped`] on
/// this thread.
///
/// Record a model that is not compiled: the arrays inside a compiled function have no values.
pub fn record<R>(body: impl FnOnce() -> Result<R>) -> Result<(R, Activations)> {
    record_with(Substitutes::default(), body).map(|(result, activations, _)| (result, activations))
}

pub(super) fn record_with<R>(
    substitutes: Substitutes,
    body: impl FnOnce() -> Result<R>,
) -> Result<(R, Activations, Vec<Mark>)> {
    struct Restore(bool, Recording);

    impl Drop for Restore {
        fn drop(&mut self) {
            LISTENING.set(self.0);
            RECORDING.set(std::mem::take(&mut self.1));
        }
    }

    let recording = Recording { substitutes, ..Recording::default() };
    let _restore = Restore(LISTENING.replace(true), RECORDING.replace(recording));
    let result = body()?;
    let Recording { activations, marks, .. } = RECORDING.take();
    Ok((result, activations, marks))
}

/// Named arrays in the order in which they were computed.
#[derive(Clone, Debug, Default)]
pub struct Activations {
    arrays: Vec<(String, Array)>,
    /// Where each name is, and how often it has been given.
    names: HashMap<String, (usize, usize)>,
}

impl Activations {
    /// No arrays.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an array at the end. A name that is given again becomes `name#2`, then `name#3`.
    pub fn push(&mut self, name: impl Into<String>, array: Array) {
        let mut name = name.into();
        while let Some((_, uses)) = self.names.get_mut(&name) {
            *uses += 1;
            name = format!("{name}#{uses}");
        }
        self.names.insert(name.clone(), (self.arrays.len(), 1));
        self.arrays.push((name, array));
    }

    /// The array with this name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.names.get(name).map(|&(position, _)| &self.arrays[position].1)
    }

    /// Each name and array, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Array)> {
        self.arrays.iter().map(|(name, array)| (name.as_str(), array))
    }

    /// The number of arrays.
    pub fn len(&self) -> usize {
        self.arrays.len()
    }

    /// Whether there are no arrays.
    pub fn is_empty(&self) -> bool {
        self.arrays.is_empty()
    }

    /// Writes the arrays and their order, as [`io::save_weights`] does.
    pub fn save<'a>(
        &self,
        path: impl AsRef<Path>,
        options: impl Into<SaveOptions<'a>>,
    ) -> Result<()> {
        let order: Vec<_> = self.iter().map(|(name, _)| name).collect();
        let metadata = Metadata::from([(ORDER_KEY.to_owned(), order.into())]);
        let tensors = self.arrays.iter().cloned();
        let tensors: Vec<_> =
            tensors.map(|(name, array)| TensorInfo::in_memory(name, array)).collect();
        io::save(path.as_ref(), &tensors, metadata, options.into()).map(drop)
    }
}
