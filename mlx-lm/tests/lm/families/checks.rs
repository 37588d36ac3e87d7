//! Each check takes the name of a folder in tests/data/lm/families.

use mlx_lm::lora::{self, Dataset, TrainOptions};
use mlx_lm::{LoadOptions, Model, Source, quantize, verify};
use mlx_rs::compare::CompareOptions;
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;
use mlx_rs::{assert_close, tree};

use crate::fixtures::{self, exactly, generate, path, tight, tokenizer};
use crate::scheduler::{Harness, both_ways, greedy};

const PREFIXES: [usize; 3] = [1, 9, 66];

/// The name that `fixtures` knows it by.
pub fn full(name: &str) -> String {
    format!("families/{name}")
}

pub fn model(name: &str) -> Model {
    fixtures::model(&full(name))
}

pub fn reference(name: &str, tensor: &str) -> Array {
    fixtures::reference(&full(name), tensor)
}

pub fn prompt(name: &str) -> Vec<u32> {
    fixtures::reference_tokens(&full(name), "input_ids")
}

fn continuations(name: &str) -> Vec<Vec<u32>> {
    fixtures::reference_tokens(&full(name), "continuations").chunks(12).map(Vec::from).collect()
}

/// Checks every layer and the greedy tokens of `folder` against the reference of `name`.
pub fn matches_pytorch(folder: &str, name: &str) -> Result<()> {
    let reference = path(&format!("{}.safetensors", full(name)));
    let result = verify(&model(folder), reference, tight())?;
    assert!(result.passed() && result.greedy_tokens_match() == Some(true), "{folder}\n{result}");
    Ok(())
}

pub fn a_cache_changes_nothing(name: &str) -> Result<()> {
    let (model, prompt) = (model(name), prompt(name));
    let tokens: Vec<_> = prompt.iter().chain(prompt.iter().rev()).copied().collect();
    let (tokens, mut cache) = (Array::from_slice(&tokens, [2, 70])?, model.new_cache());
    let mut last = None;
    for chunk in [0..2, 2..3, 3..4, 4..21, 21..22, 22..69, 69..70] {
        let logits = model.forward(&tokens.get((.., chunk.clone()))?, Some(&mut cache))?;
        let whole = model.forward(&tokens.get((.., ..chunk.end))?, None)?;
        assert_close!(logits, whole.get((.., chunk))?, tight());
        last = Some(logits);
    }
    assert_close!(last.unwrap().get((..1, -1))?, reference(name, "last_logits"), tight());

    for chunk in [1, 7, 65] {
        let tokens = generate(&model, &prompt[..66], exactly(12).prefill_chunk(chunk));
        assert_eq!(tokens, continuations(name)[2], "in chunks of {chunk}");
    }
    Ok(())
}

pub fn a_padded_batch_matches_each_row_alone(name: &str) -> Result<()> {
    let (model, prompts) = (model(name), PREFIXES.map(|length| prompt(name)[..length].to_vec()));
    for chunk in [5, 1024] {
        let batch = model.generate_batch(&prompts, exactly(12).prefill_chunk(chunk))?;
        let steps = batch.collect::<Result<Vec<_>>>()?;
        let row = |row: usize| steps.iter().filter_map(|step| step[row]).collect::<Vec<_>>();
        assert_eq!([0, 1, 2].map(row)[..], continuations(name), "in chunks of {chunk}");
    }
    Ok(())
}

pub fn scheduled_requests_match_pytorch(name: &str) -> Result<()> {
    let (model, prompt) = (model(name), prompt(name));
    for (chunk, options) in both_ways([7, 1024]) {
        let mut harness = Harness::new(&model, options.prefill_chunk(chunk));
        // The second time, each goes on from what the first left.
        for order in [[0, 2, 1], [2, 1, 0]] {
            let replies = harness.run_all(order.map(|row| greedy(&prompt[..PREFIXES[row]], 12)));
            for (row, reply) in order.into_iter().zip(replies) {
                assert_eq!(reply.ids(), continuations(name)[row], "in chunks of {chunk}");
            }
        }
    }
    Ok(())
}

/// Whether LongRoPE gives a text of `longer` tokens other keys than one of `shorter`.
fn changes_rope_between(name: &str, shorter: u64, longer: u64) -> bool {
    let rope = &fixtures::json(&format!("{}/config.json", full(name)))["rope_parameters"];
    let threshold = rope["original_max_position_embeddings"].as_u64();
    rope["rope_type"] == "longrope" && threshold.is_some_and(|n| (shorter..longer).contains(&n))
}

