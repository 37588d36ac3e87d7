//! Requests join, leave and share prefixes, and each gets the tokens that it would get alone.

use mlx_lm::{
    Constraint, FinishReason, GenerateOptions, Message, Piece, Request, Scheduler, SchedulerOptions,
};
use mlx_rs::prelude::*;

use super::{Harness, TOKENIZER, alone, both_ways, greedy, random_tokens};
use crate::fixtures::{Copy, exactly, generate, load, model, prompt, reference_tokens, tokenizer};
use crate::support::assert_error;

/// With full attention, a window, shared keys, a compressed cache, and two kinds of state.
pub const KINDS: [&str; 6] = [
    "llama3",
    "gemma3",
    "families/gemma4",
    "families/deepseek_v3",
    "families/lfm2",
    "families/qwen3_5",
];

#[test]
fn random_traffic_changes_no_reply() {
    for (seed, (name, options)) in (0..).zip(both_ways(KINDS)) {
        let (model, mut random) = (model(name), fastrand::Rng::with_seed(seed));
        let options = options.max_rows(6).prefill_chunk(random.usize(8..60));
        let (mut harness, mut requests) = (Harness::new(&model, options), Vec::new());
        for index in 0..16 {
            let mut prompt = random_tokens(random.u64(..3), random.usize(..70));
            prompt.extend(random_tokens(random.u64(..), random.usize(1..20)));
            let options = exactly(random.usize(1..30)).seed(index);
            let request = Request::new(prompt).options(match random.u8(..4) {
                0 => options,
                1 => options.temperature(1.5),
                2 => options.top_k(20).repetition_penalty(1.3),
                _ => options.top_p(0.9).stop("e"),
            });
            requests.push((harness.submit(request.clone()), request));
            (0..random.u8(..5)).for_each(|_| harness.step());
            if index % 4 == 3 {
                harness.scheduler.cancel(requests[random.usize(..requests.len())].0);
            }
            assert!(harness.scheduler.stats().running() <= 6);
        }
        harness.finish();
        for (id, request) in &requests {
            let (reply, expected) = (&harness.replies[id], alone(&model, request));
            assert!(expected.ids().starts_with(&reply.ids()), "{name}: {request:?}");
            if reply.outcome.is_some() {
                assert_eq!((reply.ids(), reply.text()), (expected.ids(), expected.text()));
                assert_eq!(reply.summary().finish_reason(), expected.summary().finish_reason());
            }
        }
        assert!(harness.replies.values().filter(|reply| reply.outcome.is_some()).count() >= 12);
    }
}

#[test]
fn rows_of_very_different_lengths_grow_side_by_side() {
    // The first two outgrow their rows, and the third is too long to share their buffers.
    let sizes = [(150, 130), (185, 90), (2100, 40), (3, 100)];
    for (name, options) in both_ways(["families/gemma4", "families/lfm2"]) {
        let (model, prompts) = (model(name), sizes.map(|(length, _)| random_tokens(1, length)));
        let requests = prompts.iter().zip(sizes).map(|(prompt, (_, count))| greedy(prompt, count));
        let replies = Harness::new(&model, options).run_all(requests);
        for ((prompt, (_, count)), reply) in prompts.iter().zip(sizes).zip(replies) {
            assert_eq!(reply.ids(), generate(&model, prompt, exactly(count)), "{name}");
        }
    }
}

