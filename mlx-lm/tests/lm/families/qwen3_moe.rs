use mlx_lm::{LoadOptions, Model, Source};
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;
use mlx_rs::{io::Weights, tree};

use crate::fixtures::{Copy, load, path};
use crate::support::assert_error;

super::family_tests!("qwen3_moe", "stacked", "mlx");

#[test]
fn experts_are_quantized_and_their_router_is_not() -> Result<()> {
    let options = LoadOptions::new().quantize(Quantization::affine(32, 4)?);
    let model = Model::load(&Source::open(path("families/qwen3_moe"))?, options)?;
    let weights = Weights::from_iter(tree::flatten(&model));
    let dtype = |layer| weights[&format!("model.layers.0.mlp.{layer}.weight")].dtype();
    assert_eq!(["gate", "switch_mlp.up_proj"].map(dtype), [Dtype::Bfloat16, Dtype::Uint32]);
    Ok(())
}

#[test]
fn a_missing_expert_is_an_error() {
    let folder = Copy::of("families/qwen3_moe").edit_weights(|weights| {
        weights.remove("model.layers.2.mlp.experts.3.up_proj.weight").unwrap();
    });
    assert_error(load(folder), &["model.layers.2.mlp.switch_mlp.up_proj", "experts.4.up_proj"]);
}
