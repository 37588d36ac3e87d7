//! The JSON file that says which safetensors shard holds each tensor.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;

use super::format::refuse_impostor;
use super::locate::{Found, open_file};
use super::safetensors::Strings;
use super::source::{Contents, Source};
use super::text::{Few, at, damaged, not_found, shown};
use super::{Format, MAX_HEADER_BYTES};
use crate::error::Result;

pub(super) struct Index {
    source: Arc<Source>,
    /// The tensors that each shard should have.
    shards: BTreeMap<PathBuf, Vec<String>>,
}

#[derive(Deserialize)]
struct Document {
    weight_map: Strings,
}

impl Index {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let source = Source::open(path)?;
        if source.length > MAX_HEADER_BYTES {
            return Err(damaged!(
                "is larger than the limit for an index, {MAX_HEADER_BYTES} bytes"
            ));
        }
        let bytes = source.bytes(0, source.length)?;
        refuse_impostor(&bytes[..bytes.len().min(64)])?;
        let text =
            str::from_utf8(&bytes).map_err(|error| damaged!("is not UTF-8 text: {error}"))?;
        let Document { weight_map } = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| {
                let wanted = if error.is_data() { "a safetensors index" } else { "valid JSON" };
                damaged!("is not {wanted}: {error}")
            })?;

        if weight_map.0.is_empty() {
            return Err(damaged!("lists no tensors"));
        }
        let mut listed = HashSet::with_capacity(weight_map.0.len());
        if let Some((name, _)) = weight_map.0.iter().find(|(name, _)| !listed.insert(name)) {
            return Err(damaged!("lists {name:?} twice"));
        }
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (tensor, shard) in weight_map.0 {
            by_name.entry(shard).or_default().push(tensor);
        }
        let mut shards = BTreeMap::<_, Vec<_>>::new();
        for (shard, tensors) in by_name {
            let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            let relative = Path::new(&shard);
            if relative.file_name().is_none() || !relative.components().all(stays_inside) {
                return Err(damaged!("names the shard {shard:?}, which is outside its folder"));
            }
            // Not through the index's own link: in a hub cache, that leads to a folder of blobs.
            let beside =
                path.parent().unwrap_or(path).join(relative).components().collect::<PathBuf>();
            shards.entry(beside).or_default().extend(tensors);
        }
        Ok(Self { source, shards })
    }

    /// Whether none of the shards exist.
    pub(super) fn is_stale(&self) -> bool {
        !self.shards.keys().any(|shard| shard.exists())
    }

    pub(super) fn open(&self) -> Result<Found> {
        let missing = self.shards.keys().filter(|shard| !shard.exists());
        let missing: Vec<_> = missing.map(|shard| shard.to_string_lossy()).collect();
        if !missing.is_empty() {
            let (count, total) = (missing.len(), self.shards.len());
            let message = format!("{count} of its {total} shards are missing: {}", Few(&missing));
            return Err(at(&self.source.path)(not_found(message)));
        }

        // Without hard links, a save leaves the old index in place until the end.
        let first = self.shards.keys().next().map(|path| Source::open(path).map_err(at(path)));
        let witnesses = [Some(self.source.clone()), first.transpose()?];
        let anywhere: HashSet<&str> = self.shards.values().flatten().map(String::as_str).collect();
        let (mut all, mut warnings) = (Contents::default(), Vec::new());
        for (shard, listed) in &self.shards {
            let (_, Contents { tensors, mut metadata }) =
                open_file(shard, Some(Format::Safetensors))?;
            let mut awaited: HashSet<&str> = listed.iter().map(String::as_str).collect();
            let (mut unlisted, mut copies) = (Vec::new(), Vec::new());
            for tensor in tensors {
                if !awaited.remove(tensor.name()) {
                    if anywhere.contains(tensor.name()) {
                        copies.push(tensor.name);
                        continue;
                    }
                    unlisted.push(tensor.name.clone());
                }
                all.tensors.push(tensor);
            }
            let shard = shown(shard);
            if !awaited.is_empty() {
                let absent: Vec<_> = listed.iter().filter(|n| awaited.contains(&***n)).collect();
                return Err(damaged!(
                    "{shard}: lacks {}, which the index puts there",
                    Few(&absent)
                ));
            }
            if !unlisted.is_empty() {
                warnings.push(format!("{shard}: also has {}, not in the index", Few(&unlisted)));
            }
            if !copies.is_empty() {
                let copies = Few(&copies);
                warnings.push(format!("{shard}: ignored {copies}, which the index puts elsewhere"));
            }
            metadata.append(&mut all.metadata);
            all.metadata = metadata;
        }
        witnesses.iter().flatten().try_for_each(|source| source.check_not_replaced())?;
        Ok(Found { format: Format::Safetensors, contents: all, warnings })
    }
}

/// Writes an index, given each tensor's name with its shard's.
pub(super) fn write<'a>(
    file: &mut impl Write,
    weight_map: impl Iterator<Item = (&'a str, &'a str)>,
    total_size: u64,
) -> Result<()> {
    let weight_map: BTreeMap<_, _> = weight_map.collect();
    let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
    Ok(writeln!(file, "{index:#}")?)
}
