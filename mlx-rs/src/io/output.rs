//! Choosing the type that each tensor is saved as, and streaming it out in that type.

use std::io::Write;

use super::codec::Encoding;
use super::codec::affine::{self, Group};
use super::options::Meter;
use super::text::{printable, unsupported};
use super::{Format, SaveOptions, TensorInfo, gguf, safetensors};
use crate::dtype::Dtype;
use crate::error::{Result, invalid};

/// A tensor and the type that it is to be stored in.
pub(super) struct Output<'a> {
    pub tensor: &'a TensorInfo,
    pub encoding: Encoding,
}

impl<'a> Output<'a> {
    pub(super) fn plan(
        tensor: &'a TensorInfo,
        format: Format,
        options: &SaveOptions<'_>,
    ) -> Result<Self> {
        let has = |encoding: &Encoding| match format {
            Format::Safetensors => safetensors::dtype_of(encoding).is_some(),
            Format::Gguf => gguf::type_id(encoding).is_some(),
            _ => matches!(encoding, Encoding::Plain(dtype) if *dtype != Dtype::Bfloat16),
        };
        let is_float = tensor.dtype().is_some_and(Dtype::is_float);
        let is_integer = tensor.dtype().is_some_and(|own| own.is_integer() || own == Dtype::Bool);
        let is_matrix = matches!(tensor.shape(), [_, .., row] if row % Group::SIZE as i32 == 0);
        let cast = options.dtype.filter(|_| match tensor.dtype() {
            Some(_) => is_float || (is_integer && options.cast_integers),
            None => true,
        });

        let encoding = if options.q8_0 && is_float && is_matrix {
            Encoding::Coded(&affine::Q8_0)
        } else if cast.is_none() && has(&tensor.encoding) {
            tensor.encoding.clone()
        } else {
            let own = tensor.readable_dtype()?;
            match Encoding::Plain(cast.unwrap_or(own)) {
                plain if has(&plain) => plain,
                // NumPy lacks bfloat16, and an f32 holds one exactly.
                Encoding::Plain(Dtype::Bfloat16) => Encoding::Plain(Dtype::Float32),
                _ => {
                    let advice = if is_integer { "; cast it to a type that it has" } else { "" };
                    let stored = printable(tensor.stored_type());
                    return Err(
                        tensor.blame(unsupported(format!("{format} has no {stored}{advice}")))
                    );
                }
            }
        };
        Ok(Self { tensor, encoding })
    }

    pub(super) fn nbytes(&self) -> u64 {
        self.encoding.nbytes(self.tensor.size())
    }

    pub(super) fn write(&self, file: &mut impl Write, meter: &mut Meter<'_>) -> Result<()> {
        match self.encoding {
            Encoding::Plain(dtype) => self
                .tensor
                .decode(dtype, |values| values.for_each(|chunk| Ok(file.write_all(chunk)?))),
            _ if self.encoding.name() == self.tensor.stored_type() => self.copy_blocks(file),
            _ => self.write_q8_0(file),
        }?;
        meter.advance(self.tensor.nbytes());
        Ok(())
    }

    fn copy_blocks(&self, file: &mut impl Write) -> Result<()> {
        const STEP: u64 = 1 << 18;
        let (total, mut buffer) = (self.tensor.nbytes(), Vec::new());
        self.tensor.with_stored_bytes(|bytes| {
            (0..total).step_by(STEP as usize).try_for_each(|done| {
                buffer.resize(STEP.min(total - done) as usize, 0);
                bytes.read_exact(&mut buffer).map_err(|error| self.tensor.read_failed(error))?;
                Ok(file.write_all(&buffer)?)
            })
        })
    }

    fn write_q8_0(&self, file: &mut impl Write) -> Result<()> {
        let unfit = |value| self.tensor.blame(invalid!("Q8_0 cannot hold {value}"));
        let mut blocks = Vec::new();
        self.tensor.decode(Dtype::Float32, |values| {
            values.for_each(|chunk| {
                blocks.clear();
                for floats in bytemuck::cast_slice(chunk).chunks_exact(Group::SIZE) {
                    affine::encode_q8_0(floats, &mut blocks).map_err(unfit)?;
                }
                Ok(file.write_all(&blocks)?)
            })
        })
    }
}
