//! An array whose memory is filled in from start to end, on any thread.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::slice;

use super::array::{Array, allocate, get_data};
use crate::dtype::Dtype;
use crate::error::{Result, ensure};

/// A new array that cannot be used until all of it has been written. Writing never takes the lock.
pub(crate) struct Blank {
    array: Array,
    data: *mut MaybeUninit<u8>,
    filled: usize,
}

// SAFETY: the pointer is to the array's buffer, which nothing else refers to.
unsafe impl Send for Blank {}

impl Blank {
    pub(crate) fn new(shape: &[i32], dtype: Dtype) -> Result<Self> {
        let array = allocate(shape, dtype)?;
        let data = get_data(&array)?.0.cast();
        Ok(Self { array, data, filled: 0 })
    }

    /// Fills the rest with what the file holds from `offset` on.
    pub(crate) fn read_at(&mut self, file: &File, mut offset: u64) -> io::Result<()> {
        // macOS refuses a read of 2 GiB or more.
        const LONGEST_READ: usize = 1 << 30;
        while let rest @ [_, ..] = self.rest() {
            let length = rest.len().min(LONGEST_READ);
            let count = match rustix::io::pread(file, &mut rest[..length], offset) {
                Ok(([], _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok((read, _)) => read.len(),
                Err(rustix::io::Errno::INTR) => 0,
                Err(error) => return Err(error.into()),
            };
            self.filled += count;
            offset += count as u64;
        }
        Ok(())
    }

    /// Appends `bytes`.
    pub(crate) fn push(&mut self, bytes: &[u8]) -> Result<()> {
        let rest = self.rest();
        ensure!(bytes.len() <= rest.len(), "there is more data than the array holds");
        // SAFETY: there is room, and a shared slice cannot overlap the unique one.
        unsafe { bytes.as_ptr().copy_to_nonoverlapping(rest.as_mut_ptr().cast(), bytes.len()) };
        self.filled += bytes.len();
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<Array> {
        ensure!(self.rest().is_empty(), "there is less data than the array holds");
        Ok(self.array)
    }

    fn rest(&mut self) -> &mut [MaybeUninit<u8>] {
        match self.array.size() * self.array.dtype().size() - self.filled {
            0 => &mut [],
            // SAFETY: this is the end of the array's buffer, which nothing else refers to.
            left => unsafe { slice::from_raw_parts_mut(self.data.add(self.filled), left) },
        }
    }
}
