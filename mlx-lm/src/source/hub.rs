//! Chooses which of a repository's files to download, and uses the cache when it has them all.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use mlx_rs::io::Checkpoint;
use mlx_rs::{Error, Result};
use serde::Deserialize;

use super::cache::Repository;
use super::http::{Client, quoted};
use super::name::{Name, is_plain_path, one_segment};
use super::transfer::Transfer;
use super::{COMPANION_FILES, ConfigCheck, Download, TOOL_TEMPLATE, environment};
use crate::error::{ensure, error, in_file};
use crate::files;

const CONFIG: &str = "config.json";
const INDEX: &str = "model.safetensors.index.json";
const WEIGHTS: &str = "model.safetensors";
const TOKENIZER: [&str; 2] = ["tokenizer.json", "tokenizer_config.json"];

/// The path of the model's folder or of the one file that `name` names.
pub(super) fn fetch(
    name: &Name,
    progress: &mut dyn FnMut(Download<'_>),
    check: ConfigCheck,
) -> Result<PathBuf> {
    let repository = Repository::of(name)?;
    let commit = repository.commit(name.revision);
    if let Some(path) = cached(&repository, name, &commit) {
        if name.file.is_none()
            && !has_companions(&repository, &commit)
            && !environment::is_offline()
        {
            // The same commit, so that the weights are not replaced. They serve even if this fails.
            let name = Name { revision: &commit, ..*name };
            let _ = Client::best_effort()
                .and_then(|client| download(&client, &repository, &name, progress, check));
        }
        return Ok(path);
    }
    let downloaded = if environment::is_offline() {
        Err(error!(NotFound, "it is not cached, and HF_HUB_OFFLINE is set"))
    } else {
        Client::new().and_then(|client| download(&client, &repository, name, progress, check))
    };
    downloaded.or_else(|error| {
        let mut earlier = repository.earlier_commits(name.revision);
        earlier.find_map(|commit| cached(&repository, name, &commit)).ok_or(error)
    })
}

/// The path, if the commit's snapshot has the named file, or all that the decoder needs.
fn cached(repository: &Repository, name: &Name, commit: &str) -> Option<PathBuf> {
    let snapshot = repository.snapshot(commit);
    match name.file {
        Some(file) => repository.has(commit, file).then(|| snapshot.join(file)),
        None => Some(snapshot).filter(|folder| {
            repository.has(commit, CONFIG) && Checkpoint::open(folder, ()).is_ok()
        }),
    }
}

/// Whether the tokenizer's files and the settings for generation are known to be here. Another
/// program may have fetched the weights and left some of them.
fn has_companions(repository: &Repository, commit: &str) -> bool {
    let (snapshot, listing) = (repository.snapshot(commit), repository.listing(commit));
    let is_wanted = |file: &str| match &listing {
        Some(listing) => listing.iter().any(|listed| listed == file),
        // Python links its files, and may have skipped any. Our first release did neither.
        None if snapshot.join(CONFIG).is_symlink() => true,
        None => TOKENIZER.contains(&file) || snapshot.join(file).exists(),
    };
    companions().all(|file| !is_wanted(file) || repository.has(commit, file))
}

fn companions() -> impl Iterator<Item = &'static str> {
    COMPANION_FILES.iter().copied().chain([TOOL_TEMPLATE])
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

fn download(
    client: &Client,
    repository: &Repository,
    name: &Name,
    progress: &mut dyn FnMut(Download<'_>),
    check: ConfigCheck,
) -> Result<PathBuf> {
    // Every file comes from one commit, even if the branch moves meanwhile.
    let Listing { sha: commit, siblings } =
        client.json(&format!("api/models/{name}/revision/{}", one_segment(name.revision)))?;
    let is_commit = is_plain_path(&commit) && !commit.contains('/');
    ensure!(is_commit, Io, "{} is not a commit", quoted(&commit));
    let listed: BTreeSet<_> = siblings.into_iter().map(|file| file.rfilename).collect();
    let mut get = |file: &str| {
        if !listed.contains(file) || !is_plain_path(file) {
            return Err(no_such_file(name, file, &listed));
        }
        if !repository.has(&commit, file) {
            let route = &format!("{name}/resolve/{commit}/{file}");
            let added = client.describe(route).and_then(|expected| {
                let mut transfer = Transfer { client, route, file, expected: &expected, progress };
                repository.add(&commit, file, &expected, |partial| transfer.complete(partial))
            });
            added.map_err(|error| error.context(file))?;
        }
        Ok(repository.snapshot(&commit).join(file))
    };

    let path = if let Some(file) = name.file {
        get(file)?
    } else {
        check(&files::read_text(&get(CONFIG)?)?)?;
        for file in companions().filter(|&file| listed.contains(file)) {
            get(file)?;
        }
        let has_index = listed.contains(INDEX) && !listed.contains(WEIGHTS);
        let indexed = if has_index { shards(&get(INDEX)?)? } else { BTreeSet::new() };
        for file in weights(name, indexed, &listed)? {
            get(&file)?;
        }
        repository.snapshot(&commit)
    };
    repository.save_listing(&commit, &listed)?;
    repository.point(name.revision, &commit)?;
    Ok(path)
}

fn shards(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let parsed = serde_json::from_str(&files::read_text(index)?);
    let parsed = parsed.map_err(|cause| error!(InvalidFile, "not a safetensors index: {cause}"));
    let Index { weight_map } = parsed.map_err(in_file(index))?;
    Ok(weight_map.into_values().collect())
}

/// The files of weights, given those that the index names and those that the repository has.
fn weights(
    name: &Name,
    indexed: BTreeSet<String>,
    listed: &BTreeSet<String>,
) -> Result<BTreeSet<String>> {
    if listed.contains(WEIGHTS) {
        return Ok([WEIGHTS.into()].into());
    }
    if !indexed.is_disjoint(listed) {
        return match indexed.difference(listed).next() {
            Some(absent) => Err(no_such_file(name, absent, listed)),
            None => Ok(indexed),
        };
    }
    // Converted models often keep the index of their original, whose shards they do not have.
    let is_shard = |file: &&String| {
        file.starts_with("model") && file.ends_with(".safetensors") && !file.contains('/')
    };
    let shards: BTreeSet<_> = listed.iter().filter(is_shard).cloned().collect();
    if shards.is_empty() { Err(no_such_file(name, WEIGHTS, listed)) } else { Ok(shards) }
}

fn no_such_file(name: &Name, file: &str, listed: &BTreeSet<String>) -> Error {
    let ggufs = listed.iter().filter(|file| file.ends_with(".gguf") && is_plain_path(file));
    let choices: String = ggufs.map(|file| format!("\n  {name}/{file}")).collect();
    let hint = if file == WEIGHTS && listed.iter().any(|file| file.starts_with("pytorch_model")) {
        "; its weights are PyTorch pickles, which only Python can read"
    } else {
        ""
    };
    let lead = if choices.is_empty() { "" } else { "; its GGUF files are:" };
    error!(NotFound, "it has no {}{hint}{lead}{choices}", file.escape_debug())
}
