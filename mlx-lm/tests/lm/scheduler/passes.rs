//! What goes through the model, and when.

use std::sync::{Arc, Mutex};

use mlx_lm::{LoadOptions, Memory, SchedulerOptions};
use mlx_rs::prelude::*;

use super::{Harness, greedy, random_tokens};
use crate::toy::{idle, toy};

/// The sizes of the passes of each step. Two requests start together, and a third a step later.
fn passes(options: SchedulerOptions<'_>) -> Result<Vec<Vec<usize>>> {
    let passes = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&passes);
    let model = toy(&[Memory::None; 2], LoadOptions::new(), move |x, pass| {
        noted.lock().unwrap().push(pass.tokens().size());
        (0..2).try_fold(x, |x, _| pass.block(&(), x, idle))
    })?;
    let (mut harness, mut steps) = (Harness::new(&model, options), Vec::new());
    harness.submit(greedy(&random_tokens(1, 10), 4));
    harness.submit(greedy(&random_tokens(2, 20), 2));
    while !harness.scheduler.is_idle() {
        if steps.len() == 1 {
            harness.submit(greedy(&random_tokens(3, 25), 3));
        }
        passes.lock().unwrap().clear();
        harness.step();
        steps.push(passes.lock().unwrap().clone());
    }
    Ok(steps)
}

#[test]
fn short_prompts_share_a_pass_with_each_other_and_with_the_replies() -> Result<()> {
    assert_eq!(passes(SchedulerOptions::new().look_ahead(false))?, [[30], [27], [2], [2]]);
    Ok(())
}

#[test]
fn looking_ahead_starts_a_pass_early_but_none_past_a_limit() -> Result<()> {
    let expected = [&[30, 2][..], &[26], &[2], &[1], &[]];
    assert_eq!(passes(SchedulerOptions::new().look_ahead(true))?, expected);
    Ok(())
}
