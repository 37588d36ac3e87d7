//! The four right ports, and how each is run against its reference.

use std::fs;
use std::path::{Path, PathBuf};

use mlx_lm::{Config, Model, Source};
use mlx_rs::compare::{CompareOptions, Report, check, tap};
use mlx_rs::io::{self, Weights};
use mlx_rs::nn::{ConvLayout, LoadOptions, Mode};
use mlx_rs::prelude::*;
use mlx_rs::tree;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::bert::Bert;
use crate::resnet::ResNet;
use crate::whisper::Whisper;

pub trait Port: Tree + Clone {
    /// Also the name of the folder that `scripts/bench/mistakes.py` writes.
    const NAME: &str;

    fn load() -> Result<Self>;

    /// Runs the checker, with the inputs in `dtype`.
    fn check(&self, dtype: Dtype) -> Result<Report>;

    fn file(name: &str) -> PathBuf {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/mistakes");
        folder.join(Self::NAME).join(name)
    }

    fn reference() -> PathBuf {
        Self::file("reference.safetensors")
    }

    fn input(name: &str) -> Result<Array> {
        io::Checkpoint::open(Self::file("inputs.safetensors"), ())?.read(name)
    }

    fn read_config<C: DeserializeOwned>() -> Result<C> {
        serde_json::from_slice(&fs::read(Self::file("config.json"))?).map_err(Error::other)
    }

    fn with_weights(mut self) -> Result<Self> {
        let options = LoadOptions::new().conv_layout(ConvLayout::PyTorch).allow_unexpected(true);
        nn::load(&mut self, io::load_weights(Self::file("model.safetensors"), ())?, options)?;
        nn::set_mode(&mut self, Mode::Eval);
        Ok(self)
    }
}

impl Port for Model {
    const NAME: &str = "SmolLM2";

    fn load() -> Result<Self> {
        Model::load(&Source::open(Self::file(""))?, ())
    }

    fn check(&self, _: Dtype) -> Result<Report> {
        Ok(mlx_lm::verify(self, Self::reference(), ())?.report().clone())
    }
}

/// Gives the weights of `model` to one whose `config.json` has `changes`.
pub fn reconfigure(model: &mut Model, changes: Value) -> Result<()> {
    let mut config: Value = Model::read_config()?;
    for (key, value) in changes.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    let weights = Weights::from_iter(tree::flatten(model));
    let config = Config::from_json(&config.to_string())?;
    *model = Model::from_fn(&config, |name, _| Ok(weights[name].clone()))?;
    Ok(())
}

impl Port for Whisper {
    const NAME: &str = "Whisper";

    fn load() -> Result<Self> {
        Whisper::new(&Self::read_config()?)?.with_weights()
    }

    fn check(&self, dtype: Dtype) -> Result<Report> {
        let (features, tokens) = (Self::input("features")?.astype(dtype)?, Self::input("tokens")?);
        check(Self::reference(), CompareOptions::new().weights(self), || {
            let mut cache = self.decoder.new_cache(&self.encoder.forward(&features)?)?;
            self.decoder.forward(&tokens, &mut cache).map(drop)
        })
    }
}

/// BERT with the mask of its batch, so that a mistake can leave the mask out.
#[derive(Clone, Tree)]
pub struct MiniLm {
    #[tree(flatten)]
    bert: Bert,
    #[tree(skip)]
    pub is_token: Array,
}

impl Port for MiniLm {
    const NAME: &str = "MiniLM";

    fn load() -> Result<Self> {
        let bert = Bert::new(&Self::read_config()?)?;
        Self { bert, is_token: Self::input("is_token")? }.with_weights()
    }

    fn check(&self, _: Dtype) -> Result<Report> {
        let ids = Self::input("ids")?;
        check(Self::reference(), CompareOptions::new().weights(self), || {
            self.bert.forward(&ids, &self.is_token).map(drop)
        })
    }
}

impl Port for ResNet {
    const NAME: &str = "ResNet-18";

    fn load() -> Result<Self> {
        ResNet::new(1000)?.with_weights()
    }

    fn check(&self, dtype: Dtype) -> Result<Report> {
        let images = Self::input("images")?.astype(dtype)?;
        check(Self::reference(), CompareOptions::new().weights(self).accept_layouts(true), || {
            self.forward(&images).map(|logits| tap("logits", &logits))
        })
    }
}
