//! Short programs in which MLX has misjudged a view's layout. `tests/programs` searches for more.

use mlx_rs::prelude::*;

use crate::support::has_mlx;

fn count(shape: &[i32], dtype: Dtype) -> Result<Array> {
    ops::arange(0, shape.iter().product::<i32>(), 1, dtype)?.reshape(shape)
}

fn integers(array: &Array) -> Result<Vec<i32>> {
    array.astype(Dtype::Int32)?.to_vec()
}

#[test]
fn a_reshaped_transpose_lines_up_with_another_transpose() -> Result<()> {
    if !has_mlx("0.32.4") {
        return Ok(());
    }
    let a = count(&[6, 2], Dtype::Int32)?.t()?.reshape([2, 3, 2])?;
    let b = (count(&[2, 3, 2], Dtype::Int32)? * 100)?.t()?;
    let sums = [0, 602, 204, 806, 408, 1010, 101, 703, 305, 907, 509, 1111];
    assert_eq!(integers(&(a + b)?)?, sums);
    Ok(())
}

#[test]
fn parts_and_flips_of_views_keep_their_order() -> Result<()> {
    if !has_mlx("0.32.4") {
        return Ok(());
    }
    let parts = count(&[2, 3, 3], Dtype::Int32)?.get((.., ..2))?.unstack(0)?;
    assert_eq!(integers(&parts[1].t()?)?, [9, 12, 10, 13, 11, 14]);
    let windows = count(&[4], Dtype::Int32)?.as_strided([2, 2, 2], &[1, 1, 1], 0)?;
    assert_eq!(integers(&windows.flip(1)?.negative()?)?, [-1, -2, 0, -1, -2, -3, -1, -2]);
    Ok(())
}

#[test]
fn overlapping_windows_are_reduced_whether_or_not_they_are_evaluated() -> Result<()> {
    for (dtype, is_evaluated) in
        [(Dtype::Int32, false), (Dtype::Int32, true), (Dtype::Float32, false)]
    {
        let windows = count(&[12], dtype)?.as_strided([7, 2], &[1, 5], 0)?;
        if is_evaluated {
            eval(&windows)?;
        }
        assert_eq!(integers(&windows.sum(1)?)?, [5, 7, 9, 11, 13, 15, 17]);
        assert_eq!(integers(&windows.max(1)?)?, [5, 6, 7, 8, 9, 10, 11]);
    }
    Ok(())
}
