//! Continuous batching: requests join and leave between steps.
//!
//! A request waits, and then takes a row of a batch, whose next pass reads its prompt. What the batch
//! cannot take of a prompt is first read into a cache of its own. Whenever a row cannot go on, the
//! request waits again and its text is read anew. This one way out serves a lack of memory, an
//! overflow, and a failure that might be another row's.

mod budget;
mod constraint;
mod decode;
mod flight;
mod footprint;
mod options;
mod penalties;
mod prefill;
mod prefixes;
mod request;
mod rows;
mod sampler;
mod sequence;
mod speculation;
mod update;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;

use mlx_rs::DeviceKind;
use mlx_rs::prelude::*;

use self::budget::Budget;
pub use self::constraint::Constraint;
use self::flight::Flight;
use self::footprint::blank_cache;
pub use self::options::SchedulerOptions;
use self::prefill::Reader;
use self::prefixes::Prefixes;
pub use self::request::{Request, RequestId};
use self::sequence::Sequence;
pub use self::update::{SchedulerStats, Token, Update};
use crate::cache::{BatchCache, Cache, Memory};
use crate::device::is_on_cuda;
use crate::error::ensure;
use crate::fused::FusedStep;
use crate::memory::{STEPS_BETWEEN_RELEASES, Wired, release_freed_buffers};
use crate::model::Model;
use crate::tokenizer::Tokenizer;

/// Serves many requests with one model, a step at a time.
///
/// Each [`step`](Self::step) gives the running requests a token each, and reads a chunk of the new
/// prompts. No request affects another's reply: in `f32` it gets the tokens that it would get alone.
///
/// ```no_run
/// use mlx_lm::{Message, Model, Request, Scheduler, Source, Tokenizer};
///
/// let source = Source::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// let (model, tokenizer) = (Model::load(&source, ())?, Tokenizer::load(&source)?);
/// let mut scheduler = Scheduler::new(&model, &tokenizer, ())?;
/// for question in ["Name a bird.", "Name a river."] {
///     scheduler.submit(Request::chat(&tokenizer, &[Message::user(question)], ())?)?;
/// }
/// while !scheduler.is_idle() {
///     for update in scheduler.step() {
///         println!("{:?}: {:?}", update.id(), update.pieces());
///     }
/// }
/// # Ok::<(), mlx_rs::Error>(())
/// ```
pub struct Scheduler<'a> {
    model: &'a Model,
    tokenizer: &'a Tokenizer,
    options: SchedulerOptions<'a>,
    chunk: usize,
    looks_ahead: bool,
    /// Whether passes with prompts are padded to one of a few sizes.
    pads: bool,
    fused: FusedStep<'a>,
    context_length: usize,
    /// The tokens that end a reply.
    ends: Vec<u32>,
    budget: Budget,
    /// Each of these is in one of `waiting`, `readers` and `batches`.
    sequences: BTreeMap<RequestId, Sequence<'a>>,
    waiting: BTreeSet<RequestId>,
    readers: VecDeque<Reader>,
    /// The rows in the model's own type, and those that overflowed it.
    batches: [BatchCache; 2],
    /// For each batch, the pass that was started ahead of its step.
    flights: [Option<Flight>; 2],
    /// What a request joins a batch with when nothing of its prompt has been read.
    blank: Cache,
    prefixes: Prefixes,
    /// What the next step will return.
    updates: BTreeMap<RequestId, Update>,
    stats: SchedulerStats,
    next_id: u64,
    steps: usize,
    stream: Stream,
    wired: Option<Wired>,
}

impl<'a> Scheduler<'a> {
    /// A scheduler with no requests. It will compute on the stream that is current now.
    pub fn new(
        model: &'a Model,
        tokenizer: &'a Tokenizer,
        options: impl Into<SchedulerOptions<'a>>,
    ) -> Result<Self> {
        let (options, stream) = (options.into(), Stream::current()?);
        options.check(model)?;
        let is_on_cpu = stream.device().kind() == DeviceKind::Cpu;
        let chunk = options.prefill_chunk.unwrap_or(if is_on_cpu { 128 } else { 1024 });
        // A pass that proves to be one too many cannot be taken back out of a recurrent state.
        let looks_ahead =
            options.look_ahead.unwrap_or(!is_on_cpu) && !model.memory.contains(&Memory::Recurrent);
        let blank = blank_cache(model)?;
        let budget = Budget::new(&blank, &options, chunk)?;
        // Half of the range leaves room to add to a position.
        let most = options.context_length.min(model.config.context_length());
        let context_length = budget.longest_text(most.min(i32::MAX as usize / 2))?;
        let min_capacity = budget.min_capacity(options.max_rows, is_on_cpu);
        let slack = options.max_drafts() as i32;
        let mut fused = FusedStep::new(model);
        let batch = |is_wide| BatchCache::new(min_capacity, context_length as i32, slack, is_wide);
        let mut batches = [false, true].map(batch);
        batches[0].is_in_place = fused.cuda().is_some();
        Ok(Self {
            model,
            tokenizer,
            chunk,
            looks_ahead,
            pads: is_on_cuda(),
            fused,
            context_length,
            ends: model.config.eos_tokens.iter().copied().chain(tokenizer.end_tokens()).collect(),
            stats: SchedulerStats { memory_budget: budget.bytes, ..SchedulerStats::default() },
            budget,
            sequences: BTreeMap::new(),
            waiting: BTreeSet::new(),
            readers: VecDeque::new(),
            batches,
            flights: [None, None],
            blank,
            prefixes: Prefixes::default(),
            updates: BTreeMap::new(),
            next_id: 0,
            steps: 0,
            stream,
            wired: None,
            options,
        })
    }

