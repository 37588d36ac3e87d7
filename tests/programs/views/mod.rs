//! Chains of views that end in a consumer.
//!
//! The data are small integers, bounded so that no step rounds or overflows in any order of
//! summation. Only `mean`, `softmax` and `logsumexp` need a tolerance. No array is empty.

mod arithmetic;
mod compare;
mod consumers;
mod library;
mod model;
mod node;
mod operands;
mod print;
mod shapes;
mod shrink;
mod tensor;

use std::fmt;

use compare::Expected;
use mlx_rs::Array;
use node::{Node, Op};
use operands::Generator;

use crate::runner::Program;

/// Our CPU kernels share a loop among threads above this many elements.
const THREADING_THRESHOLD: usize = 16_384;

pub type CpuChain = Chain<false>;
pub type GpuChain = Chain<true>;

#[derive(Clone)]
pub struct Chain<const GPU: bool> {
    root: Node,
    /// Shrinking may give an invalid program. The generator must not.
    is_shrunk: bool,
}

impl<const GPU: bool> Chain<GPU> {
    /// Everything that a full run must meet.
    pub fn coverage() -> Vec<&'static str> {
        let dtypes = operands::dtypes(GPU).iter().map(|dtype| dtype.name());
        Op::names().chain(dtypes).chain(["read", "large"]).collect()
    }

    /// What the model gives, or the verdict if the program is invalid.
    fn expected(&self) -> Result<Expected, Result<(), String>> {
        Expected::of(&self.root).ok_or_else(|| match self.is_shrunk {
            true => Ok(()),
            false => Err("the generator made a program that the model refuses".to_owned()),
        })
    }
}

impl<const GPU: bool> Program for Chain<GPU> {
    const GROUP: u64 = 50;

    fn generate(rng: &mut fastrand::Rng) -> Self {
        Self { root: Generator::new(rng, GPU).program(), is_shrunk: false }
    }

    fn check(&self) -> Result<(), String> {
        let expected = match self.expected() {
            Ok(expected) => expected,
            Err(verdict) => return verdict,
        };
        let mut held = Vec::new();
        let result = library::build(&self.root, &mut held);
        expected.compare(&result.map_err(|error| error.to_string())?)
    }

    /// One evaluation serves them all, because handing work to the stream's thread is slow.
    fn check_all(programs: &[Self]) -> Vec<Result<(), String>> {
        let singly = || programs.iter().map(Self::check).collect();
        let expected = programs.iter().map(|program| program.expected().ok());
        let Some(expected) = expected.collect::<Option<Vec<_>>>() else { return singly() };
        let mut held = Vec::new();
        let built = programs.iter().map(|program| library::build(&program.root, &mut held));
        match built.collect::<mlx_rs::Result<Vec<Array>>>() {
            Ok(results) if mlx_rs::eval(&results).is_ok() => {
                expected.iter().zip(&results).map(|(model, result)| model.compare(result)).collect()
            }
            _ => singly(),
        }
    }

    fn simpler(&self) -> Vec<Self> {
        shrink::simpler(&self.root).into_iter().map(|root| Self { root, is_shrunk: true }).collect()
    }

    fn operations(&self) -> Vec<&'static str> {
        self.root.nodes().iter().map(|node| node.op.name()).collect()
    }

    fn tags(&self) -> Vec<&'static str> {
        let inputs = self.root.input_tensors();
        let mut tags: Vec<_> = inputs.iter().map(|input| input.dtype.name()).collect();
        if inputs.iter().any(|input| input.bits.len() > THREADING_THRESHOLD) {
            tags.push("large");
        }
        if self.root.op.is_view() {
            tags.push("read");
        }
        tags
    }
}

impl<const GPU: bool> fmt::Display for Chain<GPU> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&print::program(&self.root))
    }
}
