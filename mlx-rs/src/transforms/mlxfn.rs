//! Converts an exported function between the layouts of MLX's versions.
//!
//! MLX writes each operation's settings without names or lengths, and its importer ignores the
//! version in the header. So a setting that one version has added makes it misread the others' files.

use std::collections::HashSet;
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use tempfile::NamedTempFile;

use crate::error::{Error, ErrorKind, Result};

/// The settings of each operation that has any, as MLX 0.32.2 writes them. A digit is a field of
/// that many bytes, and `s`, `I` and `L` are a count followed by items of 1, 4 and 8 bytes.
/// [`Reader::settings`] has the other letters.
const SETTINGS: &[(&str, &str)] = &[
    ("1", "Cholesky Eig Equal SearchSorted Softmax Sqrt SVD"),
    ("11", "GatherMM Inverse"),
    ("4", "ArgSort BitwiseBinary BlockMaskedMM Concatenate GatherAxis Hadamard Log Sort"),
    ("4", "LayerNorm LayerNormVJP RMSNorm RMSNormVJP"),
    ("41", "AsType View"),
    ("41441", "RoPE"),
    ("44", "AddMM ArgPartition ArgReduce Flatten Partition ScatterAxis"),
    ("4411", "Scan"),
    ("4441", "Quantize QuantizedMatmul"),
    ("444111", "GatherQMM"),
    ("411w11", "ScaledDotProductAttention"),
    ("4I", "Reduce Scatter Unflatten"),
    ("4III", "SliceUpdate"),
    ("888", "Arange"),
    ("I", "Broadcast BroadcastAxes DynamicSliceUpdate ExpandDims Reshape Squeeze Transpose"),
    ("I141", "NumberOfElements"),
    ("I4", "RandomBits Split"),
    ("II", "DynamicSlice Gather"),
    ("III", "Pad Slice"),
    ("IIIII41", "Convolution"),
    ("IL8", "AsStrided"),
    ("f", "FFT"),
    ("s1", "Eigh"),
    ("sk144", "CustomKernel"),
];

/// The last part of the version that added whether an inverse real transform has an odd length.
const ODD_LENGTH: u32 = 4;
/// And of the one that added attention's window, and a hash of a custom kernel's source.
const WINDOW_AND_HASH: u32 = 5;
const NO_WINDOW: [u8; 4] = (-1i32).to_le_bytes();

/// A copy of `file` that the given version of MLX reads rightly, unless it does so already.
pub(super) fn convert(file: File, version: &str) -> Result<Option<NamedTempFile>> {
    let length = file.metadata()?.len();
    let mut reader =
        Reader { file: BufReader::new(file), length, at: 0, from: 0, to: 0, edits: Vec::new() };
    let written_by = String::from_utf8_lossy(&reader.items(1)?).into_owned();
    let (Some(from), Some(to)) = (known_patch(&written_by), known_patch(version)) else {
        return Ok(None);
    };
    (reader.from, reader.to) = (from, to);
    if from != to {
        reader.functions()?;
    }
    if reader.edits.is_empty() {
        return Ok(None);
    }
    let (mut source, mut copy) = (reader.file, NamedTempFile::new()?);
    let mut sink = io::BufWriter::new(copy.as_file_mut());
    let mut copied = 0;
    for (removed, added) in reader.edits.into_iter().chain([(length..length, Vec::new())]) {
        source.seek(SeekFrom::Start(copied))?;
        io::copy(&mut source.by_ref().take(removed.start - copied), &mut sink)?;
        sink.write_all(&added)?;
        copied = removed.end;
    }
    sink.flush()?;
    drop(sink);
    Ok(Some(copy))
}

/// The last part of a version whose layout is described here.
fn known_patch(version: &str) -> Option<u32> {
    let patch = version.strip_prefix("0.32.")?.split('.').next()?.parse().ok()?;
    (2..=5).contains(&patch).then_some(patch)
}

fn not_a_function() -> Error {
    Error::new(ErrorKind::InvalidFile, "the file is cut short, or is not an exported function")
}

struct Reader {
    file: BufReader<File>,
    length: u64,
    at: u64,
    from: u32,
    to: u32,
    /// Bytes to remove, and those to put in their place, in order.
    edits: Vec<(Range<u64>, Vec<u8>)>,
}

impl Reader {
    fn functions(&mut self) -> Result<()> {
        let count = self.number(4)?;
        self.settings("1s")?; // Whether it is shapeless, and metadata.
        let mut constants = HashSet::new();
        for _ in 0..count {
            self.each("s")?; // Keywords.
            self.settings("L")?; // The inputs' numbers,
            self.each("I41")?; // their shapes and dtypes,
            self.settings("L")?; // and the outputs' numbers.
            for _ in 0..self.number(8)? {
                let id = self.number(8)?;
                if self.number(1)? != 0 {
                    self.operation()?;
                } else if self.number(1)? != 0 && constants.insert(id) {
                    self.constant()?;
                }
            }
        }
        if self.at < self.length { Err(not_a_function()) } else { Ok(()) }
    }

    fn operation(&mut self) -> Result<()> {
        self.settings("L444")?; // The inputs and the stream.
        let name = self.items(1)?;
        let has_name = |names: &str| names.split(' ').any(|known| known.as_bytes() == name);
        let found = SETTINGS.iter().find(|(_, names)| has_name(names));
        match found.map_or("", |(fields, _)| fields) {
            "f" => return self.fourier_transform(),
            fields => self.settings(fields)?,
        }
        if self.number(8)? == 0 {
            return self.settings("I41");
        }
        self.settings("L")?;
        self.each("I")?;
        self.each("41")
    }

