//! Checks a model against what another library computed.

use std::fmt;
use std::path::Path;

use mlx_rs::compare::{self, CompareOptions, Comparison, Metrics, Report, tap};
use mlx_rs::io::Checkpoint;
use mlx_rs::prelude::*;
use serde::{Serialize, Serializer};

use crate::decoder::Purpose;
use crate::error::{ensure, error, in_file};
use crate::fused::FusedStep;
use crate::generate::GenerateOptions;
use crate::model::Model;

const INPUT: &str = "input_ids";
const LAST_LOGITS: &str = "last_logits";
const GREEDY: &str = "greedy_tokens";

/// The result of [`verify`]. It prints as a table, and serializes as `mlx verify --json` does.
#[derive(Clone, Debug)]
pub struct Verification {
    report: Report,
    decoding: Option<Decoding>,
}

#[derive(Clone, Debug)]
struct Decoding {
    actual: Vec<u32>,
    expected: Vec<u32>,
    /// Whether every expected token was within the model's rounding error of its own choice.
    differs_only_at_ties: bool,
}

/// Runs `model` on the `input_ids` of a reference file, and compares every float tensor in the file
/// with the activation of that name. It then decodes as many tokens as `greedy_tokens` has.
///
/// It looks for mistakes as [`compare::check`] does, and takes the same options.
///
/// The names are `model.embed_tokens`, `model.layers.N`, `model.norm`, `logits` and `last_logits`.
///
/// In 16 bits, rounding can swap two tokens that nearly tie. Other tokens then still pass if, when
/// the model is fed the reference's, each has a logit below the best by at most twice the largest
/// error in `last_logits`.
///
/// On CUDA, a `Float32` model passes only in a process started with `MLX_ENABLE_TF32=0`.
pub fn verify<'a>(
    model: &Model,
    reference: impl AsRef<Path>,
    options: impl Into<CompareOptions<'a>>,
) -> Result<Verification> {
    let file = Checkpoint::open(&reference, ())?;
    run(model, file, options.into()).map_err(in_file(reference.as_ref()))
}

fn run(model: &Model, mut file: Checkpoint, options: CompareOptions) -> Result<Verification> {
    let prompt =
        read_tokens(&file, INPUT)?.ok_or_else(|| error!(InvalidFile, "it has no {INPUT}"))?;
    let expected = read_tokens(&file, GREEDY)?;
    let all = [&prompt[..], expected.as_deref().unwrap_or_default()].concat();
    model.check_ids(&prompt).and_then(|()| model.check_ids(&all))?;
    model.check_length(prompt.len().max(all.len() - 1))?;
    file.retain(|tensor| tensor.dtype().is_none_or(Dtype::is_float));
    ensure!(!file.tensors().is_empty(), InvalidFile, "it has no float tensors to compare");

    let tokens = Array::from_slice(&prompt, [1, prompt.len()])?;
    let has_all_logits = file.get("logits").is_some();
    let report = compare::check(&file, options.weights(model), || {
        let normalized = model.normalize(&model.hidden(&tokens, None, Purpose::Graph)?)?;
        if has_all_logits {
            tap("logits", &model.logits(&normalized)?);
        }
        tap(LAST_LOGITS, &model.logits(&normalized.get((.., -1))?)?);
        Ok(())
    })?;

    let Some(expected) = expected else { return Ok(Verification { report, decoding: None }) };
    let options = GenerateOptions::new().max_tokens(expected.len()).ignore_eos(true);
    let actual: Vec<_> = model.generate(&prompt, options)?.collect::<Result<_>>()?;
    let may_tie = model.dtype() != Dtype::Float32
        && actual != expected
        && report.get(LAST_LOGITS).is_some_and(Comparison::passed);
    let differs_only_at_ties = may_tie && {
        let margin = 2.0 * largest_logit_error(model, &tokens, &file)?;
        follows(model, tokens, &expected, margin)?
    };
    Ok(Verification { report, decoding: Some(Decoding { actual, expected, differs_only_at_ties }) })
}

