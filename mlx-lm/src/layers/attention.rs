//! Grouped-query attention with rotary positions.

use mlx_rs::nn::{AttentionOptions, Linear, Rope};
use mlx_rs::prelude::*;

use super::{Norm, Settings, linear, merge_heads, split_heads};
use crate::cache::Memory;
use crate::decoder::Pass;
use crate::error::ensure;

#[derive(Clone, Debug, Tree)]
pub(crate) struct Attention {
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    pub o_proj: Linear,
    pub q_norm: Option<Norm>,
    pub k_norm: Option<Norm>,
    /// A layer without one knows positions only through its mask.
    pub rope: Option<Rope>,
    pub head_dim: i32,
    pub scale: f32,
    pub softcap: Option<f32>,
    pub window: Option<i32>,
}

impl Attention {
    pub fn new(settings: &Settings, layer: usize) -> Result<Self> {
        let Settings { hidden_size, heads, kv_heads, head_dim, qkv_bias, .. } = *settings;
        let norm = || settings.has_head_norms.then(|| settings.norm(head_dim)).transpose();
        let rope = settings.rope_of(layer);
        // Scaling the scores once stands in for scaling every query and key, if all of each turns.
        ensure!(
            rope.magnitude == 1.0 || rope.dims() == head_dim,
            Unsupported,
            "RoPE that scales only part of a head is not supported"
        );
        Ok(Self {
            q_proj: linear(hidden_size, heads * head_dim, qkv_bias)?,
            k_proj: linear(hidden_size, kv_heads * head_dim, qkv_bias)?,
            v_proj: linear(hidden_size, kv_heads * head_dim, qkv_bias)?,
            o_proj: linear(heads * head_dim, hidden_size, settings.output_bias)?,
            q_norm: norm()?,
            k_norm: norm()?,
            rope: Some(rope.layer(settings.interleaved_rope)?),
            head_dim,
            scale: (rope.magnitude.powi(2) / settings.query_pre_attn_scalar.sqrt()) as f32,
            softcap: settings.attention_softcap.map(|cap| cap as f32),
            window: settings.window_of(layer),
        })
    }

    pub fn memory(&self) -> Memory {
        self.window.map_or(Memory::Attention, Memory::Window)
    }

    pub fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let queries = self.rotated(&self.q_proj.forward(x)?, self.q_norm.as_ref(), pass)?;
        self.o_proj.forward(&self.attend(&queries, x, AttentionOptions::new(), pass)?)
    }

    /// Splits projected queries or keys into heads, `[rows, heads, count, head_dim]`, with their
    /// norm and rotation.
    pub fn rotated(
        &self,
        projected: &Array,
        norm: Option<&Norm>,
        pass: &Pass<'_>,
    ) -> Result<Array> {
        let mut heads = split_heads(projected, self.head_dim)?;
        if let Some(norm) = norm {
            heads = norm.forward(&heads)?;
        }
        let heads = heads.swapaxes(1, 2)?;
        match &self.rope {
            Some(rope) => pass.rotate(rope, &heads),
            None => Ok(heads),
        }
    }

    /// Attends from `queries` to the keys and values of `x`. The result is the input of `o_proj`.
    pub fn attend(
        &self,
        queries: &Array,
        x: &Array,
        mut options: AttentionOptions<'_>,
        pass: &mut Pass<'_>,
    ) -> Result<Array> {
        let keys = self.rotated(&self.k_proj.forward(x)?, self.k_norm.as_ref(), pass)?;
        let values = split_heads(&self.v_proj.forward(x)?, self.head_dim)?.swapaxes(1, 2)?;
        if let Some(cap) = self.softcap {
            options = options.softcap(cap);
        }
        merge_heads(&pass.attend(queries, keys, values, self.scale, options)?)
    }
}
