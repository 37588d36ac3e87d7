//! What a save writes, and what it leaves alone.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::thread;

use anyhow::Result;
use mlx_rs::io::{Checkpoint, Format, Progress, SaveOptions, Weights, load_weights, save_weights};
use mlx_rs::{Array, Device, Dtype, Tree, linalg, ops};
use safetensors::SafeTensors;
use serde_json::json;
use tempfile::tempdir;

use crate::fixtures::*;
use crate::support::assert_error;

fn weights(tensors: &[(&str, f32)]) -> Weights {
    tensors.iter().map(|&(name, value)| (name.into(), Array::scalar(value).unwrap())).collect()
}

fn in_shards<'a>(bytes: u64) -> SaveOptions<'a> {
    SaveOptions::new().max_shard_size(bytes)
}

#[test]
fn the_safetensors_crate_reads_a_copy_as_it_reads_the_original() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("copy.safetensors");
    let options = SaveOptions::new().metadata("steps", 7).metadata("tags", vec!["a"]);
    Checkpoint::open(fixture("types"), ())?.save(&path, options)?;

    let (original, copy) = (fs::read(fixture("types.safetensors"))?, fs::read(&path)?);
    let (expected, found) =
        (SafeTensors::deserialize(&original)?, SafeTensors::deserialize(&copy)?);
    assert_eq!(found.len(), expected.len());
    for (name, tensor) in found.iter() {
        assert_eq!(tensor, expected.tensor(name)?, "{name}");
        let offset = tensor.data().as_ptr().addr() - copy.as_ptr().addr();
        assert_eq!(offset % tensor.dtype().bitsize().div_ceil(8), 0, "{name} is misaligned");
    }
    let metadata = json!(SafeTensors::read_metadata(&copy)?.1.metadata());
    assert_eq!(
        metadata,
        json!({ "about": "every type, naïvely", "steps": "7", "tags": "[\"a\"]" })
    );
    Ok(())
}

#[test]
fn a_copy_has_the_entries_and_bytes_that_python_wrote() -> Result<()> {
    // Read as plain JSON, because the product shares the crate's types.
    let contents = |path: &Path| -> Result<_> {
        let file = fs::read(path)?;
        let (length, rest) = file.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let mut header: serde_json::Map<_, _> = serde_json::from_slice(header)?;
        for span in header.values_mut().filter_map(|entry| entry.get_mut("data_offsets")) {
            let (start, end): (usize, usize) = serde_json::from_value(span.take())?;
            *span = json!(data[start..end]);
        }
        Ok(header)
    };
    let folder = tempdir()?;
    for name in ["types.safetensors", "six_bits.safetensors"] {
        Checkpoint::open(fixture(name), ())?.save(folder.path().join(name), ())?;
        assert_eq!(contents(&folder.path().join(name))?, contents(&fixture(name))?, "{name}");
    }
    Ok(())
}

#[test]
fn equal_saves_have_equal_bytes() -> Result<()> {
    let folder = tempdir()?;
    let save = |name| -> Result<_> {
        let options = (0..20).fold(SaveOptions::new(), |all, n| all.metadata(n.to_string(), n));
        save_weights(folder.path().join(name), &weights(&[("a", 1.0), ("b", 2.0)]), options)?;
        Ok(fs::read(folder.path().join(name))?)
    };
    assert_eq!(save("first.safetensors")?, save("second.safetensors")?);
    Ok(())
}

