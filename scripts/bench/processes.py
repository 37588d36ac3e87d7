"""Runs work in other processes, so that a crash or a hang there becomes an exception here."""

import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def output_of(
    command: Sequence[object], timeout: float | None, environment: Mapping[str, str] | None = None
) -> str:
    """`environment` is added to ours."""
    try:
        done = subprocess.run(
            [str(part) for part in command],
            env={**os.environ, **(environment or {})},
            timeout=timeout,
            capture_output=True,
            errors="replace",
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"took over {timeout:g} s") from None
    if done.returncode:
        lines = (done.stderr.strip() or done.stdout.strip()).splitlines()
        print(*lines[-10:], sep="\n", file=sys.stderr)
        raise RuntimeError(f"status {done.returncode}: {' '.join(lines[-1:])}")
    return done.stdout


def failure(error: Exception) -> str:
    """The error as the text of a table's cell."""
    return "failed: " + " ".join((str(error) or repr(error)).replace("|", " ").split())[:120]


class Worker:
    """A Python process that lasts from call to call, so that its imports are paid for once."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.pool: futures.ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        if self.pool is None:
            self.pool = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.pid = self.pool.submit(os.getpid).result()
        try:
            return self.pool.submit(function, *arguments).result(self.timeout)
        except futures.BrokenExecutor:
            self.pool = None
            raise RuntimeError("the process died") from None
        except futures.TimeoutError:
            self.close()
            raise TimeoutError(f"took over {self.timeout:g} s") from None
        except Exception:
            # After an error, a process may hold the device's memory or be unable to use the device.
            self.close()
            raise

    def close(self) -> None:
        if self.pool is not None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self.pool.shutdown()
            self.pool = None
