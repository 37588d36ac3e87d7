//! The gated feed-forward layer.

use std::sync::LazyLock;

use mlx_rs::nn::{Activation, Linear};
use mlx_rs::prelude::*;
use mlx_rs::transforms::Compiled;

use super::{Settings, linear};
use crate::decoder::Pass;

type Gating = (Activation, Array, Array);

/// [`gated`] as one kernel.
#[allow(unsafe_code)]
// SAFETY: Its one caller gives it an element-wise activation, and two arrays of one shape.
static GATED: LazyLock<Compiled<'static, Gating, Array>> =
    LazyLock::new(|| unsafe { compile(gated).shapeless() });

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
        self.down_proj.forward(&gated(&(self.activation, gate, up))?)
    }

    /// The input of `down_proj`.
    pub fn expand(&self, x: &Array, pass: &Pass<'_>) -> Result<Array> {
        let (gate, up) = match pass.factor(&[&self.gate_proj, &self.up_proj]) {
            Some(joint) => {
                let parts = joint.apply(x)?.split_at([self.gate_proj.weight().shape()[0]], -1)?;
                (parts[0].clone(), parts[1].clone())
            }
            None => (self.gate_proj.forward(x)?, self.up_proj.forward(x)?),
        };
        let can_fuse = pass.takes_shortcuts()
            && matches!(self.activation, Activation::Silu | Activation::GeluApprox)
            && gate.shape() == up.shape();
        let gating = (self.activation, gate, up);
        if can_fuse { GATED.call(&gating) } else { gated(&gating) }
    }
}

fn gated((activation, gate, up): &Gating) -> Result<Array> {
    activation.forward(gate)? * up
}
