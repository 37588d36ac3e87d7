//! A decoder with its settings, as everything else uses it.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use mlx_rs::compare::tapped;
use mlx_rs::nn::Linear;
use mlx_rs::prelude::*;
use mlx_rs::tree::{self, Visitor, VisitorMut};

use crate::cache::{Cache, Memory};
use crate::config::Config;
use crate::decoder::{Decoder, Factors, Pass, Purpose, identity};
use crate::error::{ensure, error};
use crate::files::Object;
use crate::layers::{Attention, DenseBlock, join};
use crate::models::{self, Architecture, Built};

/// How many tokens at a time a model reads again when a text passes its length threshold.
const REREAD_CHUNK: i32 = 1024;

/// A causal language model.
///
/// Generation borrows it immutably, so one model in an `Arc` serves any number of threads. As a
/// [`Tree`], its paths are the names of a Hugging Face checkpoint, or of mlx-lm's where that stacks
/// experts.
pub struct Model {
    pub(crate) decoder: Box<dyn Decoder>,
    pub(crate) config: Arc<Config>,
    pub(crate) memory: Arc<[Memory]>,
    pub(crate) for_mlx_lm: Arc<Object>,
    pub(crate) warnings: Vec<String>,
    /// The decoder's projections, joined where they can be, for the passes that take shortcuts.
    pub(crate) factors: Option<Arc<Factors>>,
    length_threshold: Option<i32>,
    dtype: Dtype,
    /// It changes whenever the weights may have.
    weights_version: u64,
}

impl Model {
    /// A model with placeholders for weights.
    pub(crate) fn new(mut config: Config, built: Built) -> Result<Self> {
        let Built { decoder, context_length, for_mlx_lm, length_threshold } = built;
        config.context_length = context_length;
        let memory = decoder.memory();
        check_memory(&memory, config.layer_count())?;
        Ok(Self {
            decoder,
            config: Arc::new(config),
            memory: memory.into(),
            for_mlx_lm: Arc::new(for_mlx_lm),
            warnings: Vec::new(),
            factors: None,
            length_threshold,
            dtype: Dtype::Float32,
            weights_version: new_version(),
        })
    }

    /// The architecture and sizes.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The type that the model computes in.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// What was wrong with the files but did not stop the loading, such as a stale index.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// An empty cache for this model and its clones.
    pub fn new_cache(&self) -> Cache {
        Cache::new(&self.config)
    }

    /// Lets a pass take one product where its blocks have two or three, and other shortcuts.
    pub(crate) fn join_projections(&mut self) -> Result<()> {
        let factors = Arc::make_mut(self.factors.get_or_insert_default());
        let mut add = |group: &mut [&mut Linear]| {
            if let Some(whole) = join(group)? {
                factors.insert(&Vec::from_iter(group.iter().map(|layer| &**layer)), &whole)?;
            }
            // No later array has the sizes of those that were freed.
            mlx_rs::memory::clear_cache()
        };
        tree::for_each_node_mut(&mut *self.decoder, |_, it: &mut Attention| {
            add(&mut [&mut it.q_proj, &mut it.k_proj, &mut it.v_proj])
        })?;
        tree::for_each_node_mut(&mut *self.decoder, |_, DenseBlock { mlp, .. }| {
            add(&mut [&mut mlp.gate_proj, &mut mlp.up_proj])
        })?;
        tree::for_each_node_mut(&mut *self.decoder, |_, DenseBlock { self_attn, mlp, .. }| {
            let mut outputs = [&self_attn.o_proj, &mlp.down_proj].into_iter();
            outputs
                .try_for_each(|it| if it.is_plain() { factors.insert(&[it], it) } else { Ok(()) })
        })
    }

    /// Makes earlier caches another model's, after a change to the weights.
    pub(crate) fn disown_caches(&mut self) {
        self.config = Arc::new(Config::clone(&self.config));
    }

    /// The logits `[rows, count, vocabulary]` after each of `tokens`, which is `[rows, count]`.
    ///
    /// The tokens follow whatever is in `cache`, and are added to it. They are read on the host to
    /// be checked, so they cannot be the input of a compiled function.
    ///
    /// It [taps](mlx_rs::compare::tapped) `model.embed_tokens`, `model.layers.N` and `model.norm`.
    pub fn forward(&self, tokens: &Array, mut cache: Option<&mut Cache>) -> Result<Array> {
        let ([rows, count], dtype) = (tokens.dims()?, tokens.dtype());
        ensure!(dtype.is_integer(), InvalidArgument, "tokens must be integers, not {dtype}");
        let ids = tokens.astype(Dtype::Int64)?.to_vec::<i64>()?;
        self.check_ids(&ids)?;
        self.check_length(count as usize + cache.as_deref().map_or(0, Cache::len))?;
        if let Some(cache) = cache.as_deref_mut() {
            cache.check(&self.config, Some(rows))?;
            if rows == 1 && cache.tokens.len() == cache.len() {
                cache.tokens.extend(ids.iter().map(|&id| id as u32));
            }
        }
        let hidden = self.hidden(tokens, cache.as_deref_mut(), Purpose::Graph);
        // A failure leaves some layers ahead of the others.
        self.head(&hidden.inspect_err(|_| cache.into_iter().for_each(Cache::clear))?)
    }

