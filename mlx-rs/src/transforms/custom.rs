//! Functions that carry their own rules for other transforms.

use std::fmt;
use std::sync::Arc;

use super::rules::{Rule, Rules};
use super::trace::{check_shapes, hollow, rebuild};
use crate::array::Array;
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::random::state as random;
use crate::tree::{self, Tree};

type Forward<X, Y> = dyn Fn(&X) -> Result<Y> + Send + Sync;
type Vjp<X, Y> = dyn Fn(&X, &Y, &Y) -> Result<X> + Send + Sync;
type Jvp<X, Y> = dyn Fn(&X, &X) -> Result<Y> + Send + Sync;
type Vmap<X, Y> = dyn Fn(&X, &[Option<i32>]) -> Result<Y> + Send + Sync;

/// Applies `function` to `input`. A gradient computes its intermediate arrays again instead of
/// keeping them, with the same random draws.
///
/// No gradient reaches what `function` captures, so pass the parameters in `input`.
pub fn checkpoint<X, Y>(
    function: impl Fn(&X) -> Result<Y> + Send + Sync + 'static,
    input: &X,
) -> Result<Y>
where
    X: Tree + Clone + Send + Sync + 'static,
    Y: Tree + Clone + Send + Sync + 'static,
{
    CustomFunction::new(function).call(input)
}

/// A function with hand-written rules for [`vjp`](super::vjp), [`jvp`](super::jvp) or
/// [`vmap`](super::vmap). The transforms that it has no rule for use the function itself.
///
/// No derivative reaches what the closures capture.
///
/// ```
/// use mlx_rs::prelude::*;
/// use mlx_rs::transforms::CustomFunction;
///
/// // Rounds down, but lets the gradient through.
/// let floor = CustomFunction::new(Array::floor).vjp(|_, cotangent, _| Ok(cotangent.clone()));
/// let slope = grad(|x| floor.call(x), &Array::scalar(1.5f32)?)?;
/// assert_eq!(slope.item::<f32>()?, 1.0);
/// # Ok::<(), Error>(())
/// ```
#[doc(alias = "custom_vjp", alias = "custom_function")]
#[must_use]
pub struct CustomFunction<X, Y> {
    forward: Arc<Forward<X, Y>>,
    vjp: Option<Arc<Vjp<X, Y>>>,
    jvp: Option<Arc<Jvp<X, Y>>>,
    vmap: Option<Arc<Vmap<X, Y>>>,
}

impl<X, Y> CustomFunction<X, Y>
where
    X: Tree + Clone + Send + Sync + 'static,
    Y: Tree + Clone + Send + Sync + 'static,
{
    /// The function, with no rules yet.
    pub fn new(function: impl Fn(&X) -> Result<Y> + Send + Sync + 'static) -> Self {
        Self { forward: Arc::new(function), vjp: None, jvp: None, vmap: None }
    }

    /// Sets the rule that takes the input, the output's cotangent and the output, and returns the
    /// input's cotangent.
    pub fn vjp(self, rule: impl Fn(&X, &Y, &Y) -> Result<X> + Send + Sync + 'static) -> Self {
        Self { vjp: Some(Arc::new(rule)), ..self }
    }

    /// Sets the rule that takes the input and its tangent, and returns the output's tangent.
    pub fn jvp(self, rule: impl Fn(&X, &X) -> Result<Y> + Send + Sync + 'static) -> Self {
        Self { jvp: Some(Arc::new(rule)), ..self }
    }

    /// Sets the rule that takes a batched input and the mapped axis of each of its arrays, and
    /// returns the output with the mapped axis first. The other rules still hold for the result.
    pub fn vmap(
        self,
        rule: impl Fn(&X, &[Option<i32>]) -> Result<Y> + Send + Sync + 'static,
    ) -> Self {
        Self { vmap: Some(Arc::new(rule)), ..self }
    }

    /// Runs the function.
    pub fn call(&self, input: &X) -> Result<Y> {
        let mut inputs = tree::leaves(input);
        let (output, keys) = random::recording(|| (self.forward)(input));
        let mut output = output?;
        let outputs = tree::leaves(&output);
        ensure!(!outputs.is_empty(), "a custom or checkpointed function must return an array");

        let site = Arc::new(CallSite {
            input: hollow(input)?,
            input_count: inputs.len(),
            key_count: keys.len(),
            output: hollow(&output)?,
            layouts: outputs.iter().map(|array| (array.shape().to_vec(), array.dtype())).collect(),
        });
        let rules = Rules {
            forward: site.rule(&self.forward, CallSite::run),
            vjp: self.vjp.as_ref().map(|rule| site.rule(rule, CallSite::run_vjp)),
            jvp: self.jvp.as_ref().map(|rule| site.rule(rule, CallSite::run_jvp)),
            vmap: self.vmap.clone().map(|rule| {
                Arc::new(move |arrays, mapped: &_| site.run_vmap(&*rule, arrays, mapped)) as _
            }),
        };
        inputs.extend(keys);
        tree::set_leaves(&mut output, rules.attach(&inputs, &outputs)?)?;
        Ok(output)
    }
}

