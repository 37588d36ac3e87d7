//! The folder of files that built programs read when they run. Unlike the cache, it must be kept.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use walkdir::WalkDir;

use crate::Result;
use crate::cache::{Workshop, user_folder};

pub fn path(name: &str) -> Result<PathBuf> {
    Ok(user_folder("MLX_RS_DATA_DIR", "XDG_DATA_HOME", ".local/share")?.join(name))
}

/// Unless `folder` exists, has `fill` make it under another name, and renames it.
pub fn provide(folder: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    // A folder that has been deleted is made again.
    println!("cargo::rerun-if-changed={}", folder.display());
    if folder.exists() {
        return Ok(());
    }
    let workshop = Workshop::enter(folder.with_file_name("work"), "MLX_RS_DATA_DIR")?;
    if folder.exists() {
        return Ok(());
    }
    let draft = workshop.empty_draft()?;
    fill(&draft)?;
    // Cargo would take files that are newer than the start of this script for a change.
    let earlier = SystemTime::now() - Duration::from_secs(24 * 60 * 60);
    for entry in WalkDir::new(&draft) {
        File::open(entry?.path())?.set_modified(earlier)?;
    }
    Ok(fs::rename(draft, folder)?)
}
