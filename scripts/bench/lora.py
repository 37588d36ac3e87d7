#!/usr/bin/env python3
"""Time `mlx lora` beside mlx-lm's LoRA training, in turns, on one model with random bf16 weights.

Both adapt every projection of the same blocks, and learn every token of the same texts with Adam. A turn's
figure is from its median step, without the first few. An untimed turn first lets both compile their kernels.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from conditions import require_fair_conditions, require_idle
from servers import WORDS
from shapes import SHAPES

WARM_UP = 3
SCALE, LEARNING_RATE = 20.0, 1e-4


class Turn(NamedTuple):
    step_seconds: list[float]
    peak_bytes: int


def texts(args: argparse.Namespace) -> list[list[int]]:
    """The tokens of some batches. The random model's first tokens are `WORDS`."""
    generator = random.Random(0)
    return [generator.choices(range(len(WORDS)), k=args.tokens + 1) for _ in range(4 * args.batch_size)]


def run_ours(folder: Path, steps: int, args: argparse.Namespace) -> Turn:
    data = folder / "train.jsonl"
    lines = (json.dumps({"text": " ".join(WORDS[token] for token in text)}) for text in texts(args))
    data.write_text("\n".join(lines))
    options = {
        "device": args.device,
        "output": tempfile.mkdtemp(dir=folder),
        "steps": steps,
        "save-every": steps,
        "batch-size": args.batch_size,
        "layers": args.layers,
        "rank": args.rank,
        "scale": SCALE,
        "learning-rate": LEARNING_RATE,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    run = subprocess.run([args.mlx, "lora", folder / "model", data, "--json", *flags], capture_output=True)
    if run.returncode:
        sys.exit(f"mlx lora failed: {run.stdout.decode()}{run.stderr.decode()}")
    report = json.loads(run.stdout)
    # The last step also saves the run.
    return Turn(report["step_seconds"][:-1], report["peak_memory_bytes"])


def import_mlx_lm(device: str) -> None:
    import mlx.core as mx

    # mlx-lm makes its stream on the default device when it is imported.
    mx.set_default_device(getattr(mx, device))
    import mlx_lm.tuner  # noqa: F401


def run_mlx_lm(folder: Path, steps: int, args: argparse.Namespace) -> Turn:
    import mlx.core as mx
    from mlx.optimizers import Adam
    from mlx_lm.tuner import TrainingArgs, linear_to_lora_layers, train
    from mlx_lm.utils import load_model

    model, _ = load_model(folder / "model")
    model.freeze()
    linear_to_lora_layers(model, args.layers, {"rank": args.rank, "scale": SCALE, "dropout": 0.0})
    settings = TrainingArgs(
        batch_size=args.batch_size,
        iters=steps,
        steps_per_report=1,
        steps_per_save=steps + 1,
        max_seq_length=args.tokens + 1,
        adapter_file=folder / "adapters.safetensors",
    )
    reports: list[dict[str, float]] = []
    listener = SimpleNamespace(on_train_loss_report=reports.append)
    examples = [(text, 0) for text in texts(args)]
    mx.reset_peak_memory()
    with contextlib.redirect_stdout(io.StringIO()):
        train(model, Adam(LEARNING_RATE), examples, args=settings, training_callback=listener)
    return Turn([1 / report["iterations_per_second"] for report in reports], mx.get_peak_memory())


def measure(folder: Path, args: argparse.Namespace) -> dict[str, list[Turn]]:
    turns: dict[str, list[Turn]] = {"mlx-rs": [], "mlx-lm": []}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
        imported = peer.submit(import_mlx_lm, args.device)
        writer = Path(__file__).with_name("random_model.py")
        subprocess.run([sys.executable, writer, args.shape, folder / "model"], check=True)
        warmed = peer.submit(run_mlx_lm, folder, 1, args)
        run_ours(folder, 1, args)
        imported.result()
        warmed.result()
        for _ in range(args.rounds):
            require_idle()
            turns["mlx-rs"].append(run_ours(folder, WARM_UP + args.steps + 1, args))
            turns["mlx-lm"].append(peer.submit(run_mlx_lm, folder, WARM_UP + args.steps, args).result())
    return turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mlx", default="target/release/mlx", help="the mlx command")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--shape", choices=SHAPES, default="135m")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=256, help="learned from each text")
    parser.add_argument("--layers", type=int, default=16, help="blocks that are adapted")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=20, help="timed steps in a turn")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each side takes")
    args = parser.parse_args()
    if min(args.batch_size, args.tokens, args.layers, args.rank, args.steps, args.rounds) < 1:
        parser.error("every count must be at least 1")
    require_fair_conditions(args.mlx)

    with tempfile.TemporaryDirectory() as folder:
        turns = measure(Path(folder), args)
    rates = {}
    print(f"{'':8}{'tokens/s':>12}{'ms a step':>12}{'first step, s':>15}{'peak MiB':>10}")
    for name, own in turns.items():
        seconds = statistics.median(statistics.median(turn.step_seconds[WARM_UP:]) for turn in own)
        first = statistics.median(turn.step_seconds[0] for turn in own)
        peak = max(turn.peak_bytes for turn in own) / 2**20
        rates[name] = args.batch_size * args.tokens / seconds
        print(f"{name:8}{rates[name]:12,.1f}{1e3 * seconds:12.1f}{first:15.2f}{peak:10,.0f}")
    print(f"mlx-rs / mlx-lm: {rates['mlx-rs'] / rates['mlx-lm']:.2f}×")


if __name__ == "__main__":
    main()
