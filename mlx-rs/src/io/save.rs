//! Deciding which files a save makes, and putting them in place.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use super::checkpoint::positions;
use super::locate::Family;
use super::options::{Meter, check_cast};
use super::output::Output;
use super::text::{at, shown};
use super::{Format, MAX_AXES, MAX_TENSORS, Metadata, SaveOptions, TensorInfo};
use super::{gguf, index, numpy, safetensors};
use crate::atomic::{Draft, exclusively, folder_of};
use crate::dtype::Dtype;
use crate::error::{Result, ensure, invalid};

/// GGUF counts its parts in 16 bits.
const MAX_SHARDS: usize = u16::MAX as usize;

pub(crate) fn save(
    path: &Path,
    tensors: &[TensorInfo],
    mut metadata: Metadata,
    mut options: SaveOptions<'_>,
) -> Result<Vec<PathBuf>> {
    let destination = Destination::new(path, options.format)?;
    let format = destination.format;
    check(tensors, format, &options).map_err(at(path))?;
    let outputs = tensors.iter().map(|tensor| Output::plan(tensor, format, &options));
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    if outputs.iter().any(|output| output.encoding.name() != output.tensor.stored_type()) {
        // It names the type of most tensors, which may no longer be true.
        metadata.remove("general.file_type");
    }
    metadata.append(&mut options.metadata);

    let shards = split(&outputs, options.max_shard_size.unwrap_or(u64::MAX));
    ensure!(
        shards.len() <= MAX_SHARDS,
        "{} shards is over the limit of {MAX_SHARDS}",
        shards.len()
    );
    if destination.is_folder {
        fs::create_dir_all(path).map_err(at(path))?;
    }
    let mut meter = Meter::start(options.progress, tensors.iter().map(TensorInfo::nbytes).sum());
    let draft_shard = |(part, outputs): (usize, &&[Output<'_>])| {
        draft(&destination.shard(part, shards.len()), |file| match format {
            Format::Safetensors => safetensors::write(file, outputs, &metadata, &mut meter),
            Format::Gguf => {
                let metadata = gguf::part_metadata(&metadata, part, shards.len(), tensors.len());
                gguf::write(file, outputs, &metadata, &mut meter)
            }
            Format::Npz => numpy::write_npz(file, outputs, options.compress, &mut meter),
            Format::Npy => numpy::write_npy(file, &outputs[0], &mut meter),
        })
    };
    let drafts = shards.iter().enumerate().map(draft_shard).collect::<Result<Vec<_>>>()?;

    exclusively(folder_of(&destination.whole), || {
        let mut written: Vec<_> = destination.shards(shards.len()).collect();
        if format == Format::Safetensors && shards.len() > 1 {
            commit_with_index(&destination, drafts, &shards)?;
            written.push(destination.index());
        } else {
            commit_shards(&destination, drafts)?;
        }
        if destination.is_folder || options.max_shard_size.is_some() {
            destination.remove_superseded(&written)?;
        }
        Ok(written)
    })
}

/// The first shard is absent while the others change, so that no reader finds a mixture.
fn commit_shards(destination: &Destination, drafts: Vec<Draft>) -> Result<()> {
    let first = destination.shard(0, drafts.len());
    if drafts.len() > 1 && first.symlink_metadata().is_ok() {
        fs::remove_file(&first).map_err(at(&first))?;
    }
    drafts.into_iter().rev().try_for_each(Draft::commit)
}

fn draft(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<Draft> {
    Draft::write(path, |file| {
        let mut buffered = BufWriter::with_capacity(1 << 20, file.as_file());
        write(&mut buffered)?;
        Ok(buffered.flush()?)
    })
}

fn check(tensors: &[TensorInfo], format: Format, options: &SaveOptions<'_>) -> Result<()> {
    check_cast(options.dtype)?;
    let count = tensors.len();
    ensure!(count <= MAX_TENSORS, "{count} tensors is over the limit of {MAX_TENSORS}");
    ensure!(format != Format::Npy || count == 1, "npy holds one array, not {count}; use npz");
    ensure!(format == Format::Npz || !options.compress, "only npz can be compressed");
    ensure!(format == Format::Gguf || !options.q8_0, "only GGUF has Q8_0");
    ensure!(options.max_shard_size != Some(0), "a shard cannot have a size of zero");
    if matches!(format, Format::Npy | Format::Npz) {
        ensure!(options.max_shard_size.is_none(), "{format} cannot be split into shards");
        ensure!(options.metadata.is_empty(), "{format} has no metadata");
    }
    let names = positions(tensors.iter().map(TensorInfo::name))
        .map_err(|(first, _)| invalid!("two tensors are named {:?}", tensors[first].name()))?;
    for tensor in tensors {
        let name = tensor.name();
        ensure!(tensor.shape().len() <= MAX_AXES, "{name:?} has more than {MAX_AXES} axes");
        if format == Format::Gguf {
            gguf::check_tensor(tensor)?;
        }
        let is_packed = tensor.dtype() == Some(Dtype::Uint32)
            && (name.strip_suffix("weight"))
                .is_some_and(|l| names.contains_key(&format!("{l}scales")));
        ensure!(
            !(is_packed && options.cast_integers && options.dtype.is_some()),
            "{name:?} holds MLX's packed codes, which a cast would destroy; dequantize the model"
        );
    }
    Ok(())
}

/// Runs of tensors that fit the size. There is always at least one.
fn split<'a>(outputs: &'a [Output<'a>], most_bytes: u64) -> Vec<&'a [Output<'a>]> {
    let (mut shards, mut start, mut bytes) = (Vec::new(), 0, 0u64);
    for (position, output) in outputs.iter().enumerate() {
        if position > start && bytes.saturating_add(output.nbytes()) > most_bytes {
            shards.push(&outputs[start..position]);
            (start, bytes) = (position, 0);
        }
        bytes = bytes.saturating_add(output.nbytes());
    }
    shards.push(&outputs[start..]);
    shards
}

/// New shards may take the names of old ones. So that the index never leads to a mixture, it first
/// points to the new ones under other names.
fn commit_with_index(
    destination: &Destination,
    drafts: Vec<Draft>,
    shards: &[&[Output<'_>]],
) -> Result<()> {
    let draft_index = |paths: Vec<PathBuf>| {
        let names: Vec<_> = paths.iter().filter_map(|path| path.file_name()?.to_str()).collect();
        let weight_map = shards.iter().zip(names).flat_map(|(outputs, shard)| {
            outputs.iter().map(move |output| (output.tensor.name(), shard))
        });
        let total_size = shards.iter().copied().flatten().map(Output::nbytes).sum();
        draft(&destination.index(), |file| index::write(file, weight_map, total_size))
    };
    let index = draft_index(destination.shards(shards.len()).collect())?;

    let aliases = destination.index().exists().then(|| drafts.iter().map(Draft::alias).collect());
    let mut aliases: Vec<_> = aliases.flatten().unwrap_or_default();
    if !aliases.is_empty() {
        draft_index(aliases.iter().map(|alias| alias.to_path_buf()).collect())?.commit()?;
    }
    // If a rename fails, the index still needs them.
    aliases.iter_mut().for_each(|alias| alias.disable_cleanup(true));
    commit_shards(destination, drafts)?;
    index.commit()?;
    aliases.iter_mut().for_each(|alias| alias.disable_cleanup(false));
    Ok(())
}

struct Destination {
    /// The path of the checkpoint if it is one file.
    whole: PathBuf,
    stem: String,
    format: Format,
    is_folder: bool,
}

impl Destination {
    fn new(path: &Path, format: Option<Format>) -> Result<Self> {
        let named = format.or(Format::of_path(path));
        let is_folder = path.is_dir() || path.to_string_lossy().ends_with('/') || named.is_none();
        // The end of `Qwen2.5-0.5B` is not an extension, but that of `model.bin` is.
        let is_word = |text: &[u8]| text.iter().all(u8::is_ascii_alphabetic) || text == b"h5";
        let has_extension = path.extension().is_some_and(|end| is_word(end.as_encoded_bytes()));
        ensure!(!path.as_os_str().is_empty(), "the path to save to is empty");
        ensure!(
            named.is_some()
                || !has_extension
                || path.is_dir()
                || path.to_string_lossy().ends_with('/'),
            "{}: the extension is not .safetensors, .gguf, .npz or .npy; end a folder's name with /",
            shown(path)
        );
        let format = if is_folder { format } else { named }.unwrap_or(Format::Safetensors);
        let whole = if is_folder { path.join(format!("model.{format}")) } else { path.to_owned() };
        let stem = whole.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { whole, stem, format, is_folder })
    }

    fn shard(&self, part: usize, parts: usize) -> PathBuf {
        let Self { whole, stem, format, .. } = self;
        match parts {
            1 => whole.clone(),
            _ => whole.with_file_name(format!("{stem}-{:05}-of-{parts:05}.{format}", part + 1)),
        }
    }

    fn shards(&self, parts: usize) -> impl Iterator<Item = PathBuf> {
        (0..parts).map(move |part| self.shard(part, parts))
    }

    fn index(&self) -> PathBuf {
        self.whole.with_file_name(format!("{}.safetensors.index.json", self.stem))
    }

    /// Deletes the files of an earlier save under this name, which would be opened in its place.
    fn remove_superseded(&self, written: &[PathBuf]) -> Result<()> {
        let Family { index, whole, shards } =
            Family::named(folder_of(&self.whole), &self.stem, self.format)?;
        let written: HashSet<_> = written.iter().filter_map(|path| path.file_name()).collect();
        (index.into_iter().chain(whole).chain(shards.into_values()))
            .filter(|path| path.file_name().is_some_and(|name| !written.contains(name)))
            .try_for_each(|path| fs::remove_file(&path).map_err(at(&path)))
    }
}
