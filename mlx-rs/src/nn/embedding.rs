//! Lookup tables.

use super::Weight;
use super::lora::Adaptable;
use super::module::modules;
use super::support::check_sizes;
use crate::error::Result;
use crate::random::{self, NormalOptions};
use crate::{Array, Tree, compare, ffi, ops, probe};

/// A table of vectors, with the parameter `weight` of `[count, dims]`.
///
/// The same type serves when it is [quantized](super::quantize) or has an [adapter](super::lora).
#[derive(Clone, Debug, Tree)]
#[doc(alias = "QuantizedEmbedding", alias = "LoRAEmbedding")]
pub struct Embedding(Adaptable);

impl Embedding {
    /// A random table. It is lazy, and costs nothing if loading replaces it.
    pub fn new(count: i32, dims: i32) -> Result<Self> {
        check_sizes("Embedding", &[count, dims])?;
        let options = NormalOptions::new().scale(f64::from(dims).sqrt().recip());
        Self::from_weight(random::normal([count, dims], options)?)
    }

    /// The given table.
    pub fn from_weight(weight: impl Into<Weight>) -> Result<Self> {
        Adaptable::table(weight.into()).map(Self)
    }

    /// The table, without any adapter.
    pub fn weight(&self) -> &Weight {
        &self.0.weight
    }

    /// Whether the table alone determines the output, because there is no adapter.
    pub fn is_plain(&self) -> bool {
        self.0.adapter.is_none()
    }

    /// Maps integers `[...]` to their rows, `[..., dims]`.
    ///
    /// As with any array of indices, one that is out of range is clamped, because its value is not
    /// known yet. Inside [`record`](crate::compare::record) it is an error, as it is for
    /// [`forward_checked`](Self::forward_checked).
    pub fn forward(&self, ids: &Array) -> Result<Array> {
        if compare::is_recording() && !ffi::tracing::is_tracing() {
            return self.forward_checked(ids);
        }
        self.look_up(ids)
    }

    /// [`forward`](Self::forward), but an index that is out of range is an error.
    ///
    /// It evaluates `ids`, so they cannot be the input of a compiled function.
    ///
    /// ```
    /// use mlx_rs::{Array, nn};
    ///
    /// let positions = nn::Embedding::new(1024, 8)?;
    /// let error = positions.forward_checked(&Array::from_slice(&[5, 1030], 2)?).unwrap_err();
    /// assert!(error.to_string().starts_with("Embedding of 1024 rows: index 1030 is out of range"));
    /// # Ok::<(), mlx_rs::Error>(())
    /// ```
    pub fn forward_checked(&self, ids: &Array) -> Result<Array> {
        let count = self.weight().shape().first().copied().unwrap_or(0);
        ops::check_indices(ids, count)
            .map_err(|error| error.context(format_args!("Embedding of {count} rows")))?;
        self.look_up(ids)
    }

    fn look_up(&self, ids: &Array) -> Result<Array> {
        let ids = probe::rows(ids);
        self.0.adapt_rows(&ids, self.weight().rows(&ids)?)
    }

    /// Maps `[..., dims]` to a score for each row, `[..., count]`: the head of a model whose input
    /// and output embeddings are tied.
    pub fn as_linear(&self, x: &Array) -> Result<Array> {
        self.0.adapt_product(x, self.weight().project(x)?)
    }
}

modules!(Embedding);