    fn constant(&mut self) -> Result<()> {
        let elements = self.shape()?.into_iter().fold(1, u64::saturating_mul);
        self.skip(4)?;
        let width = self.number(1)?;
        self.skip(elements.saturating_mul(width))
    }

    fn fourier_transform(&mut self) -> Result<()> {
        let axes = self.items(8)?;
        let is_to_real = self.bytes(2)? == [1, 1];
        let field = self.added_field(ODD_LENGTH, 1)?;
        self.skip(8)?; // It has no other outputs.
        let shape = self.shape()?;
        let axis = axes.last_chunk().map(|&axis| u64::from_le_bytes(axis) as usize);
        let is_odd =
            is_to_real && axis.and_then(|axis| shape.get(axis)).is_some_and(|n| n % 2 == 1);
        self.convert_field(ODD_LENGTH, field, vec![is_odd.into()]);
        self.settings("41")
    }

    /// Passes over `fields`. `w` is attention's window, and `k` most of a custom kernel.
    fn settings(&mut self, fields: &str) -> Result<()> {
        for field in fields.bytes() {
            match field {
                b's' => drop(self.items(1)?),
                b'I' => drop(self.items(4)?),
                b'L' => drop(self.items(8)?),
                b'w' => self.window()?,
                b'k' => self.custom_kernel()?,
                digit => self.skip((digit - b'0').into())?,
            }
        }
        Ok(())
    }

    fn window(&mut self) -> Result<()> {
        let start = self.at;
        if self.from >= WINDOW_AND_HASH && self.bytes(4)? != NO_WINDOW {
            let message = "its attention has a window, which needs MLX 0.32.5";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.convert_field(WINDOW_AND_HASH, start..self.at, NO_WINDOW.into());
        Ok(())
    }

    fn custom_kernel(&mut self) -> Result<()> {
        let mut hash = DefaultHasher::new();
        hash.write(&self.items(1)?);
        let field = self.added_field(WINDOW_AND_HASH, 8)?;
        self.convert_field(WINDOW_AND_HASH, field, hash.finish().to_le_bytes().into());
        self.settings("444444")?; // The grid and the thread group.
        self.each("111")?;
        self.skip(1)?;
        let has_initial_value = self.number(1)?;
        self.skip(4 * has_initial_value)?;
        for _ in 0..self.number(8)? {
            let is_bool = self.number(4)? == 2;
            self.skip(if is_bool { 1 } else { 4 })?;
        }
        Ok(())
    }

    /// Passes over a field that files have from the version `since`, and returns where it is.
    fn added_field(&mut self, since: u32, width: u64) -> Result<Range<u64>> {
        let start = self.at;
        self.skip(if self.from >= since { width } else { 0 })?;
        Ok(start..self.at)
    }

    fn convert_field(&mut self, since: u32, field: Range<u64>, value: Vec<u8>) {
        if (self.from >= since) != (self.to >= since) {
            self.edits.push((field, if self.to >= since { value } else { Vec::new() }));
        }
    }

    /// Passes over a count, and that many of `fields`.
    fn each(&mut self, fields: &str) -> Result<()> {
        (0..self.number(8)?).try_for_each(|_| self.settings(fields))
    }

    fn shape(&mut self) -> Result<Vec<u64>> {
        (0..self.number(8)?).map(|_| self.number(4)).collect()
    }

    /// Reads a count, and that many items of `width` bytes.
    fn items(&mut self, width: u64) -> Result<Vec<u8>> {
        let count = self.number(8)?;
        self.bytes(count.saturating_mul(width))
    }

    fn number(&mut self, width: u64) -> Result<u64> {
        Ok(self.bytes(width)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn bytes(&mut self, count: u64) -> Result<Vec<u8>> {
        self.advance(count)?;
        let mut bytes = vec![0; count as usize];
        self.file.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn skip(&mut self, count: u64) -> Result<()> {
        self.advance(count)?;
        Ok(self.file.seek_relative(count as i64)?)
    }

    fn advance(&mut self, count: u64) -> Result<()> {
        if count > self.length - self.at {
            return Err(not_a_function());
        }
        self.at += count;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One function, as each version writes it on a GPU. Only the arrays' numbers are arbitrary.
    fn sample(version: &str) -> io::Result<File> {
        let root = env!("CARGO_MANIFEST_DIR");
        File::open(format!("{root}/../tests/data/core/fused-{version}.mlxfn"))
    }

    #[test]
    fn a_converted_file_is_as_long_as_the_other_version_s_own() -> Result<()> {
        for (from, to) in [("0.32.4", "0.32.5"), ("0.32.5", "0.32.4")] {
            let converted = convert(sample(from)?, to)?.unwrap();
            assert_eq!(converted.as_file().metadata()?.len(), sample(to)?.metadata()?.len());
            assert!(convert(sample(from)?, from)?.is_none());
        }
        Ok(())
    }

    #[test]
    fn a_file_cut_anywhere_is_refused() -> Result<()> {
        let mut file = tempfile::tempfile()?;
        for length in (0..io::copy(&mut sample("0.32.4")?, &mut file)?).rev() {
            file.set_len(length)?;
            file.rewind()?;
            let error = convert(file.try_clone()?, "0.32.5").unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidFile, "{length}");
        }
        Ok(())
    }
}
