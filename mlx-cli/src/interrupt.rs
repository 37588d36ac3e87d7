//! Leaves no half-written file behind on Ctrl-C, and lets long work save itself first.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::output;

const IMMEDIATE: i32 = 0;
const DEFERRING: i32 = -1;

/// One of the two above, or the signal that has been deferred.
static STATE: AtomicI32 = AtomicI32::new(IMMEDIATE);

/// From now on the process deletes its drafts before one of these signals ends it.
pub fn delete_drafts_on_signal() -> std::io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    thread::Builder::new().spawn(move || {
        for signal in signals.forever() {
            match STATE.compare_exchange(DEFERRING, signal, SeqCst, SeqCst) {
                Ok(_) => output::note("Saving after this step; another Ctrl-C stops at once."),
                Err(_) => die(signal),
            }
        }
    })?;
    Ok(())
}

/// From now on a first signal calls `finish`, and a second one ends the process.
pub fn on_first_signal(finish: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    thread::Builder::new().spawn(move || {
        let mut signals = signals.forever();
        signals.next();
        finish();
        signals.for_each(die);
    })?;
    Ok(())
}

/// Holds back a first signal until `work` returns, which it should do soon after [`is_pending`].
/// A second one ends the process at once.
pub fn deferring<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    STATE.store(DEFERRING, SeqCst);
    let result = work();
    let signal = STATE.swap(IMMEDIATE, SeqCst);
    // An error ends the process too, and has to be reported.
    if signal != DEFERRING && result.is_ok() {
        die(signal);
    }
    result
}

/// Whether a signal is being held back.
pub fn is_pending() -> bool {
    STATE.load(SeqCst) > IMMEDIATE
}

fn die(signal: i32) {
    mlx_rs::atomic::abandon_drafts();
    let _ = emulate_default_handler(signal);
}
