//! The JSON that the first release prints. A later one may only add keys.

use std::path::Path;

use serde_json::{Value, json};

use crate::run::{Run, command};
use crate::support::data;

/// The first place where `found` lacks the type that `shape` spells.
///
/// A string names a type, and allows null if it ends in `?`. A list of one shape stands for a list
/// of those, which must not be empty, so that something is checked.
fn mismatch(found: &Value, shape: &Value) -> Option<String> {
    match (found, shape) {
        (Value::Object(found), Value::Object(shapes)) => shapes.iter().find_map(|(key, shape)| {
            let problem = found.get(key).map_or(Some(" is missing".into()), |x| mismatch(x, shape));
            Some(format!(".{key}{}", problem?))
        }),
        (Value::Array(items), Value::Array(shape)) if !items.is_empty() => {
            items.iter().find_map(|item| mismatch(item, &shape[0]))
        }
        (_, Value::String(name)) if has_type(found, name) => None,
        _ => Some(format!(" is {found}, not {shape}")),
    }
}

fn has_type(found: &Value, name: &str) -> bool {
    match name.trim_end_matches('?') {
        _ if found.is_null() => name == "null" || name.ends_with('?'),
        "boolean" => found.is_boolean(),
        "integer" => found.is_u64() || found.is_i64(),
        "number" => found.is_number(),
        "string" => found.is_string(),
        "list" => found.is_array(),
        _ => false,
    }
}

#[track_caller]
fn assert_shape(found: &Value, shape: Value) {
    assert_eq!(mismatch(found, &shape), None, "in {found}");
}

/// Runs in `tests/data`, with a path to write to, if there is one, as the last argument.
fn report(arguments: &str, output: Option<&Path>, status: i32) -> Value {
    let mut command = command(&[&"--json"]);
    command.args(arguments.split(' ')).args(output).current_dir(data(""));
    Run::of(&mut command, "Who?\n").exits(status).json()
}

fn turn() -> Value {
    json!({
        "text": "string", "finish_reason": "string", "prompt_tokens": "integer",
        "cached_tokens": "integer", "generated_tokens": "integer",
        "seconds_to_first_token": "number", "seconds": "number",
    })
}

fn comparison() -> Value {
    json!({
        "name": "string", "passed": "boolean", "cosine": "number", "relative_l2": "number",
        "max_abs_diff": "number", "min_abs_diff": "number", "euclidean": "number",
        "manhattan": "number", "worst_index": "list?", "nan_mismatches": "integer",
        "infinity_mismatches": "integer", "actual_type": "string", "actual_shape": ["integer"],
        "expected_type": "string", "expected_shape": ["integer"], "problem": "null",
        "tolerance": { "min_cosine": "number", "max_relative_l2": "number", "max_abs_diff": "null" },
    })
}

#[test]
fn the_check_allows_only_additions() {
    let fits = |found| mismatch(&found, &json!({ "a": ["integer"], "b": "string?" })).is_none();
    assert!(fits(json!({ "a": [1], "b": null, "c": 0 })));
    assert!(!fits(json!({ "a": [1] })) && !fits(json!({ "a": [1], "b": 2 })));
    assert!(!fits(json!({ "a": [1, 1.5], "b": "" })) && !fits(json!({ "a": [], "b": "" })));
}

#[test]
fn inspect() {
    let totals = json!({ "tensors": "integer", "parameters": "integer", "bytes": "integer" });
    let listing = report("inspect files/small.gguf --stats", None, 0);
    let shape = json!({
        "format": "string", "files": ["string"], "warnings": "list", "total": totals,
        "types": { "F32": totals }, "metadata": { "bool": "boolean", "words": ["string"] },
        "tensors": [{
            "name": "string", "type": "string", "dtype": "string?", "shape": ["integer"],
            "bytes": "integer", "file": "string",
        }],
    });
    assert_shape(&listing, shape);
    let stats = json!({
        "min": "number", "max": "number", "mean": "number", "nan_count": "integer",
        "infinity_count": "integer",
    });
    assert_shape(&listing["tensors"][0], json!({ "dtype": "string", "stats": stats }));
    assert_shape(&listing["tensors"][1], json!({ "dtype": "null", "stats": "null" }));
}

#[test]
fn convert() {
    let folder = tempfile::tempdir().unwrap();
    let shape =
        json!({ "tensor_count": "integer", "files": [{ "path": "string", "bytes": "integer" }] });
    assert_shape(&report("convert released/activations.gguf", Some(folder.path()), 0), shape);
}

