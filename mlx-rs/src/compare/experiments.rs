//! The changes that are tried on a suspect's layer.

use std::ptr;

use super::hint::right_along;
use super::inputs::EPSILONS;
use super::rotary::{BASES, SHIFTS};
use super::trials::{Layer, Trials};
use super::{Cause, Comparison, Hint};
use crate::array::Array;
use crate::dtype::Dtype;
use crate::error::Result;
use crate::io::text::printable;
use crate::ops::curve::Curve;
use crate::ops::{self, EyeOptions};
use crate::probe::{Change, Knob, Masking, Setting};
use crate::stream::on_cpu;

/// In a layer with many calls of one kind, only the last few are also changed one at a time.
const MAX_SINGLE_SITES: usize = 4;
/// How many of a layer's weights are examined, counted from its end.
const MAX_WEIGHTS: usize = 16;
/// With how many of the nearest weights of its shape a weight is swapped.
const MAX_SWAPS: usize = 4;

type Experiment = fn(&mut Trials<'_>) -> Result<()>;

/// Every experiment, with the one that last succeeded first: a mistake is often in every layer.
pub(super) struct Experiments(Vec<Experiment>);

impl Default for Experiments {
    fn default() -> Self {
        Self(vec![masks, activations, rotations, positions, numbers, weights])
    }
}

impl Experiments {
    /// Gives `comparison` a cause or a hint. Returns whether a change of `layer` helped.
    pub fn explain(&mut self, layer: Layer<'_>, comparison: &mut Comparison) -> Result<bool> {
        let mut trials = Trials::new(layer)?;
        for position in 0..self.0.len() {
            self.0[position](&mut trials)?;
            if trials.findings.is_settled() {
                self.0[..=position].rotate_right(1);
                break;
            }
        }
        let Trials { layer, findings, .. } = trials;
        if findings.conclude(comparison) {
            return Ok(true);
        }
        if let Some(hint) = by_elimination(&layer, comparison.hint.as_ref())? {
            comparison.hint = Some(hint);
        }
        Ok(false)
    }
}

/// The settings of `layer` that `pick` takes, with their numbers.
fn sites<'a, T>(layer: &Layer<'a>, pick: impl Fn(&'a Setting) -> Option<T>) -> Vec<(usize, T)> {
    let settings = layer.settings;
    layer.sites.clone().filter_map(|site| Some((site, pick(&settings[site])?))).collect()
}

/// The sets of sites to change together: all that share a value, and then each alone.
fn groups<T: Clone + PartialEq>(sites: Vec<(usize, T)>) -> Vec<(Vec<usize>, T)> {
    let mut groups: Vec<(Vec<usize>, T)> = Vec::new();
    for (site, value) in sites {
        match groups.iter_mut().find(|(_, other)| *other == value) {
            Some((members, _)) => members.push(site),
            None => groups.push((vec![site], value)),
        }
    }
    let several = groups.iter().filter(|(members, _)| members.len() > 1);
    let singles = several.flat_map(|(members, value)| {
        members.iter().rev().take(MAX_SINGLE_SITES).map(|&site| (vec![site], value.clone()))
    });
    let singles: Vec<_> = singles.collect();
    groups.extend(singles);
    groups
}

fn at_each(sites: &[usize], setting: &Setting) -> Vec<Change> {
    sites.iter().map(|&site| (site, setting.clone())).collect()
}

fn activations(trials: &mut Trials<'_>) -> Result<()> {
    let found =
        sites(&trials.layer, |s| if let Setting::Activation(c) = s { Some(*c) } else { None });
    for (sites, own) in groups(found) {
        for curve in Curve::ALL.into_iter().filter(|&curve| curve != own) {
            let cause = Cause::Activation { actual: own.name(), expected: curve.name() };
            trials.attempt(at_each(&sites, &Setting::Activation(curve)), cause)?;
        }
    }
    Ok(())
}

fn numbers(trials: &mut Trials<'_>) -> Result<()> {
    let found = sites(&trials.layer, |setting| match *setting {
        Setting::Number(knob, value) => Some((knob, f64::from(value))),
        _ => None,
    });
    for (sites, (knob, actual)) in groups(found) {
        let number = (&sites[..], knob, actual);
        match knob {
            Knob::Epsilon => {
                trials.fit(number, &EPSILONS[..4], |expected| Cause::Epsilon { actual, expected })
            }
            Knob::RopeBase => {
                trials.fit(number, &BASES[..4], |expected| Cause::RotaryBase { actual, expected })
            }
            Knob::AttentionScale { head_dim } => {
                let usual = f64::from(head_dim).sqrt().recip();
                trials.fit(number, &[usual, 1.0, usual * usual, 2.0 * actual, 0.5 * actual], |s| {
                    Cause::AttentionScale { factor: s / actual, scale: Some(s) }
                })
            }
            Knob::ScoreFactor => trials.fit(number, &[0.125, 0.25, 0.5, 2.0, 8.0], |factor| {
                Cause::AttentionScale { factor, scale: None }
            }),
        }?;
    }
    Ok(())
}

fn maskings<'a>(layer: &Layer<'a>) -> Vec<(usize, &'a Masking)> {
    sites(layer, |setting| if let Setting::Mask(masking) = setting { Some(masking) } else { None })
}

