//! From a path to the files that make up one checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::format::{
    PYTORCH_ADVICE, cut_short, is_named_like_pickle, refuse_impostor, refuse_text,
};
use super::index::Index;
use super::source::{Contents, Source};
use super::text::{Few, at, damaged, not_found, printable, shown};
use super::{Format, OpenOptions, gguf, numpy, safetensors};
use crate::atomic::folder_of;
use crate::error::{Result, ensure, invalid};

/// What transformers and diffusers call their weights.
const USUAL_STEMS: [&str; 2] = ["model", "diffusion_pytorch_model"];

pub(super) struct Found {
    pub format: Format,
    pub contents: Contents,
    pub warnings: Vec<String>,
}

pub(super) fn locate(path: &Path, options: &OpenOptions) -> Result<Found> {
    if path.is_dir() {
        return choose(path, options)?.open();
    }
    ensure!(options.variant.is_none(), "{}: is not a folder, so it has no variants", shown(path));
    let mut completed = path.as_os_str().to_owned();
    completed.push(".safetensors");
    let spellings = [path, Path::new(&completed)];
    let Some(path) = spellings.into_iter().find(|path| path.symlink_metadata().is_ok()) else {
        // It may be the name under which shards were saved.
        return match spellings.into_iter().find_map(Family::of_whole) {
            Some(family) => family.open(),
            None => open_whole(path, options.format),
        };
    };

    if options.format.is_none_or(|format| format == Format::Safetensors)
        && path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
    {
        let name = FileName::of(path);
        let family = name.map(|name| Family::named(folder_of(path), &name.stem, name.format));
        let family = family.and_then(Result::ok).unwrap_or_default();
        return Family { index: Some(path.to_owned()), ..family }.open();
    }
    open_whole(path, options.format)
}

/// Reads one file's header.
pub(super) fn open_file(path: &Path, format: Option<Format>) -> Result<(Format, Contents)> {
    let open = || {
        let source = Source::open(path)?;
        let start = source.bytes(0, 64)?;
        let signed = Format::of_content(&start);
        if signed.is_none() {
            refuse_impostor(&start)?;
            refuse_text(&start)?;
        }
        let format = match (format, signed) {
            // A pickle is a zip archive, like npz. The index of sharded pickles leads here.
            (Some(Format::Safetensors), Some(Format::Npz)) if is_named_like_pickle(path) => {
                return Err(damaged!("{PYTORCH_ADVICE}"));
            }
            (Some(wanted), Some(found)) if wanted != found => {
                return Err(damaged!("holds {found}, not {wanted}"));
            }
            // No format's header is shorter.
            (_, None) if source.length < 10 => return Err(cut_short(source.length, 10)),
            _ => format.or(signed).or(Format::of_path(path)),
        };
        let format = format.ok_or_else(|| damaged!("is not safetensors, GGUF, npz or npy"))?;
        let contents = match format {
            Format::Safetensors => safetensors::read(&source),
            Format::Gguf => gguf::read(&source),
            Format::Npz => numpy::read_npz(&source),
            Format::Npy => numpy::read_npy(&source),
        };
        Ok((format, contents?))
    };
    open().map_err(at(path))
}

/// Opens a file and, if it says that it is a part of a split GGUF, the other parts.
fn open_whole(path: &Path, format: Option<Format>) -> Result<Found> {
    let (format, contents) = open_file(path, format)?;
    let parts = gguf::split_count(&contents.metadata);
    if format != Format::Gguf || parts <= 1 {
        return Ok(Found { format, contents, warnings: Vec::new() });
    }
    match FileName::of(path) {
        Some(FileName { stem, role: Role::Shard(_, count), .. }) if i64::from(count) == parts => {
            let mut family = Family::named(folder_of(path), &stem, format)?;
            family.shards.retain(|&(total, _), _| total == count);
            family.open_shards()
        }
        _ => Err(at(path)(damaged!(
            "is one of {parts} parts, but is not named like NAME-00001-of-{parts:05}.gguf"
        ))),
    }
}

/// A file's name, taken apart. The stem includes any variant, as in `model.fp16`.
struct FileName {
    stem: String,
    format: Format,
    role: Role,
}

enum Role {
    Whole,
    Index,
    /// Its number, and how many there are.
    Shard(u32, u32),
}

impl FileName {
    fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        if let Some(rest) = name.strip_suffix(".json") {
            // Tools disagree on where the variant goes among these words.
            let is_index = rest.contains(".safetensors") && rest.contains(".index");
            let stem = rest.replacen(".safetensors", "", 1).replacen(".index", "", 1);
            return is_index.then_some(Self {
                stem,
                format: Format::Safetensors,
                role: Role::Index,
            });
        }
        let (format, (stem, _)) = (Format::of_path(path)?, name.rsplit_once('.')?);
        let shard = || {
            let (before, after) = stem.rsplit_once("-of-")?;
            let (prefix, number) = before.rsplit_once('-')?;
            let (count, suffix) = after.split_at(after.find('.').unwrap_or(after.len()));
            let role = Role::Shard(number.parse().ok()?, count.parse().ok()?);
            Some(Self { stem: format!("{prefix}{suffix}"), format, role })
        };
        shard().or_else(|| Some(Self { stem: stem.to_owned(), format, role: Role::Whole }))
    }
}

/// The files in a folder that share a stem and a format.
#[derive(Default)]
pub(super) struct Family {
    pub index: Option<PathBuf>,
    pub whole: Option<PathBuf>,
    /// By how many there are, and then by number.
    pub shards: BTreeMap<(u32, u32), PathBuf>,
}

impl Family {
    pub(super) fn named(folder: &Path, stem: &str, format: Format) -> Result<Self> {
        Ok(Self::all(folder, format)?.remove(stem).unwrap_or_default())
    }

