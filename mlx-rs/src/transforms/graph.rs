//! Unevaluated graphs as text.

use super::trace::{check_depth, recursive_transform};
use crate::array::Array;
use crate::error::Result;
use crate::ffi::{ArrayList, transforms as raw};
use crate::tree::{TreeRefs, collect_arrays};

/// The operations that would compute `outputs`, in Graphviz's DOT language. The arrays in `names`
/// are labelled with them, and the others with letters.
#[doc(alias = "export_to_dot")]
pub fn graph_to_dot(outputs: impl TreeRefs, names: &[(&str, &Array)]) -> Result<String> {
    render(&collect_arrays(&outputs)?, names, true)
}

/// The operations that would compute `outputs`, one to a line, with shapes and dtypes.
#[doc(alias = "print_graph")]
pub fn graph_to_text(outputs: impl TreeRefs, names: &[(&str, &Array)]) -> Result<String> {
    render(&collect_arrays(&outputs)?, names, false)
}

fn render(outputs: &ArrayList, names: &[(&str, &Array)], dot: bool) -> Result<String> {
    let namer = raw::namer()?;
    for (name, array) in names {
        // Quotes and control characters stay text, in DOT and on a terminal.
        let escaped = name.escape_debug().to_string().replace("\\'", "'");
        raw::set_name(&namer, array, &escaped)?;
    }
    recursive_transform(|| {
        check_depth(outputs, &ArrayList::empty()?)?;
        raw::graph_text(&namer, outputs, dot)
    })
}
