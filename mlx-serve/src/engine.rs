//! The thread that owns the scheduler, and the channels by which requests reach it.

use std::collections::HashMap;
use std::time::Instant;

use mlx_lm::{Request, RequestId, Scheduler, Update};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::error::{ApiError, Result};
use crate::metrics::Metrics;
use crate::queue::Place;

/// The choices of one HTTP request.
pub struct Job {
    choices: Vec<(Request, Place)>,
    arrival: Instant,
    accepted: oneshot::Sender<mlx_rs::Result<()>>,
    updates: UnboundedSender<(usize, Update)>,
}

/// The HTTP side's end of the engine.
pub struct Client {
    pub jobs: UnboundedSender<Job>,
    /// Fails every reply without waiting for the current step.
    pub expired: CancellationToken,
}

impl Client {
    /// Waits for the scheduler to accept all of the choices. If it refuses, `param` is blamed.
    pub async fn submit(
        &self,
        choices: Vec<(Request, Place)>,
        param: &str,
        arrival: Instant,
    ) -> Result<Updates> {
        // Unbounded, so that a slow reader never holds up a step. The context bounds a reply.
        let (updates, receiver) = unbounded_channel();
        let (accepted, answer) = oneshot::channel();
        self.jobs.send(Job { choices, arrival, accepted, updates }).map_err(|_| stopped())?;
        let answer = self.expired.run_until_cancelled(answer).await;
        let answer = answer.ok_or_else(ApiError::shutting_down)?.map_err(|_| stopped())?;
        answer.map_err(|error| ApiError::from_library(param, &error))?;
        Ok(Updates { receiver, expired: self.expired.clone() })
    }

    pub fn check(&self) -> Result<()> {
        if self.jobs.is_closed() { Err(stopped()) } else { Ok(()) }
    }
}

fn stopped() -> ApiError {
    ApiError::internal("the scheduler has stopped")
}

/// What the scheduler makes of a job. Dropping it cancels the job before the next step.
pub struct Updates {
    receiver: UnboundedReceiver<(usize, Update)>,
    expired: CancellationToken,
}

impl Updates {
    /// The next update, after the index of its choice. Call it only while a choice is unfinished.
    pub async fn next(&mut self) -> Result<(usize, Update)> {
        let update = self.expired.run_until_cancelled(self.receiver.recv()).await;
        update.ok_or_else(ApiError::shutting_down)?.ok_or_else(stopped)
    }
}

/// Where one choice's updates go.
struct Route {
    index: usize,
    updates: UnboundedSender<(usize, Update)>,
    /// Taken at the first token.
    arrival: Option<Instant>,
    _place: Place,
}

pub struct Engine<'a> {
    scheduler: Scheduler<'a>,
    routes: HashMap<RequestId, Route>,
    metrics: Metrics,
}

impl<'a> Engine<'a> {
    pub fn new(scheduler: Scheduler<'a>, metrics: Metrics) -> Self {
        metrics.observe(&scheduler.stats());
        Self { scheduler, routes: HashMap::new(), metrics }
    }

    /// Returns when the [`Client`] and all [`Updates`] have been dropped.
    pub fn run(mut self, mut jobs: UnboundedReceiver<Job>) {
        while let Some(job) = jobs.blocking_recv() {
            self.admit(job);
            while !self.scheduler.is_idle() {
                while let Ok(job) = jobs.try_recv() {
                    self.admit(job);
                }
                self.cancel_abandoned();
                self.metrics.observe(&self.scheduler.stats());
                let updates = self.scheduler.step();
                self.metrics.observe(&self.scheduler.stats());
                updates.into_iter().for_each(|update| self.deliver(update));
            }
        }
    }

    fn admit(&mut self, job: Job) {
        let mut choices = job.choices.into_iter().enumerate();
        let mut routes = Vec::new();
        let result = choices.try_for_each(|(index, (request, _place))| {
            let (updates, arrival) = (job.updates.clone(), Some(job.arrival));
            let id = self.scheduler.submit(request)?;
            routes.push((id, Route { index, updates, arrival, _place }));
            Ok(())
        });
        for (id, route) in routes {
            match result {
                Ok(()) => drop(self.routes.insert(id, route)),
                Err(_) => drop(self.scheduler.cancel(id)),
            }
        }
        let _ = job.accepted.send(result);
    }

    fn cancel_abandoned(&mut self) {
        for (id, _) in self.routes.extract_if(|_, route| route.updates.is_closed()) {
            self.scheduler.cancel(id);
            self.metrics.count_reply("cancelled");
        }
    }

    fn deliver(&mut self, update: Update) {
        let Some(route) = self.routes.get_mut(&update.id()) else { return };
        if let Some(arrival) = route.arrival.take_if(|_| !update.tokens().is_empty()) {
            self.metrics.time_first_token(arrival.elapsed());
        }
        self.metrics.count_update(&update);
        let (index, updates) = (route.index, route.updates.clone());
        // The place is free before the client hears, so that its next request finds room.
        if update.outcome().is_some() {
            self.routes.remove(&update.id());
        }
        let _ = updates.send((index, update));
    }
}
