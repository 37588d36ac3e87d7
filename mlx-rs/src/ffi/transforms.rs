//! The shim's transforms, `export.h` and `graph_utils.h`.

use std::path::Path;

use mlx_sys as sys;

use super::array::{Array, ArrayList, Arrays};
use super::bind::{bind, handle};
use super::closure::{Closure, KeywordClosure};
use crate::error::Result;

handle!(Keywords(mlx_map_string_to_array), freed by mlx_map_string_to_array_free);
handle!(Exporter(mlx_function_exporter), freed by mlx_function_exporter_free);
handle!(Imported(mlx_imported_function), freed by mlx_imported_function_free);
handle!(Namer(mlx_node_namer), freed by mlx_node_namer_free);

pub(crate) const MODE_NO_SIMPLIFY: u32 = sys::MLX_COMPILE_MODE_NO_SIMPLIFY;
pub(crate) const MODE_NO_FUSE: u32 = sys::MLX_COMPILE_MODE_NO_FUSE;
pub(crate) const MODE_ENABLED: u32 = sys::MLX_COMPILE_MODE_ENABLED;

impl Keywords {
    pub(crate) fn new<'a>(named: impl IntoIterator<Item = (&'a str, &'a Array)>) -> Result<Self> {
        let keywords = keywords_new()?;
        named.into_iter().try_for_each(|(name, array)| keyword_insert(&keywords, name, array))?;
        Ok(keywords)
    }
}

bind! { returning:
    fn keywords_new = mlx_map_string_to_array_new() -> Keywords;
    fn namer = mlx_node_namer_new() -> Namer;
    fn exporter = mlx_function_exporter_new(
        path: &Path, function: &Closure, shapeless: bool
    ) -> Exporter;
    fn import = mlx_imported_function_new(path: &Path) -> Imported;
}

bind! { plain:
    fn differentiate = mlx_rs_differentiate(
        function: &Closure, inputs: &ArrayList, seeds: &ArrayList, reverse: bool
    ) -> (Arrays, Arrays);
    fn vmap = mlx_rs_vmap(function: &Closure, inputs: &ArrayList, axes: &[i32]) -> Arrays;
    fn custom_function = mlx_rs_attach_rules(
        inputs: &ArrayList, outputs: &ArrayList, vjp: &Closure, jvp: &Closure, vmap: &Closure
    ) -> Arrays;

    fn can_compile = mlx_rs_can_compile() -> bool;
    fn compile = mlx_rs_compile(
        function: &Closure, examples: &ArrayList, shapeless: bool, mode: u32
    ) -> Closure;

    fn keyword_insert = mlx_map_string_to_array_insert(
        keywords: &Keywords, name: &str, array: &Array
    ) -> ();
    fn keyword_get = mlx_map_string_to_array_get(keywords: &Keywords, name: &str) -> Array;
    fn export = mlx_function_exporter_apply(exporter: &Exporter, inputs: &ArrayList) -> ();
    fn export_with_keywords = mlx_export_function_kwargs(
        path: &Path, function: &KeywordClosure, inputs: &ArrayList, keywords: &Keywords,
        shapeless: bool
    ) -> ();
    fn imported_function = mlx_imported_function_apply_kwargs(
        function: &Imported, inputs: &ArrayList, keywords: &Keywords
    ) -> Arrays;

    fn set_name = mlx_node_namer_set_name(namer: &Namer, array: &Array, name: &str) -> ();
    fn graph_text = mlx_rs_graph_text(namer: &Namer, outputs: &ArrayList, dot: bool) -> String;
    fn graph_depth = mlx_rs_graph_depth(outputs: &ArrayList, inputs: &ArrayList) -> usize;
    fn prepare_export = mlx_rs_graph_prepare_export(outputs: &ArrayList) -> ();
    fn prepare_fusion = mlx_rs_graph_prepare_fusion(outputs: &ArrayList) -> ();
}