    fn of_whole(path: &Path) -> Option<Self> {
        let name = FileName::of(path).filter(|name| matches!(name.role, Role::Whole))?;
        Self::all(folder_of(path), name.format).ok()?.remove(&name.stem)
    }

    fn all(folder: &Path, format: Format) -> Result<BTreeMap<String, Self>> {
        let mut families = BTreeMap::<_, Self>::new();
        for entry in fs::read_dir(folder).map_err(at(folder))? {
            let path = entry.map_err(at(folder))?.path();
            let Some(name) = FileName::of(&path).filter(|name| name.format == format) else {
                continue;
            };
            let family = families.entry(name.stem).or_default();
            match name.role {
                Role::Whole => family.whole = Some(path),
                Role::Index => family.index = Some(path),
                Role::Shard(number, count) => drop(family.shards.insert((count, number), path)),
            }
        }
        Ok(families)
    }

    fn open(self) -> Result<Found> {
        let mut stale = None;
        if let Some(path) = &self.index {
            let index = Index::read(path).map_err(at(path))?;
            if !index.is_stale() || (self.whole.is_none() && self.shards.is_empty()) {
                return index.open();
            }
            stale = Some(format!(
                "{}: ignored this stale index: none of its shards exist",
                shown(path)
            ));
        }
        let mut found = match &self.whole {
            Some(path) => open_whole(path, None)?,
            None => self.open_shards()?,
        };
        found.warnings.extend(stale);
        Ok(found)
    }

    fn open_shards(&self) -> Result<Found> {
        let (Some((&(count, lowest), first)), Some((&(other, _), last))) =
            (self.shards.first_key_value(), self.shards.last_key_value())
        else {
            return Err(not_found("the shards have gone from their folder"));
        };
        if count != other {
            let (first, last) = (shown(first), shown(last));
            return Err(damaged!("{first} and {last} are shards of two sets, with no index"));
        }
        // A few tools count from zero.
        let numbers = if lowest == 0 { 0..=count.saturating_sub(1) } else { 1..=count };
        if let Some(gap) = numbers.into_iter().find(|&n| !self.shards.contains_key(&(count, n))) {
            let name = shown(first).replace(&format!("{lowest:05}-of-"), &format!("{gap:05}-of-"));
            return Err(not_found(format_args!("{name}: shard {gap} of {count} is missing")));
        }
        let format = Format::of_path(first).unwrap_or(Format::Safetensors);
        let witness = Source::open(first).map_err(at(first))?;
        let mut all = Contents::default();
        for path in self.shards.values() {
            let (_, Contents { tensors, mut metadata }) = open_file(path, Some(format))?;
            all.tensors.extend(tensors);
            metadata.append(&mut all.metadata);
            all.metadata = metadata;
        }
        witness.check_not_replaced()?;
        if format == Format::Gguf {
            gguf::finish_split(&mut all).map_err(at(first))?;
        }
        Ok(Found { format, contents: all, warnings: Vec::new() })
    }
}

/// The one checkpoint in a folder that the options ask for.
fn choose(folder: &Path, options: &OpenOptions) -> Result<Family> {
    let formats = Format::ALL.into_iter().filter(|&f| options.format.is_none_or(|only| only == f));
    let mut passed_over = Vec::new();
    for format in formats {
        let mut families = Family::all(folder, format)?;
        // Hidden files include the `._model.safetensors` that macOS leaves on other file systems.
        families.retain(|stem, _| !stem.starts_with('.'));
        let stems: BTreeSet<_> = families.keys().cloned().collect();
        families.retain(|stem, _| match &options.variant {
            Some(variant) => without_variant(stem, variant).is_some(),
            None => !stem.rsplit_once('.').is_some_and(|(plain, _)| stems.contains(plain)),
        });

        let is_usual = |stem: &str| {
            let plain = options.variant.as_ref().and_then(|variant| without_variant(stem, variant));
            USUAL_STEMS.contains(&plain.unwrap_or(stem))
        };
        if families.keys().any(|stem| is_usual(stem)) {
            families.retain(|stem, _| is_usual(stem));
        } else if families.values().any(|family| family.index.is_some()) {
            families.retain(|_, family| family.index.is_some());
        }
        if families.len() > 1 {
            let names: Vec<_> = families.keys().map(|stem| format!("{stem}.{format}")).collect();
            let error =
                invalid!("has several checkpoints: {}; name one or its variant", Few(&names));
            return Err(at(folder)(error));
        }
        if let Some(family) = families.into_values().next() {
            return Ok(family);
        }
        passed_over.extend(stems.iter().map(|stem| format!("{stem}.{format}")));
    }

    let wanted = options.format.map_or("safetensors, GGUF, npz or npy", Format::extension);
    let entries = fs::read_dir(folder).map_err(at(folder))?.flatten();
    let names = entries.map(|entry| PathBuf::from(entry.file_name()));
    let pickle = names.filter(|name| is_named_like_pickle(name)).min();
    Err(at(folder)(not_found(match (&options.variant, pickle) {
        (Some(variant), _) if !passed_over.is_empty() => {
            format!("has no variant \"{}\", only {}", printable(variant), Few(&passed_over))
        }
        (_, Some(name)) => format!("has no {wanted} file, and {} {PYTORCH_ADVICE}", shown(&name)),
        _ => format!("has no {wanted} file"),
    })))
}

fn without_variant<'a>(stem: &'a str, variant: &str) -> Option<&'a str> {
    let (plain, ending) = stem.split_at_checked(stem.len().checked_sub(variant.len())?)?;
    plain.strip_suffix(['.', '-']).filter(|_| ending.eq_ignore_ascii_case(variant))
}
