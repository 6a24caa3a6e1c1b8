"""Turns runs that the tests made on the simulator into checks for a GPU."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from cases import Check, Variant

CHOICES = ["--target", "--fuse", "--gemm", "--all-reduce", "--overlap", "--overlap-memory"]
CHOICES += ["--group", "--group-threshold", "--lookup-order"]
SIMULATOR_ONLY = ["--device", "--sim-seed", "--sim-counters", "--sim-collectives"]


def list_replays(directory: Path) -> Iterator[Check]:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in CHOICES + SIMULATOR_ONLY:
        parser.add_argument(flag, dest=flag)
    for flag in ["--deterministic", "--sim-no-multicast"]:
        parser.add_argument(flag, dest=flag, action="store_true")

    for recording in sorted(directory.iterdir()):
        parsed, flags = parser.parse_known_args(
            json.loads((recording / "options.json").read_text())
        )
        given = vars(parsed)
        choices = [word for flag in CHOICES if given[flag] for word in (flag, given[flag])]
        choices += ["--deterministic"] * given["--deterministic"]
        if given["--sim-collectives"] == "nccl-no-windows":
            flags.append("--virtual-hosts")
        variant = Variant((recording / "program.mlir").read_text(), choices)
        yield Check(recording.name, "", {"replay": variant}, flags, recording=str(recording))
