//! A channels-last port against a channels-first reference.

use mlx_rs::compare::{CompareOptions, Report, check, tapped};
use mlx_rs::io::{Checkpoint, Weights, load_weights};
use mlx_rs::nn::{BatchNorm, Conv2d, ConvLayout, LoadOptions};
use mlx_rs::prelude::*;

use super::suspects;
use crate::support::{assert_error, data};

fn run(options: CompareOptions, edit: impl FnOnce(&mut Weights) -> Result<()>) -> Result<Report> {
    let sizes = [(3, 6, 3), (6, 6, 3), (6, 5, 3), (5, 20, 4)];
    let layers =
        sizes.iter().map(|&(inputs, outputs, size)| Conv2d::new(inputs, outputs, size, ()));
    let mut layers = layers.collect::<Result<Vec<_>>>()?;
    let mut weights = load_weights(data("mistakes/convolutions"), ())?;
    edit(&mut weights)?;
    nn::load(&mut layers, weights, LoadOptions::new().conv_layout(ConvLayout::PyTorch))?;

    let reference = Checkpoint::open(data("mistakes/convolutions-reference"), ())?;
    let input = reference.read("input")?.moveaxis(1, -1)?;
    check(&reference, options.strict(true).weights(&layers), || {
        let mut x = tapped("input", input.clone());
        for (index, layer) in layers[..3].iter().enumerate() {
            x = tapped(index, layer.forward(&x)?);
        }
        Ok(tapped(3, layers[3].forward(&x)?.flatten(1, -1)?))
    })
}

#[test]
fn another_layout_passes_only_when_it_is_accepted() -> Result<()> {
    let report = run(CompareOptions::new(), |_| Ok(()))?;
    assert!(report.tensors().iter().all(|tensor| !tensor.passed() && tensor.layout().is_none()));

    let report = run(CompareOptions::new().accept_layouts(true), |_| Ok(()))?;
    assert!(report.passed(), "{report}");
    let layout = |name| report.get(name).unwrap().layout().unwrap().to_string();
    assert_eq!([layout("1"), layout("3")], ["transposed by [0, 3, 1, 2]", "reshaped"]);
    Ok(())
}

#[test]
fn a_wrong_layer_is_still_isolated_and_explained() -> Result<()> {
    let options = CompareOptions::new().accept_layouts(true).isolate(true);
    let report = run(options, |weights| {
        weights.insert("1.weight".into(), weights["1.weight"].swapaxes(2, 3)?);
        Ok(())
    })?;
    assert_eq!(suspects(&report), ["1"], "{report}");
    let cause = report.first_suspect().unwrap().cause().unwrap();
    assert_eq!(cause.to_string(), "transposed weight: 1.weight");
    Ok(())
}

#[test]
fn a_channels_first_input_is_told_that_channels_go_last() -> Result<()> {
    let first = ops::zeros([1, 3, 10, 10], Dtype::Float32)?;
    let advice = ["channels go last in MLX", "x.moveaxis(1, -1)"];
    let layer = Conv2d::new(3, 6, 3, ())?;
    assert_error(layer.forward(&first), &advice);
    assert_error(BatchNorm::new(3, ())?.forward(&first), &advice);
    assert_error(nn::ConvTranspose2d::new(3, 6, 3, ())?.forward(&first), &advice);
    assert_error(nn::GroupNorm::new(1, 3, ())?.forward(&first), &advice);

    let last = first.moveaxis(1, -1)?;
    layer.forward(&last)?;
    let stored = ops::zeros([6, 3, 5, 5], Dtype::Float32)?;
    assert_error(ops::conv2d(&last, &stored, ()), &["weight.moveaxis(1, -1)"]);
    let error = Conv2d::new(4, 6, 5, ())?.forward(&last).unwrap_err().to_string();
    assert!(error.contains("takes 4 channels") && !error.contains("moveaxis"), "{error}");
    Ok(())
}
