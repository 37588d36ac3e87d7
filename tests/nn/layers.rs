//! Every layer, activation, loss and initializer against Python MLX.

use mlx_rs::nn::lora::LoraOptions;
use mlx_rs::nn::losses::*;
use mlx_rs::nn::*;
use mlx_rs::ops::{Quantization, QuantizationMode};
use mlx_rs::prelude::*;

use crate::harness::{Built, Fixture, assert_trees_near, check_all, function, layer, module};
use crate::support;

fn stays_half(_: &str) -> &'static [Dtype] {
    &[Dtype::Bfloat16]
}

#[test]
fn activations() {
    use Activation::*;
    let build = |case: &str| {
        module(match case {
            "celu" => Celu { alpha: 0.7 },
            "elu" => Elu { alpha: 0.7 },
            "gelu" => Gelu,
            "gelu_approx" => GeluApprox,
            "gelu_fast_approx" => GeluFastApprox,
            "glu" => Glu { axis: -1 },
            "hard_shrink" => HardShrink { lambda: 0.7 },
            "hard_tanh" => HardTanh { min: -0.5, max: 2.0 },
            "hardswish" => Hardswish,
            "identity" => Identity,
            "leaky_relu" => LeakyRelu { negative_slope: 0.7 },
            "log_sigmoid" => LogSigmoid,
            "log_softmax" => LogSoftmax { axis: -1 },
            "mish" => Mish,
            "relu" => Relu,
            "relu2" => Relu2,
            "relu6" => Relu6,
            "selu" => Selu,
            "sigmoid" => Sigmoid,
            "silu" => Silu,
            "softmax" => Softmax { axis: -1 },
            "softmin" => Softmin { axis: -1 },
            "softplus" => Softplus,
            "softshrink" => Softshrink { lambda: 0.7 },
            "softsign" => Softsign,
            "step" => Step { threshold: 0.7 },
            "tanh" => Tanh,
            _ => panic!("no test for {case}"),
        })
    };
    check_all("activations", build, stays_half);
}

fn loss(case: &str, x: &[Array]) -> Result<Array> {
    let (a, b) = (&x[0], &x[1]);
    match case {
        "cross_entropy" => cross_entropy(a, b, ()),
        "cross_entropy_probabilities" => cross_entropy(a, &b.softmax(-1)?, ()),
        "cross_entropy_options" => cross_entropy(
            a,
            b,
            CrossEntropyOptions::new().axis(0).label_smoothing(0.2).weights(&x[2]),
        ),
        "binary_cross_entropy" => {
            binary_cross_entropy(a, b, BinaryCrossEntropyOptions::new().weights(&x[2]))
        }
        "binary_cross_entropy_probabilities" => {
            binary_cross_entropy(a, b, BinaryCrossEntropyOptions::new().with_logits(false))
        }
        "cosine_similarity_loss" => cosine_similarity_loss(a, b, ()),
        "gaussian_nll_loss" => {
            gaussian_nll_loss(a, b, &x[2], GaussianNllOptions::new().full(true).eps(0.1))
        }
        "hinge_loss" => hinge_loss(a, b),
        "huber_loss" => huber_loss(a, b, 0.7),
        "kl_div_loss" => kl_div_loss(a, b, -1),
        "l1_loss" => l1_loss(a, b),
        "log_cosh_loss" => log_cosh_loss(a, b),
        "margin_ranking_loss" => margin_ranking_loss(a, b, &x[2], 0.3),
        "mse_loss" => mse_loss(a, b),
        "nll_loss" => nll_loss(a, b, -1),
        "smooth_l1_loss" => smooth_l1_loss(a, b, 0.7),
        "triplet_loss" => triplet_loss(a, b, &x[2], TripletOptions::new().p(3.0).margin(0.5)),
        _ => panic!("no test for {case}"),
    }
}

#[test]
fn losses() {
    let build = |case: &str| layer(case.to_owned(), |case, x| loss(case, x));
    check_all("losses", build, |_| &[Dtype::Float32]);
}

