//! Merging an adapter into a new folder.

use std::fs;
use std::path::Path;

use mlx_lm::lora::{self, Dataset, FuseOptions, Fused, TrainOptions};
use mlx_lm::{LoadOptions, Model, Source, quantize};
use mlx_rs::assert_close;
use mlx_rs::compare::CompareOptions;
use mlx_rs::ops::{Quantization, QuantizationMode};
use mlx_rs::prelude::*;
use serde_json::Value;

use crate::fixtures::{
    Copy, assert_verifies, families, load, model, path, prompt, tight, tokenizer,
};
use crate::support::assert_error;

fn fuse(
    model: impl AsRef<Path>,
    adapter: impl AsRef<Path>,
    folder: impl AsRef<Path>,
    dequantize: bool,
) -> Result<Fused> {
    let options = FuseOptions::new().load(LoadOptions::new().dtype(Dtype::Float32));
    lora::fuse(&Source::open(model)?, adapter, folder, options.dequantize(dequantize))
}

fn logits(model: &Model) -> Result<Array> {
    model.forward(&Array::from_slice(&prompt(), [1, 24])?, None)
}

fn config(folder: &Path) -> Value {
    serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap()
}

#[test]
fn a_fused_folder_gives_pytorchs_activations() -> Result<()> {
    for (base, adapter, layers) in
        [("llama3", "../released/adapter", 14), ("gemma3-vision", "training/wrapped-adapter", 7)]
    {
        let folder = tempfile::tempdir()?;
        let written = fuse(path(base), path(adapter), &folder, false)?;
        assert_eq!((written.layer_count(), written.is_quantized()), (layers, false));
        assert_verifies(&load(&folder)?, adapter);
    }
    Ok(())
}

#[test]
fn every_family_computes_the_same_once_fused() -> Result<()> {
    let data = Dataset::parse(r#"{"text": "The ships arrived."}"#, &tokenizer("llama3"))?;
    for name in families() {
        let (mut tuned, adapter, folder) =
            (model(&name), tempfile::tempdir()?, tempfile::tempdir()?);
        let options = TrainOptions::new().steps(1).learning_rate(1e-3).output(adapter.path());
        lora::train(&mut tuned, &data, options)?.next().unwrap()?;
        fuse(path(&name), &adapter, &folder, true)?;
        assert_close!(logits(&load(&folder)?)?, logits(&tuned)?, tight());
    }
    Ok(())
}

#[test]
fn a_quantized_model_keeps_its_formats_or_is_dequantized() -> Result<()> {
    let adapter = path("../released/adapter");
    let block_floats = tempfile::tempdir()?;
    quantize(&Source::open(path("llama3"))?, &block_floats, QuantizationMode::Mxfp4.into(), ())?;
    for source in [&path("llama3-mixed"), &path("../released/4-bit"), block_floats.path()] {
        let (base, mut tuned) = (load(source)?, load(source)?);
        lora::load(&mut tuned, &adapter)?;
        let (dense, packed) = (tempfile::tempdir()?, tempfile::tempdir()?);

        assert!(!fuse(source, &adapter, &dense, true)?.is_quantized());
        let settings = config(dense.path());
        assert_eq!([settings.get("quantization"), settings.get("quantization_config")], [None; 2]);
        assert_close!(logits(&load(&dense)?)?, logits(&tuned)?, tight());

        assert!(fuse(source, &adapter, &packed, false)?.is_quantized());
        let (fused, stated) = (load(&packed)?, &config(packed.path())["quantization"]);
        let formats = |model: &Model| {
            let mut all = Vec::new();
            mlx_rs::tree::for_each_node(model, |layer, weight: &nn::QuantizedWeight| {
                all.push((layer.to_owned(), weight.quantization()));
            });
            all
        };
        assert_eq!(formats(&fused), formats(&base));
        for (layer, format) in formats(&base) {
            let stated = stated.get(&layer).unwrap_or(stated);
            assert_eq!(
                [&stated["bits"], &stated["group_size"]],
                [format.bits(), format.group_size()]
            );
        }
        nn::lora::fuse(&mut tuned, ())?;
        assert_close!(logits(&fused)?, logits(&tuned)?, CompareOptions::new().max_abs_diff(0.0));
    }
    Ok(())
}

#[test]
fn a_refusal_leaves_nothing() -> Result<()> {
    let parent = tempfile::tempdir()?;
    let (adapter, folder) = (path("llama3-adapter"), parent.path().join("fused"));
    assert_error(fuse(path("qwen3"), &adapter, &folder, false), &["do not fit"]);
    assert_error(fuse(path("llama3.gguf"), &adapter, &folder, true), &["GGUF", "fused"]);
    let huge = Copy::of("llama3-adapter").edit_json("adapter_config.json", |settings| {
        settings["lora_parameters"]["scale"] = 1e9.into();
    });
    let half = FuseOptions::new().load(LoadOptions::new().dtype(Dtype::Float16));
    let fused = lora::fuse(&Source::open(path("llama3"))?, &huge, &folder, half);
    assert_error(fused, &["q_proj", "finite in float16"]);
    assert_eq!(fs::read_dir(&parent)?.count(), 0);
    assert_error(fuse(path("llama3"), &adapter, &huge, false), &["exists"]);
    Ok(())
}

#[test]
fn a_saved_folder_has_every_chat_template() -> Result<()> {
    let (source, more) = (Copy::of("llama3"), "additional_chat_templates");
    fs::create_dir(source.file(more))?;
    for name in ["tool_use.jinja", "rag.jinja", "notes.txt", "._rag.jinja"] {
        fs::write(source.file(more).join(name), name)?;
    }
    let (fused, quantized) = (tempfile::tempdir()?, tempfile::tempdir()?);
    fuse(&source, path("llama3-adapter"), &fused, false)?;
    quantize(&Source::open(&source)?, &quantized, Quantization::affine(32, 4)?, ())?;
    for folder in [fused.path().join(more), quantized.path().join(more)] {
        assert_eq!(fs::read_dir(&folder)?.count(), 2);
        for name in ["tool_use.jinja", "rag.jinja"] {
            assert_eq!(fs::read_to_string(folder.join(name))?, name);
        }
    }
    Ok(())
}
