//! The memory budget. The harness checks it after every step.

use mlx_lm::{FinishReason, Request, SchedulerOptions};
use mlx_rs::{Device, backend, memory};

use super::batching::KINDS;
use super::{Harness, both_ways, greedy, random_tokens};
use crate::fixtures::{exactly, generate, model};
use crate::support::{assert_error, isolated, skip};

/// What a model's cache takes for 1,024 positions.
fn budget_for(model: &mlx_lm::Model) -> usize {
    let mut cache = model.new_cache();
    let tokens = model.generate_cached(&random_tokens(0, 700), &mut cache, exactly(1));
    assert_eq!(tokens.unwrap().count(), 1);
    cache.nbytes()
}

#[test]
fn requests_that_do_not_fit_wait_and_lose_nothing() {
    for (name, options) in both_ways(["llama3", "families/lfm2"]) {
        let model = model(name);
        let mut harness = Harness::new(&model, options.memory_budget(budget_for(&model)));
        let prompts = [1, 2, 3, 4].map(|seed| random_tokens(seed, 20));
        let ids = prompts.each_ref().map(|prompt| harness.submit(greedy(prompt, 250)));
        (0..10).for_each(|_| harness.step());
        let stats = harness.scheduler.stats();
        assert_eq!((stats.running(), stats.waiting()), (3, 1), "{name}");
        // All three outgrow their rows, and only two fit larger ones.
        harness.finish();
        assert!(harness.scheduler.stats().preemptions() > 0, "{name}");
        for (id, prompt) in ids.iter().zip(&prompts) {
            assert_eq!(harness.replies[id].ids(), generate(&model, prompt, exactly(250)), "{name}");
        }
    }
}

#[test]
fn a_prompt_that_could_never_fit_is_refused_and_a_reply_stops_at_the_budget() {
    let model = model("llama3");
    let options = SchedulerOptions::new().memory_budget(budget_for(&model));
    let mut harness = Harness::new(&model, options);
    let most = harness.scheduler.context_length();
    assert!((400..1024).contains(&most), "{most}");
    let too_long = Request::new(random_tokens(0, most + 1));
    assert_error(harness.scheduler.submit(too_long), &["do not fit", "memory budget"]);
    let reply = harness.run(greedy(&random_tokens(0, most - 5), 99));
    assert_eq!(reply.summary().finish_reason(), Some(FinishReason::ContextFull));
    assert_eq!(reply.tokens.len(), 6);
}

#[test]
fn the_prefix_that_was_used_longest_ago_goes_first() {
    let model = model("llama3");
    let options = SchedulerOptions::new().memory_budget(budget_for(&model));
    let mut harness = Harness::new(&model, options);
    let mut cached =
        |seed| harness.run(greedy(&random_tokens(seed, 256), 1)).summary().cached_tokens();
    // Each takes a quarter of the budget.
    assert_eq!([1, 2, 3, 4, 1, 5, 1, 2].map(&mut cached), [0, 0, 0, 0, 255, 0, 255, 0]);
}

#[test]
fn the_reported_memory_is_all_that_is_held() {
    if backend::has_cuda() || backend::has_metal() {
        return skip("a GPU's allocator rounds buffers as small as these up to twice their size");
    }
    isolated(|| {
        for name in KINDS {
            let model = model(name);
            let options = SchedulerOptions::new().memory_budget(2 * budget_for(&model));
            let before = memory::active()?;
            let mut harness = Harness::new(&model, options);
            for seed in 0..10 {
                harness.submit(greedy(&random_tokens(seed, 20 + 15 * seed as usize), 20));
            }
            while !harness.scheduler.is_idle() {
                harness.step();
                mlx_rs::Stream::current()?.synchronize()?;
                let (held, stats) = (memory::active()? - before, harness.scheduler.stats());
                // Buffers are rounded up to pages.
                assert!(held <= stats.memory() * 5 / 4 + (64 << 10), "{name}: {held} {stats:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_step_writes_in_place() {
    isolated(|| {
        // On a GPU, a model this small is a whole pass behind the host, and so still reads the buffers.
        Device::cpu().set_default();
        let model = model("llama3");
        let mut harness = Harness::new(&model, SchedulerOptions::new().prefill_chunk(1024));
        for seed in 0..8 {
            harness.submit(greedy(&random_tokens(seed, 500), 40));
        }
        (0..10).for_each(|_| harness.step());
        let (stats, before) = (harness.scheduler.stats(), memory::active()?);
        memory::reset_peak()?;
        (0..10).for_each(|_| harness.step());
        let buffers = 2 * model.config().layer_count();
        let one_buffer = (stats.memory() - stats.prefix_memory()) / buffers;
        assert!(
            memory::peak()? - before < one_buffer / 2,
            "{} {one_buffer}",
            memory::peak()? - before
        );
        Ok(())
    });
}
