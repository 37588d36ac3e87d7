//! Operations on arrays: their values, their guards and the forms in which they are called.

#[path = "../support/mod.rs"]
mod support;

mod audio;
mod bad_axes;
mod bounds;
mod call_forms;
mod complex_derivatives;
mod conv;
mod conv_model;
mod coverage;
mod custom_kernels;
mod derivatives;
mod edges;
mod elementwise;
mod fast;
mod fft;
mod harness;
mod index_model;
mod indexing;
mod large;
mod linalg;
mod ndarray_conversions;
mod precision;
mod products;
mod quantized;
mod quantized_shapes;
mod random;
mod reductions;
mod sequences;
mod shapes;
mod views;
