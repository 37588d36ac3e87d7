//! What all commands share, and `mlx doctor`.

use std::process::Stdio;

use crate::run::{command, mlx};

#[test]
fn doctor_reports_the_build_and_tries_each_device() {
    let report = mlx(&[&"doctor", &"--json"]).exits(0).json();
    assert_eq!(report["mlx_version"], mlx_rs::backend::mlx_version().unwrap());
    assert_eq!(report["devices"].as_array().unwrap().len(), mlx_rs::Device::all().len());
    let cpu = &report["devices"][0];
    assert_eq!((cpu["device"].as_str(), cpu["passed"].as_bool()), (Some("cpu:0"), Some(true)));
    assert!(cpu["properties"]["total_memory"].as_u64().unwrap() > 1 << 28);
    let text = mlx(&[&"doctor"]).exits(0).stdout;
    assert!(text.contains("matrix product: ok"));
    let is_old = ["0.32.2", "0.32.3"].contains(&report["mlx_version"].as_str().unwrap());
    assert_eq!(report["mlx_faults"].as_array().unwrap().is_empty(), !is_old);
    assert_eq!(text.contains("overlapping views"), is_old);
}

#[test]
fn a_usage_error_is_status_2_and_one_object_with_json() {
    let plain = mlx(&[&"doctor", &"--nonsense"]);
    assert_eq!(plain.stdout, "");
    plain.fails_with(&["--nonsense"]);
    let error = &mlx(&[&"doctor", &"--nonsense", &"--json"]).exits(2).json()["error"];
    assert_eq!(error["kind"], "usage");
    assert!(error["message"].as_str().unwrap().contains("--nonsense"));
}

#[test]
fn help_is_not_an_error() {
    assert!(mlx(&[&"--help"]).exits(0).stdout.contains("doctor"));
}

#[test]
fn a_reader_that_has_left_is_not_an_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = command(&[&"doctor"]).stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
}
