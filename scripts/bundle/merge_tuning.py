#!/usr/bin/env python3
"""Adds the fastest tiles of a tuning run to a target profile."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

KEYS = ("kind", "m", "n", "k", "transposed")


def merge(results: dict[str, Any], profile: dict[str, Any]) -> dict[str, Any]:
    if results["device"] != "cuda":
        raise ValueError("the simulator's times say nothing about a GPU")
    if results["arch"] != profile["arch"]:
        raise ValueError(f"the run was for {results['arch']}, the profile for {profile['arch']}")
    runs = [case for name, case in results["cases"].items() if name.startswith("tune-")]
    if not runs or any(case["status"] != "passed" for case in results["cases"].values()):
        raise ValueError("the results must be of a --tune bundle in which every case passed")

    tuned = {tuple(old[key] for key in KEYS): old for old in profile.get("tuned_gemms", [])}
    for case in runs:
        for function in case["functions"].values():
            time, tile = min((time, tile) for tile, time in function["median_us"].items())
            shape = {key: function[key] for key in KEYS}
            tuned[tuple(shape.values())] = shape | {"tile": tile, "time_us": round(time, 2)}
    return profile | {"tuned_gemms": list(tuned.values())}


def read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="from a bundle that was packed with --tune")
    parser.add_argument("profile", type=Path, help="such as targets/h100-sxm.json")
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    try:
        for path in (options.results, options.profile):
            if options.output.exists() and options.output.samefile(path):
                raise ValueError(f"the output would overwrite the input, {path}")
        merged = merge(read(options.results), read(options.profile))
        options.output.write_text(json.dumps(merged, indent=2) + "\n")
    except (KeyError, TypeError) as error:
        sys.exit(f"error: give the results of a run and then a profile ({error!r})")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
