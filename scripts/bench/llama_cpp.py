#!/usr/bin/env python3
"""Run `mlx bench` on the CPU beside llama.cpp's `llama-bench`, and print the ratios.

Both get random weights of one shape, the same threads and the same work: a prompt, then new tokens
after it. They take turns, and the figures are medians over the rounds.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from conditions import require_fair_conditions, require_idle
from llama_bench import LlamaBench
from mlx_bench import MlxBench
from random_gguf import model_in
from shapes import SHAPES, Case
from workloads import Workload

# The other shapes take minutes a turn on a few cores.
DEFAULT_SHAPES = ["135m", "1b", "1b-experts", "0.8b-hybrid"]
BITS = [16, 8, 4]


def compare(case: Case, args: argparse.Namespace) -> str:
    work = Workload(1, args.prompt_tokens, args.decode_tokens, args.repeats)
    mlx = MlxBench(args.mlx, "cpu", {"MLX_RS_CPU_THREADS": str(args.threads)})
    llama = LlamaBench(Path(args.llama_bench), "cpu", ["-t", args.threads])
    with tempfile.TemporaryDirectory() as folder:
        model = model_in(Path(folder), case)
        os.sync()
        rounds = []
        for _ in range(args.rounds):
            require_idle()
            rounds.append((mlx.measure(case, work), llama.one_row(model, work)))
    cells = [str(case)]
    for phase in ("prefill", "decode"):
        ours, theirs = (statistics.median(getattr(pair[side], phase) for pair in rounds) for side in (0, 1))
        cells += [f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}×"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", help="the path of a native build of llama-bench")
    parser.add_argument("--mlx", default="target/release/mlx", help="the path of our command")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=DEFAULT_SHAPES)
    parser.add_argument("--bits", nargs="+", type=int, choices=BITS, default=BITS)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--decode-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs in a turn, after a warm-up")
    args = parser.parse_args()
    require_fair_conditions(args.mlx)

    print("| Model | Prefill | llama.cpp | Ratio | Decode | llama.cpp | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for shape in args.shapes:
        for bits in args.bits:
            print(compare(Case(shape, bits if bits < 16 else None), args), flush=True)


if __name__ == "__main__":
    main()
