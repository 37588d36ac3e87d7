//! The flags of the first release, with their values and defaults. A later one may only add to them.

use crate::run::{Run, command};

const MODEL: &str = "--dtype f32|bf16|f16|float32|bfloat16|float16; --device cpu|gpu";
const ADAPTER: &str = "--adapter folder";
const SELECTION: &str = "--variant fp16; --filter a --filter ^b.*; --exclude a --exclude b";
const RENAME: &str = "--rename a=b --rename (c)=${1}";
const LIMITS: &str = "--min-cosine 0.9|-1; --max-relative-l2 1e-3; --max-abs-diff 0|0.5; \
    --inexact-integers; --html page.html";
const SAMPLING: &str = "--max-tokens 0|9; --temperature 0|0.7; --top-k 40; --top-p 0.9; \
    --min-p 0.05; --repetition-penalty 1.1; --seed 0|18446744073709551615; --stop a --stop -b; \
    --system text|-text";
const CONVERT: &str = "--dtype f32|bf16|f16|float32|bfloat16|float16; --q8-0; --compress; \
    --max-shard-size 100|5kB|5GB|500MiB; --format safetensors|gguf|npz|npy|GGUF";
const QUANTIZE: &str =
    "--bits 2|3|4|5|6|8; --group-size 16|32|64|128; --mode affine|mxfp4|mxfp8|nvfp4";
const LORA: &str = "--output folder; -o folder; --steps 1; --batch-size 1; --learning-rate 1e-3; \
    --rank 1; --scale 0.5; --layers 1; --seed 18446744073709551615";
const BENCH: &str = "--shape 135m|1b|8b; --bits 4; --device cpu|gpu; --prompt-tokens 1; \
    --decode-tokens 2; --batch 1|1024; --repeats 1";

/// Each command's flags are separated by `;`, and the values to try for one by `|`.
const FLAGS: [(&str, &[&str]); 11] = [
    ("inspect", &[SELECTION, "--stats"]),
    ("convert", &[SELECTION, RENAME, CONVERT]),
    ("compare", &[SELECTION, RENAME, LIMITS]),
    ("generate", &[MODEL, ADAPTER, SAMPLING, "--prompt text|-|-text; --raw"]),
    ("chat", &[MODEL, ADAPTER, SAMPLING]),
    ("verify", &[MODEL, ADAPTER, LIMITS]),
    ("quantize", &[MODEL, QUANTIZE]),
    ("perplexity", &[MODEL, ADAPTER, "--chunk 16"]),
    ("lora", &[MODEL, LORA]),
    ("bench", &[BENCH]),
    ("doctor", &[]),
];

const SAMPLING_DEFAULTS: &str = "max-tokens=512 temperature=0 repetition-penalty=1";
const LIMIT_DEFAULTS: &str = "min-cosine=0.9999 max-relative-l2=1e-3";
const DEFAULTS: [(&str, &str); 8] = [
    ("compare", LIMIT_DEFAULTS),
    ("generate", SAMPLING_DEFAULTS),
    ("chat", SAMPLING_DEFAULTS),
    ("verify", LIMIT_DEFAULTS),
    ("quantize", "bits=4 group-size=64 mode=affine"),
    ("perplexity", "chunk=512"),
    (
        "lora",
        "output=adapter steps=100 batch-size=4 learning-rate=0.0001 rank=8 scale=20 layers=16 seed=0",
    ),
    ("bench", "prompt-tokens=512 decode-tokens=128 batch=1 repeats=5"),
];

fn run(arguments: &str) -> Run {
    Run::of(command(&[]).args(arguments.split_whitespace()), "")
}

/// Arguments are read in order, so `--help` is reached only if those before it are accepted.
fn accepts(arguments: &str) -> bool {
    run(&format!("{arguments} --help")).status == 0
}

#[test]
fn each_flag_takes_its_values() {
    for (name, groups) in FLAGS {
        for flag in groups.iter().flat_map(|group| group.split("; ")).chain(["--json", "-h"]) {
            let (start, values) = flag.rsplit_once(' ').unwrap_or((flag, ""));
            for value in values.split('|') {
                assert!(accepts(&format!("{name} {start} {value}")), "{name} {start} {value}");
            }
        }
    }
    for flag in ["--json doctor", "-V", "--version"] {
        run(flag).exits(0);
    }
}

#[test]
fn help_does_not_hide_a_refusal() {
    for wrong in ["--absent", "--dtype f8", "--seed one", "--seed", "--seed 1 --seed 2"] {
        assert!(!accepts(&format!("generate {wrong}")), "{wrong}");
    }
}

#[test]
fn each_flag_keeps_its_default() {
    for (name, defaults) in DEFAULTS {
        let help = run(&format!("{name} -h")).exits(0).stdout;
        for (flag, expected) in defaults.split(' ').map(|pair| pair.split_once('=').unwrap()) {
            let (_, rest) = help.split_once(&format!("--{flag} <")).expect(flag);
            let entry: String =
                rest.lines().take_while(|line| !line.trim_start().starts_with('-')).collect();
            let stated =
                entry.split_once("[default: ").and_then(|(_, x)| x.split([']', ',']).next());
            assert_eq!(stated, Some(expected), "{name} --{flag}");
        }
    }
}
