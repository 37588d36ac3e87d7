#!/usr/bin/env python3
"""Put the same load on `mlx serve`, `mlx_lm.server` and `llama-server`, and print the rates and latencies.

Each client sends its next request when its last reply ends. Prompts are random words, decoding is greedy, and
the lengths are mixed. The servers take turns in new processes. Figures are medians over the rounds.

"Overall" is all new tokens over the whole time. "Steady" counts only from when every client has had a token
until the requests run out. The tokens are those that each reply's usage reports. mlx_lm.server cannot ignore
the end of a text, and a reply that breaks off counts only for the events that it had. So there is no
ratio for a server whose mean reply is not within 10% of ours.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

from conditions import require_fair_conditions
from servers import BrokenStream, Server, prose, running

OURS = "mlx serve"


class Reply(NamedTuple):
    sent: float
    arrivals: list[float]
    tokens: int
    is_broken: bool = False


class Figures(NamedTuple):
    overall: float
    steady: float
    first_median: float
    first_p99: float
    gap_median: float
    gap_p99: float
    reply_length: float
    broken: float


def commands(args: argparse.Namespace) -> dict[str, list[object]]:
    result: dict[str, list[object]] = {OURS: [args.mlx, "serve", args.model, "--model-name=default_model"]}
    result[OURS] += [f"--max-rows={args.clients}", *args.mlx_flag]
    if args.mlx_lm:
        result["mlx_lm.server"] = [args.mlx_lm, "--model", args.model, "--log-level=WARNING"]
        result["mlx_lm.server"] += [f"--decode-concurrency={args.clients}"]
    if args.llama_server:
        # Each slot gets an equal share of the context.
        context = args.clients * (2 * args.prompt_words[1] + args.reply_tokens[1])
        result["llama-server"] = [args.llama_server, "-m", args.gguf, "-np", args.clients, "-c", context]
        result["llama-server"] += ["-t", args.threads, "-tb", args.threads, *args.llama_flag]
    return result


def workload(seed: int, count: int, args: argparse.Namespace) -> list[dict[str, Any]]:
    generator = random.Random(seed)
    return [
        {
            "model": "default_model",
            "prompt": prose(generator, generator.randint(*args.prompt_words)),
            "max_tokens": generator.randint(*args.reply_tokens),
            "temperature": 0,
            "ignore_eos": True,
        }
        for _ in range(count)
    ]


def ask(server: Server, body: dict[str, Any]) -> Reply:
    sent, arrivals, usage = time.perf_counter(), [], None
    try:
        for event in server.stream(body):
            if event["choices"] and event["choices"][0]["text"]:
                arrivals.append(time.perf_counter())
            usage = event.get("usage") or usage
    except BrokenStream as error:
        # llama-server gives up on a reply that is not valid UTF-8.
        print(f"a reply broke off: {error!a}", file=sys.stderr)
        return Reply(sent, arrivals or [time.perf_counter()], len(arrivals), is_broken=True)
    if usage is None:
        raise RuntimeError("a reply has no usage")
    return Reply(sent, arrivals or [time.perf_counter()], usage["completion_tokens"])


def load(server: Server, bodies: list[dict[str, Any]], clients: int) -> list[Reply]:
    with ThreadPoolExecutor(clients) as pool:
        futures = []
        for body in bodies:
            futures.append(pool.submit(ask, server, body))
            # Python's HTTP server drops connections that all arrive at once.
            time.sleep(0.005 if len(futures) < clients else 0)
        return [future.result() for future in futures]


def median_and_p99(seconds: list[float]) -> tuple[float, float]:
    ordered = sorted(seconds) or [math.nan]
    return 1000 * statistics.median(ordered), 1000 * ordered[math.ceil(0.99 * len(ordered)) - 1]


def summarize(replies: list[Reply], clients: int) -> Figures:
    tokens = sum(reply.tokens for reply in replies)
    seconds = max(reply.arrivals[-1] for reply in replies) - min(reply.sent for reply in replies)
    start, end = max(reply.arrivals[0] for reply in replies[:clients]), max(reply.sent for reply in replies)
    # An event may hold several tokens, so each stands for an equal share of its reply's.
    within = sum(it.tokens / len(it.arrivals) for it in replies for at in it.arrivals if start < at <= end)
    return Figures(
        tokens / seconds,
        within / (end - start) if end > start else math.nan,
        *median_and_p99([reply.arrivals[0] - reply.sent for reply in replies]),
        *median_and_p99([b - a for reply in replies for a, b in pairwise(reply.arrivals)]),
        tokens / len(replies),
        sum(reply.is_broken for reply in replies),
    )


def fixed_batch(args: argparse.Namespace, environment: dict[str, str]) -> float:
    prompt, reply = sum(args.prompt_words) // 2, sum(args.reply_tokens) // 2
    command = [args.mlx, "bench", args.model, "--json", "--repeats=1", f"--batch={args.clients}"]
    command += [f"--prompt-tokens={prompt}", f"--decode-tokens={reply}"]
    command += [flag for flag in args.mlx_flag if flag.startswith("--device=")]
    report = json.loads(subprocess.check_output(command, env=os.environ | environment))
    return report["decode_tokens_per_second"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a folder or a Hugging Face name")
    parser.add_argument("--mlx", default="target/release/mlx", help="the path of our command")
    parser.add_argument("--mlx-lm", metavar="PATH", help="the path of mlx_lm.server")
    parser.add_argument("--llama-server", metavar="PATH", help="the path of a native build of llama-server")
    parser.add_argument("--gguf", metavar="PATH", help="the same model, for llama-server")
    parser.add_argument("--mlx-flag", action="append", default=[], help="as in --mlx-flag=--device=cpu")
    parser.add_argument(
        "--llama-flag", action="append", default=[], help="one more argument for llama-server"
    )
    parser.add_argument("--fixed-batch", action="store_true", help="also run `mlx bench` at the mean lengths")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=4, help="for each client, on average")
    parser.add_argument("--prompt-words", type=int, nargs=2, default=[16, 256], metavar=("LEAST", "MOST"))
    parser.add_argument("--reply-tokens", type=int, nargs=2, default=[32, 256], metavar=("LEAST", "MOST"))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3, help="turns that each server takes")
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf go together")
    require_fair_conditions(args.mlx)
    return args


def main() -> None:
    args = parse_arguments()
    variables = ("MLX_RS_CPU_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    environment = dict.fromkeys(variables, str(args.threads))
    rounds: dict[str, list[Figures]] = {name: [] for name in commands(args)}
    fixed = []
    for seed in range(args.rounds):
        bodies = workload(seed, args.clients * (1 + args.requests), args)
        # The batch shrinks by a row at a time, so that a server can prepare its kernels for each size.
        warm_up = [body | {"max_tokens": 4 + index} for index, body in enumerate(bodies[: args.clients])]
        for name, command in commands(args).items():
            with running(command, environment) as server:
                load(server, warm_up, args.clients)
                figures = summarize(load(server, bodies[args.clients :], args.clients), args.clients)
            rounds[name].append(figures)
            line = ", ".join(f"{field} {figure:.1f}" for field, figure in figures._asdict().items())
            print(f"round {seed + 1}, {name}: {line}", file=sys.stderr)
        if args.fixed_batch:
            fixed.append(fixed_batch(args, environment))
            print(f"round {seed + 1}, fixed batch: {fixed[-1]:.1f} tokens a second", file=sys.stderr)

    medians = {name: Figures(*map(statistics.median, zip(*it, strict=True))) for name, it in rounds.items()}
    ours = medians[OURS]
    columns = ["Server", "Tokens/s, overall", "Steady", "First token, median ms", "p99"]
    columns += ["Between tokens, median ms", "p99", "Tokens a reply", "Broken replies"]
    columns += ["Ours ÷ theirs, overall"]
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for name, figures in medians.items():
        is_same_work = math.isclose(figures.reply_length, ours.reply_length, rel_tol=0.1)
        ratio = f"{ours.overall / figures.overall:.2f}×" if is_same_work else "none: the lengths differ"
        cells = [name, *(f"{figure:.1f}" for figure in figures), ratio]
        print(f"| {' | '.join(cells)} |")
    if fixed:
        rate = statistics.median(fixed)
        shares = f"{ours.overall / rate:.0%} of that overall, and {ours.steady / rate:.0%} when steady"
        print(f"\nA fixed batch of {args.clients} decodes {rate:.1f} tokens a second. We serve {shares}.")


if __name__ == "__main__":
    main()
