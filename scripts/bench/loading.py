"""Time loading beside Python MLX and safetensors, and measure `mlx inspect`, `convert` and `compare`.

    cargo build --release -p mlx-cli && cargo bench --bench loading --no-run
    python scripts/bench/loading.py target/release/mlx PATH_OF_THE_LOADING_BENCH

It needs 5 GB in the temporary folder, and GNU time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from conditions import require_fair_conditions
from safetensors.numpy import save_file

HIDDEN, FEED_FORWARD, VOCABULARY, LAYERS, SHARDS = 2048, 5632, 32_000, 20, 4
LAYER = {
    **{f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"},
    **{f"self_attn.{name}_proj": (256, HIDDEN) for name in "kv"},
    **{f"mlp.{name}_proj": (FEED_FORWARD, HIDDEN) for name in ("gate", "up")},
    "mlp.down_proj": (HIDDEN, FEED_FORWARD),
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
}
SHAPES = {
    "model.embed_tokens.weight": (VOCABULARY, HIDDEN),
    **{f"model.layers.{n}.{name}.weight": shape for n in range(LAYERS) for name, shape in LAYER.items()},
    "lm_head.weight": (VOCABULARY, HIDDEN),
}

PEER = """
import glob, sys, time
{setup}
start, weights = time.perf_counter(), {{}}
for shard in sorted(glob.glob(sys.argv[1] + "/*.safetensors")):
    weights.update(load(shard))
{finish}
print(time.perf_counter() - start)
"""
PEERS = {
    "Python MLX": PEER.format(setup="from mlx.core import load, eval", finish="eval(weights)"),
    # Its PyTorch loader only maps the file, and leaves the reading to whoever first uses a tensor.
    "safetensors": PEER.format(setup="from safetensors.numpy import load_file as load", finish=""),
}


def write_checkpoint(folder: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    folder.mkdir()
    noise = np.random.default_rng(0).normal(size=1 << 20).astype(np.float16)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(np.array_split(list(shapes), SHARDS), 1):
        shard = f"model-{number:05}-of-{SHARDS:05}.safetensors"
        save_file({str(name): np.resize(noise, shapes[name]) for name in names}, folder / shard)
        weight_map |= dict.fromkeys(map(str, names), shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def run(*command: object) -> tuple[float, float, str]:
    """The seconds, the peak resident megabytes and the output of a command that gives a result."""
    with tempfile.NamedTemporaryFile("r") as usage:
        start = time.perf_counter()
        # A child of this process would inherit its peak.
        timed = ["time", "-q", "-f", "%M", "-o", usage.name, *map(str, command)]
        result = subprocess.run(timed, stdout=subprocess.PIPE, text=True)
        seconds = time.perf_counter() - start
        if result.returncode > 1:
            sys.exit(f"{command} failed")
        return seconds, int(usage.read()) * 1024 / 1e6, result.stdout


def compare_loaders(loader: Path, model: Path, rounds: int) -> None:
    commands: dict[str, list[object]] = {"mlx-rs": [loader]}
    commands |= {name: [sys.executable, "-c", program] for name, program in PEERS.items()}
    runs = [{name: run(*command, model) for name, command in commands.items()} for _ in range(rounds + 1)]
    seconds = {name: median(float(each[name][2]) for each in runs[1:]) for name in commands}
    size = sum(2 * np.prod(shape) for shape in SHAPES.values()) / 1e6
    print(f"{len(SHAPES)} tensors, {size:.0f} MB")
    for name, taken in seconds.items():
        ratio, peak = taken / seconds["mlx-rs"], max(each[name][1] for each in runs)
        print(f"{name:12} {taken:6.3f} s, {ratio:.2f} of ours; peak {peak:.0f} MB, {peak / size:.3f}x")


def measure_commands(mlx: Path, model: Path, rounds: int) -> None:
    print(f"inspect      {1e3 * median(run(mlx, 'inspect', model)[0] for _ in range(rounds)):.1f} ms")
    copy, largest = model.with_name("copy.gguf"), 2 * VOCABULARY * HIDDEN / 1e6
    commands: dict[str, list[object]] = {
        "convert to bf16 GGUF": ["convert", model, copy, "--dtype", "bf16"],
        "compare": ["compare", copy, model],
        "compare, failing": ["compare", copy, model, "--max-relative-l2", "1e-6", "--filter", "lm_head"],
    }
    for name, arguments in commands.items():
        seconds, peak, _ = run(mlx, *arguments)
        print(f"{name:22} {seconds:6.2f} s; peak {peak:.0f} MB, {peak / largest:.2f} of the largest tensor")


def measure_growth(mlx: Path, loader: Path, folder: Path, rounds: int) -> None:
    def milliseconds(count: int) -> dict[str, float]:
        model = folder / str(count)
        write_checkpoint(model, {f"layers.{n}.weight": (32, 32) for n in range(count)})
        commands = {"inspect": [model], "convert": [model, folder / "small.gguf"], "compare": [model, model]}
        seconds = {"load": median(float(run(loader, model)[2]) for _ in range(rounds))}
        for name, paths in commands.items():
            seconds[name] = median(run(mlx, name, *paths)[0] for _ in range(rounds))
        return {name: 1e3 * taken for name, taken in seconds.items()}

    few, many = milliseconds(1_000), milliseconds(10_000)
    for name in few:
        print(f"{name:8} 1,000 tensors: {few[name]:6.1f} ms; 10,000: {many[name] / few[name]:.1f}x as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mlx", type=Path)
    parser.add_argument("loader", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    require_fair_conditions(args.mlx)
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model"
        write_checkpoint(model, SHAPES)
        compare_loaders(args.loader, model, args.rounds)
        measure_commands(args.mlx, model, args.rounds)
        measure_growth(args.mlx, args.loader, Path(scratch), args.rounds)


if __name__ == "__main__":
    main()