/// On CUDA these models have the fused pass, which writes into its rows behind MLX's back.
#[test]
fn rows_that_grow_wrap_around_and_are_reused_leave_their_prefixes_whole() {
    let is_fused = mlx_rs::backend::has_cuda() && std::env::var_os("MLX_RS_CUDA_KERNELS").is_none();
    // The first outgrows its row, and the third is too long to share its buffers.
    let sizes = [(1000, 40), (3, 30), (2100, 12), (40, 3), (6, 20), (1, 9)];
    for (name, options) in both_ways(["llama3", "qwen2"]) {
        let longer =
            |config: &mut serde_json::Value| config["max_position_embeddings"] = 4096.into();
        let model = load(Copy::of(name).edit_json("config.json", longer)).unwrap();
        let mut harness = Harness::new(&model, options.max_rows(3));
        let mut prompts =
            Vec::from_iter((0..).zip(sizes).map(|(n, size)| random_tokens(n, size.0)));
        for turn in 0..2 {
            let requests = prompts.iter().zip(sizes).map(|(prompt, size)| greedy(prompt, size.1));
            let replies = harness.run_all(requests);
            for ((prompt, (_, count)), reply) in prompts.iter_mut().zip(sizes).zip(replies) {
                assert_eq!(reply.ids(), generate(&model, prompt, exactly(count)), "{name}");
                assert!(turn == 0 || reply.summary().cached_tokens() == prompt.len() - 2, "{name}");
                assert_eq!(reply.summary().fused_steps() > 0, is_fused, "{name}");
                prompt.extend(reply.ids().into_iter().chain([7]));
            }
        }
    }
}

#[test]
fn rows_stay_whole_while_others_leave_gaps_between_them() {
    for (name, options) in both_ways(["llama3", "gemma3", "families/lfm2"]) {
        let (model, mut random) = (model(name), fastrand::Rng::with_seed(1));
        let case = |seed| (random_tokens(seed, random.usize(1..14)), random.usize(2..24));
        let cases: Vec<_> = (0..26).map(case).collect();
        let requests = cases.iter().map(|(prompt, count)| greedy(prompt, *count));
        let replies = Harness::new(&model, options.max_rows(20)).run_all(requests);
        for ((prompt, count), reply) in cases.iter().zip(replies) {
            assert_eq!(reply.ids(), generate(&model, prompt, exactly(*count)), "{name}");
        }
    }
}

#[test]
fn a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt() {
    let model = model("llama3");
    let mut harness =
        Harness::new(&model, SchedulerOptions::new().prefill_chunk(30).look_ahead(false));
    let running = harness.submit(greedy(&prompt(), 100));
    harness.step();
    let long = harness.submit(greedy(&random_tokens(1, 900), 1));
    let short = harness.submit(greedy(&random_tokens(2, 20), 1));
    for step in 1..=30 {
        harness.step();
        assert_eq!(harness.replies[&running].tokens.len(), 1 + step);
        assert_eq!(harness.replies[&short].outcome.is_some(), step >= 2);
        assert!(harness.replies[&long].tokens.is_empty());
    }
    harness.step();
    assert_eq!(harness.replies[&long].tokens.len(), 1);
}

#[test]
fn a_cancelled_request_frees_its_row_at_once() {
    let model = model("llama3");
    let mut harness = Harness::new(&model, SchedulerOptions::new().max_rows(1));
    let [first, second, third] = [0; 3].map(|_| harness.submit(greedy(&prompt(), 24)));
    (0..3).for_each(|_| harness.step());
    assert!(harness.scheduler.cancel(first) && harness.scheduler.cancel(second));
    assert!(!harness.scheduler.cancel(first));
    harness.step();
    assert_eq!([first, second, third].map(|id| harness.replies[&id].tokens.len()), [3, 0, 1]);
    harness.finish();
    assert_eq!(harness.replies[&third].ids(), reference_tokens("llama3", "greedy_tokens"));
    assert!(harness.replies[&first].outcome.is_none() && !harness.scheduler.cancel(third));
}