#[test]
fn a_tree_is_saved_under_its_paths_with_views_in_logical_order() -> Result<()> {
    #[derive(Tree)]
    struct Model {
        layers: Vec<Array>,
    }
    let folder = tempdir()?;
    let model = Model { layers: vec![Array::from_slice(&COUNTING, [2, 3])?.t()?] };
    for name in ["m.safetensors", "m.gguf", "m.npz"] {
        save_weights(folder.path().join(name), &model, SaveOptions::new().dtype(Dtype::Float16))?;
        let loaded = &load_weights(folder.path().join(name), ())?["layers.0"];
        assert_eq!((loaded.dtype(), loaded.shape()), (Dtype::Float16, &[3, 2][..]));
        assert_eq!(loaded.astype(Dtype::Float32)?.to_vec::<f32>()?, [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
    }
    Ok(())
}

#[test]
fn shards_are_filled_up_to_the_size_and_indexed() -> Result<()> {
    let folder = tempdir()?;
    let mut tensors = weights(&[("a", 1.0), ("b", 2.0), ("c", 3.0), ("e", 5.0)]);
    tensors.insert("d".into(), Array::from_slice(&COUNTING, 6)?);
    save_weights(folder.path(), &tensors, in_shards(8).metadata("format", "mlx"))?;

    let shard = |n| format!("model-0000{n}-of-00004.safetensors");
    let index = fs::read(folder.path().join("model.safetensors.index.json"))?;
    let weight_map =
        json!({ "a": shard(1), "b": shard(1), "c": shard(2), "d": shard(3), "e": shard(4) });
    let expected = json!({ "metadata": { "total_size": 40 }, "weight_map": weight_map });
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&index)?, expected);
    let last = Checkpoint::open(folder.path().join(shard(4)), ())?;
    assert_eq!(last.metadata()["format"].as_str(), Some("mlx"));
    assert_eq!(load_weights(folder.path(), ())?["d"].to_vec::<f32>()?, COUNTING);
    Ok(())
}

#[test]
fn a_save_into_a_folder_replaces_its_checkpoint_and_nothing_else() -> Result<()> {
    let folder = tempdir()?;
    for bystander in ["config.json", "model.fp16.safetensors"] {
        fs::write(folder.path().join(bystander), "")?;
    }
    for (round, (shard_size, files)) in (0..).zip([(4, 4), (4, 4), (8, 3), (99, 1), (4, 4)]) {
        let values = ["a", "b", "c"].map(|name| (name, round as f32));
        save_weights(folder.path(), &weights(&values), in_shards(shard_size))?;
        assert_eq!(scalars(&load_weights(folder.path(), ())?), values);
        assert_eq!(file_names(folder.path()).len(), 2 + files, "{:?}", file_names(folder.path()));
    }
    Ok(())
}

#[test]
fn a_checkpoint_can_be_saved_over_itself() -> Result<()> {
    let folder = tempdir()?;
    let values = [("a", 1.0), ("b", 2.0)];
    for name in ["m.safetensors", "m.gguf", "m.npz", "sharded"] {
        let path = folder.path().join(name);
        let options = if name == "sharded" { in_shards(4) } else { SaveOptions::new() };
        save_weights(&path, &weights(&values), options.clone())?;
        save_weights(&path, &load_weights(&path, ())?, options.clone())?;
        let open = Checkpoint::open(&path, ())?;
        open.save(&path, options.clone())?;
        assert_eq!(scalars(&load_weights(&path, ())?), values);

        save_weights(&path, &weights(&[("a", 8.0), ("b", 9.0)]), options)?;
        assert_eq!(scalars(&open.read_all(())?), values);
    }
    Ok(())
}

#[test]
fn a_save_that_stops_halfway_leaves_the_old_files_whole() -> Result<()> {
    let old = [("a", 1.0), ("b", 2.0)];
    let new = weights(&[("a", 8.0), ("b", 9.0)]);
    let mut failing = new.clone();
    let singular = Device::cpu().scope(|| linalg::inv(&ops::zeros([2, 2], Dtype::Float32)?))?;
    failing.insert("b".into(), singular);

    for name in ["m.safetensors", "m.gguf", "m.npz", "sharded"] {
        let folder = tempdir()?;
        let path = folder.path().join(name);
        let options = if name == "sharded" { in_shards(4) } else { SaveOptions::new() };
        save_weights(&path, &weights(&old), options.clone())?;
        let listing = || file_names(if path.is_dir() { &path } else { folder.path() });
        let files = listing();

        assert!(save_weights(&path, &failing, options.clone()).is_err());
        let interrupted = options.progress(|progress| {
            assert_eq!(scalars(&load_weights(&path, ()).unwrap()), old);
            assert!(progress.done() < 8, "interrupted");
        });
        let panic = catch_unwind(AssertUnwindSafe(|| save_weights(&path, &new, interrupted)));
        assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"interrupted"));

        assert_eq!(scalars(&load_weights(&path, ())?), old);
        assert_eq!(listing(), files);
    }
    Ok(())
}

