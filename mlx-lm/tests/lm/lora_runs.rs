//! Validating, saving and resuming a run, and the two ways to train in less memory.

use std::fs;
use std::path::Path;

use mlx_lm::lora::{self, DataOptions, Dataset, TrainOptions};
use mlx_lm::{LoadOptions, Model, Source};
use mlx_rs::compare::CompareOptions;
use mlx_rs::io::{self, Checkpoint, Format, SaveOptions};
use mlx_rs::nn::trainable_parameters;
use mlx_rs::ops::{Quantization, QuantizationMode};
use mlx_rs::prelude::*;
use mlx_rs::{assert_close, memory, tree};
use serde_json::{Value, json};

use crate::fixtures::{self, Copy, families, model, path, tokenizer};
use crate::support::{assert_error, isolated};

fn dataset(name: &str) -> Dataset {
    Dataset::load(path(name), &tokenizer("llama3")).unwrap()
}

/// Seven texts of different lengths.
fn uneven() -> Dataset {
    let line = |count| format!("{}\n", json!({ "text": "The ships arrived. ".repeat(count) }));
    Dataset::parse(&(1..=7).map(line).collect::<String>(), &tokenizer("llama3")).unwrap()
}

/// The settings that the sample of a saved run was made with.
fn resuming(folder: &Copy) -> TrainOptions {
    TrainOptions::new().rank(2).layers(1).learning_rate(1e-3).output(folder.as_ref()).resume(true)
}

/// The losses and the adapters of a whole run. It seeds the process, so its tests are isolated.
fn run(base: &Model, data: &Dataset, options: TrainOptions) -> Result<(Array, nn::Gradients)> {
    let mut model = base.clone();
    random::seed(3)?;
    let losses = lora::train(&mut model, data, options)?.collect::<Result<Vec<_>>>()?;
    Ok((Array::from_slice(&losses, losses.len())?, trainable_parameters(&model)))
}

fn steps_saved_in(folder: &Path, data: &Dataset, options: TrainOptions) -> Result<usize> {
    Ok(lora::train(&mut model("llama3"), data, options.output(folder).resume(true))?.losses().len())
}

#[test]
fn a_stored_run_goes_on_as_in_pytorch() {
    isolated(|| {
        let (data, expected) = (dataset("training/data"), fixtures::json("training/resumed.json"));
        for (batch_size, accumulate, checkpointing) in [(4, 1, false), (1, 4, false), (2, 2, true)]
        {
            let (folder, mut model) = (Copy::of("training/run-v1"), model("llama3"));
            let options = resuming(&folder).steps(5).batch_size(batch_size).accumulate(accumulate);
            let options =
                options.validation(dataset("training/data/valid.jsonl")).validate_every(1);
            let mut training =
                lora::train(&mut model, &data, options.gradient_checkpointing(checkpointing))?;
            assert_eq!(training.by_ref().collect::<Result<Vec<_>>>()?, training.losses()[2..]);
            let (steps, validations): (Vec<_>, Vec<_>) =
                training.validation_losses().iter().copied().unzip();
            assert_eq!(steps, [0, 2, 3, 4, 5]);
            for (key, found) in [("losses", training.losses()), ("validation_losses", &validations)]
            {
                for step in 0..3 {
                    let error = f64::from(found[2 + step]) - expected[key][step].as_f64().unwrap();
                    assert!(error.abs() < 1e-4, "{key}: {found:?}");
                }
            }
        }
        Ok(())
    });
}

