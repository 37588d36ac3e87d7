//! Gathers the files to compile in memory.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use crate::pin::Pin;
use crate::{Result, patches, plan, setting};

const MLX_PARTS: &[&str] = &["CMakeLists.txt", "mlx.pc.in", "cmake", "mlx"];
const MLX_C_PARTS: &[&str] = &["CMakeLists.txt", "mlx"];

/// Where MLX and mlx-c come from. What is not named comes from the pinned packages.
#[derive(Debug)]
pub struct Origin {
    mlx: Option<PathBuf>,
    mlx_c: Option<PathBuf>,
    prefix: Option<PathBuf>,
}

impl Origin {
    pub fn from_environment() -> Result<Self> {
        let origin = Self {
            mlx: folder("MLX_SOURCE_DIR", "mlx/array.cpp")?,
            mlx_c: folder("MLX_C_SOURCE_DIR", "mlx/c/mlx.h")?,
            prefix: folder("MLX_PREFIX", "include/mlx/mlx.h")?,
        };
        if origin.mlx.is_some() && origin.prefix.is_some() {
            return Err("MLX_SOURCE_DIR and MLX_PREFIX are both set; choose one".into());
        }
        Ok(origin)
    }

    pub fn prefix(&self) -> Option<&Path> {
        self.prefix.as_deref()
    }

    pub fn set_prefix(&mut self, prefix: PathBuf) {
        self.prefix = Some(prefix);
    }

    pub fn names_mlx(&self) -> bool {
        self.mlx.is_some() || self.prefix.is_some()
    }

    pub fn label(&self) -> &'static str {
        match self {
            Self { prefix: Some(_), .. } => "prebuilt",
            Self { mlx: None, mlx_c: None, .. } => "pinned",
            _ => "checkout",
        }
    }
}

fn folder(variable: &str, landmark: &str) -> Result<Option<PathBuf>> {
    let Some(folder) = setting(variable).map(PathBuf::from) else { return Ok(None) };
    if folder.is_absolute() && folder.join(landmark).is_file() {
        return Ok(Some(folder));
    }
    let folder = folder.display();
    Err(format!(
        "{variable} is {folder}, but must be the absolute path of a folder with {landmark}"
    )
    .into())
}

/// File contents by their path below the staging folder.
pub type Files = BTreeMap<String, Vec<u8>>;

/// Everything that goes into the native libraries.
pub struct Sources {
    pub files: Files,
    /// The folder that MLX was read from, unless MLX is prebuilt.
    pub mlx_tree: Option<PathBuf>,
}

impl Sources {
    pub fn read(origin: &Origin, out: &Path) -> Result<Self> {
        let crate_root = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
        let mut files = Files::new();
        for part in ["vendor", "shim"] {
            println!("cargo::rerun-if-changed={part}");
            add_tree(&mut files, part, &crate_root.join(part), &[""])?;
        }
        files.retain(|name, _| !name.ends_with(".md") && !name.starts_with("vendor/wheels/"));

        let pin = Pin::new(&files, &crate_root, out)?;
        let mut add_source = |name, checkout: &Option<PathBuf>, parts: &[&str]| {
            let Some(checkout) = checkout else { return pin.add(&mut files, name, parts) };
            add_tree(&mut files, name, checkout, parts)?;
            for part in parts {
                println!("cargo::rerun-if-changed={}", checkout.join(part).display());
            }
            Ok(checkout.clone())
        };
        add_source("mlx-c", &origin.mlx_c, MLX_C_PARTS)?;
        let mlx_tree = match &origin.prefix {
            None => Some(add_source("mlx", &origin.mlx, MLX_PARTS)?),
            Some(prefix) => {
                // Never compiled, but a change in them must rebuild mlx-c and the shim.
                add_tree(&mut files, "mlx", &prefix.join("include"), &["mlx"])?;
                println!("cargo::rerun-if-changed={}", prefix.join("include/mlx").display());
                plan::check_prebuilt(&fs::read_to_string(prefix.join("include/mlx/version.h"))?)?;
                files.retain(|name, _| {
                    !name.starts_with("vendor/") || name == "vendor/CMakeLists.txt"
                });
                None
            }
        };
        patches::apply_ours(&mut files)?;
        Ok(Self { files, mlx_tree })
    }

    pub fn c_api_version(&self) -> Result<&str> {
        let script = str::from_utf8(&self.files["mlx-c/CMakeLists.txt"])?;
        let version = script.split_once("set(MLX_C_VERSION ").and_then(|(_, v)| v.split_once(')'));
        Ok(version.map_or("unknown", |(version, _)| version))
    }
}

/// SHA-256 over names and contents, in hexadecimal.
pub fn digest<'a>(entries: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> String {
    let mut hash = Sha256::new();
    for (name, content) in entries {
        hash.update(format!("{name}\0{}\0", content.len()));
        hash.update(content);
    }
    format!("{:x}", hash.finalize())
}

pub fn entries(files: &Files) -> impl Iterator<Item = (&str, &[u8])> {
    files.iter().map(|(name, content)| (name.as_str(), content.as_slice()))
}

pub fn add_tree(files: &mut Files, name: &str, root: &Path, parts: &[&str]) -> Result<()> {
    let visible = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    for part in parts {
        for entry in WalkDir::new(root.join(part)).into_iter().filter_entry(visible) {
            let path = entry?.into_path();
            if path.is_file() {
                let relative = path.strip_prefix(root)?.display();
                files.insert(format!("{name}/{relative}"), fs::read(&path)?);
            }
        }
    }
    Ok(())
}