#[test]
fn an_index_never_leads_to_a_mixture_of_old_and_new_shards() -> Result<()> {
    let folder = tempdir()?;
    save_weights(folder.path(), &weights(&[("a", 1.0), ("b", 2.0)]), in_shards(4))?;
    // Once the drafts are written, a folder in the second shard's place makes its rename fail.
    let second = folder.path().join("model-00002-of-00002.safetensors");
    let obstructed = in_shards(4).progress(|progress| {
        if progress.done() == progress.total() {
            fs::remove_file(&second).and_then(|()| fs::create_dir(&second)).unwrap();
        }
    });
    let new = [("a", 8.0), ("b", 9.0)];
    assert_error(save_weights(folder.path(), &weights(&new), obstructed), &["00002-of-00002"]);
    assert_eq!(scalars(&load_weights(folder.path(), ())?), new);
    Ok(())
}

#[test]
fn saving_onto_a_link_leaves_the_linked_file_alone() -> Result<()> {
    let folder = tempdir()?;
    let (blob, link) = (folder.path().join("blob"), folder.path().join("model.safetensors"));
    write_shard(&blob, &[("a", 1.0)])?;
    symlink(&blob, &link)?;
    save_weights(&link, &weights(&[("a", 2.0)]), ())?;
    assert_eq!(scalars(&load_weights(&blob, ())?), [("a", 1.0)]);
    assert_eq!(scalars(&load_weights(&link, ())?), [("a", 2.0)]);
    Ok(())
}

#[test]
fn a_new_file_has_the_usual_permissions_and_a_replaced_one_keeps_its_own() -> Result<()> {
    let folder = tempdir()?;
    let (usual, path) = (folder.path().join("usual"), folder.path().join("m.npz"));
    fs::write(&usual, "")?;
    save_weights(&path, &weights(&[]), ())?;
    assert_eq!(fs::metadata(&path)?.permissions(), fs::metadata(&usual)?.permissions());

    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    save_weights(&path, &weights(&[]), ())?;
    assert_eq!(fs::metadata(&path)?.permissions().mode() & 0o777, 0o600);
    Ok(())
}

#[test]
fn the_path_is_taken_as_given() -> Result<()> {
    let folder = tempdir()?;
    let save =
        |name, options| save_weights(folder.path().join(name), &weights(&[("a", 1.0)]), options);
    save("Qwen2.5-0.5B", SaveOptions::new())?;
    save("blob", SaveOptions::new().format(Format::Gguf))?;
    assert_error(save("model.bin", SaveOptions::new()), &["model.bin", "extension"]);
    assert_error(save("absent/m.npz", SaveOptions::new()), &["absent/m.npz"]);
    assert_eq!(file_names(folder.path()), ["Qwen2.5-0.5B", "blob"]);
    assert_eq!(file_names(&folder.path().join("Qwen2.5-0.5B")), ["model.safetensors"]);
    assert_eq!(Checkpoint::open(folder.path().join("blob"), ())?.format(), Format::Gguf);
    Ok(())
}

#[test]
fn an_option_that_the_format_lacks_is_an_error() -> Result<()> {
    let folder = tempdir()?;
    for (name, options, cause) in [
        ("m.npz", in_shards(4), "cannot be split"),
        ("m.npz", SaveOptions::new().metadata("k", "v"), "no metadata"),
        ("m.gguf", SaveOptions::new().compress(true), "only npz"),
        ("m.safetensors", SaveOptions::new().q8_0(true), "only GGUF"),
        ("m.safetensors", in_shards(0), "zero"),
        ("m.safetensors", SaveOptions::new().dtype(Dtype::Int8), "floating-point"),
    ] {
        assert_error(save_weights(folder.path().join(name), &weights(&[]), options), &[cause]);
    }
    assert_error(save_weights(folder.path(), &weights(&[("__metadata__", 1.0)]), ()), &["named"]);
    assert_eq!(file_names(folder.path()), [""; 0]);
    Ok(())
}

