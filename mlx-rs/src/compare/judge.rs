//! From pairs of tensors to a report.

use super::evidence::{CAUSE_GAIN, Findings, Sides};
use super::layout::{Layouts, aligned};
use super::rounding::{self, Rounding};
use super::side::Pairing;
use super::{Cause, CompareOptions, Comparison, DifferenceMap, Metrics, Report};
use super::{diagnose, hint, inputs};
use crate::error::Result;
use crate::io::{Meter, TensorInfo};
use crate::stream::on_cpu;

/// How many tensors on each side of a suspect may be its input, or be mixed up with it.
const NEIGHBOURS: usize = 6;

/// `is_replaced` says whether the port went on with the reference's value of a tensor, and
/// `isolated_error` measures an expected tensor against its layer's output on right inputs.
pub(super) fn judge(
    pairing: &Pairing,
    options: &CompareOptions<'_>,
    is_replaced: &dyn Fn(&str) -> bool,
    isolated_error: &mut dyn FnMut(&TensorInfo) -> Result<Option<f64>>,
) -> Result<Report> {
    let total = pairing.pairs.iter().map(|(_, expected)| expected.nbytes()).sum();
    let mut meter = Meter::start(options.progress.clone(), total);
    let (mut layouts, mut rounding) = (Layouts::default(), Rounding::default());
    let mut report = Report { tensors: Vec::new(), unchecked: pairing.unchecked.clone() };
    for (actual, expected) in &pairing.pairs {
        let tolerance = options.tolerance(actual.as_ref().unwrap_or(expected), expected);
        let mut comparison = Comparison::new(actual.as_ref(), expected, tolerance);
        comparison.is_strict = options.strict;
        if let Some(actual) = actual {
            if options.accept_layouts {
                comparison.layout = layouts.find(actual, expected, tolerance)?;
            }
            let arranged = aligned(actual, expected, comparison.layout())?;
            if actual.shape() == arranged.shape() {
                comparison.metrics = Some(Metrics::of(actual, &arranged)?);
            }
            comparison.judgement =
                rounding.judge([actual, expected], comparison.metrics(), || {
                    isolated_error(&arranged)
                })?;
            if options.diagnose {
                comparison.cause = diagnose_alone(&comparison, actual, &arranged)?;
            }
        }
        if is_replaced(expected.name()) {
            rounding.restart();
        }
        report.tensors.push(comparison);
        meter.advance(expected.nbytes());
    }

    if options.diagnose && pairing.is_ordered {
        for position in 0..report.tensors.len() {
            on_cpu(|| diagnose_in_context(&mut report, pairing, position))?;
        }
    }
    for position in report.worst(options.difference_maps) {
        if let (Some(actual), expected) = &pairing.pairs[position] {
            let comparison = &mut report.tensors[position];
            let largest = comparison.metrics().map_or(0.0, Metrics::max_abs_diff);
            let expected = aligned(actual, expected, comparison.layout())?;
            comparison.map = Some(DifferenceMap::of(actual, &expected, largest)?);
        }
    }
    Ok(report)
}

fn diagnose_alone(
    comparison: &Comparison,
    actual: &TensorInfo,
    expected: &TensorInfo,
) -> Result<Option<Cause>> {
    let error = comparison.metrics().map_or(f64::INFINITY, rounding::error);
    let max_left = comparison.rounding_limit().max(error / 100.0).min(error / CAUSE_GAIN);
    let tolerance = match (comparison.is_within_tolerance(), comparison.is_suspect()) {
        (true, false) => return Ok(None),
        (true, true) => comparison.tolerance().at_most(max_left),
        (false, _) => comparison.tolerance(),
    };
    diagnose::diagnose(actual, expected, tolerance, max_left)
}

/// Looks for the cause of a suspect in the activations around it, and failing that for a hint.
fn diagnose_in_context(report: &mut Report, pairing: &Pairing, position: usize) -> Result<()> {
    let Some(suspect) = unexplained(report, pairing, position)? else { return Ok(()) };
    let comparison = &report.tensors[position];
    let error = comparison.metrics().map_or(0.0, Metrics::relative_l2);
    let limit = comparison.rounding_limit();
    let mut findings = Findings::new(error, limit);

    let earlier = (position.saturating_sub(NEIGHBOURS)..position).rev();
    let later = (position + 1..report.tensors.len()).take(NEIGHBOURS);
    for other in earlier.chain(later) {
        let neighbour = &report.tensors[other];
        if findings.is_settled() || neighbour.actual_shape() != comparison.actual_shape() {
            continue;
        }
        let Some(sides) = sides(report, pairing, other)? else { continue };
        if other < position {
            inputs::try_as_input(&sides, &suspect, limit, &mut findings)?;
        }
        inputs::try_as_namesake(neighbour.name(), &sides, &suspect, &mut findings)?;
    }

    let comparison = &mut report.tensors[position];
    if findings.conclude(comparison) || comparison.cause.is_some() {
        return Ok(());
    }
    let mut patterns = Findings::new(error, limit);
    inputs::try_patterns(&suspect, &mut patterns)?;
    patterns.conclude(comparison);
    // A pattern that fits only in part says less than which rows are wrong.
    let partial = comparison.hint.take();
    comparison.hint = hint::from_rows(&suspect, limit)?.or(partial).or(hint::from_size(error));
    Ok(())
}

/// The tensor at `position`, if it is a suspect whose cause is still to be found.
pub(super) fn unexplained(
    report: &Report,
    pairing: &Pairing,
    position: usize,
) -> Result<Option<Sides>> {
    let comparison = &report.tensors[position];
    let is_open = comparison.cause().is_none_or(Cause::is_symptom);
    if comparison.is_suspect() && is_open { sides(report, pairing, position) } else { Ok(None) }
}

fn sides(report: &Report, pairing: &Pairing, position: usize) -> Result<Option<Sides>> {
    let comparison = &report.tensors[position];
    match &pairing.pairs[position] {
        (Some(actual), expected) if comparison.problem().is_none() => {
            Sides::read(actual, &*aligned(actual, expected, comparison.layout())?)
        }
        _ => Ok(None),
    }
}
