"""A GEMM's weight and bias, on their way from PyTorch's tensors to a program's arguments."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ._ir import Builder, Value, list_names, list_types


class ProductForm(NamedTuple):
    columns: int
    k: int
    transposed: bool
    has_bias: bool

    def emit(self, builder: Builder, lhs: Value, dtype: torch.dtype) -> Value:
        shape = (self.columns, self.k) if self.transposed else (self.k, self.columns)
        return self.emit_with(builder, lhs, builder.argument(shape, lhs.dtype), dtype)

    def emit_with(self, builder: Builder, lhs: Value, weight: Value, dtype: torch.dtype) -> Value:
        operands = [lhs, weight]
        op = f"commfuse.gemm {list_names(operands)}{' transposed' * self.transposed}"
        if self.has_bias:
            operands.append(builder.argument([self.columns], dtype))
            op += f" bias {operands[-1].name}"
        product = builder.declare([lhs.shape[0], self.columns], dtype)
        builder.define([product], f"{op} : ({list_types(operands)}) -> {product.type}")
        return product


def bind_product(tensors: Iterator[Tensor], has_bias: bool, arguments: list[Tensor]) -> ProductForm:
    """Moves a weight and its bias to `arguments`, in the layout that needs no copy."""
    weight = next(tensors)
    k, columns = weight.shape
    transposed = not weight.is_contiguous()
    arguments.append(weight.t() if transposed else weight)
    if has_bias:
        arguments.append(next(tensors))
    return ProductForm(columns, k, transposed, has_bias)


def multiply_in_pytorch(lhs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(lhs, weight) if bias is None else torch.addmm(bias, lhs, weight)
