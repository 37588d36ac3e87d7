//! Which code computes on the CPU, and on how many threads.
//!
//! On x86-64 Linux, mlx-rs builds its own vector kernels into MLX. They need no setup.
//!
//! ```
//! use mlx_rs::cpu;
//!
//! println!("{} kernels on {} threads", cpu::kernels(), cpu::threads());
//! cpu::set_threads(1)?;
//! assert_eq!(cpu::threads(), 1);
//! # Ok::<(), mlx_rs::Error>(())
//! ```

use std::fmt;

use crate::Array;
use crate::error::{Result, invalid};
use crate::ffi::array::{ArrayList, exactly};
use crate::ffi::closure::{self, Closure};
use crate::ffi::cpu::{self as ffi, MOST_THREADS};

/// A set of CPU kernels. It displays as the word that `MLX_RS_CPU_KERNELS` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kernels {
    /// MLX's own: on other architectures, on older processors, and in a prebuilt MLX.
    Stock,
    /// Ours, for AVX2 with FMA and F16C.
    Avx2,
    /// Ours, for AVX-512.
    Avx512,
}

impl fmt::Display for Kernels {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Stock => "stock",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        })
    }
}

/// The kernels in use: the best that the processor runs, unless the environment variable
/// `MLX_RS_CPU_KERNELS` holds them to `avx2` or `stock`.
pub fn kernels() -> Kernels {
    match ffi::vector_bits() {
        Ok(512) => Kernels::Avx512,
        Ok(256) => Kernels::Avx2,
        _ => Kernels::Stock,
    }
}

/// How many threads share one operation. [`Kernels::Stock`] has one, apart from BLAS's own.
///
/// It starts as the environment variable `MLX_RS_CPU_THREADS`, or else as the number of processors
/// that the affinity mask and the container's quota allow.
pub fn threads() -> usize {
    ffi::threads().map_or(1, |count| count as usize)
}

/// Sets [`threads`] for the whole process, to between 1 and 1024. Results do not depend on it.
///
/// [`Kernels::Stock`] ignores it.
pub fn set_threads(count: usize) -> Result<()> {
    if !(1..=MOST_THREADS).contains(&count) {
        return Err(invalid!("set_threads: {count} is not between 1 and {MOST_THREADS}"));
    }
    ffi::set_threads(count as i32);
    Ok(())
}

/// One token's step through a block like Llama's, for `mlx-lm` alone. `mlx_rs_cpu_decoder_block`, in
/// the shim, describes the arrays and checks them.
#[doc(hidden)]
pub struct DecoderBlock(Closure);

impl DecoderBlock {
    pub fn new(parameters: &[Array]) -> Result<Self> {
        ffi::decoder_block(&ArrayList::new(parameters)?).map(Self)
    }

    pub fn apply<'a>(&self, inputs: impl IntoIterator<Item = &'a Array>) -> Result<(Array, Array)> {
        exactly(closure::apply(&self.0, &ArrayList::new(inputs)?)?).map(Into::into)
    }
}
