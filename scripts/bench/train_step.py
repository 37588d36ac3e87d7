"""Times the `train` example's compiled step beside Python MLX's compiled step and PyTorch's eager one.

    cargo bench --bench train_step --no-run
    python scripts/bench/train_step.py PATH_OF_THAT_EXECUTABLE

Each side is a process of its own, and they take turns. Then the Rust side runs on, to show that its memory
stays flat. Both MLX sides start from one seed, so their losses also show that they do the same work.
"""

import argparse
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conditions import require_idle

TEXT = (Path(__file__).resolve().parents[2] / "LICENSE").read_bytes()
CONTEXT, VOCABULARY, DIMS, HEADS, LAYERS, BATCH = 32, 256, 128, 4, 2, 16
WARM_UP = 10
Report = dict[str, Any]


def serve(step: Callable[[], float], measure: Callable[[], Report]) -> None:
    """Answers as `benches/train_step.rs` does. `measure` also resets the peak."""
    for line in sys.stdin:
        measure()
        seconds = []
        for _ in range(int(line)):
            start = time.perf_counter()
            loss = step()
            seconds.append(time.perf_counter() - start)
        print(json.dumps({"seconds": statistics.median_high(seconds), "loss": loss} | measure()), flush=True)


def serve_mlx() -> None:
    import mlx.core as mx
    import mlx.nn as nn
    import mlx.optimizers as optim

    mx.random.seed(0)
    model = nn.Module()
    model.tokens, model.positions = nn.Embedding(VOCABULARY, DIMS), nn.Embedding(CONTEXT, DIMS)
    model.body = nn.TransformerEncoder(LAYERS, DIMS, HEADS, activation=nn.gelu)
    model.head = nn.Linear(DIMS, VOCABULARY)
    phases = [optim.linear_schedule(0.0, 3e-3, 20), optim.cosine_decay(3e-3, 500, 3e-4)]
    optimizer = optim.AdamW(optim.join_schedules(phases, [20]), bias_correction=True)
    optimizer.init(model.trainable_parameters())
    state, text = [model.state, optimizer.state, mx.random.state], mx.array(list(TEXT), mx.uint8)

    def loss_of(x: Any, y: Any) -> Any:
        logits = model.head(model.body(model.tokens(x) + model.positions.weight, "causal"))
        return nn.losses.cross_entropy(logits, y, reduction="mean")

    def update(text: Any) -> Any:
        passages = text[mx.random.randint(0, len(TEXT) - CONTEXT, (BATCH, 1)) + mx.arange(CONTEXT + 1)]
        loss, gradients = nn.value_and_grad(model, loss_of)(passages[:, :-1], passages[:, 1:])
        optimizer.update(model, optim.clip_grad_norm(gradients, 1.0)[0])
        return loss

    compiled = mx.compile(update, inputs=state, outputs=state)

    def step() -> float:
        loss = compiled(text)
        mx.eval(loss, state)
        return float(loss.item())

    def measure() -> Report:
        mx.synchronize()
        report = {"device": str(mx.default_device()), "peak_bytes": mx.get_peak_memory()}
        mx.reset_peak_memory()
        return report

    serve(step, measure)


