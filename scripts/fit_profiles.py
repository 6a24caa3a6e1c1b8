#!/usr/bin/env python3
"""Refits the GPU profiles in targets/ to a directory of CSV files, and cross-validates them.

commfuse-calibrate does the fitting and reads the same columns. This script picks each
profile's rows, and leaves each source out in turn.
"""

import argparse
import csv
import json
import math
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BIN = ROOT / os.environ.get("COMMFUSE_BUILD_DIR", "build") / "bin"

Row = dict[str, str]
Json = dict[str, Any]

# Every fit starts here, and not from the last one, which has seen every source.
START = {
    "tile_overhead_us": 1,
    "link_contention": 0,
    "collective_launch_us": 6,
    "ll_step_us": 0.8,
    "ll_share": 0.3,
    "ll128_start_us": 6,
    "ll128_step_us": 1.5,
    "ll128_share": 0.85,
    "simple_start_us": 25,
    "simple_step_us": 4,
    "switch_start_us": 50,
    "switch_share": 0.8,
    "all_to_all_start_us": 1,
    "all_to_all_peer_steps": 0.3,
    "all_to_all_share": 1,
    "signal_us": 1,
    "fence_us": 0.7,
    "peer_share": 0.8,
    "network_latency_us": 8,
    "network_bulk_latency_us": 60,
    "network_step_us": 1,
}
UNTRUSTED = ("[eager]", "[noisy]", "[spike]", "[staged]")


@dataclass(frozen=True)
class Machine:
    # Names in the column `gpu`: those with the same links, and those with the same chip.
    links: tuple[str, ...]
    chips: tuple[str, ...]
    # Data-sheet rates in one direction, of a GPU's links and of its network card.
    link_gb_per_s: float
    network_gb_per_s: float

    def describes(self, row: Row) -> bool:
        if "op" in row:
            return row["gpu"] in self.chips
        # EFA has other rates and latencies than InfiniBand and RoCE.
        return row["gpu"] in self.links and "efa" not in row.get("interconnect", "")


# A profile keeps its own size of a node, so this need only admit every row.
MOST_RANKS = 4096
HOPPERS = ("H100", "H200", "H100_or_H200")
MACHINES = {
    "a100-sxm": Machine(("A100",), ("A100", "A800", "A100_PCIe"), 300, 25),
    "h100-sxm": Machine(HOPPERS, (*HOPPERS, "H800"), 450, 50),
    "h200-sxm": Machine(HOPPERS, (*HOPPERS, "H800"), 450, 50),
    "b200": Machine(("B200",), ("B200",), 900, 50),
    "l40s-pcie": Machine(("L40S",), ("L40S",), 32, 12.5),
}


def read_rows(directory: Path) -> list[Row]:
    rows: list[Row] = []
    for path in sorted(directory.glob("*.csv")):
        reader = csv.DictReader(path.read_text("utf-8-sig").splitlines(), restval="")
        columns = set(reader.fieldnames or ())
        if "time_us" in columns and not {"collective", "ranks", "bytes"} <= columns:
            print(f"note: {path} times neither collectives nor GEMMs", file=sys.stderr)
            continue
        if missing := {"source", "gpu"} - columns:
            sys.exit(f"error: {path}: column '{min(missing)}' is missing")
        rows += reader
    if not rows:
        sys.exit(f"error: no CSV file in {directory} has a row")
    return rows


def select(rows: list[Row], machine: Machine) -> list[Row]:
    chosen = []
    for row in filter(machine.describes, rows):
        # Where the chip is the same and the links are not, only the GEMM's own time counts.
        own = row if row["gpu"] in machine.links else row | {"unfused_us": ""}
        # The 20 us at most that an eager launch adds are lost in a long GEMM.
        if float(own.get("unfused_us") or 0) >= 400:
            own = own | {"notes": own.get("notes", "").replace("[eager]", "")}
        is_timed = any(own.get(key) for key in ("time_us", "gemm_only_us", "unfused_us"))
        if is_timed and not any(tag in own.get("notes", "") for tag in UNTRUSTED):
            # A baseline stands in the row of every fused kernel that was compared with it.
            baseline = own | {"impl": "", "fused_us": ""} if "op" in own else own
            if baseline not in chosen:
                chosen.append(baseline)
    return chosen


