//! Wakes futures as the work that they wait for ends. It has one thread for each stream.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Sender};
use std::task::Waker;
use std::thread;

use parking_lot::Mutex;

use super::event::Obstacle;
use crate::error::Result;

static QUEUES: Mutex<BTreeMap<i32, Sender<(Obstacle, Waker)>>> = Mutex::new(BTreeMap::new());

/// A stream's obstacles must be given in the order in which they end.
pub(super) fn wake_after(stream: i32, obstacle: Obstacle, waker: Waker) -> Result<()> {
    let mut queues = QUEUES.lock();
    let queue = match queues.entry(stream) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => new.insert(start()?),
    };
    // The thread never ends, so this cannot fail.
    let _ = queue.send((obstacle, waker));
    Ok(())
}

fn start() -> Result<Sender<(Obstacle, Waker)>> {
    let (sender, queue) = mpsc::channel::<(Obstacle, Waker)>();
    thread::Builder::new().name("mlx-waker".into()).spawn(move || {
        for (obstacle, waker) in queue {
            obstacle.wait();
            // One executor's panic must not strand the others' futures.
            let _ = panic::catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
    })?;
    Ok(sender)
}
