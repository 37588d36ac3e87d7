//! What `compile` needs from the machine on the CPU.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use mlx_rs::prelude::*;

use crate::reference::floats;
use crate::support::{assert_error, has_patches, is_child, isolated_with, this_test};

/// Runs `body` in a new process, on the CPU, with each of `variables` naming one empty folder.
fn with_fresh(variables: &[&str], body: fn(&Path) -> anyhow::Result<()>) {
    if !has_patches("does not fuse on the CPU") {
        return;
    }
    // The child must not make a folder of its own inside the one that it examines.
    if is_child() {
        return Device::cpu().scope(|| body(&env::temp_dir())).unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let mut command = this_test();
    command.envs(variables.iter().map(|variable| (variable, folder.path())));
    isolated_with(&mut command, || Ok(()));
}

fn fused(function: fn(&Array) -> Result<Array>) -> Result<f32> {
    compile(|x: &Array| function(&x.square()?)).call(&floats(&[3.0]))?.item()
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

#[test]
fn kernels_are_kept_whole_in_a_private_folder_or_not_made() {
    with_fresh(&["TMPDIR"], |temporary| {
        assert_eq!(fused(|x| -x)?, -9.0);
        let folder = entries(temporary)?.into_iter().find(|path| path.is_dir()).unwrap();
        assert_eq!(fs::metadata(&folder)?.permissions().mode() & 0o777, 0o700);
        let [library] = &entries(&folder)?[..] else { panic!("a draft was left behind") };
        assert_eq!(library.extension().unwrap(), "so");

        fs::set_permissions(&folder, Permissions::from_mode(0o777))?;
        assert_error(fused(Array::sqrt), &["not private"]);
        fs::remove_dir_all(temporary)?;
        assert_eq!(fused(Array::sqrt)?, 3.0);
        // Not even root can make a folder in a file.
        fs::write(temporary, "")?;
        assert_eq!(fused(Array::abs)?, 9.0);
        fs::remove_file(temporary)?;
        Ok(())
    });
}

#[test]
fn without_a_compiler_the_function_runs_unfused() {
    with_fresh(&["TMPDIR", "PATH"], |_| {
        assert_eq!(fused(|x| -x)?, -9.0);
        Ok(())
    });
}

#[test]
fn a_compiler_that_dies_leaves_no_library() {
    with_fresh(&["TMPDIR", "PATH"], |temporary| {
        let compiler = temporary.join("g++");
        let script = "#!/bin/sh\n[ $1 = --version ] && exit\nfor last; do :; done\n\
                      echo half > \"$last\"; echo disk full; exit 1\n";
        fs::write(&compiler, script)?;
        fs::set_permissions(&compiler, Permissions::from_mode(0o755))?;
        for _ in 0..2 {
            assert_error(fused(|x| -x), &["disk full"]);
        }
        let folder = entries(temporary)?.into_iter().find(|path| path.is_dir()).unwrap();
        assert_eq!(entries(&folder)?, Vec::<PathBuf>::new());
        Ok(())
    });
}
