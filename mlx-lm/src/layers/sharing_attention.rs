//! Gemma 4's attention, in which a layer may use its keys as values, or an earlier layer's of both.

use mlx_rs::fast;
use mlx_rs::nn::{Linear, Rope};
use mlx_rs::prelude::*;

use super::{Norm, Settings, linear, merge_heads, split_heads};
use crate::cache::Memory;
use crate::config::RopeConfig;
use crate::decoder::Pass;

/// What the layers of one type, sliding or full, have in common.
pub(crate) struct Heads {
    pub head_dim: i32,
    pub kv_heads: i32,
    pub keys_are_values: bool,
    pub rope: RopeConfig,
}

#[derive(Clone, Debug, Tree)]
pub(crate) struct SharingAttention {
    q_proj: Linear,
    q_norm: Norm,
    /// Absent if `memory` is another layer's.
    #[tree(flatten)]
    own: Option<KeysAndValues>,
    o_proj: Linear,
    rope: Rope,
    head_dim: i32,
    scale: f32,
    #[tree(skip)]
    pub memory: Memory,
}

#[derive(Clone, Debug, Tree)]
struct KeysAndValues {
    k_proj: Linear,
    k_norm: Norm,
    /// Without it, the values start from the output of `k_proj`.
    v_proj: Option<Linear>,
}

impl SharingAttention {
    pub fn new(settings: &Settings, heads: &Heads, memory: Memory) -> Result<Self> {
        let Heads { head_dim, kv_heads, keys_are_values, ref rope } = *heads;
        let project = |count| linear(settings.hidden_size, count * head_dim, settings.qkv_bias);
        let own = || {
            Ok::<_, Error>(KeysAndValues {
                k_proj: project(kv_heads)?,
                k_norm: settings.norm(head_dim)?,
                v_proj: (!keys_are_values).then(|| project(kv_heads)).transpose()?,
            })
        };
        Ok(Self {
            q_proj: project(settings.heads)?,
            q_norm: settings.norm(head_dim)?,
            own: (!matches!(memory, Memory::Shared(_))).then(own).transpose()?,
            o_proj: linear(settings.heads * head_dim, settings.hidden_size, settings.output_bias)?,
            rope: rope.layer(settings.interleaved_rope)?,
            head_dim,
            // The norms' gains take the place of a division by the root of the head's size.
            scale: rope.magnitude.powi(2) as f32,
            memory,
        })
    }

    pub fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let heads = |layer: &Linear| split_heads(&layer.forward(x)?, self.head_dim);
        let rotate = |heads: Array| pass.rotate(&self.rope, &heads.swapaxes(1, 2)?);
        let queries = rotate(self.q_norm.forward(&heads(&self.q_proj)?)?)?;
        let attended = match &self.own {
            Some(KeysAndValues { k_proj, k_norm, v_proj }) => {
                let keys = heads(k_proj)?;
                let values = v_proj.as_ref().map_or_else(|| Ok(keys.clone()), heads)?;
                let values = fast::rms_norm(&values, None, k_norm.rms.eps())?.swapaxes(1, 2)?;
                let keys = rotate(k_norm.forward(&keys)?)?;
                pass.attend(&queries, keys, values, self.scale, ())?
            }
            None => pass.attend_shared(&queries, self.scale, ())?,
        };
        self.o_proj.forward(&merge_heads(&attended)?)
    }
}
