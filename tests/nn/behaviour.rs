//! Properties that no single recorded case shows.

use std::thread;

use mlx_rs::nn::losses::*;
use mlx_rs::nn::*;
use mlx_rs::prelude::*;

use crate::harness::{assert_near, seeded, snapshot, values};

fn array(values: &[f32]) -> Result<Array> {
    Array::from_slice(values, values.len())
}

#[test]
fn half_precision_inputs_stay_so_beside_float32_parameters() {
    seeded(|| {
        let layers: [Box<dyn Module>; 6] = [
            Box::new(RmsNorm::new(4, ())?),
            Box::new(LayerNorm::new(4, ())?),
            Box::new(GroupNorm::new(2, 4, ())?),
            Box::new(InstanceNorm::new(4, InstanceNormOptions::new().affine(true))?),
            Box::new(BatchNorm::new(4, ())?),
            Box::new(Prelu::new(4, 0.25)?),
        ];
        for dtype in [Dtype::Bfloat16, Dtype::Float16] {
            // A sum of this many values stalls, or overflows, in half precision.
            let x = (random::normal([1, 8192, 4], dtype)? + 10.0)?;
            for (index, layer) in layers.iter().enumerate() {
                let y = layer.forward(&x)?;
                assert_eq!(y.dtype(), dtype, "layer {index}");
                assert_near(
                    &format!("layer {index}"),
                    &y,
                    &layer.forward(&x.astype(Dtype::Float32)?)?,
                    0.05,
                );
            }
        }
        Ok(())
    });
}

#[test]
fn gradients_are_right_where_a_naive_formula_gives_nan() -> Result<()> {
    type Function = fn(&Array) -> Result<Array>;
    let cases: [(Function, [f32; 2], [f32; 2]); 5] = [
        (|x| elu(x, 1.0), [200.0, 0.0], [1.0, 1.0]),
        (|x| celu(x, 0.5), [200.0, -200.0], [1.0, 0.0]),
        (|x| l2_norm(x, 0, 0.5), [0.0, 0.0], [2.0, 2.0]),
        (|x| cross_entropy(x, &array(&[1.0, 0.0])?, ()), [3.0, f32::NEG_INFINITY], [0.0, 0.0]),
        (
            |x| {
                binary_cross_entropy(
                    x,
                    &array(&[0.0, 1.0])?,
                    BinaryCrossEntropyOptions::new().with_logits(false),
                )
            },
            [0.0, 1.0],
            [1.0, -1.0],
        ),
    ];
    for (index, (function, x, expected)) in cases.into_iter().enumerate() {
        let (value, gradient) =
            mlx_rs::transforms::value_and_grad(|x| function(x)?.sum(..), &array(&x)?)?;
        assert!(value.item::<f32>()?.is_finite(), "case {index}");
        assert_near(&format!("case {index}"), &gradient, &array(&expected)?, 1e-6);
    }
    let impossible = array(&[0.0, f32::NEG_INFINITY])?;
    assert_eq!(values(&kl_div_loss(&impossible, &impossible, 0)?), [0.0]);
    Ok(())
}

#[test]
fn cross_entropy_is_accurate_for_large_logits() -> Result<()> {
    let logits = array(&[1e7, 1e7])?;
    for target in [Array::scalar(0)?, array(&[1.0, 0.0])?] {
        assert_near(
            "the loss",
            &cross_entropy(&logits, &target, ())?,
            &Array::scalar(2f32.ln())?,
            1e-6,
        );
    }
    Ok(())
}

#[test]
fn evaluation_neither_drops_nor_updates() -> Result<()> {
    let mut model =
        vec![(Dropout::new(0.5)?, BatchNorm::new(3, BatchNormOptions::new().eps(0.0))?)];
    let (x, before) = (random::normal([64, 3], ())?, snapshot(&model));
    set_mode(&mut model, Mode::Eval);
    assert_near("the output", &model.forward(&x)?, &x, 1e-6);
    assert_eq!(snapshot(&model), before);
    set_mode(&mut model, Mode::Train);
    model.forward(&x)?;
    assert_ne!(snapshot(&model), before);
    Ok(())
}

