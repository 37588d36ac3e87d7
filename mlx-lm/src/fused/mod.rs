//! Decoding with kernels of our own. [`batch`] takes several rows on CUDA, [`cpu`] one row on the
//! CPU, and the rest one row on CUDA.
//!
//! A step on a GPU is bound by how many operations the host has to schedule and by how fast the
//! weights are read, so for one row each matrix product takes in the small operations around it.

#![allow(unsafe_code)]

mod attention;
mod batch;
mod cpu;
mod heads;
mod layout;
mod past;
mod pointwise;
mod products;
#[cfg(test)]
mod tests;

use std::any::Any;

use mlx_rs::nn::{Activation, Linear, RmsNorm};
use mlx_rs::{Array, Result};

use self::attention::Attention;
pub(crate) use self::batch::FusedBatch;
use self::cpu::CpuPlan;
use self::heads::Settings;
use self::past::{Past, extend};
use self::products::{Matrix, Product, Recipe};
use crate::cache::kernel::Kernels;
use crate::cache::{Cache, FixedPass};
use crate::cuda::{Float, is_enabled};
use crate::layers::{self, DenseBlock, Mlp, Norm, Transformer};
use crate::model::Model;

/// The fused step of one model, which is planned when it is first of use.
pub(crate) struct FusedStep<'a> {
    model: &'a Model,
    /// The inner `None` is for a model or device that the kernels do not serve.
    plan: Option<Option<Plan>>,
    batch: Option<Option<FusedBatch<'a>>>,
    kernels: Kernels,
}

/// The step of one row.
enum Plan {
    Cuda(CudaPlan),
    Cpu(CpuPlan),
}

struct CudaPlan {
    /// For each layer: query, key and value; attention output; gate and up; down. Then the head.
    products: Vec<Product>,
    attention: Vec<Attention>,
}

impl<'a> FusedStep<'a> {
    pub(crate) fn new(model: &'a Model) -> Self {
        Self { model, plan: None, batch: None, kernels: Kernels::default() }
    }

    /// What [`Model::next_logits`] gives, or `None` if that has to take this step.
    ///
    /// A cache of several rows is changed in place, so it must have no clones, and the logits must
    /// be started before the next step.
    pub(crate) fn next_logits(
        &mut self,
        tokens: &Array,
        cache: &mut Cache,
    ) -> Result<Option<Array>> {
        match tokens.shape() {
            _ if cache.is_empty() || cache.is_wide => Ok(None),
            [1, 1] => self.for_one_row(tokens, cache),
            [_, 1] => self.for_several_rows(tokens, cache),
            _ => Ok(None),
        }
    }

    fn for_several_rows(&mut self, tokens: &Array, cache: &mut Cache) -> Result<Option<Array>> {
        if self.batch.is_none() {
            self.batch = Some(FusedBatch::new(self.model)?);
        }
        let Some(Some(batch)) = &self.batch else { return Ok(None) };
        let pass = FixedPass::new(cache, &mut self.kernels)?;
        // SAFETY: Only `generate_batch` gets here. It never clones its cache or lets it out, and
        // starts each step before the next.
        let hidden = unsafe { batch.hidden(&tokens.squeeze(1)?, pass) }?;
        cache.len += 1;
        self.model.head(&hidden).map(Some)
    }

    fn for_one_row(&mut self, tokens: &Array, cache: &mut Cache) -> Result<Option<Array>> {
        if self.plan.is_none() {
            self.plan = Some(match is_enabled() {
                true => CudaPlan::new(self.model)?.map(Plan::Cuda),
                false => CpuPlan::new(self.model)?.map(Plan::Cpu),
            });
        }
        let token = tokens.reshape([1])?;
        let logits = match &self.plan {
            Some(Some(Plan::Cuda(plan))) => plan.logits(self.model, &token, cache)?,
            Some(Some(Plan::Cpu(plan))) => {
                self.model.head(&plan.hidden(self.model, &token, cache)?)?
            }
            _ => return Ok(None),
        };
        cache.len += 1;
        Ok(Some(logits))
    }
}

