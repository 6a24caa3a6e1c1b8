#!/usr/bin/env python3
"""Times planning and compiling a 70B-class transformer with sequence parallelism on 8 ranks.

Each layer has two norms, attention and a gated MLP, in shard and linalg. Times are measured, as
the best of several runs.
"""

import argparse
import os
import resource
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / os.environ.get("COMMFUSE_BUILD_DIR", "build") / "bin"
RANKS, TOKENS, HIDDEN, INNER, HEADS = 8, 8192, 8192, 3584, 1024

HEADER = f"""shard.grid @tp(shape = {RANKS})
#id = affine_map<(m, n) -> (m, n)>
#row = affine_map<(m, n) -> (m)>
#column = affine_map<(m, n) -> (n)>
"""


class Builder:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.arguments: list[str] = []
        self.shapes: dict[str, tuple[int, ...]] = {}

    def type_of(self, value: str) -> str:
        return f"tensor<{'x'.join(map(str, self.shapes[value]))}xbf16>"

    def name(self, *shape: int) -> str:
        value = f"%v{len(self.shapes)}"
        self.shapes[value] = shape
        return value

    def argument(self, *shape: int) -> str:
        value = self.name(*shape)
        self.arguments.append(f"{value}: {self.type_of(value)}")
        return value

    def emit(self, shape: tuple[int, ...], text: str) -> str:
        """TYPE in `text` stands for the result's."""
        value = self.name(*shape)
        self.lines.append(f"{value} = {text.replace('TYPE', self.type_of(value))}")
        return value

    def ins(self, *values: str) -> str:
        return f"ins({', '.join(values)} : {', '.join(map(self.type_of, values))})"

    def zeros(self, *shape: int) -> str:
        empty = self.emit(shape, "tensor.empty() : TYPE")
        return self.emit(shape, f"linalg.fill ins(%zero : bf16) outs({empty} : TYPE) -> TYPE")

    def matmul(self, lhs: str, rhs: str) -> str:
        shape = (self.shapes[lhs][0], self.shapes[rhs][1])
        init = self.zeros(*shape)
        return self.emit(shape, f"linalg.matmul {self.ins(lhs, rhs)} outs({init} : TYPE) -> TYPE")

    def project(self, x: str, columns: int) -> str:
        return self.matmul(x, self.argument(self.shapes[x][1], columns))

    def generic(self, operands: dict[str, str], body: str, reduces: bool = False) -> str:
        """`operands` maps values to indexing maps. `body` takes %a, %b, ... and %out to %y."""
        shape = self.shapes[next(iter(operands))][: 1 if reduces else 2]
        init = self.zeros(*shape) if reduces else self.emit(shape, "tensor.empty() : TYPE")
        maps = ", ".join([*operands.values(), "#row" if reduces else "#id"])
        scalars = "".join(f"%{name}: bf16, " for name in "abc"[: len(operands)])
        inner = "reduction" if reduces else "parallel"
        return self.emit(
            shape,
            f'linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel", "{inner}"]}}'
            f" {self.ins(*operands)} outs({init} : TYPE) {{\n^bb0({scalars}%out: bf16):\n"
            + "".join(f"{line} : bf16\n" for line in [*body.split("; "), "linalg.yield %y"])
            + "} -> TYPE",
        )

    def normalize_and_gather(self, x: str) -> str:
        squares = self.generic({x: "#id"}, "%s = arith.mulf %a, %a; %y = arith.addf %s, %out", True)
        normal = self.generic(
            {x: "#id", squares: "#row", self.argument(HIDDEN): "#column"},
            "%r = math.rsqrt %b; %s = arith.mulf %a, %r; %y = arith.mulf %s, %c",
        )
        gather = f"shard.all_gather {normal} on @tp grid_axes = [0] gather_axis = 0"
        return self.emit((TOKENS, HIDDEN), f"{gather} : {self.type_of(x)} -> TYPE")

    def scatter_and_add(self, inner: str, x: str) -> str:
        partial = self.project(inner, HIDDEN)
        scatter = f"shard.reduce_scatter {partial} on @tp grid_axes = [0] scatter_axis = 0"
        part = self.emit(self.shapes[x], f"{scatter} : {self.type_of(partial)} -> TYPE")
        return self.generic({x: "#id", part: "#id"}, "%y = arith.addf %a, %b")

    def attend(self, x: str) -> str:
        query, key, value = (self.project(x, HEADS) for _ in range(3))
        empty = self.emit((HEADS, TOKENS), "tensor.empty() : TYPE")
        transpose = f"linalg.transpose {self.ins(key)} outs({empty} : TYPE) permutation = [1, 0]"
        scores = self.matmul(query, self.emit((HEADS, TOKENS), transpose))
        weights = self.generic({scores: "#id"}, "%y = math.exp %a")
        totals = self.generic({weights: "#id"}, "%y = arith.addf %a, %out", True)
        mixed = self.matmul(weights, value)
        return self.generic({mixed: "#id", totals: "#row"}, "%y = arith.divf %a, %b")

    def layer(self, x: str) -> str:
        x = self.scatter_and_add(self.attend(self.normalize_and_gather(x)), x)
        tokens = self.normalize_and_gather(x)
        gated = self.generic(
            {self.project(tokens, INNER): "#id", self.project(tokens, INNER): "#id"},
            "%n = arith.negf %a; %e = math.exp %n; %d = arith.addf %one, %e; "
            "%s = arith.divf %a, %d; %y = arith.mulf %s, %b",
        )
        return self.scatter_and_add(gated, x)


