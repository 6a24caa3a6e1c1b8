"""A sum of all-reduces or of reduce-scatters, with the GEMMs whose sum each one scatters."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._ir import Builder, Size, Value, multiply
from ._layout import Layout
from ._products import ProductForm, bind_product, multiply_in_pytorch
from ._region import Issue
from ._site import Turn

# With the type of their operands. A collective without any reduces a tensor as it is.
Products = tuple[tuple[torch.dtype, ProductForm], ...]


class ReductionForm(NamedTuple):
    scatters: bool
    reduction: str
    result: tuple[Size, ...]
    dtype: torch.dtype
    collectives: tuple[Products, ...]
    adds_first: bool

    def emit(self, members: int) -> str:
        builder = Builder(members)
        if self.adds_first:
            terms = [self._emit_input(builder, products) for products in self.collectives]
            return builder.finish([self._reduce(builder, functools.reduce(builder.add, terms))])
        terms = [self._reduce(builder, self._emit_input(builder, c)) for c in self.collectives]
        return builder.finish([functools.reduce(builder.add, terms)])

    def _emit_input(self, builder: Builder, products: Products) -> Value:
        outer, rows, width = self.result
        if self.scatters:
            rows = multiply(rows, builder.members)
        if not products:
            return builder.argument([outer, rows, width], self.dtype)
        terms = []
        for dtype, product in products:
            lhs = builder.argument([outer, rows, product.k], dtype)
            terms.append(product.emit(builder, builder.flatten(lhs), self.dtype))
        return builder.unflatten(functools.reduce(builder.add, terms), like=lhs)

    def _reduce(self, builder: Builder, value: Value) -> Value:
        operands = f"{self.reduction} {value.name}"
        if self.scatters:
            op = f"commfuse.reduce_scatter {operands} dim 1 {builder.over}"
            return builder.convert(op, value, self.result)
        result = builder.declare(self.result, self.dtype)
        builder.define([result], f"commfuse.all_reduce {operands} {builder.over} : {result.type}")
        return result


class Reduction(NamedTuple):
    """Takes, for each collective, its input or the operands of each of its GEMMs.

    `sizes` is the shape, if any, in which the graph views a sum of GEMMs. It may hold a -1.
    """

    scatters: bool
    reduction: str
    layout: Layout
    dtype: torch.dtype
    # For each collective, whether each of its GEMMs has a bias.
    biased: tuple[tuple[bool, ...], ...]
    # Whether the terms are GEMMs in bf16 that PyTorch runs. The compiler would add those before it
    # reduces, but cannot see them.
    adds_first: bool

    def run(self, turn: Turn, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        turn.require_elements(tensors)
        shape = self._find_shape(tensors, sizes)
        whole = self.layout.measure(shape)
        if self.scatters:
            shape[self.layout.dim] //= turn.members
        cube = self.layout.measure(shape)

        operands, arguments = iter(tensors), list[Tensor]()
        collectives = tuple(_bind(operands, biased, whole, arguments) for biased in self.biased)
        bounds = self.layout.bound(cube)
        form = ReductionForm(
            self.scatters,
            self.reduction,
            bounds,
            self.dtype,
            collectives,
            self.adds_first and turn.may_fuse,
        )
        turn.agree(form, cube)
        result = tensors[0].new_empty(shape, dtype=self.dtype)
        turn.call(form, arguments, [result.view(cube)])
        return [result]

    def _find_shape(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[int]:
        if not self.biased[0]:
            return list(tensors[0].shape)
        matrix = [tensors[0].shape[0], tensors[1].shape[1]]
        return [math.prod(matrix) // -math.prod(sizes) if s == -1 else s for s in sizes] or matrix

    def run_in_pytorch(
        self, issue: Issue, members: int, tensors: Sequence[Tensor], sizes: Sequence[Any]
    ) -> list[Tensor]:
        ops, operands, terms = torch.ops._c10d_functional, iter(tensors), []
        for biased in self.biased:
            products = [
                multiply_in_pytorch(next(operands), next(operands), next(operands) if b else None)
                for b in biased
            ]
            products = [product.to(self.dtype) for product in products]
            value = functools.reduce(torch.add, products) if biased else next(operands)
            value = value.view(sizes) if sizes else value
            if not self.scatters:
                terms.append(issue(ops.all_reduce, value.contiguous(), self.reduction))
                continue
            if (dim := self.layout.dim) != 0:
                parts = value.unflatten(dim, (members, value.shape[dim] // members))
                value = parts.movedim(dim, 0).flatten(0, 1)
            terms.append(
                issue(ops.reduce_scatter_tensor, value.contiguous(), self.reduction, members)
            )
        return [functools.reduce(torch.add, terms)]


def _bind(
    operands: Iterator[Tensor],
    biased: Sequence[bool],
    whole: tuple[int, int, int],
    arguments: list[Tensor],
) -> Products:
    if not biased:
        arguments.append(next(operands).reshape(whole))
    products = []
    for has_bias in biased:
        lhs = next(operands)
        arguments.append(lhs.reshape(*whole[:2], -1))
        products.append((lhs.dtype, bind_product(operands, has_bias, arguments)))
    return tuple(products)
