//! Mixtures of experts.

use super::lora::Adaptable;
use super::support::{check_shape, check_sizes, initial};
use super::{LinearOptions, Weight};
use crate::error::{Result, invalid};
use crate::ops::{self, GatherMmOptions, GatherQmmOptions};
use crate::{Array, Dtype, Tree};

/// From this many products on, they are grouped by expert, so that a GPU reads each weight once.
const SORTED_FROM: usize = 64;

/// Multiplies each token by the transposes of the experts that were chosen for it.
///
/// `weight` is `[experts, output, input]`, dense or quantized, and `indices` is `[..., chosen]`. `x`
/// is `[..., 1, input]`, or `[..., chosen, input]` to give each chosen expert its own input. The
/// result is `[..., chosen, output]`. An index out of range counts as the nearest expert.
#[doc(alias = "mul_mat_id")]
pub fn expert_matmul(x: &Array, weight: &Weight, indices: &Array) -> Result<Array> {
    route(x, &weight.shape(), indices, |rows, indices, is_sorted| {
        gather(rows, weight, indices, is_sorted)
    })
}

/// Lines up the rows of `x` with their experts, and puts what `product` makes of them back in order.
/// `product` gets the rows, their experts, and whether those are sorted.
fn route(
    x: &Array,
    shape: &[i32],
    indices: &Array,
    product: impl Fn(&Array, &Array, bool) -> Result<Array>,
) -> Result<Array> {
    let unfit = || {
        let (x, indices) = (x.summary(), indices.summary());
        invalid!("expert_matmul: {x} and the indices {indices} do not suit experts of {shape:?}")
    };
    let (&[_, output, input], [tokens @ .., chosen]) = (shape, indices.shape()) else {
        return Err(unfit());
    };
    if ![1, *chosen].into_iter().any(|copies| x.shape() == [tokens, &[copies, input]].concat()) {
        return Err(unfit());
    }
    // A router's choice has no gradient, and MLX refuses to be asked for one.
    let indices = indices.stop_gradient()?;
    if indices.size() < SORTED_FROM {
        return product(&x.expand_dims(-2)?, &indices, false)?.squeeze(-2);
    }
    let flat = indices.flatten(0, -1)?;
    let order = flat.argsort(0)?;
    let sources = if x.dim(-2)? == 1 { order.floor_divide(*chosen)? } else { order.clone() };
    let rows = x.flatten(0, -2)?.expand_dims(1)?.take(&sources, 0)?;
    let sorted = product(&rows, &flat.take(&order, 0)?, true)?;
    sorted.take(&order.argsort(0)?, 0)?.reshape([indices.shape(), &[output]].concat())
}

fn gather(rows: &Array, weight: &Weight, indices: &Array, is_sorted: bool) -> Result<Array> {
    match weight {
        Weight::Dense(weight) => {
            let options = GatherMmOptions::new().rhs_indices(indices).sorted_indices(is_sorted);
            ops::gather_mm(rows, &weight.swapaxes(1, 2)?, options)
        }
        Weight::Quantized(weight) => {
            let options = GatherQmmOptions::from(weight.quantization());
            let options = options.rhs_indices(indices).sorted_indices(is_sorted);
            ops::gather_qmm(rows, weight.packed(), weight.scales(), weight.biases(), options)
        }
    }
}

/// A linear layer for each expert: `weight` of `[experts, output, input]`, which can be
/// [quantized](super::quantize), and `bias` of `[experts, output]`. It can have a
/// [LoRA adapter](super::lora).
#[derive(Clone, Debug, Tree)]
pub struct SwitchLinear {
    #[tree(flatten)]
    matrices: Adaptable,
    bias: Option<Array>,
}

impl SwitchLinear {
    /// A layer with a random weight and a bias of zeros.
    pub fn new(
        input_dims: i32,
        output_dims: i32,
        experts: i32,
        options: impl Into<LinearOptions>,
    ) -> Result<Self> {
        check_sizes("SwitchLinear", &[input_dims, output_dims, experts])?;
        let bias = options.into().bias.then(|| ops::zeros([experts, output_dims], Dtype::Float32));
        Self::from_parts(
            initial(&[experts, output_dims, input_dims], input_dims)?,
            bias.transpose()?,
        )
    }

    /// A layer with the given parameters.
    pub fn from_parts(weight: impl Into<Weight>, bias: Option<Array>) -> Result<Self> {
        let matrices = Adaptable::experts(weight.into())?;
        if let Some(bias) = &bias {
            check_shape("SwitchLinear", "the bias", bias, &matrices.weight.shape()[..2])?;
        }
        Ok(Self { matrices, bias })
    }

    /// The experts' matrices, without any adapter.
    pub fn weight(&self) -> &Weight {
        &self.matrices.weight
    }

    /// The experts' biases.
    pub fn bias(&self) -> Option<&Array> {
        self.bias.as_ref()
    }

    /// Whether the weight and bias alone determine the output: there is no adapter.
    pub fn is_plain(&self) -> bool {
        self.matrices.adapter.is_none()
    }

    /// [`expert_matmul`], plus each chosen expert's bias and any adapter's correction.
    pub fn forward(&self, x: &Array, indices: &Array) -> Result<Array> {
        let y = route(x, &self.weight().shape(), indices, |rows, indices, is_sorted| {
            let product = |rows: &Array, stack: &Weight| gather(rows, stack, indices, is_sorted);
            self.matrices.expert_product(rows, product)
        })?;
        let Some(bias) = &self.bias else { return Ok(y) };
        y + bias.take(&indices.maximum(0)?.stop_gradient()?, 0)
    }
}
