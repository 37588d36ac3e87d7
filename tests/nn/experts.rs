//! Dense, affine and MXFP4 experts, with and without adapters, against PyTorch.

use mlx_rs::io;
use mlx_rs::nn::lora::{self, FuseOptions, LoraOptions};
use mlx_rs::nn::{Linear, LoadOptions, SwitchLinear};
use mlx_rs::ops::{Quantization, QuantizationMode};
use mlx_rs::prelude::*;

use crate::harness::{Fixture, assert_near, assert_trees_near, snapshot};
use crate::support::{self, assert_error};

const SAMPLE: &str = "nn/adapters-experts-v1.safetensors";

/// Tokens and inputs for each token. The larger batches are sorted by expert.
const BATCHES: [&str; 4] = ["3_1", "3_2", "33_1", "33_2"];

#[derive(Clone, Tree)]
struct Model {
    layers: Vec<SwitchLinear>,
}

impl Model {
    fn base(fixture: &Fixture) -> Result<Self> {
        let mut model = Self { layers: vec![SwitchLinear::new(64, 10, 4, ())?; 3] };
        let options = LoadOptions::new().infer_quantization(true);
        nn::load(&mut model, fixture.named("base", "param"), options)?;
        Ok(model)
    }

    fn adapted(fixture: &Fixture) -> Result<Self> {
        let mut model = Self::base(fixture)?;
        assert_eq!(lora::load(support::data(SAMPLE), &mut model, ())?, 3);
        Ok(model)
    }

    fn forward(&self, x: &Array, chosen: &Array) -> Result<Array> {
        let outputs = self.layers.iter().map(|layer| layer.forward(x, chosen));
        ops::stack(outputs.collect::<Result<Vec<_>>>()?, 0)
    }

    /// Checks the output and gradients of each batch, with inputs of `dtype`.
    fn check(&self, fixture: &Fixture, kind: &str, dtype: Dtype, tolerance: f32) -> Result<()> {
        for case in BATCHES.map(|batch| format!("{kind}_{batch}")) {
            let (inputs, weights) = (fixture.list(&case, "in"), fixture.list(&case, "cotangent"));
            let mut trial = (self.clone(), inputs[0].clone());
            let ((_, output), gradients) = nn::value_and_grad(&mut trial, |(model, x)| {
                let output = model.forward(&x.astype(dtype)?, &inputs[1])?;
                Ok(((&output * &weights[0])?.sum(..)?, output))
            })?;
            assert_eq!(output.dtype(), dtype);
            assert_near(&case, &output, &fixture.list(&case, "out")[0], tolerance);
            let mut gradients = io::Weights::from_iter(mlx_rs::tree::flatten(&gradients));
            nn::cast(&mut gradients, Dtype::Float32)?;
            assert_trees_near(&case, &gradients, &fixture.named(&case, "grad"), tolerance);
        }
        Ok(())
    }
}

#[test]
fn packed_experts_load_and_have_pytorchs_values_and_gradients() -> Result<()> {
    let fixture = Fixture::open("experts")?;
    let mut model = Model::base(&fixture)?;
    let format = |layer: &SwitchLinear| layer.weight().quantized().map(|w| w.quantization());
    assert_eq!(
        Vec::from_iter(model.layers.iter().map(format)),
        [None, Some(Quantization::affine(32, 4)?), Some(QuantizationMode::Mxfp4.into())]
    );
    assert_eq!(snapshot(&model), snapshot(&fixture.named("base", "param")));
    nn::set_trainable(&mut model, |path| path.ends_with(".bias"));
    model.check(&fixture, "plain", Dtype::Float32, 2e-5)?;
    nn::cast(&mut model, Dtype::Bfloat16)?;
    model.check(&fixture, "plain", Dtype::Bfloat16, 0.04)
}

