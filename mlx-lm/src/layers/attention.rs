//! Grouped-query attention with rotary positions.

use mlx_rs::nn::{AttentionOptions, Linear, Rope};
use mlx_rs::prelude::*;

use super::{Norm, Settings, linear};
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
        self.o_proj.forward(&self.mix(x, pass)?)
    }

    /// The input of `o_proj`. `x` has its tokens along one axis or two, and so has the result.
    pub fn mix(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let options = AttentionOptions::new();
        let Some(joint) = pass.factor(&[&self.q_proj, &self.k_proj, &self.v_proj]) else {
            let queries = self.rotated(&self.q_proj.forward(x)?, self.q_norm.as_ref(), pass)?;
            return self.attend(&queries, x, options, pass);
        };
        let (queries, keys, values) = self.part(&joint.apply(x)?, pass)?;
        self.attend_to(&queries, (keys, values), x, options, pass)
    }

    /// The heads of the queries, keys and values, from the three projections end to end.
    fn part(&self, all: &Array, pass: &Pass<'_>) -> Result<(Array, Array, Array)> {
        let first_key = self.q_proj.weight().shape()[0];
        let first_value = first_key + self.k_proj.weight().shape()[0];
        if self.q_norm.is_some() || self.k_norm.is_some() {
            let parts = all.split_at([first_key, first_value], -1)?;
            return Ok((
                self.rotated(&parts[0], self.q_norm.as_ref(), pass)?,
                self.rotated(&parts[1], self.k_norm.as_ref(), pass)?,
                self.heads(&parts[2], None, pass)?,
            ));
        }
        let (all, first_value) = (self.heads(all, None, pass)?, first_value / self.head_dim);
        let rotated = self.rotate(all.get((.., ..first_value))?, pass)?;
        let parts = rotated.split_at([first_key / self.head_dim], 1)?;
        Ok((parts[0].clone(), parts[1].clone(), all.get((.., first_value..))?))
    }

    /// Splits projected queries or keys into heads, `[rows, heads, count, head_dim]`, with their
    /// norm and rotation.
    pub fn rotated(
        &self,
        projected: &Array,
        norm: Option<&Norm>,
        pass: &Pass<'_>,
    ) -> Result<Array> {
        self.rotate(self.heads(projected, norm, pass)?, pass)
    }

    fn heads(&self, projected: &Array, norm: Option<&Norm>, pass: &Pass<'_>) -> Result<Array> {
        let normed = |heads: Array| norm.map_or(Ok(heads.clone()), |norm| norm.forward(&heads));
        match pass.tokens().dims()? {
            [rows, 1] => normed(projected.reshape([rows, -1, 1, self.head_dim])?),
            [rows, count] => {
                normed(projected.reshape([rows, count, -1, self.head_dim])?)?.swapaxes(1, 2)
            }
        }
    }

    fn rotate(&self, heads: Array, pass: &Pass<'_>) -> Result<Array> {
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
        options: AttentionOptions<'_>,
        pass: &mut Pass<'_>,
    ) -> Result<Array> {
        let keys = self.rotated(&self.k_proj.forward(x)?, self.k_norm.as_ref(), pass)?;
        let values = self.heads(&self.v_proj.forward(x)?, None, pass)?;
        self.attend_to(queries, (keys, values), x, options, pass)
    }

    /// The result has the leading axes of `x`.
    fn attend_to(
        &self,
        queries: &Array,
        (keys, values): (Array, Array),
        x: &Array,
        mut options: AttentionOptions<'_>,
        pass: &mut Pass<'_>,
    ) -> Result<Array> {
        if let Some(cap) = self.softcap {
            options = options.softcap(cap);
        }
        let mut heads = pass.attend(queries, keys, values, self.scale, options)?;
        if heads.dim(2)? > 1 {
            heads = heads.swapaxes(1, 2)?;
        }
        heads.reshape([&x.shape()[..x.ndim() - 1], &[-1]].concat())
    }
}
