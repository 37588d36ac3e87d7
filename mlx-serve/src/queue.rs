//! The limit on replies that are running or waiting.

use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, Result};

/// The right to one reply. Dropping it makes room for another.
pub type Place = OwnedSemaphorePermit;

pub struct Queue {
    free: Arc<Semaphore>,
    capacity: usize,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(capacity)), capacity }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Takes a place, or fails at once.
    pub fn enter(&self) -> Result<Place> {
        self.free.clone().try_acquire_owned().map_err(|_| {
            let message = format!("the queue's {} places are full; try again", self.capacity);
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).code("rate_limit_exceeded")
        })
    }
}
