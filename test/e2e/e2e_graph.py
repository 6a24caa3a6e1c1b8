"""Builds a program op by op, and computes each rank's values with NumPy on the way."""

import math
from dataclasses import dataclass

import numpy as np
from e2e_support import DTYPES, tensor

# Programs run at this batch, of at most MAX_BATCH.
BATCH, MAX_BATCH = 3, 4


class Dynamic(int):
    """A size that follows the batch."""


def times(size, factor):
    product = int(size * factor)
    return Dynamic(product) if isinstance(size, Dynamic) else product


def count(shape):
    kind = Dynamic if any(isinstance(size, Dynamic) for size in shape) else int
    return kind(math.prod(shape))


def resized(shape, dim, factor):
    return [times(size, factor) if at == dim else size for at, size in enumerate(shape)]


@dataclass
class Value:
    name: str
    shape: list
    dtype: str
    # One array for each rank.
    data: list

    @property
    def type(self):
        return tensor(self.dtype, *("?" if isinstance(n, Dynamic) else n for n in self.shape))


class Graph:
    def __init__(self, groups, dtype, seed=0):
        self.groups, self.dtype, self.members = groups, dtype, len(groups[0])
        self.ranks = sum(map(len, groups))
        self.rng = np.random.default_rng(seed)
        self.arguments, self.signature, self.lines = [], [], []

    def text(self, results):
        names, types = ", ".join(v.name for v in results), ", ".join(v.type for v in results)
        head = f"func.func @main({', '.join(self.signature)}) -> ({types}) {{"
        return "\n".join([head, *self.lines, f"return {names} : {types}", "}"])

    def argument(self, *shape, dtype=None):
        """Mostly zeros, so that sums of products stay exact in bf16."""
        dtype = dtype or self.dtype
        data = self.rng.choice([-1, 0, 1], (self.ranks, *shape), p=[0.2, 0.6, 0.2])
        value = Value(f"%a{len(self.arguments)}", list(shape), dtype, list(data.astype(float)))
        bounds = [size // BATCH * MAX_BATCH for size in shape if isinstance(size, Dynamic)]
        self.signature.append(
            f"{value.name}: {value.type}" + "".join(f" {{commfuse.max_size = {n}}}" for n in bounds)
        )
        self.arguments.append(list(data.astype(DTYPES[dtype])))
        return value

    def _line(self, text):
        self.lines.append(f"%{len(self.lines)} = {text}")
        return f"%{len(self.lines) - 1}"

    def _op(self, text, shape, dtype, data):
        """A `$` in `text` stands for the result's type."""
        value = Value("", list(shape), dtype, list(data))
        value.name = self._line(text.replace("$", value.type))
        return value

    def _sizes(self, shape):
        return [
            self._line(f"commfuse.extent {n // BATCH * MAX_BATCH}")
            if isinstance(n, Dynamic)
            else str(n)
            for n in shape
        ]

    def _empty(self, shape, dtype):
        sizes = ", ".join(size for size in self._sizes(shape) if "%" in size)
        return self._op(f"tensor.empty({sizes}) : $", shape, dtype, [])

    def _in_groups(self, x, compute):
        """`compute` takes the group's arrays and a member's place."""
        places = {rank: (group, at) for group in self.groups for at, rank in enumerate(group)}
        return [
            compute([x.data[member] for member in places[rank][0]], places[rank][1])
            for rank in range(self.ranks)
        ]

    def gather(self, x, dim):
        text = f"commfuse.all_gather {x.name} dim {dim} over {self.groups} : {x.type} -> $"
        data = self._in_groups(x, lambda all, _: np.concatenate(all, dim))
        return self._op(text, resized(x.shape, dim, self.members), x.dtype, data)

    def scatter(self, x, dim):
        text = f"commfuse.reduce_scatter sum {x.name} dim {dim} over {self.groups} : {x.type} -> $"
        data = self._in_groups(x, lambda all, at: np.split(sum(all), self.members, dim)[at])
        return self._op(text, resized(x.shape, dim, 1 / self.members), x.dtype, data)

    def reshape(self, x, *shape):
        def group(dims):
            return [list(range(len(dims)))]

        data = [array.reshape(shape) for array in x.data]
        if len(x.shape) > 1:
            text = f"tensor.collapse_shape {x.name} {group(x.shape)} : {x.type} into $"
            x = self._op(text, [count(x.shape)], x.dtype, data)
        sizes = ", ".join(self._sizes(shape))
        text = f"tensor.expand_shape {x.name} {group(shape)} output_shape [{sizes}]"
        return self._op(f"{text} : {x.type} into $", shape, x.dtype, data)

    def transpose(self, x, *order):
        shape = [x.shape[dim] for dim in order]
        out = self._empty(shape, x.dtype)
        text = f"linalg.transpose ins({x.name} : {x.type}) outs({out.name} : $)"
        data = [array.transpose(order) for array in x.data]
        return self._op(f"{text} permutation = {list(order)}", shape, x.dtype, data)

    def cast(self, x, dtype):
        if dtype == x.dtype:
            return x
        text = f"arith.{'extf' if dtype == 'f32' else 'truncf'} {x.name} : {x.type} to $"
        return self._op(text, x.shape, dtype, x.data)

    def rejoin(self, x, split, concat):
        """Splits one dimension into a part for each member, and joins them along another."""
        shape = resized(x.shape, split, 1 / self.members)
        parts = []
        for at in range(self.members):
            offsets = [0] * len(shape)
            offsets[split] = times(shape[split], at) if at else 0
            lists = [", ".join(self._sizes(each)) for each in (offsets, shape, [1] * len(shape))]
            text = f"tensor.extract_slice {x.name}[{'] ['.join(lists)}] : {x.type} to $"
            parts.append(self._op(text, shape, x.dtype, []))
        names, types = ", ".join(v.name for v in parts), ", ".join(v.type for v in parts)
        data = [np.concatenate(np.split(array, self.members, split), concat) for array in x.data]
        text = f"tensor.concat dim({concat}) {names} : ({types}) -> $"
        return self._op(text, resized(shape, concat, self.members), x.dtype, data)

    def _generic(self, formula, inputs, body, compute, is_sum=False):
        """`formula` is einsum's. In `body`, the elements are %x0, %x1 and so on, and %y."""
        reads, writes = formula.split("->")
        reads = reads.split(",")
        sizes = {
            letter: size
            for read, x in zip(reads, inputs, strict=True)
            for letter, size in zip(read, x.shape, strict=True)
        }
        shape, dtype = [sizes[letter] for letter in writes], inputs[0].dtype
        out = self._empty(shape, dtype)
        if is_sum:
            zero = self._line(f"arith.constant 0.0 : {dtype}")
            text = f"linalg.fill ins({zero} : {dtype}) outs({out.name} : $) -> $"
            out = self._op(text, shape, dtype, [])
        maps = [f"affine_map<({', '.join(sizes)}) -> ({', '.join(x)})>" for x in [*reads, writes]]
        loops = ['"parallel"' if letter in writes else '"reduction"' for letter in sizes]
        elements = "".join(f"%x{index}: {dtype}, " for index in range(len(inputs)))
        steps = "\n".join(f"{step} : {dtype}" for step in [*body, "linalg.yield %z"])
        text = f"""linalg.generic {{indexing_maps = [{", ".join(maps)}],
            iterator_types = [{", ".join(loops)}]}}
            ins({", ".join(x.name for x in inputs)} : {", ".join(x.type for x in inputs)})
            outs({out.name} : $) {{ ^bb0({elements}%y: {dtype}): {steps} }} -> $"""
        return self._op(text, shape, dtype, map(compute, *(x.data for x in inputs)))

    def einsum(self, formula, x, y):
        body = ["%p = arith.mulf %x0, %x1", "%z = arith.addf %y, %p"]
        return self._generic(formula, [x, y], body, lambda *xs: np.einsum(formula, *xs), True)

    def multiply(self, formula, x, y):
        body = ["%z = arith.mulf %x0, %x1"]
        return self._generic(formula, [x, y], body, lambda *xs: np.einsum(formula, *xs))

    def total(self, formula, x):
        body = ["%z = arith.addf %y, %x0"]
        return self._generic(formula, [x], body, lambda x: np.einsum(formula, x), True)

    def add(self, x, y):
        """`y` has the shape of `x`, or of its last dimensions."""
        letters = "abcde"[: len(x.shape)]
        formula = f"{letters},{letters[-len(y.shape) :]}->{letters}"
        return self._generic(formula, [x, y], ["%z = arith.addf %x0, %x1"], np.add)
