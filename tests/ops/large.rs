//! Arrays of more than 2^31 elements. These tests need 5 GB of memory.

use mlx_rs::prelude::*;

use crate::support::{assert_error, has_mlx};

const LENGTH: i32 = (1 << 30) + 64;

#[test]
fn elements_past_the_last_32_bit_offset_count() -> Result<()> {
    if !has_mlx("0.32.4") {
        return Ok(());
    }
    let mut x = ops::ones([2, LENGTH], Dtype::Uint8)?;
    x.set((-1, -1), 9)?;
    eval(&x)?;
    assert_eq!(x.max(..)?.item::<u8>()?, 9);
    assert_eq!(x.sum(..)?.item::<u32>()?, 2 * LENGTH as u32 + 8);
    assert_eq!(x.get((.., 1..))?.max(1)?.to_vec::<u8>()?, [1, 9]);
    assert_eq!((&x + 1)?.get((-1, -2..))?.to_vec::<u8>()?, [2, 10]);
    assert!(x.equal(9)?.any(..)?.item::<bool>()?);
    // Two axes that MLX would join into one, beside one that is kept.
    assert_eq!(x.broadcast_to([2, 2, LENGTH])?.max([1, 2])?.to_vec::<u8>()?, [9, 9]);
    Ok(())
}

#[test]
fn what_a_cpu_kernel_cannot_count_is_refused() -> Result<()> {
    Device::cpu().scope(|| {
        let x = Array::scalar(1u8)?.broadcast_to([2, LENGTH, 2])?;
        for result in [x.max(2)?, x.sort(2)?, x.cummax(1, ())?, x.argmax(2)?] {
            assert_error(eval(&result), &["cannot count past 2147483647"]);
        }
        Ok(())
    })
}