impl CudaPlan {
    fn new(model: &Model) -> Result<Option<Self>> {
        let Some((float, Steps { products, attention: layers })) =
            Float::of(model.dtype()).zip(steps(model))
        else {
            return Ok(None);
        };
        let mut attention = Vec::new();
        for settings in layers {
            let Some(next) = Attention::new(float, settings, attention.last())? else {
                return Ok(None);
            };
            attention.push(next);
        }
        Ok(Product::compile(float, &products)?.map(|products| Self { products, attention }))
    }

    fn logits(&self, model: &Model, token: &Array, cache: &mut Cache) -> Result<Array> {
        let (layers, head) = self.products.as_chunks();
        let mut x = model.decoder.embed(token)?;
        let slots = cache.slots.iter_mut().zip(&*model.memory);
        for (([qkv, output, gated, down], attention), (slot, memory)) in
            layers.iter().zip(&self.attention).zip(slots)
        {
            let heads = qkv.apply(&x, None)?;
            // SAFETY: A cache's arrays are whole results of operations and of this kernel, never views.
            let attend = |past: &Past| unsafe { attention.apply(&heads, past) };
            x = output.apply(&extend(slot, *memory, cache.len, attend)?, Some(&x))?;
            x = down.apply(&gated.apply(&x, None)?, Some(&x))?;
        }
        head[0].apply(&x, None)
    }
}

/// What a [`Plan`] computes, in its order.
struct Steps<'a> {
    products: Vec<Recipe<'a>>,
    attention: Vec<Settings<'a>>,
}

/// `None` if the model has a part that the kernels lack.
///
/// These functions name every field of every struct, so that a new one cannot be passed over.
fn steps(model: &Model) -> Option<Steps<'_>> {
    let decoder: &dyn Any = &*model.decoder;
    let Transformer {
        embed_tokens,
        layers,
        norm,
        lm_head,
        embedding_scale: None,
        logit_softcap: None,
    } = decoder.downcast_ref::<Transformer<DenseBlock>>()?
    else {
        return None;
    };
    let mut steps = Steps { products: Vec::new(), attention: Vec::new() };
    for block in layers {
        let (products, attention) = block_steps(block)?;
        steps.products.extend(products);
        steps.attention.push(attention);
    }
    let head = match lm_head {
        Some(head) => Matrix::of(head)?,
        None => Matrix::of_embedding(embed_tokens)?,
    };
    steps.products.push(Recipe::Normed(plain(norm)?, vec![head]));
    Some(steps)
}

fn block_steps(block: &DenseBlock) -> Option<([Recipe<'_>; 4], Settings<'_>)> {
    let DenseBlock {
        input_layernorm,
        self_attn:
            layers::Attention {
                q_proj,
                k_proj,
                v_proj,
                o_proj,
                q_norm,
                k_norm,
                rope: Some(rope),
                head_dim,
                scale,
                softcap: None,
                // The model's `Memory` has it.
                window: _,
            },
        post_attention_layernorm,
        mlp: Mlp { gate_proj, up_proj, down_proj, activation: Activation::Silu },
        sandwich: None,
    } = block
    else {
        return None;
    };
    let heads = |projection: &Linear| Some(projection.weight().shape().first()? / head_dim);
    let [query_norm, key_norm] =
        [q_norm, k_norm].map(|norm| norm.as_ref().map_or(Some(None), |norm| plain(norm).map(Some)));
    let attention = Settings {
        heads: heads(q_proj)?,
        kv_heads: heads(k_proj)?,
        head_dim: *head_dim,
        scale: *scale,
        rope,
        query_norm: query_norm?,
        key_norm: key_norm?,
    };
    let qkv = vec![Matrix::of(q_proj)?, Matrix::of(k_proj)?, Matrix::of(v_proj)?];
    let products = [
        Recipe::Normed(plain(input_layernorm)?, qkv),
        Recipe::Residual(Matrix::of(o_proj)?),
        Recipe::Swiglu(
            plain(post_attention_layernorm)?,
            [Matrix::of(gate_proj)?, Matrix::of(up_proj)?],
        ),
        Recipe::Residual(Matrix::of(down_proj)?),
    ];
    Some((products, attention))
}

fn plain(norm: &Norm) -> Option<&RmsNorm> {
    let Norm { rms, is_zero_centered } = norm;
    (!is_zero_centered).then_some(rms)
}
