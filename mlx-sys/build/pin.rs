//! The packages that carry the sources of MLX and mlx-c.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::sources::{Files, add_tree, digest, entries};
use crate::{Result, patches};

/// `vendor/pin.toml`, and the folders from which Cargo is asked for its packages.
pub struct Pin<'a> {
    text: String,
    crate_root: &'a Path,
    out: &'a Path,
}

impl<'a> Pin<'a> {
    pub fn new(files: &Files, crate_root: &'a Path, out: &'a Path) -> Result<Self> {
        Ok(Self { text: String::from_utf8(files["vendor/pin.toml"].clone())?, crate_root, out })
    }

    /// Adds `parts` of the tree `name` as its authors released them, and returns its folder.
    pub fn add(&self, files: &mut Files, name: &str, parts: &[&str]) -> Result<PathBuf> {
        let (package, version) = (self.get(name, "package")?, self.get(name, "package_version")?);
        let root = locate_package(package, version, self.crate_root, self.out)?;
        let (folder, mut tree) = (root.join("vendor").join(name), Files::new());
        add_tree(&mut tree, name, &folder, parts)?;
        if name == "mlx" {
            patches::undo(&root.join("patches"), name, &mut tree)?;
        }
        let (found, expected) = (digest(entries(&tree)), self.get(name, "digest")?);
        if found != expected {
            let folder = folder.display();
            return Err(
                format!("{folder} has the digest {found}, but the pin is {expected}").into()
            );
        }
        files.append(&mut tree);
        Ok(folder)
    }

    fn get(&self, name: &str, key: &str) -> Result<&str> {
        let start = format!("{name}.{key} = ");
        let value = self.text.lines().find_map(|line| line.strip_prefix(&start));
        Ok(value.ok_or(format!("vendor/pin.toml has no {name}.{key}"))?.trim_matches('"'))
    }
}

/// Has Cargo fetch the package through the user's own registry settings, without building it.
fn locate_package(package: &str, version: &str, crate_root: &Path, out: &Path) -> Result<PathBuf> {
    let manifest = out.join("locate/Cargo.toml");
    fs::create_dir_all(out.join("locate"))?;
    let text = format!(
        "[package]\nname = 'locate'\nedition = '2021'\n[lib]\npath = 'none.rs'\n[workspace]\n\
         [dependencies]\n{package} = '={version}'\n"
    );
    fs::write(&manifest, text)?;

    // Cargo looks for settings above its working folder. A project's own are above `out`, or, when
    // it vendors its dependencies and builds elsewhere, above this crate.
    let mut failure = Vec::new();
    for (folder, offline) in [(out, true), (crate_root, true), (out, false)] {
        let _ = fs::remove_file(manifest.with_extension("lock"));
        let output = Command::new(env::var("CARGO")?)
            .args(["metadata", "--format-version=1", "--manifest-path"])
            .arg(&manifest)
            .args(offline.then_some("--offline"))
            .current_dir(folder)
            .output()?;
        if output.status.success() {
            let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
            let mut packages = metadata["packages"].as_array().into_iter().flatten();
            let found = packages.find(|candidate| candidate["name"] == package);
            let root = found.and_then(|found| Path::new(found["manifest_path"].as_str()?).parent());
            return Ok(root.ok_or(format!("Cargo does not list {package}"))?.to_owned());
        }
        failure = output.stderr;
    }
    let failure = String::from_utf8_lossy(&failure);
    Err(format!("cannot fetch MLX's source, {package} {version}:\n{failure}").into())
}
