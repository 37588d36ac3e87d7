//! Chooses a token from each row of logits, where every row has settings of its own.

use std::borrow::Cow;

use fastrand::Rng;
use mlx_rs::prelude::*;

use super::Token;
use super::penalties::Penalties;
use crate::generate::{COLDEST, GenerateOptions, filter, lower};

/// A token is drawn in two rounds: a block of this many, and then one in that block. That takes a
/// few hundred random numbers, where one round would take one for each token.
const BLOCK: i32 = 256;

/// How to choose from one row.
pub(super) struct Draw<'a> {
    pub options: &'a GenerateOptions,
    pub penalties: Cow<'a, Penalties>,
    /// Whether a constraint allows each token.
    pub allowed: Option<Vec<bool>>,
    pub logprobs: Option<usize>,
    /// The random numbers depend on these two alone. So neither other rows nor speculation change a
    /// reply, and a draft model that draws with the same numbers tends to draw the same token.
    pub seed: u64,
    pub position: usize,
}

impl Draw<'_> {
    /// Rows that agree on these go through the same operations together.
    fn settings(&self) -> impl PartialEq {
        let GenerateOptions { top_k, top_p, min_p, .. } = *self.options;
        let temperature = self.options.effective_temperature();
        (temperature, top_k, top_p, min_p, self.allowed.is_some(), self.logprobs)
    }

    /// Multiplying chances by these and taking the greatest product draws in proportion to them.
    fn noise(&self, count: i32) -> impl Iterator<Item = f32> + use<> {
        let start = Rng::with_seed(self.seed).u64(..).wrapping_add(self.position as u64);
        let mut random = Rng::with_seed(start).fork();
        (0..count).map(move |_| (-(1.0 - random.f64()).ln()).max(1e-30).recip() as f32)
    }
}

