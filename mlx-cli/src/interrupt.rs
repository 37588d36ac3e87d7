//! Leaves no half-written file behind on Ctrl-C.

use std::thread;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// From now on the process deletes its drafts before one of these signals ends it.
pub fn delete_drafts_on_signal() -> std::io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    thread::Builder::new().spawn(move || {
        if let Some(signal) = signals.forever().next() {
            mlx_rs::atomic::abandon_drafts();
            let _ = emulate_default_handler(signal);
        }
    })?;
    Ok(())
}
