//! Guesses save steps, and change no reply.

use mlx_lm::{Constraint, Request, SchedulerOptions};
use mlx_rs::Result;

use super::{Harness, TOKENIZER, alone, greedy, random_tokens};
use crate::fixtures::{exactly, model, prompt, reference_tokens};

#[test]
fn any_draft_leaves_every_reply_as_it_was() -> Result<()> {
    let digits = Constraint::regex(&TOKENIZER, "([0-9]{2}-){12}")?;
    let sampled = |seed| exactly(30).temperature(0.8).seed(seed);
    let requests = [
        greedy(&prompt(), 40),
        greedy(&prompt()[..9], 30).presence_penalty(1.0).frequency_penalty(0.5).logprobs(2),
        Request::new(random_tokens(1, 80)).options(sampled(1).top_p(0.9).repetition_penalty(1.2)),
        Request::new(random_tokens(2, 3)).options(sampled(2).stop("t")),
        Request::new(random_tokens(3, 9)).options(sampled(3)).constraint(digits),
        greedy(&[7, 8, 9].repeat(9), 20).logit_bias(7, 5.0),
    ];
    let names = ["llama3", "gemma3", "families/gemma4", "families/phi3", "families/deepseek_v3"];
    for name in names {
        let (model, other) = (model(name), model("qwen3"));
        let expected = requests.each_ref().map(|request| alone(&model, request));
        let new = || SchedulerOptions::new().prefill_chunk(32);
        for (options, is_good) in [
            (new().draft_model(&model).draft_tokens(9), true),
            (new().draft_model(&other).prompt_lookup(true).look_ahead(true), false),
        ] {
            let mut harness = Harness::new(&model, options);
            for (reply, expected) in harness.run_all(requests.clone()).iter().zip(&expected) {
                assert_eq!(
                    (reply.ids(), reply.text()),
                    (expected.ids(), expected.text()),
                    "{name}"
                );
            }
            let stats = harness.scheduler.stats();
            let share = stats.accepted_tokens() as f64 / stats.drafted_tokens() as f64;
            assert_eq!(share > 0.7, is_good, "{name}: {stats:?}");
        }
    }
    Ok(())
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right_even_when_it_samples() {
    let model = model("llama3");
    for options in [exactly(21), exactly(21).temperature(2.0).seed(5)] {
        let mut harness =
            Harness::new(&model, SchedulerOptions::new().draft_model(&model).draft_tokens(4));
        let reply = harness.run(Request::new(prompt()).options(options));
        let stats = harness.scheduler.stats();
        assert_eq!((reply.tokens.len(), harness.steps), (21, 5));
        assert_eq!((stats.drafted_tokens(), stats.accepted_tokens()), (16, 16));
    }
}

#[test]
fn a_text_that_repeats_is_looked_up() -> Result<()> {
    let (model, sentence) = (model("llama3"), "3141592653 2718281828 1414213562");
    let copy = Constraint::regex(&TOKENIZER, sentence)?;
    let request = Request::new(TOKENIZER.encode(sentence)?).constraint(copy);
    let mut harness =
        Harness::new(&model, SchedulerOptions::new().prompt_lookup(true).draft_tokens(8));
    let reply = harness.run(request);
    assert_eq!(reply.text(), sentence);
    assert!(harness.steps * 3 < reply.tokens.len(), "{} steps for {reply:?}", harness.steps);
    assert_eq!(
        harness.run(greedy(&prompt(), 24)).ids(),
        reference_tokens("llama3", "greedy_tokens")
    );
    Ok(())
}
