//! `mlx lora` when it validates, is stopped or is resumed, and `mlx fuse`.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;
use serde_json::{Value, json};

use crate::run::{Run, command, mlx};
use crate::support::{data, skip};

fn lora(lines: &Path, output: &Path, flags: &str) -> Command {
    let model = data("lm/llama3");
    let mut command = command(&[&"lora", &model, &lines, &"-o", &output, &"--json"]);
    command.args(["--device=cpu", "--dtype=f32", "--layers=1"]).args(flags.split_whitespace());
    command
}

fn train(output: &Path, flags: &str) -> Run {
    Run::of(&mut lora(&data("lm/training/data"), output, flags), "")
}

fn recorded(name: &str) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(data("lm/training").join(name))?)?)
}

#[track_caller]
fn assert_near(found: &Value, expected: &Value) {
    let error = found.as_f64().unwrap() - expected.as_f64().unwrap();
    assert!(error.abs() < 1e-4, "{found} is not {expected}");
}

fn copy_of(name: &str) -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    for entry in fs::read_dir(data(name))? {
        let entry = entry?;
        fs::copy(entry.path(), folder.path().join(entry.file_name()))?;
    }
    Ok(folder)
}

#[test]
fn a_stored_run_is_resumed_and_validated_as_in_pytorch() -> Result<()> {
    let (folder, expected) = (copy_of("lm/training/run-v1")?, recorded("resumed.json")?);
    let flags = "--rank=2 --learning-rate=1e-3 --steps=5 --validate-every=2 --batch-size=2 \
        --accumulate=2 --gradient-checkpointing";
    train(folder.path(), flags).fails_with(&["not empty", "--resume"]);
    let run = train(folder.path(), &format!("{flags} --resume")).exits(0);
    let report = run.json();
    assert_near(&report["losses"][4], &expected["losses"][2]);
    assert_eq!(report["validation_losses"][2]["step"], 4);
    assert_near(&report["validation_losses"][2]["loss"], &expected["validation_losses"][1]);
    assert!(run.stderr.contains("step 5: validation loss") && !run.stderr.contains("warning"));

    let weights = folder.path().join("adapters.safetensors");
    let trained = fs::read(&weights)?;
    fs::remove_file(&weights)?;
    let finished = train(folder.path(), "--rank=2 --steps=5 --resume").exits(0);
    assert_eq!(fs::read(&weights)?, trained);
    for key in ["adapter", "examples", "losses", "validation_losses"] {
        assert_eq!(finished.json()[key], report[key]);
    }
    let timed_steps = |report: &Value| report["step_seconds"].as_array().map(Vec::len);
    assert_eq!((timed_steps(&report), timed_steps(&finished.json())), (Some(3), Some(0)));
    assert!(report["peak_memory_bytes"].as_u64() > Some(0));
    assert!(finished.stderr.contains("learning rate was 0.001"), "{}", finished.stderr);
    Ok(())
}

#[test]
fn all_turns_are_learned_and_validated() -> Result<()> {
    let (model, recorded) = (copy_of("lm/llama3")?, &recorded("conversations.json")?[1]);
    let [lines, output] = ["lines.jsonl", "adapter"].map(|name| model.path().join(name));
    let case = &recorded["cases"][3];
    fs::write(model.path().join("chat_template.jinja"), recorded["template"].as_str().unwrap())?;
    fs::write(&lines, case["line"].to_string())?;
    let mut command = command(&[&"lora", &model.path(), &lines, &"--validation", &lines]);
    command.args(["--all-turns", "--steps=1", "--dtype=f32", "--device=cpu", "--json", "-o"]);
    let report = Run::of(command.arg(output), "").exits(0).json();
    assert_near(&report["losses"][0], &case["loss"]);
    assert_near(&report["validation_losses"][0]["loss"], &case["loss"]);
    Ok(())
}

#[test]
fn a_signal_saves_the_run_and_resuming_loses_nothing() -> Result<()> {
    for signal in [2, 15] {
        let (stopped, unbroken) = (tempfile::tempdir()?, tempfile::tempdir()?);
        let flags = "--batch-size=2 --save-every=1000000";
        let lines = data("lm/training/data");
        let mut endless = lora(&lines, stopped.path(), &format!("{flags} --steps=1000000"));
        let mut child = endless.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let (mut stderr, mut notes) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        stderr.read_line(&mut notes)?;
        let kill = format!("kill -{signal} {}", child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status()?.success());
        stderr.read_to_string(&mut notes)?;
        assert_eq!(child.wait()?.signal(), Some(signal), "{notes}");

        let (_, rest) = notes.split_once("Saved step ").expect(&notes);
        let done: usize = rest.split(' ').next().unwrap().parse()?;
        let flags = format!("{flags} --steps={}", done + 3);
        let resumed = train(stopped.path(), &format!("{flags} --resume")).exits(0);
        assert!(resumed.stderr.contains(&format!("step {}: loss", done + 1)));
        let whole = train(unbroken.path(), &flags).exits(0).json();
        for key in ["losses", "validation_losses"] {
            assert_eq!(resumed.json()[key], whole[key]);
        }
        mlx(&[&"compare", &stopped.path(), &unbroken.path(), &"--max-abs-diff=0"]).exits(0);
    }
    Ok(())
}

#[test]
fn a_read_only_folder_is_refused_before_the_first_step() -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::set_permissions(&folder, Permissions::from_mode(0o555))?;
    let lines = data("lm/training/data");
    let mut command = lora(&lines, folder.path(), "");
    // Root may write anywhere.
    if folder.path().metadata()?.uid() == 0 {
        const NOBODY: u32 = 65534;
        let mut probe = crate::run::command(&[&"inspect", &data("lm/llama3")]);
        if !probe.uid(NOBODY).output().is_ok_and(|output| output.status.success()) {
            skip("no user but root can run the command here");
            return Ok(());
        }
        command.uid(NOBODY);
    }
    let run = Run::of(&mut command, "");
    assert!(!run.stderr.contains("step"), "{}", run.stderr);
    run.fails_with(&["cannot write to", "ermission denied"]);
    Ok(())
}

#[test]
fn fuse_writes_a_model_that_needs_no_adapter() -> Result<()> {
    let (folder, adapter) = (tempfile::tempdir()?, data("released/adapter"));
    let fuse = |model: &str, name: &str, flag: &str| {
        mlx(&[&"fuse", &data(model), &adapter, &folder.path().join(name), &flag, &"--json"])
    };
    assert_eq!(fuse("lm/llama3", "dense", "--dtype=f32").exits(0).json()["layers"], 14);
    let (dense, reference) = (folder.path().join("dense"), data("released/adapter.safetensors"));
    mlx(&[&"verify", &dense, &reference]).exits(0);
    mlx(&[&"generate", &dense, &"--prompt=Who?", &"--max-tokens=2"]).exits(0);
    fuse("lm/llama3", "dense", "--dtype=f32").fails_with(&["dense exists"]);

    for (name, flag, is_quantized) in [("a", "--dtype=f32", true), ("b", "--dequantize", false)] {
        let run = fuse("released/4-bit", name, flag).exits(0);
        assert_eq!(run.json()["quantized"], json!(is_quantized));
        assert_eq!(run.stderr.contains("--dequantize"), is_quantized);
    }
    Ok(())
}
