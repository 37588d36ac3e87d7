//! Saving a run without its frozen weights.

use std::path::PathBuf;

use mlx_rs::io::{Checkpoint, SaveOptions};
use mlx_rs::nn::lora::{self, LoraOptions};
use mlx_rs::nn::{BatchNorm, Linear, Module};
use mlx_rs::ops::Quantization;
use mlx_rs::optim::{AdamW, AdamWOptions, load_state, save_state, save_state_without_frozen};
use mlx_rs::prelude::*;

use crate::harness::{Fixture, assert_trees_near, seeded, snapshot};
use crate::support::{self, assert_error, isolated};

type Model = (Linear, BatchNorm, Linear);

#[derive(Tree)]
struct Trainer {
    model: Model,
    optimizer: AdamW,
}

impl Trainer {
    fn new(model: Model) -> Result<Self> {
        let options = AdamWOptions::new().bias_correction(true);
        Ok(Self { optimizer: AdamW::new(&model, 0.05, options)?, model })
    }

    fn step(&mut self, x: &Array) -> Result<()> {
        let loss = |model: &mut Model| model.forward(x)?.square()?.mean(..);
        let (_, gradients) = nn::value_and_grad(&mut self.model, loss)?;
        self.optimizer.update(&mut self.model, &gradients)
    }
}

fn model(input: i32, hidden: i32, output: i32) -> Result<Model> {
    let norm = BatchNorm::new(hidden, ())?;
    Ok((Linear::new(input, hidden, ())?, norm, Linear::new(hidden, output, ())?))
}

fn sample() -> PathBuf {
    support::data("nn/training-state-without-frozen-v1.safetensors")
}

/// The model with which PyTorch began the sample's run.
fn sample_model() -> Result<Model> {
    let mut model = model(4, 6, 2)?;
    nn::load(&mut model, Fixture::open("frozen_state_results")?.named("run", "start"), ())?;
    nn::set_trainable(&mut model, |path| path.starts_with("2."));
    Ok(model)
}

#[test]
fn a_lora_run_resumes_bit_for_bit_from_a_small_file() {
    seeded(|| {
        let (mut base, folder) = (model(512, 256, 64)?, tempfile::tempdir()?);
        let format = Quantization::affine(64, 4)?;
        nn::quantize(&mut base, |path, _| (path == "2").then_some(format))?;
        let adapted = || {
            let mut model = base.clone();
            lora::attach(&mut model, |_| true, LoraOptions::new().rank(1).dropout(0.2))?;
            Trainer::new(model)
        };
        let run = |trainer: &mut Trainer| {
            (0..3).try_for_each(|_| trainer.step(&random::normal([8, 512], ())?))
        };
        let (small, whole) = (folder.path().join("small"), folder.path().join("whole"));
        let mut unbroken = adapted()?;
        run(&mut unbroken)?;
        save_state_without_frozen(&small, &unbroken)?;
        save_state(&whole, &unbroken)?;
        run(&mut unbroken)?;

        // The adapters with their two averages, the running statistics, and a header.
        let most = 4 * (3 * (512 + 256 + 256 + 64) + 2 * 256) + 4096;
        assert!(small.metadata()?.len() < most && whole.metadata()?.len() > 4 * 512 * 256);
        for path in [small, whole] {
            let mut resumed = adapted()?;
            load_state(&path, &mut resumed)?;
            run(&mut resumed)?;
            assert_eq!(snapshot(&resumed), snapshot(&unbroken));
        }
        Ok(())
    });
}

#[test]
fn the_sample_of_version_1_resumes_as_in_pytorch() {
    isolated(|| {
        let (mut trainer, folder) = (Trainer::new(sample_model()?)?, tempfile::tempdir()?);
        load_state(sample(), &mut trainer)?;
        assert_eq!(random::state()?.to_vec::<u32>()?, [7, 42]);

        let copy = folder.path().join("run.safetensors");
        save_state_without_frozen(&copy, &trainer)?;
        let contents = |path| -> anyhow::Result<_> {
            let file = Checkpoint::open(path, ())?;
            let mut metadata = file.metadata().clone();
            let frozen = metadata.remove("mlx-rs.frozen").unwrap().to_string();
            let frozen: serde_json::Value = serde_json::from_str(&frozen)?;
            Ok((metadata, frozen, snapshot(&file.read_all(())?)))
        };
        assert_eq!(contents(copy)?, contents(sample())?);

        let recorded = Fixture::open("frozen_state_results")?;
        recorded.list("run", "in")[0].unstack(0)?.iter().try_for_each(|x| trainer.step(x))?;
        assert_trees_near("the model", &trainer.model, &recorded.named("run", "end"), 1e-4);
        Ok(())
    });
}

#[test]
fn a_run_that_could_not_go_on_exactly_is_refused_and_unchanged() {
    isolated(|| {
        let refuse = |path: &PathBuf, model: Model, fragments: &[&str]| -> Result<()> {
            let mut trainer = Trainer::new(model)?;
            let before = (snapshot(&trainer), snapshot(&random::state()?));
            assert_error(load_state(path, &mut trainer), fragments);
            assert_eq!((snapshot(&trainer), snapshot(&random::state()?)), before);
            Ok(())
        };
        let mut other_base = sample_model()?;
        other_base.0 = Linear::new(4, 6, ())?;
        nn::freeze(&mut other_base.0);
        refuse(&sample(), other_base, &[r#"dtypes for "model.0.bias", "model.0.weight";"#])?;

        let mut thawed = sample_model()?;
        nn::unfreeze(&mut thawed.1);
        refuse(&sample(), thawed, &[r#""model.1.bias", "model.1.weight", which"#, "not frozen"])?;

        let folder = tempfile::tempdir()?;
        let path = folder.path().join("run.safetensors");
        for name in ["model.2.weight", "model.1.running_mean"] {
            let mut file = Checkpoint::open(sample(), ())?;
            file.retain(|tensor| !tensor.name().ends_with(name));
            file.save(&path, ())?;
            refuse(&path, sample_model()?, &[&format!("missing: {name:?}")])?;
        }
        for (key, value, cause) in [
            ("mlx-rs.version", "2", r#"version "2""#),
            ("mlx-rs.frozen", "{", "list of frozen weights"),
            ("mlx-rs.frozen", "{}", r#"missing: "model.0.weight""#),
        ] {
            Checkpoint::open(sample(), ())?.save(&path, SaveOptions::new().metadata(key, value))?;
            refuse(&path, sample_model()?, &[cause])?;
        }
        Ok(())
    });
}
