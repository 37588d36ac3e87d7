"""The engines that `language_models.py` compares, behind one interface."""

import argparse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from llama_bench import LlamaBench
from mlx_bench import MlxBench
from processes import Worker
from python_peers import run_mlx_lm, run_transformers
from shapes import Case
from workloads import Figures, Workload


class Engine:
    def jobs(self, case: Case, works: list[Workload]) -> list[list[Workload]]:
        """The workloads that it takes, in the groups that share one loading of the model."""
        return [[work] for work in works]

    def measure(self, case: Case, job: list[Workload]) -> list[Figures]:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Ours(Engine):
    def __init__(self, args: argparse.Namespace, kernels: dict[str, str]) -> None:
        self.bench = MlxBench(args.mlx, args.device, kernels, args.timeout)

    def measure(self, case: Case, job: list[Workload]) -> list[Figures]:
        return [self.bench.measure(case, work) for work in job]


class PythonPeer(Engine):
    run: Callable[[Case, list[Workload], str], list[Figures]]

    def __init__(self, args: argparse.Namespace) -> None:
        self.device, self.worker = args.device, Worker(args.timeout)

    def measure(self, case: Case, job: list[Workload]) -> list[Figures]:
        return self.worker.call(self.run, case, job, self.device)

    def close(self) -> None:
        self.worker.close()


class MlxLm(PythonPeer):
    run = staticmethod(run_mlx_lm)

    def jobs(self, case: Case, works: list[Workload]) -> list[list[Workload]]:
        return one_row_and_batches(works)


class Transformers(PythonPeer):
    run = staticmethod(run_transformers)

    def jobs(self, case: Case, works: list[Workload]) -> list[list[Workload]]:
        return [[work] for work in works if work.rows == 1 and not case.bits]


class LlamaCpp(Engine):
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        """Writes the missing models. A failure is kept, and raised by `measure`."""
        self.bench = LlamaBench(args.llama_bench, args.device, ["-fa", "1"], args.timeout)
        self.error: Exception | None = None
        try:
            # Only this peer needs the gguf package.
            from random_gguf import model_in

            self.bench.check()
            with ProcessPoolExecutor(len(args.cases)) as pool:
                self.models = {case: pool.submit(model_in, folder, case) for case in args.cases}
        except Exception as error:
            self.error = error

    def jobs(self, case: Case, works: list[Workload]) -> list[list[Workload]]:
        return one_row_and_batches(works)

    def measure(self, case: Case, job: list[Workload]) -> list[Figures]:
        if self.error:
            raise self.error
        model = self.models[case].result()
        return [self.bench.one_row(model, job[0])] if job[0].rows == 1 else self.bench.batches(model, job)


def one_row_and_batches(works: list[Workload]) -> list[list[Workload]]:
    jobs = [[work for work in works if work.rows == 1], [work for work in works if work.rows > 1]]
    return [job for job in jobs if job]
