//! A repository's folder in the cache, laid out as Python's huggingface_hub does it.
//!
//! | Path | Holds |
//! |---|---|
//! | `blobs/HASH` | A file's contents, which every commit that has the file shares |
//! | `snapshots/COMMIT/FILE` | A relative link to a blob, or else the file itself |
//! | `refs/REVISION` | The commit that a branch or tag named when it was last asked for |
//! | `mlx-v1/refs/REVISION` | Ours: the commits that it has named, one a line, oldest first |
//! | `mlx-v1/files/COMMIT` | Ours: the files that the commit has on the server, one a line |

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use mlx_rs::{Result, atomic};

use super::environment;
use super::integrity::{Expected, check_format};
use super::name::{Name, is_plain_path, one_segment};
use crate::error::in_file;

pub(super) struct Repository {
    folder: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub fn of(name: &Name) -> Result<Self> {
        let (cache, own) =
            (environment::cache()?, format!("models--{}--{}", name.owner, name.model));
        Ok(Self { folder: cache.join(&own), locks: cache.join(".locks").join(own) })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Whether `file` is here and sound. A file that is not a link may never have been checked.
    pub fn has(&self, commit: &str, file: &str) -> bool {
        let path = self.snapshot(commit).join(file);
        path.is_file() && (path.is_symlink() || check_format(file, &path).is_ok())
    }

    /// The commit that `revision` names, as far as the cache knows.
    pub fn commit(&self, revision: &str) -> String {
        let commit = lines(&self.reference(revision)).and_then(|lines| lines.into_iter().next());
        commit.unwrap_or_else(|| revision.to_owned())
    }

    /// The commits that `revision` has named, newest first.
    pub fn earlier_commits(&self, revision: &str) -> impl Iterator<Item = String> {
        lines(&self.history(revision)).unwrap_or_default().into_iter().rev()
    }

    /// Moves the reference, and remembers where it has been: the files that were fetched then are
    /// not in the new snapshot, and are still wanted when there is no network.
    pub fn point(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit {
            return Ok(());
        }
        let _lock = self.lock("refs")?;
        let mut history = lines(&self.history(revision)).unwrap_or_default();
        let mut latest = vec![self.commit(revision), commit.to_owned()];
        latest.retain(|known| known != revision);
        latest.dedup();
        history.retain(|known| !latest.contains(known));
        replace(&self.history(revision), &[history, latest].concat().join("\n"))?;
        replace(&self.reference(revision), commit)
    }

    /// The files that `commit` has on the server, if we have ever asked.
    pub fn listing(&self, commit: &str) -> Option<Vec<String>> {
        lines(&self.listing_path(commit))
    }

    pub fn save_listing(&self, commit: &str, files: &BTreeSet<String>) -> Result<()> {
        let files: Vec<_> = files.iter().map(String::as_str).filter(|f| is_plain_path(f)).collect();
        replace(&self.listing_path(commit), &files.join("\n"))
    }

    /// Puts `file` in the commit's snapshot. Unless its contents are here already, `download` has
    /// to complete the file at the path that it is given. Processes take turns, Python's included.
    pub fn add(
        &self,
        commit: &str,
        file: &str,
        expected: &Expected,
        download: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let by_name = format!("{commit}-{}", file.replace('/', "+"));
        let key = expected.hash.as_ref().map_or(&*by_name, |hash| hash.as_str());
        let _lock = self.lock(key)?;
        let (path, blob) = (self.snapshot(commit).join(file), self.folder.join("blobs").join(key));
        if self.has(commit, file) || expected.check(file, &path).is_ok() {
            return Ok(());
        }
        [&path, &blob].into_iter().try_for_each(|path| create_parent(path))?;
        let is_shared = expected.hash.is_some();
        let is_whole = |blob: fs::Metadata| expected.size.is_none_or(|size| size == blob.len());
        let is_here = is_shared
            && (blob.metadata().is_ok_and(is_whole) || self.adopt(file, expected, &blob).is_some());
        if !is_here {
            let partial = |key: &str| blob.with_file_name(format!("{key}.incomplete"));
            // A download that began before the hash was known is continued.
            if !partial(key).exists() {
                let _ = fs::rename(partial(&by_name), partial(key));
            }
            download(&partial(key))?;
            fs::rename(partial(key), &blob).map_err(in_file(&blob))?;
        }

        match fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(in_file(&path)(error));
            }
            _ => {}
        }
        let up = "../".repeat(1 + file.split('/').count());
        let link = || symlink(format!("{up}blobs/{key}"), &path).is_ok();
        // Some file systems, such as exFAT, have no links.
        if is_shared && environment::allows_symlinks() && link() {
            Ok(())
        } else if is_here {
            atomic::replace(&path, |copy| Ok(io::copy(&mut File::open(&blob)?, copy).map(drop)?))
        } else {
            fs::rename(&blob, &path).map_err(in_file(&path))
        }
    }

    /// Makes the blob from the same file in another snapshot, where it is not a link.
    fn adopt(&self, file: &str, expected: &Expected, blob: &Path) -> Option<()> {
        let snapshots = fs::read_dir(self.folder.join("snapshots")).ok()?;
        let mut paths = snapshots.flatten().map(|snapshot| snapshot.path().join(file));
        let same = paths.find(|path| !path.is_symlink() && expected.check(file, path).is_ok())?;
        fs::hard_link(same, blob).ok()
    }

    fn lock(&self, key: &str) -> Result<File> {
        let path = self.locks.join(format!("{key}.lock"));
        create_parent(&path)?;
        let file = File::options().create(true).append(true).open(&path);
        file.and_then(|file| file.lock().map(|()| file)).map_err(in_file(&path))
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    fn history(&self, revision: &str) -> PathBuf {
        self.folder.join("mlx-v1/refs").join(one_segment(revision))
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.folder.join("mlx-v1/files").join(one_segment(commit))
    }
}

fn lines(path: &Path) -> Option<Vec<String>> {
    let text = fs::read_to_string(path).ok()?;
    Some(text.lines().map(str::trim).filter(|line| is_plain_path(line)).map(Into::into).collect())
}

fn create_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map_err(in_file(parent))
}

/// Writes a file in one step, since other processes may be reading it.
fn replace(path: &Path, text: &str) -> Result<()> {
    create_parent(path)?;
    atomic::replace(path, |file| Ok(file.write_all(text.as_bytes())?))
}
