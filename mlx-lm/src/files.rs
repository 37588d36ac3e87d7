//! The small text files of a model's folder.

use std::fs;
use std::path::Path;

use mlx_rs::Result;
use mlx_rs::atomic::Draft;
use serde_json::{Map, Value};

use crate::error::{ensure, error, in_file};

pub(crate) type Object = Map<String, Value>;

/// Reads UTF-8, without the byte-order mark that some editors add.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).map_err(in_file(path))?;
    let is_pointer = text.starts_with("version https://git-lfs");
    ensure!(
        !is_pointer,
        InvalidFile,
        "{} is a Git LFS pointer; run `git lfs pull`",
        path.display()
    );
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub(crate) fn parse_object(text: &str) -> Result<Object> {
    serde_json::from_str(text)
        .or_else(|_| serde_json::from_str(&tag_special_floats(text)))
        .map_err(|cause| error!(InvalidFile, "not a JSON object: {cause}"))
}

/// Python writes a bare `Infinity` or `NaN`, which JSON lacks. This spells each as transformers 5
/// does: `{"__float__": "Infinity"}`.
fn tag_special_floats(mut rest: &str) -> String {
    let (mut tagged, mut is_quoted, mut is_escaped) = (String::new(), false, false);
    while let Some(next) = rest.chars().next() {
        let mut words = ["Infinity", "-Infinity", "NaN"].into_iter();
        if let Some(word) = words.find(|word| !is_quoted && rest.starts_with(word)) {
            tagged.extend([r#"{"__float__": ""#, word, r#""}"#]);
            rest = &rest[word.len()..];
        } else {
            is_quoted ^= next == '"' && !is_escaped;
            is_escaped = next == '\\' && !is_escaped;
            tagged.push(next);
            rest = &rest[next.len_utf8()..];
        }
    }
    tagged
}

pub(crate) fn read_object(path: &Path) -> Result<Object> {
    parse_object(&read_text(path)?).map_err(in_file(path))
}

/// [`read_object`], with nothing for a file that is not there.
pub(crate) fn read_optional_object(path: &Path) -> Result<Object> {
    if path.exists() { read_object(path) } else { Ok(Object::new()) }
}

pub(crate) fn write_json(path: &Path, value: &Value) -> Result<()> {
    fs::write(path, format!("{value:#}\n")).map_err(in_file(path))
}

/// A folder that appears whole or not at all, and never replaces anything but an empty one.
pub(crate) fn new_folder(destination: &Path) -> Result<Draft> {
    let is_free = match fs::read_dir(destination) {
        Ok(mut entries) => entries.next().is_none(),
        Err(_) => !destination.exists(),
    };
    ensure!(is_free, InvalidArgument, "{} exists; choose a new folder", destination.display());
    let absolute = std::path::absolute(destination).map_err(in_file(destination))?;
    fs::create_dir_all(absolute.parent().unwrap_or(&absolute)).map_err(in_file(destination))?;
    Draft::folder(&absolute)
}
