//! The recurrences that read a sequence in chunks, against PyTorch's loops in `float64`.

use mlx_rs::nn::{gated_delta_rule, selective_scan, ssm_conv};
use mlx_rs::prelude::*;
use mlx_rs::transforms::graph_to_text;
use mlx_rs::{memory, tree};

use crate::harness::{Fixture, assert_near, assert_trees_near, check_all, layer, snapshot};
use crate::support::{self, assert_error};

fn scan(case: &str, x: &[Array]) -> Result<(Array, Array)> {
    match case.split('_').next() {
        Some("mamba") => selective_scan(&x[0], &x[1], &x[2], &x[3], &x[4], x.get(5)),
        Some("delta") => gated_delta_rule(&x[0], &x[1], &x[2], &x[3], &x[4], x.get(5)),
        Some("conv") => ssm_conv(&x[0], &x[1], x.get(2)),
        _ => panic!("no test for {case}"),
    }
}

/// Some positions of the inputs, followed by `state`.
fn piece(inputs: &[Array], steps: std::ops::Range<i32>, state: &Array) -> Result<Vec<Array>> {
    let cut = |x: &Array| if x.ndim() == 1 { Ok(x.clone()) } else { x.get((.., steps.clone())) };
    inputs[..5].iter().map(cut).chain([Ok(state.clone())]).collect()
}

/// Evaluated inputs with 8 heads in 2 groups, and a state of 64 by 128 for each head.
fn long_inputs(case: &str, steps: i32) -> Result<Vec<Array>> {
    let filled = |shape: &[i32], value: f32| ops::full(shape, value, Dtype::Float32)?.contiguous();
    let (values, keys) = (filled(&[1, steps, 8, 64], 1.0)?, filled(&[1, steps, 2, 128], 0.05)?);
    let gates = filled(&[1, steps, 8], 0.9)?;
    let inputs = match case {
        "mamba" => vec![values, gates, filled(&[8], -0.1)?, keys.clone(), keys],
        _ => vec![keys.clone(), keys, values, gates.clone(), gates],
    };
    eval(&inputs)?;
    Ok(inputs)
}

#[test]
fn values_and_gradients_match_pytorch() {
    let build = |case: &str| layer(case.to_owned(), |case, x| scan(case, x));
    check_all("scans", build, |case| match case.starts_with("conv") {
        true => &[Dtype::Bfloat16],
        false => &[Dtype::Bfloat16, Dtype::Float32],
    });
}

#[test]
fn pieces_with_a_carried_state_match_the_whole() -> Result<()> {
    let fixture = Fixture::open("scans")?;
    for case in ["mamba_150", "delta_150"] {
        let (mut inputs, weights) = (fixture.list(case, "in"), fixture.list(case, "cotangent"));
        let ((_, results), gradients) = nn::value_and_grad(&mut inputs, |inputs| {
            let (mut outputs, mut state) = (Vec::new(), inputs[5].clone());
            for steps in [0..1, 1..71, 71..72, 72..85, 85..150] {
                let (output, next) = scan(case, &piece(inputs, steps, &state)?)?;
                outputs.push(output);
                state = next;
            }
            let output = ops::concatenate(outputs, 1)?;
            let loss = ((&output * &weights[0])?.sum(..)? + (&state * &weights[1])?.sum(..)?)?;
            Ok((loss, vec![output, state]))
        })?;
        assert_trees_near(case, &results, &fixture.list(case, "out"), 2e-5);
        assert_trees_near(case, &gradients, &fixture.named(case, "grad.in"), 2e-4);
    }
    Ok(())
}

#[test]
fn padding_leaves_the_state_exactly_as_it_was() -> Result<()> {
    let fixture = Fixture::open("scans")?;
    for case in ["mamba_padded", "delta_padded"] {
        let inputs = fixture.list(case, "in");
        for steps in [1, 70] {
            let (_, state) = scan(case, &piece(&inputs, 0..steps, &inputs[5])?)?;
            assert_eq!(snapshot(&state), snapshot(&inputs[5]), "{case}");
        }
    }
    Ok(())
}

