//! Gradient clipping.

use std::collections::BTreeMap;

use crate::error::{Result, ensure};
use crate::nn::widen;
use crate::{Array, Tree, ops, tree};

/// Small gradients are joined up to this many elements and summed at once, which saves kernels.
const BUCKET: usize = 1 << 20;

/// Scales `gradients` down, if need be, so that their joint L2 norm is at most `max_norm`.
///
/// It returns them in their own dtypes, and the norm that they had, summed in at least `float32`.
pub fn clip_grad_norm<T: Tree + Clone>(gradients: &T, max_norm: f64) -> Result<(T, Array)> {
    let (scale, norm) = scale_and_norm(&tree::leaves(gradients), max_norm)?;
    let clipped = tree::map(gradients, |gradient| (gradient * &scale)?.astype(gradient.dtype()))?;
    Ok((clipped, norm))
}

fn scale_and_norm(gradients: &[Array], max_norm: f64) -> Result<(Array, Array)> {
    ensure!(max_norm >= 0.0, "clip_grad_norm: max_norm must be zero or positive, not {max_norm}");
    let (mut total, mut rest) = (Array::scalar(0.0f32)?, gradients);
    while !rest.is_empty() {
        let mut elements = 0;
        let fits = |gradient: &&Array| {
            elements += gradient.size();
            elements <= BUCKET
        };
        let bucket;
        (bucket, rest) = rest.split_at(rest.iter().take_while(fits).count().max(1));
        total = (total + sum_of_squares(bucket))?;
    }
    let norm = total.sqrt()?;
    Ok(((max_norm / (&norm + 1e-6)?)?.minimum(1.0)?, norm))
}

fn sum_of_squares(gradients: &[Array]) -> Result<Array> {
    let real = |x: &Array| if x.dtype().is_complex() { x.abs()?.real() } else { widen(x) };
    let joined = match gradients {
        [alone] => real(alone)?,
        _ => {
            // A matrix's gradient is often transposed, and flattening each would copy each.
            let (mut rows, mut matrices) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
            for gradient in gradients {
                match gradient.shape() {
                    &[_, columns] => matrices.entry(columns).or_default().push(real(gradient)?),
                    _ => rows.push(real(gradient)?.flatten(0, -1)?),
                }
            }
            for alike in matrices.into_values() {
                rows.push(ops::concatenate(alike, 0)?.flatten(0, -1)?);
            }
            ops::concatenate(rows, 0)?
        }
    };
    joined.square()?.sum(..)
}