#[test]
fn an_interrupted_run_equals_an_unbroken_one() {
    isolated(|| {
        Device::cpu().set_default();
        let (data, valid) = (uneven(), dataset("training/data/valid.jsonl"));
        let options = TrainOptions::new().steps(8).batch_size(3).learning_rate(1e-3).save_every(2);
        let options = options.validation(valid).validate_every(3);
        let finish = |mut model: Model, options: TrainOptions| {
            let mut training = lora::train(&mut model, &data, options)?;
            training.by_ref().collect::<Result<Vec<_>>>()?;
            let losses = (training.losses().to_vec(), training.validation_losses().to_vec());
            Ok::<_, Error>((losses, trainable_parameters(training.model())))
        };
        let quantized = LoadOptions::new().quantize(Quantization::affine(32, 4)?);
        let experts = Model::load(&Source::open(path("families/qwen3_moe"))?, quantized)?;
        for base in [model("llama3"), experts] {
            random::seed(1)?;
            let (losses, adapters) = finish(base.clone(), options.clone())?;
            assert_eq!(Vec::from_iter(losses.1.iter().map(|&(step, _)| step)), [0, 3, 6, 8]);
            // The first loses a step and goes on within a pass. The second stops between two.
            for (stop, saves_by_hand, kept) in [(5, false, 4), (3, true, 3)] {
                let (folder, mut model) = (tempfile::tempdir()?, base.clone());
                let options = options.clone().output(folder.path());
                random::seed(1)?;
                let mut training = lora::train(&mut model, &data, options.clone())?;
                training.by_ref().take(stop).collect::<Result<Vec<_>>>()?;
                if saves_by_hand {
                    training.save_state(&folder)?;
                }
                random::seed(2)?;
                let options = options.resume(true);
                let saved = lora::train(&mut base.clone(), &data, options.clone())?.losses().len();
                let resumed = finish(base.clone(), options)?;
                assert_eq!((saved, &resumed.0), (kept, &losses));
                assert_close!(resumed.1, &adapters, CompareOptions::new().max_abs_diff(0.0));
            }
        }
        Ok(())
    });
}

#[test]
fn another_run_is_not_resumed_or_overwritten() -> Result<()> {
    let (folder, data) = (Copy::of("training/run-v1"), dataset("training/data"));
    let (mut base, same) = (model("llama3"), || resuming(&folder));
    let empty = tempfile::tempdir()?;
    for (options, cause) in [
        (same().rank(3), "rank is 2, not 3"),
        (same().scale(2.0), "scale is 20, not 2"),
        (same().layers(2), "layers is 1, not 2"),
        (same().accumulate(2), "is 4, not 8"),
        (same().steps(1), "has made 2 steps"),
        (same().resume(false), "an earlier run"),
        (same().output(empty.path()), "no run to resume"),
        (same().resume(false).output(folder.file("adapter_config.json/a")), "cannot write to"),
        (same().save_every(0), "one step apart"),
        (same().validate_every(0), "one step apart"),
        (same().accumulate(0), "accumulation is 0"),
        (TrainOptions::new().resume(true), "output folder"),
    ] {
        assert_error(lora::train(&mut base, &data, options), &[cause]);
    }
    let all_turns = DataOptions::new().all_turns(true);
    let all_turns = Dataset::load_with(path("training/data"), &tokenizer("llama3"), all_turns)?;
    for other in [uneven(), all_turns] {
        assert_error(lora::train(&mut base, &other, same()), &["other examples"]);
    }
    let long = json!({ "text": "🦀".repeat(300) }).to_string();
    let long = same().validation(Dataset::parse(&long, &tokenizer("llama3"))?);
    assert_error(lora::train(&mut base, &data, long), &["validation example on line 1"]);
    fixtures::assert_verifies(&base, "llama3");
    assert!(tree::flatten(&base).iter().all(|(path, _)| !path.contains("lora")));

    let mut narrow = Model::load(&Source::open(path("llama3"))?, ())?;
    assert_error(lora::train(&mut narrow, &data, same()), &["training.state", "other values"]);
    Ok(())
}

#[test]
fn a_damaged_or_newer_state_is_refused() -> anyhow::Result<()> {
    let data = dataset("training/data");
    for (pointer, value, cause) in [
        ("/version", json!(2), "version 2"),
        ("/progress/unused", json!([3]), "order of the examples"),
        ("/progress/losses", json!("none"), "damaged"),
    ] {
        let folder = Copy::of("training/run-v1");
        let stored = Checkpoint::open(path("training/run-v1/training.state"), ())?;
        let mut tensors = stored.read_all(())?;
        let mut record: Value = serde_json::from_slice(&tensors["state.record"].to_vec::<u8>()?)?;
        *record.pointer_mut(pointer).unwrap() = value;
        let bytes = serde_json::to_vec(&record)?;
        tensors.insert("state.record".into(), Array::from_slice(&bytes, bytes.len())?);
        let options = SaveOptions::new().format(Format::Safetensors);
        io::save_weights(folder.file("training.state"), &tensors, options)?;
        let resumed = lora::train(&mut model("llama3"), &data, resuming(&folder)).map(drop);
        assert_error(resumed, &["training.state", cause]);
    }
    let folder = Copy::of("training/run-v1");
    fs::write(folder.file("training.state"), &fs::read(folder.file("training.state"))?[..9000])?;
    assert_error(lora::train(&mut model("llama3"), &data, resuming(&folder)), &["training.state"]);
    Ok(())
}