fn masks(trials: &mut Trials<'_>) -> Result<()> {
    let found = maskings(&trials.layer);
    if found.is_empty() || trials.layer.suspect.actual.ndim() < 2 {
        return Ok(());
    }
    // A window hides nothing from as many positions as it is wide.
    let are_right = on_cpu(|| right_along(&trials.layer.suspect, -2, trials.layer.limit))?;
    let window = are_right.iter().position(|&is_right| !is_right).unwrap_or(0) as i32;

    let alike = |m: &Masking| (m.array.as_ref().map(Array::dtype), m.is_causal, m.queries, m.keys);
    let kinds = found.iter().map(|&(site, masking)| (site, alike(masking))).collect();
    for (sites, (_, is_causal, queries, keys)) in groups(kinds) {
        let Some(&(_, own)) = found.iter().find(|(site, _)| *site == sites[0]) else { continue };
        let up_to = |ahead: i32| {
            let diagonal = EyeOptions::new().columns(keys).k(keys - queries + ahead);
            ops::tri(queries, diagonal.dtype(Dtype::Bool))
        };
        let mut guesses = Vec::new();
        if !is_causal {
            guesses.push(("a causal mask".to_owned(), Some(up_to(0)?)));
        }
        if is_causal || own.array.is_some() {
            guesses.push(("having none".to_owned(), None));
        }
        if (1..keys).contains(&window) {
            let band = (up_to(0)? & up_to(-window)?.logical_not())?;
            guesses.push((format!("a sliding window of {window}"), Some(band)));
        }
        if let Some(flags) = own.array.as_ref().filter(|array| array.dtype() == Dtype::Bool) {
            guesses.push(("the opposite of the port's".to_owned(), Some(flags.logical_not()?)));
            if let Ok(both) = flags & up_to(0) {
                guesses.push(("the port's together with a causal one".to_owned(), Some(both)));
            }
        }
        for (expected, array) in guesses {
            let setting = Setting::Mask(Masking { array, is_causal: false, queries, keys });
            trials.attempt(at_each(&sites, &setting), Cause::Mask { expected })?;
        }
    }
    Ok(())
}

fn rotations(trials: &mut Trials<'_>) -> Result<()> {
    let found = sites(&trials.layer, |setting| match *setting {
        Setting::RopeIsTraditional(own) => Some(own),
        _ => None,
    });
    for (sites, own) in groups(found) {
        let changes = at_each(&sites, &Setting::RopeIsTraditional(!own));
        trials.attempt(changes, Cause::RotaryTraditional { expected: !own })?;
    }
    Ok(())
}

fn positions(trials: &mut Trials<'_>) -> Result<()> {
    let found =
        sites(&trials.layer, |s| if let Setting::RopeOffset(o) = s { Some(*o) } else { None });
    let cached = maskings(&trials.layer).last().map_or(0, |(_, mask)| mask.keys - mask.queries);
    for (sites, own) in groups(found) {
        let near = SHIFTS.map(|shift| own.saturating_add(shift));
        let mut offsets = vec![cached];
        offsets.extend(near.into_iter().filter(|&offset| offset != cached));
        for offset in offsets.into_iter().filter(|&offset| offset != own) {
            let cause = Cause::PositionOffset { shift: offset.saturating_sub(own) };
            trials.attempt(at_each(&sites, &Setting::RopeOffset(offset)), cause)?;
        }
    }

    let lookups =
        sites(&trials.layer, |s| if let Setting::Rows(ids) = s { Some(ids) } else { None });
    for (site, ids) in lookups.into_iter().rev().take(MAX_SINGLE_SITES) {
        let ids = ids.astype(Dtype::Int32)?;
        // Positions count up, and tokens do not.
        if ids.ndim() > 0 && ids.size() > 1 && ids.diff(1, -1)?.equal(1)?.all(..)?.item()? {
            for shift in SHIFTS {
                let change = (site, Setting::Rows((&ids + shift)?));
                trials.attempt(vec![change], Cause::PositionOffset { shift })?;
            }
        }
    }
    Ok(())
}

fn as_weight(setting: &Setting) -> Option<&Array> {
    if let Setting::Weight(weight) = setting { Some(weight) } else { None }
}

fn own_weights<'a>(layer: &Layer<'a>) -> Vec<(usize, &'a Array)> {
    let all = sites(layer, as_weight);
    all[all.len().saturating_sub(MAX_WEIGHTS)..].to_vec()
}

