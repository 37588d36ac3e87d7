//! Fills a model with weights.

use std::collections::BTreeSet;

use mlx_rs::io::{Checkpoint, ReadOptions, TensorInfo, Weights};
use mlx_rs::nn::{self, Embedding, Weight};
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;
use mlx_rs::tree;

use super::{LoadOptions, fp8, gguf, skeleton};
use crate::config::Config;
use crate::decoder::Decoder;
use crate::device::{is_on_gpu, release, to_device};
use crate::error::{ensure, in_file};
use crate::model::Model;
use crate::models::{self, Gguf};
use crate::source::{Source, Storage};

/// Tensors are read in parallel, about this many bytes at a time. It bounds the memory that is
/// needed beside the result while they are converted, quantized or moved to a GPU.
const BATCH_BYTES: u64 = 1 << 30;

const HEAD: &str = "lm_head";

pub(super) fn fill(model: Model, source: &Source, options: LoadOptions) -> Result<Model> {
    let stored = Stored::open(source, &model)?;
    stored.fill(model, options).map_err(in_file(source.path()))
}

pub(super) fn fill_from_fn(
    model: Model,
    weight: &mut dyn FnMut(&str, &[i32]) -> Result<Array>,
) -> Result<Model> {
    let (mut weights, mut first_dtype) = (Weights::new(), None);
    let quantizable = quantizable_layers(&*model.decoder);
    for (name, placeholder) in tree::flatten(&model) {
        let mut array = weight(&name, placeholder.shape())?;
        let (dtype, first) = (array.dtype(), *first_dtype.get_or_insert(array.dtype()));
        check_dtype(dtype).map_err(|error| error.context(&name))?;
        if model.decoder.stays_f32(&name) {
            array = array.astype(Dtype::Float32)?;
        } else {
            ensure!(dtype == first, InvalidArgument, "{name} is {dtype}, but others are {first}");
        }
        let layer = name.strip_suffix(".weight").filter(|&layer| quantizable.contains(layer));
        let quantization = layer.and_then(|layer| model.config.quantization.of(layer));
        weights.extend(prepare(name, array, quantization)?);
    }
    adopt(model, weights)
}

/// Each layer takes the format in which it is stored, which its shapes decide.
fn adopt(mut model: Model, weights: Weights) -> Result<Model> {
    let mut options = nn::LoadOptions::new().infer_quantization(true);
    let mut embedding = None;
    tree::for_each_node(&model, |path, _: &Embedding| {
        embedding.get_or_insert_with(|| path.to_owned());
    });
    if let Some(embedding) = embedding.filter(|_| model.config.tied_head) {
        let family = models::find(model.config.model_type()).filter(|_| !model.config.is_custom);
        let head_wins = family.is_some_and(|(_, family)| family.prefers_stored_head);
        if head_wins && has_own_head(&weights, &embedding)? {
            model = skeleton(Config { tied_head: false, ..model.config().clone() }, &[])?;
        } else {
            options = options.tie(HEAD, embedding);
        }
    }
    nn::load(&mut model, weights, options)?;
    if is_on_gpu() {
        model.join_projections()?;
    }
    Ok(model)
}

fn has_own_head(weights: &Weights, embedding: &str) -> Result<bool> {
    for part in ["weight", "scales", "biases"] {
        let [head, table] = [HEAD, embedding].map(|layer| weights.get(&format!("{layer}.{part}")));
        match (head, table) {
            (Some(head), Some(table)) if !head.array_equal(table, ())?.item()? => return Ok(true),
            _ => {}
        }
    }
    Ok(false)
}

/// A checkpoint under the decoder's names.
struct Stored {
    file: Checkpoint,
    dtype: Dtype,
    gguf: Option<&'static Gguf>,
}

impl Stored {
    fn open(source: &Source, model: &Model) -> Result<Self> {
        match source.storage() {
            Storage::Folder(folder) => {
                let mut file = Checkpoint::open(folder, ())?;
                let is_wrapped = file.tensors().iter().any(|t| unwrapped(t.name()).is_some());
                let rename = |name: &str| model.decoder.rename(&text_name(name, is_wrapped)?);
                file.retain(|tensor| rename(tensor.name()).is_some());
                file.rename(|name| rename(name).unwrap_or_default())?;
                Ok(Self { dtype: prevailing_dtype(&file), file, gguf: None })
            }
            Storage::Gguf(stored) => {
                let family = models::find(model.config.model_type());
                let gguf = family.and_then(|(_, family)| family.gguf.as_ref());
                let mut file = stored.clone();
                file.retain(|tensor| tensor.name() != gguf::ROPE_FACTORS);
                file.rename(|name| gguf::decoder_name(name, gguf.map_or(&[], |own| own.layers)))?;
                Ok(Self { file, dtype: gguf::dtype(stored, gguf), gguf })
            }
        }
    }

