use mlx_rs::prelude::*;
use mlx_rs::{ErrorKind, linalg, memory};

use crate::reference::floats;
use crate::support::{assert_error, isolated, survives_exhaustion};

fn singular_inverse() -> Result<Array> {
    linalg::inv(&ops::zeros([2, 2], Dtype::Float32)?)
}

#[test]
fn mismatched_shapes_are_named_inside_and_outside_transforms() -> Result<()> {
    let pair = (floats(&[1.0; 2]), floats(&[1.0; 3]));
    let add = |(a, b): &(Array, Array)| a + b;
    assert_error(add(&pair), &["add", "[2]", "[3]"]);
    assert_error(compile(add).call(&pair), &["add", "[2]", "[3]"]);
    assert_error(grad(|pair| add(pair)?.sum(..), &pair), &["add", "[2]", "[3]"]);
    assert_eq!(add(&pair).unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(pair.1.sum(..)?.item::<f32>()?, 3.0);
    Ok(())
}

#[test]
fn a_failed_array_stays_failed_and_harms_no_other() -> Result<()> {
    let compiled = compile(|zeros: &Array| linalg::inv(zeros)?.t());
    let zeros = || ops::zeros([2, 2], Dtype::Float32);
    let failing = [
        singular_inverse()?,
        compiled.call(&zeros()?)?,
        vmap(linalg::inv, &zeros()?.expand_dims(0)?, ())?,
    ];
    for (failed, waits) in failing.iter().zip([true, false, false]) {
        let (earlier, unrelated) = ((failed + 1.0)?, (floats(&[1.0]) + 1.0)?);
        let both = (&unrelated, failed);
        assert!(if waits { eval(both) } else { async_eval(both) }.is_err());
        memory::clear_cache()?;
        for array in [failed, failed, &earlier, &failed.sum(..)?] {
            assert_eq!(array.to_vec::<f32>().unwrap_err().kind(), ErrorKind::Backend);
        }
        assert!(failed.to_string().contains("singular"), "{failed}");
        assert_eq!(unrelated.item::<f32>()?, 2.0);
    }
    Ok(())
}

#[test]
fn repeated_failures_on_the_first_thread_do_not_hang() {
    isolated(|| {
        for _ in 0..500 {
            let long = (0..30).try_fold(singular_inverse()?, |x, _| &x + 1.0)?;
            assert!(long.eval().is_err());
        }
        assert_eq!((floats(&[1.0]) + 1.0)?.item::<f32>()?, 2.0);
        Ok(())
    });
}

#[test]
fn a_failed_allocation_is_an_error_each_time() -> Result<()> {
    if !survives_exhaustion() {
        return Ok(());
    }
    Device::cpu().scope(|| {
        // 2^60 bytes, which no system can overcommit.
        let column = floats(&[1.0, 2.0]).broadcast_to([1 << 28, 2])?.expand_dims(0)?;
        let others = floats(&[3.0, 4.0]).reshape([2, 1, 1, 1])?;
        let huge = (column.broadcast_to([1 << 28, 1 << 28, 2])? + others)?;
        let small = floats(&[1.0]).exp()?;
        for _ in 0..2 {
            assert_eq!(eval((&small, &huge)).unwrap_err().kind(), ErrorKind::OutOfMemory);
            assert_error(huge.sum(..)?.item::<f32>(), &["out of memory"]);
        }
        assert_error(
            column.broadcast_to([1 << 29, 1 << 28, 2])?.to_vec::<f32>(),
            &["out of memory"],
        );
        assert!((small.item::<f32>()? - std::f32::consts::E).abs() < 1e-6);
        Ok(())
    })
}
