//! Attention with sinks, and with values of another width than the keys.

use mlx_rs::nn::{AttentionOptions, attention};
use mlx_rs::prelude::*;

use crate::harness::{Fixture, assert_near, check_all, layer};
use crate::support::assert_error;

fn attend(case: &str, x: &[Array]) -> Result<Array> {
    let mask = x.get(4).map(|mask| mask.astype(Dtype::Bool)).transpose()?;
    let mask = mask.as_ref().map_or(Mask::Causal, Mask::Array);
    let options = AttentionOptions::new().mask(mask).sinks(&x[3]);
    let options = if case.starts_with("capped") { options.softcap(1.5) } else { options };
    attention(&x[0], &x[1], &x[2], 0.5, options)
}

#[test]
fn sinks_and_their_gradients_match_pytorch() {
    let build = |case: &str| layer(case.to_owned(), |case, x| attend(case, x));
    check_all("sinks", build, |_| &[Dtype::Bfloat16]);
}

/// Outside a gradient the CPU has a fused kernel.
#[test]
fn float32_sinks_suit_inputs_of_any_precision() -> Result<()> {
    let fixture = Fixture::open("sinks")?;
    for case in fixture.cases() {
        for (dtype, tolerance) in [(Dtype::Float32, 2e-5), (Dtype::Bfloat16, 0.03)] {
            let mut inputs = fixture.list(case, "in");
            for input in &mut inputs[..3] {
                *input = input.astype(dtype)?;
            }
            let output = attend(case, &inputs)?;
            assert_eq!(output.dtype(), dtype);
            assert_near(case, &output, &fixture.list(case, "out")[0], tolerance);
        }
    }
    Ok(())
}

#[test]
fn unfit_sinks_are_refused() -> Result<()> {
    let fixture = Fixture::open("sinks")?;
    for case in ["fused_wide", "capped_wide"] {
        let mut inputs = fixture.list(case, "in");
        inputs[3] = ops::ones(2, Dtype::Float32)?;
        assert_error(attend(case, &inputs), &["the sinks must be [4]", "float32[2]"]);
        inputs[3] = ops::ones(4, Dtype::Complex64)?;
        assert_error(attend(case, &inputs), &["the sinks", "must be float"]);
    }
    Ok(())
}
