#!/usr/bin/env python3
"""Times compiling and planning for a model of some layers, and of ten times as many."""

import argparse
import os
import resource
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

BIN = Path(__file__).resolve().parents[1] / os.environ.get("COMMFUSE_BUILD_DIR", "build") / "bin"
GROUP = "over [[0, 1]]"


def tensor_parallel(i: int, rows: str) -> str:
    x, w = f"tensor<{rows}x64xf32>", "tensor<64x64xf32>"
    return f"""
  %g{i} = commfuse.gemm %x{i}, %w{i} : ({x}, {w}) -> {x}
  %a{i} = commfuse.all_reduce sum %g{i} {GROUP} : {x}
  %x{i + 1} = arith.addf %a{i}, %x{i} : {x}"""


def sequence_parallel(i: int, rows: str) -> str:
    x, w = f"tensor<{rows}x64xbf16>", "tensor<64x64xbf16>"
    whole = x if rows == "?" else f"tensor<{2 * int(rows)}x64xbf16>"
    return f"""
  %all{i} = commfuse.all_gather %x{i} dim 0 {GROUP} : {x} -> {whole}
  %up{i} = commfuse.gemm %all{i}, %w{i} : ({whole}, {w}) -> {whole}
  %h{i} = math.tanh %up{i} : {whole}
  %down{i} = commfuse.gemm %h{i}, %w{i} transposed : ({whole}, {w}) -> {whole}
  %y{i} = commfuse.reduce_scatter sum %down{i} dim 0 {GROUP} : {whole} -> {x}
  %x{i + 1} = arith.addf %y{i}, %x{i} : {x}"""


MODELS = {"tensor": (tensor_parallel, "f32"), "sequence": (sequence_parallel, "bf16")}
COMMANDS = {
    "plan": ["commfuse-plan"],
    "cpu": ["commfuse-compile", "--device", "cpu", "-o", "program.so"],
    "cuda": ["commfuse-compile", "--device", "cuda", "--target", "h100-sxm", "-o", "program.so"],
}


def write_model(layer: Callable[[int, str], str], dtype: str, layers: int, varies: bool) -> str:
    rows = "?" if varies else "64"
    x = f"tensor<{rows}x64x{dtype}>"
    weights = "".join(f", %w{i}: tensor<64x64x{dtype}>" for i in range(layers))
    body = "".join(layer(i, rows) for i in range(layers))
    bound = " {commfuse.max_size = 64}" * varies
    return f"func.func @f(%x0: {x}{bound}{weights}) -> {x} {{{body}\n  return %x{layers} : {x}\n}}"


def measure(text: str, command: list[str]) -> float:
    """In seconds of processor time."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "model.mlir").write_text(text)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        tool, *flags = command
        subprocess.run(
            [BIN / tool, "model.mlir", *flags], cwd=directory, check=True, capture_output=True
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=2, help="the least time of these counts")
    arguments = parser.parse_args()
    sizes = arguments.layers, 10 * arguments.layers
    print(f"Measured seconds of processor time, for {sizes[0]} and {sizes[1]} layers")
    for name, (layer, dtype) in MODELS.items():
        for varies in (False, True):
            for step, command in COMMANDS.items():
                few, many = (
                    min(measure(text, command) for _ in range(arguments.rounds))
                    for text in (write_model(layer, dtype, size, varies) for size in sizes)
                )
                model = f"{name}-parallel, {'dynamic' if varies else 'static'} batch"
                print(f"{model:<34}{step:<5}{few:7.2f}{many:8.2f}{many / few:6.1f}x", flush=True)


if __name__ == "__main__":
    main()
