//! Continuous batching.

mod batching;
mod constraints;
mod failures;
mod memory;
mod passes;
mod sampling;
mod speculation;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use mlx_lm::{
    Model, Piece, Request, RequestId, Scheduler, SchedulerOptions, Summary, Token, Tokenizer,
};

use crate::fixtures::{exactly, tokenizer};

/// It suits every tiny model, since they all have 384 tokens.
pub static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| tokenizer("llama3"));

/// All that one request has been told.
#[derive(Debug, Default)]
pub struct Reply {
    pub tokens: Vec<Token>,
    pub pieces: Vec<Piece>,
    pub outcome: Option<Result<Summary, String>>,
}

impl Reply {
    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(Token::id).collect()
    }

    pub fn text(&self) -> String {
        let text = |piece: &Piece| match piece {
            Piece::Text(text) => text.clone(),
            other => panic!("{other:?} is not text"),
        };
        self.pieces.iter().map(text).collect()
    }

    #[track_caller]
    pub fn summary(&self) -> &Summary {
        self.outcome.as_ref().expect("it has ended").as_ref().unwrap()
    }
}

/// A scheduler, and the replies so far. It checks the limits at every step.
pub struct Harness<'a> {
    pub scheduler: Scheduler<'a>,
    pub replies: BTreeMap<RequestId, Reply>,
    pub steps: usize,
    /// The scheduler recovers from a failed pass, which would otherwise hide a fault.
    pub allows_failed_passes: bool,
}

impl<'a> Harness<'a> {
    pub fn new(model: &'a Model, options: impl Into<SchedulerOptions<'a>>) -> Self {
        Self::of(Scheduler::new(model, &TOKENIZER, options).unwrap())
    }

    pub fn of(scheduler: Scheduler<'a>) -> Self {
        Self { scheduler, replies: BTreeMap::new(), steps: 0, allows_failed_passes: false }
    }

    pub fn submit(&mut self, request: Request) -> RequestId {
        let id = self.scheduler.submit(request).unwrap();
        assert!(self.replies.insert(id, Reply::default()).is_none());
        id
    }

    pub fn step(&mut self) {
        for update in self.scheduler.step() {
            let reply = self.replies.get_mut(&update.id()).unwrap();
            assert!(reply.outcome.is_none(), "an update follows the last");
            reply.tokens.extend_from_slice(update.tokens());
            reply.pieces.extend_from_slice(update.pieces());
            reply.outcome = update.outcome().map(|end| end.cloned().map_err(|e| e.to_string()));
        }
        let stats = self.scheduler.stats();
        assert!(stats.memory() <= stats.memory_budget(), "{stats:?}");
        assert!(stats.failed_passes() == 0 || self.allows_failed_passes, "{stats:?}");
        self.steps += 1;
        assert!(self.steps < 50_000, "it makes no progress");
    }

    pub fn finish(&mut self) {
        while !self.scheduler.is_idle() {
            self.step();
        }
        let stats = self.scheduler.stats();
        assert_eq!((stats.running(), stats.waiting()), (0, 0));
        assert_eq!(stats.memory(), stats.prefix_memory());
    }

    /// Runs requests together, to their ends.
    pub fn run_all(&mut self, requests: impl IntoIterator<Item = Request>) -> Vec<Reply> {
        let ids: Vec<_> = requests.into_iter().map(|request| self.submit(request)).collect();
        self.finish();
        ids.iter().map(|id| self.replies.remove(id).unwrap()).collect()
    }

    pub fn run(&mut self, request: Request) -> Reply {
        self.run_all([request]).remove(0)
    }
}

/// The reply of a scheduler that has never had another request.
pub fn alone(model: &Model, request: &Request) -> Reply {
    Harness::new(model, SchedulerOptions::new().look_ahead(false)).run(request.clone())
}

/// Each of `cases` with the options of a scheduler that does not look ahead, and of one that does.
pub fn both_ways<T: Copy>(
    cases: impl IntoIterator<Item = T>,
) -> impl Iterator<Item = (T, SchedulerOptions<'static>)> {
    let options = |is_on| SchedulerOptions::new().look_ahead(is_on);
    cases.into_iter().flat_map(move |case| [false, true].map(|is_on| (case, options(is_on))))
}

/// Exactly `count` greedy tokens.
pub fn greedy(prompt: &[u32], count: usize) -> Request {
    Request::new(prompt.to_vec()).options(exactly(count))
}

pub fn random_tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(3..384)).collect()
}
