//! Work on a stream that ends only when the test says so: a compiler that waits for a file.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;
use std::{env, thread};

use mlx_rs::prelude::*;

use crate::reference::floats;
use crate::support::{has_patches, is_child, isolated_with, this_test};

const COMPILER: &str = r#"#!/bin/sh
PATH=${PATH#*:}
[ "$1" = --version ] && exec g++ "$@"
touch "$TMPDIR/reached"
while [ -d "$TMPDIR" ] && [ ! -e "$TMPDIR/open" ]; do sleep 0.01; done
[ -s "$TMPDIR/open" ] && cat "$TMPDIR/open" && exit 1
exec g++ "$@"
"#;

pub struct Gate(());

impl Gate {
    /// Runs `body` in a new process, on the CPU.
    pub fn test(body: impl FnOnce(&Self) -> anyhow::Result<()>) {
        if !has_patches("runs no compiler on the CPU") {
            return;
        }
        if is_child() {
            Device::cpu().set_default();
            return body(&Self(())).unwrap();
        }
        let folder = tempfile::tempdir().unwrap();
        // Another test's child could inherit this file while it is open, and make it busy.
        let (compiler, text) = (folder.path().join("g++"), folder.path().join("text"));
        fs::write(&text, COMPILER).unwrap();
        assert!(
            std::process::Command::new("cp").arg(text).arg(&compiler).status().unwrap().success()
        );
        fs::set_permissions(compiler, Permissions::from_mode(0o755)).unwrap();
        let path = format!("{}:{}", folder.path().display(), env::var("PATH").unwrap());
        isolated_with(this_test().env("PATH", path).env("TMPDIR", folder.path()), || Ok(()));
    }

    /// `[-9]`, whose evaluation stops its stream until the gate opens.
    pub fn blocked(&self) -> Result<Array> {
        compile(|x: &Array| x.square()?.negative()).call(&floats(&[3.0]))
    }

    pub fn wait_until_reached(&self) {
        while !env::temp_dir().join("reached").exists() {
            thread::sleep(Duration::from_millis(2));
        }
    }

    pub fn open(&self) {
        self.fail("");
    }

    /// Opens the gate, and has the compiler fail with `message` unless that is empty.
    pub fn fail(&self, message: &str) {
        let draft = env::temp_dir().join("opening");
        fs::write(&draft, message).unwrap();
        fs::rename(draft, env::temp_dir().join("open")).unwrap();
    }
}