    /// The logits `[rows, vocabulary]` after the last of `tokens`.
    pub(crate) fn next_logits(&self, tokens: &Array, cache: &mut Cache) -> Result<Array> {
        self.head(&self.hidden(tokens, Some(cache), Purpose::Generation)?.get((.., -1))?)
    }

    /// The output of the last block.
    pub(crate) fn hidden(
        &self,
        tokens: &Array,
        cache: Option<&mut Cache>,
        purpose: Purpose,
    ) -> Result<Array> {
        let Some(cache) = cache else { return self.run(tokens, None, purpose) };
        self.open(cache, tokens.dims::<2>()?[0])?;
        cache.leave_in_place()?;
        if self.length_threshold.is_some() {
            self.read_again_past_threshold(cache, tokens, purpose)?;
        }
        self.run(tokens, Some(cache), purpose)
    }

    /// Prepares a cache for a pass of so many rows.
    pub(crate) fn open(&self, cache: &mut Cache, rows: i32) -> Result<()> {
        if cache.is_empty() {
            (cache.rows, cache.weights_version) = (rows, self.weights_version);
        } else if cache.weights_version != self.weights_version {
            // No one state of the weights gives what it will hold.
            cache.weights_version = 0;
        }
        cache.make_slots(&self.memory)
    }

    /// Computes the cache anew if `tokens` take any row past the length threshold, and adds them to
    /// its history while some row has yet to pass it.
    fn read_again_past_threshold(
        &self,
        cache: &mut Cache,
        tokens: &Array,
        purpose: Purpose,
    ) -> Result<()> {
        let (len, before) = (cache.len, cache.text_len());
        let after = before.max(len + tokens.dim(1)?);
        let padding = if cache.padding.is_empty() { &[0] } else { &cache.padding[..] };
        let short_rows = |end: i32| padding.iter().filter(|&pad| !self.is_long(end - pad)).count();
        let (were_short, are_short) = (short_rows(before), short_rows(after));
        let history = cache.history.take();
        if let Some(history) = history.as_ref().filter(|_| are_short < were_short) {
            cache.restart();
            cache.final_len = after;
            for start in (0..len).step_by(REREAD_CHUNK as usize) {
                let chunk = history.get((.., start..len.min(start + REREAD_CHUNK)))?;
                self.run(&chunk, Some(cache), purpose)?;
                if purpose == Purpose::Generation {
                    cache.eval()?;
                }
            }
        }
        if are_short > 0 {
            let new = tokens.astype(Dtype::Uint32)?;
            let history = ops::concatenate(history.iter().chain([&new]), 1)?;
            // No logits depend on it, so its graph would otherwise grow with every step.
            async_eval(&history)?;
            cache.history = Some(history);
        }
        Ok(())
    }

    /// Whether a text of this length is past the threshold at which its encoding changes.
    pub(crate) fn is_long(&self, length: i32) -> bool {
        self.length_threshold.is_some_and(|threshold| length > threshold)
    }

    fn run(
        &self,
        tokens: &Array,
        mut cache: Option<&mut Cache>,
        purpose: Purpose,
    ) -> Result<Array> {
        let is_wide = cache.as_ref().is_some_and(|cache| cache.is_wide);
        let pass = Pass::new(tokens, &self.memory, cache.as_deref_mut(), purpose)?;
        let hidden = self.run_blocks(pass, is_wide)?;
        if let Some(cache) = cache {
            cache.len += tokens.dim(1)?;
        }
        Ok(hidden)
    }

    /// The output of the last block, in `f32` if it `is_wide`.
    pub(crate) fn run_blocks(&self, mut pass: Pass<'_>, is_wide: bool) -> Result<Array> {
        let dtype = if is_wide { Dtype::Float32 } else { self.dtype };
        pass.offer(self.factors.as_ref());
        let x = self.decoder.embed(pass.tokens())?.astype(dtype)?;
        let hidden = self.decoder.layers(tapped("model.embed_tokens", x), &mut pass)?;
        pass.finish().map(|()| hidden)
    }