#[test]
fn compare() {
    let of = |name| {
        report(&format!("compare compare/actual compare/expected --filter=^{name}$"), None, 1)
    };
    let scaled = of("scaled");
    let shape = json!({
        "passed": "boolean", "first_divergence": "string", "unchecked": "list",
        "tensors": [comparison()],
    });
    assert_shape(&scaled, shape);
    let tensor = &scaled["tensors"][0];
    let cause = json!({ "kind": "string", "message": "string" });
    assert_shape(tensor, json!({ "cause": cause, "worst_index": ["integer"] }));
    let limits = ["min_cosine", "max_relative_l2"].map(|key| &tensor["tolerance"][key]);
    assert_eq!(limits, [0.9999, 1e-3]);
    assert_shape(&of("transposed")["tensors"][0], json!({ "problem": "string", "cosine": "null" }));
}

#[test]
fn verify() {
    let shape = json!({
        "passed": "boolean", "first_divergence": "null", "unchecked": "list",
        "greedy_tokens_match": "boolean", "tensors": [comparison()],
    });
    for stored in [
        "released/4-bit released/4-bit.safetensors",
        "lm/llama3 released/adapter.safetensors --adapter released/adapter",
    ] {
        assert_shape(&report(&format!("verify {stored} --dtype f32"), None, 0), shape.clone());
    }
}

#[test]
fn generate() {
    assert_shape(&report("generate released/4-bit --prompt a --max-tokens 2", None, 0), turn());
}

#[test]
fn chat() {
    let shape =
        json!({ "messages": [{ "role": "string", "content": "string" }], "turns": [turn()] });
    let chat = report("chat lm/llama3 --system Hello --max-tokens 2", None, 0);
    assert_shape(&chat, shape);
    let roles = [0, 1, 2].map(|index| &chat["messages"][index]["role"]);
    assert_eq!(roles, ["system", "user", "assistant"]);
}

#[test]
fn quantize() {
    let folder = tempfile::tempdir().unwrap();
    let shape = json!({
        "destination": "string", "mode": "string", "bits": "integer", "group_size": "integer",
        "bytes": "integer", "bits_per_weight": "number", "dense_layers": ["string"],
    });
    let written = report("quantize lm/llama3", Some(folder.path()), 0);
    assert_shape(&written, shape);
    assert_eq!([&written["bits"], &written["group_size"]], [4, 64]);
}

#[test]
fn perplexity() {
    let shape = json!({ "perplexity": "number", "scored_tokens": "integer" });
    assert_shape(&report("perplexity lm/llama3 lm/passage.txt --chunk 64", None, 0), shape);
}

#[test]
fn lora() {
    let folder = tempfile::tempdir().unwrap();
    let shape = json!({ "adapter": "string", "examples": "integer", "losses": ["number"] });
    let arguments = "lora lm/llama3 lm/new-fact.jsonl --steps 1 --output";
    assert_shape(&report(arguments, Some(folder.path()), 0), shape);
}

#[test]
fn bench() {
    for (flag, bits) in [("", "null"), (" --bits 4", "integer")] {
        let shape = json!({
            "prefill_tokens_per_second": "number", "decode_tokens_per_second": "number",
            "peak_memory_bytes": "integer", "fused": "boolean", "warm_up_seconds": "number",
            "device": "string", "bits": bits, "prompt_tokens": "integer",
            "decode_tokens": "integer", "batch": "integer", "repeats": "integer",
        });
        let arguments = format!("bench lm/llama3 --prompt-tokens 2 --decode-tokens 2{flag}");
        assert_shape(&report(&arguments, None, 0), shape);
    }
}

#[test]
fn doctor() {
    let shape = json!({
        "passed": "boolean", "version": "string", "mlx_version": "string",
        "mlx_c_version": "string", "source": "string", "blas": "string", "cpu_kernels": "string",
        "cpu_threads": "integer", "gpu_backend": "string?", "gpu_error": "string?",
        "memory_limit_bytes": "integer", "default_device": "string",
        "devices": [{ "device": "string", "properties": {}, "passed": "boolean", "error": "null" }],
    });
    let doctor = report("doctor", None, 0);
    assert_shape(&doctor, shape);
    let cpu =
        json!({ "architecture": "string", "device_name": "string", "total_memory": "integer" });
    assert_shape(&doctor["devices"][0]["properties"], cpu);
}

#[test]
fn errors() {
    for (arguments, kind) in [
        ("inspect", "usage"),
        ("inspect absent.safetensors", "not_found"),
        ("verify lm/llama3 lm/llama3/model.safetensors", "invalid_file"),
        ("generate lm/llama3 --prompt a --temperature -1", "invalid_argument"),
    ] {
        let failure = report(arguments, None, 2);
        assert_shape(&failure, json!({ "error": { "kind": "string", "message": "string" } }));
        assert_eq!(failure["error"]["kind"], kind);
    }
}
