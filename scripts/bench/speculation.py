#!/usr/bin/env python3
"""Time one request at a time on `mlx serve`, with and without speculation, and print the ratios.

Decoding is greedy. One prompt asks for new text, and one for an edit of a text that it holds. The settings
take turns in new processes, and the rates are medians over the rounds, from the first token to the last.
"""

import argparse
import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from conditions import require_fair_conditions
from servers import Server, running

PASSAGE = (Path(__file__).parents[2] / "tests/data/lm/passage.txt").read_text(encoding="utf-8")
# The layout of SmolLM2's and Qwen's chat templates.
TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
PROMPTS = {
    "New text": "Explain how a lighthouse works, and why ships need one.",
    "An edit": f'{PASSAGE}\nWrite that text again, word for word, but with "village" in place of "town".',
}


class Run(NamedTuple):
    rate: float
    accepted: float
    drafted: float
    text: str


def count(server: Server, name: str) -> float:
    (value,) = re.findall(rf"^mlx_{name}_tokens_total (\S+)$", server.fetch("/metrics")[1].decode(), re.M)
    return float(value)


def measure(server: Server, prompt: str, tokens: int) -> Run:
    accepted, drafted = count(server, "accepted"), count(server, "drafted")
    body = {"prompt": TURN.format(prompt), "max_tokens": tokens, "temperature": 0}
    events = [(time.perf_counter(), event) for event in server.stream(body)]
    (first, _), (last, final) = events[0], events[-1]
    return Run(
        (final["usage"]["completion_tokens"] - 1) / (last - first),
        count(server, "accepted") - accepted,
        count(server, "drafted") - drafted,
        "".join(choice["text"] for _, event in events for choice in event["choices"]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mlx", default="target/release/mlx", help="the path of our command")
    parser.add_argument("--mlx-flag", action="append", default=[], help="as in --mlx-flag=--draft-tokens=2")
    parser.add_argument("--tokens", type=int, default=200, help="the most in a reply")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    require_fair_conditions(args.mlx)

    settings = {"None": [], "Draft model": ["--draft", args.draft], "Prompt lookup": ["--prompt-lookup"]}
    runs: dict[tuple[str, str], list[Run]] = {(task, name): [] for task in PROMPTS for name in settings}
    for _ in range(args.rounds):
        for name, flags in settings.items():
            with running([args.mlx, "serve", args.model, *flags, *args.mlx_flag], {}) as server:
                measure(server, "Count to ten.", 8)
                for task, prompt in PROMPTS.items():
                    runs[task, name].append(measure(server, prompt, args.tokens))

    print("| Prompt | Speculation | Tokens/s | Ratio | Guesses kept | Same text |\n|---|---|--:|--:|--:|---|")
    for (task, name), own in runs.items():
        plain = runs[task, "None"]
        rate, base = (statistics.median(run.rate for run in side) for side in (own, plain))
        kept = f"{own[0].accepted:.0f} of {own[0].drafted:.0f}"
        same = "Yes" if own[0].text == plain[0].text else "No"
        print(f"| {task} | {name} | {rate:.1f} | {rate / base:.2f}× | {kept} | {same} |")


if __name__ == "__main__":
    main()
