//! Putting weights where the current device reads them fastest.

use mlx_rs::{Array, Device, DeviceKind, Result, backend, memory};

/// Evaluates `array`. On CUDA it also moves it out of managed memory, which kernels read slowly.
pub(crate) fn to_device(array: Array) -> Result<Array> {
    if !is_on_cuda() {
        return array.eval().map(|()| array);
    }
    // While `array` is held, the product cannot take over its buffer.
    let copy = (&array * 1)?;
    copy.eval()?;
    release(array).map(|()| copy)
}

/// Keeps a buffer of managed memory from being recycled as a later result.
pub(crate) fn release(array: Array) -> Result<()> {
    drop(array);
    if is_on_cuda() { memory::clear_cache() } else { Ok(()) }
}

pub(crate) fn is_on_gpu() -> bool {
    Device::current().kind() == DeviceKind::Gpu
}

pub(crate) fn is_on_cuda() -> bool {
    is_on_gpu() && backend::has_cuda()
}
