#!/usr/bin/env python3
"""Run `mlx bench` on the CPU beside llama.cpp's `llama-bench`, and print the ratios.

Both get random weights of one shape, the same threads and the same work: a prompt, then new tokens
after it. They take turns, and the figures are medians over the rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from conditions import require_fair_conditions, require_idle
from random_gguf import GGUF_TYPES, SHAPES, write_model


class Rates(NamedTuple):
    prefill: float
    decode: float


def run_llama_cpp(model: Path, args: argparse.Namespace) -> Rates:
    def rate(prompt: int, new: int, context: int) -> float:
        flags = {"-m": model, "-t": args.threads, "-r": args.repeats, "-p": prompt, "-n": new, "-d": context}
        command = [args.llama_bench, "-o", "json", *(str(part) for flag in flags.items() for part in flag)]
        (report,) = json.loads(subprocess.check_output(command))
        return statistics.median(report["samples_ts"])

    return Rates(rate(args.prompt_tokens, 0, 0), rate(0, args.decode_tokens, args.prompt_tokens))


def run_ours(shape: str, bits: int, args: argparse.Namespace) -> Rates:
    command = [args.mlx, "bench", "--json", "--device=cpu", f"--shape={shape}", f"--repeats={args.repeats}"]
    command += [f"--prompt-tokens={args.prompt_tokens}", f"--decode-tokens={args.decode_tokens}"]
    command += [f"--bits={bits}"] if bits < 16 else []
    environment = os.environ | {"MLX_RS_CPU_THREADS": str(args.threads)}
    report = json.loads(subprocess.check_output(command, env=environment))
    return Rates(report["prefill_tokens_per_second"], report["decode_tokens_per_second"])


def compare(shape: str, bits: int, args: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        write_model(model, SHAPES[shape], bits)
        os.sync()
        rounds = []
        for _ in range(args.rounds):
            require_idle()
            rounds.append((run_ours(shape, bits, args), run_llama_cpp(model, args)))
    cells = [f"{shape} {bits}-bit" if bits < 16 else f"{shape} bf16"]
    for phase in range(len(Rates._fields)):
        ours, theirs = (statistics.median(pair[side][phase] for pair in rounds) for side in (0, 1))
        cells += [f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}×"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", help="the path of a native build of llama-bench")
    parser.add_argument("--mlx", default="target/release/mlx", help="the path of our command")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--bits", nargs="+", type=int, choices=GGUF_TYPES, default=list(GGUF_TYPES))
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
            print(compare(shape, bits, args), flush=True)


if __name__ == "__main__":
    main()
