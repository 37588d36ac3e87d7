//! Gradients of models, and saving and resuming a run.

use std::panic::{AssertUnwindSafe, catch_unwind};

use mlx_rs::io::{self, Checkpoint, SaveOptions};
use mlx_rs::memory;
use mlx_rs::nn::{Activation, BatchNorm, Dropout, Linear, Module};
use mlx_rs::optim::{AdamW, AdamWOptions, cosine_decay, load_state, save_state};
use mlx_rs::prelude::*;

use crate::harness::{Fixture, assert_trees_near, snapshot};
use crate::support::{self, assert_error};

#[derive(Clone, Tree)]
struct Trainer<M> {
    model: M,
    optimizer: AdamW,
}

impl<M: Module> Trainer<M> {
    fn new(model: M) -> Result<Self> {
        let options = AdamWOptions::new().bias_correction(true);
        Ok(Self { optimizer: AdamW::new(&model, cosine_decay(0.1, 10, 0.0)?, options)?, model })
    }

    fn step(&mut self, (): &()) -> Result<()> {
        let loss = |m: &mut M| m.forward(&random::normal([8, 4], ())?)?.square()?.mean(..);
        let (_, gradients) = nn::value_and_grad(&mut self.model, loss)?;
        self.optimizer.update(&mut self.model, &gradients)
    }
}

type Noisy = (Linear, BatchNorm, Activation, Dropout, Linear);

/// A run that depends on buffers, random draws, a schedule and the optimizer's slots.
fn noisy_trainer() -> Result<Trainer<Noisy>> {
    let (first, norm) = (Linear::new(4, 6, ())?, BatchNorm::new(6, ())?);
    Trainer::new((first, norm, Activation::Gelu, Dropout::new(0.3)?, Linear::new(6, 2, ())?))
}

#[test]
fn a_resumed_run_is_bit_identical_to_an_unbroken_one() {
    support::isolated(|| {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("run.safetensors");
        for is_compiled in [false, true] {
            let run = |trainer: &mut Trainer<Noisy>| {
                let compiled = compile_mut(Trainer::step);
                (0..4).try_for_each(|_| {
                    if is_compiled { compiled.call(trainer, &()) } else { trainer.step(&()) }
                })
            };
            let mut unbroken = noisy_trainer()?;
            run(&mut unbroken)?;
            save_state(&path, &unbroken)?;
            let halfway = snapshot(&unbroken);
            run(&mut unbroken)?;
            assert_ne!(snapshot(&unbroken)["model.1.running_var"], halfway["model.1.running_var"]);

            let mut resumed = noisy_trainer()?;
            load_state(&path, &mut resumed)?;
            run(&mut resumed)?;
            assert_eq!(snapshot(&resumed), snapshot(&unbroken));
        }
        Ok(())
    });
}

#[test]
fn the_sample_of_version_1_resumes_as_in_python_mlx() {
    support::isolated(|| {
        let sample = support::data("nn/training-state-v1.safetensors");
        let (mut trainer, folder) = (Trainer::new(Linear::new(4, 2, ())?)?, tempfile::tempdir()?);
        load_state(&sample, &mut trainer)?;

        let copy = folder.path().join("run.state");
        save_state(&copy, &trainer)?;
        let (sample, copy) = (Checkpoint::open(sample, ())?, Checkpoint::open(copy, ())?);
        assert_eq!(copy.metadata(), sample.metadata());
        assert_eq!(snapshot(&copy.read_all(())?), snapshot(&sample.read_all(())?));

        (0..3).try_for_each(|_| trainer.step(&()))?;
        let expected = Fixture::open("checkpoint_results")?.named("resumed", "param");
        assert_trees_near("the model", &trainer.model, &expected, 1e-4);
        Ok(())
    });
}

#[test]
fn a_refused_state_changes_neither_the_run_nor_the_random_key() {
    support::isolated(|| {
        let (sample, folder) =
            (support::data("nn/training-state-v1.safetensors"), tempfile::tempdir()?);
        let mut trainer = Trainer::new(Linear::new(4, 3, ())?)?;
        let before = (snapshot(&trainer), snapshot(&random::state()?));
        assert_error(
            load_state(&sample, &mut trainer),
            &["training-state-v1", "model.bias", "optimizer.weight.v"],
        );

        let path = folder.path().join("run.safetensors");
        Checkpoint::open(&sample, ())?
            .save(&path, SaveOptions::new().metadata("mlx-rs.version", "2"))?;
        assert_error(load_state(&path, &mut trainer), &[r#"version "2""#, "reads 1"]);
        io::save_weights(&path, &trainer, ())?;
        assert_error(load_state(&path, &mut trainer), &["holds plain weights, not training state"]);
        assert_eq!((snapshot(&trainer), snapshot(&random::state()?)), before);
        Ok(())
    });
}

#[test]
fn a_save_that_fails_leaves_the_previous_one_whole() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run.safetensors");
    save_state(&path, &noisy_trainer()?)?;
    let before = std::fs::read(&path)?;
    let singular = linalg::inv(&ops::zeros([2, 2], Dtype::Float32)?)?;
    assert!(save_state(&path, &(noisy_trainer()?, singular)).is_err());
    assert_eq!((std::fs::read(&path)?, std::fs::read_dir(&folder)?.count()), (before, 1));
    Ok(())
}

#[test]
fn a_loss_that_fails_or_panics_gives_the_model_its_parameters_back() -> Result<()> {
    let mut model = Linear::new(4, 2, ())?;
    let (before, x) = (snapshot(&model), ops::ones([3, 5], Dtype::Float32)?);
    assert_error(nn::value_and_grad(&mut model, |m| m.forward(&x)), &["5", "4"]);
    let panicking = |_: &mut Linear| -> Result<Array> { panic!("in the loss") };
    assert!(catch_unwind(AssertUnwindSafe(|| nn::value_and_grad(&mut model, panicking))).is_err());
    assert_eq!(snapshot(&model), before);

    nn::freeze(&mut model);
    assert_error(nn::value_and_grad(&mut model, |_| x.sum(..)), &["no trainable parameters"]);
    Ok(())
}

#[test]
fn memory_stays_flat_over_many_steps() {
    support::isolated(|| {
        let (mut trainer, compiled) = (noisy_trainer()?, compile_mut(Trainer::step));
        let mut run = |steps| {
            for _ in 0..steps {
                compiled.call(&mut trainer, &())?;
                trainer.step(&())?;
                eval(&trainer)?;
            }
            Stream::current()?.synchronize()?;
            memory::active()
        };
        // A step that leaked even one scalar would add more than this.
        let (early, late) = (run(5)?, run(300)?);
        assert!(late < early + 1000, "{early} bytes became {late}");
        Ok(())
    });
}
