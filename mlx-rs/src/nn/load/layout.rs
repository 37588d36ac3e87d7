//! The order of a stored tensor's axes: changing it as asked, and saying when another would fit.

use std::collections::{BTreeMap, BTreeSet};

use super::{LoadOptions, Tensors, can_replace};
use crate::error::Result;
use crate::io::text::Few;
use crate::nn::conv::{ConvLayout, Kernel};
use crate::nn::support::join;
use crate::{Array, Tree, tree};

/// What it takes to try a checkpoint's tensors in another layout.
pub(super) struct Layouts {
    /// The tensors that may have been rearranged, as they were given.
    stored: Tensors,
    /// Each convolution, with its tensor before `conv_layout` was applied.
    kernels: BTreeMap<String, (Kernel, Array)>,
}

impl Layouts {
    /// Applies `transpose` and `conv_layout` to `tensors`.
    pub(super) fn rearrange(
        model: &dyn Tree,
        tensors: &mut Tensors,
        options: &LoadOptions,
    ) -> Result<Self> {
        let (mut stored, mut kernels) = (Tensors::new(), BTreeMap::new());
        for (name, tensor) in tensors.iter_mut() {
            if tensor.ndim() >= 2 && is_transposed(name, options) {
                stored.insert(name.clone(), tensor.clone());
                *tensor = tensor.swapaxes(-1, -2)?.contiguous()?;
            }
        }
        tree::for_each_node(model, |layer, kernel: &Kernel| {
            let name = join(layer, "weight");
            let Some(tensor) = tensors.get_mut(&name) else { return };
            stored.entry(name.clone()).or_insert_with(|| tensor.clone());
            kernels.insert(name, (kernel.clone(), tensor.clone()));
            // A tensor that cannot be converted is left to be reported as misshapen.
            if let Ok(converted) = kernel.import(tensor, options.conv_layout) {
                *tensor = converted;
            }
        });
        Ok(Self { stored, kernels })
    }

    /// A tensor's dtype and shape as given, and as rearranged if that differs.
    pub(super) fn describe(&self, name: &str, tensor: &Array) -> String {
        match self.stored.get(name).filter(|stored| stored.shape() != tensor.shape()) {
            Some(stored) => format!("{}, rearranged to {:?}", stored.summary(), tensor.shape()),
            None => tensor.summary(),
        }
    }

    /// The changes of options that would make misshapen tensors fit, and spoil none that does.
    pub(super) fn hints(
        &self,
        parameters: &Tensors,
        tensors: &Tensors,
        options: &LoadOptions,
    ) -> Vec<String> {
        let pairs = parameters.iter().filter_map(|(name, parameter)| {
            Some(Pair { name, tensor: tensors.get(name)?, parameter })
        });
        let (kernels, others): (Vec<_>, Vec<_>) =
            pairs.partition(|pair| self.kernels.contains_key(pair.name));
        let mut hints = Vec::from_iter(self.conv_hint(&kernels, options.conv_layout));
        hints.extend(transpose_hints(&others, parameters, options));
        hints
    }

    fn conv_hint(&self, pairs: &[Pair<'_>], layout: ConvLayout) -> Option<String> {
        let other = match layout {
            ConvLayout::Mlx => ConvLayout::PyTorch,
            ConvLayout::PyTorch => ConvLayout::Mlx,
        };
        let mut mended = Vec::new();
        for pair in pairs {
            let (kernel, tensor) = &self.kernels[pair.name];
            let would_fit =
                kernel.import(tensor, other).is_ok_and(|t| can_replace(&t, pair.parameter));
            match (pair.fits(), would_fit) {
                (true, false) => return None,
                (false, true) => mended.push(pair.name),
                _ => {}
            }
        }
        let option = format!("nn::LoadOptions::new().conv_layout(ConvLayout::{other:?})");
        (!mended.is_empty()).then(|| format!("hint: {} would fit with {option}", Few(&mended)))
    }
}

/// A parameter and its tensor, as rearranged.
struct Pair<'a> {
    name: &'a str,
    tensor: &'a Array,
    parameter: &'a Array,
}

impl Pair<'_> {
    fn fits(&self) -> bool {
        can_replace(self.tensor, self.parameter)
    }

    /// Integers are left out, because transposing packed codes would scramble them.
    fn fits_transposed(&self) -> bool {
        !self.tensor.dtype().is_integer()
            && self.tensor.ndim() >= 2
            && self.tensor.swapaxes(-1, -2).is_ok_and(|t| can_replace(&t, self.parameter))
    }
}

fn transpose_hints(pairs: &[Pair<'_>], parameters: &Tensors, options: &LoadOptions) -> Vec<String> {
    let (mut wanted, mut unwanted, mut square) = (Vec::new(), Vec::new(), Vec::new());
    for pair in pairs.iter().filter(|pair| pair.fits_transposed()) {
        match (pair.fits(), is_transposed(pair.name, options)) {
            (false, false) => wanted.push(pair.name),
            (false, true) => unwanted.push(pair.name),
            (true, false) => square.push(pair.name),
            (true, true) => {}
        }
    }
    let mut hints = Vec::new();
    if !unwanted.is_empty() {
        hints.push(format!("hint: {} would fit without the transpose option", Few(&unwanted)));
    }
    if wanted.is_empty() {
        return hints;
    }
    let calls =
        patterns(&wanted, parameters).into_iter().map(|path| format!(".transpose({path:?})"));
    let (names, calls) = (Few(&wanted), String::from_iter(calls));
    hints.push(format!("hint: {names} would fit transposed, with nn::LoadOptions::new(){calls}"));
    if !square.is_empty() {
        let square = Vec::from_iter(patterns(&square, parameters));
        hints.push(format!(
            "hint: a square matrix fits both ways, so check whether to transpose {} too",
            Few(&square)
        ));
    }
    hints
}

/// A problem for each path given to `transpose` that names no matrix. Were it passed over, a
/// misspelling would load a square matrix the wrong way round.
pub(super) fn unused_transposes(parameters: &Tensors, options: &LoadOptions) -> Vec<String> {
    let is_used = |pattern: &str| {
        parameters.iter().any(|(name, array)| array.ndim() >= 2 && matches(pattern, name))
    };
    let unused = options.transposed.iter().filter(|pattern| !is_used(pattern));
    unused.map(|pattern| format!("not a matrix of the model: transpose({pattern:?})")).collect()
}

fn is_transposed(name: &str, options: &LoadOptions) -> bool {
    options.transposed.iter().any(|pattern| matches(pattern, name))
}

fn matches(pattern: &str, name: &str) -> bool {
    let mut steps = name.split('.');
    let is_next = |wanted| {
        steps.next().is_some_and(|step| step == wanted || wanted == "*" && is_number(step))
    };
    pattern.split('.').all(is_next) && steps.next().is_none()
}

fn is_number(step: &str) -> bool {
    step.parse::<usize>().is_ok()
}

/// Patterns that match the sorted `names` and no other parameter.
fn patterns(names: &[&str], parameters: &Tensors) -> BTreeSet<String> {
    let starred = |name: &str| {
        Vec::from_iter(name.split('.').map(|step| if is_number(step) { "*" } else { step }))
            .join(".")
    };
    let others = parameters.keys().filter(|name| names.binary_search(&name.as_str()).is_err());
    let too_wide: BTreeSet<_> = others.map(|name| starred(name)).collect();
    let pattern = |&name: &&str| {
        Some(starred(name)).filter(|wide| !too_wide.contains(wide)).unwrap_or_else(|| name.into())
    };
    names.iter().map(pattern).collect()
}