#[test]
fn an_overflow_leaves_a_run_that_a_lower_rate_can_finish() {
    isolated(|| {
        let (folder, data) = (Copy::of("training/run-v1"), dataset("training/data"));
        // The third step is saved, and only the fourth shows that it ruined the adapters.
        let options = resuming(&folder).learning_rate(1e36).save_every(1);
        let mut ruined = model("llama3");
        let mut training = lora::train(&mut ruined, &data, options)?;
        assert!(training.warnings()[0].contains("learning rate was 0.001"));
        training.next().unwrap()?;
        assert_eq!(steps_saved_in(folder.as_ref(), &data, resuming(&folder))?, 3);
        assert_error(training.next().unwrap(), &["overflowed", "up to step 2"]);
        assert!(training.next().is_none());

        let mut model = model("llama3");
        let training = lora::train(&mut model, &data, resuming(&folder).steps(5))?;
        let last = training.last().unwrap()?;
        let expected = fixtures::json("training/resumed.json")["losses"][2].as_f64().unwrap();
        assert!((f64::from(last) - expected).abs() < 1e-4, "{last}");
        Ok(())
    });
}

/// Adam divides by the gradient's size, which magnifies the rounding of the smallest ones.
fn alike() -> CompareOptions<'static> {
    CompareOptions::new().min_cosine(0.9999).max_relative_l2(1e-2)
}

#[test]
fn accumulation_equals_the_larger_batch() {
    isolated(|| {
        let (base, data, options) = (model("llama3"), uneven(), TrainOptions::new().steps(4));
        let whole = run(&base, &data, options.clone().batch_size(6))?;
        let parts = run(&base, &data, options.batch_size(2).accumulate(3))?;
        assert_close!(parts.0, whole.0, fixtures::tight());
        assert_close!(parts.1, whole.1, alike());
        Ok(())
    });
}

#[test]
fn checkpointing_changes_no_loss_in_any_family() {
    isolated(|| {
        let (data, options) = (dataset("training/data"), TrainOptions::new().steps(3));
        // Those with a suffix are the same models again, and most are quantized already.
        for name in families().into_iter().filter(|name| !name.contains('-')) {
            let (source, wide) =
                (Source::open(path(&name))?, || LoadOptions::new().dtype(Dtype::Float32));
            let formats = [Quantization::affine(32, 4)?, QuantizationMode::Mxfp4.into()];
            for loading in formats.map(|format| wide().quantize(format)).into_iter().chain([wide()])
            {
                let base = Model::load(&source, loading)?;
                let plain = run(&base, &data, options.clone())?;
                let again = run(&base, &data, options.clone().gradient_checkpointing(true))?;
                assert_close!(again.0, plain.0, fixtures::tight());
                assert_close!(again.1, plain.1, alike());
            }
        }
        Ok(())
    });
}

#[test]
fn checkpointing_and_accumulation_lower_the_peak() {
    isolated(|| {
        // A GPU holds the intermediates of many small blocks at once, and so saves less.
        Device::cpu().set_default();
        let line = json!({ "prompt": "The ships arrived. ".repeat(12), "completion": "Yes" });
        let data = Dataset::parse(&format!("{line}\n").repeat(4), &tokenizer("llama3"))?;
        for name in ["llama3", "families/qwen3_moe"] {
            // The saving grows with the depth, and the stored models are shallow.
            let folder = Copy::of(name).edit_json("config.json", |config| {
                config["num_hidden_layers"] = 16.into();
            });
            let config = mlx_lm::Config::load(&Source::open(&folder)?)?;
            let base = Model::from_fn(&config, |_, shape| random::normal(shape, ())? * 0.05)?;
            let peak = |options: TrainOptions| {
                let before = memory::reset_peak().and_then(|()| memory::active())?;
                run(&base, &data, options.steps(1))?;
                Ok::<_, Error>(memory::peak()? - before)
            };
            let plain = peak(TrainOptions::new())?;
            let checkpointed = peak(TrainOptions::new().gradient_checkpointing(true))?;
            let accumulated = peak(TrainOptions::new().batch_size(1).accumulate(4))?;
            let report = format!("{name}: {plain}, {checkpointed}, {accumulated}");
            assert!(checkpointed < plain / 2 && accumulated < plain / 2, "{report}");
        }
        Ok(())
    });
}
