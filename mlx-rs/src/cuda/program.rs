//! A list of kernel launches that MLX takes as one node.

use std::collections::HashMap;
use std::fmt::Write;
use std::ops::Range;
use std::sync::LazyLock;

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::error::{Result, ensure};
use crate::ffi::ArrayList;
use crate::ffi::cuda::{self as ffi, Gemm, Geometry, Kernel, Steps, Word, Work};
use crate::{Array, Dtype};

const ALIGNMENT: usize = 256;

/// The limit of a grid's second and third axes.
const MAX_GRID_SIDE: i32 = 65_535;

/// The numbers that one launch writes to the table, two to an argument.
const UPLOAD_NUMBERS: usize = 256;

static UPLOAD: Source = Source { name: "upload", text: include_str!("upload.cuh") };

/// A kernel's device code, which follows its constants and `common.cuh`.
pub struct Source {
    pub name: &'static str,
    pub text: &'static str,
}

/// The blocks of a launch, the threads of each, and the bytes of shared memory that they have.
pub struct Grid(pub [i32; 3], pub i32, pub usize);

#[derive(Clone, Copy)]
enum Base {
    Zero,
    Input(usize),
    Output(usize),
    Scratch,
    Table,
}

/// An address on the device, which is known only when the program runs.
#[derive(Clone, Copy)]
pub struct Buffer(Base, u64);

impl Buffer {
    pub const NULL: Self = Self(Base::Zero, 0);

    #[must_use]
    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0, self.1 + bytes as u64)
    }
}

/// One field of a kernel's `Args`. Each takes 8 bytes.
#[derive(Clone, Copy)]
pub struct Argument(Buffer);

impl From<Buffer> for Argument {
    fn from(buffer: Buffer) -> Self {
        Self(buffer)
    }
}

impl From<i32> for Argument {
    fn from(number: i32) -> Self {
        Self(Buffer(Base::Zero, (number as u32).into()))
    }
}

impl From<f32> for Argument {
    fn from(number: f32) -> Self {
        Self(Buffer(Base::Zero, number.to_bits().into()))
    }
}

/// The fields of a kernel's `Args`, from buffers and numbers.
#[doc(hidden)]
#[macro_export]
macro_rules! __cuda_arguments {
    ($($value:expr),+ $(,)?) => { [$($crate::cuda::Argument::from($value)),+] };
}

/// Launches that run one after another, and compute in one type.
pub struct Program {
    dtype: Dtype,
    inputs: ArrayList,
    input_count: usize,
    outputs: Vec<(Vec<i32>, Dtype)>,
    steps: Vec<(Work, Range<usize>)>,
    arguments: Vec<Argument>,
    table: Vec<i32>,
    /// The bytes that are in use, and the most that ever were.
    scratch: (usize, usize),
}

impl Program {
    pub fn new(dtype: Dtype) -> Result<Self> {
        ensure!(super::serves(dtype), "the CUDA kernels cannot compute in {dtype}");
        let (outputs, steps, arguments, table, scratch) = Default::default();
        let inputs = ArrayList::empty()?;
        Ok(Self { dtype, inputs, input_count: 0, outputs, steps, arguments, table, scratch })
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The array, row-major and aligned to 16 bytes. Without one it is null.
    pub fn input<'a>(&mut self, array: impl Into<Option<&'a Array>>) -> Result<Buffer> {
        let Some(array) = array.into() else { return Ok(Buffer::NULL) };
        self.inputs.push(array)?;
        self.input_count += 1;
        Ok(Buffer(Base::Input(self.input_count - 1), 0))
    }

    /// The next of the arrays that [`finish`](Self::finish) gives.
    pub fn output(&mut self, shape: &[i32], dtype: Dtype) -> Buffer {
        self.outputs.push((shape.to_vec(), dtype));
        Buffer(Base::Output(self.outputs.len() - 1), 0)
    }

    /// Working memory for an array of the program's type, until the end of the [`scope`](Self::scope).
    pub fn scratch(&mut self, shape: &[i32]) -> Buffer {
        self.scratch_of(shape, self.dtype)
    }

    pub fn scratch_of(&mut self, shape: &[i32], dtype: Dtype) -> Buffer {
        let bytes = shape.iter().fold(dtype.size(), |all, &size| all.saturating_mul(size as usize));
        let (start, most) = self.scratch;
        // A size that no GPU has is refused when the program is finished.
        let end = (start + bytes.min(1 << 48)).next_multiple_of(ALIGNMENT);
        self.scratch = (end, most.max(end));
        Buffer(Base::Scratch, start as u64)
    }

    /// Later launches reuse the working memory that `body` takes.
    pub fn scope<R>(&mut self, body: impl FnOnce(&mut Self) -> R) -> R {
        let used = self.scratch.0;
        let result = body(self);
        self.scratch.0 = used;
        result
    }

