//! GGUF: typed metadata, a table of tensors, and their aligned bytes.

mod read;
mod write;

pub(super) use read::read;
pub(super) use write::{check_tensor, write};

use super::codec::{Encoding, affine, blocks};
use super::source::Contents;
use super::text::damaged;
use super::{Metadata, Value};
use crate::dtype::Dtype;
use crate::error::Result;

const ALIGNMENT_KEY: &str = "general.alignment";
/// Which part a file is, how many parts there are, and how many tensors they have in all.
const SPLIT_KEYS: [&str; 3] = ["split.no", "split.count", "split.tensors.count"];
const MAX_VALUES: u64 = 1 << 23;
const MAX_NESTING: usize = 8;
/// No type that has a name here has a greater number.
const LAST_TYPE_ID: u32 = 41;

fn encoding_of(id: u32) -> Encoding {
    let listed = |name: &str, values, bytes| Encoding::Unreadable {
        name: name.into(),
        block: Some((values, bytes)),
    };
    match id {
        0 => Encoding::Plain(Dtype::Float32),
        1 => Encoding::Plain(Dtype::Float16),
        2 => Encoding::Coded(&affine::Q4_0),
        3 => Encoding::Coded(&affine::Q4_1),
        6 => Encoding::Coded(&affine::Q5_0),
        7 => Encoding::Coded(&affine::Q5_1),
        8 => Encoding::Coded(&affine::Q8_0),
        9 => Encoding::Coded(&blocks::Q8_1),
        10 => Encoding::Coded(&blocks::Q2_K),
        11 => Encoding::Coded(&blocks::Q3_K),
        12 => Encoding::Coded(&affine::Q4_K),
        13 => Encoding::Coded(&affine::Q5_K),
        14 => Encoding::Coded(&blocks::Q6_K),
        15 => Encoding::Coded(&blocks::Q8_K),
        16 => listed("IQ2_XXS", 256, 66),
        17 => listed("IQ2_XS", 256, 74),
        18 => listed("IQ3_XXS", 256, 98),
        19 => listed("IQ1_S", 256, 50),
        20 => Encoding::Coded(&blocks::IQ4_NL),
        21 => listed("IQ3_S", 256, 110),
        22 => listed("IQ2_S", 256, 82),
        23 => Encoding::Coded(&blocks::IQ4_XS),
        24 => Encoding::Plain(Dtype::Int8),
        25 => Encoding::Plain(Dtype::Int16),
        26 => Encoding::Plain(Dtype::Int32),
        27 => Encoding::Plain(Dtype::Int64),
        28 => Encoding::Plain(Dtype::Float64),
        29 => listed("IQ1_M", 256, 56),
        30 => Encoding::Plain(Dtype::Bfloat16),
        34 => listed("TQ1_0", 256, 54),
        35 => listed("TQ2_0", 256, 66),
        39 => Encoding::Coded(&blocks::MXFP4),
        40 => listed("NVFP4", 64, 36),
        41 => listed("Q1_0", 128, 18),
        _ => Encoding::Unreadable { name: format!("GGUF type {id}").into(), block: None },
    }
}

/// The number of a type that GGUF has and whose size is known.
pub(super) fn type_id(encoding: &Encoding) -> Option<u32> {
    encoding.block()?;
    (0..=LAST_TYPE_ID).find(|&id| encoding_of(id).name() == encoding.name())
}

fn alignment(metadata: &Metadata) -> Result<u64> {
    let Some(value) = metadata.get(ALIGNMENT_KEY) else { return Ok(32) };
    let bytes =
        value.as_i64().and_then(|bytes| u32::try_from(bytes).ok()).filter(|&bytes| bytes > 0);
    bytes.map(u64::from).ok_or_else(|| damaged!("{ALIGNMENT_KEY} is not a positive 32-bit integer"))
}

/// How many files a file says that its checkpoint is split into.
pub(super) fn split_count(metadata: &Metadata) -> i64 {
    metadata.get(SPLIT_KEYS[1]).and_then(Value::as_i64).unwrap_or(1)
}

/// Checks that the parts add up, and drops the metadata that was only about the split.
pub(super) fn finish_split(all: &mut Contents) -> Result<()> {
    let [_, _, stated] = SPLIT_KEYS.map(|key| all.metadata.remove(key)?.as_i64());
    match (stated, all.tensors.len()) {
        (Some(stated), found) if stated != found as i64 => {
            Err(damaged!("says that its parts have {stated} tensors, but they have {found}"))
        }
        _ => Ok(()),
    }
}

/// The metadata of one part, counted from zero. Only the first part has the checkpoint's own.
pub(super) fn part_metadata(all: &Metadata, part: usize, parts: usize, tensors: usize) -> Metadata {
    let mut metadata = if part == 0 { all.clone() } else { Metadata::new() };
    // Parts are written with the default alignment, and a source's split does not apply to them.
    metadata.retain(|key, _| key != ALIGNMENT_KEY && !SPLIT_KEYS.contains(&key.as_str()));
    if parts > 1 {
        let split = [Value::U16(part as u16), Value::U16(parts as u16), Value::I32(tensors as i32)];
        metadata.extend(SPLIT_KEYS.map(String::from).into_iter().zip(split));
    }
    metadata
}
