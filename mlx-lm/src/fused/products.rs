//! Matrix-vector products, each fused with the norm, residual or activation beside it.

use std::sync::Arc;

use mlx_rs::fast::{CustomKernel, Launch};
use mlx_rs::nn::{Embedding, Linear, RmsNorm, Weight};
use mlx_rs::{Array, Dtype, Result};

use super::layout::{Format, Layout, MAX_MATRICES};
use crate::cuda::{Float, Header, absent, is, numbers};
use crate::error::error;
use crate::list::find_or_add;

/// A weight, and the bias that is added to its product.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub(super) weight: &'a Weight,
    pub(super) bias: Option<&'a Array>,
}

impl<'a> Matrix<'a> {
    /// `None` if the layer does more than that, as one with an adapter does.
    pub(super) fn of(layer: &'a Linear) -> Option<Self> {
        layer.is_plain().then(|| Self { weight: layer.weight(), bias: layer.bias() })
    }

    pub(super) fn of_embedding(layer: &'a Embedding) -> Option<Self> {
        layer.is_plain().then(|| Self { weight: layer.weight(), bias: None })
    }
}

/// What a [`Product`] computes from a vector `x`.
pub(super) enum Recipe<'a> {
    /// Up to three matrices times `norm(x)`, with the results end to end.
    Normed(&'a RmsNorm, Vec<Matrix<'a>>),
    /// `silu(gate norm(x)) * (up norm(x))`
    Swiglu(&'a RmsNorm, [Matrix<'a>; 2]),
    /// `residual + matrix x`
    Residual(Matrix<'a>),
}

/// A [`Recipe`] that is bound to its kernel and its weights.
pub(super) struct Product {
    variant: Arc<Variant>,
    gain: Option<Array>,
    weights: Vec<Array>,
}

/// One branch of a kernel.
struct Variant {
    kernel: Arc<CustomKernel>,
    selector: Array,
    launch: Launch,
    input: ([i32; 2], Dtype),
    output: [i32; 2],
}

impl Product {
    /// A product for each recipe, or `None` if the kernels lack one of them.
    ///
    /// Each kernel takes seconds to compile, whatever its size, so all products whose weights have
    /// the same format are branches of one.
    pub(super) fn compile(float: Float, recipes: &[Recipe]) -> Result<Option<Vec<Self>>> {
        let layouts = recipes.iter().map(|recipe| Layout::of(recipe, float));
        let Some(layouts) = layouts.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let mut modules: Vec<Module> = Vec::new();
        let mut products = Vec::new();
        for (recipe, layout) in recipes.iter().zip(&layouts) {
            let make = || Module::new(layout.format, &layouts);
            let module = find_or_add(&mut modules, |module| module.format == layout.format, make)?;
            products.push(module.bind(recipe, layout));
        }
        Ok(Some(products))
    }

    /// Takes `x` as `[1, columns]` and gives `[1, rows]`. `residual` is for [`Recipe::Residual`].
    pub(super) fn apply(&self, x: &Array, residual: Option<&Array>) -> Result<Array> {
        let Variant { kernel, selector, launch, input: (shape, dtype), output } = &*self.variant;
        let side = match (&self.gain, residual) {
            (Some(gain), None) => Some(gain),
            (None, Some(residual)) if is(residual, output, *dtype) => Some(residual),
            _ => None,
        };
        let Some(side) = side.filter(|_| is(x, shape, *dtype)) else {
            return Err(error!(
                InvalidArgument,
                "a fused product takes {shape:?} and gives {output:?}, in {dtype}"
            ));
        };
        let inputs = [x, side, selector].into_iter().chain(&self.weights);
        // SAFETY: The branch was generated from a `Layout` that matches the shapes and types of the
        // gain and weights, and those of `x` and `residual` are checked above. It loads from any
        // alignment, its tiles stay inside each matrix and cover the output, and it writes no input.
        Ok(unsafe { kernel.apply(inputs, launch) }?.remove(0))
    }
}

impl<'a> Recipe<'a> {
    pub(super) fn parts(&self) -> (Option<&'a RmsNorm>, &[Matrix<'a>]) {
        match self {
            Self::Normed(norm, matrices) => (Some(norm), matrices),
            Self::Swiglu(norm, matrices) => (Some(norm), matrices),
            Self::Residual(matrix) => (None, std::slice::from_ref(matrix)),
        }
    }
}

