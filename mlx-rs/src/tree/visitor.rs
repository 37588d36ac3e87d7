//! What an implementation of `Tree` talks to, and what a caller sees of each array.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::hash::{Hash, Hasher};

use super::Tree;
use crate::array::Array;
use crate::error::Result;

#[derive(Default)]
pub(super) struct Position {
    /// Kept only for the callers that read it.
    path: Option<String>,
    in_buffer: bool,
}

impl Position {
    pub(super) fn with_paths() -> Self {
        Self { path: Some(String::new()), in_buffer: false }
    }

    fn path(&self) -> &str {
        self.path.as_deref().unwrap_or_default()
    }

    /// Returns what `leave` needs.
    fn enter(&mut self, name: &dyn Display, is_buffer: bool) -> (usize, bool) {
        let before = (self.path().len(), self.in_buffer);
        self.in_buffer |= is_buffer;
        if let Some(path) = &mut self.path {
            let separator = if path.is_empty() { "" } else { "." };
            let _ = write!(path, "{separator}{name}");
        }
        before
    }

    fn leave(&mut self, (length, in_buffer): (usize, bool)) {
        self.in_buffer = in_buffer;
        if let Some(path) = &mut self.path {
            path.truncate(length);
        }
    }
}

/// Receives the parts of a value in [`Tree::visit`].
pub struct Visitor<'a> {
    position: Position,
    on_leaf: &'a mut dyn FnMut(Leaf<'_>),
    on_node: Option<&'a mut OnSharedNode<'a>>,
    key: Option<&'a mut Vec<u8>>,
    constants: Option<&'a mut Constants>,
}

/// The bytes that each path adds to a tree's key.
pub(super) type Constants = BTreeMap<String, Vec<u8>>;

type OnSharedNode<'a> = dyn FnMut(&str, &dyn Any) + 'a;

impl<'a> Visitor<'a> {
    pub(super) fn new<'key: 'a>(
        position: Position,
        on_leaf: &'a mut dyn FnMut(Leaf<'_>),
        key: Option<&'key mut Vec<u8>>,
    ) -> Self {
        Self { position, on_leaf, on_node: None, key, constants: None }
    }

    pub(super) fn with_nodes(self, on_node: &'a mut OnSharedNode<'a>) -> Self {
        Self { on_node: Some(on_node), ..self }
    }

    pub(super) fn with_constants(self, constants: &'a mut Constants) -> Self {
        Self { constants: Some(constants), ..self }
    }

    /// Offers the value itself to [`for_each_node`](super::for_each_node). Call it before visiting
    /// the value's parts.
    pub fn node(&mut self, node: &dyn Any) {
        if let Some(on_node) = &mut self.on_node {
            on_node(self.position.path(), node);
        }
    }

    /// Visits a part, with `name` added to the path.
    pub fn child<T: Tree + ?Sized>(&mut self, name: impl Display, part: &T) {
        let before = self.position.enter(&name, false);
        part.visit(self);
        self.position.leave(before);
    }

    /// Visits a part whose arrays are saved and loaded but never trained, such as running averages.
    pub fn buffer<T: Tree + ?Sized>(&mut self, name: impl Display, part: &T) {
        let before = self.position.enter(&name, true);
        part.visit(self);
        self.position.leave(before);
    }

    /// Records a value that is not an array. A compiled function is traced again when it changes.
    pub fn constant<T: Hash + ?Sized>(&mut self, value: &T) {
        if let Some(key) = &mut self.key {
            value.hash(&mut Verbatim(key));
        } else if let Some(constants) = &mut self.constants {
            value.hash(&mut Verbatim(constants.entry(self.position.path().into()).or_default()));
        }
    }

    /// [`constant`](Self::constant) for a field, whose `name` errors add to the path.
    pub fn named_constant<T: Hash + ?Sized>(&mut self, name: impl Display, value: &T) {
        let before = self.position.enter(&name, false);
        self.constant(value);
        self.position.leave(before);
    }

    pub(super) fn leaf(&mut self, array: &Array) {
        self.constant(&array.frozen);
        (self.on_leaf)(Leaf { position: &self.position, array });
    }
}

