use mlx_rs::ops::{BlockMaskedMmOptions, GatherMmOptions, HadamardOptions};
use mlx_rs::prelude::*;

use crate::harness::{Cases, family};
use crate::support::assert_error;

#[test]
fn values_equal_their_definitions() {
    family("products", |c| {
        check_gathered(c);
        let [a, b, left, right] = &c.inputs(["a", "b", "left", "right"]);
        let segmented = |bounds: [i64; 6], dtype| {
            let (a, b) = (a.get(0)?.astype(dtype)?, b.get((0, 0))?.astype(dtype)?);
            ops::segmented_mm(&a, &b, &Array::from_slice(&bounds, [3, 2])?)
        };
        c.check("segmented_mm", || segmented([0, 2, 1, 5, 4, 2], Dtype::Float32));
        c.check("segmented_mm clamped", || segmented([-7, 2, 1, 1 << 40, 99, 2], Dtype::Float32));
        c.check("segmented_mm f16", || segmented([0, 2, 1, 5, 4, 2], Dtype::Float16));

        let [lhs, rhs, out] = &c.inputs(["mask_lhs", "mask_rhs", "mask_out"]);
        let masks = BlockMaskedMmOptions::new().mask_lhs(lhs).mask_rhs(rhs).mask_out(out);
        c.check("block_masked_mm", || ops::block_masked_mm(left, right, masks.block_size(32)));

        c.check("einsum", || ops::einsum("bij,cbjk->kic", [a, b]));
        c.check("einsum ellipsis", || ops::einsum("...ij,...jk", [a, b]));
        c.check("einsum diagonal", || ops::einsum("iijk,ilj,ilj->k", [b, a, a]));
        for length in [16, 24] {
            let signal = c.input(&format!("signal {length}"));
            c.check(&format!("hadamard {length}"), || {
                let halved = ops::hadamard_transform(&signal, HadamardOptions::new().scale(0.5))?;
                Ok((ops::hadamard_transform(&signal, ())?, halved))
            });
        }
    });
}

fn check_gathered(c: &mut Cases) {
    let [a, b, lhs, rhs] = &c.inputs(["a", "b", "lhs", "rhs"]);
    let both = |dtype| {
        let options = GatherMmOptions::new().lhs_indices(lhs).rhs_indices(rhs);
        ops::gather_mm(&a.astype(dtype)?, &b.astype(dtype)?, options)
    };
    let sorted = |chosen: [i32; 2], dtype| {
        let chosen = Array::from_slice(&chosen, 2)?;
        let options = GatherMmOptions::new().rhs_indices(&chosen).sorted_indices(true);
        ops::gather_mm(&a.astype(dtype)?, &b.astype(dtype)?.reshape([4, 5, 4])?, options)
    };
    c.check("gather_mm", || both(Dtype::Float32));
    c.check("gather_mm f64", || both(Dtype::Float64));
    c.check("gather_mm sorted", || sorted([1, 3], Dtype::Float32));
    c.check("gather_mm clamped", || sorted([-1, 4], Dtype::Float32));
    c.check_within("gather_mm bf16", 3e-2, || {
        Ok((both(Dtype::Bfloat16)?, sorted([1, 3], Dtype::Bfloat16)?))
    });
}

#[test]
fn operands_that_mlx_would_overrun_are_refused() -> Result<()> {
    let ones = |shape: &[i32]| ops::ones(shape, Dtype::Float32);
    let (a, first) = (ones(&[2, 3])?, Array::from_slice(&[0, 1], 2)?);
    assert_error(ops::segmented_mm(&a, &a, &first), &["float32[2, 3] by float32[2, 3]"]);
    let options = GatherMmOptions::new().rhs_indices(&first);
    assert_error(ops::gather_mm(&a, &ones(&[0, 3, 2])?, options), &["no matrix to choose"]);
    assert_error(ops::hadamard_transform(&ones(&[36])?, ()), &["[36]", "power of two"]);
    assert_error(ops::einsum("ij->ik", [&a]), &["'k'"]);
    assert_error(ops::einsum("...", [ones(&[1; 53])?]), &["more than 52 axes"]);
    Ok(())
}

#[test]
fn a_gathered_product_with_no_terms_is_zero() -> Result<()> {
    let (a, b) = (ops::ones([2, 0], Dtype::Float32)?, ops::ones([3, 0, 1], Dtype::Float32)?);
    for count in [0usize, 2] {
        let chosen = ops::ones(count, Dtype::Uint32)?;
        let product = ops::gather_mm(&a, &b, GatherMmOptions::new().rhs_indices(&chosen))?;
        assert_eq!(product.to_vec::<f32>()?, vec![0.0; 2 * count]);
    }
    Ok(())
}

#[test]
fn each_matrix_of_a_broadcast_operand_has_its_own_mask() -> Result<()> {
    let (a, b) = (ops::ones([1, 2], Dtype::Float32)?, ops::ones([2, 2, 1], Dtype::Float32)?);
    let mask = Array::from_slice(&[false, true], [2, 1, 1])?;
    let product = ops::block_masked_mm(&a, &b, BlockMaskedMmOptions::new().mask_lhs(&mask))?;
    assert_eq!(product.to_vec::<f32>()?, [0.0, 2.0]);
    Ok(())
}

#[test]
fn a_half_precision_einsum_sums_in_f32() -> Result<()> {
    let ones = ops::ones([4096], Dtype::Bfloat16)?;
    assert_eq!(ops::einsum("i->", [&ones])?.item::<bf16>()?, bf16::from_f32(4096.0));
    Ok(())
}

/// A GPU's kernels expect their matrices to be aligned.
#[test]
fn a_matrix_may_start_at_any_element_of_its_buffer() -> Result<()> {
    for (dtype, rows) in [(Dtype::Float16, 1), (Dtype::Float16, 10), (Dtype::Float32, 10)] {
        let shifted = |value: f64, [rows, columns]: [i32; 2]| {
            ops::full(rows * columns + 1, value, dtype)?.get(1..)?.reshape([rows, columns])
        };
        let (x, w) = (shifted(0.5, [rows, 192])?, shifted(2.0, [40, 192])?);
        let format = ops::Quantization::affine(64, 6)?;
        let (packed, scales, biases) = ops::quantize(&ops::full([40, 192], 2.0, dtype)?, format)?;
        let products = [
            x.matmul(&w.t()?)?,
            (ops::addmm(&shifted(3.0, [rows, 40])?, &x, &w.t()?, ())? - 3.0)?,
            ops::quantized_matmul(&x, &packed, &scales, biases.as_ref(), format)?,
        ];
        for product in products {
            assert_eq!(
                product.astype(Dtype::Float32)?.to_vec::<f32>()?,
                vec![192.0; 40 * rows as usize]
            );
        }
    }
    Ok(())
}
