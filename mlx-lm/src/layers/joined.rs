//! Linear layers with the same input, whose weights lie end to end so that one product serves all.

use mlx_rs::nn::{Linear, Weight};
use mlx_rs::prelude::*;
use mlx_rs::tree;

/// cuBLAS expects a matrix to start at a multiple of this many bytes.
pub(crate) const ALIGNMENT: usize = 256;

/// Moves the layers' arrays into common buffers, and gives the layer that computes all their outputs.
/// It is `None` if they differ in more than their number of outputs.
pub(crate) fn join(layers: &mut [&mut Linear]) -> Result<Option<Linear>> {
    let leaves: Vec<_> = layers.iter().map(|layer| tree::leaves(&**layer)).collect();
    let can_join = layers.iter().all(|layer| layer.is_plain() && is_like(layer, layers[0]))
        && leaves.iter().flatten().all(|leaf| leaf.nbytes().is_multiple_of(ALIGNMENT));
    if !can_join {
        return Ok(None);
    }
    let join = |leaf: usize| ops::concatenate(leaves.iter().map(|own| &own[leaf]), 0);
    let wholes = (0..leaves[0].len()).map(join).collect::<Result<Vec<_>>>()?;
    let (mut parts, mut start) = (Vec::new(), 0);
    for own in &leaves {
        let rows = start..start + own[0].dim(0)?;
        start = rows.end;
        for whole in &wholes {
            parts.push(whole.get(rows.clone())?);
        }
    }
    eval(&parts)?;
    for (layer, own) in layers.iter_mut().zip(parts.chunks(wholes.len())) {
        tree::set_leaves(&mut **layer, own.to_vec())?;
    }
    let mut whole = layers[0].clone();
    tree::set_leaves(&mut whole, wholes)?;
    Ok(Some(whole))
}

fn is_like(a: &Linear, b: &Linear) -> bool {
    let format = |weight: &Weight| weight.quantized().map(|packed| packed.quantization());
    let rows_of = |layer: &Linear| -> Vec<_> {
        let row = |leaf: &Array| (leaf.dtype(), leaf.shape().get(1..).map(<[_]>::to_vec));
        tree::leaves(layer).iter().map(row).collect()
    };
    format(a.weight()) == format(b.weight()) && rows_of(a) == rows_of(b)
}
