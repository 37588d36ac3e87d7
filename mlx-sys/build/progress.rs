//! Tells the user what a long build is doing. Cargo shows a build script's output only if it fails.

use std::env;
use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader, Write};
use std::process::Command;

use crate::Result;

/// Adds a line to the file that `MLX_RS_PROGRESS` names, and returns whether there is one.
pub fn say(line: &str) -> bool {
    // Not a `setting`, because a change in it is no reason to build again.
    let Some(path) = env::var_os("MLX_RS_PROGRESS") else { return false };
    let file = OpenOptions::new().append(true).create(true).open(path);
    file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes())).is_ok()
}

/// Runs `command`, and shows `watch` each line of its output as it arrives.
pub fn run(mut command: Command, mut watch: impl FnMut(&str)) -> Result<()> {
    let program = command.get_program().display().to_string();
    let (reader, writer) = io::pipe()?;
    let child = command.stdout(writer.try_clone()?).stderr(writer).spawn();
    let mut child = child.map_err(|error| format!("cannot run {program}: {error}"))?;
    // It holds the pipe open.
    drop(command);
    for line in BufReader::new(reader).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        eprintln!("{line}");
        watch(&line);
    }
    let status = child.wait()?;
    if status.success() { Ok(()) } else { Err(format!("{program} failed ({status})").into()) }
}

/// A `watch` for CMake's build, whose lines start like `[ 42%]`.
pub fn percentages(what: &str) -> impl FnMut(&str) {
    const STEP: u32 = 5;
    let mut next = 0;
    move |line| {
        let number = line.strip_prefix('[').and_then(|rest| rest.split_once("%]"));
        let percent = number.and_then(|(number, _)| number.trim().parse::<u32>().ok());
        if let Some(percent) = percent.filter(|&percent| percent >= next) {
            say(&format!("Compiling {what}: {percent}%"));
            next = (percent / STEP + 1) * STEP;
        }
    }
}
