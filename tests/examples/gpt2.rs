//! What an architecture from outside mlx-lm gets for free, with real weights.

#[allow(dead_code)]
#[path = "../../examples/gpt2/main.rs"]
mod example;

use mlx_lm::lora::{self, Dataset, TrainOptions};
use mlx_lm::{Architecture, GenerateOptions, Model, Source, Tokenizer, quantize, verify};
use mlx_rs::compare::CompareOptions;
use mlx_rs::io::Checkpoint;
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;

use self::example::{MODEL, options};
use crate::support::{assert_error, data};

fn tokens(name: &str) -> Result<Vec<u32>> {
    Checkpoint::open(data("examples/gpt2"), ())?.read(name)?.astype(Dtype::Uint32)?.to_vec()
}

fn greedy(count: usize) -> GenerateOptions {
    GenerateOptions::new().max_tokens(count)
}

#[test]
fn it_matches_pytorch_alone_and_in_a_padded_batch() -> Result<()> {
    let source = Source::open_any(MODEL)?;
    assert_error(Model::load(&source, ()), &["\"gpt2\" is not one of"]);
    let model = Model::load(&source, options())?;
    assert_eq!(
        (model.config().architecture(), model.config().model_type()),
        (Architecture::Custom, "gpt2")
    );
    let result = verify(&model, data("examples/gpt2"), CompareOptions::new().strict(true))?;
    assert!(result.passed() && result.greedy_tokens_match() == Some(true), "{result}");

    // The shorter row is padded, and its learned positions must still count from 0.
    let (prompt, expected) = (tokens("input_ids")?, tokens("greedy_tokens")?);
    let longer = [&prompt[..], &expected[..4]].concat();
    let steps = model.generate_batch(&[prompt, longer], greedy(4))?.collect::<Result<Vec<_>>>()?;
    let row = |row: usize| steps.iter().filter_map(|step| step[row]).collect::<Vec<_>>();
    assert_eq!([row(0), row(1)].concat(), expected[..8]);
    Ok(())
}

#[test]
fn it_is_quantized_and_then_fine_tuned() -> Result<()> {
    let (source, folder) = (Source::open_any(MODEL)?, tempfile::tempdir()?);
    quantize(&source, &folder, Quantization::affine(64, 8)?, options())?;
    let source = Source::open_any(&folder)?;
    let (mut model, tokenizer) = (Model::load(&source, options())?, Tokenizer::load(&source)?);
    let close = CompareOptions::new().min_cosine(0.999).max_relative_l2(0.05);
    let report = verify(&model, data("examples/gpt2"), close.diagnose(false))?.report().clone();
    assert!(report.passed(), "{report}");

    let data = Dataset::parse(r#"{"text": "The capital of Zorvania is Quillhaven."}"#, &tokenizer)?;
    let settings = TrainOptions::new().steps(30).layers(4).learning_rate(3e-4);
    random::seed(0)?;
    lora::train(&mut model, &data, settings)?.try_for_each(|loss| loss.map(drop))?;
    let reply = model.generate(&tokenizer.encode("The capital of Zorvania is")?, greedy(3))?;
    assert_eq!(reply.text(&tokenizer).collect::<Result<String>>()?, " Quillhaven");
    Ok(())
}
