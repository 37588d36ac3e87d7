#!/usr/bin/env python3
"""Run `mlx bench` beside mlx-lm and transformers on the same model shapes, and print the ratios.

Every engine gets bf16 random weights, one prompt and greedy decoding. Prefill is the prompt's length over the
time to the first token; decode counts the tokens after that one. Figures are medians after one warm-up run.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

from conditions import require_fair_conditions

GROUP_SIZE = 64
SHAPE_FIELDS = (
    "hidden_size",
    "num_hidden_layers",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "135m": (576, 30, 1536, 9, 3, 49152, True),
    "1b": (2048, 16, 8192, 32, 8, 128256, True),
    "8b": (4096, 32, 14336, 32, 8, 128256, False),
}


@dataclass(frozen=True)
class Case:
    shape: str
    bits: int | None

    def __str__(self) -> str:
        return f"{self.shape} {self.bits}-bit" if self.bits else f"{self.shape} bf16"

    def config(self) -> dict[str, Any]:
        return dict(zip(SHAPE_FIELDS, SHAPES[self.shape], strict=True)) | {"rms_norm_eps": 1e-5}

    def bytes_per_token(self, context: float) -> float:
        """What one decoding step must read: every matrix, and the keys and values so far."""
        hidden, layers, feed_forward, heads, kv_heads, vocabulary, _ = SHAPES[self.shape]
        kv_width = hidden // heads * kv_heads
        weights = hidden * (layers * (2 * hidden + 2 * kv_width + 3 * feed_forward) + vocabulary)
        weight_bytes = self.bits / 8 + 4 / GROUP_SIZE if self.bits else 2
        return weights * weight_bytes + layers * context * kv_width * 4


@dataclass(frozen=True)
class Figures:
    prefill: float
    decode: float
    peak_memory: int


Engine = Callable[[Case, argparse.Namespace], Figures]


def parse_case(text: str) -> Case:
    shape, _, bits = text.partition(":")
    if shape not in SHAPES:
        raise argparse.ArgumentTypeError(f"unknown shape {shape!r}; choose from {', '.join(SHAPES)}")
    return Case(shape, int(bits) if bits else None)


def median_rates(token_times: Callable[[], list[float]], args: argparse.Namespace) -> tuple[float, float]:
    prefill, decode = [], []
    for _ in range(args.repeats):
        start = time.perf_counter()
        times = token_times()
        prefill.append(args.prompt_tokens / (times[0] - start))
        decode.append((len(times) - 1) / (times[-1] - times[0]))
    return statistics.median(prefill), statistics.median(decode)


def run_ours(case: Case, args: argparse.Namespace) -> Figures:
    command = [args.mlx, "bench", "--json", "--shape", case.shape, "--device", args.device]
    for flag in ("prompt_tokens", "decode_tokens", "repeats"):
        command += ["--" + flag.replace("_", "-"), str(getattr(args, flag))]
    if case.bits:
        command += ["--bits", str(case.bits)]
    report = json.loads(subprocess.check_output(command))
    return Figures(
        report["prefill_tokens_per_second"], report["decode_tokens_per_second"], report["peak_memory_bytes"]
    )


def run_mlx_lm(case: Case, args: argparse.Namespace) -> Figures:
    import mlx.core as mx
    import mlx.nn as nn
    from mlx.utils import tree_flatten

    # mlx-lm makes its stream on the default device when it is imported.
    mx.set_default_device(getattr(mx, args.device))
    from mlx_lm.generate import generate_step
    from mlx_lm.models import llama

    mx.clear_cache()
    model = llama.Model(llama.ModelArgs(model_type="llama", **case.config()))
    model.set_dtype(mx.bfloat16)
    if case.bits:
        nn.quantize(model, GROUP_SIZE, case.bits)
    for _, weight in tree_flatten(model.parameters()):
        mx.eval(weight)
    prompt = mx.random.randint(0, model.args.vocab_size, (args.prompt_tokens,))
    mx.eval(prompt)

    def token_times() -> list[float]:
        times = [time.perf_counter() for _ in generate_step(prompt, model, max_tokens=args.decode_tokens)]
        mx.synchronize()
        return times

    token_times()
    mx.reset_peak_memory()
    return Figures(*median_rates(token_times, args), mx.get_peak_memory())


class Clock:
    """A transformers streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # the prompt


