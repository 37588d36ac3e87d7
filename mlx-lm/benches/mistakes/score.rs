//! Judges the checker's reports against what was planted.

use std::fmt;

use mlx_rs::compare::{Cause, Comparison, Report};

use crate::table::Mistake;

/// What the checker made of one mistake.
pub struct Outcome {
    suspect: Option<String>,
    is_placed: bool,
    /// Whether the default limits alone would have let the mistake through.
    passes: bool,
    /// `cause` or `hint`, and its kind, at the first suspect.
    explanation: Option<(&'static str, &'static str)>,
    is_explained: bool,
    /// Confirmed causes of a wrong kind, at any tensor.
    false_causes: Vec<String>,
}

impl Outcome {
    pub fn new<P>(mistake: &Mistake<P>, report: &Report) -> Self {
        let is_right = |kind| mistake.kinds.contains(&kind);
        let suspect = report.first_suspect();
        let is_placed = suspect.is_some_and(|tensor| tensor.name() == mistake.layer);
        let explanation = suspect.and_then(explanation);
        let false_causes = report.tensors().iter().filter_map(|tensor| {
            let kind = tensor.cause().map(Cause::kind).filter(|&kind| !is_right(kind))?;
            Some(format!("`{kind}` at `{}`", tensor.name()))
        });
        Self {
            suspect: suspect.map(|tensor| tensor.name().to_owned()),
            is_placed,
            passes: report.passed(),
            is_explained: is_placed && explanation.is_some_and(|(_, kind)| is_right(kind)),
            explanation,
            false_causes: false_causes.collect(),
        }
    }
}

fn explanation(tensor: &Comparison) -> Option<(&'static str, &'static str)> {
    let hint = tensor.hint().filter(|hint| hint.kind() != "unexplained");
    let cause = tensor.cause().map(|cause| ("cause", cause.kind()));
    cause.or(hint.map(|hint| ("hint", hint.kind())))
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.suspect {
            None if self.passes => f.write_str("hidden")?,
            None => f.write_str("fails the limits, with no suspect")?,
            Some(_) if self.is_placed => f.write_str("placed")?,
            Some(name) => write!(f, "**misplaced** at `{name}`")?,
        }
        if let Some((field, kind)) = &self.explanation {
            let remark = if self.is_placed && !self.is_explained { "wrong " } else { "" };
            write!(f, ", {remark}{field} `{kind}`")?;
        }
        self.false_causes.iter().try_for_each(|cause| write!(f, ", **false cause** {cause}"))
    }
}

/// The counts for one dtype.
#[derive(Default)]
pub struct Totals {
    pub planted: usize,
    pub placed: usize,
    pub hidden: usize,
    pub within_limits: usize,
    pub explained: usize,
    pub false_causes: usize,
    pub right_ports: usize,
    pub false_alarms: usize,
}

impl Totals {
    pub fn add(&mut self, outcome: &Outcome) {
        self.planted += 1;
        self.placed += usize::from(outcome.is_placed);
        self.hidden += usize::from(outcome.suspect.is_none() && outcome.passes);
        self.within_limits += usize::from(outcome.passes);
        self.explained += usize::from(outcome.is_explained);
        self.false_causes += outcome.false_causes.len();
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { planted, placed, hidden, within_limits, explained, false_causes, .. } = self;
        let Self { right_ports, false_alarms, .. } = self;
        write!(
            f,
            "of {planted} mistakes, {placed} placed, {hidden} hidden and {explained} with a right \
             cause or hint; {within_limits} pass the default limits; {false_causes} false causes; \
             {false_alarms} of {right_ports} right ports with a suspect"
        )
    }
}
