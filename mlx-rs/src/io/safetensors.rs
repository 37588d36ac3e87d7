//! safetensors: a length, a JSON header, and the tensors' bytes end to end.
//!
//! The `safetensors` crate says which types can be written, and checks and serializes the table of
//! tensors. The rest is here, for what its version 0.8 cannot do:
//!
//! - Its writers take each tensor as one slice, from a method that cannot fail. Ours are read,
//!   converted and written a chunk at a time, and any chunk can fail.
//! - It keeps `__metadata__` in a `HashMap`, so equal saves would differ in their bytes.
//! - Its reader wants the whole file as one slice. Parsing only the header with its `Metadata`
//!   keeps one of two tensors with the same name, refuses a gap between tensors, does not say which
//!   tensor has the wrong size, and has no limit on their number.
//! - Its `TensorInfo` fails on a type that it does not know, where we list that tensor and read the
//!   others. Its `Dtype` has no name to borrow, which [`TensorInfo::stored_type`] needs.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::sync::Arc;

use safetensors::tensor as spec;
use serde::de::value::StrDeserializer;
use serde::de::{self, Deserializer, Error as _, MapAccess, Visitor};
use serde::{Deserialize, Serialize};

use super::codec::{Encoding, minifloat};
use super::format::cut_short;
use super::options::Meter;
use super::output::Output;
use super::source::{Contents, Source};
use super::tensor::Place;
use super::text::{damaged, printable};
use super::{MAX_HEADER_BYTES, MAX_TENSORS, Metadata, TensorInfo};
use crate::dtype::Dtype;
use crate::error::{Error, Result, ensure, invalid};

const METADATA_KEY: &str = "__metadata__";

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

/// The format's type for `encoding`, if it has one. We spell types as it does.
pub(super) fn dtype_of(encoding: &Encoding) -> Option<spec::Dtype> {
    spec::Dtype::deserialize(StrDeserializer::<de::value::Error>::new(encoding.name())).ok()
}

fn encoding_named(name: &str) -> Option<Encoding> {
    let plain = Dtype::ALL.iter().map(|&dtype| Encoding::Plain(dtype));
    plain.chain(minifloat::ALL.iter().map(Encoding::Coded)).find(|known| known.name() == name)
}

pub(super) fn read(source: &Arc<Source>) -> Result<Contents> {
    let length = source.bytes(0, 8)?.try_into().map_err(|_| cut_short(source.length, 8))?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        let start = String::from_utf8_lossy(&source.bytes(0, 48)?).into_owned();
        return Err(damaged!(
            "is not safetensors, or its header is over the limit of {MAX_HEADER_BYTES} bytes; \
             it starts with {start:?}"
        ));
    }
    let data_start = 8 + length;
    if data_start > source.length {
        return Err(cut_short(source.length, data_start));
    }
    let header = source.bytes(8, length)?;
    let Header { entries, metadata } = serde_json::from_slice(&header)
        .map_err(|error| damaged!("has a damaged header: {}", printable(&error.to_string())))?;

    let mut contents = Contents { tensors: Vec::with_capacity(entries.len()), metadata };
    let mut spans = Vec::with_capacity(entries.len());
    for (name, entry) in entries {
        spans.push((entry.data_offsets, contents.tensors.len()));
        contents.tensors.push(describe(name, entry, source, data_start)?);
    }

    spans.sort_unstable();
    let mut covered = 0;
    for ((start, end), tensor) in spans.into_iter().filter(|((start, end), _)| start != end) {
        if start < covered {
            return Err(damaged!("{:?} overlaps another tensor", contents.tensors[tensor].name()));
        }
        covered = end;
    }
    match data_start.saturating_add(covered) {
        needed if needed > source.length => Err(cut_short(source.length, needed)),
        needed if needed < source.length => Err(damaged!(
            "has {} bytes after its last tensor, like a download that was resumed wrongly",
            source.length - needed
        )),
        _ => Ok(contents),
    }
}

