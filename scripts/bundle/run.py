#!/usr/bin/env python3
"""Runs the bundle's GPU tests and benchmarks, and writes one JSON file."""

import argparse
import ctypes
import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parent
# These keep one stuck case from using up the time of the others.
RANK_TIMEOUT_MS = 10_000
CHECK_SECONDS = 60

Json = dict[str, Any]


class RunError(Exception):
    """A tool failed, with this message."""


class UnsupportedError(Exception):
    """The machine lacks what a forced algorithm needs, such as multicast."""


def expose_libraries() -> None:
    """Restarts with the bundle's libraries in view, and NVIDIA's if pip installed them."""
    paths = [path for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if path]
    if str(BUNDLE / "lib") in paths:
        return
    wheels = [
        str(library.parent)
        for site in sys.path
        for name in ("libcublasLt.so.*", "libnccl.so.2")
        for library in Path(site).glob(f"nvidia/*/lib/{name}")
    ]
    os.environ["LD_LIBRARY_PATH"] = ":".join([str(BUNDLE / "lib"), *paths, *wheels])
    os.execv(sys.executable, [sys.executable, *sys.argv])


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


class Runner:
    def __init__(self, device: str, gpus: int, seconds: float) -> None:
        self.device, self.gpus = device, gpus
        self.deadline = time.monotonic() + seconds

    def execute(self, command: list[str], seconds: float, environment: dict[str, str]) -> Json:
        """Returns the object that the tool prints."""
        command = [*command, "--device", self.device]
        if "--timeout-ms" not in command:
            command += ["--timeout-ms", str(RANK_TIMEOUT_MS)]
        seconds = min(seconds, self.deadline - time.monotonic())
        if seconds <= 0:
            raise RunError("no time was left to run it")
        variables = os.environ | environment
        try:
            done = subprocess.run(
                command, cwd=BUNDLE, env=variables, timeout=seconds, capture_output=True, text=True
            )
        except subprocess.TimeoutExpired:
            raise RunError(f"stopped after {seconds:.0f} s") from None
        if lack := re.search("was compiled to (need .*)", done.stderr):
            raise UnsupportedError(f"the programs {lack[1]}")
        if done.returncode != 0:
            raise RunError(done.stderr.strip() or f"ended with status {done.returncode}")
        # NCCL_DEBUG makes NCCL print here too.
        lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
        summary: Json = json.loads(lines[-1])
        return summary

    def check(self, case: Json) -> Json:
        variants: Json = {}
        failures = []
        for name, variant in case["variants"].items():
            command = ["bin/commfuse-run", variant["program"], "--json", *case["flags"]]
            if recording := case["recording"]:
                command += ["--inputs", f"{recording}/in.st", "--expect", f"{recording}/out.st"]
            else:
                command += ["--check", "--reference", case["reference"]]
            try:
                variants[name] = self.execute(command, CHECK_SECONDS, case["environment"])
                if case["error"]:
                    failures.append(f"{name}: did not fail with '{case['error']}'")
            except RunError as error:
                variants[name] = {"error": str(error)}
                if not case["error"] or case["error"] not in str(error):
                    failures.append(f"{name}: {error}")
        if failures:
            return {"status": "failed", "reason": "; ".join(failures), "variants": variants}
        return {"status": "passed", "variants": variants}

    def benchmark(self, case: Json) -> Json:
        command = ["bin/commfuse-bench-gpu"]
        for name, variant in case["variants"].items():
            command += ["--variant", name, variant["program"], variant["link"]]
        try:
            measured = self.execute(command, math.inf, {})
        except RunError as error:
            return {"status": "failed", "reason": str(error)}
        return {"status": "passed"} | add_ratios(case, measured)

    def run(self, case: Json) -> Json:
        if self.device == "cuda" and self.gpus < case["gpus"]:
            return {"status": "skipped", "reason": f"needs {case['gpus']} GPUs"}
        try:
            return self.check(case) if "reference" in case else self.benchmark(case)
        except UnsupportedError as error:
            return {"status": "skipped", "reason": str(error)}


def add_ratios(case: Json, measured: Json) -> Json:
    """A variant's speed is the baseline's time over its own."""
    baseline, *others = case["variants"]
    functions = {}
    for name, facts in case["facts"].items():
        times = measured["median_us"][name]
        speeds = {
            variant: times[baseline] / times[variant] for variant in others if variant in times
        }
        functions[name] = facts | {"median_us": times, "speed": speeds}
        if link_us := facts.get("emulated_link_us"):
            exposed_us = times[others[0]] - times[baseline]
            functions[name]["hidden_share_of_emulated_link"] = 1 - exposed_us / link_us
    variants = measured["variants"]
    for variant in others:
        ratios = [f["speed"][variant] for f in functions.values() if variant in f["speed"]]
        variants[variant]["geomean_speed"] = statistics.geometric_mean(ratios)
    return {"baseline": baseline, "variants": variants, "functions": functions}


def describe(result: Json) -> str:
    if "reason" in result:
        return f"{result['status']}: {result['reason']}"
    lines = [
        f"{name} at {about['geomean_speed']:.2f} of the speed of {result['baseline']}"
        f" ({about['basis']})"
        for name, about in result["variants"].items()
        if "geomean_speed" in about and about["device"] == "cuda"
    ]
    return "\n  ".join([result["status"], *lines])


def run_all(options: argparse.Namespace) -> bool:
    """Returns whether no case failed."""
    started = time.monotonic()
    if not os.access(options.output.parent, os.W_OK) or options.output.is_dir():
        raise OSError(f"cannot write {options.output}")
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
    results = {}

    def run(case: Json) -> None:
        began = time.monotonic()
        result = runner.run(case)
        results[case["name"]] = result | {"seconds": round(time.monotonic() - began, 1)}
        print(f"{case['name']}: {describe(result)}", flush=True)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(run, [case for case in cases if "reference" in case]))
    # A benchmark has the GPU to itself.
    for case in cases:
        if "reference" not in case:
            run(case)
    counts = Counter(result["status"] for result in results.values())
    report = {"device": options.device, "gpus": gpus, "target": target, "arch": packed["arch"]}
    report |= {"seconds": round(time.monotonic() - started), "counts": counts, "cases": results}
    options.output.write_text(json.dumps(report, indent=1) + "\n")
    print(", ".join(f"{n} {status}" for status, n in counts.items()), "- see", options.output)
    return counts["failed"] == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run, by name")
    parser.add_argument("--seconds", type=float, default=460, help="the limit for all cases")
    parser.add_argument("--jobs", type=int, default=4, help="how many checks run at once")
    options = parser.parse_args()
    expose_libraries()
    try:
        sys.exit(0 if run_all(options) else 1)
    except (OSError, ValueError, re.error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