/// One token for each row of `logits`, or `None` where they are not finite.
pub(super) fn sample(logits: &Array, draws: &[Draw<'_>]) -> Result<Vec<Option<Token>>> {
    Sampling::start(logits, draws)?.finish()
}

/// [`sample`], while it is being computed.
pub(super) struct Sampling {
    /// The chosen tokens, `[rows]`.
    pub ids: Array,
    /// The greatest of each row's logits.
    best: Array,
    /// The rows that report log-probabilities, with what [`score`] gives for them.
    scores: Vec<(Vec<u32>, (Array, Array))>,
}

impl Sampling {
    pub fn start(logits: &Array, draws: &[Draw<'_>]) -> Result<Self> {
        let logits = logits.astype(Dtype::Float32)?;
        let (best, penalized) = (logits.max(-1)?, penalize(&logits, draws)?);
        let mut groups: Vec<Vec<u32>> = Vec::new();
        for (row, draw) in (0..).zip(draws) {
            let is_like =
                |rows: &&mut Vec<u32>| draws[rows[0] as usize].settings() == draw.settings();
            match groups.iter_mut().find(is_like) {
                Some(rows) => rows.push(row),
                None => groups.push(vec![row]),
            }
        }
        let (mut chosen, mut scores, mut order) = (Vec::new(), Vec::new(), vec![0; draws.len()]);
        groups.iter().flatten().zip(0..).for_each(|(&row, place)| order[row as usize] = place);
        for rows in groups {
            let draws: Vec<_> = rows.iter().map(|&row| &draws[row as usize]).collect();
            let ids = choose(pick(&penalized, &rows)?, &draws)?;
            if let Some(top) = draws[0].logprobs {
                let score = score(&pick(&logits, &rows)?, &ids, top)?;
                scores.push((rows, score));
            }
            chosen.push(ids);
        }
        let ids = pick(&ops::concatenate(chosen, 0)?, &order)?.squeeze(1)?;
        async_eval((&ids, &best, &Vec::from_iter(scores.iter().map(|(_, score)| score.clone()))))?;
        Ok(Self { ids, best, scores })
    }

    pub fn finish(self) -> Result<Vec<Option<Token>>> {
        let plain = |id| Token { id, logprob: None, top_logprobs: Vec::new() };
        let mut tokens: Vec<_> = self.ids.to_vec::<u32>()?.into_iter().map(plain).collect();
        for (rows, (ids, logprobs)) in self.scores {
            let scores = ids.to_vec::<u32>()?.into_iter().zip(logprobs.to_vec::<f32>()?);
            let scores: Vec<_> = scores.collect();
            for (&row, scores) in rows.iter().zip(scores.chunks(scores.len() / rows.len())) {
                let token = &mut tokens[row as usize];
                (token.logprob, token.top_logprobs) = (Some(scores[0].1), scores[1..].to_vec());
                token.top_logprobs.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
            }
        }
        let tokens = tokens.into_iter().zip(self.best.to_vec::<f32>()?);
        Ok(tokens.map(|(token, best)| best.is_finite().then_some(token)).collect())
    }
}

/// Some rows of `all`. It adds no operation if they are all of them, in order.
pub(super) fn pick(all: &Array, rows: &[u32]) -> Result<Array> {
    if rows.iter().copied().eq(0..all.dim(0)? as u32) {
        return Ok(all.clone());
    }
    all.take(&Array::from_slice(rows, rows.len())?, 0)
}

fn penalize(logits: &Array, draws: &[Draw<'_>]) -> Result<Array> {
    let (mut places, mut penalties, mut offsets) = (Vec::new(), Vec::new(), Vec::new());
    let width = logits.dim(1)? as u32;
    for (row, draw) in (0..).zip(draws) {
        for (token, penalty, offset) in draw.penalties.changes().filter(|change| change.0 < width) {
            places.push(row * width + token);
            penalties.push(penalty);
            offsets.push(offset);
        }
    }
    if places.is_empty() {
        return Ok(logits.clone());
    }
    let count = places.len();
    let (all, places) = (logits.reshape(-1)?, Array::from_slice(&places, count)?);
    let lowered = lower(&all.take(&places, 0)?, &Array::from_slice(&penalties, count)?)?;
    let new = (lowered + Array::from_slice(&offsets, count))?;
    all.put_along_axis(&places, new, 0)?.reshape(logits.shape())
}

/// The `[rows, 1]` tokens for draws with the same settings.
fn choose(mut logits: Array, draws: &[&Draw<'_>]) -> Result<Array> {
    let ([rows, width], options) = (logits.dims()?, draws[0].options);
    let masks: Vec<_> = draws.iter().filter_map(|draw| draw.allowed.as_deref()).collect();
    if !masks.is_empty() {
        let allowed = Array::from_slice(&masks.concat(), [rows, width])?;
        logits = ops::select(&allowed, logits, f64::NEG_INFINITY)?;
    }
    let temperature = options.effective_temperature();
    if temperature < COLDEST {
        return logits.argmax(keepdims(-1));
    }
    let blocks = (width + BLOCK - 1) / BLOCK;
    let noise: Vec<_> = draws.iter().flat_map(|draw| draw.noise(BLOCK + blocks)).collect();
    let noise = Array::from_slice(&noise, [rows, BLOCK + blocks])?;
    let mut chances = filter((logits / temperature)?, options)?.softmax(-1)?;
    if width % BLOCK != 0 {
        chances = chances.pad([(0, 0), (0, blocks * BLOCK - width)], ())?;
    }
    let chances = chances.reshape([rows, blocks, BLOCK])?;
    let block = (chances.sum(-1)? * noise.get((.., BLOCK..)))?.argmax(keepdims(-1))?;
    let in_block = chances.take_along_axis(&block.expand_dims(-1)?, 1)?.squeeze(1)?;
    (block * BLOCK)? + (in_block * noise.get((.., ..BLOCK)))?.argmax(keepdims(-1))
}

/// For each row, the chosen token and then the `top` likeliest, and their log-probabilities.
fn score(logits: &Array, chosen: &Array, top: usize) -> Result<(Array, Array)> {
    let (mut ids, top) = (chosen.clone(), logits.dim(1)?.min(top as i32));
    if top > 0 {
        ids = ops::concatenate([ids, logits.argpartition(-top, -1)?.get((.., -top..))?], -1)?;
    }
    let logprobs = (logits.take_along_axis(&ids, -1)? - logits.logsumexp(keepdims(-1)))?;
    Ok((ids, logprobs))
}
