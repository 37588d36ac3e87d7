use anyhow::{Context, Result};
use mlx_rs::nn::{self, QuantizedWeight, RmsNorm, Weight};
use mlx_rs::ops::{Quantization, QuantizationMode};
use mlx_rs::prelude::*;

use super::{Samples, check, has_kernels, wide};
use crate::cuda::Float;
use crate::fused::layout::Layout;
use crate::fused::products::{Matrix, Product, Recipe};

/// The same values, one element into a buffer.
fn misaligned(array: &Array) -> mlx_rs::Result<Array> {
    let flat = array.reshape([-1])?;
    ops::concatenate([&flat.get(..1)?, &flat], 0)?.get(1..)?.reshape(array.shape())
}

fn misaligned_weight(weight: &Weight) -> mlx_rs::Result<Weight> {
    let Some(parts) = weight.quantized() else {
        return Ok(misaligned(&weight.to_dense()?)?.into());
    };
    let (packed, scales) = (misaligned(parts.packed())?, misaligned(parts.scales())?);
    Ok(QuantizedWeight::new(packed, scales, parts.biases().cloned(), parts.quantization())?.into())
}

fn reference(recipe: &Recipe, x: &Array, residual: &Array) -> mlx_rs::Result<Array> {
    let (norm, matrices) = recipe.parts();
    let x = match norm {
        Some(norm) => mlx_rs::fast::rms_norm(&wide(x)?, &wide(norm.weight())?, norm.eps())?,
        None => wide(x)?,
    };
    let product = |matrix: &Matrix| {
        let mut weight = matrix.weight.clone();
        nn::cast(&mut weight, Dtype::Float32)?;
        let product = x.matmul(&weight.to_dense()?.t()?)?;
        matrix.bias.map_or(Ok(product.clone()), |bias| &product + wide(bias))
    };
    let products = matrices.iter().map(product).collect::<mlx_rs::Result<Vec<_>>>()?;
    match recipe {
        Recipe::Normed(..) => ops::concatenate(&products, -1),
        Recipe::Swiglu(..) => &products[0] * products[0].sigmoid() * &products[1],
        Recipe::Residual(_) => &products[0] + wide(residual),
    }
}

/// Row counts that end in part of a tile; rows shorter than a warp and longer than a block.
fn matches_plain_operations(dtype: Dtype, packing: Option<(i32, i32)>) -> Result<()> {
    if !has_kernels() {
        return Ok(());
    }
    let mut samples = Samples::new(dtype);
    let mut layer = |rows: i32, columns: i32| -> mlx_rs::Result<(Weight, Array)> {
        let mut weight =
            Weight::from(samples.normal(&[rows, columns], f64::from(columns).powf(-0.5))?);
        if let Some((group_size, bits)) = packing {
            weight = weight.to_quantized(Quantization::affine(group_size, bits)?)?;
        }
        Ok((weight, samples.normal(&[rows], 1.0)?))
    };
    let (short, long) = (384, 4480);
    let layers = [layer(37, short)?, layer(8, short)?, layer(21, short)?, layer(37, short)?];
    let (tall, shifted) = (layer(37, long)?, misaligned_weight(&layers[0].0)?);
    let biased = |i: usize| Matrix { weight: &layers[i].0, bias: Some(&layers[i].1) };
    let bare = |weight| Matrix { weight, bias: None };
    // An epsilon this large changes the result.
    let short_norm = RmsNorm::from_weight(samples.normal(&[short], 1.0)?, 0.5)?;
    let long_norm = RmsNorm::from_weight(samples.normal(&[long], 1.0)?, 1e-5)?;
    let cases = [
        (short, Recipe::Normed(&short_norm, vec![biased(0), bare(&layers[1].0), biased(2)])),
        (short, Recipe::Swiglu(&short_norm, [biased(0), biased(3)])),
        (short, Recipe::Swiglu(&short_norm, [bare(&layers[3].0), bare(&shifted)])),
        (short, Recipe::Residual(biased(3))),
        (long, Recipe::Normed(&long_norm, vec![bare(&tall.0)])),
        (long, Recipe::Residual(bare(&tall.0))),
    ];
    let (widths, recipes): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    let float = Float::of(dtype).context("the dtype is refused")?;
    let products = Product::compile(float, &recipes)?.context("the recipes are refused")?;

    for (case, (product, recipe)) in products.iter().zip(&recipes).enumerate() {
        for deviation in [1e-2, 1.0, 300.0] {
            let x = samples.normal(&[1, widths[case]], deviation)?;
            let residual = samples.normal(&[1, 37], deviation)?;
            let side = matches!(recipe, Recipe::Residual(_)).then_some(&residual);
            let results = [product.apply(&x, side)?, product.apply(&misaligned(&x)?, side)?];
            eval(&results)?;
            let expected = Device::cpu().scope(|| reference(recipe, &x, &residual))?;
            for actual in &results {
                check(&format!("case {case} at scale {deviation}"), actual, &expected, 1.1)?;
            }
        }
        let too_short = product.apply(&samples.normal(&[1, 128], 1.0)?, None);
        assert!(too_short.unwrap_err().to_string().contains("a fused product takes"));
    }
    Ok(())
}

