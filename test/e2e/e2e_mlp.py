"""A sequence-parallel MLP in shard and linalg, and the same computed unsharded."""

import math
from dataclasses import dataclass

import numpy as np
from e2e_support import assert_close, exact, function, normal, rounded, tensor

SILU = """
  %a = linalg.generic {{indexing_maps = [#id, #id], iterator_types = ["parallel", "parallel"]}}
      ins(%h : {wide}) outs(%ea : {narrow}) {{
  ^bb0(%v: f32, %unused: {dtype}):
    %n = arith.negf %v : f32
    %e = math.exp %n : f32
    %d = arith.addf %one, %e : f32
    %s = arith.divf %v, %d : f32
    %t = arith.{cast} %s : f32 to {dtype}
    linalg.yield %t : {dtype}
  }} -> {narrow}
"""


def matmul(name, lhs, lhs_type, weight, weight_type, result):
    return f"""
  %e{name} = tensor.empty() : {result}
  %z{name} = linalg.fill ins(%zero : f32) outs(%e{name} : {result}) -> {result}
  %{name} = linalg.matmul ins(%{lhs}, %{weight} : {lhs_type}, {weight_type})
      outs(%z{name} : {result}) -> {result}"""


@dataclass
class Mlp:
    """Sizes are per rank. Tensor parallelism runs along `axis`, and data along the other."""

    grid: tuple
    rows: int
    hidden: int
    inner: int
    dtype: str = "bf16"
    axis: int = 0

    @property
    def groups(self):
        ranks = np.arange(math.prod(self.grid)).reshape(self.grid)
        return np.moveaxis(ranks, self.axis, -1).reshape(-1, self.grid[self.axis])

    def text(self):
        dtype, tokens = self.dtype, self.rows * self.grid[self.axis]
        cast = "bitcast" if dtype == "f32" else "truncf"
        shard, whole = tensor(dtype, self.rows, self.hidden), tensor(dtype, tokens, self.hidden)
        up, down = tensor(dtype, self.hidden, self.inner), tensor(dtype, self.inner, self.hidden)
        wide, narrow = tensor("f32", tokens, self.inner), tensor(dtype, tokens, self.inner)
        product = tensor("f32", tokens, self.hidden)
        on = f"on @grid grid_axes = [{self.axis}]"
        body = f"""
  %zero = arith.constant 0.0 : f32
  %one = arith.constant 1.0 : f32
  %all = shard.all_gather %x {on} gather_axis = 0 : {shard} -> {whole}
  {matmul("h", "all", whole, "up", up, wide)}
  %ea = tensor.empty() : {narrow}
  {SILU.format(wide=wide, narrow=narrow, dtype=dtype, cast=cast)}
  {matmul("p", "a", narrow, "down", down, product)}
  %q = arith.{cast} %p : {product} to {whole}
  %y = shard.reduce_scatter %q {on} scatter_axis = 0 : {whole} -> {shard}"""
        return (
            f"#id = affine_map<(m, n) -> (m, n)>\n"
            f"shard.grid @grid(shape = {'x'.join(map(str, self.grid))})\n"
        ) + function({"x": shard, "up": up, "down": down}, body, {"y": shard})

    def inputs(self, rng):
        shapes = [(self.rows, self.hidden), (self.hidden, self.inner), (self.inner, self.hidden)]
        scales = [1, self.hidden**-0.5, self.inner**-0.5]
        return [
            [normal(rng, self.dtype, *shape, scale=scale) for _ in range(self.groups.size)]
            for shape, scale in zip(shapes, scales, strict=True)
        ]

    def check(self, inputs, outputs):
        for group in self.groups:
            x, up, down = (
                exact(np.concatenate([shards[rank] for rank in group], axis))
                for shards, axis in zip(inputs, (0, 1, 0), strict=True)
            )
            h = x @ up
            expected = rounded(h / (1 + np.exp(-h)), self.dtype) @ down
            actual = np.concatenate([outputs[rank] for rank in group])
            assert_close(actual, expected, self.dtype, 50 if self.dtype == "f32" else 3)
