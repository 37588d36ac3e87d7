//! The padded, stacked and compiled step of a GPU, run on the CPU against a plain loss.

use mlx_rs::compare::CompareOptions;
use mlx_rs::nn::lora::{self, LoraOptions};
use mlx_rs::prelude::*;
use mlx_rs::{assert_close, tree};
use serde_json::json;

use super::Dataset;
use super::batch::Sizes;
use super::loss::Objective;
use super::stacks::Stacking;
use crate::decoder::Purpose;
use crate::layers::tests::recorded;
use crate::{Model, Tokenizer};

/// The model with shortcuts, and with adapters that are not zero on all blocks but the first.
fn adapted(name: &str, rank: i32) -> Result<Model> {
    let (mut model, _) = recorded(name)?;
    model.join_projections()?;
    let decoder = model.decoder.clone_decoder();
    let is_chosen = |path: &str| decoder.is_tunable(path) && decoder.block_of(path) > Some(0);
    lora::attach(&mut model, is_chosen, LoraOptions::new().rank(rank).experts(true))?;
    let mut seed = 0;
    tree::for_each_mut(&mut model, |mut leaf| {
        if leaf.is_trainable() {
            seed += 1;
            leaf.set(random::uniform(-0.02, 0.02, leaf.array().shape(), &random::key(seed)?)?);
        }
        Ok(())
    })?;
    Ok(model)
}

/// Five texts of different lengths, whose tokens every recorded model has.
fn data() -> Result<Dataset> {
    let line = |count| format!("{}\n", json!({ "text": "The ships arrived. ".repeat(count) }));
    let mut data = Dataset::parse(
        &[1, 2, 2, 1, 5].map(line).concat(),
        &Tokenizer::load(&recorded("llama3")?.1)?,
    )?;
    let examples = std::sync::Arc::get_mut(&mut data.examples).into_iter().flatten();
    let rows = examples.flat_map(|example| &mut example.sequences);
    rows.flat_map(|row| &mut row.tokens).for_each(|token| *token %= 64);
    Ok(data)
}

/// The mean over all tokens, a text at a time.
fn plain_loss(model: &Model, data: &Dataset) -> Result<Array> {
    let rows = data.examples.iter().flat_map(|example| &example.sequences);
    let losses = rows.map(|row| {
        let tokens = Array::from_slice(&row.tokens, [1, row.tokens.len()])?;
        let logits = model.forward(&tokens.get((.., ..-1))?, None)?;
        nn::losses::cross_entropy(&logits, &tokens.get((.., 1..))?, ())
    });
    ops::concatenate(losses.collect::<Result<Vec<_>>>()?, 1)?.mean(..)
}

fn has_the_plain_gradients(name: &str, rank: i32, batch_size: usize) -> Result<()> {
    let (mut model, data) = (adapted(name, rank)?, data()?);
    let (expected_loss, expected) = nn::value_and_grad(&mut model, |it| plain_loss(it, &data))?;

    let stacking = Stacking::of(&model);
    let stacks = stacking.join(&nn::trainable_parameters(&model))?;
    eval((&model, &stacks))?;
    let mut objective =
        Objective::new(&model, &stacking, Purpose::Training, (batch_size, Sizes::Rounded));
    let (loss, gradients) = objective.mean_and_gradients(&stacks, data.examples.iter())?;
    let batches = data.example_count().div_ceil(batch_size);
    assert!(objective.traces().is_some_and(|traces| (1..batches).contains(&traces)), "{name}");

    let close = || CompareOptions::new().max_relative_l2(1e-3);
    assert_close!(loss, expected_loss, close());
    assert_close!(Array::scalar(objective.mean(&model, &data.examples)?)?, expected_loss, close());
    stacking.fill(&mut model, &gradients)?;
    assert_close!(nn::trainable_parameters(&model), expected, close());
    Ok(())
}

#[test]
fn dense_models_have_the_plain_gradients() -> Result<()> {
    // At rank 1 some adapters are too short to share a stack.
    let cases = [("llama3", 1), ("qwen2", 4), ("llama3-mixed", 4), ("families/gemma2", 4)];
    Device::cpu()
        .scope(|| cases.iter().try_for_each(|&(name, rank)| has_the_plain_gradients(name, rank, 2)))
}

#[test]
fn expert_and_recurrent_models_have_the_plain_gradients() -> Result<()> {
    let names = "qwen3_moe gpt_oss deepseek_v3 gemma4_moe lfm2 qwen3_5 nemotron_h";
    let check = |name| has_the_plain_gradients(&format!("families/{name}"), 4, 2);
    Device::cpu().scope(|| names.split(' ').try_for_each(check))
}

#[test]
fn padding_takes_no_text_past_the_length_threshold() -> Result<()> {
    Device::cpu().scope(|| has_the_plain_gradients("families/phi3", 4, 1))
}