pub fn a_cache_rolls_back_to_a_shared_prefix(name: &str) -> Result<()> {
    let (model, prompt, expected) = (model(name), prompt(name), continuations(name));
    let mut cache = model.new_cache();
    let mut run = |prompt: &[u32], expected: &[u32]| {
        let options = exactly(12).prefill_chunk(20);
        let mut tokens = model.generate_cached(prompt, &mut cache, options)?;
        let taken = tokens.by_ref().take(expected.len()).collect::<Result<Vec<_>>>()?;
        assert_eq!(taken, expected, "after {} tokens", prompt.len());
        Ok::<_, Error>(tokens.summary().cached_tokens())
    };
    // It is dropped midway, with a step in flight, and then goes on.
    assert_eq!(run(&prompt[..9], &expected[1][..5])?, 0);
    let kept = if changes_rope_between(name, 14, 16) { 0 } else { 14 };
    assert_eq!(run(&[&prompt[..9], &expected[1][..7]].concat(), &expected[1][7..])?, kept);
    run(&prompt[..66], &expected[2])?;
    // A recurrent model goes back to a snapshot, a few tokens before the end of the last prompt.
    assert!((58..=65).contains(&run(&prompt[..66], &expected[2])?));
    let greedy = fixtures::reference_tokens(&full(name), "greedy_tokens");
    assert!((58..=66).contains(&run(&prompt, &greedy)?));
    run(&prompt[..9], &expected[1])?;
    assert_eq!(run(&prompt[..1], &expected[0])?, 0);
    Ok(())
}

/// The median of each position's relative error in the last norm's output. Rounding makes a few
/// tokens choose other experts, which a mean would not forgive.
fn typical_error(model: &Model, name: &str) -> Result<f32> {
    let ids = reference(name, "input_ids");
    let (logits, taps) = mlx_rs::compare::record(|| model.forward(&ids, None))?;
    assert_eq!(logits.dtype(), model.dtype());
    let (actual, expected) = (taps.get("model.norm").unwrap(), reference(name, "model.norm"));
    let length = |x: Array| x.square()?.sum(-1)?.sqrt();
    (length((actual - &expected)?)? / length(expected))?.median(..)?.item()
}

pub fn half_precision_is_kept_and_is_close(name: &str) -> Result<()> {
    for (dtype, limit) in [(Dtype::Bfloat16, 0.1), (Dtype::Float16, 0.015)] {
        let model =
            Model::load(&Source::open(path(&full(name)))?, LoadOptions::new().dtype(dtype))?;
        let error = typical_error(&model, name)?;
        assert!(model.dtype() == dtype && error < limit, "{dtype}: {error}");
        assert_eq!(generate(&model, &prompt(name), exactly(3)).len(), 3);
    }
    Ok(())
}

pub fn a_quantized_folder_is_close(name: &str) -> Result<()> {
    let (source, folder) = (Source::open(path(&full(name)))?, tempfile::tempdir()?);
    let (format, wide) =
        (Quantization::affine(32, 8)?, || LoadOptions::new().dtype(Dtype::Float32));
    let written = quantize(&source, &folder, format, wide())?;
    assert!(written.bits_per_weight() < 16.0, "{written:?}");
    let (saved, direct) =
        (fixtures::load(&folder)?, Model::load(&source, wide().quantize(format))?);
    let error = typical_error(&saved, name)?;
    assert!(error < 0.08, "{error}");
    let logits = |model: &Model| model.forward(&reference(name, "input_ids"), None);
    assert_close!(logits(&saved)?, logits(&direct)?, CompareOptions::new().max_abs_diff(0.0));
    Ok(())
}

pub fn adapters_learn_and_load(name: &str) -> Result<()> {
    let (mut tuned, folder) = (model(name), tempfile::tempdir()?);
    let lines = r#"{"text": "The ships arrived, and the baker was there."}
        {"text": "Who?"}"#;
    let data = Dataset::parse(lines, &tokenizer("llama3"))?;
    let options = TrainOptions::new().steps(6).learning_rate(1e-3);
    let mut training = lora::train(&mut tuned, &data, options)?;
    let losses = training.by_ref().collect::<Result<Vec<_>>>()?;
    assert!(losses[5] < 0.9 * losses[0], "{losses:?}");
    training.save(&folder)?;

    // Every adapter has had a gradient, and every stack of experts has an adapter.
    let weights = mlx_rs::io::Weights::from_iter(tree::flatten(&tuned));
    for (path, weight) in weights.iter().filter(|(path, _)| path.ends_with(".lora_b")) {
        assert!(weight.abs()?.max(..)?.item::<f32>()? > 0.0, "{path}");
    }
    tree::for_each_node(&tuned, |path, experts: &nn::SwitchLinear| {
        assert!(!experts.is_plain(), "{path}")
    });

    let mut loaded = model(name);
    lora::load(&mut loaded, &folder)?;
    let logits = |model: &Model| model.forward(&reference(name, "input_ids"), None);
    assert_close!(logits(&loaded)?, logits(&tuned)?, tight());
    Ok(())
}