#[test]
fn chunks_can_be_compiled_mapped_and_differentiated_forwards() -> Result<()> {
    let fixture = Fixture::open("scans")?;
    for case in ["mamba_150", "delta_150"] {
        let (inputs, expected) = (fixture.list(case, "in"), fixture.list(case, "out"));
        let run = move |x: &Vec<Array>| scan(case, x);
        assert_trees_near(case, &compile(run).call(&inputs)?, &expected, 2e-5);

        let twice = |all: &[Array]| -> Result<Vec<Array>> {
            all.iter().map(|x| ops::stack([x, x], 0)).collect()
        };
        let mapped = mlx_rs::transforms::vmap(run, &twice(&inputs)?, ())?;
        assert_trees_near(case, &mapped, &twice(&expected)?, 2e-5);

        // Along the gradient, the loss changes by the gradient's squared length.
        let (gradient, weights) = (fixture.list(case, "grad.in"), fixture.list(case, "cotangent"));
        let dot = |a: &[Array], b: &[Array]| {
            a.iter()
                .zip(b)
                .try_fold(Array::scalar(0.0f32)?, |sum, (a, b)| sum + (a * b)?.sum(..)?)
        };
        let (_, change) = mlx_rs::transforms::jvp(run, &inputs, &gradient)?;
        let change = dot(&tree::leaves(&change), &weights)?;
        assert_near(case, &change, &dot(&gradient, &gradient)?, 2e-4);
    }
    Ok(())
}

#[test]
fn the_graph_grows_with_the_number_of_chunks() -> Result<()> {
    for case in ["mamba", "delta"] {
        let nodes = |steps| -> Result<usize> {
            // In `f32`, our CPU kernel would take the whole delta rule.
            let (output, state) = Device::cpu().scope(|| {
                let inputs =
                    long_inputs(case, steps)?.into_iter().map(|x| x.astype(Dtype::Float64));
                scan(case, &inputs.collect::<Result<Vec<_>>>()?)
            })?;
            Ok(graph_to_text(&vec![output, state], &[])?.lines().count())
        };
        let [one, part, whole, ten] = [nodes(1)?, nodes(40)?, nodes(64)?, nodes(640)?];
        assert!(one < 64 && one < part, "{case}: {one} nodes for one position");
        assert_eq!(part, whole, "{case}");
        assert!(ten < 11 * whole, "{case}: {ten} nodes for ten chunks, and {whole} for one");
    }
    Ok(())
}

#[test]
fn working_memory_does_not_grow_with_the_length() {
    support::isolated(|| {
        // A GPU is given more work ahead, in proportion to its memory.
        Device::cpu().set_default();
        for case in ["mamba", "delta"] {
            let working = |steps| -> Result<usize> {
                let inputs = long_inputs(case, steps)?;
                let before = memory::active()?;
                memory::reset_peak()?;
                let results = scan(case, &inputs)?;
                eval(&results)?;
                // The output exists twice while its chunks are joined.
                Ok(memory::peak()?.saturating_sub(before + 2 * results.0.nbytes()))
            };
            let (short, long) = (working(500)?, working(5000)?);
            assert!(long < 16 << 20, "{case}: {short} bytes for 500 positions, {long} for 5,000");
        }
        Ok(())
    });
}

#[test]
fn too_long_a_sequence_is_refused() -> Result<()> {
    let x = ops::ones([1, i32::MAX, 1, 1], Dtype::Float32)?;
    let (gates, a) = (x.squeeze(-1)?, ops::ones(1, Dtype::Float32)?);
    assert_error(selective_scan(&x, &gates, &a, &x, &x, None), &["selective_scan", "1048576"]);
    assert_error(gated_delta_rule(&x, &x, &x, &gates, &gates, None), &["delta_rule", "1048576"]);
    Ok(())
}