def serve_torch() -> None:
    import torch
    from torch import nn

    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    torch.set_default_device("cuda" if on_gpu else "cpu")
    torch.set_float32_matmul_precision("high")
    layer = nn.TransformerEncoderLayer(DIMS, HEADS, 4 * DIMS, 0.0, "gelu", batch_first=True, norm_first=True)
    body = nn.TransformerEncoder(layer, LAYERS, nn.LayerNorm(DIMS), enable_nested_tensor=False)
    tokens, positions = nn.Embedding(VOCABULARY, DIMS), nn.Embedding(CONTEXT, DIMS)
    head = nn.Linear(DIMS, VOCABULARY)
    parameters = list(nn.ModuleList([tokens, positions, body, head]).parameters())
    optimizer = torch.optim.AdamW(parameters, 3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: n / 20 if n < 20 else 0.55 + 0.45 * math.cos(math.pi * min(n - 20, 500) / 500)
    )
    text, mask = torch.tensor(list(TEXT)), nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def step() -> float:
        passages = text[torch.randint(len(TEXT) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
        logits = head(body(tokens(passages[:, :-1]) + positions.weight, mask, is_causal=True))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), passages[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        return float(loss.item())

    def measure() -> Report:
        if not on_gpu:
            return {"device": "cpu", "peak_bytes": math.nan}
        report = {"device": torch.cuda.get_device_name(), "peak_bytes": torch.cuda.max_memory_allocated()}
        torch.cuda.reset_peak_memory_stats()
        return report

    serve(step, measure)


class Worker:
    def __init__(self, *command: str) -> None:
        environment = {"MLX_ENABLE_TF32": "1"} | dict(os.environ)
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)

    def start(self, steps: int) -> None:
        print(steps, file=self.process.stdin, flush=True)

    def finish(self) -> Report:
        line = self.process.stdout.readline() if self.process.stdout else ""
        if not line:
            sys.exit(f"{self.process.args!r} ended with status {self.process.wait()}")
        return dict(json.loads(line))

    def run(self, steps: int) -> Report:
        self.start(steps)
        return self.finish()

    def resident_bytes(self) -> float:
        pages = Path(f"/proc/{self.process.pid}/statm")
        return int(pages.read_text().split()[1]) * resource.getpagesize() if pages.exists() else math.nan


def compare(binary: str, rounds: int, steps: int, long_run: int) -> None:
    ours = Worker(binary, "--serve")
    workers = {"mlx-rs": ours} | {name: Worker(sys.executable, __file__, name) for name in PEERS}
    for worker in workers.values():
        worker.start(WARM_UP)
    first = {name: worker.finish() for name, worker in workers.items()}
    reports = [{name: worker.run(steps) for name, worker in workers.items()} for _ in range(rounds)]

    medians = {name: statistics.median(report[name]["seconds"] for report in reports) for name in workers}
    print(f"{'':12}{'ms a step':>10}{'over ours':>11}{'peak MiB':>10}{f'loss at {WARM_UP}':>12}  device")
    for name, seconds in medians.items():
        peak = max(report[name]["peak_bytes"] for report in reports) / 2**20
        figures = f"{1e3 * seconds:10.3f}{seconds / medians['mlx-rs']:11.3f}{peak:10.2f}"
        print(f"{name:12}{figures}{first[name]['loss']:12.4f}  {first[name]['device']}", flush=True)

    print(f"\n{'more steps':>10}{'active MiB':>12}{'resident MiB':>14}{'loss':>9}")
    for part in range(1, 11):
        report = ours.run(long_run // 10)
        memory = f"{report['active_bytes'] / 2**20:12.3f}{ours.resident_bytes() / 2**20:14.1f}"
        print(f"{part * (long_run // 10):10}{memory}{report['loss']:9.4f}", flush=True)
    for worker in workers.values():
        worker.process.communicate()
    if not math.isclose(first["mlx-rs"]["loss"], first["python-mlx"]["loss"], rel_tol=0.01):
        sys.exit("the two MLX sides disagree on the loss, so they are not doing the same work")


PEERS = {"python-mlx": serve_mlx, "pytorch": serve_torch}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", help="the built benches/train_step.rs")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each side takes")
    parser.add_argument("--steps", type=int, default=100, help="timed steps in a turn")
    parser.add_argument("--long-run", type=int, default=10_000, help="steps over which memory is watched")
    arguments = parser.parse_args()
    if arguments.binary in PEERS:
        PEERS[arguments.binary]()
    else:
        require_idle()
        compare(arguments.binary, arguments.rounds, arguments.steps, arguments.long_run)


if __name__ == "__main__":
    main()
