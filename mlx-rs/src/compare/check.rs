//! Running a port against its reference.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::evidence::{self, Sides, wide};
use super::experiments::Experiments;
use super::judge::{judge, unexplained};
use super::layout::{Layouts, aligned};
use super::side::{HasSide, Pairing, Side, pair_up};
use super::taps::{Mark, Substitutes, record_with};
use super::trials::Layer;
use super::{Activations, Comparable, CompareOptions, Hint, Metrics, Report, rounding};
use crate::array::Array;
use crate::error::{Result, ensure, invalid};
use crate::io::TensorInfo;
use crate::probe::{self, Change, Setting};
use crate::stream::on_cpu;

/// Every experiment is tried on a suspect that none explains, so only this many such are examined.
const MAX_UNEXPLAINED: usize = 3;

/// [Records](super::record) `port`, [compares](super::compare) it with `reference`, and finds out by
/// experiment what is wrong with each suspect.
///
/// An experiment runs `port` again with one setting of the suspect's layer changed: an epsilon, an
/// activation, attention's mask or scale, RoPE, a position or a weight. If the layer then matches,
/// that is the [`Cause`](super::Cause). So `port` may be called a few hundred times, and must do the
/// same each time: make a cache inside it. Each call computes only the one layer, provided that the
/// port uses [`tapped`](super::tapped) and evaluates nothing itself. A right port is called once,
/// or twice to [isolate](CompareOptions::isolate) its layers.
///
/// ```
/// use mlx_rs::compare::{CompareOptions, check, tapped};
/// use mlx_rs::prelude::*;
///
/// let x = random::normal([8, 16], ())?;
/// let reference = [("mlp", nn::gelu(&x)?)];
///
/// let report = check(reference, CompareOptions::new().strict(true), || {
///     Ok(tapped("mlp", nn::gelu_approx(&x)?))
/// })?;
/// assert!(!report.passed());
/// let cause = report.first_suspect().unwrap().cause().unwrap();
/// assert_eq!(cause.to_string(), "activation: the port has gelu_approx, and gelu fits");
/// # Ok::<(), Error>(())
/// ```
pub fn check<'a, R>(
    reference: impl Comparable,
    options: impl Into<CompareOptions<'a>>,
    mut port: impl FnMut() -> Result<R>,
) -> Result<Report> {
    check_port(reference.side()?, &options.into(), &mut || port().map(drop))
}

type Port<'a> = &'a mut dyn FnMut() -> Result<()>;

fn check_port(reference: Side, options: &CompareOptions<'_>, port: Port<'_>) -> Result<Report> {
    options.check()?;
    let mut run = Run::of(port, Substitutes::default(), Vec::new())?;
    let mut pairing = pair_up(run.activations.side()?, reference.clone(), options)?;
    let mut substitutes = Substitutes::default();
    if options.isolate {
        substitutes = run.substitutes(&pairing, options)?;
        ensure!(
            !substitutes.is_empty(),
            "check: to isolate its layers, the port must go on with what `tapped` returns, under \
             a name and in a shape that the reference has"
        );
        run = Run::of(port, substitutes.clone(), Vec::new())?;
        pairing = pair_up(run.activations.side()?, reference, options)?;
    }
    let replaced: HashSet<_> = substitutes.keys().map(|name| options.renamed(name)).collect();

    // Running such a port again would give other values, or change its statistics.
    let is_training = run.settings.iter().any(|setting| matches!(setting, Setting::Training(_)));
    let mut isolated = None;
    let isolate = |port: Port<'_>| match options.isolate {
        true => Ok((substitutes.clone(), run.clone())),
        false => run.substitutes(&pairing, options).and_then(|substitutes| {
            Run::of(port, substitutes.clone(), Vec::new()).map(|run| (substitutes, run))
        }),
    };
    let mut report = judge(&pairing, options, &|name| replaced.contains(name), &mut |expected| {
        if isolated.is_none() && !is_training {
            isolated = Some(isolate(port)?);
        }
        isolated.as_ref().map_or(Ok(None), |(_, run)| run.error(expected, options))
    })?;
    if options.diagnose && is_training {
        blame_training(&mut report, &run, options);
    }
    if let Some((substitutes, run)) = isolated.filter(|_| options.diagnose) {
        experiment(&mut report, &pairing, options, (&substitutes, &run), port)?;
    }
    Ok(report)
}