/// The report cannot give this, since it may have judged each layer on the reference's inputs.
fn largest_logit_error(model: &Model, tokens: &Array, file: &Checkpoint) -> Result<f64> {
    let logits = model.head(&model.hidden(tokens, None, Purpose::Graph)?.get((.., -1))?)?;
    let expected = file.read_as(LAST_LOGITS, Dtype::Float32)?.reshape(logits.shape())?;
    let report = compare::compare(logits, expected, CompareOptions::new().diagnose(false))?;
    Ok(report.tensors().iter().filter_map(Comparison::metrics).map(Metrics::max_abs_diff).sum())
}

/// Decodes `expected` after `tokens`, and says whether each was within `margin` of the best logit.
fn follows(model: &Model, mut tokens: Array, expected: &[u32], margin: f64) -> Result<bool> {
    let (mut cache, mut fused) = (model.new_cache(), FusedStep::new(model));
    for &token in expected {
        let logits = fused.next_logits(&tokens, &mut cache)?.0.astype(Dtype::Float32)?;
        let gap = (logits.max(..) - &logits.get((0, token as i32))?)?.item::<f32>()?;
        if gap.is_nan() || f64::from(gap) > margin {
            return Ok(false);
        }
        tokens = Array::from_slice(&[token], [1, 1])?;
    }
    Ok(true)
}

fn read_tokens(file: &Checkpoint, name: &str) -> Result<Option<Vec<u32>>> {
    let Some(tensor) = file.get(name) else { return Ok(None) };
    let (shape, stored) = (tensor.shape(), tensor.stored_type());
    let is_one_row = matches!(shape, [_] | [1, _]) && tensor.dtype().is_some_and(Dtype::is_integer);
    ensure!(is_one_row, InvalidFile, "{name} must be one row of integers, not {stored}{shape:?}");
    let ids = file.read(name)?.astype(Dtype::Int64)?.to_vec::<i64>()?;
    let token =
        |id: i64| id.try_into().map_err(|_| error!(InvalidFile, "{id} in {name} is no token"));
    ids.into_iter().map(token).collect::<Result<_>>().map(Some)
}

impl Verification {
    /// Whether every tensor is close enough, and the decoded tokens are the same but for ties.
    pub fn passed(&self) -> bool {
        let agrees = |run: &Decoding| run.actual == run.expected || run.differs_only_at_ties;
        self.report.passed() && self.decoding.as_ref().is_none_or(agrees)
    }

    /// The comparison of each tensor.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Whether the model decoded the reference's tokens, if the reference has any.
    pub fn greedy_tokens_match(&self) -> Option<bool> {
        self.decoding.as_ref().map(|run| run.actual == run.expected)
    }
}

impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.report.to_string().trim_end())?;
        let Some(Decoding { actual, expected, differs_only_at_ties }) = &self.decoding else {
            return write!(f, "Decoding was not checked: the reference has no {GREEDY}.");
        };
        let (same, all) =
            (actual.iter().zip(expected).take_while(|(a, b)| a == b).count(), expected.len());
        if same == all {
            return write!(f, "All {all} greedy tokens match.");
        }
        if *differs_only_at_ties {
            let why = "the rest differ only where two tokens tie within rounding";
            return write!(f, "The first {same} of {all} greedy tokens match; {why}.");
        }
        writeln!(f, "FAILED: only the first {same} of {all} greedy tokens match.")?;
        write!(f, "  actual:   {actual:?}\n  expected: {expected:?}")
    }
}

impl Serialize for Verification {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut json = serde_json::to_value(&self.report).map_err(serde::ser::Error::custom)?;
        json["passed"] = self.passed().into();
        json["greedy_tokens_match"] = self.greedy_tokens_match().into();
        json.serialize(serializer)
    }
}
