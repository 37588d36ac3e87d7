//! Each request's sampling, against transformers' distributions and a plain model.

use mlx_lm::{Model, Request};
use mlx_rs::prelude::*;

use super::{Harness, alone, greedy};
use crate::fixtures::{exactly, ids, json, model, prompt, reference};
use crate::sampling::assert_follows_the_recorded_distributions;

#[test]
fn draws_follow_the_filtered_distribution() {
    let model = model("llama3");
    let mut harness = Harness::new(&model, ());
    assert_follows_the_recorded_distributions(1000, |prompt, options, count| {
        let request = |seed| Request::new(prompt.to_vec()).options(options.clone().seed(seed));
        let replies = harness.run_all((0..count as u64).map(request));
        replies.iter().map(|reply| reply.ids()[0]).collect()
    });
}

#[test]
fn the_draws_of_one_reply_are_independent() {
    // So hot that every token is as likely as any other.
    let request = Request::new(vec![1]).options(exactly(1000).temperature(1e6).seed(3));
    let (mut counts, tokens) = ([0.0f64; 384], alone(&model("llama3"), &request).ids());
    tokens.iter().for_each(|&token| counts[token as usize] += 1.0);
    let mean = 1000.0 / 384.0;
    let chi_square: f64 = counts.iter().map(|count| (count - mean).powi(2) / mean).sum();
    // That is 383, give or take four standard deviations.
    assert!((272.0..494.0).contains(&chi_square), "{chi_square}");
}

#[test]
fn a_seed_repeats_and_no_seed_does_not() {
    let (model, options) = (model("llama3"), exactly(16).temperature(1.0));
    let all = [Some(7), Some(7), Some(8), None, None].map(|seed| {
        Request::new(prompt()).options(seed.into_iter().fold(options.clone(), |all, n| all.seed(n)))
    });
    let replies: Vec<_> = Harness::new(&model, ()).run_all(all).iter().map(|r| r.ids()).collect();
    assert!(replies[0] == replies[1] && replies[1] != replies[2] && replies[3] != replies[4]);
}

/// The logits after `text`, without any cache.
fn logits_after(model: &Model, text: &[u32]) -> Result<Vec<f64>> {
    let logits = model.forward(&Array::from_slice(text, [1, text.len()])?, None)?;
    Ok(logits.get((0, -1))?.to_vec::<f32>()?.into_iter().map(f64::from).collect())
}

#[test]
fn penalties_and_biases_follow_their_definitions() -> Result<()> {
    let model = model("llama3");
    let cases = [(1.5, 0.0, 0.0), (0.0, 0.7, 0.0), (-2.0, 0.4, 3.0), (0.0, 0.0, 6.0)];
    let mut requests = Vec::from(cases.map(|(presence, frequency, bias)| {
        let request = greedy(&prompt(), 40).presence_penalty(presence);
        request.frequency_penalty(frequency).logit_bias(77, bias).logit_bias(14, -bias)
    }));
    requests.push(Request::new(prompt()).options(exactly(40).repetition_penalty(1.8)));
    requests.push(greedy(&prompt(), 40));
    let replies = Harness::new(&model, ()).run_all(requests);
    assert_eq!(replies[4].ids(), ids(&json("sampling.json")["penalized"]));
    for ((presence, frequency, bias), reply) in cases.into_iter().zip(&replies) {
        let mut text = prompt();
        for _ in 0..40 {
            let mut logits = logits_after(&model, &text)?;
            (logits[77], logits[14]) = (logits[77] + bias, logits[14] - bias);
            for (token, logit) in (0..).zip(&mut logits) {
                let count = text[24..].iter().filter(|&&other| other == token).count() as f64;
                *logit -= presence * count.min(1.0) + frequency * count;
            }
            text.push((0..384).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32);
        }
        assert_eq!(reply.ids(), text[24..], "{presence} {frequency} {bias}");
        assert_ne!(reply.ids(), replies[5].ids(), "{presence} {frequency} {bias} change nothing");
    }
    Ok(())
}

#[test]
fn log_probabilities_are_those_of_the_model() -> Result<()> {
    let model = model("llama3");
    let hot =
        Request::new(prompt()).options(exactly(6).temperature(3.0).seed(1)).logit_bias(9, 4.0);
    let requests =
        [hot.clone().logprobs(20), hot.clone().logprobs(0), hot, greedy(&prompt(), 6).logprobs(1)];
    for (reply, top) in
        Harness::new(&model, ()).run_all(requests).iter().zip([Some(20), Some(0), None, Some(1)])
    {
        for (index, token) in reply.tokens.iter().enumerate() {
            let logits = match index {
                0 => reference("llama3", "last_logits")
                    .to_vec::<f32>()?
                    .into_iter()
                    .map(f64::from)
                    .collect(),
                _ => logits_after(&model, &[&prompt(), &reply.ids()[..index]].concat())?,
            };
            let total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
            let is_right =
                |id: u32, value: f32| (logits[id as usize] - total - f64::from(value)).abs() < 1e-3;
            assert_eq!(token.logprob().map(|value| is_right(token.id(), value)), top.map(|_| true));
            let mut ranked: Vec<u32> = (0..384).collect();
            ranked.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
            let listed: Vec<_> = token.top_logprobs().iter().map(|&(id, _)| id).collect();
            assert_eq!(listed, ranked[..top.unwrap_or(0)]);
            assert!(token.top_logprobs().iter().all(|&(id, value)| is_right(id, value)));
        }
    }
    Ok(())
}
