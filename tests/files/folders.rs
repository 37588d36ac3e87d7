//! Folders as the hub and its tools leave them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;
use mlx_rs::io::{Checkpoint, Format, LoadOptions, load_weights};
use tempfile::{TempDir, tempdir};

use crate::fixtures::*;
use crate::support::assert_error;

const INDEX: &str = "model.safetensors.index.json";
const FIRST: &str = "model-00001-of-00002.safetensors";
const SECOND: &str = "model-00002-of-00002.safetensors";
const BOTH: [(&str, f32); 2] = [("a", 1.0), ("b", 2.0)];

fn sharded() -> Result<TempDir> {
    let folder = tempdir()?;
    write_shard(&folder.path().join(FIRST), &BOTH[..1])?;
    write_shard(&folder.path().join(SECOND), &BOTH[1..])?;
    write_index(&folder.path().join(INDEX), &[("a", FIRST), ("b", SECOND)])?;
    Ok(folder)
}

#[track_caller]
fn assert_loads(path: &Path, expected: &[(&str, f32)], warning: &[&str]) {
    let checkpoint = Checkpoint::open(path, ()).unwrap();
    assert_eq!(scalars(&checkpoint.read_all(()).unwrap()), expected);
    let warnings = checkpoint.warnings();
    assert_eq!(warnings.len(), warning.len().min(1), "{warnings:?}");
    assert!(warning.iter().all(|fragment| warnings[0].contains(fragment)), "{warnings:?}");
}

#[test]
fn a_folder_its_index_and_the_name_of_the_whole_all_open_the_shards() -> Result<()> {
    let folder = sharded()?;
    for name in ["", INDEX, "model", "model.safetensors"] {
        assert_loads(&folder.path().join(name), &BOTH, &[]);
    }
    assert_loads(&folder.path().join(SECOND), &BOTH[1..], &[]);
    let checkpoint = Checkpoint::open(folder.path(), ())?;
    assert_eq!(checkpoint.get("b").unwrap().file(), folder.path().join(SECOND));
    Ok(())
}

#[test]
fn a_stale_index_is_reported_and_passed_over() -> Result<()> {
    let folder = tempdir()?;
    write_index(&folder.path().join(INDEX), &[("a", FIRST), ("b", SECOND)])?;
    assert_error(load_weights(folder.path(), ()), &[INDEX, "2 of its 2 shards", FIRST, SECOND]);

    write_shard(&folder.path().join("model.safetensors"), &BOTH)?;
    assert_loads(folder.path(), &BOTH, &[INDEX, "stale"]);
    assert_loads(&folder.path().join(INDEX), &BOTH, &[INDEX, "stale"]);
    Ok(())
}

#[test]
fn a_missing_shard_is_named() -> Result<()> {
    let folder = sharded()?;
    fs::remove_file(folder.path().join(SECOND))?;
    write_shard(&folder.path().join("model.safetensors"), &BOTH)?;
    assert_error(load_weights(folder.path(), ()), &["1 of its 2 shards", SECOND]);
    Ok(())
}

#[test]
fn a_listed_tensor_must_be_in_its_shard() -> Result<()> {
    let folder = sharded()?;
    write_index(&folder.path().join(INDEX), &[("a", FIRST), ("b", SECOND), ("lost", SECOND)])?;
    assert_error(load_weights(folder.path(), ()), &[SECOND, "\"lost\""]);
    Ok(())
}

#[test]
fn an_unlisted_tensor_is_reported_and_never_displaces_a_listed_one() -> Result<()> {
    let folder = sharded()?;
    write_shard(&folder.path().join(SECOND), &[("b", 2.0), ("extra", 3.0)])?;
    assert_loads(folder.path(), &[BOTH[0], BOTH[1], ("extra", 3.0)], &[SECOND, "\"extra\""]);

    write_shard(&folder.path().join(SECOND), &[("b", 2.0), ("a", 9.0)])?;
    assert_loads(folder.path(), &BOTH, &[SECOND, "ignored \"a\""]);
    Ok(())
}

