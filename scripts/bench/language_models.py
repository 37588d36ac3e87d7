#!/usr/bin/env python3
"""Run `mlx bench` beside its peers on the same model shapes, and print the ratios.

Every engine gets random weights. Prefill is the prompts' tokens over the time to the first new token, and
decoding counts the tokens after that one, in all rows. llama.cpp is fed random tokens, and the others
decode greedily. The engines take turns. Each figure is the median over the rounds of a turn's median after a
warm-up. The peer `stock` is our own plain path on CUDA. transformers runs only one row of bf16.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import bandwidth
from conditions import require_fair_conditions, require_idle
from engines import Engine, LlamaCpp, MlxLm, Ours, Transformers
from mlx_bench import OUR_KERNELS, STOCK_KERNELS
from processes import Worker, failure
from shapes import SHAPES, Case
from workloads import Figures, Workload

OURS = "mlx-rs"
PEERS = ["stock", "mlx-lm", "transformers", "llama.cpp"]
CASES = ["135m", "1b", "1b:4", "8b", "8b:4", "30b-a3b:4"]
BATCHES, BATCHED_SHAPES = [1, 8, 32], ("1b", "8b")
MEASURES = {
    "decode": ("Decode, tokens/s", 1),
    "prefill": ("Prefill, tokens/s", 1),
    "peak_memory": ("Peak memory, MiB", 2**20),
}
# An engine's figures from each round, or the text of its failure.
Outcome = list[Figures] | str


def parse_case(text: str) -> Case:
    name, _, bits = text.partition(":")
    names = [name for name, shape in SHAPES.items() if not shape.is_hybrid]
    if name not in names:
        raise argparse.ArgumentTypeError(f"unknown shape {name!r}; choose from {', '.join(names)}")
    return Case(name, int(bits) if bits else None)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def workloads(case: Case, args: argparse.Namespace) -> list[Workload]:
    batches = args.batches or (BATCHES if case.name in BATCHED_SHAPES else [1])
    return [
        Workload(rows, args.prompt_tokens, args.decode_tokens, args.repeats)
        if rows == 1
        else Workload(rows, args.batch_prompt_tokens, args.batch_decode_tokens, args.repeats)
        for rows in sorted(set(batches))
    ]


def take_turns(
    case: Case, works: list[Workload], engines: dict[str, Engine], rounds: int
) -> dict[Workload, dict[str, Outcome]]:
    results: dict[Workload, dict[str, Outcome]] = {work: {} for work in works}
    samples: dict[tuple[Workload, str], list[Figures]] = defaultdict(list)
    turns = [(name, job) for name, engine in engines.items() for job in engine.jobs(case, works)]
    for _ in range(rounds):
        for name, job in list(turns):
            start = time.perf_counter()
            try:
                figures = engines[name].measure(case, job)
                note = ", ".join(f"{it.decode:,.0f}" for it in figures) + " tokens/s"
            except Exception as error:
                note = failure(error)
                # It would most likely fail again, and may take as long to.
                turns.remove((name, job))
                for work in job:
                    results[work][name] = note
            else:
                for work, it in zip(job, figures, strict=True):
                    samples[work, name].append(it)
                    results[work][name] = samples[work, name]
            rows, seconds = [work.rows for work in job], time.perf_counter() - start
            print(f"{case} {rows} {name}, {seconds:.0f} s: {note}", file=sys.stderr)
    return results


def median(outcome: Outcome, measure: str) -> float | None:
    if isinstance(outcome, str) or not outcome or getattr(outcome[0], measure) is None:
        return None
    return statistics.median(getattr(figures, measure) for figures in outcome)


def cell(value: float | None, ours: float | None, unit: int) -> str:
    if value is None:
        return ""
    return f"{value / unit:,.1f}" + (f" ({ours / value:.2f}×)" if ours and value else "")


def table_rows(
    case: Case, work: Workload, outcomes: dict[str, Outcome], names: list[str], ceiling: float | None
) -> list[list[str]]:
    context = work.prompt_tokens + work.decode_tokens / 2
    limit = ceiling and work.rows * ceiling / case.bytes_per_step(work.rows, context)
    rows = []
    for measure, (title, unit) in MEASURES.items():
        ours, row = median(outcomes[OURS], measure), [str(case), str(work.rows), title]
        for name in names:
            outcome = outcomes.get(name, [])
            if isinstance(outcome, str):
                row.append(outcome if measure == "decode" else "failed")
            else:
                row.append(cell(median(outcome, measure), None if name == OURS else ours, unit))
        rows.append([*row, cell(limit if measure == "decode" else None, ours, unit)])
    return rows


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def find_ceiling(args: argparse.Namespace) -> float | None:
    if args.bandwidth is not None:
        return args.bandwidth * 1e9 or None
    try:
        with closing(Worker(args.timeout)) as worker:
            rates = worker.call(bandwidth.probe, args.device)
    except Exception as error:
        print(f"The bandwidth probe {failure(error)}")
        return None
    print("Bandwidth, GB/s: " + ", ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in rates.items()))
    return max(rates.values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--mlx", default="target/release/mlx", help="the mlx command")
    add("--device", choices=["gpu", "cpu"], default="gpu")
    add("--cases", nargs="+", type=parse_case, metavar="SHAPE[:BITS]", default=list(map(parse_case, CASES)))
    add("--batches", nargs="+", type=positive, help="the rows; by default 1, and for 1b and 8b also 8 and 32")
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--llama-bench", type=Path, default="llama-bench", help="with llama-batched-bench beside it")
    add("--gguf-folder", type=Path, help="keep llama.cpp's models here, and use those that it has")
    add("--prompt-tokens", type=positive, default=512, help="for one row")
    add("--decode-tokens", type=positive, default=128, help="for one row")
    add("--batch-prompt-tokens", type=positive, default=128, help="for each row of a batch")
    add("--batch-decode-tokens", type=positive, default=64, help="for each row of a batch")
    add("--rounds", type=positive, default=3, help="turns that each engine takes")
    add("--repeats", type=positive, default=5, help="timed runs in a turn, after a warm-up")
    add("--timeout", type=float, default=300, help="the seconds after which a process has failed")
    add("--bandwidth", type=float, metavar="GB/S", help="use this in place of the probe; 0 for no limit")
    args = parser.parse_args()
    args.cases = list(dict.fromkeys(args.cases))
    return args


def main() -> None:
    args = parse_arguments()
    require_fair_conditions(args.mlx)
    ceiling, has_failed = find_ceiling(args), False
    with ExitStack() as stack:
        folder = args.gguf_folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        makers = {
            OURS: lambda: Ours(args, OUR_KERNELS),
            "stock": lambda: Ours(args, STOCK_KERNELS),
            "mlx-lm": lambda: MlxLm(args),
            "transformers": lambda: Transformers(args),
            "llama.cpp": lambda: LlamaCpp(args, folder),
        }
        names = list(dict.fromkeys([OURS, *args.peers]))
        engines: dict[str, Engine] = {name: stack.enter_context(closing(makers[name]())) for name in names}

        print("In brackets: ours ÷ that figure.\n")
        limit = f"Limit at {ceiling / 1e9:,.0f} GB/s" if ceiling else "Limit"
        print_row(["Model", "Rows", "Measure", *names, limit])
        print_row(["---", "--:", "---", *["--:"] * (len(names) + 1)])
        for case in args.cases:
            try:
                require_idle()
            except SystemExit as busy:
                # The machine was idle at the start, and the other cases may still be sound.
                print_row([str(case), "", f"Do not trust this case: {busy}"])
            for work, outcomes in take_turns(case, workloads(case, args), engines, args.rounds).items():
                has_failed |= isinstance(outcomes[OURS], str)
                for row in table_rows(case, work, outcomes, names, ceiling):
                    print_row(row)
    sys.exit(1 if has_failed else 0)


if __name__ == "__main__":
    main()
