"""Writes the MLIR function of a region."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

TYPES = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float64: "f64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


class UpTo(NamedTuple):
    """A size that varies from call to call."""

    bound: int


Size = int | UpTo


def multiply(*sizes: Size) -> Size:
    product = math.prod(size.bound if isinstance(size, UpTo) else size for size in sizes)
    return UpTo(product) if any(isinstance(size, UpTo) for size in sizes) else product


class Value(NamedTuple):
    name: str
    shape: tuple[Size, ...]
    dtype: torch.dtype

    @property
    def type(self) -> str:
        sizes = "".join("?x" if isinstance(size, UpTo) else f"{size}x" for size in self.shape)
        return f"tensor<{sizes}{TYPES[self.dtype]}>"


def list_names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def list_types(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)


class Builder:
    def __init__(self, members: int) -> None:
        self.members = members
        self.over = f"over [{[*range(members)]}]"
        self._arguments: list[str] = []
        self._lines: list[str] = []
        self._values = 0

    def declare(self, shape: Sequence[Size], dtype: torch.dtype) -> Value:
        self._values += 1
        return Value(f"%v{self._values}", tuple(shape), dtype)

    def argument(self, shape: Sequence[Size], dtype: torch.dtype) -> Value:
        value = self.declare(shape, dtype)
        bounds = [f" {{commfuse.max_size = {s.bound}}}" for s in shape if isinstance(s, UpTo)]
        self._arguments.append(f"{value.name}: {value.type}{''.join(bounds)}")
        return value

    def define(self, results: Sequence[Value], op: str) -> None:
        self._lines.append(f"  {list_names(results)} = {op}\n")

    def convert(self, op: str, source: Value, shape: Sequence[Size]) -> Value:
        """For the ops whose syntax ends in `: source type -> result type`."""
        result = self.declare(shape, source.dtype)
        self.define([result], f"{op} : {source.type} -> {result.type}")
        return result

    def add(self, left: Value, right: Value) -> Value:
        total = self.declare(left.shape, left.dtype)
        op = "arith.addf" if left.dtype.is_floating_point else "arith.addi"
        self.define([total], f"{op} {left.name}, {right.name} : {left.type}")
        return total

    def flatten(self, cube: Value, at: int = 2) -> Value:
        """The dimensions from `at` on become the columns."""
        matrix = self.declare([multiply(*cube.shape[:at]), multiply(*cube.shape[at:])], cube.dtype)
        groups = [[*range(at)], [*range(at, 3)]]
        self.define(
            [matrix], f"tensor.collapse_shape {cube.name} {groups} : {cube.type} into {matrix.type}"
        )
        return matrix

    def unflatten(self, matrix: Value, like: Value) -> Value:
        cube = self.declare([*like.shape[:2], matrix.shape[1]], matrix.dtype)
        sizes = ", ".join(self._spell_size(like, dim) for dim in (0, 1))
        self.define(
            [cube],
            f"tensor.expand_shape {matrix.name} [[0, 1], [2]] "
            f"output_shape [{sizes}, {matrix.shape[1]}] : {matrix.type} into {cube.type}",
        )
        return cube

    def _spell_size(self, value: Value, dim: int) -> str:
        if not isinstance(value.shape[dim], UpTo):
            return str(value.shape[dim])
        index, size = self.declare([], torch.int64), self.declare([], torch.int64)
        self.define([index], f"arith.constant {dim} : index")
        self.define([size], f"tensor.dim {value.name}, {index.name} : {value.type}")
        return size.name

    def finish(self, results: Sequence[Value]) -> str:
        return (
            f"func.func @main({', '.join(self._arguments)}) -> ({list_types(results)}) {{\n"
            f"{''.join(self._lines)}  return {list_names(results)} : {list_types(results)}\n}}\n"
        )