#[test]
fn stray_files_beside_an_index_are_ignored() -> Result<()> {
    let folder = sharded()?;
    for stray in ["consolidated", "model", "model-00001-of-00003", "._model", "adapter_model"] {
        fs::write(folder.path().join(format!("{stray}.safetensors")), "not weights")?;
    }
    fs::write(folder.path().join("model.gguf"), "not weights")?;
    assert_loads(folder.path(), &BOTH, &[]);
    Ok(())
}

#[test]
fn shards_with_no_index_must_be_one_full_set() -> Result<()> {
    let folder = sharded()?;
    let load = || load_weights(folder.path(), ());
    fs::remove_file(folder.path().join(INDEX))?;
    assert_loads(folder.path(), &BOTH, &[]);

    write_shard(&folder.path().join(SECOND), &BOTH)?;
    assert_error(load(), &["\"a\" is in both", FIRST, SECOND]);

    fs::remove_file(folder.path().join(FIRST))?;
    assert_error(load(), &[FIRST, "shard 1 of 2 is missing"]);

    write_shard(&folder.path().join("model-00001-of-00003.safetensors"), &BOTH)?;
    assert_error(load(), &["two sets"]);
    Ok(())
}

#[test]
fn a_variant_is_loaded_only_on_request() -> Result<()> {
    let folder = tempdir()?;
    let path = |ending: &str| folder.path().join(format!("diffusion_pytorch_model{ending}"));
    for (shard, index, value) in [
        ("-00001-of-00001.safetensors", ".safetensors.index.json", 32.0),
        (".fp16-00001-of-00001.safetensors", ".safetensors.index.fp16.json", 16.0),
        ("-00001-of-00001.ema.safetensors", ".safetensors.ema.index.json", 1.0),
    ] {
        write_shard(&path(shard), &[("w", value)])?;
        write_index(&path(index), &[("w", &format!("diffusion_pytorch_model{shard}"))])?;
        assert_loads(&path(index), &[("w", value)], &[]);
    }
    write_shard(&path(".bf16.safetensors"), &[("w", 8.0)])?;

    assert_loads(folder.path(), &[("w", 32.0)], &[]);
    let load = |variant| load_weights(folder.path(), LoadOptions::new().variant(variant));
    for (variant, value) in [("fp16", 16.0), ("ema", 1.0), ("bf16", 8.0)] {
        assert_eq!(scalars(&load(variant)?), [("w", value)]);
    }
    assert_error(load("fp8"), &["no variant \"fp8\"", "model.fp16"]);

    fs::rename(path(".safetensors.index.fp16.json"), folder.path().join("anything.json"))?;
    assert_loads(&folder.path().join("anything.json"), &[("w", 16.0)], &[]);
    Ok(())
}

#[test]
fn pickles_get_advice_however_they_are_named_and_split() -> Result<()> {
    let shard = "pytorch_model-00001-of-00002.bin";
    for name in
        [shard, "diffusion_pytorch_model.fp16.bin", "adapter_model.bin", "consolidated.00.pth"]
    {
        let folder = tempdir()?;
        let index = folder.path().join("pytorch_model.bin.index.json");
        fs::write(folder.path().join(name), b"PK\x03\x04, as torch.save starts a file")?;
        write_index(&index, &[("w", name)])?;
        for path in [folder.path(), &index] {
            assert_error(load_weights(path, ()), &[name, "PyTorch pickle", "save_file"]);
        }
    }
    let folder = tempdir()?;
    fs::write(folder.path().join("ggml-tiny.bin"), "")?;
    let message = load_weights(folder.path(), ()).unwrap_err().to_string();
    assert!(message.ends_with("npz or npy file"), "{message}");
    Ok(())
}

