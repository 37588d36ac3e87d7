//! The things that can be compared, and pairing up their tensors.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::{Activations, CompareOptions};
use crate::array::Array;
use crate::error::{Error, ErrorKind, Result, ensure, invalid};
use crate::io::text::{Few, natural_order, shown};
use crate::io::{Callback, Checkpoint, Format, TensorInfo};

/// The metadata that lists a file's tensors in the order in which they were computed.
pub(super) const ORDER_KEY: &str = "order";

/// One side of a comparison, or a reference to one:
///
/// - An [`Array`]. It is paired with the other side's only tensor, whatever that is called.
/// - Named arrays: [`Activations`], a `BTreeMap`, or an array, slice or `Vec` of `(name, Array)`,
///   such as [`tree::flatten`](crate::tree::flatten) gives.
/// - A [`Checkpoint`], or a path that [`Checkpoint::open`] takes.
pub trait Comparable: sealed::HasSide {}

mod sealed {
    pub trait HasSide {
        fn side(&self) -> crate::Result<Side>;
    }

    #[derive(Clone)]
    pub struct Side {
        pub(super) tensors: Vec<crate::io::TensorInfo>,
        /// The names in execution order, or none if that is not known.
        pub(super) order: Vec<String>,
        /// Whether this is a lone tensor whose name means nothing.
        pub(super) is_unnamed: bool,
    }
}

pub(super) use sealed::HasSide;
pub(super) use sealed::Side;

macro_rules! comparable {
    ($([$($generics:tt)*] $type:ty: |$value:ident| $side:expr;)+) => {$(
        impl<$($generics)*> Comparable for $type {}
        impl<$($generics)*> HasSide for $type {
            fn side(&self) -> Result<Side> {
                let $value = self;
                $side
            }
        }
    )+};
}

comparable! {
    [T: Comparable + ?Sized] &T: |inner| T::side(inner);
    [] Array: |array| Ok(Side { is_unnamed: true, ..Side::named([("array", array)]) });
    [N: AsRef<str>, A: AsRef<Array>] [(N, A)]: |pairs| Ok(Side::named(pairs.iter().map(|(n, a)| (n, a))));
    [N: AsRef<str>, A: AsRef<Array>, const LEN: usize] [(N, A); LEN]: |pairs| pairs[..].side();
    [N: AsRef<str>, A: AsRef<Array>] Vec<(N, A)>: |pairs| pairs[..].side();
    [N: AsRef<str>, A: AsRef<Array>] BTreeMap<N, A>: |map| Ok(Side::named(map).by_name());
    [] Activations: |activations| Ok(Side::named(activations.iter()).in_execution_order());
    [] Checkpoint: |checkpoint| Side::of_checkpoint(checkpoint);
    [] Path: |path| Checkpoint::open(path, ())?.side();
    [] PathBuf: |path| path.as_path().side();
    [] str: |path| Path::new(path).side();
    [] String: |path| Path::new(path).side();
}

impl Side {
    fn named(arrays: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<Array>)>) -> Self {
        let tensors = arrays.into_iter().map(|(name, array)| {
            TensorInfo::in_memory(name.as_ref().to_owned(), array.as_ref().clone())
        });
        Self { tensors: tensors.collect(), order: Vec::new(), is_unnamed: false }
    }

    fn by_name(mut self) -> Self {
        self.tensors.sort_by(|a, b| natural_order(a.name(), b.name()));
        self
    }

    fn in_execution_order(self) -> Self {
        Self { order: self.tensors.iter().map(|tensor| tensor.name.clone()).collect(), ..self }
    }

    fn of_checkpoint(checkpoint: &Checkpoint) -> Result<Self> {
        // Other tools may use the key for something else, which would not be a list.
        let listed = checkpoint.metadata().get(ORDER_KEY).map(ToString::to_string);
        let order = listed.filter(|text| text.starts_with("[\"")).map(|text| {
            serde_json::from_str(&text).map_err(|error| {
                let path = shown(checkpoint.path());
                let message = format!("{path}: its {ORDER_KEY:?} is not a list of names: {error}");
                Error::new(ErrorKind::InvalidFile, message)
            })
        });
        Ok(Self {
            tensors: checkpoint.tensors().to_vec(),
            order: order.transpose()?.unwrap_or_default(),
            is_unnamed: checkpoint.format() == Format::Npy,
        })
    }
}

/// An expected tensor, after the actual one if there is one.
type Pair = (Option<TensorInfo>, TensorInfo);

pub(super) struct Pairing {
    /// In the order of the report.
    pub pairs: Vec<Pair>,
    /// The names that only `actual` has.
    pub unchecked: Vec<String>,
    /// Whether a side knew the order of execution, which makes these activations and not weights.
    pub is_ordered: bool,
}

pub(super) fn pair_up(
    mut actual: Side,
    mut expected: Side,
    options: &CompareOptions<'_>,
) -> Result<Pairing> {
    if let Some(Callback(rename)) = &options.rename {
        let names = actual.tensors.iter_mut().map(|tensor| &mut tensor.name);
        names.chain(&mut actual.order).for_each(|name| *name = rename(name));
    }
    let offered: Vec<_> = expected.tensors.iter().map(|tensor| tensor.name.clone()).collect();
    if let Some(Callback(keep)) = &options.filter {
        actual.tensors.retain(|tensor| actual.is_unnamed || keep(tensor.name()));
        expected.tensors.retain(|tensor| expected.is_unnamed || keep(tensor.name()));
    }
    ensure!(!offered.is_empty(), "compare: the expected side has no tensors");
    ensure!(!expected.tensors.is_empty(), "compare: the filter keeps none of {}", Few(&offered));
    if let ([found], [wanted]) = (&mut actual.tensors[..], &mut expected.tensors[..]) {
        if actual.is_unnamed {
            found.name.clone_from(&wanted.name);
        } else if expected.is_unnamed {
            wanted.name.clone_from(&found.name);
        }
    }

    for (side, tensors) in [("actual", &actual.tensors), ("expected", &expected.tensors)] {
        let mut names = HashSet::new();
        if let Some(repeat) = tensors.iter().find(|tensor| !names.insert(tensor.name())) {
            return Err(invalid!("compare: the {side} side has two tensors {:?}", repeat.name()));
        }
    }

    // What the order leaves out, such as the input, comes last.
    let order = if expected.order.is_empty() { &actual.order } else { &expected.order };
    let is_ordered = !order.is_empty();
    let ranks: HashMap<_, _> = order.iter().map(String::as_str).zip(0..).collect();
    expected.tensors.sort_by_cached_key(|tensor| *ranks.get(tensor.name()).unwrap_or(&usize::MAX));

    let mut by_name: HashMap<_, _> = actual.tensors.iter().map(|t| (t.name(), t)).collect();
    let pair = |wanted: TensorInfo| (by_name.remove(wanted.name()).cloned(), wanted);
    let pairs = expected.tensors.into_iter().map(pair).collect();
    let unchecked = actual.tensors.iter().map(TensorInfo::name).filter(|n| by_name.contains_key(n));
    Ok(Pairing { pairs, unchecked: unchecked.map(String::from).collect(), is_ordered })
}
