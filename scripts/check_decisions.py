#!/usr/bin/env python3
"""Compares the built-in profiles' decisions with a directory of published timings.

Reads the same CSV files as fit_profiles.py. The timings are of other projects' kernels.
"""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path

from fit_profiles import BIN, MACHINES, Json, Row, read_rows

ALGORITHMS = {
    "nccl": "library",
    "one_shot": "one-shot",
    "two_shot": "two-shot",
    "multimem": "multimem",
}


def find_target(row: Row) -> str | None:
    return next((name for name, machine in MACHINES.items() if row["gpu"] in machine.links), None)


def predict(row: Row, arguments: str, body: str, result: str) -> Json:
    """The alternatives of the one decision in `body`, where GROUP stands for all ranks."""
    body = body.replace("GROUP", str([list(range(int(row["ranks"])))]))
    program = f"func.func @f({arguments}) -> {result} {{ {body} return %y : {result} }}"
    command = [str(BIN / "commfuse-plan"), "-", "--json", "--target", str(find_target(row))]
    report = json.loads(subprocess.check_output(command, input=program, text=True))
    return dict(report["functions"][0]["decisions"][0]["alternatives"])


def predict_fusion(row: Row) -> Json:
    m, n, k, ranks = (int(row[key]) for key in ("m", "n", "k", "ranks"))
    gathers = row["op"] == "ag_gemm"
    n, k = (n // ranks, k) if gathers else (n, k // ranks)
    lhs = f"tensor<{m // ranks if gathers else m}x{k}xbf16>"
    weight, result = f"tensor<{k}x{n}xbf16>", f"tensor<{m if gathers else m // ranks}x{n}xbf16>"
    op = "all_gather_gemm %x [%w]" if gathers else "gemm_reduce_scatter sum %x, %w"
    body = f"%y = commfuse.{op} over GROUP : ({lhs}, {weight}) -> {result}"
    return predict(row, f"%x: {lhs}, %w: {weight}", body, result)


def check_fusions(rows: list[Row]) -> None:
    ratios, agreements = defaultdict(list), defaultdict(list)
    for row in rows:
        if not (row.get("fused_us") and find_target(row)) or "[noisy]" in row.get("notes", ""):
            continue
        times, measured = predict_fusion(row), float(row["fused_us"])
        name = f"{row['op']}, {row['impl']}"
        ratios[name].append(measured / times["fused"])
        if row["unfused_us"]:
            wins = measured < float(row["unfused_us"])
            agreements[name].append(wins == (times["fused"] < times["unfused"]))
    print("| Fused kernel | Rows | Measured over predicted | Same winner |\n|---|--:|--:|--:|")
    for name, own in sorted(ratios.items()):
        same = f"{sum(agreements[name])} of {len(agreements[name])}"
        print(f"| {name} | {len(own)} | {min(own):.2f} to {max(own):.2f} | {same} |")


def check_all_reduces(rows: list[Row]) -> None:
    """Over every size at which one source timed several algorithms on one machine."""
    contests: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        is_timed = row.get("collective") == "all_reduce" and row.get("impl") in ALGORITHMS
        if is_timed and find_target(row) and "[impl_inferred]" not in row.get("notes", ""):
            contests[tuple(row[key] for key in ("source", "gpu", "ranks", "bytes"))].append(row)

    losses = defaultdict(list)
    for own in contests.values():
        measured: dict[str, float] = {}
        for row in sorted(own, key=lambda row: -float(row["time_us"])):
            measured[ALGORITHMS[row["impl"]]] = float(row["time_us"])
        if len(measured) < 2:
            continue
        kind = f"tensor<{int(own[0]['bytes']) // 2}xbf16>"
        body = f"%y = commfuse.all_reduce sum %x over GROUP : {kind}"
        times, best = predict(own[0], f"%x: {kind}", body, kind), min(measured.values())
        chosen = min(measured, key=lambda name: times.get(name, float("inf")))
        losses["the model's choice"].append(measured[chosen] / best - 1)
        for name, time in measured.items():
            losses[f"always {name}"].append(time / best - 1)
    print("\n| All-reduce | Sizes | Mean loss to the best | Worst |\n|---|--:|--:|--:|")
    for name, loss in losses.items():
        print(f"| {name} | {len(loss)} | {statistics.mean(loss):.1%} | {max(loss):.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory of CSV files")
    rows = read_rows(parser.parse_args().data)
    check_fusions(rows)
    check_all_reduces(rows)


if __name__ == "__main__":
    main()
