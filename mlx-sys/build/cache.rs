//! The folder in which every project and profile on a machine shares one native build.
//!
//! `work/CONFIGURATION` is an incremental CMake build, guarded by a file lock. `libs/CONTENT` holds
//! finished libraries; it appears by one rename and never changes, so it is read without the lock.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::io::{FdFlags, fcntl_setfd};
use walkdir::WalkDir;

use crate::sources::Files;
use crate::{Result, progress, setting};

/// No tool takes this long between opening its output and finishing it.
const LONGEST_WRITE: Duration = Duration::from_secs(60);

pub fn root() -> Result<PathBuf> {
    let below_home = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
    user_folder("MLX_RS_CACHE_DIR", "XDG_CACHE_HOME", below_home)
}

/// The folder that `variable` names, or else ours inside the user's folder of that kind.
pub fn user_folder(variable: &str, xdg_variable: &str, below_home: &str) -> Result<PathBuf> {
    if let Some(folder) = setting(variable).map(PathBuf::from) {
        return if folder.is_absolute() {
            Ok(folder)
        } else {
            Err(format!("{variable} must be an absolute path").into())
        };
    }
    let parent = setting(xdg_variable).map(PathBuf::from).filter(|folder| folder.is_absolute());
    let parent = parent.or_else(|| Some(std::env::home_dir()?.join(below_home)));
    Ok(parent.ok_or(format!("there is no home folder; set {variable}"))?.join("mlx-rs"))
}

/// Exclusive use of one build folder.
pub struct Workshop {
    pub folder: PathBuf,
    lock: File,
}

impl Workshop {
    /// Waits for any other build in `folder`, then clears what a killed one left half-written.
    /// `variable` is the one that moves the folder.
    pub fn enter(folder: PathBuf, variable: &str) -> Result<Self> {
        let lock = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join("lock")));
        let lock = lock.map_err(|error| {
            format!("cannot write {}: {error}; {variable} moves it", folder.display())
        })?;
        if lock.try_lock().is_err() {
            progress::say(&format!("Waiting for another build in {}", folder.display()));
            lock.lock()?;
        }
        // Compilers inherit the lock, so those that outlive a killed build still keep others out.
        fcntl_setfd(&lock, FdFlags::empty())?;
        let workshop = Self { folder, lock };
        if workshop.unfinished_marker().exists() {
            discard_last_writes(&workshop.folder.join("build"))?;
        }
        Ok(workshop)
    }

    pub fn run(&self, build: impl FnOnce() -> Result<()>) -> Result<()> {
        fs::write(self.unfinished_marker(), [])?;
        build()?;
        Ok(fs::remove_file(self.unfinished_marker())?)
    }

    /// A folder to fill, and then to rename into place.
    pub fn empty_draft(&self) -> Result<PathBuf> {
        let draft = self.folder.join("draft");
        let _ = fs::remove_dir_all(&draft);
        fs::create_dir_all(&draft)?;
        Ok(draft)
    }

    fn unfinished_marker(&self) -> PathBuf {
        self.folder.join("unfinished")
    }
}

impl Drop for Workshop {
    fn drop(&mut self) {
        // Closing is not enough if a compiler cache has left a server running with the lock.
        let _ = self.lock.unlock();
    }
}

/// Make would take a truncated product for a fresh one.
fn discard_last_writes(build: &Path) -> Result<()> {
    let mut products = Vec::new();
    for entry in WalkDir::new(build).into_iter().filter_entry(|entry| entry.file_name() != "_deps")
    {
        let Ok(entry) = entry else { continue };
        let extension = entry.path().extension().and_then(|extension| extension.to_str());
        if matches!(extension, Some("o" | "d" | "a" | "cpp" | "h" | "air" | "metallib")) {
            products.push((entry.metadata()?.modified()?, entry.into_path()));
        }
    }
    if build.exists() && !build.join("CMakeFiles/cmake.check_cache").exists() {
        return Ok(fs::remove_dir_all(build)?);
    }
    let last = products.iter().map(|(time, _)| *time).max().unwrap_or(SystemTime::UNIX_EPOCH);
    for (_, path) in products.iter().filter(|(time, _)| *time + LONGEST_WRITE >= last) {
        fs::remove_file(path)?;
    }
    Ok(())
}

/// Makes `folder` hold exactly `files`. Unchanged files keep their times, so Make skips them.
pub fn mirror(files: &Files, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    for entry in WalkDir::new(folder) {
        let path = entry?.into_path();
        if path.is_file() && !files.contains_key(&*path.strip_prefix(folder)?.to_string_lossy()) {
            fs::remove_file(path)?;
        }
    }
    for (name, content) in files {
        let path = folder.join(name);
        if fs::read(&path).ok().as_ref() != Some(content) {
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            fs::write(path, content)?;
        }
    }
    Ok(())
}