#[test]
fn the_sample_adapters_have_pytorchs_values_and_gradients() -> Result<()> {
    let fixture = Fixture::open("experts")?;
    Model::adapted(&fixture)?.check(&fixture, "adapted", Dtype::Float32, 2e-5)?;
    let mut half = Model::base(&fixture)?;
    nn::cast(&mut half, Dtype::Bfloat16)?;
    lora::load(support::data(SAMPLE), &mut half, ())?;
    half.check(&fixture, "adapted", Dtype::Bfloat16, 0.04)
}

#[test]
fn fusing_keeps_the_output_and_the_formats() -> Result<()> {
    let fixture = Fixture::open("experts")?;
    let inputs = fixture.list("adapted_33_1", "in");
    let expected = &fixture.list("adapted_33_1", "out")[0];
    // MXFP4 is decoded to bfloat16, and rounding to 4 bits again is coarser still.
    for (dequantize, tolerances) in [(true, [2e-5, 2e-5, 0.01]), (false, [2e-5, 0.1, 0.2])] {
        let mut model = Model::adapted(&fixture)?;
        assert!(!model.layers.iter().any(SwitchLinear::is_plain));
        assert_eq!(lora::fuse(&mut model, FuseOptions::new().dequantize(dequantize))?, 3);
        assert!(model.layers.iter().all(SwitchLinear::is_plain));
        let output = model.forward(&inputs[0], &inputs[1])?;
        for (layer, tolerance) in (0..).zip(tolerances) {
            assert_near("the fused output", &output.get(layer)?, &expected.get(layer)?, tolerance);
        }
        let paths = fixture.named("base", "param");
        assert_eq!(snapshot(&model).keys().eq(paths.keys()), !dequantize);
    }
    Ok(())
}

#[test]
fn new_adapters_change_nothing_and_are_saved_in_mlx_lms_shapes() -> anyhow::Result<()> {
    let (fixture, folder) = (Fixture::open("experts")?, tempfile::tempdir()?);
    let (mut model, inputs) = (Model::base(&fixture)?, fixture.list("plain_3_1", "in"));
    assert_eq!(lora::attach(&mut model, |_| true, LoraOptions::new().rank(3).experts(true))?, 3);
    let output = model.forward(&inputs[0], &inputs[1])?;
    assert_near("the output", &output, &fixture.list("plain_3_1", "out")[0], 2e-5);

    let path = folder.path().join("adapters.safetensors");
    lora::save(&path, &model)?;
    let summaries = |path| -> Result<Vec<_>> {
        let tensors = io::load_weights(path, ())?;
        Ok(tensors.into_iter().map(|(name, x)| (name, x.dtype(), x.shape().to_vec())).collect())
    };
    assert_eq!(summaries(path.clone())?, summaries(support::data(SAMPLE))?);
    let mut again = Model::base(&fixture)?;
    lora::load(&path, &mut again, ())?;
    assert_eq!(snapshot(&again), snapshot(&model));
    Ok(())
}

#[test]
fn experts_are_offered_only_on_request() -> Result<()> {
    let mut model = (Linear::new(8, 4, ())?, SwitchLinear::new(8, 3, 4, ())?);
    assert_error(lora::attach(&mut model.1, |_| true, ()), &["LoraOptions::experts"]);
    let mut offered = Vec::new();
    let choose = |path: &str| {
        offered.push(path.to_owned());
        true
    };
    assert_eq!(lora::attach(&mut model, choose, ())?, 1);
    assert_eq!(offered, ["0"]);
    assert!(model.1.is_plain());
    Ok(())
}

#[test]
fn adapters_for_other_experts_are_refused() -> Result<()> {
    let layers = [(64, 10, 5), (64, 11, 4), (32, 10, 4)]
        .map(|(input, output, experts)| SwitchLinear::new(input, output, experts, ()));
    let mut model = Model { layers: layers.into_iter().collect::<Result<_>>()? };
    let problems = ["[5, 10, 64]", "[4, 11, 64]", "[4, 10, 32]", "float32[4, 3, 64]"];
    assert_error(lora::load(support::data(SAMPLE), &mut model, ()), &problems);
    assert!(model.layers.iter().all(SwitchLinear::is_plain));
    Ok(())
}