fn quantized<M: Tree>(mut model: M, format: impl Into<Quantization> + Copy) -> Result<M> {
    quantize(&mut model, |_, _| Some(format.into()))?;
    Ok(model)
}

fn adapted<M: Tree>(mut model: M) -> Result<M> {
    lora::attach(&mut model, |_| true, LoraOptions::new().rank(2).scale(3.0))?;
    unfreeze(&mut model);
    Ok(model)
}

fn linear_layer(case: &str) -> Built {
    let no_bias = LinearOptions::new().bias(false);
    let table =
        |table: Embedding| layer(table, |t, x| Ok((t.forward(&x[0])?, t.as_linear(&x[1])?)));
    match case {
        "linear" => module(Linear::new(5, 3, ())?),
        "linear_no_bias" => module(Linear::new(5, 3, no_bias)?),
        "linear_lora" => module(adapted(Linear::new(5, 3, ())?)?),
        "linear_affine" | "linear_mxfp4" | "linear_mxfp8" | "linear_nvfp4" => {
            let mode: QuantizationMode = case.trim_start_matches("linear_").parse()?;
            module(quantized(Linear::new(64, 32, ())?, mode)?)
        }
        "linear_quantized_input" => {
            let mut linear = quantized(Linear::new(64, 32, no_bias)?, QuantizationMode::Nvfp4)?;
            quantize_inputs(&mut linear, |_, _| Some(QuantizationMode::Nvfp4))?;
            module(linear)
        }
        "embedding" => table(Embedding::new(6, 64)?),
        "embedding_affine" => {
            table(quantized(Embedding::new(32, 64)?, Quantization::affine(32, 8)?)?)
        }
        "embedding_lora" => table(adapted(Embedding::new(6, 64)?)?),
        "bilinear" => layer(Bilinear::new(3, 4, 2, ())?, |m, x| m.forward(&x[0], &x[1])),
        "prelu" => module(Prelu::new(4, 0.25)?),
        "sequential" => module(Sequential::new((
            Linear::new(3, 4, ())?,
            Activation::Gelu,
            Linear::new(4, 2, ())?,
        ))),
        _ => panic!("no test for {case}"),
    }
}

#[test]
fn linear_layers() {
    check_all("linear_layers", linear_layer, stays_half);
}

fn spatial_layer(case: &str) -> Built {
    let (conv, transposed) = (ConvOptions::new(), ConvTransposeOptions::new());
    let overlapping = PoolOptions::new().stride([2, 1]).padding(1);
    let mode = if case.starts_with("cubic") { Interpolation::Cubic } else { Interpolation::Linear };
    let resize = UpsampleOptions::from(mode);
    match case {
        "conv1d" => module(Conv1d::new(4, 6, 3, conv.stride(2).padding(1).dilation(2).groups(2))?),
        "conv2d" => {
            module(Conv2d::new(4, 3, [3, 2], conv.stride([2, 1]).padding([1, 0]).bias(false))?)
        }
        "conv3d" => module(Conv3d::new(2, 3, 2, conv.padding(1))?),
        "conv_transpose1d" => module(ConvTranspose1d::new(
            4,
            3,
            3,
            transposed.stride(2).padding(1).output_padding(1),
        )?),
        "conv_transpose2d" => {
            module(ConvTranspose2d::new(4, 2, [2, 3], transposed.stride([2, 1]).dilation([1, 2]))?)
        }
        "conv_transpose3d" => module(ConvTranspose3d::new(2, 2, 2, transposed.stride(2))?),
        "max_pool1d" => module(MaxPool1d::new(3, ())?),
        "max_pool2d" => module(MaxPool2d::new([3, 2], overlapping)?),
        "max_pool3d" => module(MaxPool3d::new(2, ())?),
        "avg_pool1d" => module(AvgPool1d::new(3, ())?),
        "avg_pool2d" => module(AvgPool2d::new([3, 2], overlapping)?),
        "avg_pool3d" => module(AvgPool3d::new(2, ())?),
        "nearest_whole" => module(Upsample::new([2.0, 3.0], ())?),
        "nearest" => module(Upsample::new([1.5, 0.6], ())?),
        "linear_resize" | "cubic_resize" => module(Upsample::new([1.5, 0.6], resize)?),
        "linear_corners" | "cubic_corners" => {
            module(Upsample::new([2.0], resize.align_corners(true))?)
        }
        "linear_antialias" | "cubic_antialias" => {
            module(Upsample::new([0.4, 1.3], resize.antialias(true))?)
        }
        "dropout" => module(Dropout::new(0.3)?),
        "dropout2d" => module(Dropout::channels(0.3, 2)?),
        "dropout3d" => module(Dropout::channels(0.3, 3)?),
        _ => panic!("no test for {case}"),
    }
}

