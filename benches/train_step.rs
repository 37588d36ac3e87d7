//! Times the compiled step of the `train` example. `scripts/bench/train_step.py` runs it beside
//! Python MLX and PyTorch.
//!
//! With `--serve`, each line of input is a number of steps to take, and gets one line of JSON back.

mod support;
#[path = "../examples/train/trainer.rs"]
mod trainer;

use std::time::Instant;
use std::{env, io};

use mlx_rs::memory;
use mlx_rs::prelude::*;
use serde_json::json;
use trainer::Trainer;

fn main() -> anyhow::Result<()> {
    support::require_release_build()?;
    random::seed(0)?;
    let bytes = include_bytes!("../LICENSE");
    let text = Array::from_slice(bytes, bytes.len())?;
    let (mut trainer, step) = (Trainer::new()?, compile_mut(Trainer::step));

    let mut round = |steps: usize| -> anyhow::Result<()> {
        anyhow::ensure!(steps > 0, "a round needs at least one step");
        let (mut seconds, mut last_loss) = (Vec::with_capacity(steps), f32::NAN);
        memory::reset_peak()?;
        for _ in 0..steps {
            let start = Instant::now();
            let loss = step.call(&mut trainer, &text)?;
            eval((&loss, &trainer))?;
            last_loss = loss.item()?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        Stream::current()?.synchronize()?;
        let report = json!({
            "device": Device::current().to_string(),
            "seconds": support::median(seconds),
            "loss": last_loss,
            "peak_bytes": memory::peak()?,
            "active_bytes": memory::active()?,
        });
        println!("{report}");
        Ok(())
    };
    if env::args().any(|argument| argument == "--serve") {
        io::stdin().lines().try_for_each(|line| round(line?.parse()?))
    } else {
        round(5).and_then(|()| round(50))
    }
}
