//! Writing GGUF version 3.

use std::io::Write;

use super::{MAX_NESTING, MAX_VALUES, type_id};
use crate::error::{Result, ensure, invalid};
use crate::io::options::Meter;
use crate::io::output::Output;
use crate::io::{MAX_HEADER_BYTES, Metadata, TensorInfo, Value};

const ALIGNMENT: u64 = 32;
/// ggml keeps a name in 64 bytes, one of which is the closing zero.
const MAX_NAME_BYTES: usize = 63;
const MAX_AXES: usize = 4;

/// Refuses a tensor for which ggml, and so llama.cpp, would refuse the whole file.
pub(in crate::io) fn check_tensor(tensor: &TensorInfo) -> Result<()> {
    let (name, axes) = (tensor.name(), tensor.shape().len());
    ensure!(
        name.len() <= MAX_NAME_BYTES,
        "the name {name:?} has {} bytes, and GGUF allows {MAX_NAME_BYTES}; \
         shorten it, or use safetensors",
        name.len()
    );
    ensure!(
        axes <= MAX_AXES,
        "{name:?} has {axes} axes, and GGUF allows {MAX_AXES}; reshape it, or use safetensors"
    );
    Ok(())
}

pub(in crate::io) fn write(
    file: &mut impl Write,
    outputs: &[Output<'_>],
    metadata: &Metadata,
    meter: &mut Meter<'_>,
) -> Result<()> {
    let mut header = Header { bytes: b"GGUF".to_vec(), values: 0 };
    header.put(3u32.to_le_bytes());
    header.count(outputs.len());
    header.count(metadata.len());
    for (key, value) in metadata {
        header.string(key);
        header.put(kind(value).to_le_bytes());
        header.value(value, 0).map_err(|error| error.context(format_args!("metadata {key:?}")))?;
    }
    let mut offset = 0u64;
    for output in outputs {
        let (shape, stored) = (output.tensor.shape(), output.encoding.name());
        let id = type_id(&output.encoding).ok_or_else(|| invalid!("GGUF has no {stored}"))?;
        header.string(output.tensor.name());
        header.put((shape.len() as u32).to_le_bytes());
        shape.iter().rev().for_each(|&length| header.count(length as usize));
        header.put(id.to_le_bytes());
        header.put(offset.to_le_bytes());
        offset += output.nbytes().next_multiple_of(ALIGNMENT);
    }
    let length = header.bytes.len() as u64;
    ensure!(
        length <= MAX_HEADER_BYTES && header.values <= MAX_VALUES,
        "the header is over the limit of {MAX_HEADER_BYTES} bytes or {MAX_VALUES} values"
    );

    let padding = |length: u64| vec![0; (length.next_multiple_of(ALIGNMENT) - length) as usize];
    file.write_all(&header.bytes)?;
    file.write_all(&padding(length))?;
    for output in outputs {
        output.write(file, meter)?;
        file.write_all(&padding(output.nbytes()))?;
    }
    Ok(())
}

struct Header {
    bytes: Vec<u8>,
    values: u64,
}

impl Header {
    fn put(&mut self, bytes: impl AsRef<[u8]>) {
        self.bytes.extend_from_slice(bytes.as_ref());
    }

    fn count(&mut self, count: usize) {
        self.put((count as u64).to_le_bytes());
    }

    fn string(&mut self, text: &str) {
        self.count(text.len());
        self.put(text);
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<()> {
        self.values += 1;
        match value {
            Value::Bool(flag) => self.put([u8::from(*flag)]),
            Value::U8(number) => self.put(number.to_le_bytes()),
            Value::U16(number) => self.put(number.to_le_bytes()),
            Value::U32(number) => self.put(number.to_le_bytes()),
            Value::U64(number) => self.put(number.to_le_bytes()),
            Value::I8(number) => self.put(number.to_le_bytes()),
            Value::I16(number) => self.put(number.to_le_bytes()),
            Value::I32(number) => self.put(number.to_le_bytes()),
            Value::I64(number) => self.put(number.to_le_bytes()),
            Value::F32(number) => self.put(number.to_le_bytes()),
            Value::F64(number) => self.put(number.to_le_bytes()),
            Value::String(text) => self.string(text),
            Value::List(items) => {
                ensure!(depth < MAX_NESTING, "lists are nested past the limit of {MAX_NESTING}");
                // The empty lists in real files are of strings, such as a tokenizer's merges.
                let item_kind = kind(items.first().unwrap_or(&Value::String(String::new())));
                ensure!(items.iter().all(|item| kind(item) == item_kind), "a list mixes types");
                self.put(item_kind.to_le_bytes());
                self.count(items.len());
                items.iter().try_for_each(|item| self.value(item, depth + 1))?;
            }
        }
        Ok(())
    }
}

fn kind(value: &Value) -> u32 {
    match value {
        Value::U8(_) => 0,
        Value::I8(_) => 1,
        Value::U16(_) => 2,
        Value::I16(_) => 3,
        Value::U32(_) => 4,
        Value::I32(_) => 5,
        Value::F32(_) => 6,
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        Value::List(_) => 9,
        Value::U64(_) => 10,
        Value::I64(_) => 11,
        Value::F64(_) => 12,
    }
}
