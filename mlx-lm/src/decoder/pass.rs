//! One run of some tokens through the blocks.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use mlx_rs::compare::tapped;
use mlx_rs::nn::{self, AttentionOptions, Linear, Rope};
use mlx_rs::prelude::*;
use mlx_rs::transforms::checkpoint;

use super::factors::{Factor, Factors};
use super::mask::Visibility;
use super::pace::Pace;
use crate::cache::{Attend, BatchPass, Cache, Memory, Slot};
use crate::error::{ensure, error};

/// What a pass is for, which decides how it spends memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// It only builds a graph, with each layer's own operations, which a check of a port can probe.
    Graph,
    /// It only builds a graph, which may take shortcuts through the layers that are not trained.
    Training,
    /// It may start to evaluate its blocks, so that not all their intermediates are held at once.
    Generation,
    /// A gradient computes each block again, instead of keeping its intermediates.
    Checkpointing,
}

/// One run of some tokens through a [`Decoder`](super::Decoder)'s blocks.
///
/// It knows the positions, the masks and the cache, so a block need not know whether it is part of
/// a prompt, of one step of generation, of a padded batch or of training.
pub struct Pass<'a> {
    tokens: Array,
    memory: Arc<[Memory]>,
    /// How many positions come before these tokens, padding included.
    offset: i32,
    /// The length of each row's text, which decides how a long one is encoded.
    lengths: Vec<i32>,
    padding: Vec<i32>,
    slots: Option<&'a mut [Slot]>,
    /// It replaces `offset`, `padding`, `slots` and `masks` when each row has a position of its own.
    batch: Option<BatchPass<'a>>,
    /// The mask for each window that has been used.
    masks: Vec<(Option<i32>, Visibility)>,
    /// The keys and values that later blocks share, by the block that made them.
    shared: BTreeMap<usize, (Array, Array)>,
    block: usize,
    is_in_block: bool,
    has_used_memory: bool,
    purpose: Purpose,
    pace: Pace,
    factors: Option<Arc<Factors>>,
}

impl<'a> Pass<'a> {
    pub(crate) fn new(
        tokens: &Array,
        memory: &Arc<[Memory]>,
        cache: Option<&'a mut Cache>,
        purpose: Purpose,
    ) -> Result<Self> {
        let (mut offset, mut final_len, mut padding, mut slots) = (0, 0, Vec::new(), None);
        if let Some(cache) = cache {
            cache.make_slots(memory)?;
            (offset, final_len, padding) = (cache.len, cache.final_len, cache.padding.clone());
            slots = Some(&mut cache.slots[..]);
        }
        let pace = if purpose == Purpose::Generation { Pace::of(tokens) } else { Pace::default() };
        let [rows, count] = tokens.dims()?;
        let length = |row| final_len.max(offset + count) - padding.get(row).unwrap_or(&0);
        Ok(Self {
            tokens: tokens.clone(),
            memory: Arc::clone(memory),
            offset,
            lengths: (0..rows as usize).map(length).collect(),
            padding,
            slots,
            batch: None,
            masks: Vec::new(),
            shared: BTreeMap::new(),
            block: 0,
            is_in_block: false,
            has_used_memory: false,
            purpose,
            pace,
            factors: None,
        })
    }

    /// A pass of a batch's `tokens`, `[tokens, 1]`. `lengths` has the length of each one's text.
    pub(crate) fn in_batch(
        tokens: &Array,
        memory: &Arc<[Memory]>,
        batch: BatchPass<'a>,
        lengths: Vec<i32>,
    ) -> Result<Self> {
        Ok(Self { batch: Some(batch), lengths, ..Self::new(tokens, memory, None, Purpose::Graph)? })
    }

    /// Lets the layers take shortcuts, if the pass's purpose allows them.
    pub(crate) fn offer(&mut self, factors: Option<&Arc<Factors>>) {
        if self.batch.is_some() || matches!(self.purpose, Purpose::Generation | Purpose::Training) {
            self.factors = factors.cloned();
        }
    }

    /// Whether a layer may compute its result in fewer nodes, with other rounding.
    pub(crate) fn takes_shortcuts(&self) -> bool {
        self.factors.is_some()
    }

    /// The one matrix that stands for `layers`, if the pass has it.
    pub(crate) fn factor(&self, layers: &[&Linear]) -> Option<&Factor> {
        self.factors.as_ref()?.find(layers)
    }

    /// Fails unless the decoder ran all of its blocks.
    pub(crate) fn finish(self) -> Result<()> {
        let (ran, all) = (self.block, self.memory.len());
        ensure!(ran == all, InvalidArgument, "the decoder ran {ran} blocks, but lists {all}");
        Ok(())
    }

