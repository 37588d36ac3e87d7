#!/usr/bin/env python3
"""Times operations and models on the CPU beside PyTorch, and compiled beside uncompiled.

    cargo bench --bench operations --no-run
    scripts/bench/pytorch.py PATH_OF_THAT_EXECUTABLE

All are in f32. Each side has its own layout: channels last for ours, and channels first for PyTorch.
The sides take turns, and the figures are medians over the rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from conditions import require_idle
from torchvision.models import resnet18
from transformers import AutoModelForCausalLM

MIN_REPEATS, MIN_SECONDS = 3, 0.3
SQUARE, MAPS = (2048, 2048), (8, 64, 56, 56)
Job = Callable[[], object]


def of_inputs(function: Callable[..., object], *shapes: tuple[int, ...]) -> Callable[[], Job]:
    def make() -> Job:
        inputs = [torch.randn(shape) for shape in shapes]
        return lambda: function(*inputs)

    return make


def gradient(loss: Callable[..., torch.Tensor]) -> Callable[..., object]:
    return lambda x, *others: torch.autograd.grad(loss(x.requires_grad_(), *others), x)


def resnet_forward() -> Job:
    model, images = resnet18().eval(), torch.randn(8, 3, 224, 224)
    return torch.inference_mode()(lambda: model(images))


def resnet_gradients() -> Job:
    model, images, labels = resnet18().train(), torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))
    return lambda: torch.autograd.grad(F.cross_entropy(model(images), labels), list(model.parameters()))


def gpt2_step() -> Job:
    # Evaluation mode turns off dropout, which ours lacks.
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=torch.float32).eval()
    optimizer, tokens = (
        torch.optim.AdamW(model.parameters(), 1e-5),
        torch.arange(4 * 129).view(4, 129) * 7919 % 50257,
    )

    def step() -> None:
        logits = model(tokens[:, :-1], use_cache=False).logits
        F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def embedded(table: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (F.embedding(torch.arange(4096) * 7919 % 8192, table) * weights).sum()


# benches/operations.rs has the same names and sizes.
JOBS: dict[str, Callable[[], Job]] = {
    "ResNet-18 forward": resnet_forward,
    "ResNet-18 forward and backward": resnet_gradients,
    "GPT-2 training step": gpt2_step,
    "conv_transpose2d": of_inputs(
        lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1), (8, 128, 28, 28), (128, 64, 4, 4)
    ),
    "strided convolution's input gradient": of_inputs(
        gradient(lambda x, w: F.conv2d(x, w, stride=2, padding=1).square().sum()), MAPS, (128, 64, 3, 3)
    ),
    "depthwise 3x3": of_inputs(lambda x, w: F.conv2d(x, w, padding=1, groups=64), MAPS, (64, 1, 3, 3)),
    "max pooling's gradient": of_inputs(
        gradient(lambda x: F.max_pool2d(x, 3, 2, 1).sum()), (8, 64, 112, 112)
    ),
    "embedding's gradient": of_inputs(gradient(embedded), (8192, 512), (4096, 512)),
    "transposing copy": of_inputs(lambda x: x.t().contiguous(), SQUARE),
    "sin": of_inputs(torch.sin, SQUARE),
    "power(3)": of_inputs(lambda x: x.pow(3), SQUARE),
    "log": of_inputs(lambda x: x.abs().log(), SQUARE),
    "select": of_inputs(lambda x, y: torch.where(x > 0, x, y), SQUARE, SQUARE),
    "gelu": of_inputs(F.gelu, SQUARE),
    "silu": of_inputs(F.silu, SQUARE),
    "random normal": of_inputs(lambda: torch.randn(SQUARE)),
}


def time_pytorch(job: Job) -> float:
    job()
    times: list[float] = []
    while len(times) < MIN_REPEATS or sum(times) < MIN_SECONDS:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_ours(name: str, args: argparse.Namespace) -> dict[str, float]:
    environment = os.environ | {"MLX_RS_CPU_THREADS": str(args.threads)}
    run = subprocess.run([args.binary], input=name, text=True, stdout=subprocess.PIPE, env=environment)
    return json.loads(run.stdout) if run.returncode == 0 else sys.exit(run.returncode)


def compare(name: str, args: argparse.Namespace) -> str:
    require_idle()
    job = JOBS[name]()
    rounds = []
    for _ in range(args.rounds):
        times = time_ours(name, args)
        rounds.append((time_pytorch(job), times["plain"], times["compiled"], times["first_compiled"]))
    theirs, ours, fused, first = map(statistics.median, zip(*rounds, strict=True))
    ratios = " | ".join(f"{ratio:.2f}" for ratio in (ours / theirs, fused / theirs, fused / ours))
    return f"| {name} | {theirs * 1e3:.1f} | {ratios} | {first - ours:+.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", help="a built benches/operations.rs")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), metavar="NAME")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    # On one processor, the thread that builds our graph is counted too.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])

    print("| Job | PyTorch, ms | Ours ÷ PyTorch | Compiled ÷ PyTorch | Compiled ÷ ours | First call, +s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in args.jobs:
        print(compare(name, args), flush=True)


if __name__ == "__main__":
    main()
