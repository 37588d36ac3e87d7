//! `mlx compare`.

use std::fs;

use mlx_rs::Array;
use mlx_rs::io::{Weights, save_weights};
use serde_json::json;
use tempfile::tempdir;

use crate::run::{Run, mlx};
use crate::support::data;

fn compare(flags: &[&str]) -> Run {
    let mut command =
        crate::run::command(&[&"compare", &data("compare/actual"), &data("compare/expected")]);
    Run::of(command.args(flags), "")
}

#[test]
fn the_first_divergence_and_its_cause_are_named() {
    let report = compare(&["--json", "--exclude", "noisy"]).exits(1).json();
    assert_eq!(
        (&report["passed"], &report["first_divergence"]),
        (&json!(false), &json!("transposed"))
    );
    let tensor =
        |name| report["tensors"].as_array().unwrap().iter().find(|t| t["name"] == name).unwrap();
    let keys = ["cosine", "relative_l2", "max_abs_diff", "passed"];
    assert_eq!(json!(keys.map(|key| &tensor("same")[key])), json!([1.0, 0.0, 0.0, true]));
    assert_eq!(json!(keys.map(|key| &tensor("transposed")[key])), json!([null, null, null, false]));
    assert_eq!(tensor("scaled")["cause"]["kind"], "scaled");

    let text = compare(&["--filter", "^s"]).exits(1).stdout;
    assert!(text.contains("2 of 3 tensors differ. The first is scaled\n"), "{text}");
    assert!(text.contains("likely cause  constant scale: actual = expected * 0.125"), "{text}");
}

#[test]
fn flags_change_the_limits() {
    let noisy = |flags: &[&str]| compare(&[&["--filter=noisy"], flags].concat());
    noisy(&["--min-cosine=0.9"]).exits(1);
    noisy(&["--min-cosine=0.9", "--max-relative-l2=0.4", "--max-abs-diff=0.1"]).exits(1);
    let report = noisy(&["--min-cosine=0.9", "--max-relative-l2=0.4", "--json"]).exits(0).json();
    assert!(report["passed"] == true && report["first_divergence"].is_null());
    noisy(&["--max-relative-l2", "-1"]).fails_with(&["zero or more"]);
}

#[test]
fn another_layout_passes_when_it_is_accepted() {
    let flags = ["--filter=^(transposed|permuted|reshaped)", "--accept-layouts", "--json"];
    let report = compare(&flags).exits(0).json();
    let layouts: Vec<_> =
        report["tensors"].as_array().unwrap().iter().map(|t| &t["layout"]).collect();
    let square = "transposed by [1, 0]";
    assert_eq!(layouts, [square, square, "transposed by [1, 2, 0]", "reshaped"]);
    compare(&["--filter=^scaled$", "--accept-layouts"]).exits(1);
}

#[test]
fn renames_apply_to_the_actual_names() {
    compare(&["--filter=^scaled$", "--rename=^scaled$=spare", "--rename=same=scaled"]).exits(0);
    compare(&["--rename=same=scaled"]).fails_with(&["two tensors"]);
    compare(&["--rename=same"]).fails_with(&["no `=`"]);
    compare(&["--filter=("]).fails_with(&["unclosed group"]);
    compare(&["--filter=nothing"]).fails_with(&["keeps none"]);
}

#[test]
fn the_page_stands_alone_and_keeps_names_as_text() -> anyhow::Result<()> {
    let folder = tempdir()?;
    let [actual, expected, page] =
        ["<i>.npz", "e.npz", "r.html"].map(|name| folder.path().join(name));
    let name = "</title></svg><img src=x onerror='f(\"&\")'>";
    for (path, names, value) in
        [(&actual, [name, "<u>"], f32::NAN), (&expected, [name, "<s>"], 1.0)]
    {
        let weights = Weights::from(names.map(|name| (name.into(), Array::scalar(value).unwrap())));
        save_weights(path, &weights, ())?;
    }
    mlx(&[&"compare", &actual, &expected, &"--html", &page]).exits(1);

    let html = fs::read_to_string(&page)?;
    let shown =
        "&#60;/title&#62;&#60;/svg&#62;&#60;img src=x onerror=&#39;f(&#34;&#38;&#34;)&#39;&#62;";
    assert!(html.contains(&format!("first divergence: {shown}")));
    assert!(html.contains("class=\"heat\"") && html.contains("class=\"bars\""));
    for forbidden in ["<img", "<u>", "<s>", "<i>.npz", "://", "NaN\""] {
        assert!(!html.contains(forbidden), "{forbidden}");
    }
    let unwritable = folder.path().join("absent/r.html");
    mlx(&[&"compare", &actual, &expected, &"--html", &unwritable]).fails_with(&["absent/r.html"]);
    Ok(())
}
