//! An open file that many threads read at once.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::text::{at, damaged, not_found};
use super::{Metadata, TensorInfo};
use crate::error::{Error, ErrorKind, Result};

/// It stays open, so its tensors can still be read after the path has been saved over.
#[derive(Debug)]
pub(super) struct Source {
    pub path: PathBuf,
    pub file: File,
    pub length: u64,
}

/// What one file's header says.
#[derive(Default)]
pub(super) struct Contents {
    pub tensors: Vec<TensorInfo>,
    pub metadata: Metadata,
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Arc<Self>> {
        if path.is_symlink() && !path.exists() {
            return Err(not_found("is a symbolic link to a file that does not exist"));
        }
        // Opening a pipe would wait for a writer.
        if !fs::metadata(path)?.is_file() {
            return Err(damaged!("is not a regular file"));
        }
        let file = File::open(path)?;
        let length = file.metadata()?.len();
        Ok(Arc::new(Self { path: path.to_owned(), file, length }))
    }

    /// Fails if the path leads to another file by now. A save removes or replaces an index and a
    /// first shard before the other shards, which may then be of two saves.
    pub(super) fn check_not_replaced(&self) -> Result<()> {
        let identity = |file: fs::Metadata| (file.dev(), file.ino());
        if fs::metadata(&self.path).map(identity).ok() == Some(identity(self.file.metadata()?)) {
            return Ok(());
        }
        let message = "was saved again while it was being opened; try again";
        Err(at(&self.path)(Error::new(ErrorKind::Io, message)))
    }

    pub(super) fn cursor(self: &Arc<Self>, position: u64) -> Cursor {
        Cursor { source: Arc::clone(self), position }
    }

    /// Up to `length` bytes from `position` on.
    pub(super) fn bytes(self: &Arc<Self>, position: u64, length: u64) -> Result<Vec<u8>> {
        let available = length.min(self.length.saturating_sub(position));
        let mut bytes = vec![0; available as usize];
        self.cursor(position).read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

/// A reader with a position of its own.
#[derive(Clone, Debug)]
pub(super) struct Cursor {
    source: Arc<Source>,
    position: u64,
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.file.read_at(buffer, self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Cursor {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(step) => self.source.length.checked_add_signed(step),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
