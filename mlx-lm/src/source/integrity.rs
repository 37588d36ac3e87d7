//! Checks that a downloaded file is the one that was asked for.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use mlx_rs::Result;
use mlx_rs::io::Checkpoint;
use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::error::{ensure, in_file};

/// How much of each end of a file is looked at to recognise it.
const SAMPLE_BYTES: u64 = 256;

/// What the server says about a file. Mirrors may leave out either part.
#[derive(Default)]
pub(super) struct Expected {
    pub hash: Option<Hash>,
    pub size: Option<u64>,
}

impl Expected {
    /// Checks the download at `path` of the repository's `file`.
    pub fn check(&self, file: &str, path: &Path) -> Result<()> {
        let size = path.metadata().map_err(in_file(path))?.len();
        let expected = self.size.unwrap_or(size);
        ensure!(size == expected, InvalidFile, "it has {size} bytes, and should have {expected}");
        let Some(hash) = &self.hash else { return check_format(file, path) };
        let matches = hash.matches(path, size).map_err(in_file(path))?;
        ensure!(matches, InvalidFile, "its contents do not have the hash {}", hash.as_str());
        Ok(())
    }
}

/// In hexadecimal: the SHA-256 of a file in Git LFS, or the SHA-1 of any other.
pub(super) struct Hash(String);

impl Hash {
    /// Other ETags are ignored, because two files may have the same one.
    pub fn from_etag(etag: &str) -> Option<Self> {
        let hex = etag.trim_start_matches("W/").trim_matches('"');
        let is_hash = matches!(hex.len(), 40 | 64) && hex.bytes().all(|c| c.is_ascii_hexdigit());
        is_hash.then(|| Self(hex.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn matches(&self, path: &Path, size: u64) -> io::Result<bool> {
        let is = |algorithm, prefix: &str| {
            digest(algorithm, prefix, path).map(|hex| hex.eq_ignore_ascii_case(&self.0))
        };
        if self.0.len() == 64 {
            return is(&SHA256, "");
        }
        // The Hub gives Git's name for the file. A mirror may hash the contents alone.
        let sha1 = &SHA1_FOR_LEGACY_USE_ONLY;
        Ok(is(sha1, &format!("blob {size}\0"))? || is(sha1, "")?)
    }
}

fn digest(algorithm: &'static Algorithm, prefix: &str, path: &Path) -> io::Result<String> {
    let mut context = Context::new(algorithm);
    let mut input = prefix.as_bytes().chain(BufReader::with_capacity(1 << 20, File::open(path)?));
    while let bytes @ [_, ..] = input.fill_buf()? {
        context.update(bytes);
        let count = bytes.len();
        input.consume(count);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// For a file with no known hash: refuses one that is plainly not what its name says.
pub(super) fn check_format(file: &str, path: &Path) -> Result<()> {
    let (start, end) = ends(path).map_err(in_file(path))?;
    let start = start.trim_start_matches('\u{feff}').trim_start();
    let extension = file.rsplit('.').next().unwrap_or_default();
    let is_page = ["<!doctype html", "<html", "<head"].iter().any(|tag| start.starts_with(tag));
    let may_be_page = matches!(extension, "html" | "htm" | "md");
    ensure!(!is_page || may_be_page, InvalidFile, "it is a web page, probably a proxy's");
    match extension {
        // Not parsed, because Python writes `Infinity`, which is not JSON.
        "json" => {
            let is_whole = start.starts_with(['{', '[']) && end.trim_end().ends_with(['}', ']']);
            ensure!(is_whole, InvalidFile, "it is not a whole JSON document");
        }
        // One part of a split GGUF does not open without the others.
        "gguf" if file.contains("-of-") => {
            ensure!(start.starts_with("gguf"), InvalidFile, "it is not a GGUF file");
        }
        "gguf" | "safetensors" => drop(Checkpoint::open(path, ())?),
        _ => {}
    }
    Ok(())
}

/// The start and the end of a file, in lower case.
fn ends(path: &Path) -> io::Result<(String, String)> {
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    let mut sample = |offset| {
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(offset))?;
        file.by_ref().take(SAMPLE_BYTES).read_to_end(&mut bytes)?;
        io::Result::Ok(String::from_utf8_lossy(&bytes).to_ascii_lowercase())
    };
    Ok((sample(0)?, sample(size.saturating_sub(SAMPLE_BYTES))?))
}
