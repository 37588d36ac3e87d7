"""Refuses to measure where the figures would mislead."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

# In processors. Less than this is the system's own housekeeping.
MAX_LOAD = 0.2
MAX_LOAD_PER_PROCESSOR = 0.03
ATTEMPTS = 3


def require_idle() -> None:
    """Call this between rounds too, since other work may start at any time."""
    limit = max(MAX_LOAD, MAX_LOAD_PER_PROCESSOR * psutil.cpu_count())
    # A process that has just ended may still be freeing its memory.
    for _ in range(ATTEMPTS):
        load = sum(psutil.cpu_percent(0.5, percpu=True)) / 100
        if load <= limit:
            return
        time.sleep(0.5)
    sys.exit(f"other work keeps {load:.1f} processors busy; benchmark on an idle machine")


def require_fair_conditions(mlx: str | Path) -> None:
    """For benchmarks of the `mlx` command. Those in `benches/` check their own build."""
    if json.loads(subprocess.run([mlx, "doctor", "--json"], stdout=subprocess.PIPE).stdout)["debug_build"]:
        sys.exit(f"{mlx} is a debug build; make one with `cargo build --release -p mlx-cli`")
    require_idle()
