//! What `/metrics` reports.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use mlx_lm::{SchedulerStats, Update};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A metric that copies one of the scheduler's figures: its name, its help and its source.
type Figure<T> = (&'static str, &'static str, fn(&SchedulerStats) -> T);

const LEVELS: [Figure<usize>; 5] = [
    ("running_replies", "Replies in the batch", SchedulerStats::running),
    ("waiting_replies", "Replies that wait for a row", SchedulerStats::waiting),
    ("cache_bytes", "Memory of all caches", SchedulerStats::memory),
    ("prefix_cache_bytes", "Memory of the texts kept for reuse", SchedulerStats::prefix_memory),
    ("cache_budget_bytes", "The limit on the caches' memory", SchedulerStats::memory_budget),
];
const TOTALS: [Figure<u64>; 4] = [
    ("preemptions", "Replies set aside for lack of memory", SchedulerStats::preemptions),
    ("failed_passes", "Passes of a batch that failed", SchedulerStats::failed_passes),
    ("drafted_tokens", "Tokens that speculation proposed", SchedulerStats::drafted_tokens),
    ("accepted_tokens", "Proposed tokens that were kept", SchedulerStats::accepted_tokens),
];

/// Clones share their figures.
#[derive(Clone)]
pub struct Metrics {
    responses: Family<[(&'static str, u16); 1], Counter>,
    replies: Family<[(&'static str, &'static str); 1], Counter>,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    generated_tokens: Counter,
    first_token: Histogram,
    levels: [Gauge; LEVELS.len()],
    totals: [Counter; TOTALS.len()],
    registry: Arc<Registry>,
}

impl Metrics {
    pub fn new() -> Self {
        fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("mlx");
        let first_token = Histogram::new(exponential_buckets(0.005, 2.0, 16));
        let help = "From a request's arrival to a reply's first token";
        registry.register("time_to_first_token_seconds", help, first_token.clone());
        Self {
            responses: add(&mut registry, "http_responses", "Responses, by status"),
            replies: add(&mut registry, "replies", "Replies that have ended, by outcome"),
            prompt_tokens: add(&mut registry, "prompt_tokens", "Prompt tokens of finished replies"),
            cached_tokens: add(&mut registry, "cached_tokens", "Prompt tokens found in the cache"),
            generated_tokens: add(&mut registry, "generated_tokens", "New tokens"),
            first_token,
            levels: LEVELS.map(|(name, help, _)| add(&mut registry, name, help)),
            totals: TOTALS.map(|(name, help, _)| add(&mut registry, name, help)),
            registry: Arc::new(registry),
        }
    }

    pub fn count_response(&self, status: StatusCode) {
        self.responses.get_or_create(&[("status", status.as_u16())]).inc();
    }

    pub fn count_reply(&self, outcome: &'static str) {
        self.replies.get_or_create(&[("outcome", outcome)]).inc();
    }

    pub fn count_update(&self, update: &Update) {
        self.generated_tokens.inc_by(update.tokens().len() as u64);
        match update.outcome() {
            Some(Ok(summary)) => {
                self.prompt_tokens.inc_by(summary.prompt_tokens() as u64);
                self.cached_tokens.inc_by(summary.cached_tokens() as u64);
                self.count_reply("finished");
            }
            Some(Err(_)) => self.count_reply("failed"),
            None => {}
        }
    }

    pub fn time_first_token(&self, wait: Duration) {
        self.first_token.observe(wait.as_secs_f64());
    }

    pub fn observe(&self, stats: &SchedulerStats) {
        for (gauge, (.., read)) in self.levels.iter().zip(LEVELS) {
            gauge.set(read(stats).try_into().unwrap_or(i64::MAX));
        }
        for (counter, (.., read)) in self.totals.iter().zip(TOTALS) {
            counter.inc_by(read(stats).saturating_sub(counter.get()));
        }
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("writing to a string cannot fail");
        text
    }
}
