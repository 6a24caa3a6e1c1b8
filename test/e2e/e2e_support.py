"""Writes programs as text, runs them, and compares the results with NumPy's."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
from runtime_support import BUILD, DTYPES, ROOT, evaluate

EXAMPLES = ROOT / "examples"
TOOLKIT = Path(os.environ.get("CUDA_HOME", os.environ.get("CUDA_PATH", "/usr/local/cuda")))
# A target for each family of generated kernels.
GPU_TARGETS = ["a100-sxm", "h100-sxm"]
# How each device is asked for, by a name for test ids.
DEVICES = {"cpu": ["--device", "cpu"]} | {
    target: ["--device", "sim", "--target", target] for target in GPU_TARGETS
}
# Of one rounding to each type.
EPSILON = {"f32": 2.0**-24, "f16": 2.0**-11, "bf16": 2.0**-8}


def seeds(default):
    """COMMFUSE_SEEDS=2000, or 500:600, makes a longer run of a random test."""
    return range(*map(int, os.environ.get("COMMFUSE_SEEDS", str(default)).split(":")))


def tensor(dtype, *shape):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{dtype}>"


def one_group(ranks):
    return [list(range(ranks))]


def function(arguments, body, results, ranks=None):
    """`arguments` and `results` map value names to types."""
    signature = ", ".join(f"%{name}: {kind}" for name, kind in arguments.items())
    names, kinds = ", ".join(f"%{name}" for name in results), ", ".join(results.values())
    text = f"func.func @main({signature}) -> ({kinds}) {{\n{body}\nreturn {names} : {kinds}\n}}\n"
    return f"module attributes {{commfuse.ranks = {ranks}}} {{\n{text}}}\n" if ranks else text


def normal(rng, dtype, *shape, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(DTYPES[dtype])


def small_integers(rng, dtype, *shape):
    """Sums of their products are exact in f32, in any order."""
    return rng.integers(-3, 4, shape).astype(DTYPES[dtype])


def exact(array):
    return array.astype(np.float64)


def rounded(array, dtype):
    return exact(array.astype(DTYPES[dtype]))


def keyed(arguments, prefix=""):
    """`arguments[i][r]` is argument i on rank r."""
    return {
        f"{prefix}arg{index}.{rank}": np.array(value, order="C")
        for index, values in enumerate(arguments)
        for rank, value in enumerate(values)
    }


def execute(directory, text, arguments, *options, **keys):
    """Returns `results[i][r]`, result i on rank r."""
    path = directory / "program.mlir"
    path.write_text(text)
    outputs = evaluate(path, keyed(arguments), *options, **keys)
    ranks = len(arguments[0])
    return [
        [outputs[f"out{index}.{rank}"] for rank in range(ranks)]
        for index in range(len(outputs) // ranks)
    ]


def keyed_calls(calls):
    """`calls[c]` holds the arguments of call c."""
    inputs = {}
    for call, arguments in enumerate(calls):
        inputs |= keyed(arguments, f"call{call}.")
    return inputs


def by_call(outputs, calls):
    """For a function with one result: `by_call(...)[c][r]` is that of call c on rank r."""
    ranks = len(calls[0][0])
    assert len(outputs) == len(calls) * ranks
    return [[outputs[f"call{c}.out0.{r}"] for r in range(ranks)] for c in range(len(calls))]


def execute_calls(directory, text, calls, *options):
    path = directory / "program.mlir"
    path.write_text(text)
    return by_call(evaluate(path, keyed_calls(calls), "--calls", len(calls), *options), calls)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(exact(np.array(actual)), np.array(expected), strict=False)


def assert_close(actual, expected, dtype, roundings):
    """Allows that many roundings of the largest value."""
    expected = np.array(expected)
    bound = roundings * EPSILON[dtype] * np.abs(expected).max()
    np.testing.assert_allclose(exact(np.array(actual)), expected, rtol=0, atol=bound)


def tool(name, *arguments, **keys):
    command = [BUILD / "bin" / name, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **keys)


def output_of(name, *arguments, **keys):
    done = tool(name, *arguments, **keys)
    assert done.returncode == 0, done.stderr
    return done.stdout


def manifest_of(text, *options):
    """For an H100, unless `options` say otherwise."""
    defaults = [] if options else ["--device", "cuda", "--target", "h100-sxm"]
    flags = [*defaults, *options, "--emit", "manifest", "-o", "-"]
    return json.loads(output_of("commfuse-compile", "-", *flags, input=text))


def schedules_of(text, *options):
    """The schedule of each op, in order."""
    manifest = manifest_of(text, *options)
    return [manifest["schedules"][op["schedule"]] for op in manifest["ops"]]


def ops_of(text, *options):
    return [schedule["name"] for schedule in schedules_of(text, *options)]


def steps_of(schedule, kind, alternative=0):
    return [s for s in schedule["alternatives"][alternative]["steps"] if s["kind"] == kind]


def decisions_of(text, *options):
    """For a program with one function."""
    plan = json.loads(output_of("commfuse-plan", "-", "--json", *options, input=text))
    (only,) = plan["functions"]
    return only["decisions"]


def to_ptx(text, target="h100-sxm"):
    options = ["--device", "cuda", "--target", target, "--fuse", "always", "--emit", "ptx"]
    options += ["--tune", "off"]
    return output_of("commfuse-compile", "-", *options, "-o", "-", input=text)
