//! How long a `Drop` and an operation can take while another thread reads a 1,000-token prompt on
//! the CPU. The argument is a model, by default SmolLM2 135M.

use std::hint::black_box;
use std::time::{Duration, Instant};
use std::{env, thread};

use mlx_lm::{GenerateOptions, Model, Source};
use mlx_rs::prelude::*;

const ROUNDS: usize = 7;

/// In seconds: the prompt, the longest drop, and the longest wait to build an operation.
fn round(model: &Model) -> Result<[f64; 3]> {
    let prompt = Vec::from_iter((0..1000).map(|at| at * 7919 % model.config().vocab_size() as u32));
    let read = || -> Result<Duration> {
        let start = Instant::now();
        model.generate(&prompt, GenerateOptions::new().max_tokens(1))?.next().transpose()?;
        Ok(start.elapsed())
    };
    let x = Array::scalar(1.0f32)?;
    let (mut longest_drop, mut longest_build) = (Duration::ZERO, Duration::ZERO);
    thread::scope(|scope| {
        let reader = scope.spawn(read);
        while !reader.is_finished() {
            let start = Instant::now();
            let sum = black_box((&x + &x)?);
            longest_build = longest_build.max(start.elapsed());
            // A pause before each, or the drop would always find the lock that the build had left.
            thread::sleep(Duration::from_micros(200));
            let start = Instant::now();
            drop(sum);
            longest_drop = longest_drop.max(start.elapsed());
            thread::sleep(Duration::from_micros(200));
        }
        Ok([reader.join().unwrap()?, longest_drop, longest_build].map(|time| time.as_secs_f64()))
    })
}

fn main() -> Result<()> {
    Device::cpu().set_default();
    let name = env::args().skip(1).find(|argument| !argument.starts_with("--"));
    let source = Source::open(name.as_deref().unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct"))?;
    let model = Model::load(&source, ())?;
    round(&model)?;
    let rounds = (0..ROUNDS).map(|_| round(&model)).collect::<Result<Vec<_>>>()?;
    let sorted = |column: usize| {
        let mut times = Vec::from_iter(rounds.iter().map(|round| round[column]));
        times.sort_by(f64::total_cmp);
        times
    };
    let prompt = sorted(0)[ROUNDS / 2];
    println!("prompt: {prompt:.3} s");
    for (name, times) in [("drop", sorted(1)), ("build", sorted(2))] {
        let [median, worst] =
            [times[ROUNDS / 2], times[ROUNDS - 1]].map(|time| 100.0 * time / prompt);
        println!(
            "longest {name}: {median:.4}% of that as a median, and {worst:.4}% in the worst round"
        );
    }
    Ok(())
}
