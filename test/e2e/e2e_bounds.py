"""Seeded programs that match a rewrite's pattern or nearly do, on values that overflow or cancel.

Each is evaluated in float64, with a bound on the error of the program as written: every op rounds
its result once, and sums in f32. Where the program as written may overflow, anything is allowed.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from e2e_random import listed
from e2e_support import DTYPES, tensor

HALVES = ["bf16", "f16"]
FLOATS = [*HALVES, "f32"]
# On both sides of each size at which a sum is done in another way.
LENGTHS = [1, 7, 31, 32, 33, 255, 256, 257, 1023, 1025, 4096, 4097, 70_000]
MAPS = {
    "whole": "affine_map<(m, n) -> (m, n)>",
    "row": "affine_map<(m, n) -> (m)>",
    "column": "affine_map<(m, n) -> (n)>",
}


def unit(dtype):
    return float(ml_dtypes.finfo(DTYPES[dtype]).eps) / 2


def sum_error(terms):
    """Relative to the sum of the magnitudes. A long sum is as good as a tree."""
    return unit("f32") * (min(terms, 256) + np.log2(terms + 1))


@dataclass
class Value:
    name: str
    dtype: str
    # Their first dimension is the rank.
    data: np.ndarray
    error: np.ndarray

    @property
    def type(self):
        return tensor(self.dtype, *self.data.shape[1:])

    @property
    def most(self):
        return np.abs(self.data) + self.error


class BoundedProgram:
    def __init__(self, seed, ranks):
        self.rng = np.random.default_rng([seed, 3])
        self.seed, self.ranks, self.over = seed, ranks, f"over [{[*range(ranks)]}]"
        self.arguments, self.lines, self.results = [], [], []
        with np.errstate(all="ignore"):
            patterns = [getattr(self, name) for name in dir(self) if name.startswith("pattern_")]
            self.results.append(self.pick(patterns)(self.pick(FLOATS)))

    def declare(self, x):
        return f"{x.name}: {x.type}"

    def inputs(self):
        return [list(value.data.astype(DTYPES[value.dtype])) for value in self.arguments]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def argument(self, dtype, *shape, scale=None):
        data = self.rng.standard_normal((self.ranks, *shape))
        style = (
            self.pick(["plain", "cancels", "cancels", "large", "even"]) if not scale else "plain"
        )
        if style == "cancels":
            large = self.rng.choice([-40_000, 1024, 40_000], shape)
            data[0], data[-1] = data[0] + large, data[-1] - large
        elif style == "large":
            data = np.clip(data * 15_000, -60_000, 60_000)
        elif style == "even":
            data[:] = self.pick([0.1, 1.0])
        data = (data * (scale or 1)).astype(DTYPES[dtype]).astype(np.float64)
        name = f"%a{self.seed}_{len(self.arguments)}"
        self.arguments.append(Value(name, dtype, data, np.zeros_like(data)))
        return self.arguments[-1]

    def write(self, text):
        name = f"%v{self.seed}_{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return name

    def emit(self, form, dtype, data, error, is_exact=False):
        """`form` has a {} for each mention of the result's type."""
        limits = ml_dtypes.finfo(DTYPES[dtype])
        if not is_exact:
            error = error + unit(dtype) * (np.abs(data) + error) + float(limits.smallest_subnormal)
        error = np.where(np.abs(data) + error < float(limits.max), error, np.inf)
        result = Value("", dtype, data, error)
        result.name = self.write(form.replace("{}", result.type))
        # A second reader keeps most rewrites from matching.
        if self.chance(0.08):
            self.results.append(result)
        return result

    def zeros(self, dtype, *shape):
        return self.write(f"arith.constant dense<0.0> : {tensor(dtype, *shape)}")

    def cast(self, x, dtype):
        if dtype == x.dtype:
            return x
        if {dtype, x.dtype} == {*HALVES}:
            return self.cast(self.cast(x, "f32"), dtype)
        widens = unit(dtype) < unit(x.dtype)
        form = f"arith.{'extf' if widens else 'truncf'} {x.name} : {x.type} to {{}}"
        return self.emit(form, dtype, x.data, x.error, widens)

    def maybe_cast(self, x, probability=0.3):
        return self.cast(x, self.pick([*FLOATS, "f32", "f64"])) if self.chance(probability) else x

    def combine(self, op, x, y):
        y = self.cast(y, x.dtype)
        if op == "mulf":
            data, error = x.data * y.data, x.most * y.error + y.most * x.error
        else:
            data, error = x.data + y.data * (1 if op == "addf" else -1), x.error + y.error
        return self.emit(f"arith.{op} {x.name}, {y.name} : {{}}", x.dtype, data, error)

    def reduce(self, x, scatters=False, how="sum"):
        if how == "max":
            data, error = x.data.max(0), x.error.max(0)
        else:
            error = x.error.sum(0) + sum_error(self.ranks) * x.most.sum(0)
            data, error = (
                each / (self.ranks if how == "avg" else 1) for each in (x.data.sum(0), error)
            )
        if scatters:
            form = f"commfuse.reduce_scatter {how} {x.name} dim 0 {self.over} : {x.type} -> {{}}"
            data, error = (np.stack(np.split(each, self.ranks)) for each in (data, error))
        else:
            form = f"commfuse.all_reduce {how} {x.name} {self.over} : {{}}"
            data, error = (np.stack([each] * self.ranks) for each in (data, error))
        return self.emit(form, x.dtype, data, error)

    def gather(self, x):
        data, error = (np.stack([np.concatenate(each)] * self.ranks) for each in (x.data, x.error))
        form = f"commfuse.all_gather {x.name} dim 0 {self.over} : {x.type} -> {{}}"
        return self.emit(form, x.dtype, data, error, is_exact=True)

    def multiply(self, x, columns):
        """Of matrices, or of batches of them."""
        *batch, rows, depth = x.data.shape[1:]
        w = self.argument(x.dtype, *batch, depth, columns, scale=self.pick([1, 1 / depth]))
        data, most = x.data @ w.data, x.most @ np.abs(w.data)
        error = x.error @ np.abs(w.data)
        start = self.zeros(x.dtype, *batch, rows, columns)
        if self.chance(0.3):
            first = self.argument(x.dtype, *batch, rows, columns)
            start, data, most = first.name, data + first.data, most + first.most
        operands = f"ins({x.name}, {w.name} : {x.type}, {w.type}) outs({start} : {{}}) -> {{}}"
        form = f"linalg.{'batch_' * bool(batch)}matmul {operands}"
        return self.emit(form, x.dtype, data, error + sum_error(depth + 1) * most)

    def generic(self, inputs, maps, output, body, reduces=False):
        """`body` gives %y from %x0, %x1, ... and %out."""
        element = output[1].split("x")[-1].rstrip(">")
        scalars = listed([*(f"%x{i}: {x.dtype}" for i, x in enumerate(inputs)), f"%out: {element}"])
        return (
            f"linalg.generic {{indexing_maps = [{listed(MAPS[name] for name in maps)}], "
            f'iterator_types = ["parallel", "{"reduction" if reduces else "parallel"}"]}} '
            f"ins({listed(x.name for x in inputs)} : {listed(x.type for x in inputs)}) "
            f"outs({output[0]} : {output[1]}) {{\n^bb0({scalars}):\n{body}\n"
            f"linalg.yield %y : {element}\n}} -> {output[1]}"
        )

    def normalize(self, x):
        """An RMSNorm in the type of `x`, which may divide by another number than its width."""
        t, (rows, columns) = x.dtype, x.data.shape[1:]
        divisor = columns * self.pick([1, 1, 1, 1, 2])
        body = f"%q = arith.mulf %x0, %x0 : {t}\n%y = arith.addf %out, %q : {t}"
        output = self.zeros(t, rows), tensor(t, rows)
        error = (2 * x.most * x.error + (unit(t) + sum_error(columns)) * x.most**2).sum(-1)
        squares = self.emit(
            self.generic([x], ["whole", "row"], output, body, True), t, (x.data**2).sum(-1), error
        )
        body = f"""%n = arith.constant {divisor}.0 : {t}
          %e = arith.constant 0.0078125 : {t}
          %m = arith.divf %x1, %n : {t}
          %p = arith.addf %m, %e : {t}
          %r = math.rsqrt %p : {t}
          %y = arith.mulf %x0, %r : {t}"""
        mean, spread = squares.data / divisor + 2**-7, squares.error / divisor
        scale, highest = (np.where(m > 0, m, 0)[..., None] ** -0.5 for m in (mean, mean - spread))
        error = x.error * highest + x.most * (highest - scale + 8 * unit(t) * highest)
        form = self.generic(
            [x, squares], ["whole", "row", "whole"], (self.zeros(t, rows, columns), x.type), body
        )
        return self.emit(form, t, x.data * scale, error)

    def term(self, dtype, rows, is_product):
        return (
            self.multiply(self.argument(dtype, rows, 8), 16)
            if is_product
            else self.argument(dtype, rows, 16)
        )

    def pattern_added_reductions(self, dtype):
        scatters, is_product, rows = self.chance(0.5), self.chance(0.5), 4 * self.ranks
        total = None
        for _ in range(self.pick([2, 2, 3])):
            term = self.maybe_cast(self.term(dtype, rows, is_product != self.chance(0.1)), 0.15)
            term = self.reduce(term, scatters, self.pick(["sum"] * 8 + ["avg", "max"]))
            term = self.maybe_cast(term, 0.15)
            op = self.pick(["addf"] * 8 + ["subf", "mulf"])
            total = self.combine(op, total, total if self.chance(0.05) else term) if total else term
        return total

    def pattern_rounding_within_an_addition(self, dtype):
        x, y = (self.reduce(self.argument("f32", 4, 16)) for _ in "xy")
        narrow = self.pick(HALVES)
        body = f"""%p = arith.truncf %x0 : f32 to {narrow}
          %q = arith.extf %p : {narrow} to f32
          %y = arith.addf %q, %x1 : f32"""
        form = self.generic([x, y], ["whole"] * 3, (self.zeros("f32", 4, 16), x.type), body)
        error = np.where(x.most < 65_000, x.error + unit(narrow) * x.most + 2**-24, np.inf)
        return self.emit(form, "f32", x.data + y.data, error + y.error)

    def pattern_norm(self, dtype):
        shape = 64, self.pick([8, 12, 64, 264])
        reduced = self.reduce(self.argument(dtype, *shape))
        residual = self.argument(dtype, *shape)
        if self.chance(0.15):
            residual = self.combine("mulf", reduced, residual) if self.chance(0.6) else reduced
        wide = self.pick([dtype, "f32", "f32", "f32", "f64"])
        total = self.combine("addf", self.cast(reduced, self.pick([dtype, wide])), residual)
        return self.cast(self.normalize(self.cast(total, wide)), dtype)

    def pattern_gather_and_gemm(self, dtype):
        x = self.argument(dtype, self.pick([1, 8, 65]), self.pick([8, 24]))
        x = self.cast(self.gather(x), self.pick([dtype, *FLOATS]))
        return self.maybe_cast(self.multiply(x, self.pick([8, 17])))

    def pattern_gemm_and_scatter(self, dtype):
        product = self.maybe_cast(self.term(dtype, 8 * self.ranks, True), 0.5)
        if self.chance(0.3):
            product = self.combine(
                "addf", product, self.term(dtype, 8 * self.ranks, self.chance(0.7))
            )
        return self.reduce(product, self.chance(0.7), self.pick(["sum", "sum", "avg", "max"]))

    def pattern_long_product(self, dtype):
        return self.multiply(self.argument(dtype, 2, 2, self.pick(LENGTHS[:-1])), 2)

    def pattern_long_sum(self, dtype):
        dim, length = self.pick([0, 1]), self.pick(LENGTHS)
        x = self.argument(dtype, *([length, 2] if dim == 0 else [2, length]))
        operands = f"ins({x.name} : {x.type}) outs({self.zeros(dtype, 2)} : {{}})"
        form = f"linalg.reduce {{arith.addf}} {operands} dimensions = [{dim}]"
        relative = sum_error(length) if dtype == "f32" else unit("f32") * min(length, 4096)
        return self.emit(form, dtype, x.data.sum(dim + 1), relative * x.most.sum(dim + 1))

    def pattern_softmax(self, dtype):
        length = self.pick(LENGTHS[:-1])
        x = self.argument(dtype, 2, length, scale=self.pick([0.01, 1, 4]))
        powers = np.exp(x.data - x.data.max(-1, keepdims=True))
        data = powers / powers.sum(-1, keepdims=True)
        operands = f"ins({x.name} : {{}}) outs({self.zeros(dtype, 2, length)} : {{}}) -> {{}}"
        error = data * (sum_error(length) + 64 * unit("f32"))
        return self.emit(f"linalg.softmax dimension(1) {operands}", dtype, data, error)
