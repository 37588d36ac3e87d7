//! The shim's released functions that mlx-rs itself no longer calls.

use std::ffi::c_int;

use mlx_rs::prelude::*;
use mlx_sys::*;

use crate::support::isolated;

/// A strided view, which MLX has no vmap rule for.
unsafe extern "C" fn every_other(result: *mut mlx_array, x: mlx_array) -> c_int {
    // SAFETY: the arguments are MLX's own, and the view stays inside four elements.
    unsafe {
        let stream = mlx_default_cpu_stream_new();
        let status = mlx_as_strided(result, x, &2, 1, &2, 1, 0, stream);
        mlx_stream_free(stream);
        status
    }
}

#[test]
fn mlx_s_own_vmap_can_be_given_our_rules() {
    isolated(|| {
        let columns =
            Device::cpu().scope(|| ops::arange(0, 8, 1, Dtype::Int32)?.reshape([4, 2]))?;
        // SAFETY: no other thread uses MLX, and the process ends before a leak matters.
        let mapped = unsafe {
            let inputs = mlx_vector_array_new_value(columns.into_raw());
            let function = mlx_closure_new_unary(Some(every_other));
            let (mut from, mut to, mut outputs, mut first) = Default::default();
            assert_eq!(mlx_detail_vmap_trace(&mut from, &mut to, function, inputs, &1, 1), 0);
            assert_eq!(mlx_rs_graph_guard_batching(to, from), 0);
            assert_eq!(mlx_detail_vmap_replace(&mut outputs, inputs, from, to, &1, 1, &0, 1), 0);
            assert_eq!(mlx_rs_graph_pack_constants(outputs), 0);
            assert_eq!(mlx_vector_array_get(&mut first, outputs, 0), 0);
            Array::from_raw(first)?
        };
        assert_eq!(mapped.to_vec::<i32>()?, [0, 4, 1, 5]);
        Ok(())
    });
}
