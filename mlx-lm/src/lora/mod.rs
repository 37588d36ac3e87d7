//! Fine-tuning with low-rank adapters, in folders that Python's mlx-lm also reads and writes.
//!
//! ```no_run
//! use mlx_lm::lora::{self, Dataset, TrainOptions};
//! use mlx_lm::{Model, Source, Tokenizer};
//!
//! let source = Source::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let mut model = Model::load(&source, ())?;
//! let data = Dataset::load("facts.jsonl", &Tokenizer::load(&source)?)?;
//! let mut training = lora::train(&mut model, &data, TrainOptions::new().steps(50))?;
//! for loss in &mut training {
//!     println!("{}", loss?);
//! }
//! training.save("adapter")?;
//!
//! let mut tuned = Model::load(&source, ())?;
//! lora::load(&mut tuned, "adapter")?;
//! # Ok::<(), mlx_rs::Error>(())
//! ```

mod adapter;
mod batch;
mod data;
mod example;
mod fuse;
mod loss;
mod options;
mod stacks;
mod state;
#[cfg(test)]
mod tests;
mod train;

pub use self::adapter::load;
pub use self::data::{DataOptions, Dataset};
pub use self::fuse::{FuseOptions, Fused, fuse};
pub use self::options::TrainOptions;
pub use self::train::{Training, train};