#[test]
fn threads_that_share_a_batch_norm_lose_no_update() -> Result<()> {
    let norm = BatchNorm::new(1, BatchNormOptions::new().momentum(0.01))?;
    let x = Array::from_slice(&[0.0f32, 2.0], [2, 1])?;
    thread::scope(|scope| {
        // One holds MLX's lock when it reaches the layer, and the other does not.
        scope.spawn(|| (0..50).for_each(|_| drop(grad(|x| norm.forward(x)?.sum(..), &x).unwrap())));
        scope.spawn(|| (0..50).for_each(|_| drop(norm.forward(&x).unwrap())));
    });
    let mean = &export(&norm, ConvLayout::Mlx)?["running_mean"];
    assert_near("the mean", mean, &array(&[1.0 - 0.99f32.powi(100)])?, 1e-4);
    Ok(())
}

#[test]
fn a_compiled_function_tells_ropes_apart() -> Result<()> {
    let rotate = compile(|(rope, x): &(Rope, Array)| rope.apply(x, 1));
    let x = Array::from_slice(&[1.0f32, 0.0], [1, 1, 2])?;
    for period in [1.0f32, 2.0] {
        let rope = Rope::new(2, RopeOptions::new().freqs(array(&[period])?))?;
        let (sin, cos) = period.recip().sin_cos();
        assert_near(
            "the rotation",
            &rotate.call(&(rope, x.clone()))?.flatten(0, -1)?,
            &array(&[cos, sin])?,
            1e-5,
        );
    }
    Ok(())
}

#[test]
fn an_oblong_orthogonal_matrix_has_orthonormal_short_sides() -> Result<()> {
    let draw = |shape| Init::Orthogonal { gain: 1.0 }.draw(shape, Dtype::Float32);
    for wide in [draw([3, 50_000])?, draw([7, 3])?.t()?] {
        assert_near(
            "the products",
            &wide.matmul(&wide.t()?)?,
            &ops::identity(3, Dtype::Float32)?,
            1e-3,
        );
    }
    Ok(())
}

#[test]
fn a_quantized_table_gives_one_row_for_one_id() -> Result<()> {
    let table =
        Weight::from(random::normal([4, 64], ())?).to_quantized(ops::Quantization::default())?;
    let row = Embedding::from_weight(table.clone())?.forward(&Array::scalar(2)?)?;
    assert_near("the row", &row, &table.to_dense()?.get(2)?, 0.0);
    Ok(())
}

#[test]
fn far_from_zero_an_f16_activation_has_the_slope_of_its_asymptote() -> Result<()> {
    use Activation::*;
    let x = array(&[300.0, -300.0, 2000.0, -2000.0, 30000.0, -30000.0])?.astype(Dtype::Float16)?;
    let rising =
        [Gelu, GeluApprox, GeluFastApprox, Silu, Mish, Softplus, Hardswish, Elu { alpha: 1.0 }];
    let cases = rising.map(|activation| (activation, [1.0, 0.0])).into_iter();
    let flat = [Tanh, Sigmoid, Softsign].map(|activation| (activation, [0.0, 0.0]));
    for (activation, slopes) in cases.chain(flat).chain([(LogSigmoid, [0.0, 1.0])]) {
        let found = grad(|x| activation.forward(x)?.sum(..), &x)?;
        assert_near(
            &format!("{activation:?}"),
            &found,
            &array(&slopes.repeat(3))?.astype(x.dtype())?,
            1e-3,
        );
    }
    Ok(())
}

#[test]
fn a_grouped_convolution_s_fan_in_counts_one_group() {
    seeded(|| {
        let depthwise = Conv1d::new(512, 512, 4, nn::ConvOptions::new().groups(512))?;
        let largest = depthwise.weight().abs()?.max(..)?.item::<f32>()?;
        assert!((0.49..=0.5).contains(&largest), "{largest}");
        Ok(())
    });
}
