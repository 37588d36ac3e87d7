//! A port of a small PyTorch model with one planted bug, compared with the original layer by layer.
//!
//! `cargo run --example debug_port -- [--fixed] [--isolate] [ACTIVATIONS.safetensors]`
//!
//! The original is `scripts/fixtures/port.py`, and `docs/debugging-a-port.md` walks through the port.

use std::env;

use mlx_rs::compare::{CompareOptions, check, record, tap_scope, tapped};
use mlx_rs::io::{Checkpoint, load_weights};
use mlx_rs::nn::{Linear, RmsNorm, RmsNormOptions, Rope, RopeOptions};
use mlx_rs::prelude::*;

const WEIGHTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/port");
const REFERENCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/port/reference");
const WIDTH: i32 = 32;
const HEAD: i32 = 16;

#[derive(Tree)]
struct Layer {
    norm: RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    out: Linear,
    rope: Rope,
}

impl Layer {
    fn new(is_fixed: bool) -> Result<Self> {
        let linear = || Linear::new(WIDTH, WIDTH, ());
        Ok(Self {
            norm: RmsNorm::new(WIDTH, RmsNormOptions::new().eps(1e-5))?,
            q: linear()?,
            k: linear()?,
            v: linear()?,
            out: linear()?,
            // The planted bug: the original does not pair neighbouring features.
            rope: Rope::new(HEAD, RopeOptions::new().traditional(!is_fixed))?,
        })
    }

    fn forward(&self, x: &Array) -> Result<Array> {
        let [batch, length, _] = x.dims()?;
        let normed = tapped("norm", self.norm.forward(x)?);
        let heads = |name, projection: &Linear| {
            let projected = tapped(name, projection.forward(&normed)?);
            projected.reshape([batch, length, -1, HEAD])?.swapaxes(1, 2)
        };
        let (q, k, v) = (heads("q", &self.q)?, heads("k", &self.k)?, heads("v", &self.v)?);
        let q = tapped("rope", self.rope.apply(&q, 0)?);
        let k = tapped("rope", self.rope.apply(&k, 0)?);
        let scale = (HEAD as f32).sqrt().recip();
        let attended = fast::scaled_dot_product_attention(&q, &k, &v, scale, Mask::Causal)?;
        let merged = attended.swapaxes(1, 2)?.reshape([batch, length, WIDTH])?;
        x + &tapped("out", self.out.forward(&merged)?)
    }
}

fn forward(layers: &[Layer], x: &Array) -> Result<Array> {
    let mut x = tapped("input", x.clone());
    for (index, layer) in layers.iter().enumerate() {
        x = tapped(index, tap_scope(index, || layer.forward(&x))?);
    }
    Ok(x)
}

/// The port, and the reference's input.
fn load(is_fixed: bool) -> Result<(Vec<Layer>, Array)> {
    let mut layers = (0..4).map(|_| Layer::new(is_fixed)).collect::<Result<Vec<_>>>()?;
    nn::load(&mut layers, load_weights(WEIGHTS, ())?, ())?;
    Ok((layers, Checkpoint::open(REFERENCE, ())?.read("input")?))
}

fn main() -> anyhow::Result<()> {
    let (flags, paths): (Vec<_>, Vec<_>) = env::args().skip(1).partition(|w| w.starts_with("--"));
    let has = |flag| flags.iter().any(|given| given == flag);
    let (layers, input) = load(has("--fixed"))?;
    let options = CompareOptions::new().strict(true).isolate(has("--isolate")).weights(&layers);
    println!("{}", check(REFERENCE, options, || forward(&layers, &input))?);
    if let Some(path) = paths.first() {
        let (_output, activations) = record(|| forward(&layers, &input))?;
        activations.save(path, ())?;
    }
    Ok(())
}

#[test]
fn only_the_fixed_port_matches_pytorch() -> Result<()> {
    let run = |is_fixed| {
        let (layers, input) = load(is_fixed)?;
        check(REFERENCE, CompareOptions::new().strict(true), || forward(&layers, &input))
    };
    let report = run(true)?;
    assert!(report.passed(), "{report}");

    let report = run(false)?;
    let first = report.first_suspect().unwrap();
    assert_eq!((first.name(), first.cause().unwrap().kind()), ("0.rope", "rotary_pairing"));
    Ok(())
}
