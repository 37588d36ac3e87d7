//! Every function in mlx-c's headers is either bound or listed here with a reason.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::support;

/// A reason, and the functions that it applies to, without `mlx_`. A final `*` matches any ending.
const UNBOUND: &[(&str, &str)] = &[
    (
        "an overload: the form that takes a list of axes is bound",
        "all all_axis any any_axis count_nonzero count_nonzero_axis expand_dims flip flip_axis
         logsumexp logsumexp_axis max max_axis mean mean_axis median median_axis min min_axis prod
         prod_axis roll_axis softmax softmax_axis squeeze_axis std std_axis sum sum_axis var var_axis",
    ),
    (
        "an overload: the form that takes an axis is bound, and `..` flattens first",
        "argmax argmin argpartition argsort cummax cummin cumprod cumsum logcumsumexp partition
         repeat sort stack take topk unstack",
    ),
    (
        "an overload: the form with more arguments is bound",
        "gather_single scatter_single scatter_add_single scatter_max_single scatter_min_single
         scatter_prod_single linspace pad_symmetric conv1d conv2d conv3d conv_transpose* fft_fft
         fft_fft2 fft_ifft fft_ifft2 fft_irfft fft_irfft2 fft_rfft fft_rfft2 random_categorical
         random_normal export_function imported_function_apply custom_vjp compile",
    ),
    (
        "an overload that takes a shape from an array",
        "ones_like_dtype zeros_like_dtype distributed_recv_like",
    ),
    ("the exporter is given positional arguments only", "function_exporter_apply_kwargs"),
    (
        "built from `sum`, so that half precision is added up in `f32`",
        "trace trace_axes vecdot",
    ),
    (
        "the shim has its own, which mend MLX's rules and keep attention's scores in `f32`",
        "vjp jvp value_and_grad detail_vmap_* checkpoint custom_function
         fast_scaled_dot_product_attention",
    ),
    (
        "the shim compiles a function once for all threads",
        "enable_compile disable_compile set_compile_mode detail_compile* compile_cache_free",
    ),
    (
        "files are read and written in Rust",
        "load* save* io_* map_string_to_string_* map_string_to_array_iterator_*",
    ),
    ("the random key is kept in Rust", "random_seed"),
    (
        "the shim allocates, describes and reads arrays, in one call and with checks",
        "array_new* array_set_* array_item* array_data_* array_size array_nbytes array_ndim
         array_shape array_strides array_dim array_dtype array_is_* dtype_size",
    ),
    (
        "the shim guards the graph, schedules it and waits outside the lock",
        "eval async_eval array_eval array_wait",
    ),
    ("the shim's forms wait without the lock", "clear_cache set_cache_limit distributed_init"),
    ("the shim returns the text instead of writing to a `FILE`", "export_to_dot print_graph"),
    ("it raises errors from C; they are only received here", "error"),
    (
        "streams are pooled and scoped in Rust, and the shim sets MLX's defaults",
        "stream_new_device get_default_* set_default_* default_cpu_stream_new default_gpu_stream_new",
    ),
    (
        "Rust already holds the answer",
        "array_tostring device_tostring device_equal device_get_* device_is_available
         device_info_has_key stream_tostring stream_equal stream_get_device node_namer_get_name",
    ),
    (
        "it makes an empty handle, which is all zeros, or overwrites a live one, which can leak",
        "compile_cache_new device_new device_set device_info_new distributed_group_new stream_new
         stream_set string_new string_set map_string_to_array_set",
    ),
    (
        "closures are made with a payload, and the shim's rules are plain closures",
        "closure_new* closure_set closure_kwargs_* closure_value_and_grad_* closure_custom_*",
    ),
    (
        "another way to fill or read a container, or a container that no bound function takes",
        "vector_array_* vector_vector_array_* vector_int_* vector_string_* string_new_data",
    ),
];

#[test]
fn every_c_function_is_bound_or_listed() {
    let headers = Path::new(env!("MLX_INCLUDE")).join("mlx/c");
    let bindings = Path::new(env!("CARGO_MANIFEST_DIR")).join("mlx-rs/src/ffi");
    if !headers.is_dir() || !bindings.is_dir() {
        return support::skip(
            "the headers and the sources are on the machine that built this test",
        );
    }
    let declared = names(&headers, |after| after.starts_with('('));
    let bound = names(&bindings, |_| true);
    assert!(declared.len() > 500 && declared.contains("matmul"), "the headers were not understood");

    let unbound: Vec<_> = declared.difference(&bound).collect();
    let patterns = || UNBOUND.iter().flat_map(|(_, patterns)| patterns.split_whitespace());
    let matches = |pattern: &str, name: &str| match pattern.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == pattern,
    };
    let unlisted: Vec<_> =
        unbound.iter().filter(|name| !patterns().any(|pattern| matches(pattern, name))).collect();
    let stale: Vec<_> =
        patterns().filter(|pattern| !unbound.iter().any(|name| matches(pattern, name))).collect();
    assert!(unlisted.is_empty(), "neither bound nor listed: {unlisted:?}");
    assert!(stale.is_empty(), "listed, but bound or no longer declared: {stale:?}");
    println!("{} of {} functions are bound", declared.len() - unbound.len(), declared.len());
}

/// The identifiers that start with `mlx_` in a folder's code, where `accept` likes what follows.
fn names(folder: &Path, accept: fn(&str) -> bool) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            names.extend(self::names(&path, accept));
            continue;
        }
        let text = fs::read_to_string(path).unwrap();
        let is_code = |line: &&str| !line.trim_start().starts_with(['/', '*']);
        for line in text.lines().filter(is_code) {
            for (start, prefix) in line.match_indices("mlx_") {
                let rest = &line[start + prefix.len()..];
                let after =
                    rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
                if accept(after) {
                    names.insert(rest[..rest.len() - after.len()].to_owned());
                }
            }
        }
    }
    names
}