fn describe(name: String, entry: Entry, source: &Arc<Source>, base: u64) -> Result<TensorInfo> {
    let Entry { dtype, shape, data_offsets: (start, end) } = entry;
    let unknown = || Encoding::Unreadable { name: dtype.as_str().into(), block: None };
    let encoding = encoding_named(&dtype).unwrap_or_else(unknown);
    let is_sized = encoding.block().is_some();
    // An empty tensor is never read, wherever it claims to be.
    let offset = base.saturating_add(start).min(source.length);
    let place = Place::File { source: Arc::clone(source), offset };
    let mut tensor = TensorInfo::new(name, &shape, encoding, place)?;
    match end.checked_sub(start) {
        Some(span) if !is_sized || span == tensor.nbytes => tensor.nbytes = span,
        _ => {
            let (name, dtype) = (tensor.name(), printable(&dtype));
            return Err(damaged!("{name:?} is {dtype}{shape:?}, but spans bytes {start} to {end}"));
        }
    }
    Ok(tensor)
}

pub(super) fn write(
    file: &mut impl Write,
    outputs: &[Output<'_>],
    metadata: &Metadata,
    meter: &mut Meter<'_>,
) -> Result<()> {
    // With the widest elements first, every tensor is aligned for readers that map the file.
    let mut outputs: Vec<_> = outputs.iter().collect();
    outputs.sort_by_key(|output| Reverse(output.encoding.nbytes(1)));

    let mut header = header(&outputs, metadata)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let length = header.len() as u64;
    ensure!(length <= MAX_HEADER_BYTES, "the header is over the limit of {MAX_HEADER_BYTES} bytes");

    file.write_all(&length.to_le_bytes())?;
    file.write_all(&header)?;
    outputs.iter().try_for_each(|output| output.write(file, meter))
}

fn header(outputs: &[&Output<'_>], metadata: &Metadata) -> Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Written<'a> {
        #[serde(rename = "__metadata__", skip_serializing_if = "BTreeMap::is_empty")]
        metadata: BTreeMap<&'a String, String>,
        #[serde(flatten)]
        tensors: spec::Metadata,
    }

    let (mut entries, mut end) = (Vec::with_capacity(outputs.len()), 0usize);
    for output @ Output { tensor, encoding } in outputs {
        let name = tensor.name();
        ensure!(name != METADATA_KEY, "safetensors cannot have a tensor named {name:?}");
        let dtype =
            dtype_of(encoding).ok_or_else(|| invalid!("safetensors has no type for {name:?}"))?;
        let shape = tensor.shape().iter().map(|&length| length as usize).collect();
        let start = end;
        end = end.saturating_add(output.nbytes() as usize);
        entries.push((name.into(), spec::TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let tensors = spec::Metadata::new(None, entries)
        .map_err(|error| invalid!("safetensors cannot hold these tensors: {error}"))?;
    let metadata = metadata.iter().map(|(key, value)| (key, value.to_string())).collect();
    serde_json::to_vec(&Written { metadata, tensors }).map_err(Error::other)
}

#[derive(Default)]
struct Header {
    entries: Vec<(String, Entry)>,
    metadata: Metadata,
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            let blame = |error| A::Error::custom(format_args!("in {name:?}, {error}"));
            if name == METADATA_KEY {
                let Strings(items) =
                    map.next_value::<Option<_>>().map_err(blame)?.unwrap_or_default();
                self.metadata.extend(items.into_iter().map(|(key, text)| (key, text.into())));
            } else {
                let entry = map.next_value().map_err(blame)?;
                push_within_limit(&mut self.entries, (name, entry))?;
            }
        }
        Ok(self)
    }
}

/// The members of a JSON object of strings, in order and with any repeats.
#[derive(Default)]
pub(super) struct Strings(pub Vec<(String, String)>);

impl<'de> Deserialize<'de> for Strings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Strings {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of strings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            push_within_limit(&mut self.0, entry)?;
        }
        Ok(self)
    }
}

fn push_within_limit<T, E: de::Error>(entries: &mut Vec<T>, entry: T) -> Result<(), E> {
    if entries.len() == MAX_TENSORS {
        return Err(E::custom(format_args!(
            "there are more entries than the limit, {MAX_TENSORS}"
        )));
    }
    entries.push(entry);
    Ok(())
}