#[test]
fn a_folder_of_several_checkpoints_is_never_guessed_at() -> Result<()> {
    let folder = tempdir()?;
    assert_error(load_weights(folder.path(), ()), &["has no safetensors, GGUF, npz or npy file"]);
    fs::write(folder.path().join("pytorch_model.bin"), "")?;
    assert_error(load_weights(folder.path(), ()), &["pytorch_model.bin", "PyTorch pickle"]);

    fs::copy(fixture("q8_0.gguf"), folder.path().join("llama-3.2-Q8_0.gguf"))?;
    assert_eq!(load_weights(folder.path(), ())?.len(), 2);
    fs::copy(fixture("small.gguf"), folder.path().join("llama-3.2-IQ2_XXS.gguf"))?;
    assert_error(load_weights(folder.path(), ()), &["several", "Q8_0.gguf", "IQ2_XXS.gguf"]);
    assert_eq!(load_weights(folder.path(), LoadOptions::new().variant("q8_0"))?.len(), 2);

    fs::copy(fixture("version1.npy"), folder.path().join("x.npy"))?;
    assert!(load_weights(folder.path(), LoadOptions::new().format(Format::Npy))?.contains_key("x"));
    Ok(())
}

#[test]
fn links_into_a_hub_cache_are_followed() -> Result<()> {
    let (files, cache) = (sharded()?, tempdir()?);
    let snapshot = cache.path().join("snapshot");
    fs::create_dir(&snapshot)?;
    for (blob, name) in [("0a", INDEX), ("1b", FIRST), ("2c", SECOND)] {
        fs::copy(files.path().join(name), cache.path().join(blob))?;
        symlink(format!("../{blob}"), snapshot.join(name))?;
    }
    assert_loads(&snapshot, &BOTH, &[]);

    fs::remove_file(cache.path().join("2c"))?;
    assert_error(load_weights(&snapshot, ()), &[SECOND, "missing"]);
    assert_error(load_weights(snapshot.join(SECOND), ()), &[SECOND, "symbolic link"]);
    Ok(())
}

#[test]
fn an_index_cannot_lead_out_of_its_folder() -> Result<()> {
    let outer = sharded()?;
    let index = outer.path().join("inner").join(INDEX);
    fs::create_dir(outer.path().join("inner"))?;
    let absolute = outer.path().join(FIRST);
    for shard in [&format!("../{FIRST}"), &format!("x/../../{FIRST}"), absolute.to_str().unwrap()] {
        write_index(&index, &[("a", shard)])?;
        assert_error(load_weights(&index, ()), &[INDEX, "outside its folder"]);
    }
    Ok(())
}

#[test]
fn an_index_may_come_from_a_windows_editor() -> Result<()> {
    let folder = sharded()?;
    let text = format!(
        "\u{feff}{{\r\n\"weight_map\": {{\"a\": \"./{FIRST}\", \"b\": \"{SECOND}\"}}}}\r\n"
    );
    fs::write(folder.path().join(INDEX), &text)?;
    assert_loads(folder.path(), &BOTH, &[]);

    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(folder.path().join(INDEX), utf16)?;
    assert_error(load_weights(folder.path(), ()), &[INDEX, "not UTF-8"]);
    Ok(())
}

#[test]
fn a_damaged_index_says_what_is_wrong() -> Result<()> {
    let folder = sharded()?;
    let twice = format!(r#"{{"weight_map": {{"a": "{FIRST}", "a": "{SECOND}"}}}}"#);
    for (text, cause) in [
        (r#"{"hidden_size": 8}"#, "weight_map"),
        (r#"{"weight_map": {"a": 1}}"#, "expected a string"),
        (r#"{"weight_map": {"a": "#, "not valid JSON: EOF"),
        (r#"{"weight_map": {"a": ""}}"#, "outside its folder"),
        (r#"{"weight_map": {}}"#, "no tensors"),
        (&twice, "\"a\" twice"),
        ("<!DOCTYPE html><title>404</title>", "HTML"),
    ] {
        fs::write(folder.path().join(INDEX), text)?;
        assert_error(load_weights(folder.path(), ()), &[INDEX, cause]);
    }
    Ok(())
}
