"""Time building and evaluating small graphs from safe Rust, raw mlx-c and Python MLX, on the CPU."""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable

import mlx.core as mx
from conditions import require_idle

OPERATIONS, ROUNDS = 1000, 201


def elementwise(y: mx.array, w: mx.array) -> mx.array:
    for _ in range(OPERATIONS // 4):
        y = mx.tanh((y + w) * w) - w
    return y


def layer(y: mx.array, w: mx.array) -> mx.array:
    for _ in range(OPERATIONS // 4):
        y = mx.tanh((y @ w).reshape(16)).reshape(4, 4)
    return y


def time_python(graph: Callable[[mx.array, mx.array], mx.array]) -> dict[str, float]:
    x, w = mx.array([[0.5] * 4] * 4), mx.array([[0.25] * 4] * 4)
    builds, evaluations = [], []
    for _ in range(ROUNDS):
        start = time.perf_counter_ns()
        y = graph(x, w)
        built = time.perf_counter_ns()
        mx.eval(y)
        evaluations.append((time.perf_counter_ns() - built) / OPERATIONS)
        builds.append((built - start) / OPERATIONS)
    return {"build": statistics.median(builds), "evaluate": statistics.median(evaluations)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", help="a built benches/graph_building.rs; by default Cargo builds it")
    binary = parser.parse_args().binary
    require_idle()
    cargo = ["cargo", "bench", "--quiet", "-p", "mlx-rs-suite", "--bench", "graph_building"]
    times = json.loads(subprocess.check_output([binary] if binary else cargo))
    mx.set_default_device(mx.cpu)
    times |= {"elementwise/python": time_python(elementwise), "layer/python": time_python(layer)}

    print("Median nanoseconds for each operation, and safe Rust's time over the peer's")
    for graph, peers in [
        ("elementwise", ["raw", "python"]),
        ("layer", ["raw", "python"]),
        ("take", ["unchecked"]),
    ]:
        for phase in ["build", "evaluate"]:
            ours = times[f"{graph}/safe"][phase]
            theirs = {peer: times[f"{graph}/{peer}"][phase] for peer in peers}
            cells = [f"{peer} {spent:.0f} ({ours / spent:.2f}x)" for peer, spent in theirs.items()]
            print(f"{graph:12} {phase:9} safe {ours:.0f}   " + "   ".join(cells))


if __name__ == "__main__":
    main()
