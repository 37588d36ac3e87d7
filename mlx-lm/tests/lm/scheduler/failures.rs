//! One request's failure touches no other.

use mlx_lm::{LoadOptions, Memory, Model, Pass, SchedulerOptions};
use mlx_rs::prelude::*;

use super::{Harness, greedy, random_tokens};
use crate::fixtures::{Copy, exactly, generate, load, model, prompt, reference_tokens};
use crate::published::{in_f16, overflowing};
use crate::toy::toy;

/// The token that does the damage.
const BAD: u32 = 0;
const REFUSAL: &str = "it refuses that token";

/// Runs requests that never see `BAD` before, beside and after ones that do.
fn assert_isolated(model: &Model, options: SchedulerOptions<'_>, cause: &str) {
    for is_on in [false, true] {
        assert_isolated_with(model, options.clone().look_ahead(is_on), cause);
    }
}

fn assert_isolated_with(model: &Model, options: SchedulerOptions<'_>, cause: &str) {
    let mut harness = Harness::new(model, options.max_rows(4));
    harness.allows_failed_passes = true;
    let request = |seed: u64| match seed {
        1 => greedy(&[5, BAD, 6], 9),
        // It fails in the batch, and leaves its row to a shorter text.
        3 | 4 => greedy(&random_tokens(seed, 20), 9).logit_bias(BAD, 100.0),
        _ => greedy(&random_tokens(seed, 40 - 4 * seed as usize), 20).logit_bias(BAD, -100.0),
    };
    for (seed, reply) in (0..).zip(harness.run_all((0..9).map(request))) {
        match reply.outcome.as_ref().unwrap() {
            Err(message) => {
                assert!([1, 3, 4].contains(&seed) && message.contains(cause), "{message}")
            }
            Ok(_) => {
                assert!(![1, 3, 4].contains(&seed));
                assert_eq!(reply.ids(), super::alone(model, &request(seed)).ids());
            }
        }
    }
    assert_eq!(harness.scheduler.stats().failed_passes() > 0, cause == REFUSAL);
}

#[test]
fn logits_that_are_not_finite_end_only_their_own_request() -> Result<()> {
    let damaged = Copy::of("mistral").edit_weights(|weights| {
        weights.get_mut("model.embed_tokens.weight").unwrap().set(BAD as i32, f32::NAN).unwrap();
    });
    let model = load(&damaged)?;
    assert_isolated(&model, SchedulerOptions::new(), "not finite");
    assert_isolated(&model, SchedulerOptions::new().draft_model(&model), "not finite");
    Ok(())
}

/// Two blocks of attention, between which it refuses `BAD`.
fn picky(x: Array, pass: &mut Pass<'_>) -> Result<Array> {
    let attend = |(): &(), x: &Array, pass: &mut Pass<'_>| {
        let head = x.expand_dims(1)?;
        pass.attend(&head, head.clone(), head.clone(), 0.01, ())?.squeeze(1)
    };
    let x = pass.block(&(), x, attend)?;
    let is_bad = pass.tokens().equal(BAD)? & pass.positions()?.greater(0)?;
    if is_bad?.any(..)?.item()? {
        return Err(Error::other(REFUSAL));
    }
    pass.block(&(), x, attend)
}

#[test]
fn an_error_in_the_middle_of_a_step_ends_only_the_request_that_caused_it() -> Result<()> {
    let model = toy(&[Memory::Attention; 2], LoadOptions::new().dtype(Dtype::Float32), picky)?;
    assert_isolated(&model, SchedulerOptions::new(), REFUSAL);
    Ok(())
}

#[test]
fn a_request_that_overflows_f16_is_computed_in_f32() -> Result<()> {
    let model = in_f16(&overflowing("llama3"))?;
    let prompts = [24, 9, 24].map(|length| prompt()[..length].to_vec());
    let replies = Harness::new(&model, ()).run_all(prompts.iter().map(|prompt| greedy(prompt, 8)));
    assert_eq!(replies[0].ids(), reference_tokens("llama3", "greedy_tokens")[..8]);
    for (prompt, reply) in prompts.iter().zip(replies) {
        assert!(reply.summary().is_widened());
        assert_eq!(reply.ids(), generate(&self::model("llama3"), prompt, exactly(8)));
    }
    Ok(())
}