/// The port's other weights of the same shape, the nearest first.
fn rivals<'a>(layer: &Layer<'a>, site: usize, weight: &Array) -> Vec<(usize, &'a Array)> {
    let all = layer.settings.iter().enumerate().filter_map(|(n, s)| Some((n, as_weight(s)?)));
    let alike = all.filter(|(_, other)| other.shape() == weight.shape() && !is_same(other, weight));
    let mut rivals: Vec<_> = alike.collect();
    rivals.sort_by_key(|(other, _)| other.abs_diff(site));
    rivals
}

/// Whether two arrays are clones, which share one description of their shape.
fn is_same(a: &Array, b: &Array) -> bool {
    a.ndim() > 0 && ptr::eq(a.shape(), b.shape())
}

fn describe(layer: &Layer<'_>, site: usize, weight: &Array) -> String {
    if let Some((path, _)) = layer.weights.iter().find(|(_, known)| is_same(known, weight)) {
        return path.clone();
    }
    let earlier = |from: usize| layer.settings[from..site].iter().filter_map(as_weight).count();
    match layer.sites.contains(&site) {
        true => {
            format!("the layer's weight {} ({})", earlier(layer.sites.start) + 1, weight.summary())
        }
        false => format!("the model's weight {} ({})", earlier(0) + 1, weight.summary()),
    }
}

fn weights(trials: &mut Trials<'_>) -> Result<()> {
    let found = own_weights(&trials.layer);
    for &(site, own) in &found {
        let weight = describe(&trials.layer, site, own);
        let transposed = match *own.shape() {
            [rows, columns] if rows == columns => Some(own.t()?),
            [_, height, width, _] if height == width && width > 1 => Some(own.swapaxes(1, 2)?),
            _ => None,
        };
        if let Some(transposed) = transposed {
            let cause = Cause::TransposedWeight { weight: weight.clone() };
            trials.attempt(vec![(site, Setting::Weight(transposed))], cause)?;
        }
        if own.ndim() >= 3 {
            let reversed = own.flip(Vec::from_iter(1..own.ndim() as i32 - 1))?;
            let cause = Cause::WrongWeight { weight: weight.clone(), remedy: "reversed".into() };
            trials.attempt(vec![(site, Setting::Weight(reversed))], cause)?;
        }
        for (other_site, other) in rivals(&trials.layer, site, own).into_iter().take(MAX_SWAPS) {
            if (trials.layer.sites.start..site).contains(&other_site) {
                continue;
            }
            let remedy = format!("swapped with {}", describe(&trials.layer, other_site, other));
            let mut changes = vec![(site, Setting::Weight(other.clone()))];
            if trials.layer.sites.contains(&other_site) {
                changes.push((other_site, Setting::Weight(own.clone())));
            }
            trials.attempt(changes, Cause::WrongWeight { weight: weight.clone(), remedy })?;
        }
    }

    // Some checkpoints store a norm's weight less one.
    let gains = found.iter().filter(|(_, weight)| weight.ndim() == 1);
    for (sites, ()) in groups(gains.map(|&(site, _)| (site, ())).collect()) {
        let members = || found.iter().filter(|(site, _)| sites.contains(site));
        let names: Vec<_> = members().map(|&(site, w)| describe(&trials.layer, site, w)).collect();
        for (step, remedy) in [(1.0, "1 is added to it"), (-1.0, "1 is taken from it")] {
            let changes = members().map(|&(site, own)| Ok((site, Setting::Weight((own + step)?))));
            let cause = Cause::WrongWeight { weight: names.join(" and "), remedy: remedy.into() };
            trials.attempt(changes.collect::<Result<_>>()?, cause)?;
        }
    }
    Ok(())
}

/// What is left when no experiment helps. `None` leaves the `earlier` hint standing.
fn by_elimination(layer: &Layer<'_>, earlier: Option<&Hint>) -> Result<Option<Hint>> {
    let found = own_weights(layer);
    for &(site, own) in found.iter().filter(|(_, weight)| weight.ndim() > 1) {
        for (other_site, other) in rivals(layer, site, own) {
            if own.array_equal(other, ())?.item()? {
                let [a, b] = [describe(layer, site, own), describe(layer, other_site, other)];
                let message = format!("{} has the same values as {}", printable(&a), printable(&b));
                return Ok(Some(Hint::new("wrong_weight", message)));
            }
        }
    }
    let has = |test: fn(&Setting) -> bool| layer.settings[layer.sites.clone()].iter().any(test);
    let stands = earlier.is_some_and(|hint| match hint.kind() {
        "mask" | "attention_scale" => has(|s| matches!(s, Setting::Mask(_))),
        // These two were tried, unless the port computes them by hand.
        "activation" => !has(|s| matches!(s, Setting::Activation(_))),
        "epsilon" => !has(|s| matches!(s, Setting::Number(Knob::Epsilon, _))),
        _ => true,
    });
    if found.is_empty() || stands {
        return Ok(None);
    }
    let message = "no change of a setting helps, which leaves a wrong weight or bias, or a step that \
                   is missing or different";
    Ok(Some(Hint::new("unexplained", message)))
}
