"""Runs llama.cpp's `llama-bench`, and the `llama-batched-bench` beside it."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from processes import output_of
from workloads import Figures, Workload

# llama.cpp gives each row a multiple of this many tokens of context.
CACHE_STEP = 256
# Otherwise a crash starts a debugger, whose output buries the message.
NO_BACKTRACE = {"GGML_NO_BACKTRACE": "1"}


@dataclass(frozen=True)
class LlamaBench:
    program: Path
    device: str
    flags: Sequence[object]
    timeout: float | None = None

    def check(self) -> None:
        """Where it finds no GPU, llama.cpp uses the CPU and does not fail."""
        devices = output_of([self.program, "--list-devices"], self.timeout)
        # Each device is listed with its memory.
        if self.device == "gpu" and "MiB" not in devices:
            raise RuntimeError("llama.cpp finds no GPU")

    def one_row(self, model: Path, work: Workload) -> Figures:
        prompt, new = work.prompt_tokens, work.decode_tokens
        # One call runs each test at each depth. On a GPU, the two spare tests cost less than a second load.
        calls = (
            [(prompt, new, f"0,{prompt}")]
            if self.device == "gpu"
            else [(prompt, 0, "0"), (0, new, f"{prompt}")]
        )
        rates = {}
        for call in calls:
            flags = ["-o", "jsonl", "-r", work.repeats, "-p", call[0], "-n", call[1], "-d", call[2]]
            for test in self.reports(self.program, model, flags):
                rates[test["n_prompt"], test["n_gen"], test["n_depth"]] = statistics.median(
                    test["samples_ts"]
                )
        return Figures(rates[prompt, 0, 0], rates[0, new, prompt])

    def batches(self, model: Path, works: Sequence[Workload]) -> list[Figures]:
        """The workloads may differ only in their rows."""
        _, prompt, new, repeats = works[0]
        # The program neither repeats a batch nor warms it up, so each is listed once more than it is timed.
        sizes = ",".join(str(work.rows) for work in works for _ in range(repeats + 1))
        context = max(work.rows for work in works) * math.ceil((prompt + new) / CACHE_STEP) * CACHE_STEP
        flags = ["--output-format", "jsonl", "-c", context, "-npp", prompt, "-ntg", new, "-npl", sizes]
        reports = self.reports(self.program.with_name("llama-batched-bench"), model, flags)
        if len(reports) != len(works) * (repeats + 1):
            raise RuntimeError(f"llama-batched-bench gave {len(reports)} results for the batches {sizes}")

        def median(key: str, rows: int) -> float:
            return statistics.median([report[key] for report in reports if report["pl"] == rows][1:])

        return [Figures(median("speed_pp", work.rows), median("speed_tg", work.rows)) for work in works]

    def reports(self, program: Path, model: Path, flags: Sequence[object]) -> list[dict[str, Any]]:
        place = ["-ngl", "999"] if self.device == "gpu" else ["-dev", "none"]
        output = output_of([program, "-m", model, *place, *self.flags, *flags], self.timeout, NO_BACKTRACE)
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]