#[test]
fn spatial_layers() {
    check_all("spatial_layers", spatial_layer, stays_half);
}

fn norm(case: &str) -> Built {
    let evaluating = |mut norm: BatchNorm| {
        set_mode(&mut norm, Mode::Eval);
        module(norm)
    };
    match case {
        "layer_norm" => module(LayerNorm::new(6, ())?),
        "layer_norm_no_bias" => {
            module(LayerNorm::new(6, LayerNormOptions::new().eps(0.1).bias(false))?)
        }
        "layer_norm_plain" => module(LayerNorm::new(6, LayerNormOptions::new().affine(false))?),
        "rms_norm" => module(RmsNorm::new(6, RmsNormOptions::new().eps(0.1))?),
        "instance_norm" => module(InstanceNorm::new(6, InstanceNormOptions::new().affine(true))?),
        "group_norm" => module(GroupNorm::new(2, 6, ())?),
        "group_norm_pytorch" => {
            module(GroupNorm::new(2, 6, GroupNormOptions::new().pytorch_compatible(true))?)
        }
        "batch_norm" => module(BatchNorm::new(6, BatchNormOptions::new().momentum(0.3))?),
        "batch_norm_eval" => evaluating(BatchNorm::new(6, ())?),
        "batch_norm_untracked" => evaluating(BatchNorm::new(
            6,
            BatchNormOptions::new().affine(false).track_running_stats(false),
        )?),
        _ => panic!("no test for {case}"),
    }
}

#[test]
fn norms() {
    check_all("norms", norm, stays_half);
}

fn sequence_layer(case: &str, checkpoint: bool) -> Built {
    let lstm = |m: &Lstm, x: &[Array]| m.forward(&x[0], x.get(1).zip(x.get(2)));
    let transformer = |options: TransformerOptions| {
        layer(Transformer::new(8, 2, 1, 2, options.mlp_dims(12).checkpoint(checkpoint))?, |m, x| {
            m.forward(&x[0], &x[1], Mask::None, Mask::Array(&causal_mask(4, 4)?), Mask::None)
        })
    };
    match case {
        "rnn" => module(Rnn::new(8, 3, ())?),
        "rnn_state" => {
            let options = RnnOptions::new().bias(false).nonlinearity(Activation::Relu);
            layer(Rnn::new(8, 3, options)?, |m, x| m.forward(&x[0], x.get(1)))
        }
        "gru" | "gru_state" => layer(Gru::new(8, 3, ())?, |m, x| m.forward(&x[0], x.get(1))),
        "lstm" => layer(Lstm::new(8, 3, ())?, lstm),
        "lstm_state" => layer(Lstm::new(8, 3, RecurrentOptions::new().bias(false))?, lstm),
        "rope" => layer(Rope::new(8, ())?, |m, x| m.apply(&x[0], 0)),
        "rope_options" => {
            // With a base of 100, the two pairs take 1 and 10 positions to turn by a radian.
            let freqs = Array::from_slice(&[1.0f32, 10.0], [2])?;
            let options = RopeOptions::new().traditional(true).freqs(freqs).scale(0.5);
            layer(Rope::new(4, options)?, |m, x| m.apply(&x[0], 5))
        }
        "sinusoidal" => module(SinusoidalPositionalEncoding::new(8, ())?),
        "sinusoidal_options" => {
            let options = SinusoidalOptions::new().min_freq(0.01).max_freq(2.0).scale(1.0);
            module(SinusoidalPositionalEncoding::new(6, options.cos_first(true).full_turns(true))?)
        }
        "alibi" => function(|x| alibi(&x[0], 4)),
        "attention" => {
            let inputs = MultiHeadAttentionOptions::new()
                .query_input_dims(8)
                .key_input_dims(8)
                .value_input_dims(6);
            let options = inputs.value_dims(10).value_output_dims(5).bias(true);
            layer(MultiHeadAttention::new(4, 2, options)?, |m, x| {
                m.forward(&x[0], &x[1], &x[2], Mask::None)
            })
        }
        "transformer" => transformer(TransformerOptions::new()),
        "transformer_post_norm" => transformer(
            TransformerOptions::new().norm_first(false).activation(Activation::Gelu).dropout(0.2),
        ),
        _ => panic!("no test for {case}"),
    }
}