    /// Runs the next block: `forward(block, &input, self)`. The input is usually one array.
    ///
    /// The output is [tapped](mlx_rs::compare::tapped) as `model.layers.N`. Everything that the
    /// block needs must be in `block` or `input`, since training may run it again later.
    pub fn block<B, X>(
        &mut self,
        block: &B,
        input: X,
        forward: fn(&B, &X, &mut Pass<'_>) -> Result<Array>,
    ) -> Result<Array>
    where
        B: Tree + Clone + Send + Sync + 'static,
        X: Tree + Clone + Send + Sync + 'static,
    {
        let (index, count) = (self.block, self.memory.len());
        ensure!(!self.is_in_block, InvalidArgument, "block {index} runs another block");
        ensure!(index < count, InvalidArgument, "the decoder runs more than its {count} blocks");
        self.pace.admit(&input)?;
        let output = if self.purpose == Purpose::Checkpointing {
            let (tokens, memory) = (self.tokens.clone(), Arc::clone(&self.memory));
            let run = move |(block, input, shared): &(B, X, BTreeMap<_, _>)| {
                let mut pass = Pass::new(&tokens, &memory, None, Purpose::Graph)?;
                (pass.block, pass.shared) = (index, shared.clone());
                let output = pass.run(block, input, forward)?;
                Ok((output, pass.shared.remove(&index)))
            };
            let (output, made) = checkpoint(run, &(block.clone(), input, self.shared.clone()))?;
            self.shared.extend(made.map(|keys_and_values| (index, keys_and_values)));
            output
        } else {
            self.run(block, &input, forward)?
        };
        self.block += 1;
        Ok(tapped(format_args!("model.layers.{index}"), output))
    }

    fn run<B, X>(
        &mut self,
        block: &B,
        input: &X,
        forward: fn(&B, &X, &mut Pass<'_>) -> Result<Array>,
    ) -> Result<Array> {
        (self.is_in_block, self.has_used_memory) = (true, false);
        let output = forward(block, input, self);
        self.is_in_block = false;
        let (output, index, kind) = (output?, self.block, self.memory[self.block]);
        ensure!(
            self.has_used_memory || kind == Memory::None,
            InvalidArgument,
            "block {index} did not use its Memory::{kind:?}"
        );
        Ok(output)
    }

    /// The tokens, `[rows, count]`. Padding is token 0.
    pub fn tokens(&self) -> &Array {
        &self.tokens
    }

    /// Each token's place in its own text, counted from 0. It is `[rows, count]`, or `[1, count]`
    /// if all rows agree.
    pub fn positions(&self) -> Result<Array> {
        let places = self.places()?;
        if let Some(batch) = &self.batch {
            return places + batch.offsets.expand_dims(1);
        }
        if self.padding.is_empty() { Ok(places) } else { (places - self.padding(2))?.maximum(0) }
    }

    /// The length of each row's text, with these tokens.
    pub(crate) fn lengths(&self) -> &[i32] {
        &self.lengths
    }

    /// Applies `rope` to queries or keys, `[rows, heads, count, features]`.
    pub fn rotate(&self, rope: &Rope, x: &Array) -> Result<Array> {
        match &self.batch {
            Some(batch) => rope.apply(x, &batch.offsets),
            // Padding shifts a row's positions, which changes nothing: only their differences matter.
            None => rope.apply(x, self.offset),
        }
    }

    /// Adds `keys` and `values` to this block's memory, and attends to all that each query may see.
    ///
    /// The arguments are those of [`nn::attention`], except that the mask is the pass's own. A block
    /// with [`Memory::Attention`] or [`Memory::Window`] calls this once.
    pub fn attend<'b>(
        &mut self,
        queries: &Array,
        keys: Array,
        values: Array,
        scale: f32,
        options: impl Into<AttentionOptions<'b>>,
    ) -> Result<Array> {
        let visible = self.remember(keys, values)?;
        self.attend_to(self.block, queries, visible, attention(scale, options.into()))
    }

    /// [`attend`](Self::attend) with keys that are also the values, and so are cached only once.
    pub(crate) fn attend_to_keys(
        &mut self,
        queries: &Array,
        keys: Array,
        scale: f32,
    ) -> Result<Array> {
        let no_values = keys.get((.., .., .., ..0))?;
        let visible = self.remember(keys, no_values)?;
        let attend = |queries: &Array, [keys, _]: &[Array; 2], mask: Mask<'_>| {
            nn::attention(queries, keys, keys, scale, AttentionOptions::new().mask(mask))
        };
        self.attend_to(self.block, queries, visible, (attend, None))
    }

    /// Adds keys and values to this block's memory, and returns all that its queries may see. A
    /// batch keeps that to itself, so then it returns only the new ones.
    fn remember(&mut self, keys: Array, values: Array) -> Result<(Array, Array)> {
        self.use_memory("attend", |kind| matches!(kind, Memory::Attention | Memory::Window(_)))?;
        let (index, count) = (self.block, self.count());
        let fits = keys.ndim() == 4 && keys.shape()[2] == count;
        ensure!(fits, InvalidArgument, "the keys {:?} lack {count} positions", keys.shape());
        if let Some(batch) = &mut self.batch {
            batch.append(index, [keys.clone(), values.clone()])?;
        }
        let visible = match self.slots.as_deref_mut().map(|slots| &mut slots[index]) {
            Some(Slot::Attention(slot)) => {
                slot.settle().and_then(|()| slot.store.append(keys, values))?
            }
            _ => (keys, values),
        };
        if self.memory.contains(&Memory::Shared(index)) {
            self.shared.insert(index, visible.clone());
        }
        Ok(visible)
    }