    fn fill(self, model: Model, mut options: LoadOptions) -> Result<Model> {
        let (decoder, dtype) = (&*model.decoder, options.dtype.unwrap_or(self.dtype));
        check_dtype(dtype)?;
        let is_packed =
            |tensor: &TensorInfo| tensor.is_quantized() || tensor.name().ends_with(".scales");
        let is_packed_twice =
            options.quantization.is_some() && self.file.tensors().iter().any(is_packed);
        ensure!(
            !is_packed_twice,
            InvalidArgument,
            "it is quantized already; start from the original"
        );

        let mut quantizable = quantizable_layers(decoder);
        quantizable.insert(HEAD.into());
        let (mut done, total) = (0, self.file.tensors().iter().map(TensorInfo::nbytes).sum());
        let (mut weights, mut left) = (Weights::new(), self.file.clone());
        while !left.tensors().is_empty() {
            let (batch, mut tensors) = (next_batch(&mut left, decoder), Weights::new());
            for stays_f32 in [false, true] {
                let mut part = batch.clone();
                part.retain(|t| {
                    (decoder.stays_f32(t.name()) || fp8::is_scale(t.name())) == stays_f32
                });
                if part.tensors().is_empty() {
                    continue;
                }
                let reading = ReadOptions::new().keep_packed(true).progress(|progress| {
                    options
                        .progress
                        .iter_mut()
                        .for_each(|tell| tell(done + progress.done(), total));
                });
                let dtype = if stays_f32 { Dtype::Float32 } else { dtype };
                tensors.append(&mut part.read_all(reading.dtype(dtype))?);
                done += part.tensors().iter().map(TensorInfo::nbytes).sum::<u64>();
            }
            fp8::apply_scales(&mut tensors, &batch, &model.config)?;
            if self.gguf.is_none() {
                decoder.convert(&mut tensors, &self.file)?;
            }
            for (name, mut array) in tensors {
                if let Some(gguf) = self.gguf {
                    array = (gguf.restore)(&model.config, &name, array)?;
                }
                let is_chosen =
                    name.strip_suffix(".weight").is_some_and(|l| quantizable.contains(l));
                weights.extend(prepare(name, array, options.quantization.filter(|_| is_chosen))?);
            }
        }
        let mut model = adopt(model, weights)?;
        model.warnings = self.file.warnings().to_vec();
        Ok(model)
    }
}

/// Takes the next tensors out of `file`. It never parts a block, or a layer outside the blocks.
fn next_batch(file: &mut Checkpoint, decoder: &dyn Decoder) -> Checkpoint {
    let group = |tensor: &TensorInfo| {
        let name = tensor.name();
        let layer = name.rsplit_once('.').map_or(name, |(layer, _)| layer);
        decoder.block_of(name).ok_or_else(|| layer.to_owned())
    };
    let mut sizes = std::collections::BTreeMap::<_, u64>::new();
    file.tensors().iter().for_each(|t| *sizes.entry(group(t)).or_default() += t.nbytes());
    let mut bytes = 0;
    sizes.retain(|_, size| {
        let has_room = bytes < BATCH_BYTES;
        bytes += *size;
        has_room
    });
    let mut batch = file.clone();
    batch.retain(|tensor| sizes.contains_key(&group(tensor)));
    file.retain(|tensor| batch.get(tensor.name()).is_none());
    batch
}

/// A multimodal model nests its text model a level down, in one of two ways.
fn unwrapped(name: &str) -> Option<String> {
    match name.strip_prefix("model.language_model.") {
        Some(rest) => Some(format!("model.{rest}")),
        None => name.strip_prefix("language_model.").map(str::to_owned),
    }
}

/// A tensor's name in a model that has only text, or `None` if such a model has no use for it.
fn text_name(name: &str, is_wrapped: bool) -> Option<String> {
    let part = name.strip_prefix("model.").unwrap_or(name);
    let is_vision = part.starts_with("vision_tower.") || part.starts_with("multi_modal_projector.");
    let is_text = !is_vision && (!is_wrapped || name.starts_with(HEAD));
    let name = unwrapped(name).or_else(|| is_text.then(|| name.to_owned()))?;
    (!name.ends_with(".rotary_emb.inv_freq")).then_some(name)
}

/// That of the largest float tensor. Some checkpoints keep their norms wider than the rest.
fn prevailing_dtype(file: &Checkpoint) -> Dtype {
    let floats = file.tensors().iter().filter(|tensor| tensor.dtype().is_some_and(is_usable));
    floats.max_by_key(|tensor| tensor.size()).and_then(TensorInfo::dtype).unwrap_or(Dtype::Float32)
}

fn is_usable(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::Float32 | Dtype::Bfloat16 | Dtype::Float16)
}

fn check_dtype(dtype: Dtype) -> Result<()> {
    let usable = "float32, bfloat16 or float16";
    ensure!(is_usable(dtype), InvalidArgument, "a model computes in {usable}, not {dtype}");
    Ok(())
}

fn quantizable_layers(decoder: &dyn Decoder) -> BTreeSet<String> {
    let mut layers = BTreeSet::new();
    tree::for_each_node(decoder, |path, _: &Weight| {
        layers.extend(decoder.is_tunable(path).then(|| path.to_owned()));
    });
    layers
}

/// The evaluated arrays that stand for one tensor.
fn prepare(
    name: String,
    array: Array,
    quantization: Option<Quantization>,
) -> Result<Vec<(String, Array)>> {
    let fits = |format: &Quantization| match array.shape() {
        [_, .., columns] => array.dtype().is_float() && columns % format.group_size() == 0,
        _ => false,
    };
    let Some(quantization) = quantization.filter(fits) else {
        // A tensor that was split or transposed is a view, which kernels read slowly.
        let array = array.contiguous().inspect(|_| drop(array))?;
        return Ok(vec![(name, to_device(array)?)]);
    };
    let packed = Weight::from(array.clone()).to_quantized(quantization);
    let packed = packed.map_err(|error| error.context(&name))?;
    eval(&packed)?;
    release(array)?;
    let layer = name.strip_suffix(".weight").unwrap_or(&name);
    let parts = tree::flatten(&packed).into_iter();
    Ok(parts.map(|(part, array)| (format!("{layer}.{part}"), array)).collect())
}
