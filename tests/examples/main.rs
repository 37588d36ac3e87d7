//! The model examples. `embed`, `classify`, `whisper` and `gpt2` download their weights, and are checked block
//! by block against PyTorch's values from `scripts/fixtures/examples.py`.

#[allow(dead_code)]
#[path = "../../examples/classify/main.rs"]
mod classify;
#[allow(dead_code)]
#[path = "../../examples/embed/main.rs"]
mod embed;
mod gpt2;
#[path = "../support/mod.rs"]
mod support;
#[allow(dead_code)]
#[path = "../../examples/train/main.rs"]
mod train;
mod transcription;
#[allow(dead_code)]
#[path = "../../examples/whisper/main.rs"]
mod whisper;

use std::fs;
use std::path::Path;

use clap::Parser;
use mlx_rs::assert_close;
use mlx_rs::compare::{CompareOptions, record};
use mlx_rs::io::{self, Weights};
use mlx_rs::prelude::*;

fn strict() -> CompareOptions<'static> {
    CompareOptions::new().min_cosine(0.9999).max_relative_l2(1e-3)
}

#[test]
fn embed_matches_pytorch_and_ranks_by_meaning() -> anyhow::Result<()> {
    let [query, mars, dough] = [
        "How do I bake bread?",
        "The orbit of Mars is an ellipse.",
        "Knead the dough, then let it rise.",
    ];
    let embedder = embed::Embedder::download()?;
    let (embeddings, mut blocks) =
        record(|| embedder.embed(&[query, mars, dough]).map_err(Error::other))?;
    blocks.push("embeddings", embeddings);
    assert_close!(
        &blocks,
        &io::load_weights(support::data("examples/embed.safetensors"), ())?,
        strict()
    );

    let ranked = embedder.rank(query, &[mars, dough])?;
    assert_eq!([ranked[0].1, ranked[1].1], [dough, mars]);
    assert_eq!(embedder.embed(&["", &"long ".repeat(600)])?.shape(), [2, 384]);
    Ok(())
}

#[test]
fn classify_matches_pytorch_and_recognizes_a_clock() -> anyhow::Result<()> {
    let classifier = classify::Classifier::download()?;
    let mut expected = io::load_weights(support::data("examples/classify.safetensors"), ())?;
    let input = expected.remove("input").unwrap().astype(Dtype::Float32)?;
    let (logits, blocks) = record(|| classifier.model.forward(&input))?;
    let mut actual = Weights::from([("logits".to_owned(), logits)]);
    for (name, block) in blocks.iter() {
        // The reference keeps a 7 by 7 grid of positions.
        let grid = slice(None, None).step(block.dim(1)? / 7);
        actual.insert(name.to_owned(), block.get((.., grid, grid))?);
    }
    assert_close!(&actual, &expected, strict());

    let decoded = classify::read_image(&support::data("examples/clock.png"))?;
    assert_eq!(classifier.classify(&decoded)?[0].1, "analog clock");
    Ok(())
}

fn train(text: &Path, state: &Path, steps: u32) -> anyhow::Result<String> {
    let (text, state, steps) = (text.display(), state.display(), format!("--steps={steps}"));
    let arguments = ["train".to_owned(), text.to_string(), format!("--state={state}"), steps];
    Ok(String::from_utf8_lossy(&train::run(train::Arguments::try_parse_from(arguments)?)?).into())
}

#[test]
fn train_learns_a_text_and_resumes_exactly() {
    support::isolated(|| {
        let folder = tempfile::tempdir()?;
        let [text, unbroken, resumed] =
            ["text", "unbroken", "resumed"].map(|name| folder.path().join(name));
        let lines = "Pack my box with five dozen liquor jugs. ".repeat(8);
        fs::write(&text, &lines)?;

        assert_ne!(train(&text, &resumed, 3)?, lines[..160]);
        assert_eq!(train(&text, &resumed, 50)?, lines[..160]);
        train(&text, &unbroken, 50)?;
        // A GPU adds up an embedding's gradient in no fixed order.
        if Device::current() == Device::cpu() {
            assert!(fs::read(unbroken)? == fs::read(resumed)?, "the saved states differ");
        }
        Ok(())
    });
}
