"""Finds the highest rate at which a device can read memory. Call `probe` in a `Worker`.

Any one kernel may fall short of the memory's rate, and any one run may be disturbed, so the ceiling is the
best run of the best kernel. Reads alone can be faster than a copy, which has to turn the bus around.
"""

import importlib.util
import time
from collections.abc import Callable
from typing import Any

COLUMNS = 8192
# Far more than any cache holds.
BYTES = {"gpu": 2**32, "cpu": 2**30}
# Passes are queued together, so that the device does not wait for the host between them.
PASSES, RUNS = 4, 5
Kernel = Callable[[], Any]


def best_rates(
    kernels: dict[str, tuple[int, Kernel]], seconds: Callable[[Kernel], float]
) -> dict[str, float]:
    """Each kernel comes with the bytes that it moves, and `seconds` times `PASSES` calls of it."""
    return {
        name: PASSES * size / min(seconds(kernel) for _ in range(RUNS))
        for name, (size, kernel) in kernels.items()
    }


def with_torch(device: str) -> dict[str, float]:
    import torch

    size = BYTES[device]
    matrix = torch.rand(size // 4 // COLUMNS, COLUMNS, device="cuda" if device == "gpu" else "cpu")
    vector, copy = matrix[0].clone(), torch.empty_like(matrix)

    def by_clock(kernel: Kernel) -> float:
        start = time.perf_counter()
        for _ in range(PASSES):
            kernel()
        return time.perf_counter() - start

    def by_events(kernel: Kernel) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # This pass keeps the device busy while the host queues the timed ones.
        kernel()
        start.record()
        for _ in range(PASSES):
            kernel()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    kernels = {
        "sum": (size, matrix.sum),
        "row sums": (size, lambda: matrix.sum(1)),
        "product": (size, lambda: matrix @ vector),
        "copy": (2 * size, lambda: copy.copy_(matrix)),
    }
    return best_rates(kernels, by_events if device == "gpu" else by_clock)


def with_mlx(device: str) -> dict[str, float]:
    import mlx.core as mx

    mx.set_default_device(getattr(mx, device))
    size = BYTES[device]
    matrix, vector = mx.random.uniform(shape=(size // 4 // COLUMNS, COLUMNS)), mx.ones(COLUMNS)
    mx.eval(matrix, vector)

    def by_clock(kernel: Kernel) -> float:
        start = time.perf_counter()
        mx.eval([kernel() for _ in range(PASSES)])
        return time.perf_counter() - start

    return best_rates(
        {"row sums": (size, lambda: matrix.sum(1)), "product": (size, lambda: matrix @ vector)}, by_clock
    )


def probe(device: str) -> dict[str, float]:
    """Each kernel's bytes a second. PyTorch is preferred, because MLX has no device timers."""
    if importlib.util.find_spec("torch"):
        import torch

        if device == "cpu" or torch.cuda.is_available():
            return with_torch(device)
    return with_mlx(device)
