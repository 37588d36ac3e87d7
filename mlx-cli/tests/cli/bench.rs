//! `mlx bench`. The figures are checked against the clock and the weights' size, not for speed.

use std::time::Instant;

use serde_json::Value;

use crate::run::{Run, command};
use crate::support::data;

fn bench(arguments: &str) -> Run {
    let mut command = command(&[&"bench", &"--device", &"cpu"]);
    Run::of(command.args(arguments.split(' ')).current_dir(data("lm")), "")
}

fn number(report: &Value, key: &str) -> f64 {
    report[key].as_f64().unwrap_or_else(|| panic!("{key} is not a number in {report}"))
}

#[test]
fn a_shape_takes_the_memory_of_its_weights() {
    // SmolLM2 135M's count of parameters. A group of 64 has a scale and a bias of 16 bits each.
    const PARAMETERS: f64 = 134_515_008.0;
    for (flag, bits) in [("", 16.0), (" --bits 4", 4.5)] {
        let flags = "--json --shape 135m --prompt-tokens 3 --decode-tokens 2 --repeats 1";
        let report = bench(&format!("{flags}{flag}")).exits(0).json();
        let extra = number(&report, "peak_memory_bytes") - PARAMETERS * bits / 8.0;
        assert!((0.0..40e6).contains(&extra), "{report}");
        assert_eq!(report["fused"], mlx_rs::cpu::kernels() != mlx_rs::cpu::Kernels::Stock);
    }
}

#[test]
fn the_rates_account_for_no_more_time_than_has_passed() {
    let started = Instant::now();
    let flags = "--json llama3 --batch 3 --prompt-tokens 20 --decode-tokens 11 --repeats 1";
    let report = bench(flags).exits(0).json();
    let seconds = 60.0 / number(&report, "prefill_tokens_per_second")
        + 30.0 / number(&report, "decode_tokens_per_second")
        + number(&report, "warm_up_seconds");
    assert!(seconds > 0.0 && seconds < started.elapsed().as_secs_f64(), "{report}");
}

#[test]
fn it_prints_for_people_without_json() {
    let text = bench("llama3 --prompt-tokens 4 --decode-tokens 2 --repeats 2").exits(0).stdout;
    assert!(text.starts_with("prefill ") && text.contains("The median of 2 on cpu:0"), "{text}");
}

#[test]
fn bad_requests_are_refused_before_any_weights_are_made() {
    bench("--bits 4").fails_with(&["MODEL", "--shape"]);
    bench("llama3 --shape 1b").fails_with(&["cannot be used with"]);
    bench("--shape 70b").fails_with(&["70b", "135m, 1b, 8b", "30b-a3b"]);
    bench("--shape 8b --bits 7").fails_with(&["7", "bits"]);
    bench("--shape 8b --decode-tokens 1").fails_with(&["--decode-tokens"]);
    bench("--shape 8b --batch 0").fails_with(&["--batch"]);
    bench("--shape 8b --prompt-tokens 4000000000").fails_with(&["context of 131072"]);
}
