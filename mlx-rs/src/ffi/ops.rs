//! `ops.h`.

use super::array::{Array, ArrayList, Arrays};
use super::bind::bind;
use crate::dtype::Dtype;

bind! { on_stream:
    fn abs = mlx_abs(a: &Array) -> Array;
    fn add = mlx_add(a: &Array, b: &Array) -> Array;
    fn addmm = mlx_addmm(c: &Array, a: &Array, b: &Array, alpha: f32, beta: f32) -> Array;
    fn all_axes = mlx_all_axes(a: &Array, axes: &[i32], keepdims: bool) -> Array;
    fn allclose = mlx_allclose(
        a: &Array, b: &Array, rtol: f64, atol: f64, equal_nan: bool
    ) -> Array;
    fn any_axes = mlx_any_axes(a: &Array, axes: &[i32], keepdims: bool) -> Array;
    fn arange = mlx_arange(start: f64, stop: f64, step: f64, dtype: Dtype) -> Array;
    fn arccos = mlx_arccos(a: &Array) -> Array;
    fn arccosh = mlx_arccosh(a: &Array) -> Array;
    fn arcsin = mlx_arcsin(a: &Array) -> Array;
    fn arcsinh = mlx_arcsinh(a: &Array) -> Array;
    fn arctan = mlx_arctan(a: &Array) -> Array;
    fn arctan2 = mlx_arctan2(a: &Array, b: &Array) -> Array;
    fn arctanh = mlx_arctanh(a: &Array) -> Array;
    fn argmax_axis = mlx_argmax_axis(a: &Array, axis: i32, keepdims: bool) -> Array;
    fn argmin_axis = mlx_argmin_axis(a: &Array, axis: i32, keepdims: bool) -> Array;
    fn argpartition_axis = mlx_argpartition_axis(a: &Array, kth: i32, axis: i32) -> Array;
    fn argsort_axis = mlx_argsort_axis(a: &Array, axis: i32) -> Array;
    fn array_equal = mlx_array_equal(a: &Array, b: &Array, equal_nan: bool) -> Array;
    fn as_strided = mlx_as_strided(
        a: &Array, shape: &[i32], strides: &[i64], offset: usize
    ) -> Array;
    fn astype = mlx_astype(a: &Array, dtype: Dtype) -> Array;
    fn atleast_1d = mlx_atleast_1d(a: &Array) -> Array;
    fn atleast_2d = mlx_atleast_2d(a: &Array) -> Array;
    fn atleast_3d = mlx_atleast_3d(a: &Array) -> Array;
    fn bartlett = mlx_bartlett(m: i32) -> Array;
    fn bitwise_and = mlx_bitwise_and(a: &Array, b: &Array) -> Array;
    fn bitwise_invert = mlx_bitwise_invert(a: &Array) -> Array;
    fn bitwise_or = mlx_bitwise_or(a: &Array, b: &Array) -> Array;
    fn bitwise_xor = mlx_bitwise_xor(a: &Array, b: &Array) -> Array;
    fn blackman = mlx_blackman(m: i32) -> Array;
    fn block_masked_mm = mlx_block_masked_mm(
        a: &Array, b: &Array, block_size: i32, mask_out: Option<&Array>, mask_lhs: Option<&Array>,
        mask_rhs: Option<&Array>
    ) -> Array;
    fn broadcast_arrays = mlx_broadcast_arrays(inputs: &ArrayList) -> Arrays;
    fn broadcast_to = mlx_broadcast_to(a: &Array, shape: &[i32]) -> Array;
    fn ceil = mlx_ceil(a: &Array) -> Array;
    fn clip = mlx_clip(a: &Array, a_min: Option<&Array>, a_max: Option<&Array>) -> Array;
    fn concatenate_axis = mlx_concatenate_axis(arrays: &ArrayList, axis: i32) -> Array;
    fn concatenate = mlx_concatenate(arrays: &ArrayList) -> Array;
    fn conjugate = mlx_conjugate(a: &Array) -> Array;
    fn contiguous = mlx_contiguous(a: &Array, allow_col_major: bool) -> Array;
    fn conv_general = mlx_conv_general(
        input: &Array, weight: &Array, stride: &[i32], padding_lo: &[i32], padding_hi: &[i32],
        kernel_dilation: &[i32], input_dilation: &[i32], groups: i32, flip: bool
    ) -> Array;
    fn copy = mlx_copy(a: &Array) -> Array;
    fn cos = mlx_cos(a: &Array) -> Array;
    fn cosh = mlx_cosh(a: &Array) -> Array;
    fn count_nonzero_axes = mlx_count_nonzero_axes(
        a: &Array, axes: &[i32], keepdims: bool
    ) -> Array;
    fn cummax_axis = mlx_cummax_axis(a: &Array, axis: i32, reverse: bool, inclusive: bool) -> Array;
    fn cummin_axis = mlx_cummin_axis(a: &Array, axis: i32, reverse: bool, inclusive: bool) -> Array;
    fn cumprod_axis = mlx_cumprod_axis(
        a: &Array, axis: i32, reverse: bool, inclusive: bool, dtype: Option<Dtype>
    ) -> Array;
    fn cumsum_axis = mlx_cumsum_axis(
        a: &Array, axis: i32, reverse: bool, inclusive: bool, dtype: Option<Dtype>
    ) -> Array;
    fn degrees = mlx_degrees(a: &Array) -> Array;
    fn dequantize = mlx_dequantize(
        w: &Array, scales: &Array, biases: Option<&Array>, group_size: Option<i32>,
        bits: Option<i32>, mode: &str, global_scale: Option<&Array>, dtype: Option<Dtype>
    ) -> Array;
    fn diag = mlx_diag(a: &Array, k: i32) -> Array;
    fn diagonal = mlx_diagonal(a: &Array, offset: i32, axis1: i32, axis2: i32) -> Array;
    fn diff = mlx_diff(a: &Array, n: i32, axis: i32) -> Array;
    fn divide = mlx_divide(a: &Array, b: &Array) -> Array;
    fn divmod = mlx_divmod(a: &Array, b: &Array) -> Arrays;
    fn einsum = mlx_einsum(subscripts: &str, operands: &ArrayList) -> Array;
    fn equal = mlx_equal(a: &Array, b: &Array) -> Array;
    fn erf = mlx_erf(a: &Array) -> Array;
    fn erfinv = mlx_erfinv(a: &Array) -> Array;
    fn exp = mlx_exp(a: &Array) -> Array;
    fn expand_dims_axes = mlx_expand_dims_axes(a: &Array, axes: &[i32]) -> Array;
    fn expm1 = mlx_expm1(a: &Array) -> Array;
    fn eye = mlx_eye(n: i32, m: i32, k: i32, dtype: Dtype) -> Array;
    fn flatten = mlx_flatten(a: &Array, start_axis: i32, end_axis: i32) -> Array;
    fn flip_axes = mlx_flip_axes(a: &Array, axes: &[i32]) -> Array;
    fn floor = mlx_floor(a: &Array) -> Array;
    fn floor_divide = mlx_floor_divide(a: &Array, b: &Array) -> Array;
    fn from_fp8 = mlx_from_fp8(x: &Array, dtype: Dtype) -> Array;
    fn full = mlx_full(shape: &[i32], vals: &Array, dtype: Dtype) -> Array;
    fn full_like = mlx_full_like(a: &Array, vals: &Array, dtype: Dtype) -> Array;
    fn gather = mlx_gather(
        a: &Array, indices: &ArrayList, axes: &[i32], slice_sizes: &[i32]
    ) -> Array;
    fn gather_mm = mlx_gather_mm(
        a: &Array, b: &Array, lhs_indices: Option<&Array>, rhs_indices: Option<&Array>,
        sorted_indices: bool
    ) -> Array;
    fn gather_qmm = mlx_gather_qmm(
        x: &Array, w: &Array, scales: &Array, biases: Option<&Array>, lhs_indices: Option<&Array>,
        rhs_indices: Option<&Array>, transpose: bool, group_size: Option<i32>, bits: Option<i32>,
        mode: &str, sorted_indices: bool
    ) -> Array;
    fn gather_qqmm = mlx_gather_qqmm(
        x: &Array, w: &Array, scales_w: Option<&Array>, lhs_indices: Option<&Array>,
        rhs_indices: Option<&Array>, group_size: Option<i32>, bits: Option<i32>, mode: &str,
        global_scale_x: Option<&Array>, global_scale_w: Option<&Array>, sorted_indices: bool
    ) -> Array;
    fn greater = mlx_greater(a: &Array, b: &Array) -> Array;
    fn greater_equal = mlx_greater_equal(a: &Array, b: &Array) -> Array;
    fn hadamard_transform = mlx_hadamard_transform(a: &Array, scale: Option<f32>) -> Array;
    fn hamming = mlx_hamming(m: i32) -> Array;
    fn hanning = mlx_hanning(m: i32) -> Array;
    fn identity = mlx_identity(n: i32, dtype: Dtype) -> Array;
    fn imag = mlx_imag(a: &Array) -> Array;
    fn inner = mlx_inner(a: &Array, b: &Array) -> Array;
    fn isclose = mlx_isclose(a: &Array, b: &Array, rtol: f64, atol: f64, equal_nan: bool) -> Array;
    fn isfinite = mlx_isfinite(a: &Array) -> Array;
    fn isinf = mlx_isinf(a: &Array) -> Array;
    fn isnan = mlx_isnan(a: &Array) -> Array;
    fn isneginf = mlx_isneginf(a: &Array) -> Array;
    fn isposinf = mlx_isposinf(a: &Array) -> Array;
    fn kron = mlx_kron(a: &Array, b: &Array) -> Array;
    fn left_shift = mlx_left_shift(a: &Array, b: &Array) -> Array;
    fn less = mlx_less(a: &Array, b: &Array) -> Array;
    fn less_equal = mlx_less_equal(a: &Array, b: &Array) -> Array;
    fn linspace_endpoint = mlx_linspace_endpoint(
        start: f64, stop: f64, num: i32, endpoint: bool, dtype: Dtype
    ) -> Array;
    fn log = mlx_log(a: &Array) -> Array;
    fn log10 = mlx_log10(a: &Array) -> Array;
    fn log1p = mlx_log1p(a: &Array) -> Array;
    fn log2 = mlx_log2(a: &Array) -> Array;
    fn logaddexp = mlx_logaddexp(a: &Array, b: &Array) -> Array;
    fn logcumsumexp_axis = mlx_logcumsumexp_axis(
        a: &Array, axis: i32, reverse: bool, inclusive: bool
    ) -> Array;
    fn logical_and = mlx_logical_and(a: &Array, b: &Array) -> Array;
    fn logical_not = mlx_logical_not(a: &Array) -> Array;
    fn logical_or = mlx_logical_or(a: &Array, b: &Array) -> Array;
    fn logical_xor = mlx_logical_xor(a: &Array, b: &Array) -> Array;
    fn logsumexp_axes = mlx_logsumexp_axes(a: &Array, axes: &[i32], keepdims: bool) -> Array;
    fn masked_scatter = mlx_masked_scatter(a: &Array, mask: &Array, src: &Array) -> Array;
    fn matmul = mlx_matmul(a: &Array, b: &Array) -> Array;
    fn max_axes = mlx_max_axes(a: &Array, axes: &[i32], keepdims: bool) -> Array;
    fn maximum = mlx_maximum(a: &Array, b: &Array) -> Array;
    fn mean_axes = mlx_mean_axes(a: &Array, axes: &[i32], keepdims: bool) -> Array;
    fn median_axes = mlx_median_axes(a: &Array, axes: &[i32], keepdims: bool) -> Array;
    fn meshgrid = mlx_meshgrid(arrays: &ArrayList, sparse: bool, indexing: &str) -> Arrays;
    fn min_axes = mlx_min_axes(a: &Array, axes: &[i32], keepdims: bool) -> Array;
    fn minimum = mlx_minimum(a: &Array, b: &Array) -> Array;
    fn moveaxis = mlx_moveaxis(a: &Array, source: i32, destination: i32) -> Array;
    fn multiply = mlx_multiply(a: &Array, b: &Array) -> Array;
    fn nan_to_num = mlx_nan_to_num(
        a: &Array, nan: f32, posinf: Option<f32>, neginf: Option<f32>
    ) -> Array;
    fn negative = mlx_negative(a: &Array) -> Array;
    fn not_equal = mlx_not_equal(a: &Array, b: &Array) -> Array;
    fn number_of_elements = mlx_number_of_elements(
        a: &Array, axes: &[i32], inverted: bool, dtype: Dtype
    ) -> Array;
    fn ones = mlx_ones(shape: &[i32], dtype: Dtype) -> Array;
    fn ones_like = mlx_ones_like(a: &Array) -> Array;
    fn outer = mlx_outer(a: &Array, b: &Array) -> Array;
    fn pad = mlx_pad(
        a: &Array, axes: &[i32], low_pad_size: &[i32], high_pad_size: &[i32], pad_value: &Array,
        mode: &str
    ) -> Array;
    fn partition_axis = mlx_partition_axis(a: &Array, kth: i32, axis: i32) -> Array;
    fn positive = mlx_positive(a: &Array) -> Array;
    fn power = mlx_power(a: &Array, b: &Array) -> Array;
    fn prod_axes = mlx_prod_axes(a: &Array, axes: &[i32], keepdims: bool) -> Array;
    fn put_along_axis = mlx_put_along_axis(
        a: &Array, indices: &Array, values: &Array, axis: i32
    ) -> Array;
    fn qqmm = mlx_qqmm(
        x: &Array, w: &Array, w_scales: Option<&Array>, group_size: Option<i32>, bits: Option<i32>,
        mode: &str, global_scale_x: Option<&Array>, global_scale_w: Option<&Array>
    ) -> Array;
    fn quantize = mlx_quantize(
        w: &Array, group_size: Option<i32>, bits: Option<i32>, mode: &str,
        global_scale: Option<&Array>
    ) -> Arrays;
    fn quantized_matmul = mlx_quantized_matmul(
        x: &Array, w: &Array, scales: &Array, biases: Option<&Array>, transpose: bool,
        group_size: Option<i32>, bits: Option<i32>, mode: &str
    ) -> Array;
    fn radians = mlx_radians(a: &Array) -> Array;
    fn real = mlx_real(a: &Array) -> Array;
    fn reciprocal = mlx_reciprocal(a: &Array) -> Array;
    fn remainder = mlx_remainder(a: &Array, b: &Array) -> Array;
    fn repeat_axis = mlx_repeat_axis(arr: &Array, repeats: i32, axis: i32) -> Array;
    fn reshape = mlx_reshape(a: &Array, shape: &[i32]) -> Array;
    fn right_shift = mlx_right_shift(a: &Array, b: &Array) -> Array;
    fn roll_axes = mlx_roll_axes(a: &Array, shift: &[i32], axes: &[i32]) -> Array;
    fn roll = mlx_roll(a: &Array, shift: &[i32]) -> Array;
    fn round = mlx_round(a: &Array, decimals: i32) -> Array;
    fn rsqrt = mlx_rsqrt(a: &Array) -> Array;
    fn scatter = mlx_scatter(
        a: &Array, indices: &ArrayList, updates: &Array, axes: &[i32]
    ) -> Array;
    fn scatter_add = mlx_scatter_add(
        a: &Array, indices: &ArrayList, updates: &Array, axes: &[i32]
    ) -> Array;
    fn scatter_add_axis = mlx_scatter_add_axis(
        a: &Array, indices: &Array, values: &Array, axis: i32
    ) -> Array;
    fn scatter_max = mlx_scatter_max(
        a: &Array, indices: &ArrayList, updates: &Array, axes: &[i32]
    ) -> Array;
    fn scatter_min = mlx_scatter_min(
        a: &Array, indices: &ArrayList, updates: &Array, axes: &[i32]
    ) -> Array;
    fn scatter_prod = mlx_scatter_prod(
        a: &Array, indices: &ArrayList, updates: &Array, axes: &[i32]
    ) -> Array;
    fn searchsorted = mlx_searchsorted(
        sorted_sequence: &Array, values: &Array, side: &str
    ) -> Array;
    fn segmented_mm = mlx_segmented_mm(a: &Array, b: &Array, segments: &Array) -> Array;
    fn sigmoid = mlx_sigmoid(a: &Array) -> Array;
    fn sign = mlx_sign(a: &Array) -> Array;
    fn sin = mlx_sin(a: &Array) -> Array;
    fn sinh = mlx_sinh(a: &Array) -> Array;
    fn slice = mlx_slice(a: &Array, start: &[i32], stop: &[i32], strides: &[i32]) -> Array;
    fn slice_dynamic = mlx_slice_dynamic(
        a: &Array, start: &Array, axes: &[i32], slice_size: &[i32]
    ) -> Array;
    fn slice_update = mlx_slice_update(
        src: &Array, update: &Array, start: &[i32], stop: &[i32], strides: &[i32]
    ) -> Array;
    fn slice_update_dynamic = mlx_slice_update_dynamic(
        src: &Array, update: &Array, start: &Array, axes: &[i32]
    ) -> Array;
    fn slice_update_add = mlx_slice_update_add(
        src: &Array, update: &Array, start: &[i32], stop: &[i32], strides: &[i32]
    ) -> Array;
    fn slice_update_max = mlx_slice_update_max(
        src: &Array, update: &Array, start: &[i32], stop: &[i32], strides: &[i32]
    ) -> Array;
    fn slice_update_min = mlx_slice_update_min(
        src: &Array, update: &Array, start: &[i32], stop: &[i32], strides: &[i32]
    ) -> Array;
    fn slice_update_prod = mlx_slice_update_prod(
        src: &Array, update: &Array, start: &[i32], stop: &[i32], strides: &[i32]
    ) -> Array;
    fn softmax_axes = mlx_softmax_axes(a: &Array, axes: &[i32], precise: bool) -> Array;
    fn sort_axis = mlx_sort_axis(a: &Array, axis: i32) -> Array;
    fn split = mlx_split(a: &Array, num_splits: i32, axis: i32) -> Arrays;
    fn split_sections = mlx_split_sections(a: &Array, indices: &[i32], axis: i32) -> Arrays;
    fn sqrt = mlx_sqrt(a: &Array) -> Array;
    fn square = mlx_square(a: &Array) -> Array;
    fn squeeze_axes = mlx_squeeze_axes(a: &Array, axes: &[i32]) -> Array;
    fn squeeze = mlx_squeeze(a: &Array) -> Array;
    fn stack_axis = mlx_stack_axis(arrays: &ArrayList, axis: i32) -> Array;
    fn std_axes = mlx_std_axes(a: &Array, axes: &[i32], keepdims: bool, ddof: i32) -> Array;
    fn stop_gradient = mlx_stop_gradient(a: &Array) -> Array;
    fn subtract = mlx_subtract(a: &Array, b: &Array) -> Array;
    fn sum_axes = mlx_sum_axes(a: &Array, axes: &[i32], keepdims: bool) -> Array;
    fn swapaxes = mlx_swapaxes(a: &Array, axis1: i32, axis2: i32) -> Array;
    fn take_axis = mlx_take_axis(a: &Array, indices: &Array, axis: i32) -> Array;
    fn take_along_axis = mlx_take_along_axis(a: &Array, indices: &Array, axis: i32) -> Array;
    fn tan = mlx_tan(a: &Array) -> Array;
    fn tanh = mlx_tanh(a: &Array) -> Array;
    fn tensordot = mlx_tensordot(a: &Array, b: &Array, axes_a: &[i32], axes_b: &[i32]) -> Array;
    fn tensordot_axis = mlx_tensordot_axis(a: &Array, b: &Array, axis: i32) -> Array;
    fn tile = mlx_tile(arr: &Array, reps: &[i32]) -> Array;
    fn to_fp8 = mlx_to_fp8(x: &Array) -> Array;
    fn topk_axis = mlx_topk_axis(a: &Array, k: i32, axis: i32) -> Array;
    fn transpose_axes = mlx_transpose_axes(a: &Array, axes: &[i32]) -> Array;
    fn transpose = mlx_transpose(a: &Array) -> Array;
    fn tri = mlx_tri(n: i32, m: i32, k: i32, dtype: Dtype) -> Array;
    fn tril = mlx_tril(x: &Array, k: i32) -> Array;
    fn triu = mlx_triu(x: &Array, k: i32) -> Array;
    fn trunc = mlx_trunc(a: &Array) -> Array;
    fn unflatten = mlx_unflatten(a: &Array, axis: i32, shape: &[i32]) -> Array;
    fn unique = mlx_rs_unique(a: &Array, size: i32, fill: Option<&Array>) -> Arrays;
    fn unstack_axis = mlx_unstack_axis(a: &Array, axis: i32) -> Arrays;
    fn var_axes = mlx_var_axes(a: &Array, axes: &[i32], keepdims: bool, ddof: i32) -> Array;
    fn view = mlx_view(a: &Array, dtype: Dtype) -> Array;
    fn select = mlx_where(condition: &Array, x: &Array, y: &Array) -> Array;
    fn zeros = mlx_zeros(shape: &[i32], dtype: Dtype) -> Array;
    fn zeros_like = mlx_zeros_like(a: &Array) -> Array;
}

bind! { plain:
    fn depends = mlx_depends(inputs: &ArrayList, dependencies: &ArrayList) -> Arrays;
}