#[test]
fn sequence_layers() {
    check_all("sequence_layers", |case| sequence_layer(case, false), stays_half);
}

#[test]
fn checkpointing_changes_no_value_or_gradient() {
    check_all("sequence_layers", |case| sequence_layer(case, true), stays_half);
}

fn initial_values(case: &str) -> Result<Box<dyn Tree>> {
    let (init, shape): (_, &[i32]) = match case {
        "constant" => (Init::Constant(0.5), &[6, 2, 4]),
        "normal" => (Init::Normal { mean: 1.0, std: 2.0 }, &[6, 2, 4]),
        "uniform" => (Init::Uniform { low: -1.0, high: 3.0 }, &[6, 2, 4]),
        "identity" => (Init::Identity, &[3, 3]),
        "glorot_normal" => (Init::GlorotNormal { gain: 2.0 }, &[6, 2, 4]),
        "glorot_uniform" => (Init::GlorotUniform { gain: 2.0 }, &[6, 2, 4]),
        "he_normal" => (Init::HeNormal { fan: Fan::In, gain: 2.0 }, &[6, 2, 4]),
        "he_uniform" => (Init::HeUniform { fan: Fan::Out, gain: 2.0 }, &[6, 2, 4]),
        "sparse" => (Init::Sparse { sparsity: 0.3, mean: 1.0, std: 2.0 }, &[4, 8]),
        "orthogonal" => (Init::Orthogonal { gain: 2.0 }, &[4, 4]),
        "layers" => {
            // Python counts the channels of all groups in the fan-in.
            let as_in_python = |conv| mlx_rs::tree::map(&conv, |array| array / 2f64.sqrt());
            return Ok(Box::new((
                Linear::new(3, 2, ())?,
                Embedding::new(3, 2)?,
                Bilinear::new(2, 3, 2, ())?,
                as_in_python(Conv2d::new(4, 2, 3, ConvOptions::new().groups(2))?)?,
                ConvTranspose1d::new(3, 2, 2, ())?,
                Rnn::new(2, 3, ())?,
                Gru::new(2, 3, ())?,
                Lstm::new(2, 3, ())?,
            )));
        }
        _ => panic!("no test for {case}"),
    };
    Ok(Box::new([init.draw(shape, Dtype::Float32)?]))
}

#[test]
fn a_seed_gives_the_initial_values_of_python_mlx() {
    support::isolated(|| {
        let fixture = Fixture::open("init")?;
        for case in fixture.cases() {
            random::seed(7)?;
            assert_trees_near(case, &initial_values(case)?, &fixture.named(case, "out"), 1e-5);
        }
        Ok(())
    });
}