#[test]
fn prefixes_are_reused_whatever_a_model_remembers() {
    for (name, options) in both_ways(KINDS) {
        let (model, system) = (model(name), random_tokens(0, 500));
        let mut harness = Harness::new(&model, options);
        let mut run = |prompt: &[u32]| {
            let reply = harness.run(greedy(prompt, 10));
            assert_eq!(reply.ids(), generate(&model, prompt, exactly(10)), "{name}");
            (reply.summary().cached_tokens(), reply.ids())
        };
        let question = |seed| [&system[..100], &random_tokens(seed, 420)].concat();
        let (cached, answer) = run(&question(1));
        assert_eq!(cached, 0);
        assert!(run(&question(1)).0 >= 512, "{name}: the same prompt");
        assert_eq!(run(&[question(1), answer, vec![7, 8]].concat()).0, 529, "{name}: a next turn");
        // A window or a state has moved on, so only the second that parts here can keep the place.
        run(&question(2));
        assert_eq!(run(&question(3)).0, 100, "{name}: another question");
    }
}

#[test]
fn requests_that_come_together_read_their_shared_start_once() {
    for (name, options) in both_ways(KINDS) {
        let (model, system) = (model(name), random_tokens(0, 200));
        let prompts = [1, 2, 1, 3].map(|seed| [&system[..], &random_tokens(seed, 30)].concat());
        let replies =
            Harness::new(&model, options).run_all(prompts.iter().map(|all| greedy(all, 6)));
        for (index, (prompt, reply)) in prompts.iter().zip(replies).enumerate() {
            assert_eq!(reply.ids(), generate(&model, prompt, exactly(6)), "{name}");
            assert!(index == 0 || reply.summary().cached_tokens() >= 200, "{name} {index}");
        }
    }
}

#[test]
fn a_request_shares_its_start_from_when_it_arrives_until_after_it_is_cancelled() {
    let (model, system) = (model("llama3"), random_tokens(0, 60));
    let prompts = [1, 2].map(|seed| [&system[..], &random_tokens(seed, 30)].concat());
    let cases = [(1, false), (2, false), (3, false), (6, false), (6, true)];
    for ((steps, is_cancelled), options) in both_ways(cases) {
        let mut harness = Harness::new(&model, options);
        harness.submit(greedy(&prompt(), 20));
        harness.step();
        let first = harness.submit(greedy(&prompts[0], 20));
        (0..steps).for_each(|_| harness.step());
        if is_cancelled {
            harness.scheduler.cancel(first);
        }
        let reply = harness.run(greedy(&prompts[1], 6));
        assert_eq!(reply.ids(), generate(&model, &prompts[1], exactly(6)));
        assert_eq!(reply.summary().cached_tokens(), 60, "after {steps} steps");
    }
}

#[test]
fn a_reply_ends_as_it_does_in_generate() -> Result<()> {
    let model = model("llama3");
    let new = GenerateOptions::new;
    let text = alone(&model, &greedy(&prompt(), 24)).text();
    let stop: String = text.chars().skip(text.chars().count() / 2).take(3).collect();
    let cases = [
        (prompt(), new().max_tokens(0), FinishReason::MaxTokens),
        (prompt(), exactly(1), FinishReason::MaxTokens),
        (prompt(), exactly(24).stop(stop), FinishReason::StopString),
        (random_tokens(0, 1020), exactly(99), FinishReason::ContextFull),
        (random_tokens(0, 1024), exactly(99), FinishReason::ContextFull),
    ];
    for ((prompt, options, reason), way) in both_ways(&cases) {
        let request = Request::new(prompt.clone()).options(options.clone());
        let reply = Harness::new(&model, way).run(request);
        let mut expected = model.generate(prompt, options.clone())?.text(&TOKENIZER);
        assert_eq!(reply.text(), expected.by_ref().collect::<Result<String>>()?);
        assert_eq!(reply.summary().finish_reason(), Some(*reason));
        assert_eq!(reply.summary().generated_tokens(), expected.summary().generated_tokens());
    }
    let ended = alone(&model, &Request::new(prompt()).logit_bias(2, 100.0));
    assert_eq!(ended.summary().finish_reason(), Some(FinishReason::EndOfText));
    assert!(ended.tokens.is_empty() && ended.pieces.is_empty());
    Ok(())
}