impl<X, Y> fmt::Debug for CustomFunction<X, Y> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomFunction").finish_non_exhaustive()
    }
}

/// The forms of one call's trees. Its rules' inputs are the tree's arrays, and then the random
/// keys that the function drew.
struct CallSite<X, Y> {
    input: X,
    input_count: usize,
    key_count: usize,
    output: Y,
    layouts: Vec<(Vec<i32>, Dtype)>,
}

impl<X, Y> CallSite<X, Y>
where
    X: Tree + Clone + Send + Sync + 'static,
    Y: Tree + Clone + Send + Sync + 'static,
{
    fn rule<R: Send + Sync + ?Sized + 'static>(
        self: &Arc<Self>,
        rule: &Arc<R>,
        run: fn(&Self, &R, Vec<Array>) -> Result<Vec<Array>>,
    ) -> Arc<Rule> {
        let (site, rule) = (self.clone(), rule.clone());
        Arc::new(move |arrays| run(&site, &rule, arrays))
    }

    fn run(&self, function: &Forward<X, Y>, mut arrays: Vec<Array>) -> Result<Vec<Array>> {
        let (input, keys) = self.take_input(&mut arrays)?;
        let output = random::replaying(keys, || function(&input));
        self.conform("the function's second result", &output?, None)
    }

    fn run_vjp(&self, rule: &Vjp<X, Y>, mut arrays: Vec<Array>) -> Result<Vec<Array>> {
        let (input, keys) = self.take_input(&mut arrays)?;
        let output = rebuild(&self.output, arrays.split_off(self.layouts.len()))?;
        let mut products = tree::leaves(&rule(&input, &rebuild(&self.output, arrays)?, &output)?);
        check_shapes("the custom vjp's result", &products, &tree::leaves(&input))?;
        // Integers have no gradient, so any array will do.
        products.extend(keys);
        Ok(products)
    }

    fn run_jvp(&self, rule: &Jvp<X, Y>, mut arrays: Vec<Array>) -> Result<Vec<Array>> {
        let ((input, _), (tangent, _)) =
            (self.take_input(&mut arrays)?, self.take_input(&mut arrays)?);
        self.conform("the custom jvp's result", &rule(&input, &tangent)?, None)
    }

    fn run_vmap(
        &self,
        rule: &Vmap<X, Y>,
        mut arrays: Vec<Array>,
        mapped: &[bool],
    ) -> Result<Vec<Array>> {
        let batch = mapped.iter().position(|&mapped| mapped).map(|first| arrays[first].shape()[0]);
        let axes = mapped[..self.input_count].iter().map(|mapped| mapped.then_some(0));
        let (input, _) = self.take_input(&mut arrays)?;
        self.conform("the custom vmap's result", &rule(&input, &Vec::from_iter(axes))?, batch)
    }

    /// A rule must return the shapes and dtypes that the rest of the graph was built on.
    fn conform(&self, what: &str, output: &Y, batch: Option<i32>) -> Result<Vec<Array>> {
        let arrays = tree::leaves(output);
        let (count, needed) = (arrays.len(), self.layouts.len());
        ensure!(count == needed, "{what} has {count} arrays, but needs {needed}");
        let conform = |(array, (shape, dtype)): (&Array, &(Vec<i32>, Dtype))| {
            let needed: Vec<_> = batch.into_iter().chain(shape.iter().copied()).collect();
            ensure!(
                array.shape() == needed,
                "{what} has {}, but needs {needed:?}",
                array.summary()
            );
            array.astype(*dtype)
        };
        arrays.iter().zip(&self.layouts).map(conform).collect()
    }

    /// Takes an input and its keys from the front of `arrays`.
    fn take_input(&self, arrays: &mut Vec<Array>) -> Result<(X, Vec<Array>)> {
        let input = rebuild(&self.input, arrays.drain(..self.input_count).collect())?;
        Ok((input, arrays.drain(..self.key_count).collect()))
    }
}
