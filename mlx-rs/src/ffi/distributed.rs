//! `distributed.h` and `distributed_group.h`.

use std::env;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use super::array::Array;
use super::bind::{bind, handle};
use crate::dtype::Dtype;

static USES_MPI: AtomicBool = AtomicBool::new(false);

handle!(GroupHandle(mlx_distributed_group), freed by mlx_distributed_group_free);

/// MLX asks the loader for `libmpi.dylib`, and macOS does not look in Homebrew's folder.
pub(crate) fn find_homebrews_mpi() {
    const VARIABLE: &str = "MLX_MPI_LIBNAME";
    let library = Path::new("/opt/homebrew/lib/libmpi.dylib");
    if env::consts::OS == "macos" && env::var_os(VARIABLE).is_none() && library.exists() {
        // SAFETY: Rust locks the environment against Rust, and macOS's C library against C.
        unsafe { env::set_var(VARIABLE, library) };
    }
}

/// MLX would finalize MPI when the last array that refers to the group is freed, which may be too
/// early or never. So the group is kept for good, and [`leave`] does it.
pub(crate) fn finalize_mpi_at_exit() {
    USES_MPI.store(true, Ordering::Relaxed);
}

/// Call this at exit, once the streams have been drained.
pub(super) fn leave() {
    if USES_MPI.load(Ordering::Relaxed) {
        // There is nobody left to report a failure to.
        let _ = finalize_mpi();
    }
}

bind! { returning:
    fn is_available = mlx_distributed_is_available(backend: &str) -> bool;
    fn rank = mlx_distributed_group_rank(group: &GroupHandle) -> i32;
    fn size = mlx_distributed_group_size(group: &GroupHandle) -> i32;
}

bind! { plain:
    fn init = mlx_rs_distributed_init(strict: bool, backend: &str) -> GroupHandle;
    fn split = mlx_distributed_group_split(group: &GroupHandle, color: i32, key: i32) -> GroupHandle;
    fn exit_at_once_on_failure = mlx_rs_exit_at_once_on_failure() -> ();
    fn finalize_mpi = mlx_rs_finalize_mpi() -> ();
}

bind! { on_stream:
    fn all_gather = mlx_distributed_all_gather(x: &Array, group: &GroupHandle) -> Array;
    fn all_max = mlx_distributed_all_max(x: &Array, group: &GroupHandle) -> Array;
    fn all_min = mlx_distributed_all_min(x: &Array, group: &GroupHandle) -> Array;
    fn all_sum = mlx_distributed_all_sum(x: &Array, group: &GroupHandle) -> Array;
    fn recv = mlx_distributed_recv(
        shape: &[i32], dtype: Dtype, source: i32, group: &GroupHandle
    ) -> Array;
    fn send = mlx_distributed_send(x: &Array, destination: i32, group: &GroupHandle) -> Array;
    fn sum_scatter = mlx_distributed_sum_scatter(x: &Array, group: &GroupHandle) -> Array;
}
