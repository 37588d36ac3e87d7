//! Suspects, isolation and causes, on ports of the models in `scripts/fixtures/mistakes.py`.

mod causes;
mod layouts;
mod port;

use mlx_rs::compare::{CompareOptions, Report, check, compare, record, tap, tapped};
use mlx_rs::nn::{Activation, Dropout};
use mlx_rs::prelude::*;
use mlx_rs::{assert_close, transforms};
use serde_json::json;

use self::port::{Decoder, reference};
use crate::support::assert_error;

fn suspects(report: &Report) -> Vec<&str> {
    report.tensors().iter().filter(|tensor| tensor.is_suspect()).map(|t| t.name()).collect()
}

fn with_other_gelu(blocks: &[usize]) -> Result<Decoder> {
    let mut model = Decoder::new()?;
    blocks.iter().for_each(|&block| model.blocks[block].activation = Activation::GeluApprox);
    Ok(model)
}

#[test]
fn the_right_port_has_no_suspect_in_any_dtype_and_runs_once() -> Result<()> {
    for dtype in [Dtype::Float32, Dtype::Bfloat16, Dtype::Float16] {
        let mut model = Decoder::new()?;
        nn::cast(&mut model, dtype)?;
        for isolate in [false, true] {
            let mut runs = 0;
            let options = CompareOptions::new().strict(true).isolate(isolate);
            let report = check(reference()?, options, || model.forward().inspect(|_| runs += 1))?;
            assert!(report.passed() && report.unchecked().is_empty(), "{dtype}\n{report}");
            assert_eq!(runs, 1 + usize::from(isolate));
            assert!(json!(report)["first_suspect"].is_null());
        }
    }
    Ok(())
}

#[test]
fn a_small_mistake_passes_as_a_suspect_unless_the_comparison_is_strict() -> Result<()> {
    let model = with_other_gelu(&[1])?;
    let (_, activations) = record(|| model.forward())?;
    let report = compare(&activations, reference()?, ())?;
    assert!(report.passed() && report.first_divergence().is_none());
    assert_eq!(suspects(&report), ["blocks.1.activation"]);
    assert_eq!(json!(report)["first_suspect"], "blocks.1.activation");
    let text = report.to_string();
    assert!(text.contains("ok?   blocks.1.activation"), "{text}");
    assert!(text.contains("than rounding explains, is blocks.1.activation\n"), "{text}");

    let report = compare(&activations, reference()?, CompareOptions::new().strict(true))?;
    assert_eq!(report.first_divergence().unwrap().name(), "blocks.1.activation");
    Ok(())
}

#[test]
#[should_panic(expected = "the port has gelu_approx, and gelu fits")]
fn a_strict_assertion_fails_on_a_suspect() {
    let model = with_other_gelu(&[2]).unwrap();
    let (_, activations) = record(|| model.forward()).unwrap();
    assert_close!(activations, reference().unwrap(), CompareOptions::new().strict(true));
}

#[test]
fn isolating_shows_every_wrong_layer_and_no_other() -> Result<()> {
    let mut model = with_other_gelu(&[2])?;
    model.blocks[0].settings.scale = 1.0;
    assert_eq!(suspects(&model.check_blocks(CompareOptions::new())?), ["blocks.0"]);

    let report = model.check_blocks(CompareOptions::new().isolate(true))?;
    assert_eq!(suspects(&report), ["blocks.0", "blocks.2"]);
    let kinds: Vec<_> = report.tensors().iter().map(|t| t.cause().map(|c| c.kind())).collect();
    assert_eq!(kinds, [Some("attention_scale"), None, Some("activation")]);
    assert!(report.get("blocks.1").unwrap().passed());
    Ok(())
}

#[test]
fn isolating_follows_renames_and_needs_a_tap_that_returns() -> Result<()> {
    let [one, two] = [Array::scalar(1.0f32)?, Array::scalar(2.0f32)?];
    let isolate = || CompareOptions::new().isolate(true);
    let renamed = isolate().rename(str::to_uppercase);
    let report = check([("A", &one), ("B", &two)], renamed, || {
        Ok(tapped("b", (tapped("a", two.clone()) * 2.0)?))
    })?;
    assert_eq!(suspects(&report), ["A"]);
    assert!(report.get("B").unwrap().passed());

    let only_taps = || Ok(&one).inspect(|one| tap("a", one));
    assert_error(check([("a", &one)], isolate(), only_taps), &["`tapped`"]);
    assert_error(compare(&one, &one, isolate()), &["`check`"]);
    Ok(())
}

#[test]
fn a_layer_that_only_enlarges_rounding_is_cleared_by_running_it_again() -> Result<()> {
    let exact = Array::from_slice(&[1.0f32, 1.001], 2)?;
    let rounded = Array::from_slice(&[1.0f32.next_up(), 1.001], 2)?;
    let difference = |x: &Array| x.diff(1, 0);
    let reference = [("x", exact.clone()), ("difference", difference(&exact)?)];
    let port = || Ok(tapped("difference", difference(&tapped("x", rounded.clone()))?));
    assert_eq!(suspects(&compare(record(port)?.1, &reference, ())?), ["difference"]);
    assert!(check(&reference, CompareOptions::new().strict(true), port)?.passed());
    Ok(())
}

#[test]
fn a_missing_tensor_is_no_suspect_and_a_nan_hides_what_follows() -> Result<()> {
    let [one, nan] = [Array::scalar(1.0f32)?, Array::scalar(f32::NAN)?];
    let expected = ["gone", "fine", "nan", "later"].map(|name| (name, &one));
    let report = compare([("fine", &one), ("nan", &nan), ("later", &nan)], expected, ())?;
    assert_eq!(suspects(&report), ["nan"]);
    Ok(())
}

#[test]
fn a_layer_in_training_mode_is_named_and_not_run_again() -> Result<()> {
    let mut model = Decoder::new()?;
    model.blocks[1].dropout = Dropout::new(0.5)?;
    let mut runs = 0;
    let report = check(reference()?, (), || model.forward().inspect(|_| runs += 1))?;
    let suspect = report.first_suspect().unwrap();
    assert_eq!((suspect.name(), suspect.hint().unwrap().kind()), ("blocks.1", "training_mode"));
    assert_eq!(runs, 1);
    Ok(())
}

#[test]
fn no_experiment_outlives_the_check() -> Result<()> {
    let x = random::normal([8, 16], ())?;
    let (exact, approximate) = (nn::gelu(&x)?, nn::gelu_approx(&x)?);
    let (compiled, mut runs) = (transforms::compile(nn::gelu_approx), 0);
    let report = check([("y", &exact)], (), || {
        runs += 1;
        // The first trace happens in the middle of the experiments.
        let y = if runs > 2 { compiled.call(&x)? } else { nn::gelu_approx(&x)? };
        Ok(tapped("y", y))
    })?;
    assert!(runs > 2 && report.first_suspect().is_some());

    let mut runs = 0;
    let panicked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        check([("y", &exact)], (), || {
            runs += 1;
            assert!(runs < 3);
            Ok(tapped("y", nn::gelu_approx(&x)?))
        })
    }));
    assert!(panicked.is_err());
    for y in [compiled.call(&x)?, nn::gelu_approx(&x)?] {
        assert_close!(y, approximate, CompareOptions::new().strict(true));
    }
    Ok(())
}

#[test]
fn an_index_past_an_embedding_is_an_error_only_while_recording() -> Result<()> {
    let mut model = Decoder::new()?;
    model.first_position = 3;
    model.forward()?;
    assert_error(record(|| model.forward()), &["Embedding of 12 rows", "index 12"]);
    Ok(())
}