#[test]
fn a_special_token_that_ends_the_reasoning_splits_the_reply() -> Result<()> {
    let folder = Copy::of("qwen3").edit_json("tokenizer.json", |tokenizer| {
        let token = tokenizer["added_tokens"][1]["content"].as_str().unwrap().to_owned();
        *tokenizer =
            serde_json::from_str(&tokenizer.to_string().replace(&token, "</think>")).unwrap();
    });
    let template =
        "{# <|im_start|> </think> #}{{ messages[0].content }}<|im_start|>assistant\n<think>\n";
    std::fs::write(folder.file("chat_template.jinja"), template)?;
    let (model, tokenizer) = (model("qwen3"), tokenizer(folder.as_ref().to_str().unwrap()));
    let id = |text| tokenizer.token_id(text).unwrap();
    let request = Request::chat(&tokenizer, &[Message::user("Who?")], ())?.options(exactly(3));
    let mut harness = Harness::of(Scheduler::new(&model, &tokenizer, ())?);
    let thinking = harness.run(request.clone().logit_bias(id("x"), 100.0));
    assert_eq!(thinking.pieces, vec![Piece::Reasoning("x".into()); 3]);

    // The penalty wears the mark's bias down, until another token wins.
    let marked = request.clone().options(exactly(60)).frequency_penalty(2.0);
    let reply = harness.run(marked.logit_bias(id("</think>"), 100.0).logit_bias(id("x"), 60.0));
    assert_eq!(reply.ids()[0], id("</think>"));
    assert!(reply.text().contains('x'), "{reply:?}");

    // A constraint closes the reasoning in the prompt.
    let held = harness.run(request.clone().constraint(Constraint::regex(&tokenizer, "x")?));
    assert_eq!(held.text(), "x");
    assert!(held.summary().prompt_tokens() > request.prompt().len());
    Ok(())
}

#[test]
fn a_bad_request_or_option_is_named() -> Result<()> {
    let (model, recurrent) = (model("llama3"), model("families/lfm2"));
    let mut scheduler = Scheduler::new(&model, &TOKENIZER, ())?;
    let new = || Request::new(vec![1]);
    for (request, cause) in [
        (Request::new(Vec::new()), "the prompt: there are no tokens"),
        (Request::new(vec![384]), "token 384 is outside"),
        (Request::new(vec![1; 1025]), "1025 tokens do not fit the context of 1024"),
        (new().options(GenerateOptions::new().top_p(2.0)), "top-p is 2"),
        (new().presence_penalty(2.5), "presence penalty is 2.5"),
        (new().frequency_penalty(f64::NAN), "frequency penalty is NaN"),
        (new().logit_bias(384, 1.0), "logit bias: token 384"),
        (new().logit_bias(1, f64::NEG_INFINITY), "logit bias is -inf"),
        (new().logprobs(21), "21 top log-probabilities"),
    ] {
        assert_error(scheduler.submit(request), &[cause]);
    }
    assert!(scheduler.is_idle() && scheduler.step().is_empty());

    let new = SchedulerOptions::new;
    for (options, cause) in [
        (new().max_rows(0), "number of rows"),
        (new().prefill_chunk(0), "prefill chunk"),
        (new().context_length(0), "context length"),
        (new().draft_tokens(33), "33 draft tokens"),
        (new().memory_budget(1000), "memory budget is 1000 bytes"),
        (new().draft_model(&recurrent), "recurrent state"),
    ] {
        assert_error(Scheduler::new(&model, &TOKENIZER, options), &[cause]);
    }
    assert_error(Scheduler::new(&recurrent, &TOKENIZER, new().prompt_lookup(true)), &["recurrent"]);

    let most = new().max_rows(usize::MAX).prefill_chunk(usize::MAX).memory_budget(usize::MAX);
    let replies = Harness::new(&model, most).run_all([0; 3].map(|_| greedy(&prompt(), 24)));
    assert_eq!(replies[2].ids(), reference_tokens("llama3", "greedy_tokens"));
    Ok(())
}