def make_transformer(layers: int) -> str:
    builder = Builder()
    x = builder.argument(TOKENS // RANKS, HIDDEN)
    for _ in range(layers):
        x = builder.layer(x)
    result = builder.type_of(x)
    lines = [
        f"func.func @transformer({', '.join(builder.arguments)}) -> {result} {{",
        "%zero = arith.constant 0.0 : bf16",
        "%one = arith.constant 1.0 : bf16",
        *builder.lines,
        f"return {x} : {result}\n}}\n",
    ]
    return HEADER + "\n".join(lines)


def measure(runs: int, tool: str, *arguments: str | Path) -> tuple[float, float]:
    """Seconds on the clock, and of processor time, which a busy machine disturbs less."""

    def read_clocks() -> tuple[float, float]:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    elapsed, busy = [], []
    for _ in range(runs):
        before = read_clocks()
        subprocess.run([BIN / tool, *arguments], check=True, stdout=subprocess.DEVNULL)
        after = read_clocks()
        elapsed.append(after[0] - before[0])
        busy.append(after[1] - before[1])
    return min(elapsed), min(busy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--print", type=int, metavar="LAYERS", help="only print the program")
    if layers := parser.parse_args().print:
        print(make_transformer(layers))
        return
    with tempfile.TemporaryDirectory() as name:
        small, large = Path(name, "80.mlir"), Path(name, "800.mlir")
        small.write_text(make_transformer(80))
        large.write_text(make_transformer(800))
        output = ["--device", "cuda", "--target", "h100-sxm", "-o", f"{name}/program.so"]
        times = {
            "plan, 80 layers": measure(5, "commfuse-plan", small, "--json"),
            "plan, 800 layers": measure(3, "commfuse-plan", large, "--json"),
            "compile, 80 layers": measure(1, "commfuse-compile", small, *output),
        }
    for what, (elapsed, busy) in times.items():
        print(f"{what}: {elapsed:.2f} s measured, {busy:.2f} s of processor time")
    ratios = [
        b / a for a, b in zip(times["plan, 80 layers"], times["plan, 800 layers"], strict=True)
    ]
    print(f"800 layers take {ratios[0]:.1f} times as long as 80, {ratios[1]:.1f} in processor time")


if __name__ == "__main__":
    main()
