//! What goes through the model, and when.

use std::sync::{Arc, Mutex};

use mlx_lm::{Decoder, LoadOptions, Memory, Model, Pass, SchedulerOptions, Source};
use mlx_rs::nn::Embedding;
use mlx_rs::prelude::*;

use super::{Harness, greedy, random_tokens};
use crate::fixtures::path;

/// It notes how many tokens each pass has.
#[derive(Clone, Tree)]
struct Counter {
    #[tree(rename = "model.embed_tokens")]
    table: Embedding,
    #[tree(skip)]
    passes: Arc<Mutex<Vec<usize>>>,
}

impl Decoder for Counter {
    fn memory(&self) -> Vec<Memory> {
        vec![Memory::None; 2]
    }

    fn embed(&self, tokens: &Array) -> Result<Array> {
        self.passes.lock().unwrap().push(tokens.size());
        self.table.forward(tokens)
    }

    fn layers(&self, x: Array, pass: &mut Pass<'_>) -> Result<Array> {
        (0..2).try_fold(x, |x, _| pass.block(&(), x, |(), x, _| Ok(x.clone())))
    }

    fn norm(&self, x: &Array) -> Result<Array> {
        Ok(x.clone())
    }

    fn head(&self, x: &Array) -> Result<Array> {
        self.table.as_linear(x)
    }

    fn rename(&self, name: &str) -> Option<String> {
        name.contains("embed_tokens").then(|| name.to_owned())
    }
}

/// The sizes of the passes of each step. Two requests start together, and a third a step later.
fn passes(options: SchedulerOptions<'_>) -> Result<Vec<Vec<usize>>> {
    let counter = Counter { table: Embedding::new(384, 64)?, passes: Arc::default() };
    let passes = Arc::clone(&counter.passes);
    let load = LoadOptions::new().architecture("llama", move |_| Ok(counter.clone()));
    let model = Model::load(&Source::open(path("llama3"))?, load)?;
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
