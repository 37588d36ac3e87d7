//! `fft.h`.

use super::array::Array;
use super::bind::bind;

pub(crate) use mlx_sys::{
    MLX_FFT_NORM_BACKWARD as BACKWARD, MLX_FFT_NORM_FORWARD as FORWARD, MLX_FFT_NORM_ORTHO as ORTHO,
};

bind! { on_stream:
    fn fftfreq = mlx_fft_fftfreq(n: i32, d: f64) -> Array;
    fn fftn = mlx_fft_fftn(a: &Array, n: &[i32], axes: &[i32], norm: u32) -> Array;
    fn fftshift = mlx_fft_fftshift(a: &Array, axes: &[i32]) -> Array;
    fn ifftn = mlx_fft_ifftn(a: &Array, n: &[i32], axes: &[i32], norm: u32) -> Array;
    fn ifftshift = mlx_fft_ifftshift(a: &Array, axes: &[i32]) -> Array;
    fn irfftn = mlx_fft_irfftn(a: &Array, n: &[i32], axes: &[i32], norm: u32) -> Array;
    fn istft = mlx_rs_istft(
        frames: &Array, n_fft: i32, hop_length: i32, window: Option<&Array>, center: bool,
        norm: u32, onesided: bool, length: Option<i32>
    ) -> Array;
    fn rfftfreq = mlx_fft_rfftfreq(n: i32, d: f64) -> Array;
    fn rfftn = mlx_fft_rfftn(a: &Array, n: &[i32], axes: &[i32], norm: u32) -> Array;
    fn stft = mlx_rs_stft(
        signal: &Array, n_fft: i32, hop_length: i32, window: Option<&Array>, norm: u32,
        onesided: bool
    ) -> Array;
}
