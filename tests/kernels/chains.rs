//! The chains of element-wise operations that `compile` fuses.

use anyhow::{Result, ensure};
use fastrand::Rng;
use mlx_rs::memory;
use mlx_rs::prelude::*;
use mlx_rs::transforms::graph_to_text;

use crate::check::{
    FLOATS, Truth, expect, for_cases, largest, rounded, values_of, with_our_kernels,
};
use crate::elementwise::{FUNCTIONS, operand};
use crate::sample::{Sample, length};
use crate::support::{isolated, isolated_with, this_test};

/// An operation on three earlier values, of which it may use fewer.
type Step = (u8, [usize; 3]);
const EXACT_OPERATIONS: u8 = 7;

fn program(rng: &mut Rng, inputs: usize, operations: u8) -> Vec<Step> {
    // Recent values are likelier, which makes chains long.
    let mut earlier = |count: usize| count - 1 - rng.usize(..count).min(rng.usize(..count));
    let operands =
        Vec::from_iter((inputs..inputs + 14).map(|count| [(); 3].map(|()| earlier(count))));
    operands.into_iter().map(|operands| (rng.u8(..operations), operands)).collect()
}

/// The last three values.
fn run(steps: &[Step], inputs: &[Array]) -> mlx_rs::Result<Vec<Array>> {
    let mut values = inputs.to_vec();
    for &(operation, operands) in steps {
        let [a, b, c] = operands.map(|at| &values[at]);
        values.push(match operation {
            0 => a + b,
            1 => a * b,
            2 => a - 0.25,
            3 => a.maximum(b),
            4 => ops::select(&a.less(b)?, c, a),
            5 => a.astype(Dtype::Bfloat16)?.astype(a.dtype()),
            6 => a.greater(b)?.astype(a.dtype()),
            _ => (FUNCTIONS[usize::from(operation - EXACT_OPERATIONS)].kernel)(a),
        }?);
    }
    Ok(values.split_off(values.len() - 3))
}

fn model(steps: &[Step], mut values: Vec<f64>, dtype: Dtype) -> Vec<f64> {
    for &(operation, operands) in steps {
        let [a, b, c] = operands.map(|at| values[at]);
        let exact = match operation {
            0 => a + b,
            1 => a * b,
            2 => a - 0.25,
            3 => largest([a, b]),
            4 if a < b => c,
            4 => a,
            5 => rounded(a, Dtype::Bfloat16),
            _ => f64::from(a > b),
        };
        values.push(rounded(exact, dtype));
    }
    values.split_off(values.len() - 3)
}

/// A shape, some arrays that broadcast to it, and their values once they have.
type Inputs = ([usize; 3], Vec<Array>, Vec<Vec<f64>>);

fn inputs(rng: &mut Rng, dtype: Dtype) -> Result<Inputs> {
    let shape = [3, 20, 100].map(|most| length(rng, most));
    let operands = (0..3).map(|_| operand(rng, shape, dtype)).collect::<Result<Vec<_>>>()?;
    let (arrays, values) = operands.into_iter().unzip();
    Ok((shape, arrays, values))
}

#[test]
fn each_step_of_a_chain_rounds_to_its_type() -> Result<()> {
    for_cases(240, |rng, dtype| {
        let (shape, arrays, values) = inputs(rng, dtype)?;
        let steps = program(rng, arrays.len(), EXACT_OPERATIONS);
        // With no other handle left, a result may take over an input's buffer.
        let results = compile(|x: &Vec<Array>| run(&steps, x)).call(&{ arrays })?;
        let at = |i| model(&steps, values.iter().map(|input: &Vec<f64>| input[i]).collect(), dtype);
        let expected = Vec::from_iter((0..values[0].len()).map(at));
        results.iter().enumerate().try_for_each(|(number, result)| {
            let truths = expected.iter().map(|all| Truth::within(0.0, all[number]));
            expect(&result.broadcast_to(shape)?, dtype, truths)
        })
    })
}

#[test]
fn compiling_changes_no_value() -> Result<()> {
    for_cases(240, |rng, dtype| {
        let (_, arrays, _) = inputs(rng, dtype)?;
        let steps = program(rng, arrays.len(), EXACT_OPERATIONS + FUNCTIONS.len() as u8);
        let results = compile(|x: &Vec<Array>| run(&steps, x)).call(&arrays)?;
        results.iter().zip(run(&steps, &arrays)?).try_for_each(|(fused, plain)| {
            let values = values_of(&plain)?;
            expect(fused, dtype, values.into_iter().map(|x| Truth::within(0.0, x)))
        })
    })
}

#[test]
fn a_result_that_is_dropped_keeps_its_buffer_until_it_is_written() -> Result<()> {
    with_our_kernels(|| {
        let both = compile(|x: &Array| {
            let first = (x + 1.0)?;
            Ok(((&first * 2.0)?, first))
        });
        let x = ops::ones([1 << 20], Dtype::Float32)?;
        for _ in 0..10 {
            let doubled = both.call(&x)?.0;
            async_eval(&doubled)?;
            let sevens = Array::from_slice(&vec![7.0f32; 1 << 20], [1 << 20])?;
            ensure!(
                doubled.min(..)?.item::<f32>()? == 4.0 && sevens.min(..)?.item::<f32>()? == 7.0
            );
        }
        Ok(())
    })
}

#[test]
fn several_results_take_over_their_inputs() {
    isolated(|| {
        with_our_kernels(|| {
            let step = compile(|(x, y): &(Array, Array)| {
                let sum = (x + y)?;
                Ok(((&sum * y)?, sum))
            });
            let inputs =
                (ops::full([1 << 20], 2.0, Dtype::Float32)?, ops::ones([1 << 20], Dtype::Float32)?);
            eval(&inputs)?;
            Stream::current()?.synchronize()?;
            let results = step.call(&inputs)?;
            drop(inputs);
            memory::reset_peak()?;
            eval(&results)?;
            ensure!(memory::peak()? < 9 << 20, "{} bytes", memory::peak()?);
            ensure!(results.0.min(..)?.item::<f32>()? == 3.0);
            Ok(())
        })
    });
}

#[test]
fn an_activation_is_one_node_and_needs_no_compiler() {
    isolated_with(this_test().env("PATH", "").env("TMPDIR", "/nonexistent"), || {
        with_our_kernels(|| {
            for dtype in FLOATS {
                let x = Sample::plain(&mut Rng::with_seed(0), &[5, 70], dtype)?.array;
                let y = compile(nn::gelu).call(&x)?;
                let graph = graph_to_text(&y, &[])?;
                ensure!(
                    graph.matches("Compiled").count() == 1 && !graph.contains("\nErf"),
                    "{graph}"
                );
                ensure!(y.to_bytes()? == nn::gelu(&x)?.to_bytes()?);
            }
            Ok(())
        })
    });
}
