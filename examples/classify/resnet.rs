//! ResNet-18, with the names that timm gives its weights.

use mlx_rs::compare::tapped;
use mlx_rs::nn::{BatchNorm, Conv2d, ConvOptions, Linear, MaxPool2d, Module, PoolOptions, relu};
use mlx_rs::prelude::*;

#[derive(Clone, Tree)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm,
    pub maxpool: MaxPool2d,
    layer1: [Block; 2],
    layer2: [Block; 2],
    layer3: [Block; 2],
    layer4: [Block; 2],
    fc: Linear,
}

impl ResNet {
    pub fn new(classes: i32) -> Result<Self> {
        let stage = |inputs, outputs, stride| -> Result<_> {
            Ok([Block::new(inputs, outputs, stride)?, Block::new(outputs, outputs, 1)?])
        };
        Ok(Self {
            conv1: conv(3, 64, 7, 2)?,
            bn1: BatchNorm::new(64, ())?,
            maxpool: MaxPool2d::new(3, PoolOptions::new().stride(2).padding(1))?,
            layer1: stage(64, 64, 1)?,
            layer2: stage(64, 128, 2)?,
            layer3: stage(128, 256, 2)?,
            layer4: stage(256, 512, 2)?,
            fc: Linear::new(512, classes, ())?,
        })
    }

    /// Maps `[batch, height, width, 3]` to the logits of each class.
    pub fn forward(&self, images: &Array) -> Result<Array> {
        let stem = relu(&self.bn1.forward(&self.conv1.forward(images)?)?)?;
        let mut x = tapped("block.0", self.maxpool.forward(&stem)?);
        let blocks = [&self.layer1, &self.layer2, &self.layer3, &self.layer4].into_iter().flatten();
        for (number, block) in (1..).zip(blocks) {
            x = tapped(format_args!("block.{number}"), block.forward(&x)?);
        }
        self.fc.forward(&x.mean([1, 2])?)
    }
}

#[derive(Clone, Tree)]
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm,
    conv2: Conv2d,
    bn2: BatchNorm,
    downsample: Option<(Conv2d, BatchNorm)>,
}

impl Block {
    fn new(inputs: i32, outputs: i32, stride: i32) -> Result<Self> {
        let norm = || BatchNorm::new(outputs, ());
        Ok(Self {
            conv1: conv(inputs, outputs, 3, stride)?,
            bn1: norm()?,
            conv2: conv(outputs, outputs, 3, 1)?,
            bn2: norm()?,
            downsample: if stride > 1 {
                Some((conv(inputs, outputs, 1, stride)?, norm()?))
            } else {
                None
            },
        })
    }

    fn forward(&self, x: &Array) -> Result<Array> {
        let y = relu(&self.bn1.forward(&self.conv1.forward(x)?)?)?;
        let y = self.bn2.forward(&self.conv2.forward(&y)?)?;
        relu(&(y + self.downsample.forward(x))?)
    }
}

fn conv(inputs: i32, outputs: i32, size: i32, stride: i32) -> Result<Conv2d> {
    Conv2d::new(
        inputs,
        outputs,
        size,
        ConvOptions::new().stride(stride).padding(size / 2).bias(false),
    )
}
