//! Says which of ImageNet's classes a PNG or JPEG image shows, with timm's ResNet-18.
//!
//! ```sh
//! cargo run --release --example classify -- photo.jpg
//! ```

mod resnet;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Parser;
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageReader};
use mlx_lm::fetch_file;
use mlx_rs::io;
use mlx_rs::nn::{ConvLayout, LoadOptions, Mode};
use mlx_rs::prelude::*;
use resnet::ResNet;
use serde::Deserialize;

const MODEL: &str = "timm/resnet18.a1_in1k";
/// timm's repository does not name the classes. This one's configuration does.
const LABELS: &str = "microsoft/resnet-50";

// The model's own preprocessing, from its `config.json`.
const SIZE: u32 = 224;
const CROP: f64 = 0.95;
const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];

/// Says which of ImageNet's classes an image shows.
#[derive(Parser)]
struct Arguments {
    /// A PNG or JPEG file
    #[arg(default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/examples/clock.png"))]
    image: PathBuf,
}

#[derive(Deserialize)]
struct Labels {
    id2label: BTreeMap<usize, String>,
}

pub struct Classifier {
    pub model: ResNet,
    labels: Vec<String>,
}

impl Classifier {
    pub fn download() -> anyhow::Result<Self> {
        let labels = fs::read(fetch_file(LABELS, "config.json", |_| {})?)?;
        let labels =
            Vec::from_iter(serde_json::from_slice::<Labels>(&labels)?.id2label.into_values());

        let mut model = ResNet::new(labels.len().try_into()?)?;
        let weights = io::load_weights(fetch_file(MODEL, "model.safetensors", |_| {})?, ())?;
        let options = LoadOptions::new().conv_layout(ConvLayout::PyTorch);
        nn::load(&mut model, weights, options.ignore("num_batches_tracked"))?;
        nn::set_mode(&mut model, Mode::Eval);
        Ok(Self { model, labels })
    }

    /// Every label with its probability, the likeliest first.
    pub fn classify(&self, input: &Array) -> Result<Vec<(f32, &str)>> {
        let probabilities = self.model.forward(input)?.softmax(-1)?.to_vec::<f32>()?;
        let mut ranked =
            Vec::from_iter(probabilities.into_iter().zip(self.labels.iter().map(String::as_str)));
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        Ok(ranked)
    }
}

/// The middle of the picture, upright, as the model takes it: `[1, 224, 224, 3]`.
pub fn read_image(path: &Path) -> anyhow::Result<Array> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);

    let side = (f64::from(image.width().min(image.height())) * CROP).ceil() as u32;
    let middle =
        image.crop_imm((image.width() - side) / 2, (image.height() - side) / 2, side, side);
    let pixels = middle.resize_exact(SIZE, SIZE, FilterType::CatmullRom).into_rgb8();
    let pixels = Array::from_slice(&pixels, [1, SIZE as i32, SIZE as i32, 3])?;
    Ok((((pixels / 255.0)? - Array::from_slice(&MEAN, 3))? / Array::from_slice(&DEVIATION, 3))?)
}

fn main() -> anyhow::Result<()> {
    let Arguments { image } = Arguments::parse();
    let input = read_image(&image).with_context(|| image.display().to_string())?;
    for (probability, label) in Classifier::download()?.classify(&input)?.into_iter().take(5) {
        println!("{:5.1}%  {label:?}", 100.0 * probability);
    }
    Ok(())
}