#[test]
fn packed_codes_are_never_cast() -> Result<()> {
    let folder = tempdir()?;
    let mut layer = weights(&[("fc.scales", 1.0)]);
    layer.insert("fc.weight".into(), Array::scalar(u32::MAX)?);
    let to_half = SaveOptions::new().dtype(Dtype::Float16);
    save_weights(folder.path(), &layer, to_half.clone())?;
    assert_eq!(load_weights(folder.path(), ())?["fc.weight"].item::<u32>()?, u32::MAX);
    let everything = to_half.cast_integers(true);
    assert_error(save_weights(folder.path(), &layer, everything), &["\"fc.weight\"", "packed"]);
    Ok(())
}

/// A save whose three shards all hold `value`.
fn save_three(path: &Path, value: f32) -> mlx_rs::Result<()> {
    save_weights(path, &weights(&[("a", value), ("b", value), ("c", value)]), in_shards(4))
}

#[test]
fn a_load_during_saves_gives_one_save_or_an_error() -> Result<()> {
    for name in ["model.safetensors", "model.gguf"] {
        let folder = tempdir()?;
        let path = folder.path().join(name);
        save_three(&path, 0.0)?;
        let load = || -> mlx_rs::Result<()> {
            let loaded = load_weights(folder.path(), ())?;
            let values = loaded.values().map(Array::item).collect::<mlx_rs::Result<Vec<f32>>>()?;
            assert_eq!(values, [values[0]; 3], "{name}");
            Ok(())
        };
        thread::scope(|s| {
            let save =
                |first: u16| (first..first + 150).try_for_each(|n| save_three(&path, n.into()));
            let savers = [1, 1000].map(|first| s.spawn(move || save(first)));
            while !savers.iter().all(|saver| saver.is_finished()) {
                drop(load());
            }
            savers.into_iter().try_for_each(|saver| saver.join().unwrap())
        })?;
        load()?;
    }
    Ok(())
}

#[test]
fn a_split_gguf_whose_save_stops_between_renames_is_an_error() -> Result<()> {
    for stop_at in 0..3 {
        let folder = tempdir()?;
        let path = folder.path().join("model.gguf");
        save_three(&path, 0.0)?;
        let parts = [1, 2, 3].map(|n| folder.path().join(format!("model-0000{n}-of-00003.gguf")));
        // A part's rename fails if its draft has gone, and the save stops as if it were killed.
        let mut drafts = Vec::new();
        let mut sabotage = |progress: Progress| {
            for entry in fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()) {
                if !parts.contains(&entry) && !drafts.contains(&entry) {
                    drafts.push(entry);
                }
            }
            if progress.done() == progress.total() {
                let _ = fs::remove_file(&drafts[stop_at]);
            }
        };
        let ones = weights(&[("a", 1.0), ("b", 1.0), ("c", 1.0)]);
        assert!(save_weights(&path, &ones, in_shards(4).progress(&mut sabotage)).is_err());
        assert_error(load_weights(folder.path(), ()), &["shard 1 of 3 is missing"]);
        assert_error(load_weights(&parts[1], ()), &["missing"]);
    }
    Ok(())
}

#[test]
fn a_gguf_that_ggml_would_refuse_is_not_written() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("m.gguf");
    let save = |name: &str, shape: &[i32]| {
        let tensors = Weights::from([(name.to_owned(), ops::ones(shape, Dtype::Float32)?)]);
        save_weights(&path, &tensors, ())
    };
    let longest = "n".repeat(63);
    save(&longest, &[1, 2, 1, 2])?;
    assert_error(save(&"n".repeat(64), &[2]), &["m.gguf", "64 bytes", "allows 63"]);
    assert_error(save(&"é".repeat(32), &[2]), &["64 bytes"]);
    assert_error(save("patches", &[1, 2, 1, 2, 1]), &["\"patches\" has 5 axes", "allows 4"]);
    assert_eq!(load_weights(&path, ())?[&longest].shape(), [1, 2, 1, 2]);
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    Ok(())
}
