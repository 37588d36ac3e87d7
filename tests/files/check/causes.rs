//! Each planted mistake gets its own cause, or at most a hint.

use mlx_rs::compare::{CompareOptions, Report};
use mlx_rs::io::Weights;
use mlx_rs::nn::Activation;
use mlx_rs::prelude::*;

use super::port::{Decoder, LENGTH, Settings};

/// The port with a mistake in the settings of its middle block.
fn with(mistake: impl FnOnce(&mut Settings)) -> Result<Decoder> {
    let mut model = Decoder::new()?;
    mistake(&mut model.blocks[1].settings);
    Ok(model)
}

/// The port with a mistake in one tensor of its middle block.
fn edited(name: &str, edit: impl FnOnce(&Array, &Weights) -> Result<Array>) -> Result<Decoder> {
    Decoder::with_weights(|weights| {
        let path = format!("blocks.1.{name}");
        let edited = edit(&weights[&path], weights)?;
        weights.insert(path, edited);
        Ok(())
    })
}

fn with_activation(activation: Activation) -> Result<Decoder> {
    let mut model = Decoder::new()?;
    model.blocks[1].activation = activation;
    Ok(model)
}

fn swapped() -> Result<Decoder> {
    let mut model = Decoder::new()?;
    let block = &mut model.blocks[1];
    std::mem::swap(&mut block.k, &mut block.v);
    Ok(model)
}

fn shifted() -> Result<Decoder> {
    Ok(Decoder { first_position: 2, ..Decoder::new()? })
}

fn window(width: i32) -> Result<Array> {
    let positions = ops::arange(0, LENGTH, 1, Dtype::Int32)?;
    nn::causal_mask(LENGTH, LENGTH)? & (positions.expand_dims(1)? - &positions)?.less(width)
}

/// The first suspect's name, and its cause or else the kind of its hint.
fn verdict(report: &Report) -> (&str, String) {
    let Some(suspect) = report.first_suspect() else { panic!("no suspect in\n{report}") };
    let hint = suspect.hint().map(|hint| format!("hint: {}", hint.kind()));
    (suspect.name(), suspect.cause().map(ToString::to_string).or(hint).unwrap_or_default())
}

#[test]
fn running_a_block_again_confirms_its_mistake() -> Result<()> {
    let (narrow, inverted) = (window(4)?, window(LENGTH)?.logical_not()?);
    let cases = [
        (
            with(|s| (s.eps, s.mlp_eps) = (1e-3, 1e-3)),
            "norm epsilon: the port has 1e-3, and 1e-5 fits",
        ),
        (with(|s| s.mlp_eps = 3e-3), "norm epsilon: the port has 3e-3, and 1e-5 fits"),
        (
            with_activation(Activation::GeluApprox),
            "activation: the port has gelu_approx, and gelu fits",
        ),
        (with_activation(Activation::Relu), "activation: the port has relu, and gelu fits"),
        (with(|s| s.scale = 1.0), "attention scale: the port has 1, and 0.25 fits"),
        (
            with(|s| (s.is_by_hand, s.scale) = (true, 0.4)),
            "attention scale: multiplying the scores by 0.625 fits",
        ),
        (with(|s| s.is_causal = false), "attention mask: a causal mask fits"),
        (
            with(|s| (s.is_by_hand, s.is_causal) = (true, false)),
            "attention mask: a causal mask fits",
        ),
        (with(|s| s.mask = Some(narrow)), "attention mask: a causal mask fits"),
        (with(|s| s.mask = Some(inverted)), "attention mask: a causal mask fits"),
        (with(|s| s.base = 5e5), "RoPE base: the port has 500000, and 10000 fits"),
        (with(|s| s.is_traditional = true), "rotary layout: RoPE with `traditional(false)` fits"),
        (with(|s| s.query_offset = 7), "position offset: moving the port's positions by -7 fits"),
        (edited("up.weight", |w, _| w.t()), "transposed weight: blocks.1.up.weight"),
        (
            edited("mlp_norm.weight", |w, _| w - 1.0),
            "wrong weight: blocks.1.mlp_norm.weight fits when 1 is added to it",
        ),
        (edited("up.weight", |_, all| &all["blocks.2.up.weight"] * 1.0), "hint: wrong_weight"),
        (edited("up.bias", |bias, _| bias * 0.0), "hint: unexplained"),
        // Nothing that is tried is this function, though some come close.
        (with_activation(Activation::Elu { alpha: 0.1 }), "hint: unexplained"),
    ];
    for (model, expected) in cases {
        let report = model?.check_blocks(CompareOptions::new())?;
        assert_eq!(verdict(&report), ("blocks.1", expected.to_owned()), "{report}");
    }

    let report = shifted()?.check_blocks(CompareOptions::new())?;
    let expected = "position offset: moving the port's positions by -2 fits";
    assert_eq!(verdict(&report), ("blocks.0", expected.to_owned()));
    Ok(())
}

