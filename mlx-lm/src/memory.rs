//! Treats memory as Python's mlx-lm does while a model generates or trains.

use std::sync::{Mutex, PoisonError};

use mlx_rs::{Property, Result, Stream, memory};

use crate::device::is_on_cuda;

/// How often generation calls [`release_freed_buffers`].
pub(crate) const STEPS_BETWEEN_RELEASES: usize = 256;

/// Less is not worth a wait. It is also all that a build for the CPU keeps by default.
const MOST_CACHED_BYTES: usize = 32 << 20;

static WIRING: Mutex<Wiring> = Mutex::new(Wiring::UNUSED);

/// MLX keeps a freed buffer for a request of the same size, which a growing sequence never makes.
/// On CUDA it is left to do so, because there it gives them up when the GPU's memory runs short.
pub(crate) fn release_freed_buffers() -> Result<()> {
    if memory::cached()? > MOST_CACHED_BYTES && !is_on_cuda() {
        memory::clear_cache()?;
    }
    Ok(())
}

/// While one exists, macOS may not page out MLX's buffers, which would slow a large model many times.
pub(crate) struct Wired(Stream);

impl Wired {
    /// `None` unless `stream` is Metal's, which alone says how much may be wired.
    pub(crate) fn on(stream: &Stream) -> Result<Option<Self>> {
        if !mlx_rs::backend::has_metal() {
            return Ok(None);
        }
        let properties = stream.device().properties()?;
        let Some(&Property::Number(most)) = properties.get("max_recommended_working_set_size")
        else {
            return Ok(None);
        };
        let mut wiring = WIRING.lock().unwrap_or_else(PoisonError::into_inner);
        wiring.hold(|| memory::set_wired_limit(most))?;
        Ok(Some(Self(stream.clone())))
    }
}

impl Drop for Wired {
    fn drop(&mut self) {
        let mut wiring = WIRING.lock().unwrap_or_else(PoisonError::into_inner);
        wiring.release(|limit| {
            // The limit must not shrink under running work. Its failures stay with its arrays.
            let _ = self.0.synchronize();
            let _ = memory::set_wired_limit(limit);
        });
    }
}

/// The limit is the whole process's, so the first holder raises it and the last restores it.
struct Wiring {
    holders: usize,
    earlier_limit: usize,
}

impl Wiring {
    const UNUSED: Self = Self { holders: 0, earlier_limit: 0 };

    /// `raise` returns the limit that it replaced.
    fn hold(&mut self, raise: impl FnOnce() -> Result<usize>) -> Result<()> {
        if self.holders == 0 {
            self.earlier_limit = raise()?;
        }
        self.holders += 1;
        Ok(())
    }

    fn release(&mut self, restore: impl FnOnce(usize)) {
        self.holders -= 1;
        if self.holders == 0 {
            restore(self.earlier_limit);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use mlx_rs::{Error, Result};

    use super::Wiring;

    #[test]
    fn the_users_limit_returns_when_the_last_holder_leaves() -> Result<()> {
        let (limit, mut wiring) = (Cell::new(0), Wiring::UNUSED);
        for users_limit in [7, 9] {
            limit.set(users_limit);
            assert!(wiring.hold(|| Err(Error::other("refused"))).is_err());
            wiring.hold(|| Ok(limit.replace(100)))?;
            wiring.hold(|| Ok(limit.replace(100)))?;
            wiring.release(|earlier| limit.set(earlier));
            assert_eq!(limit.get(), 100);
            wiring.release(|earlier| limit.set(earlier));
            assert_eq!(limit.get(), users_limit);
        }
        Ok(())
    }
}
