//! The training states and adapters that the first release wrote, against PyTorch.

#[path = "../../scripts/fixtures/released/models.rs"]
mod models;

use std::collections::BTreeMap;
use std::fs;

use mlx_rs::compare::CompareOptions;
use mlx_rs::nn::{Module, lora};
use mlx_rs::optim::load_state;
use mlx_rs::prelude::*;
use mlx_rs::{assert_close, tree};
use safetensors::SafeTensors;

use self::models::{Optimizers, Trainer, adapter_base};
use crate::harness::{Fixture, assert_near, snapshot};
use crate::support::{data, isolated};

fn recorded() -> Result<Fixture> {
    Fixture::open("../released/values")
}

#[test]
fn a_run_is_restored_and_goes_on_as_in_pytorch() {
    isolated(|| {
        let (recorded, mut trainer) = (recorded()?, Trainer::new()?);
        load_state(data("released/training-state.safetensors"), &mut trainer)?;
        assert_eq!(random::state()?.to_vec::<u32>()?, [7, 42]);
        // The limit is relative, because Adam's second moments are tiny.
        let near = || CompareOptions::new().max_relative_l2(1e-4);
        assert_close!(tree::flatten(&trainer), recorded.named("training", "after3"), near());
        trainer.train(&recorded.named("training", "in")["batches"])?;
        assert_close!(tree::flatten(&trainer), recorded.named("training", "after6"), near());
        Ok(())
    });
}

#[test]
fn every_optimizer_gets_back_each_stored_byte() {
    isolated(|| {
        let (path, mut state) = (data("released/optimizers.safetensors"), Optimizers::new()?);
        load_state(&path, &mut state)?;
        let bytes = fs::read(path)?;
        let mut stored = BTreeMap::new();
        for (name, tensor) in SafeTensors::deserialize(&bytes)?.iter() {
            let Some(name) = name.strip_prefix("state.") else { continue };
            let dtype = format!("{:?}", tensor.dtype()).to_lowercase().parse::<Dtype>()?;
            let shape = Vec::from_iter(tensor.shape().iter().map(|&length| length as i32));
            stored.insert(name.to_owned(), (dtype, shape, tensor.data().to_vec()));
        }
        assert_eq!(snapshot(&state), stored);
        Ok(())
    });
}

#[test]
fn adapters_keep_their_factors_and_scales() -> Result<()> {
    let (recorded, mut model) = (recorded()?, adapter_base()?);
    nn::load(&mut model, recorded.named("adapters", "base"), ())?;
    assert_eq!(lora::load(data("released/adapters.safetensors"), &mut model, ())?, 2);
    let factors = recorded.named("adapters", "lora");
    assert_eq!(snapshot(&nn::trainable_parameters(&model)), snapshot(&factors));
    let output = model.forward(&ops::arange(0, 7, 1, Dtype::Int32)?)?;
    assert_near("the output", &output, &recorded.list("adapters", "out")[0], 1e-5);
    Ok(())
}
