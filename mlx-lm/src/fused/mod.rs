//! Passes with kernels of our own: any pass on CUDA, and one row's step on the CPU.

#![allow(unsafe_code)]

mod cpu;
mod cuda;
mod past;
#[cfg(test)]
mod tests;

use mlx_rs::{Array, Result, compare};

use self::cpu::CpuPlan;
pub(crate) use self::cuda::CudaPlan;
use crate::cache::Cache;
use crate::decoder::Purpose;
use crate::model::Model;

/// Reads tokens into a [`Cache`], with the fused kernels wherever they serve the model.
pub(crate) struct FusedStep<'a> {
    model: &'a Model,
    /// Each is planned when it is first of use, on the device that is current then.
    cuda: Option<Option<CudaPlan<'a>>>,
    cpu: Option<Option<CpuPlan>>,
}

impl<'a> FusedStep<'a> {
    pub(crate) fn new(model: &'a Model) -> Self {
        Self { model, cuda: None, cpu: None }
    }

    /// The plan for passes on CUDA, if the kernels serve this model and device.
    pub(crate) fn cuda(&mut self) -> Option<&CudaPlan<'a>> {
        self.cuda.get_or_insert_with(|| CudaPlan::new(self.model)).as_ref()
    }

    /// What [`Model::next_logits`] gives, and whether the fused kernels compute it.
    pub(crate) fn next_logits(
        &mut self,
        tokens: &Array,
        cache: &mut Cache,
    ) -> Result<(Array, bool)> {
        let fused = match self.on_cuda(tokens, cache, true)? {
            None => self.on_cpu(tokens, cache)?,
            logits => logits,
        };
        match fused {
            Some(logits) => Ok((logits, true)),
            None => Ok((self.model.next_logits(tokens, cache)?, false)),
        }
    }

    /// Computes what `tokens` add to the cache, and so not the last block's output.
    pub(crate) fn read(&mut self, tokens: &Array, cache: &mut Cache) -> Result<()> {
        if self.on_cuda(tokens, cache, false)?.is_none() {
            self.model.hidden(tokens, Some(cache), Purpose::Generation)?;
        }
        cache.eval()
    }

    fn on_cuda(&mut self, tokens: &Array, cache: &mut Cache, picks: bool) -> Result<Option<Array>> {
        let (model, [rows, count]) = (self.model, tokens.dims()?);
        // A fused pass has no taps.
        let can_fuse = !cache.is_wide && !compare::is_recording();
        let Some(plan) = self.cuda().filter(|plan| plan.takes(tokens.size()) && can_fuse) else {
            return Ok(None);
        };
        model.open(cache, rows)?;
        let lasts = (1..=rows).map(|row| (row * count - 1) as u32).filter(|_| picks);
        let passed = cache.in_place(count, plan.heads(), model.dtype()).and_then(|buffers| {
            // SAFETY: No other array shares the buffers, and the cache's next use waits for `done`.
            unsafe { plan.pass(tokens, &Vec::from_iter(lasts), buffers) }
        });
        let (logits, done) = passed.inspect_err(|_| cache.clear())?;
        cache.finish_in_place(count, done);
        Ok(Some(logits))
    }

    fn on_cpu(&mut self, tokens: &Array, cache: &mut Cache) -> Result<Option<Array>> {
        if tokens.shape() != [1, 1] || cache.is_empty() || cache.is_wide {
            return Ok(None);
        }
        if self.cpu.is_none() {
            self.cpu = Some(CpuPlan::new(self.model)?);
        }
        let Some(Some(plan)) = &self.cpu else { return Ok(None) };
        cache.leave_in_place()?;
        let hidden = plan.hidden(self.model, &tokens.reshape([1])?, cache)?;
        cache.len += 1;
        self.model.head(&hidden).map(Some)
    }
}
