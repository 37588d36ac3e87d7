//! Nested collections of arrays: models, optimizer state, batches and results.
//!
//! Evaluating, differentiating, compiling, saving and loading are each written once, over [`Tree`].
//! Every array in a tree has a path, such as `layers.0.weight`, which is its name in a checkpoint.
//!
//! ```
//! use mlx_rs::{Array, Tree, tree};
//!
//! #[derive(Tree)]
//! struct Layer {
//!     #[tree(rename = "w")]
//!     weight: Array,
//!     bias: Option<Array>,
//!     groups: i32,
//! }
//!
//! let layers = vec![Layer { weight: Array::scalar(1.0f32)?, bias: None, groups: 2 }];
//! let paths: Vec<_> = tree::flatten(&layers).into_iter().map(|(path, _)| path).collect();
//! assert_eq!(paths, ["0.w"]);
//! # Ok::<(), mlx_rs::Error>(())
//! ```

mod impls;
mod outline;
mod refs;
mod visitor;

use std::any::Any;

pub(crate) use impls::for_each_tuple;
pub(crate) use outline::Outline;
pub use refs::TreeRefs;
pub(crate) use refs::collect_arrays;
use visitor::Position;
pub use visitor::{Leaf, LeafMut, Visitor, VisitorMut};

use crate::array::Array;
use crate::error::{Result, ensure};

/// A value made of arrays and constants.
///
/// It is implemented for [`Array`], tuples, arrays, slices, `Vec`, `Option`, `Box` and `BTreeMap`,
/// and for numbers, strings and dtypes, which are constants. [`derive(Tree)`](macro@crate::Tree)
/// implements it for structs and enums.
///
/// A hand-written implementation must visit the same things in the same order in both methods.
pub trait Tree {
    /// Shows each part to `visitor`.
    fn visit(&self, visitor: &mut Visitor<'_>);

    /// Shows each part to `visitor`, which may change it.
    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>);
}

/// Every array with its path, in the order of the fields.
pub fn flatten<T: Tree + ?Sized>(tree: &T) -> Vec<(String, Array)> {
    let mut named = Vec::new();
    for_each(tree, |leaf| named.push((leaf.path().to_owned(), leaf.array().clone())));
    named
}

/// Every array, in the order of the fields.
pub fn leaves<T: Tree + ?Sized>(tree: &T) -> Vec<Array> {
    let mut arrays = Vec::new();
    walk(tree, None, |leaf| arrays.push(leaf.array().clone()));
    arrays
}

/// Calls `visit` on every array, in the order of the fields.
pub fn for_each<T: Tree + ?Sized>(tree: &T, mut visit: impl FnMut(Leaf<'_>)) {
    tree.visit(&mut Visitor::new(Position::with_paths(), &mut visit, None));
}

/// Calls `visit` on every array, which it may replace. It stops at the first error, and what was
/// replaced before that stays replaced.
pub fn for_each_mut<T: Tree + ?Sized>(
    tree: &mut T,
    mut visit: impl FnMut(LeafMut<'_>) -> Result<()>,
) -> Result<()> {
    VisitorMut::run(tree, Position::with_paths(), &mut visit, &mut |_, _| Ok(()))
}

/// Calls `visit` with the path of every part of type `N`, such as each linear layer. Parents come
/// before their children.
///
/// It finds the types that derive `Tree` and have no generic parameters, and those whose own
/// implementation calls [`Visitor::node`].
pub fn for_each_node<N: Any>(tree: &(impl Tree + ?Sized), mut visit: impl FnMut(&str, &N)) {
    let mut on_node = |path: &str, node: &dyn Any| {
        node.downcast_ref().into_iter().for_each(|node| visit(path, node));
    };
    tree.visit(
        &mut Visitor::new(Position::with_paths(), &mut |_| {}, None).with_nodes(&mut on_node),
    );
}

/// [`for_each_node`], where `visit` may change each part. It stops at the first error.
pub fn for_each_node_mut<N: Any>(
    tree: &mut (impl Tree + ?Sized),
    mut visit: impl FnMut(&str, &mut N) -> Result<()>,
) -> Result<()> {
    VisitorMut::run(tree, Position::with_paths(), &mut |_| Ok(()), &mut |path, node| {
        node.downcast_mut().map_or(Ok(()), |node| visit(path, node))
    })
}

/// A copy of `tree` with `change` applied to every array.
pub fn map<T: Tree + Clone>(
    tree: &T,
    mut change: impl FnMut(&Array) -> Result<Array>,
) -> Result<T> {
    let mut copy = tree.clone();
    walk_mut(&mut copy, |mut leaf| {
        leaf.set(change(leaf.array())?);
        Ok(())
    })?;
    Ok(copy)
}

/// Replaces every array, in the order of [`leaves`]. If the count is wrong, nothing changes.
pub fn set_leaves<T: Tree + ?Sized>(tree: &mut T, arrays: Vec<Array>) -> Result<()> {
    let (mut expected, found) = (0, arrays.len());
    walk(tree, None, |_| expected += 1);
    ensure!(expected == found, "a tree of {expected} arrays cannot be filled from {found}");
    let mut arrays = arrays.into_iter();
    walk_mut(tree, |mut leaf| {
        arrays.next().into_iter().for_each(|array| leaf.set(array));
        Ok(())
    })
}

/// [`for_each`] without the cost of paths. The tree's structure and constants are added to `key`.
pub(crate) fn walk<T: Tree + ?Sized>(
    tree: &T,
    key: Option<&mut Vec<u8>>,
    mut visit: impl FnMut(Leaf<'_>),
) {
    tree.visit(&mut Visitor::new(Position::default(), &mut visit, key));
}

/// [`for_each_mut`] without the cost of paths.
pub(crate) fn walk_mut<T: Tree + ?Sized>(
    tree: &mut T,
    mut visit: impl FnMut(LeafMut<'_>) -> Result<()>,
) -> Result<()> {
    VisitorMut::run(tree, Position::default(), &mut visit, &mut |_, _| Ok(()))
}
