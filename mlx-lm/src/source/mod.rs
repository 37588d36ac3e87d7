//! Finds a model's files, on this machine or on Hugging Face.

mod cache;
mod environment;
mod http;
mod hub;
mod integrity;
mod name;
mod retry;
mod transfer;

use std::fmt;
use std::path::{Path, PathBuf};

use mlx_rs::Result;
use mlx_rs::io::{Checkpoint, Format};

use self::name::{Name, is_plain_path};
use crate::error::{ensure, error};

/// The files beside the weights that hold the tokenizer and the settings for generation.
pub(crate) const COMPANION_FILES: &[&str] = &[
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
];

/// The chat template for conversations with tools, where a model has a separate one.
pub(crate) const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// Sees the text of a `config.json` on the Hub, and may refuse it before the weights are fetched.
pub(crate) type ConfigCheck = fn(&str) -> Result<()>;

/// A model's files on this machine: a folder, or one GGUF file.
pub struct Source {
    path: PathBuf,
    gguf: Option<Checkpoint>,
}

pub(crate) enum Storage<'a> {
    Folder(&'a Path),
    Gguf(&'a Checkpoint),
}

/// How far one file's download has come.
#[derive(Clone, Copy, Debug)]
pub struct Download<'a> {
    file: &'a str,
    done: u64,
    total: u64,
}

impl Source {
    /// Finds `model`, and downloads it if need be.
    pub(crate) fn find(
        model: &Path,
        progress: &mut dyn FnMut(Download<'_>),
        check: ConfigCheck,
    ) -> Result<Self> {
        if model.exists() {
            return Self::local(model.to_owned());
        }
        match model.to_str().and_then(Name::parse) {
            Some(name) => Self::local(hub::fetch(&name, progress, check).map_err(|error| {
                error.context(format_args!("{name} is not a folder, and cannot be downloaded"))
            })?),
            None => Err(error!(
                NotFound,
                "{} is not a folder, a file or a Hugging Face name such as owner/model",
                model.display()
            )),
        }
    }

    /// The folder or the GGUF file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn storage(&self) -> Storage<'_> {
        self.gguf.as_ref().map_or(Storage::Folder(&self.path), Storage::Gguf)
    }

    fn local(path: PathBuf) -> Result<Self> {
        let shown = path.display();
        if path.is_dir() {
            let hint = "name a model's folder, or a GGUF file itself";
            ensure!(
                path.join("config.json").exists(),
                NotFound,
                "{shown} has no config.json; {hint}"
            );
            return Ok(Self { path, gguf: None });
        }
        let not_gguf = || error!(InvalidArgument, "{shown} is not a GGUF file; name its folder");
        if path.extension().is_some_and(|extension| extension == "json") {
            return Err(not_gguf());
        }
        match Checkpoint::open(&path, ())? {
            file if file.format() == Format::Gguf => Ok(Self { path, gguf: Some(file) }),
            _ => Err(not_gguf()),
        }
    }
}

/// The path of one file of a repository on Hugging Face, which is downloaded if it is not cached.
///
/// `repository` is `owner/name`, with `@revision` for a branch, tag or commit other than `main`. It
/// may hold any kind of model. `progress` is called as bytes arrive. The cache and the environment
/// variables are those of [`Source::open`].
///
/// ```no_run
/// let path = mlx_lm::fetch_file("timm/resnet18.a1_in1k", "model.safetensors", |_| {})?;
/// let weights = mlx_rs::io::load_weights(path, ())?;
/// # Ok::<(), mlx_rs::Error>(())
/// ```
pub fn fetch_file(
    repository: &str,
    file: &str,
    mut progress: impl FnMut(Download<'_>),
) -> Result<PathBuf> {
    let name = Name::parse(repository).filter(|name| name.file.is_none()).ok_or_else(|| {
        error!(InvalidArgument, "{repository:?} is not a Hugging Face name such as owner/model")
    })?;
    ensure!(
        is_plain_path(file),
        InvalidArgument,
        "{file:?} must be a relative path of ASCII letters, digits, `-`, `_` and `.`, \
         in which no part starts with a dot"
    );
    hub::fetch(&Name { file: Some(file), ..name }, &mut progress, |_| Ok(()))
        .map_err(|error| error.context(format_args!("cannot download {file} from {name}")))
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.path).finish()
    }
}

impl Download<'_> {
    /// The file's name in its repository.
    pub fn file(&self) -> &str {
        self.file
    }

    /// The bytes that have arrived.
    pub fn done(&self) -> u64 {
        self.done
    }

    /// The size of the file.
    pub fn total(&self) -> u64 {
        self.total
    }
}