def calibrate(profile: Json, rows: list[Row], check: bool) -> Json:
    """Returns the report if `check`, and else the fitted profile."""
    with tempfile.TemporaryDirectory() as name:
        base, fitted = Path(name, "base.json"), Path(name, "fitted.json")
        base.write_text(json.dumps(profile))
        tables = defaultdict(list)
        for row in rows:
            tables[tuple(key for key in row if key != "gpu")].append(row)
        command: list[str | Path] = [BIN / "commfuse-calibrate", "--target", base, "--json"]
        for index, (columns, table) in enumerate(tables.items()):
            command.append(path := Path(name, f"{index}.csv"))
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, columns, extrasaction="ignore")
                writer.writeheader()
                writer.writerows(table)
        command += ["--check"] if check else ["-o", fitted, "--ranks-per-node", str(MOST_RANKS)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr.strip())
        return dict(json.loads(done.stdout if check else fitted.read_text()))


def fit(profile: Json, machine: Machine, rows: list[Row]) -> Json:
    start = profile | START
    # Protocols and headers take about a fifth of a link, and a twelfth of a network card.
    start["link_gb_per_s"] = 0.8 * machine.link_gb_per_s
    start["network_gb_per_s"] = 0.92 * machine.network_gb_per_s
    start["own_chunk_gb_per_s"] = max(2.5 * machine.link_gb_per_s, 200)
    if any("op" in row for row in rows):
        start["library_gemm_efficiency"] = 0.7
    if not rows:
        return start
    sources = sorted({row["source"] for row in rows})
    kept = {key: profile[key] for key in ("name", "ranks_per_node")}
    return calibrate(start, rows, check=False) | kept | {"sources": sources}


def classify(row: Json) -> str | None:
    series = row["series"]
    if series.startswith("gemm"):
        return "GEMM + collective" if "+" in series else "GEMM"
    if not 2**10 <= row["bytes"] <= 2**30:
        return None
    if any(name in series for name in ("shot", "multimem")):
        return "peer all-reduce"
    return "NCCL, two nodes" if "nodes" in series else "NCCL, one node"


def tabulate(title: str, groups: dict[str, list[Json]]) -> None:
    print(f"\n| {title} | Times | Rows | Median | 90th percentile |\n|---|---|--:|--:|--:|")
    for name, rows in groups.items():
        errors = defaultdict(list)
        for row in rows:
            if kind := classify(row):
                errors[kind].append(abs(row["predicted_us"] / row["measured_us"] - 1))
        for kind, values in sorted(errors.items()):
            median, high = (sorted(values)[math.ceil(q * len(values)) - 1] for q in (0.5, 0.9))
            print(f"| {name} | {kind} | {len(values)} | {median:.1%} | {high:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory of CSV files")
    parser.add_argument("--targets", type=Path, default=ROOT / "targets", help="what to rewrite")
    parser.add_argument("--by-source", action="store_true", help="list each source's errors")
    options = parser.parse_args()
    rows = read_rows(options.data)

    fitted: dict[str, list[Json]] = {}
    held_out: dict[str, list[Json]] = defaultdict(list)
    by_source: dict[str, list[Json]] = defaultdict(list)
    for name, machine in MACHINES.items():
        path = options.targets / f"{name}.json"
        profile, own = json.loads(path.read_text()), select(rows, machine)
        if not own:
            continue
        profile = fit(profile, machine, own)
        path.write_text(json.dumps(profile, indent=2) + "\n")
        # A row that two profiles share is judged once, by that of its own GPU.
        judged = [row for row in own if (row["gpu"] == "H200") == (name == "h200-sxm")]
        if judged:
            fitted[name] = calibrate(profile, judged, check=True)["rows"]
        for source in sorted({row["source"] for row in judged}):
            blind = fit(profile, machine, [row for row in own if row["source"] != source])
            left_out = [row for row in judged if row["source"] == source]
            report = calibrate(blind, left_out, check=True)["rows"]
            held_out[name] += report
            by_source[f"{name}, {source}"] += report

    held_out["all on NVSwitch"] = [
        row for name, report in held_out.items() if "pcie" not in name for row in report
    ]
    tabulate("Fitted to all sources", fitted)
    tabulate("Each source left out", by_source if options.by_source else held_out)


if __name__ == "__main__":
    main()
