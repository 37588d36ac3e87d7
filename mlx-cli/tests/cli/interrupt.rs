//! What Ctrl-C and a full disk leave behind.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::Result;

use crate::run::{Run, command};
use crate::support::data;

fn names(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}

/// Sends `signal` once a draft has appeared in `folder`, and checks that it leaves nothing.
fn interrupt(mut command: Command, folder: &Path, signal: i32) -> Result<()> {
    let mut child = command.stdout(Stdio::null()).spawn()?;
    while names(folder)?.is_empty() {
        assert_eq!(child.try_wait()?, None);
        thread::sleep(Duration::from_millis(2));
    }
    let kill = format!("kill -{signal} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status()?.success());
    assert_eq!(child.wait()?.signal(), Some(signal));
    assert_eq!(names(folder)?, [""; 0]);
    Ok(())
}

#[test]
fn a_signal_leaves_no_draft() -> Result<()> {
    // `convert` locks the output's folder to rename its drafts, so holding that lock stops it there.
    let (folder, source) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let (model, output) = (data("lm/llama3"), folder.path().join("out"));
    let lock = fs::File::open(&folder)?;
    lock.lock()?;
    for signal in [2, 15] {
        let shards = output.with_extension("safetensors");
        interrupt(
            command(&[&"convert", &model, &shards, &"--max-shard-size=9kB"]),
            folder.path(),
            signal,
        )?;
    }

    // `quantize` stops where it copies a file that is a pipe.
    for name in names(&model)? {
        fs::copy(model.join(&name), source.path().join(name))?;
    }
    let pipe = source.path().join("special_tokens_map.json");
    assert!(Command::new("mkfifo").arg(pipe).status()?.success());
    interrupt(command(&[&"quantize", &source.path(), &output]), folder.path(), 2)
}

#[test]
fn a_full_disk_leaves_the_old_file_and_nothing_else() -> Result<()> {
    let (folder, model) = (tempfile::tempdir()?, data("lm/llama3"));
    let (page, weights) = (folder.path().join("old.html"), folder.path().join("old.safetensors"));
    let quantized = folder.path().join("new");
    for mlx in [
        command(&[&"compare", &model, &model, &"--html", &page]),
        command(&[&"convert", &model, &weights]),
        command(&[&"quantize", &model, &quantized]),
    ] {
        [&page, &weights].iter().try_for_each(|path| fs::write(path, "old"))?;
        let mut limited = Command::new("sh");
        limited.args(["-c", r#"trap '' XFSZ; ulimit -f 2; exec "$@""#, "sh"]);
        Run::of(limited.arg(mlx.get_program()).args(mlx.get_args()), "").fails_with(&["too large"]);
        assert_eq!(names(folder.path())?.len(), 2);
        assert_eq!([fs::read(&page)?, fs::read(&weights)?], [b"old"; 2]);
    }
    Ok(())
}