macro_rules! formats {
    ($($name:ident: $dtype:ident, $packing:expr;)+) => {$(
        #[test]
        fn $name() -> Result<()> {
            matches_plain_operations(Dtype::$dtype, $packing)
        }
    )+};
}

formats! {
    bf16_dense: Bfloat16, None;
    f16_dense: Float16, None;
    f32_dense: Float32, None;
    bf16_4_bits: Bfloat16, Some((64, 4));
    f16_4_bits: Float16, Some((32, 4));
    f32_4_bits: Float32, Some((128, 4));
    bf16_8_bits: Bfloat16, Some((128, 8));
    f16_8_bits: Float16, Some((64, 8));
    f32_8_bits: Float32, Some((32, 8));
}

#[test]
fn only_what_the_kernel_can_read_has_a_layout() -> Result<()> {
    let float = Float::of(Dtype::Bfloat16).context("the dtype is refused")?;
    let ones = |shape: &[i32]| ops::ones(shape, float.dtype);
    let dense = |rows, columns| ones(&[rows, columns]).map(Weight::from);
    let (good, norm) = (dense(16, 64)?, RmsNorm::from_weight(ones(&[64])?, 1e-5)?);
    let bare = |weight| Matrix { weight, bias: None };
    let accepts = |recipe| Layout::of(&recipe, float).is_some();

    let packed = good.to_quantized(Quantization::affine(64, 4)?)?;
    assert!(accepts(Recipe::Residual(bare(&packed))));
    assert!(accepts(Recipe::Swiglu(&norm, [bare(&good); 2])));
    assert!(accepts(Recipe::Normed(&norm, vec![bare(&good); 3])));

    let unreadable = [
        dense(3, 64)?,
        dense(16, 60)?,
        dense(16, 0)?,
        wide(&good.to_dense()?)?.into(),
        good.to_quantized(Quantization::affine(64, 6)?)?,
        good.to_quantized(QuantizationMode::Mxfp4)?,
    ];
    for weight in &unreadable {
        assert!(!accepts(Recipe::Residual(bare(weight))), "{:?}", weight.shape());
    }
    let (taller, wider, short_bias) = (dense(24, 64)?, dense(16, 128)?, ones(&[15])?);
    assert!(!accepts(Recipe::Residual(Matrix { weight: &good, bias: Some(&short_bias) })));
    assert!(!accepts(Recipe::Swiglu(&norm, [bare(&good), bare(&taller)])));
    assert!(!accepts(Recipe::Normed(&norm, vec![bare(&good), bare(&wider)])));
    assert!(!accepts(Recipe::Normed(&norm, vec![bare(&good), bare(&packed)])));
    assert!(!accepts(Recipe::Normed(&norm, vec![bare(&wider)])));
    assert!(!accepts(Recipe::Normed(&norm, vec![bare(&good); 4])));
    Ok(())
}