/// The kernel for one format. Its inputs have room for the most matrices that a product takes.
struct Module {
    format: Format,
    variants: Vec<(Layout, Arc<Variant>)>,
    has_bias: bool,
    no_words: Array,
    no_floats: Array,
}

impl Module {
    fn new(format: Format, all_layouts: &[Layout]) -> Result<Self> {
        let mut layouts = Vec::new();
        for layout in all_layouts.iter().filter(|layout| layout.format == format) {
            if !layouts.contains(&layout) {
                layouts.push(layout);
            }
        }
        let has_bias = layouts.iter().any(|layout| layout.has_bias());
        let kernel = Arc::new(Self::kernel(format, &layouts, has_bias)?);
        let dtype = format.float.dtype;
        let variant = |(index, layout): (i32, &Layout)| {
            let (threads, output) = (layout.threads(), [1, layout.output_len()]);
            let launch = Launch::new([layout.blocks() * threads, 1, 1], [threads, 1, 1]);
            let variant = Variant {
                kernel: Arc::clone(&kernel),
                selector: numbers(&[index])?,
                launch: launch.output(output, dtype)?,
                input: ([1, layout.columns], dtype),
                output,
            };
            Ok((layout.clone(), Arc::new(variant)))
        };
        let variants = (0..).zip(layouts).map(variant).collect::<Result<_>>()?;
        let (no_words, no_floats) = (absent(Dtype::Uint32)?, absent(dtype)?);
        Ok(Self { format, variants, has_bias, no_words, no_floats })
    }

    fn kernel(format: Format, layouts: &[&Layout], has_bias: bool) -> Result<CustomKernel> {
        let packed = format.quantization;
        let constants = [
            ("THREADS", layouts.iter().map(|layout| layout.threads()).fold(0, i32::max)),
            ("ROWS", format.rows_per_block()),
            ("BITS", packed.map_or(0, |packed| packed.bits())),
            ("GROUP", packed.map_or(1, |packed| packed.group_size())),
        ];
        let mut inputs = ["x", "side", "selector"].map(String::from).to_vec();
        for i in 0..MAX_MATRICES {
            inputs.push(format!("weight{i}"));
            if packed.is_some() {
                inputs.extend([format!("scales{i}"), format!("biases{i}")]);
            }
            inputs.extend(has_bias.then(|| format!("bias{i}")));
        }
        let inputs: Vec<_> = inputs.iter().map(String::as_str).collect();
        let branch = |(i, layout): (usize, &&Layout)| {
            format!("if (selector_shape[1] == {i}) {{ {} return; }}\n", layout.code())
        };
        let body: String = layouts.iter().enumerate().map(branch).collect();
        let header = Header::new(format.float, &constants, &[include_str!("cuda/matvec.cuh")]);
        header.kernel("products", &inputs, &["out"], &body)
    }

    fn bind(&self, recipe: &Recipe, layout: &Layout) -> Product {
        let (norm, matrices) = recipe.parts();
        let mut weights = Vec::new();
        for i in 0..MAX_MATRICES {
            let matrix = matrices.get(i);
            if self.format.quantization.is_some() {
                let packed = matrix.and_then(|matrix| matrix.weight.quantized());
                weights.push(packed.map_or(&self.no_words, |packed| packed.packed()));
                weights.push(packed.map_or(&self.no_floats, |packed| packed.scales()));
                weights.push(packed.and_then(|packed| packed.biases()).unwrap_or(&self.no_floats));
            } else {
                weights.push(matrix.and_then(|m| m.weight.dense()).unwrap_or(&self.no_floats));
            }
            if self.has_bias {
                weights.push(matrix.and_then(|matrix| matrix.bias).unwrap_or(&self.no_floats));
            }
        }
        let (_, variant) = (self.variants.iter().find(|(known, _)| known == layout))
            .expect("the module was made for this layout");
        Product {
            variant: Arc::clone(variant),
            gain: norm.map(|norm| norm.weight().clone()),
            weights: weights.into_iter().cloned().collect(),
        }
    }
}