/// Keeps every byte that it is given, so that two keys never collide.
struct Verbatim<'a>(&'a mut Vec<u8>);

impl Hasher for Verbatim<'_> {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        let mut hash = std::hash::DefaultHasher::new();
        hash.write(self.0);
        hash.finish()
    }
}

type OnLeaf<'a> = dyn FnMut(LeafMut<'_>) -> Result<()> + 'a;
type OnNode<'a> = dyn FnMut(&str, &mut dyn Any) -> Result<()> + 'a;

/// Receives the parts of a value in [`Tree::visit_mut`].
pub struct VisitorMut<'a> {
    position: Position,
    on_leaf: &'a mut OnLeaf<'a>,
    on_node: &'a mut OnNode<'a>,
    outcome: Result<()>,
}

impl<'a> VisitorMut<'a> {
    pub(super) fn run<T: Tree + ?Sized>(
        tree: &mut T,
        position: Position,
        on_leaf: &'a mut OnLeaf<'a>,
        on_node: &'a mut OnNode<'a>,
    ) -> Result<()> {
        let mut visitor = Self { position, on_leaf, on_node, outcome: Ok(()) };
        tree.visit_mut(&mut visitor);
        visitor.outcome
    }

    /// The counterpart of [`Visitor::child`].
    pub fn child<T: Tree + ?Sized>(&mut self, name: impl Display, part: &mut T) {
        let before = self.position.enter(&name, false);
        part.visit_mut(self);
        self.position.leave(before);
    }

    /// The counterpart of [`Visitor::buffer`].
    pub fn buffer<T: Tree + ?Sized>(&mut self, name: impl Display, part: &mut T) {
        let before = self.position.enter(&name, true);
        part.visit_mut(self);
        self.position.leave(before);
    }

    /// The counterpart of [`Visitor::node`].
    pub fn node(&mut self, node: &mut dyn Any) {
        if self.outcome.is_ok() {
            self.outcome = (self.on_node)(self.position.path(), node);
        }
    }

    pub(super) fn leaf(&mut self, array: &mut Array) {
        if self.outcome.is_ok() {
            self.outcome = (self.on_leaf)(LeafMut { position: &self.position, array });
        }
    }
}

/// An array and its place in a tree.
pub struct Leaf<'a> {
    position: &'a Position,
    array: &'a Array,
}

/// An array and its place in a tree, where it can be replaced.
pub struct LeafMut<'a> {
    position: &'a Position,
    array: &'a mut Array,
}

macro_rules! leaf_accessors {
    ($($leaf:ident),+) => {$(
        impl $leaf<'_> {
            /// The names from the root to the array, joined by dots.
            pub fn path(&self) -> &str {
                self.position.path()
            }

            /// The array.
            pub fn array(&self) -> &Array {
                self.array
            }

            /// Whether the array is in a part marked `#[tree(buffer)]`.
            pub fn is_buffer(&self) -> bool {
                self.position.in_buffer
            }

            /// Whether the array has been frozen.
            pub fn is_frozen(&self) -> bool {
                self.array.frozen
            }

            /// Whether training changes the array: it is real or complex, and is neither frozen
            /// nor a buffer.
            pub fn is_trainable(&self) -> bool {
                let dtype = self.array.dtype();
                (dtype.is_float() || dtype.is_complex()) && !self.is_frozen() && !self.is_buffer()
            }
        }
    )+};
}

leaf_accessors!(Leaf, LeafMut);

impl LeafMut<'_> {
    /// Replaces the array. A frozen leaf stays frozen.
    pub fn set(&mut self, mut array: Array) {
        array.frozen = self.array.frozen;
        *self.array = array;
    }

    /// Excludes the array from training, or includes it again.
    pub fn set_frozen(&mut self, frozen: bool) {
        self.array.frozen = frozen;
    }
}
