"""Runs `mlx bench`."""

import json
from dataclasses import dataclass

from processes import output_of
from shapes import Case
from workloads import Figures, Workload

# Both are spelled out, so that the caller's own environment cannot choose for us.
OUR_KERNELS = {"MLX_RS_CUDA_KERNELS": ""}
STOCK_KERNELS = {"MLX_RS_CUDA_KERNELS": "stock"}


@dataclass(frozen=True)
class MlxBench:
    program: str
    device: str
    environment: dict[str, str]
    timeout: float | None = None

    def measure(self, case: Case, work: Workload) -> Figures:
        command = [self.program, "bench", "--json", f"--device={self.device}", f"--shape={case.name}"]
        command += [f"--batch={work.rows}", f"--repeats={work.repeats}"]
        command += [f"--prompt-tokens={work.prompt_tokens}", f"--decode-tokens={work.decode_tokens}"]
        command += [f"--bits={case.bits}"] if case.bits else []
        report = json.loads(output_of(command, self.timeout, self.environment))
        return Figures(
            report["prefill_tokens_per_second"],
            report["decode_tokens_per_second"],
            report["peak_memory_bytes"],
        )
