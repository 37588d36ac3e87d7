//! Finding where a tree's structure or constants have changed.

use std::collections::{BTreeMap, BTreeSet};

use super::visitor::{Constants, Position};
use super::{Leaf, Tree, Visitor};

/// All of a tree but the contents, shapes and dtypes of its arrays, by path.
pub(crate) struct Outline {
    constants: Constants,
    /// Whether each array is frozen.
    arrays: BTreeMap<String, bool>,
}

impl Outline {
    pub(crate) fn of(tree: &(impl Tree + ?Sized)) -> Self {
        let (mut constants, mut arrays) = (Constants::new(), BTreeMap::new());
        let mut on_leaf = |leaf: Leaf<'_>| {
            arrays.insert(leaf.path().to_owned(), leaf.is_frozen());
        };
        let visitor = Visitor::new(Position::with_paths(), &mut on_leaf, None);
        tree.visit(&mut visitor.with_constants(&mut constants));
        Self { constants, arrays }
    }

    /// The paths at which `later` differs, under a verb that says how. The root's path is empty.
    pub(crate) fn changes<'a>(&'a self, later: &'a Self) -> BTreeMap<&'static str, Vec<&'a str>> {
        let mut changes: BTreeMap<_, Vec<_>> = BTreeMap::new();
        // Every array is among the constants, because being frozen is one.
        for path in BTreeSet::from_iter(self.constants.keys().chain(later.constants.keys())) {
            let arrays = (self.arrays.get(path), later.arrays.get(path));
            let verb = match (arrays, (self.constants.get(path), later.constants.get(path))) {
                ((None, Some(_)), _) | (_, (None, _)) => "added",
                ((Some(_), None), _) | (_, (_, None)) => "removed",
                ((Some(false), Some(true)), _) => "froze",
                ((Some(true), Some(false)), _) => "unfroze",
                (_, (before, after)) if before != after => "changed",
                _ => continue,
            };
            changes.entry(verb).or_default().push(path.as_str());
        }
        changes
    }
}
