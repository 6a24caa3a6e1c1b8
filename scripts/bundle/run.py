#!/usr/bin/env python3
"""Runs the bundle's GPU tests and benchmarks, and writes their results as they come."""

import argparse
import ctypes
import itertools
import json
import os
import re
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from report import write_table
from runner import BUNDLE, Json, Runner


def find_gpus() -> tuple[int, str]:
    """Returns their number, and the target profile that is nearest to them."""
    runtime = ctypes.CDLL(str(BUNDLE / "lib" / "libcommfuse_runtime.so"))
    runtime.commfuseGetLastError.restype = ctypes.c_char_p
    runtime.commfuseFindGpuTarget.restype = ctypes.c_char_p
    count = ctypes.c_int32()
    if runtime.commfuseCountGpus(ctypes.byref(count)) == 0 and (
        target := runtime.commfuseFindGpuTarget()
    ):
        return count.value, target.decode()
    raise OSError(runtime.commfuseGetLastError().decode())


def name_gpu() -> str:
    name = ctypes.create_string_buffer(256)
    ctypes.CDLL("libcuda.so.1").cuDeviceGetName(name, len(name), 0)
    return name.value.decode()


def is_timed(case: Json) -> bool:
    return case["kind"] == "benchmark" or bool(case.get("is_benchmark"))


def save(path: Path, text: str) -> None:
    """A run that is killed leaves the last whole file."""
    draft = path.with_name(path.name + ".draft")
    draft.write_text(text)
    draft.replace(path)


def run_all(options: argparse.Namespace) -> bool:
    """Returns whether no case failed."""
    started = time.monotonic()
    if not os.access(options.output.parent, os.W_OK) or options.output.is_dir():
        raise OSError(f"cannot write {options.output}")
    if options.output.suffix == ".md":
        raise ValueError("the output is JSON, and the table goes beside it with the suffix .md")
    index = json.loads((BUNDLE / "cases.json").read_text())
    gpus, kind = (0, "h100-sxm") if options.device == "sim" else find_gpus()
    target = index["target_by_gpu"].get(kind)
    if not target:
        raise ValueError(f"this GPU needs a bundle that was packed with --target {kind}")
    packed = index["targets"][target]
    cases = [case for case in packed["cases"] if re.search(options.only, case["name"])]
    if not cases:
        raise ValueError(f"no case matches '{options.only}'")

    runner = Runner(options.device, gpus, options.seconds)
    results: Json = {}
    report: Json = {"device": options.device, "gpus": gpus, "gpu": name_gpu() if gpus else ""}
    report |= {"target": target, "arch": packed["arch"], "cases": results}
    table, lock = options.output.with_suffix(".md"), threading.Lock()

    def run(case: Json) -> None:
        began = time.monotonic()
        result: Json = runner.run(case) | {"seconds": round(time.monotonic() - began, 1)}
        with lock:
            results[case["name"]] = result
            report["counts"] = Counter(each["status"] for each in results.values())
            if left := len(cases) - len(results):
                report["counts"]["not run"] = left
            report["seconds"] = round(time.monotonic() - started)
            save(options.output, json.dumps(report, indent=1) + "\n")
            save(table, write_table(report))
            words = [case["name"], result["status"], result.get("reason", "")[-2000:]]
            print(": ".join(filter(None, words)), flush=True)

    for timed, stage in itertools.groupby(cases, is_timed):
        # A benchmark has the GPUs to itself.
        with ThreadPoolExecutor(1 if timed else options.jobs) as pool:
            list(pool.map(run, stage))
    print(f"\n{table.read_text()}\nThis is in {table}, and the details are in {options.output}.")
    return not report["counts"]["failed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run, by name")
    parser.add_argument("--seconds", type=float, default=460, help="the limit for all cases")
    parser.add_argument("--jobs", type=int, default=4, help="how many checks run at once")
    options = parser.parse_args()
    try:
        sys.exit(0 if run_all(options) else 1)
    except (OSError, ValueError, re.error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
