"""Runs one case of the bundle, for a bounded time."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parent
# These keep one stuck case from using up the time of the others.
RANK_TIMEOUT_MS = 10_000
SECONDS = {"check": 60, "benchmark": 90, "script": 150}
# What a process gets to end its own children.
GRACE_SECONDS = 5

Json = dict[str, Any]


class RunError(Exception):
    """A process failed, with this message."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class UnsupportedError(Exception):
    """The machine lacks what the case needs, such as multicast."""


def execute(command: list[str], deadline: float, variables: dict[str, str]) -> str:
    """Returns what it prints."""
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise RunError("no time was left to run it")
    # Unlike pipes, files keep nobody waiting for a stuck grandchild.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen(
            command, cwd=BUNDLE, env=os.environ | variables, stdout=out, stderr=err
        )
        is_late = not ends(process, seconds)
        if is_late:
            process.terminate()
            if not ends(process, GRACE_SECONDS):
                process.kill()
        out.seek(0)
        err.seek(0)
        output, errors = out.read(), err.read().strip()
    if is_late:
        raise RunError(f"stopped after {seconds:.0f} s", output)
    if lack := re.search("was compiled to (need .*)", errors):
        raise UnsupportedError(f"the programs {lack[1]}")
    if "Device not supported" in output:
        raise UnsupportedError("compute-sanitizer does not support this device")
    if process.returncode != 0:
        raise RunError(errors or f"ended with status {process.returncode}", output)
    if "has failed its check" in errors:
        raise RunError(errors, output)
    return output


def ends(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def read_objects(output: str) -> list[Json]:
    """NCCL_DEBUG and compute-sanitizer print here too."""
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def list_nvidia_wheels() -> list[str]:
    """The directories of NVIDIA's libraries, if pip has installed them."""
    return [
        str(library.parent)
        for site in sys.path
        for name in ("libcublasLt.so.*", "libnccl.so.2")
        for library in Path(site).glob(f"nvidia/*/lib/{name}")
    ]


def prepend(variable: str, *paths: str) -> dict[str, str]:
    return {variable: ":".join(filter(None, [*paths, os.environ.get(variable)]))}


class Runner:
    def __init__(self, device: str, gpus: int, seconds: float) -> None:
        self.device, self.gpus = device, gpus
        self.deadline = time.monotonic() + seconds
        self.libraries = prepend("LD_LIBRARY_PATH", str(BUNDLE / "lib"), *list_nvidia_wheels())

    def run(self, case: Json) -> Json:
        if self.device == "cuda" and self.gpus < case["gpus"]:
            return {"status": "skipped", "reason": f"needs {case['gpus']} GPUs"}
        deadline = min(self.deadline, time.monotonic() + SECONDS[case["kind"]])
        kinds = {"check": self.check, "benchmark": self.benchmark, "script": self.script}
        try:
            return kinds[case["kind"]](case, deadline)
        except UnsupportedError as error:
            return {"status": "skipped", "reason": str(error)}
        except RunError as error:
            return {"status": "failed", "reason": str(error), "output": error.output}

    def run_tool(self, command: list[str], deadline: float, variables: dict[str, str]) -> Json:
        """Returns the object that the tool prints."""
        command = [*command, "--device", self.device]
        if "--timeout-ms" not in command:
            command += ["--timeout-ms", str(RANK_TIMEOUT_MS)]
        with tempfile.TemporaryDirectory() as cache:
            variables = self.libraries | variables | {"COMMFUSE_CACHE_DIR": cache}
            output = execute(command, deadline, variables)
        if not (objects := read_objects(output)):
            raise RunError("printed no result", output)
        return objects[-1]

    def check(self, case: Json, deadline: float) -> Json:
        watcher = []
        if tool := case["sanitizer"]:
            if not shutil.which("compute-sanitizer"):
                raise UnsupportedError("needs compute-sanitizer on the PATH")
            # Asking whether a stream is done counts as an error of the API.
            watcher = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no"]
            watcher += ["--target-processes", "all", "--error-exitcode", "9"]
        variants: Json = {}
        failures = []
        for name, variant in case["variants"].items():
            command = [*watcher, "bin/commfuse-run", variant["program"], "--json", *case["flags"]]
            if recording := case["recording"]:
                command += ["--inputs", f"{recording}/in.st", "--expect", f"{recording}/out.st"]
            elif case["reference"]:
                command += ["--check", "--reference", case["reference"]]
            try:
                variants[name] = self.run_tool(command, deadline, case["environment"])
                if case["error"]:
                    failures.append(f"{name}: did not fail with '{case['error']}'")
            except RunError as error:
                variants[name] = {"error": str(error), "output": error.output}
                if not case["error"] or case["error"] not in str(error):
                    failures.append(f"{name}: {error}")
        if failures:
            return {"status": "failed", "reason": "; ".join(failures), "variants": variants}
        return {"status": "passed", "variants": variants}

    def benchmark(self, case: Json, deadline: float) -> Json:
        command = ["bin/commfuse-bench-gpu", *["--graphs"] * case["graphs"]]
        for name, variant in case["variants"].items():
            command += ["--variant", name, variant["program"], variant["link"]]
        return {"status": "passed"} | add_ratios(case, self.run_tool(command, deadline, {}))

    def script(self, case: Json, deadline: float) -> Json:
        modules = ["torch", "filelock", "ml_dtypes", "numpy", *case["modules"]]
        lacks = ["Python 3.11"] * (sys.version_info < (3, 11))
        if lacks := lacks + [module for module in modules if not find_spec(module)]:
            raise UnsupportedError(f"needs {' and '.join(lacks)}")
        ranks = case["ranks"] or max(self.gpus, 2)
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", case["script"]]
        variables = prepend("PYTHONPATH", str(BUNDLE / "site"))
        variables["COMMFUSE_TEST_DEVICE"] = "cuda" if self.device == "cuda" else "cpu"
        with tempfile.TemporaryDirectory() as variables["COMMFUSE_CACHE_DIR"]:
            try:
                result: Json = {"status": "passed"}
                result["output"] = execute([*command, *case["arguments"]], deadline, variables)
            except RunError as error:
                result = {"status": "failed", "reason": str(error), "output": error.output}
        return result | {"ranks": ranks, "timings": read_objects(result["output"])}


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
            functions[name]["hidden_share_of_emulated_link"] = {
                variant: 1 - (times[variant] - times[baseline]) / link_us for variant in speeds
            }
    variants = measured["variants"]
    for variant in others:
        ratios = [f["speed"][variant] for f in functions.values() if variant in f["speed"]]
        variants[variant]["geomean_speed"] = statistics.geometric_mean(ratios)
    return {"baseline": baseline, "variants": variants, "functions": functions}
