//! `memory.h`.

use super::bind::bind;

bind! { plain:
    fn active_memory = mlx_get_active_memory() -> usize;
    fn peak_memory = mlx_get_peak_memory() -> usize;
    fn cache_memory = mlx_get_cache_memory() -> usize;
    fn memory_limit = mlx_get_memory_limit() -> usize;
    fn reset_peak_memory = mlx_reset_peak_memory() -> ();
    fn clear_cache = mlx_rs_clear_cache() -> ();
    fn set_memory_limit = mlx_set_memory_limit(bytes: usize) -> usize;
    fn set_cache_limit = mlx_rs_set_cache_limit(bytes: usize) -> usize;
    fn set_wired_limit = mlx_set_wired_limit(bytes: usize) -> usize;
}
