//! Running one layer again with other settings, and searching for the number that fits.

use std::ops::Range;

use super::Cause;
use super::evidence::{Findings, Sides, distance, dot};
use crate::array::Array;
use crate::error::Result;
use crate::probe::{Change, Knob, Setting};
use crate::stream::on_cpu;

/// The secant method needs about five steps to reach the precision of an `f32`.
const MAX_STEPS: usize = 8;

/// The part of a port that leads to a suspect.
pub(super) struct Layer<'a> {
    /// The layer's output on right inputs.
    pub suspect: Sides,
    /// The error that rounding explains.
    pub limit: f64,
    /// Every setting of the port, and which of them are this layer's.
    pub settings: &'a [Setting],
    pub sites: Range<usize>,
    /// The model's weights by path, if the caller gave them.
    pub weights: &'a [(String, Array)],
    /// Gives the layer's output with some settings changed.
    pub rerun: &'a mut dyn FnMut(Vec<Change>) -> Result<Array>,
}

pub(super) struct Trials<'a> {
    pub layer: Layer<'a>,
    pub findings: Findings,
    /// The relative error with nothing changed.
    pub error: f64,
}

/// The layer's output at one value of a number.
struct Point {
    value: f64,
    output: Array,
    error: f64,
}

impl<'a> Trials<'a> {
    pub fn new(layer: Layer<'a>) -> Result<Self> {
        let error = distance(&layer.suspect.actual, &layer.suspect.expected)?;
        Ok(Self { findings: Findings::new(error, layer.limit), layer, error })
    }

    /// Tries whether `changes` undo the mistake, which would then be `cause`.
    pub fn attempt(&mut self, changes: Vec<Change>, cause: Cause) -> Result<()> {
        if !self.findings.is_settled() {
            let output = (self.layer.rerun)(changes)?;
            self.findings.offer(distance(&output, &self.layer.suspect.expected)?, cause);
        }
        Ok(())
    }

    /// Searches for the value of the number at `sites`, starting from its `own` and from `guesses`.
    pub fn fit(
        &mut self,
        (sites, knob, own): (&[usize], Knob, f64),
        guesses: &[f64],
        cause: impl Fn(f64) -> Cause,
    ) -> Result<()> {
        let point_at = |trials: &mut Self, value: f64| -> Result<Point> {
            let changes = sites.iter().map(|&site| (site, Setting::Number(knob, value as f32)));
            let output = (trials.layer.rerun)(changes.collect())?;
            Ok(Point { value, error: distance(&output, &trials.layer.suspect.expected)?, output })
        };
        // The best two so far.
        let output = self.layer.suspect.actual.clone();
        let mut points = vec![Point { value: own, output, error: self.error }];
        let keep = |points: &mut Vec<Point>, point: Point| {
            points.push(point);
            points.sort_by(|a, b| a.error.total_cmp(&b.error));
            points.truncate(2);
        };
        for &guess in guesses.iter().filter(|&&guess| guess as f32 != own as f32) {
            if self.findings.is_settled() {
                return Ok(());
            }
            let point = point_at(self, guess)?;
            self.findings.offer(point.error, cause(guess));
            keep(&mut points, point);
        }

        for _ in 0..MAX_STEPS {
            let [best, other] = &points[..] else { break };
            let Some(value) = self.secant(knob, best, other)? else { break };
            let (before, point) = (best.error, point_at(self, value)?);
            let has_stalled = point.error > 0.95 * before;
            keep(&mut points, point);
            if has_stalled {
                break;
            }
        }
        // Offer the roundest number that is as good, since that is what a configuration would hold.
        let Point { value, error, .. } = points[0];
        if error < self.error / 2.0 && !guesses.contains(&value) {
            for decimals in 0..6 {
                let round = format!("{value:.decimals$e}").parse().unwrap_or(value);
                let left = point_at(self, round)?.error;
                if left <= 1.5 * error {
                    self.findings.offer(left, cause(round));
                    break;
                }
            }
        }
        Ok(())
    }

    /// Where the straight line through two outputs comes closest to the expected one.
    fn secant(&self, knob: Knob, best: &Point, other: &Point) -> Result<Option<f64>> {
        if self.findings.is_settled() {
            return Ok(None);
        }
        let along = on_cpu(|| &other.output - &best.output)?;
        let missing = on_cpu(|| &self.layer.suspect.expected - &best.output)?;
        let share = dot(&missing, &along)? / dot(&along, &along)?;
        let value = match knob {
            Knob::RopeBase => best.value * (other.value / best.value).powf(share),
            _ => best.value + (other.value - best.value) * share,
        };
        Ok(((value as f32).is_normal() && value > 0.0).then_some(value))
    }
}