    /// Numbers from the host. A kernel may read them before it waits for the one before it.
    pub fn table(&mut self, numbers: impl IntoIterator<Item = i32>) -> Buffer {
        let start = self.table.len() * size_of::<i32>();
        self.table.extend(numbers);
        Buffer(Base::Table, start as u64)
    }

    /// Adds a launch. Each set of values of `constants` is compiled on its own.
    pub fn launch(
        &mut self,
        source: &'static Source,
        constants: &[(&str, i32)],
        Grid(grid, threads, shared_bytes): Grid,
        arguments: &[Argument],
    ) -> Result<()> {
        let fits = grid.iter().all(|&side| side > 0) && grid[1].max(grid[2]) <= MAX_GRID_SIDE;
        ensure!(fits, "{}: CUDA has no grid of {grid:?} blocks", source.name);
        let kernel = kernel(source, self.dtype, constants, arguments.len());
        let (grid, threads) = (grid.map(|side| side as u32), threads as u32);
        let geometry = Geometry { grid, threads, shared_bytes: shared_bytes as u32 };
        let overlaps = !self.steps.is_empty();
        self.add(Work::Kernel { kernel, geometry, overlaps }, arguments);
        Ok(())
    }

    /// The buffers are `x`, the weight, the bias or null, and the output.
    pub(super) fn gemm(&mut self, gemm: Gemm, [x, weight, bias, out]: [Buffer; 4]) {
        self.scope(|program| {
            let workspace = program.scratch_of(&[ffi::GEMM_WORKSPACE_BYTES as i32], Dtype::Uint8);
            program.add(Work::Gemm(gemm), &[x, weight, bias, out, workspace].map(Argument));
        });
    }

    fn add(&mut self, work: Work, arguments: &[Argument]) {
        let start = self.arguments.len();
        self.arguments.extend(arguments);
        self.steps.push((work, start..self.arguments.len()));
    }

    /// The outputs, of which at least one must have elements.
    ///
    /// # Safety
    /// Whatever the inputs hold, the launches must stay inside their buffers and write every output.
    /// If one writes to an input, all that reads it afterwards must be meant to see the change.
    pub unsafe fn finish(mut self) -> Result<Vec<Array>> {
        let table_start = self.scratch.1;
        let workspace_bytes = table_start + self.upload_table()?;
        let workspace = self.outputs.len() + self.input_count;
        let resolve = |&Argument(Buffer(base, value))| match base {
            Base::Zero => Word { array: None, value },
            Base::Output(index) => Word { array: Some(index), value },
            Base::Input(index) => Word { array: Some(self.outputs.len() + index), value },
            Base::Scratch => Word { array: Some(workspace), value },
            Base::Table => Word { array: Some(workspace), value: value + table_start as u64 },
        };
        let steps =
            Steps { words: self.arguments.iter().map(resolve).collect(), steps: self.steps };
        // SAFETY: the caller answers for the launches.
        unsafe { ffi::node(steps, &self.inputs, &self.outputs, workspace_bytes) }
    }

    /// Puts the launches that write the table before all others, and returns its size. The numbers
    /// travel as their arguments, which is quicker than any copy from the host.
    fn upload_table(&mut self) -> Result<usize> {
        let (mut table, others) =
            (std::mem::take(&mut self.table), std::mem::take(&mut self.steps));
        table.resize(table.len().next_multiple_of(UPLOAD_NUMBERS), 0);
        for (index, numbers) in table.chunks(UPLOAD_NUMBERS).enumerate() {
            let to = Buffer(Base::Table, (index * size_of_val(numbers)) as u64);
            let pair = |&pair: &[i32; 2]| Buffer(Base::Zero, bytemuck::cast(pair));
            let buffers = [to].into_iter().chain(numbers.as_chunks().0.iter().map(pair));
            let grid = Grid([1; 3], UPLOAD_NUMBERS as i32 / 2, 0);
            self.launch(&UPLOAD, &[], grid, &Vec::from_iter(buffers.map(Argument)))?;
        }
        self.steps.extend(others);
        Ok(size_of_val(&table[..]))
    }
}

fn kernel(
    source: &'static Source,
    dtype: Dtype,
    constants: &[(&str, i32)],
    words: usize,
) -> &'static Kernel {
    type Key = (&'static str, Dtype, SmallVec<[i32; 8]>);
    static KERNELS: LazyLock<Mutex<HashMap<Key, &Kernel>>> = LazyLock::new(Mutex::default);

    let key = (source.name, dtype, constants.iter().map(|&(_, value)| value).collect());
    KERNELS.lock().entry(key).or_insert_with(|| {
        let own = [
            ("IS_F32", (dtype == Dtype::Float32).into()),
            ("IS_F16", (dtype == Dtype::Float16).into()),
            ("WORDS", words as i32),
        ];
        let mut text = format!("#define NAME {}\n", source.name);
        for (name, value) in own.iter().chain(constants) {
            let _ = writeln!(text, "#define {name} {value}");
        }
        text.extend([include_str!("common.cuh"), source.text]);
        Box::leak(Box::new(Kernel::new(source.name, text)))
    })
}
