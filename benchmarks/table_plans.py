#!/usr/bin/env python3
"""Predicts what grouping tables gains on 8 H100s, and times the compiler as it groups them.

With --emit it only prints the program that commfuse-bench-mpi-tables takes.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from tables import SCENARIOS, exchange

ROOT = Path(__file__).resolve().parents[1]
BIN = ROOT / os.environ.get("COMMFUSE_BUILD_DIR", "build") / "bin"
STRATEGIES = ["none", "threshold", "by-dim", "all", "auto"]


def plan(text: str, *options: str) -> dict[str, Any]:
    command = [str(BIN / "commfuse-plan"), "-", "--json", "--target", "h100-sxm", *options]
    (only,) = json.loads(subprocess.check_output(command, input=text, text=True))["functions"]
    return dict(only)


def predict() -> None:
    print("Predicted for 8 ranks of h100-sxm, in us; speeds of auto")
    headings = ["NCCL calls", *STRATEGIES, "vs NCCL", "vs none"]
    print(f"{'tables':10}", *(f"{heading:>10}" for heading in headings))
    for name, tables in SCENARIOS.items():
        plans = [plan(exchange(name, 8, tables), "--group", mode) for mode in STRATEGIES]
        times = [plans[0]["baseline_time_us"], *(own["time_us"] for own in plans)]
        figures = [*times, times[0] / times[-1], times[1] / times[-1]]
        print(f"{name:10}", *(f"{figure:10.1f}" for figure in figures))


def time_grouping() -> None:
    print("Measured: all of commfuse-plan with --group auto, the best of 5 runs")
    for count in [250, 1000, 4000]:
        sizes = [(64 << index % 7, 16 << index % 5) for index in range(count)]
        text, seconds = exchange("many", 8, sizes), []
        for _ in range(5):
            start = time.perf_counter()
            groups = len(plan(text)["decisions"])
            seconds.append(time.perf_counter() - start)
        print(f"{count:5} tables in {groups} group(s): {min(seconds):.2f} s")


if __name__ == "__main__":
    if sys.argv[1:] == ["--emit"]:
        for name, tables in ({"kib_a_peer": [(16, 64)] * 16} | SCENARIOS).items():
            print(exchange(name, 2, tables))
    else:
        predict()
        time_grouping()