def run_transformers(case: Case, args: argparse.Namespace) -> Figures:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    on_gpu = args.device == "gpu"
    config = LlamaConfig(**case.config(), eos_token_id=None)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, args.prompt_tokens))
    mask = torch.ones_like(prompt)

    def token_times() -> list[float]:
        clock = Clock()
        model.generate(prompt, attention_mask=mask, max_new_tokens=args.decode_tokens, streamer=clock)
        return clock.times

    token_times()
    if not on_gpu:
        return Figures(*median_rates(token_times, args), 0)
    torch.cuda.reset_peak_memory_stats()
    return Figures(*median_rates(token_times, args), torch.cuda.max_memory_allocated())


def copy_bandwidth(args: argparse.Namespace) -> float:
    """Bytes a second, read plus written, of a pass over an array far larger than any cache."""
    import mlx.core as mx

    mx.set_default_device(getattr(mx, args.device))
    size = 2**30 if args.device == "gpu" else 2**26
    source = mx.random.uniform(shape=(size,))
    seconds = []
    for _ in range(11):
        start = time.perf_counter()
        mx.eval(-source)
        seconds.append(time.perf_counter() - start)
    return 2 * source.nbytes / statistics.median(seconds)


def measure_all(name: str, engine: Engine, args: argparse.Namespace) -> dict[Case, Figures]:
    """Each engine has a process of its own, so that it has the device's memory to itself."""
    results = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for case in args.cases:
            if not (case.bits and engine is run_transformers):
                results[case] = process.submit(engine, case, args).result()
                print(f"{name}, {case}: {results[case]}", file=sys.stderr)
    return results


def print_table(title: str, cases: list[Case], rows: dict[str, dict[Case, str]]) -> None:
    print(f"\n| {title} | " + " | ".join(map(str, cases)) + " |")
    print("|---" * (len(cases) + 1) + "|")
    for name, cells in rows.items():
        print(f"| {name} | " + " | ".join(cells.get(case, "") for case in cases) + " |")


def comparison(results: dict[str, dict[Case, Figures]], field: str, unit: int) -> dict[str, dict[Case, str]]:
    values = {
        engine: {case: getattr(figures, field) for case, figures in cases.items() if getattr(figures, field)}
        for engine, cases in results.items()
    }
    rows = {engine: {case: f"{v / unit:,.0f}" for case, v in own.items()} for engine, own in values.items()}
    ours = values.pop("mlx-rs")
    for peer, theirs in values.items():
        rows[f"mlx-rs / {peer}"] = {case: f"{ours[case] / value:.2f}×" for case, value in theirs.items()}
    return rows


def main() -> None:
    peers = {"mlx-lm": run_mlx_lm, "transformers": run_transformers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mlx", default="target/release/mlx", help="the mlx command")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument(
        "--cases",
        nargs="+",
        type=parse_case,
        metavar="SHAPE[:BITS]",
        default=[parse_case(text) for text in ("135m", "1b", "1b:4", "8b", "8b:4")],
    )
    parser.add_argument("--peers", nargs="+", choices=list(peers), default=list(peers))
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--decode-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    require_fair_conditions(args.mlx)

    engines = {"mlx-rs": run_ours} | {name: peers[name] for name in args.peers}
    results = {name: measure_all(name, engine, args) for name, engine in engines.items()}
    bandwidth = copy_bandwidth(args)

    context = args.prompt_tokens + args.decode_tokens / 2
    limits = {case: bandwidth / case.bytes_per_token(context) for case in args.cases}
    decode = comparison(results, "decode", 1)
    decode[f"limit at {bandwidth / 1e9:,.0f} GB/s"] = {case: f"{top:,.0f}" for case, top in limits.items()}
    decode["mlx-rs / limit"] = {c: f"{results['mlx-rs'][c].decode / top:.0%}" for c, top in limits.items()}
    print_table("Decode, tokens/s", args.cases, decode)
    print_table("Prefill, tokens/s", args.cases, comparison(results, "prefill", 1))
    print_table("Peak memory, MiB", args.cases, comparison(results, "peak_memory", 2**20))


if __name__ == "__main__":
    main()
