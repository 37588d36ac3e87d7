use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use anyhow::Result;
use mlx_rs::prelude::*;
use mlx_rs::transforms::{
    ExportOptions, ImportedFunction, export_function, graph_to_dot, import_function,
};

use crate::reference::{Inputs, assert_recorded, floats, inputs, layer};
use crate::support::{assert_error, data, skip_without_gpu};

fn import(path: impl AsRef<Path>) -> mlx_rs::Result<ImportedFunction> {
    // SAFETY: each file is whole and comes from these tests or their script; the one that is
    // shapeless is element-wise.
    unsafe { import_function(path) }
}

#[test]
fn a_function_from_python_runs() -> Result<()> {
    let (function, x) = (import(data("core/layer.mlxfn"))?, inputs()?.x);
    let outputs = function.call_with_keywords(&x, &[("scale", &Array::scalar(1.0f32)?)])?;
    assert_recorded(&outputs[0], "layer");
    assert_error(function.call(&x), &["scale"]);
    Ok(())
}

#[test]
fn functions_fused_on_a_gpu_run_in_another_version() -> Result<()> {
    if !mlx_rs::backend::has_cuda() {
        skip_without_gpu("it needs a CUDA GPU");
        return Ok(());
    }
    let recorded = mlx_rs::io::load_weights(data("core/fused.safetensors"), ())?;
    for version in ["0.32.4", "0.32.5"] {
        let function = import(data(&format!("core/fused-{version}.mlxfn")))?;
        mlx_rs::assert_close!(function.call(&recorded["x"])?[0], recorded["y"]);
    }
    Ok(())
}

/// With `MLX_RS_EXPORTS=FOLDER` the files stay, for `scripts/fixtures/transforms.py --check`.
#[test]
fn exported_functions_run_on_any_thread() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let folder = env::var_os("MLX_RS_EXPORTS").map_or(scratch.path().to_owned(), PathBuf::from);
    let Inputs { w, x } = inputs()?;
    let with_weights = |x: &Array| layer(&Inputs { w: w.clone(), x: x.clone() });
    export_function(folder.join("positional.mlxfn"), with_weights, &[x.clone(), x.get(..1)?], ())?;
    let keywords = ExportOptions::new().keywords(true);
    export_function(folder.join("keywords.mlxfn"), layer, &[inputs()?], keywords)?;

    let positional = thread::scope(|s| s.spawn(|| import(folder.join("positional.mlxfn"))).join());
    let positional = positional.unwrap()?;
    assert_recorded(&positional.call(&x)?[0], "layer");
    assert_eq!(positional.call(&x.get(..1)?)?[0].shape(), [1, 3]);
    assert!(positional.call(&w).is_err());
    let by_name = import(folder.join("keywords.mlxfn"))?;
    assert_recorded(&by_name.call_with_keywords(&(), &[("x", &x), ("w", &w)])?[0], "layer");
    Ok(())
}

#[test]
fn captured_views_are_stored_in_logical_order() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("views.mlxfn");
    let transposed = Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?.t()?;
    let broadcast = floats(&[7.0]).broadcast_to([100_000])?;
    eval((&transposed, &broadcast))?;
    let function = |x: &Array| Ok(((x + &transposed)?, broadcast.clone()));
    export_function(&path, function, &[floats(&[0.0])], ())?;
    let outputs = import(&path)?.call(&floats(&[10.0]))?;
    assert_eq!(outputs[0].to_vec::<f32>()?, [11.0, 13.0, 12.0, 14.0]);
    assert!(outputs[1].to_vec::<f32>()?.iter().all(|&value| value == 7.0));
    Ok(())
}

#[test]
fn a_failed_export_leaves_the_old_file() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("50%size my%20notes.mlxfn");
    assert_error(import(&path), &["50%size my%20notes"]);
    export_function(&path, Array::square, &[floats(&[0.0])], ExportOptions::new().shapeless(true))?;
    let failing = |x: &Array| x.reshape([5]);
    assert_error(export_function(&path, failing, &[floats(&[0.0])], ()), &["50%size", "reshape"]);
    assert_eq!(import(&path)?.call(&floats(&[2.0, 3.0]))?[0].to_vec::<f32>()?, [4.0, 9.0]);
    assert_eq!(fs::read_dir(folder.path())?.count(), 1);
    Ok(())
}

#[test]
fn percent_signs_in_mlx_s_own_messages_stay_text() -> Result<()> {
    let function = import(data("core/layer.mlxfn"))?;
    assert_error(function.call_with_keywords(&(), &[("%s%n%s", &floats(&[]))]), &["\"%s%n%s\""]);
    Ok(())
}

#[test]
fn dot_shows_operations_and_escaped_names() -> Result<()> {
    let x = floats(&[1.0]);
    let dot = graph_to_dot(&x.exp()?.sin()?, &[("the \"x\"", &x)])?;
    for expected in ["digraph {", "\"Exp\"", "\"Sin\"", r#""the \"x\"" ->"#] {
        assert!(dot.contains(expected), "{dot}");
    }
    Ok(())
}
