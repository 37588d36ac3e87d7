use mlx_rs::fast::{AttentionOptions, RopeOptions, scaled_dot_product_attention};
use mlx_rs::prelude::*;

use crate::harness::family;
use crate::support::assert_error;

#[test]
fn values_equal_python_mlxs() {
    family("fast", |c| {
        let [x, weight, bias, targets] = &c.inputs(["x", "weight", "bias", "targets"]);
        c.check("rms_norm", || {
            Ok([fast::rms_norm(x, weight, 0.1)?, fast::rms_norm(x, None, 1e-5)?])
        });
        c.check("layer_norm", || {
            let norm = |weight, bias| fast::layer_norm(x, weight, bias, 0.1);
            Ok([
                norm(Some(weight), Some(bias))?,
                norm(None, Some(bias))?,
                norm(Some(weight), None)?,
            ])
        });
        c.check("cross_entropy", || fast::cross_entropy(&x.get((0, 0))?, targets));

        let [freqs, offsets] = &c.inputs(["freqs", "offsets"]);
        let neighbours = RopeOptions::new().traditional(true).base(50.0).scale(0.5);
        c.check("rope", || fast::rope(x, 8, 0, ()));
        c.check("rope traditional", || fast::rope(x, 4, 3usize, neighbours));
        c.check("rope freqs", || {
            fast::rope(x, 6, offsets, RopeOptions::new().freqs(freqs).scale(2.0))
        });

        let [k, v, allowed, added, sinks] = &c.inputs(["k", "v", "allowed", "added", "sinks"]);
        let attend =
            |options: AttentionOptions| scaled_dot_product_attention(x, k, v, 0.3, options);
        c.check("attention", || attend(().into()));
        c.check("attention causal", || attend(Mask::Causal.into()));
        c.check("attention boolean", || attend(Mask::Array(allowed).into()));
        c.check("attention additive", || attend(added.into()));
        c.check("attention sinks", || {
            attend(AttentionOptions::new().mask(Mask::Causal).sinks(sinks))
        });
    });
}

#[test]
fn rope_of_one_position_equals_that_position_of_the_whole_sequence() -> Result<()> {
    let x = random::normal([2, 4, 6, 8], &random::key(0)?)?;
    let (last, five) = (x.get((.., .., 5..))?.contiguous()?, Array::from_slice(&[5, 5], 2)?);
    for traditional in [false, true] {
        let options = || RopeOptions::new().traditional(traditional);
        let whole = fast::rope(&x, 8, 0, options())?.get((.., .., 5..))?;
        assert!((&whole - &last)?.abs()?.max(..)?.item::<f32>()? > 0.1);
        for alone in [fast::rope(&last, 8, 5, options())?, fast::rope(&last, 8, &five, options())?]
        {
            assert_eq!(alone.shape(), [2, 4, 1, 8]);
            assert!((alone - &whole)?.abs()?.max(..)?.item::<f32>()? < 1e-5);
        }
    }
    Ok(())
}

#[test]
fn rope_turns_a_few_features_of_a_large_batch() -> Result<()> {
    for (dims, length) in [(2, 1), (2, 15), (6, 7), (16, 1), (30, 1), (32, 1)] {
        let x = ops::ones([300, 2, length, 32], Dtype::Float32)?;
        let offsets = ops::arange(0, 300, 1, Dtype::Int32)?;
        let turned = fast::rope(&x, dims, &offsets, ())?.to_vec::<f32>()?;
        for (at, actual) in (0..).zip(turned) {
            let (feature, position) = (at % 32, at / 32 % length + at / (64 * length));
            let period = 1e4f64.powf(f64::from(2 * (feature % (dims / 2))) / f64::from(dims));
            let (sin, cos) = (f64::from(position) / period).sin_cos();
            let expected = [cos - sin, cos + sin].get((feature / (dims / 2)) as usize).copied();
            let error = f64::from(actual) - expected.unwrap_or(1.0);
            assert!(error.abs() < 1e-3, "{dims} features, {length} positions: {at} is {actual}");
        }
    }
    Ok(())
}

#[test]
fn half_precision_stays_half() -> Result<()> {
    let x = random::normal([1, 2, 3, 8], Dtype::Bfloat16)?;
    let results = [
        fast::rms_norm(&x, None, 1e-5)?,
        fast::layer_norm(&x, None, None, 1e-5)?,
        fast::rope(&x, 8, 1, ())?,
        scaled_dot_product_attention(&x, &x, &x, 1.0, Mask::Causal)?,
    ];
    assert_eq!(results.map(|result| result.dtype()), [Dtype::Bfloat16; 4]);
    Ok(())
}

#[test]
fn attention_refuses_what_its_kernels_would_overrun() -> Result<()> {
    let ones = |heads: i32, length| ops::ones([1, heads, length, 4], Dtype::Float32).unwrap();
    let attend = |k, v, mask| scaled_dot_product_attention(&ones(2, 3), &k, &v, 1.0, mask);
    assert_error(attend(ones(0, 3), ones(0, 3), Mask::None), &["[1, 0, 3, 4]", "no heads"]);
    assert_error(attend(ones(2, 3), ones(2, 2), Mask::None), &["differ in length"]);
    let flags = ops::ones([3], Dtype::Int32)?;
    assert_error(attend(ones(2, 3), ones(2, 3), Mask::Array(&flags)), &["bool or float"]);
    assert_eq!(attend(ones(2, 0), ones(2, 0), Mask::None)?.to_vec::<f32>()?, [0.0; 24]);
    Ok(())
}

#[test]
fn a_target_out_of_range_is_the_nearest_class() -> Result<()> {
    let logits = Array::from_slice(&[0.5f32, -1.0, 2.0], 3)?.broadcast_to([2, 3])?;
    let loss = |targets: [i64; 2]| fast::cross_entropy(&logits, &Array::from_slice(&targets, 2)?);
    assert_eq!(loss([-100, 1 << 40])?.to_vec::<f32>()?, loss([0, 2])?.to_vec::<f32>()?);
    Ok(())
}
