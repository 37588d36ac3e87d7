//! Telling the formats apart, and from the things that get downloaded in their place.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use super::text::damaged;
use crate::error::{Error, Result, invalid};

/// A kind of weights file. It prints as, and parses from, its extension.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// safetensors: one file, or shards with an index.
    Safetensors,
    /// GGUF 2 or 3: one file, or a numbered split.
    Gguf,
    /// NumPy's archive of named arrays.
    Npz,
    /// NumPy's single array.
    Npy,
}

impl Format {
    /// In the order of preference, for a folder that has several.
    pub(super) const ALL: [Self; 4] = [Self::Safetensors, Self::Gguf, Self::Npz, Self::Npy];

    pub(super) fn extension(self) -> &'static str {
        match self {
            Self::Safetensors => "safetensors",
            Self::Gguf => "gguf",
            Self::Npz => "npz",
            Self::Npy => "npy",
        }
    }

    pub(super) fn of_path(path: &Path) -> Option<Self> {
        path.extension()?.to_str()?.parse().ok()
    }

    /// The format whose signature a file starts with.
    pub(super) fn of_content(start: &[u8]) -> Option<Self> {
        match start {
            [b'G', b'G', b'U', b'F', ..] => Some(Self::Gguf),
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Some(Self::Npy),
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Some(Self::Safetensors),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Some(Self::Npz),
            _ => None,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.extension())
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        (Self::ALL.into_iter().find(|format| name.eq_ignore_ascii_case(format.extension())))
            .ok_or_else(|| invalid!("{name:?} is not safetensors, gguf, npz or npy"))
    }
}

pub(super) const PYTORCH_ADVICE: &str = "is a PyTorch pickle, which only Python can read; \
    save it again with `safetensors.torch.save_file`";

/// Whether a file is named as PyTorch's pickled weights are. Other programs use `.bin` too.
pub(super) fn is_named_like_pickle(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    match name.rsplit_once('.') {
        _ if name.starts_with('.') => false,
        Some((stem, "bin")) => stem.contains("pytorch_model") || stem.starts_with("adapter_model"),
        Some((_, "pt" | "pth" | "ckpt")) => true,
        _ => false,
    }
}

/// An error that says what a file is, if its `start` shows it to be a common stand-in for weights.
pub(super) fn refuse_impostor(start: &[u8]) -> Result<()> {
    let text = String::from_utf8_lossy(start).to_ascii_lowercase();
    let text = text.trim_start_matches('\u{feff}').trim_start();
    let is = if start.is_empty() {
        "is empty, like a download that never started"
    } else if text.starts_with("version https://git-lfs") {
        "is a Git LFS pointer, not the file itself; run `git lfs pull`"
    } else if ["<!doctype", "<html", "<head", "<!--", "<?xml"].iter().any(|t| text.starts_with(t)) {
        "is an HTML or XML page, probably a server's error in place of the download"
    } else if start.starts_with(b"\x80\x02\x8a\x0a") {
        PYTORCH_ADVICE
    } else if start.len() >= 16 && start.iter().all(|&byte| byte == 0) {
        "starts with zeros, like a download that has not finished"
    } else {
        return Ok(());
    };
    Err(damaged!("{is}"))
}

/// An error that quotes the `start` of a file, if that is text, as a server's refusal is.
pub(super) fn refuse_text(start: &[u8]) -> Result<()> {
    let is_text = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    // Less could be the start of a signature.
    if start.len() > 4 && start.iter().all(is_text) {
        return Err(damaged!("is text, not weights: {:?}", String::from_utf8_lossy(start)));
    }
    Ok(())
}

/// The error for a file that ends before its header says it does.
pub(super) fn cut_short(has: u64, needs: u64) -> Error {
    damaged!("is truncated, like an interrupted download: it has {has} bytes and needs {needs}")
}
