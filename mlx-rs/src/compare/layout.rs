//! Accepting the reference's values in another arrangement.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use super::diagnose::Mismatch;
use super::{Metrics, Tolerance, evidence};
use crate::error::Result;
use crate::io::TensorInfo;
use crate::stream::on_cpu;

/// Unrelated tensors are about 1.4 apart, so a layout that leaves less than this is no accident.
const RELATED: f64 = 0.5;

/// How an actual tensor is arranged, where that differs from the expected one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// The same order of values, in another shape.
    Reshaped,
    /// The axes in another order.
    #[non_exhaustive]
    Permuted {
        /// Transposing the actual tensor by these axes gives the expected one.
        axes: Vec<i32>,
    },
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reshaped => f.write_str("reshaped"),
            Self::Permuted { axes } => write!(f, "transposed by {axes:?}"),
        }
    }
}

/// `expected`, arranged as `actual` is.
pub(super) fn aligned<'a>(
    actual: &TensorInfo,
    expected: &'a TensorInfo,
    layout: Option<&Layout>,
) -> Result<Cow<'a, TensorInfo>> {
    let Some(layout) = layout else { return Ok(Cow::Borrowed(expected)) };
    let values = evidence::load(expected)?;
    let arranged = on_cpu(|| match layout {
        Layout::Reshaped => values.reshape(actual.shape()),
        Layout::Permuted { axes } => {
            let mut inverse: Vec<_> = (0..axes.len() as i32).collect();
            inverse.sort_by_key(|&position| axes[position as usize]);
            values.transpose(inverse)?.contiguous()
        }
    })?;
    Ok(Cow::Owned(TensorInfo::in_memory(expected.name.clone(), arranged)))
}

/// Finds the layouts of a port's tensors, in order.
#[derive(Default)]
pub(super) struct Layouts {
    /// The last order of axes that the values bore out, for each number of axes.
    usual: HashMap<usize, Vec<i32>>,
}

impl Layouts {
    /// The layout that brings `actual` closest to `expected`, unless that is its own.
    pub fn find(
        &mut self,
        actual: &TensorInfo,
        expected: &TensorInfo,
        tolerance: Tolerance,
    ) -> Result<Option<Layout>> {
        let is_same_shape = actual.shape() == expected.shape();
        if is_same_shape && tolerance.admits(&Metrics::of(actual, expected)?) {
            return Ok(None);
        }
        let Some(mismatch) = Mismatch::read(actual, expected, tolerance)? else { return Ok(None) };
        let orders = mismatch.permutations();
        let mut best = (mismatch.sampled_error(|position| mismatch.actual.at(position)), None);
        for axes in &orders {
            let error = mismatch.sampled_error(mismatch.actual.transposed(axes));
            if error < best.0 {
                best = (error, Some(axes));
            }
        }

        let (rank, (error, closest)) = (actual.shape().len(), best);
        // A wrong layer fails in any layout. The likeliest one still lets it be measured and
        // isolated: that of the tensors before it, or else channels last.
        let channels_last = || [0, rank as i32 - 1].into_iter().chain(1..rank as i32 - 1).collect();
        let usual = self.usual.get(&rank).cloned().or_else(|| (!is_same_shape).then(channels_last));
        let usual = usual.filter(|axes| orders.contains(axes));
        // The margin allows for the sampling.
        let is_confirmed = error <= 2.0 * tolerance.max_relative_l2();
        if !is_confirmed && (usual.is_some() || error >= RELATED) {
            return Ok(usual.map(|axes| Layout::Permuted { axes }));
        }
        let Some(axes) = closest else { return Ok((!is_same_shape).then_some(Layout::Reshaped)) };
        self.usual.insert(rank, axes.clone());
        Ok(Some(Layout::Permuted { axes: axes.clone() }))
    }
}