/// Looks for the cause of each suspect, starting from a `run` that had the `substitutes`.
fn experiment(
    report: &mut Report,
    pairing: &Pairing,
    options: &CompareOptions<'_>,
    (substitutes, run): (&Substitutes, &Run),
    port: Port<'_>,
) -> Result<()> {
    let (mut experiments, mut unexplained_count) = (Experiments::default(), 0);
    for (position, name, sites) in run.layers(report, options) {
        if unexplained_count == MAX_UNEXPLAINED {
            break;
        }
        let Some(Sides { expected, .. }) = unexplained(report, pairing, position)? else {
            continue;
        };
        let output = |run: &Run| match run.activations.get(name) {
            Some(output) if output.shape() == expected.shape() => wide(output),
            _ => Err(invalid!("check: the port did not tap {name:?} in the same way twice")),
        };
        let (comparison, unchanged) = (&mut report.tensors[position], output(run)?);
        let layer = Layer {
            suspect: Sides { actual: unchanged.clone(), expected: expected.clone() },
            limit: comparison.rounding_limit(),
            settings: &run.settings,
            sites,
            weights: &options.weights,
            rerun: &mut |changes| match Run::of(port, substitutes.clone(), changes) {
                Ok(run) => output(&run),
                // A port that checks its own values may refuse a change, which then did not help.
                Err(_) => Ok(unchanged.clone()),
            },
        };
        if !experiments.explain(layer, comparison)? {
            unexplained_count += 1;
        }
    }
    Ok(())
}

fn blame_training(report: &mut Report, run: &Run, options: &CompareOptions<'_>) {
    for (position, _, sites) in run.layers(report, options) {
        for setting in &run.settings[sites] {
            if let Setting::Training(layer) = setting {
                let message =
                    format!("a {layer} is in training mode; call `nn::set_mode` with `Mode::Eval`");
                report.tensors[position].hint = Some(Hint::new("training_mode", message));
            }
        }
    }
}

/// One call of the port.
#[derive(Clone)]
struct Run {
    activations: Activations,
    marks: Vec<Mark>,
    settings: Vec<Setting>,
}

impl Run {
    fn of(port: Port<'_>, substitutes: Substitutes, changes: Vec<Change>) -> Result<Self> {
        let (recording, settings) = probe::observe(changes, || record_with(substitutes, port));
        let ((), activations, marks) = recording?;
        Ok(Self { activations, marks, settings })
    }

    /// The error of the tap that stands for `expected`, if it has that shape.
    fn error(&self, expected: &TensorInfo, options: &CompareOptions<'_>) -> Result<Option<f64>> {
        let mut taps = self.activations.iter();
        let tap = taps.find(|(name, _)| options.renamed(name) == expected.name());
        let Some((name, array)) = tap.filter(|(_, array)| array.shape() == expected.shape()) else {
            return Ok(None);
        };
        let actual = TensorInfo::in_memory(name.to_owned(), array.clone());
        Ok(Some(rounding::error(&Metrics::of(&actual, expected)?)))
    }

    /// The reference's value for each tap that can take one, in the port's layout and dtype.
    fn substitutes(&self, pairing: &Pairing, options: &CompareOptions<'_>) -> Result<Substitutes> {
        let taps = self.activations.iter().zip(&self.marks).filter(|(_, mark)| mark.returns_array);
        let taps: HashMap<_, _> = taps.map(|(tap, _)| (options.renamed(tap.0), tap)).collect();
        let (mut layouts, mut substitutes) = (Layouts::default(), HashMap::new());
        for (actual, expected) in &pairing.pairs {
            let Some(actual) = actual else { continue };
            let layout = match options.accept_layouts {
                true => layouts.find(actual, expected, options.tolerance(actual, expected))?,
                false => None,
            };
            let Some(&(name, own)) = taps.get(expected.name()) else { continue };
            let expected = aligned(actual, expected, layout.as_ref())?;
            if expected.shape() == own.shape() {
                let value: Array = on_cpu(|| evidence::load(&expected)?.astype(own.dtype()))?;
                substitutes.insert(name.to_owned(), value);
            }
        }
        Ok(substitutes.into())
    }

    /// For each suspect: its position in `report`, its tap's name, and its layer's settings, which
    /// are those since the last tap that the report has.
    fn layers(
        &self,
        report: &Report,
        options: &CompareOptions<'_>,
    ) -> Vec<(usize, &str, Range<usize>)> {
        let positions: HashMap<_, _> = report.tensors.iter().map(|t| t.name()).zip(0..).collect();
        let (mut sites, mut layers) = (0..0, Vec::new());
        for ((name, _), mark) in self.activations.iter().zip(&self.marks) {
            let Some(&position) = positions.get(&*options.renamed(name)) else { continue };
            // Several taps in a row, as of queries, keys and values, share the settings before them.
            if mark.settings_before > sites.end {
                sites = sites.end..mark.settings_before;
            }
            if report.tensors[position].is_suspect() {
                layers.push((position, name, sites.clone()));
            }
        }
        layers
    }
}
