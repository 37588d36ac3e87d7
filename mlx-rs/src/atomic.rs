//! Writing a file or folder so that it is either the old one or the whole new one.
//!
//! It is shared with this project's other crates, and is not part of the API.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{io, mem};

use parking_lot::ReentrantMutex;
use tempfile::{Builder, NamedTempFile, TempPath};

use crate::error::{Error, Result, ensure};

const HIDDEN_PREFIX: &str = ".mlx-saving-";

/// This process's unfinished files and folders. It is held while one is made or put in place.
static UNFINISHED: ReentrantMutex<RefCell<BTreeSet<PathBuf>>> =
    ReentrantMutex::new(RefCell::new(BTreeSet::new()));

/// Deletes every draft, for a process that is about to die. No other can be made afterwards.
pub fn abandon_drafts() {
    let unfinished = UNFINISHED.lock();
    unfinished.borrow().iter().for_each(|path| remove(path));
    mem::forget(unfinished);
}

/// Runs `commit`, which renames several drafts in `folder`, apart from any other such run.
pub(crate) fn exclusively<R>(folder: &Path, commit: impl FnOnce() -> R) -> R {
    // Not every file system has locks.
    let _other_processes = File::open(folder).and_then(|folder| folder.lock().map(|()| folder));
    let _unfinished = UNFINISHED.lock();
    commit()
}

/// A file or folder under a hidden name beside its destination. Dropping it deletes it.
pub struct Draft {
    hidden: PathBuf,
    destination: PathBuf,
}

impl Draft {
    /// Has `write` fill a file, and waits until it is on the disk.
    pub(crate) fn write(
        destination: &Path,
        write: impl FnOnce(&mut NamedTempFile) -> Result<()>,
    ) -> Result<Self> {
        let attempt = || {
            let old = fs::symlink_metadata(destination).ok().filter(|old| !old.is_symlink());
            ensure!(old.as_ref().is_none_or(|old| old.is_file()), "it is not a regular file");
            let (draft, mut file) = Self::create(destination, |path| File::create_new(path))?;
            if let Some(old) = old {
                // Not every file system has permissions.
                let _ = file.as_file().set_permissions(old.permissions());
            }
            write(&mut file)?;
            file.as_file().sync_all()?;
            Ok(draft)
        };
        attempt().map_err(|error| failed(error, destination))
    }

    /// An empty folder, for the caller to fill.
    pub fn folder(destination: &Path) -> Result<Self> {
        let created = Self::create(destination, |path| fs::create_dir(path));
        Ok(created.map_err(|error| failed(error.into(), destination))?.0)
    }

    fn create<T>(
        destination: &Path,
        make: fn(&Path) -> io::Result<T>,
    ) -> io::Result<(Self, NamedTempFile<T>)> {
        let unfinished = UNFINISHED.lock();
        let made = (Builder::new().prefix(HIDDEN_PREFIX).disable_cleanup(true))
            .make_in(folder_of(destination), make)?;
        let hidden = made.path().to_owned();
        unfinished.borrow_mut().insert(hidden.clone());
        Ok((Self { hidden, destination: destination.to_owned() }, made))
    }

    /// Where it is until it is committed.
    pub fn path(&self) -> &Path {
        &self.hidden
    }

    /// A second hidden name for the same bytes, where the file system has hard links.
    pub(crate) fn alias(&self) -> Option<TempPath> {
        let link = |alias: &Path| fs::hard_link(&self.hidden, alias);
        let alias = Builder::new().prefix(HIDDEN_PREFIX).make_in(folder_of(&self.hidden), link);
        alias.ok().map(NamedTempFile::into_temp_path)
    }

    /// Renames it into place. A symbolic link there is replaced, and what it pointed to is left
    /// alone.
    pub fn commit(self) -> Result<()> {
        let _unfinished = UNFINISHED.lock();
        let renamed = fs::rename(&self.hidden, &self.destination);
        renamed.map_err(|error| failed(error.into(), &self.destination))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        remove(&self.hidden);
        UNFINISHED.lock().borrow_mut().remove(&self.hidden);
    }
}

/// Writes a [`Draft`] and commits it.
pub fn replace(path: &Path, write: impl FnOnce(&mut NamedTempFile) -> Result<()>) -> Result<()> {
    Draft::write(path, write)?.commit()
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn remove(path: &Path) {
    let _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
}

fn failed(error: Error, path: &Path) -> Error {
    error.context(format_args!("writing {}", path.display()))
}
