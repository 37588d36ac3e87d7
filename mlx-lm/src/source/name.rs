//! Names on Hugging Face: `owner/model/file@revision`.

use std::fmt;

/// Prints as `owner/model`.
#[derive(Clone, Copy)]
pub(super) struct Name<'a> {
    pub owner: &'a str,
    pub model: &'a str,
    pub revision: &'a str,
    /// One file of the repository, in place of the whole model.
    pub file: Option<&'a str>,
}

impl<'a> Name<'a> {
    /// A repository, or a GGUF file in one.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (path, revision) = text.split_once('@').unwrap_or((text, "main"));
        let mut parts = path.splitn(3, '/');
        let (owner, model, file) = (parts.next()?, parts.next()?, parts.next());
        let is_well_formed = file.is_some() == path.ends_with(".gguf");
        let name = Self { owner, model, revision, file };
        (is_plain_path(path) && is_plain_path(revision) && is_well_formed).then_some(name)
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.model)
    }
}

/// Whether `path` is safe in a URL and a terminal, and stays inside a folder that it is joined to.
pub(super) fn is_plain_path(path: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    path.split('/').all(|part| part.chars().all(is_plain) && part.starts_with(|c| c != '.'))
}

/// A revision or a file's path as one segment of a URL or a path.
pub(super) fn one_segment(path: &str) -> String {
    path.replace('/', "%2F")
}
