"""Programs of one plain or fused GEMM, and what they should give."""

import functools
from dataclasses import dataclass

import numpy as np
from e2e_support import (
    assert_equal,
    exact,
    execute,
    function,
    one_group,
    output_of,
    rounded,
    small_integers,
    tensor,
)

KINDS = ["gemm", "all_gather_gemm", "gemm_reduce_scatter"]
REDUCTIONS = {"sum": np.sum, "avg": np.mean, "min": np.min, "max": np.max}


@functools.cache
def tiles_of(target):
    options = ["--device", "cuda", "--target", target, "--emit", "tiles", "-o", "-"]
    text = "func.func @empty() { return }"
    return output_of("commfuse-compile", "-", *options, input=text).splitlines()


def tile_name(tile):
    fields = (field.split(" = ") for field in tile.strip("<>").split(", "))
    return "-".join(name if value == "true" else value for name, value in fields)


@dataclass
class Gemm:
    """`rows` is each rank's share of the rows. With `batch_rows` it is their bound."""

    kind: str
    ranks: int
    rows: int
    n: int
    k: int
    dtype: str = "bf16"
    result: str = "bf16"
    transposed: bool = False
    bias: bool = False
    reduction: str = "sum"
    tile: str = ""
    dynamic: bool = False
    schedules: str = ""

    def shapes(self, rows):
        """Of the arguments, and of the result."""
        whole = rows * self.ranks
        weight = (self.n, self.k) if self.transposed else (self.k, self.n)
        lhs = (rows if self.kind == "all_gather_gemm" else whole, self.k)
        result = (rows if self.kind == "gemm_reduce_scatter" else whole, self.n)
        return [lhs, weight, *[(self.n,)] * self.bias], result

    def text(self):
        shapes, result = self.shapes(self.rows)
        bound = f" {{commfuse.max_size = {shapes[0][0]}}}" * self.dynamic
        if self.dynamic:
            shapes[0], result = ("?", self.k), ("?", self.n)
        types = [
            tensor(dtype, *shape)
            for dtype, shape in zip([self.dtype, self.dtype, self.result], shapes, strict=False)
        ]
        weight = "%w" + " transposed" * self.transposed + " bias %b" * self.bias
        over = f"over {one_group(self.ranks)}"
        operands = {
            "gemm": f"%x, {weight}",
            "all_gather_gemm": f"%x [{weight}] {over}",
            "gemm_reduce_scatter": f"{self.reduction} %x, {weight} {over}",
        }[self.kind]
        tile = f"tile {self.tile}" if self.tile else ""
        tile += f" using {self.schedules}" if self.schedules else ""
        result = tensor(self.result, *result)
        body = f"%y = commfuse.{self.kind} {operands} {tile} : ({', '.join(types)}) -> {result}"
        arguments = dict(zip("xwb", [types[0] + bound, *types[1:]], strict=False))
        return function(arguments, body, {"y": result}, self.ranks)

    def inputs(self, rng, rows=None):
        shapes, _ = self.shapes(rows or self.rows)
        return [
            [small_integers(rng, dtype, *shape) for _ in range(self.ranks)]
            for dtype, shape in zip([self.dtype, self.dtype, self.result], shapes, strict=False)
        ]

    def expect(self, inputs):
        products = []
        for rank in range(self.ranks):
            x, w, *bias = (exact(values[rank]) for values in inputs)
            if self.kind == "all_gather_gemm":
                x = exact(np.concatenate(inputs[0]))
            products.append(rounded(x @ (w.T if self.transposed else w) + sum(bias), self.result))
        if self.kind != "gemm_reduce_scatter":
            return products
        reduced = REDUCTIONS[self.reduction](products, axis=0).astype(np.float32)
        return np.split(rounded(reduced, self.result), self.ranks)

    def run_and_check(self, directory, *options):
        inputs = self.inputs(np.random.default_rng(3))
        (outputs,) = execute(directory, self.text(), inputs, *options)
        assert_equal(outputs, self.expect(inputs))
