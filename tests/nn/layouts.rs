//! Loading tensors whose axes are in another order, and the hints that lead there.

use mlx_rs::io::Weights;
use mlx_rs::nn::{Conv1d, Conv2d, ConvLayout, Linear, LoadOptions, export, load};
use mlx_rs::prelude::*;
use mlx_rs::{optim, tree};

use crate::harness::snapshot;
use crate::support::assert_error;

#[derive(Tree)]
struct Block {
    up: Linear,
    mix: Linear,
}

fn blocks() -> Result<Vec<Block>> {
    let block = |_| Ok(Block { up: Linear::new(2, 3, ())?, mix: Linear::new(3, 3, ())? });
    (0..2).map(block).collect()
}

/// The tensors of `model`, with those that `choose` accepts transposed.
fn stored(model: &dyn Tree, choose: impl Fn(&str) -> bool) -> Result<Weights> {
    let store =
        |(name, x): (String, Array)| Ok((name.clone(), if choose(&name) { x.t()? } else { x }));
    tree::flatten(model).into_iter().map(store).collect()
}

fn refusal(model: &mut dyn Tree, tensors: &Weights, options: LoadOptions) -> String {
    load(model, tensors.clone(), options).unwrap_err().to_string()
}

/// The options that a message spells out.
fn advised(message: &str) -> LoadOptions {
    let paths = message.split(".transpose(\"").skip(1).filter_map(|rest| rest.split('"').next());
    let options = paths.fold(LoadOptions::new(), LoadOptions::transpose);
    match message.contains(".conv_layout(ConvLayout::PyTorch)") {
        true => options.conv_layout(ConvLayout::PyTorch),
        false => options,
    }
}

#[test]
fn the_advice_to_transpose_loads_and_warns_of_square_matrices() -> Result<()> {
    let (source, mut model) = (blocks()?, blocks()?);
    let tensors = stored(&source, |_| true)?;
    let message = refusal(&mut model, &tensors, LoadOptions::new());
    assert!(
        message.contains(r#"with nn::LoadOptions::new().transpose("*.up.weight")"#),
        "{message}"
    );
    assert!(message.ends_with(r#"whether to transpose "*.mix.weight" too"#), "{message}");
    load(&mut model, tensors, advised(&message).transpose("*.mix.weight"))?;
    assert_eq!(snapshot(&model), snapshot(&source));
    Ok(())
}

#[test]
fn the_advice_spares_the_layers_that_already_fit() -> Result<()> {
    let (source, mut model) = (blocks()?, blocks()?);
    let tensors = stored(&source, |name| name == "1.up.weight")?;
    let message = refusal(&mut model, &tensors, LoadOptions::new());
    load(&mut model, tensors, advised(&message))?;
    assert_eq!(snapshot(&model), snapshot(&source));
    Ok(())
}

#[test]
fn convolutions_are_advised_a_layout_and_not_a_transpose() -> Result<()> {
    let new = || -> Result<_> {
        Ok((Conv1d::new(2, 4, 3, ())?, Conv2d::new(2, 4, 3, ())?, Linear::new(4, 5, ())?))
    };
    let (source, mut model) = (new()?, new()?);
    let mut tensors = export(&source, ConvLayout::PyTorch)?;
    tensors.insert("2.weight".into(), tensors["2.weight"].t()?);
    let message = refusal(&mut model, &tensors, LoadOptions::new());
    load(&mut model, tensors.clone(), advised(&message))?;
    assert_eq!(snapshot(&model), snapshot(&source));

    // No one layout suits a mixture.
    tensors.insert("1.weight".into(), source.1.weight().clone());
    let message = refusal(&mut model, &tensors, LoadOptions::new());
    assert!(!message.contains("conv_layout"), "{message}");
    Ok(())
}

#[test]
fn an_option_that_spoils_the_fit_is_named() -> Result<()> {
    let mut model = (Conv1d::new(2, 4, 3, ())?, Linear::new(4, 5, ())?);
    let tensors = tree::flatten(&model);
    let options = LoadOptions::new().conv_layout(ConvLayout::PyTorch).transpose("1.weight");
    assert_error(
        load(&mut model, tensors.clone(), options),
        &[
            r#""0.weight" is float32[4, 3, 2], rearranged to [4, 2, 3], and the model has"#,
            r#""0.weight" would fit with nn::LoadOptions::new().conv_layout(ConvLayout::Mlx)"#,
            r#""1.weight" would fit without the transpose option"#,
        ],
    );
    for path in ["1.wieght", "1.bias", "weight", "1", "1.*"] {
        let result = load(&mut model, tensors.clone(), LoadOptions::new().transpose(path));
        assert_error(result, &[&format!("not a matrix of the model: transpose({path:?})")]);
    }
    Ok(())
}

#[test]
fn there_is_no_hint_that_could_not_be_followed() -> anyhow::Result<()> {
    let (mut model, folder) = (Linear::new(2, 3, ())?, tempfile::tempdir()?);
    for (shape, dtype) in [([2, 4], Dtype::Float32), ([2, 3], Dtype::Uint32)] {
        let tensors = Weights::from([("weight".into(), ops::ones(shape, dtype)?)]);
        let message = refusal(&mut model, &tensors, LoadOptions::new().allow_missing(true));
        assert!(message.contains("misshapen") && !message.contains("hint"), "{message}");
    }
    // `load_state` takes no options.
    let path = folder.path().join("run.safetensors");
    optim::save_state(&path, &Linear::new(3, 2, ())?)?;
    let message = optim::load_state(&path, &mut model).unwrap_err().to_string();
    assert!(message.contains("misshapen") && !message.contains("hint"), "{message}");
    Ok(())
}