    /// [`attend`](Self::attend) for a block with [`Memory::Shared`].
    pub fn attend_shared<'b>(
        &mut self,
        queries: &Array,
        scale: f32,
        options: impl Into<AttentionOptions<'b>>,
    ) -> Result<Array> {
        let kind = self.use_memory("attend_shared", |kind| matches!(kind, Memory::Shared(_)))?;
        let source = if let Memory::Shared(source) = kind { source } else { self.block };
        let visible = self.shared.get(&source).cloned().ok_or_else(|| {
            error!(InvalidArgument, "block {source} has no keys for block {} to share", self.block)
        })?;
        self.attend_to(source, queries, visible, attention(scale, options.into()))
    }

    fn attend_to(
        &mut self,
        source: usize,
        queries: &Array,
        visible: (Array, Array),
        (attend, plain_scale): (impl Attend, Option<f32>),
    ) -> Result<Array> {
        if let Some(batch) = &mut self.batch {
            return batch.attend(source, queries, plain_scale, attend);
        }
        let window = self.window_of(source);
        let known = self.masks.iter().position(|(other, _)| *other == window);
        if known.is_none() {
            let padding = (!self.padding.is_empty()).then(|| self.padding(4)).transpose()?;
            let visibility = Visibility::new(self.offset, self.count(), window, padding.as_ref())?;
            self.masks.push((window, visibility));
        }
        let (_, visibility) = &self.masks[known.unwrap_or(self.masks.len() - 1)];
        attend(queries, &visible.into(), visibility.as_mask())
    }

    fn window_of(&self, block: usize) -> Option<i32> {
        if let Memory::Window(window) = self.memory[block] { Some(window) } else { None }
    }

    /// Runs a recurrence. A block with [`Memory::Recurrent`] calls this once.
    ///
    /// `step` gets the state that it returned for the tokens before these, or `None` at the start of
    /// a text. It returns its output and the new state, each array of which has the rows as its
    /// first axis. It must keep padding out of the state, with [`mask_padding`](Self::mask_padding).
    pub fn recur<const N: usize>(
        &mut self,
        step: impl FnOnce(Option<[Array; N]>, &Self) -> Result<(Array, [Array; N])>,
    ) -> Result<Array> {
        self.use_memory("recur", |kind| kind == Memory::Recurrent)?;
        let before = self.state().and_then(|state| std::mem::take(state).try_into().ok());
        let (output, after) = step(before, self)?;
        if let Some(state) = self.state() {
            *state = after.into();
        }
        Ok(output)
    }

    fn state(&mut self) -> Option<&mut Vec<Array>> {
        if let Some(batch) = &mut self.batch {
            return Some(batch.state(self.block));
        }
        match &mut self.slots.as_deref_mut()?[self.block] {
            Slot::Recurrent(state) => Some(state),
            _ => None,
        }
    }

    /// Makes `x`, which is `[rows, count, ...]`, zero wherever the token is padding.
    pub fn mask_padding(&self, x: &Array) -> Result<Array> {
        if self.padding.iter().all(|&count| count <= self.offset) {
            return Ok(x.clone());
        }
        let mut shape = self.tokens.shape().to_vec();
        shape.resize(x.ndim().max(2), 1);
        ops::select(&self.places()?.greater_equal(self.padding(2))?.reshape(shape)?, x, 0)
    }

    fn use_memory(&mut self, call: &str, suits: impl Fn(Memory) -> bool) -> Result<Memory> {
        ensure!(self.is_in_block, InvalidArgument, "`{call}` is called outside `Pass::block`");
        let (index, kind) = (self.block, self.memory[self.block]);
        ensure!(
            suits(kind),
            InvalidArgument,
            "block {index} calls `{call}`, but has Memory::{kind:?}"
        );
        ensure!(!self.has_used_memory, InvalidArgument, "block {index} calls `{call}` twice");
        self.has_used_memory = true;
        Ok(kind)
    }

    fn count(&self) -> i32 {
        self.tokens.shape()[1]
    }

    /// Where the tokens are in the padded rows, as `[1, count]`.
    fn places(&self) -> Result<Array> {
        ops::arange(self.offset, self.offset + self.count(), 1, Dtype::Int32)?.expand_dims(0)
    }

    /// Each row's padding, with `ndim` axes.
    fn padding(&self, ndim: usize) -> Result<Array> {
        let mut shape = vec![1; ndim];
        shape[0] = self.padding.len();
        Array::from_slice(&self.padding, shape)
    }
}

/// The attention call, and its scale if that is all that it does to the scores.
fn attention(scale: f32, options: AttentionOptions<'_>) -> (impl Attend, Option<f32>) {
    let plain_scale = options.is_plain().then_some(scale);
    let attend = move |queries: &Array, [keys, values]: &[Array; 2], mask: Mask<'_>| {
        nn::attention(queries, keys, values, scale, options.clone().mask(mask))
    };
    (attend, plain_scale)
}

impl fmt::Debug for Pass<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pass").field("block", &self.block).finish_non_exhaustive()
    }
}