    /// Leaves in `cache` the longest start of `prompt` that it can go on from.
    pub(crate) fn reuse(&self, cache: &mut Cache, prompt: &[u32]) -> Result<()> {
        let is_current = cache.weights_version == self.weights_version && cache.rows == 1;
        let shared = if is_current { cache.shared_with(prompt) } else { 0 };
        let is_same_side = self.is_long(prompt.len() as i32) == self.is_long(cache.text_len());
        cache.roll_back(if is_same_side { shared } else { 0 })
    }

    /// The logits, from the output of the last block.
    pub(crate) fn head(&self, hidden: &Array) -> Result<Array> {
        self.logits(&self.normalize(hidden)?)
    }

    /// The last norm of the output of the last block.
    pub(crate) fn normalize(&self, hidden: &Array) -> Result<Array> {
        Ok(tapped("model.norm", self.decoder.norm(hidden)?))
    }

    /// The logits, from the output of the last norm.
    pub(crate) fn logits(&self, x: &Array) -> Result<Array> {
        let (logits, size) = (self.decoder.head(x)?, self.config.vocab_size);
        let shape = logits.shape();
        let fits = shape.split_last().is_some_and(|(&last, _)| last == size);
        ensure!(fits, InvalidArgument, "the logits are {shape:?}, but the vocabulary is {size}");
        Ok(logits)
    }

    /// The error for logits that are NaN or infinite, even with activations in `f32`.
    pub(crate) fn not_finite(&self) -> Error {
        error!(Backend, "the model's logits are not finite; its weights or adapter may be damaged")
    }

    pub(crate) fn check_ids<T: Copy + Into<i64>>(&self, ids: &[T]) -> Result<()> {
        ensure!(!ids.is_empty(), InvalidArgument, "there are no tokens to read");
        let size = self.config.vocab_size;
        match ids.iter().map(|&id| id.into()).find(|id| !(0..size.into()).contains(id)) {
            Some(id) => {
                Err(error!(InvalidArgument, "token {id} is outside the vocabulary of {size}"))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn check_length(&self, count: usize) -> Result<()> {
        let most = self.config.context_length();
        ensure!(count <= most, InvalidArgument, "{count} tokens do not fit the context of {most}");
        Ok(())
    }
}

fn check_memory(memory: &[Memory], layers: usize) -> Result<()> {
    let count = memory.len();
    ensure!(count == layers, InvalidArgument, "the decoder has {count} blocks, not {layers}");
    for (block, &kind) in memory.iter().enumerate() {
        let is_valid = match kind {
            Memory::Window(window) => window > 0,
            Memory::Shared(source) => {
                source < block && matches!(memory[source], Memory::Attention | Memory::Window(_))
            }
            _ => true,
        };
        ensure!(is_valid, InvalidArgument, "block {block} cannot have Memory::{kind:?}");
    }
    Ok(())
}

fn new_version() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Tree for Model {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.node(self);
        self.decoder.visit(visitor);
    }

    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) {
        visitor.node(self);
        self.decoder.visit_mut(visitor);
        self.weights_version = new_version();
        // The last vector is a norm's weight, which is never quantized or part of an adapter. A model
        // with no vector goes by its first float.
        let (Self { decoder, dtype, factors, .. }, mut is_first) = (self, true);
        tree::for_each(&**decoder, |leaf| {
            let array = leaf.array();
            let counts = array.dtype().is_float() && !decoder.stays_f32(leaf.path());
            if counts && (std::mem::take(&mut is_first) || array.ndim() == 1) {
                *dtype = array.dtype();
            }
        });
        // A group with a replaced part is of no more use, and would keep its buffers alive.
        if let Some(factors) = factors {
            let held: HashSet<_> = tree::leaves(&**decoder).iter().map(identity).collect();
            Arc::make_mut(factors).retain(|part| held.contains(&part));
        }
    }
}

impl Clone for Model {
    fn clone(&self) -> Self {
        Self {
            decoder: self.decoder.clone_decoder(),
            config: Arc::clone(&self.config),
            memory: Arc::clone(&self.memory),
            for_mlx_lm: Arc::clone(&self.for_mlx_lm),
            warnings: self.warnings.clone(),
            factors: self.factors.clone(),
            ..*self
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("architecture", &self.config.architecture())
            .field("layers", &self.memory.len())
            .field("dtype", &self.dtype())
            .finish_non_exhaustive()
    }
}

impl Config {
    /// The family of the model.
    pub fn architecture(&self) -> Architecture {
        let family = models::find(&self.model_type).filter(|_| !self.is_custom);
        family.map_or(Architecture::Custom, |(architecture, _)| *architecture)
    }
}
