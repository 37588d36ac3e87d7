//! The gated feed-forward layer.

use mlx_rs::nn::{Activation, Linear};
use mlx_rs::prelude::*;

use super::{Settings, linear};

#[derive(Clone, Debug, Tree)]
pub(crate) struct Mlp {
    pub gate_proj: Linear,
    pub up_proj: Linear,
    pub down_proj: Linear,
    pub activation: Activation,
}

impl Mlp {
    /// One that is `width` wide inside.
    pub fn new(settings: &Settings, width: i32) -> Result<Self> {
        let Settings { hidden_size, mlp_bias, activation, .. } = *settings;
        Ok(Self {
            gate_proj: linear(hidden_size, width, mlp_bias)?,
            up_proj: linear(hidden_size, width, mlp_bias)?,
            down_proj: linear(width, hidden_size, mlp_bias)?,
            activation,
        })
    }

    pub fn forward(&self, x: &Array) -> Result<Array> {
        let (gate, up) = (self.gate_proj.forward(x)?, self.up_proj.forward(x)?);
        self.down_proj.forward(&(self.activation.forward(&gate)? * up)?)
    }
}