#[test]
fn swapped_weights_are_named_by_their_paths() -> Result<()> {
    let model = Decoder::with_weights(|weights| {
        let [k, v] = ["k", "v"].map(|name| format!("blocks.1.{name}.weight"));
        let old = weights.insert(k, weights[&v].clone());
        weights.insert(v, old.unwrap());
        Ok(())
    })?;
    let expected = "wrong weight: blocks.1.k.weight fits when swapped with blocks.1.v.weight";
    assert_eq!(verdict(&model.check_blocks(CompareOptions::new())?).1, expected);
    Ok(())
}

#[test]
fn recorded_inputs_confirm_a_mistake_or_hint_at_it() -> Result<()> {
    let narrow = window(4)?;
    let cases = [
        (with(|s| s.eps = 1e-3), "norm", "norm epsilon: the port has 1e-3, and 1e-5 fits"),
        // The input of this norm is a sum that no module returns.
        (with(|s| s.mlp_eps = 1e-3), "mlp_norm", "hint: epsilon"),
        (
            with_activation(Activation::Silu),
            "activation",
            "activation: the port has silu, and gelu fits",
        ),
        (edited("v.weight", |w, _| w.t()), "v", "transposed weight: that of this product"),
        (edited("q.bias", |bias, _| bias * 0.0), "q", "each channel is off by a constant"),
        (edited("mlp_norm.weight", |w, _| w + 1.0), "mlp_norm", "each channel is off by a factor"),
        (swapped(), "k", "it equals the reference's \"blocks.1.v\""),
        (
            with(|s| s.query_offset = 1),
            "rope",
            "position offset: moving the port's positions by -1",
        ),
        (with(|s| s.scale = 1.0), "out", "hint: attention_scale"),
        (with(|s| s.is_causal = false), "out", "hint: mask"),
        (with(|s| s.mask = Some(narrow)), "out", "hint: mask"),
    ];
    for (model, name, expected) in cases {
        let report = model?.compare_recording()?;
        let (suspect, found) = verdict(&report);
        assert!(
            suspect == format!("blocks.1.{name}") && found.starts_with(expected),
            "{expected}\n{report}"
        );
    }

    let report = shifted()?.compare_recording()?;
    let expected = "position offset: moving the port's positions by -2 fits";
    assert_eq!(verdict(&report), ("positions", expected.to_owned()));
    Ok(())
}

#[test]
fn two_mistakes_in_one_layer_confirm_neither() -> Result<()> {
    let mut model = with(|s| s.scale = 1.0)?;
    model.blocks[1].activation = Activation::GeluFastApprox;
    let report = model.check_blocks(CompareOptions::new())?;
    assert_eq!(verdict(&report), ("blocks.1", "hint: attention_scale".to_owned()));
    Ok(())
}

#[test]
fn sixteen_bits_give_only_a_hint() -> Result<()> {
    let mut model = with(|s| s.is_causal = false)?;
    nn::cast(&mut model, Dtype::Bfloat16)?;
    let report = model.check_blocks(CompareOptions::new())?;
    assert_eq!(verdict(&report), ("blocks.1", "hint: mask".to_owned()));
    Ok(())
}