    /// Queues a request, which starts once it has a row and memory.
    ///
    /// An option out of range, a token outside the vocabulary and a prompt that is empty or longer
    /// than [`context_length`](Self::context_length) are errors.
    pub fn submit(&mut self, mut request: Request) -> Result<RequestId> {
        request.check(self.model.config.vocab_size())?;
        if let Some(constraint) = &request.constraint {
            constraint.check(self.tokenizer)?;
            request.prompt.extend(request.chat.iter().flat_map(|(_, opening)| opening));
        }
        self.check_prompt(&request.prompt).map_err(|error| error.context("the prompt"))?;
        let (tokenizer, context_length) = (self.tokenizer, self.context_length);
        let sequence = self.stream.scope(|| Sequence::new(request, tokenizer, context_length))?;
        let (id, is_finished) = (RequestId(self.next_id), sequence.is_finished());
        self.next_id += 1;
        self.sequences.insert(id, sequence);
        self.waiting.insert(id);
        if is_finished {
            self.end(id, Ok(()));
        }
        Ok(id)
    }

    /// Drops a request and frees its row. It gets no more updates. Returns whether it had yet to end.
    pub fn cancel(&mut self, id: RequestId) -> bool {
        let was_active = self.sequences.contains_key(&id);
        if was_active {
            self.on_own_stream(|this| {
                this.keep_prefix(id);
                this.requeue(id, false);
                this.waiting.remove(&id);
                this.sequences.remove(&id);
                this.fit_prefixes();
            });
        }
        self.updates.remove(&id).is_some() || was_active
    }

    /// Does one step of work, and returns an update for each request that it gave a token or ended.
    ///
    /// A failure ends only the request that caused it, and is that request's
    /// [`outcome`](Update::outcome).
    #[must_use = "the updates hold the replies"]
    pub fn step(&mut self) -> Vec<Update> {
        self.on_own_stream(|this| {
            // Both only affect speed, so a failure of either is no request's concern.
            if this.wired.is_none() {
                this.wired = Wired::on(&this.stream).unwrap_or_default();
            }
            if this.steps.is_multiple_of(STEPS_BETWEEN_RELEASES) || !this.readers.is_empty() {
                let _ = release_freed_buffers();
            }
            this.steps += 1;
            let left = this.board();
            (0..this.batches.len()).for_each(|batch| this.decode(batch));
            this.prefill(left);
            this.fit_budget();
        });
        std::mem::take(&mut self.updates).into_values().collect()
    }

    /// Whether every request has had its last update.
    pub fn is_idle(&self) -> bool {
        self.sequences.is_empty() && self.updates.is_empty()
    }

    /// The most tokens that it reads for one request. That is the model's context, unless the
    /// options or the memory budget allow fewer.
    pub fn context_length(&self) -> usize {
        self.context_length
    }

    /// The load now, and the counts so far.
    pub fn stats(&self) -> SchedulerStats {
        let (waiting, prefix_memory) = (self.waiting.len(), self.prefixes.nbytes());
        let (running, memory) = (self.running().count(), self.held() + prefix_memory);
        SchedulerStats { waiting, running, memory, prefix_memory, ..self.stats }
    }

    fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        let (count, most) = (prompt.len(), self.context_length);
        let is_for_memory =
            most < self.options.context_length.min(self.model.config.context_length());
        let cause = if is_for_memory { " that the memory budget allows" } else { "" };
        ensure!(
            count <= most,
            InvalidArgument,
            "{count} tokens do not fit the context of {most}{cause}"
        );
        self.model.check_ids(prompt)
    }

    fn on_own_stream(&mut self, work: impl FnOnce(&mut Self)) {
        self.stream.clone().scope(|| work(self));
        if self.sequences.is_empty() {
            self.wired = None;
        }
    }

    /// Gives a request its next token, and returns whether it goes on.
    fn push(&mut self, id: RequestId, token: Token) -> Result<bool> {
        let sequence = self.sequences.get_mut(&id).expect("it is running");
        let update = self.updates.entry(id).or_insert_with(|| Update::new(id));
        sequence.push(token, &self.ends, update)?;
        Ok(!sequence.is_finished())
    }

    /// Ends a request, and keeps what a good one has read for the next turn.
    fn end(&mut self, id: RequestId, outcome: Result<()>) {
        if outcome.is_ok() {
            self.keep_prefix(id);
        }
        self.requeue(id, false);
        self.waiting.remove(&id);
        let mut sequence = self.sequences.remove(&id).expect("it has yet to end");
        let update = self.updates.entry(id).or_insert_with(|| Update::new(id));
        update.outcome = Some(outcome.and_then(|()| sequence.finish(update)));
    }
}

impl fmt::Debug for Scheduler<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scheduler").field(&self.stats()).finish()
    }
}
