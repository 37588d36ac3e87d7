#!/usr/bin/env python3
"""Time a short answer of `mlx generate` from a new process, with our CUDA kernels and with the stock ones.

The model has random weights. Each setting has kernel caches of its own, which are empty for its first run.
The settings take turns, and the times are from the start of the process to its end.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from conditions import require_fair_conditions
from mlx_bench import OUR_KERNELS, STOCK_KERNELS
from processes import failure, output_of
from random_model import write_folder
from servers import WORDS
from shapes import LLAMAS, SHAPES, Case

# Ours, MLX's and the driver's.
CACHES = ("MLX_RS_CACHE_DIR", "MLX_PTX_CACHE_DIR", "CUDA_CACHE_PATH")
KERNELS = {"ours": OUR_KERNELS, "stock": STOCK_KERNELS}
PROMPT = " ".join(WORDS[:16])


def empty_caches(parent: Path) -> dict[str, str]:
    return {variable: tempfile.mkdtemp(dir=parent) for variable in CACHES}


def time_answer(model: Path, environment: dict[str, str], args: argparse.Namespace) -> float:
    command = [args.mlx, "generate", model, "--json", "--raw", f"--device={args.device}"]
    command += [f"--prompt={PROMPT}", f"--max-tokens={args.max_tokens}"]
    start = time.perf_counter()
    output = output_of(command, args.timeout, environment)
    seconds = time.perf_counter() - start
    if (tokens := json.loads(output)["generated_tokens"]) != args.max_tokens:
        raise RuntimeError(f"the answer has {tokens} tokens, not {args.max_tokens}")
    return seconds


def compare(case: Case, dense: Path, args: argparse.Namespace) -> bool:
    """Prints a row for each setting, and says whether they all ran."""
    names = ["ours", "stock"] if args.quantized_stock or not case.bits else ["ours"]
    model, failures = dense, {}
    if case.bits:
        model = dense.with_name(f"{case.bits}-bit")
        command = [args.mlx, "quantize", dense, model, f"--bits={case.bits}", f"--device={args.device}"]
        try:
            output_of(command, args.timeout)
        except Exception as error:
            failures = dict.fromkeys(names, failure(error))
    environments = {name: KERNELS[name] | empty_caches(dense.parent) for name in names}
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(1 + args.rounds):
        for name in [name for name in names if name not in failures]:
            try:
                times[name].append(time_answer(model, environments[name], args))
                print(f"{case}, {name}: {times[name][-1]:.2f} s", file=sys.stderr)
            except Exception as error:
                failures[name] = failure(error)
    for name, seconds in times.items():
        first = f"{seconds[0]:.2f}" if seconds else "failed"
        later = failures.get(name) or f"{statistics.median(seconds[1:]):.2f}"
        print(f"| {case} | {name} | {first} | {later} |", flush=True)
    return not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mlx", default="target/release/mlx", help="the mlx command")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--shape", choices=LLAMAS, default="1b")
    parser.add_argument("--bits", nargs="+", type=int, choices=[16, 8, 4], default=[16, 4], help="16 is bf16")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5, help="runs after the first")
    parser.add_argument(
        "--quantized-stock",
        action="store_true",
        help="also time stock when quantized; it compiles for minutes",
    )
    parser.add_argument("--timeout", type=float, default=300, help="the seconds after which a run has failed")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    # This also reads the libraries from disk, which the first setting would otherwise pay for alone.
    require_fair_conditions(args.mlx)

    with tempfile.TemporaryDirectory() as folder:
        dense = Path(folder, "bf16")
        write_folder(dense, SHAPES[args.shape])
        print("| Model | Kernels | First run, s | Median of later runs, s |\n|---|---|--:|--:|", flush=True)
        cases = [Case(args.shape, bits if bits < 16 else None) for bits in dict.fromkeys(args.bits)]
        passed = [compare(case, dense, args) for case in cases]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
