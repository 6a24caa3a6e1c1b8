"""Recognises GEMMs, and the chunks by which PyTorch moves a collective's dimension to the front."""

import operator
from typing import NamedTuple

import torch
from torch.fx import Node

from ._graph import are_equal, argument, aten, only_user, operand, value_of

SPLITS = {aten.split.Tensor, aten.split_with_sizes.default}


class Gemm(NamedTuple):
    node: Node
    lhs: Node
    weight: Node
    bias: Node | None

    @property
    def operands(self) -> list[Node]:
        """Those beside the left one."""
        return [self.weight, self.bias] if self.bias else [self.weight]


def is_bias(node: object, product: Node) -> bool:
    bias, matrix = value_of(node) if isinstance(node, Node) else None, value_of(product)
    return (
        isinstance(bias, torch.Tensor)
        and bias.dim() == 1
        and bias.dtype == matrix.dtype
        and are_equal(tuple(bias.shape), tuple(matrix.shape[-1:]))
    )


def match_gemm(node: Node) -> Gemm | None:
    if node.target is aten.mm.default:
        return Gemm(node, operand(node, 0), operand(node, 1), None)
    if node.target is aten.addmm.default and not node.kwargs and is_bias(operand(node), node):
        return Gemm(node, operand(node, 1), operand(node, 2), operand(node, 0))
    return None


def explain_unfusable(gemm: Gemm) -> str:
    product = value_of(gemm.node)
    if product.dtype in (torch.bfloat16, torch.float16):
        return ""
    if product.dtype == torch.float32 and product.device.type == "cpu":
        return ""
    return f"a {product.dtype} GEMM on {product.device.type} cannot be fused, so PyTorch runs it"


class Rechunk(NamedTuple):
    """cat(chunk(source, members, split_dim), cat_dim)"""

    source: Node
    split_dim: int
    cat_dim: int


def match_rechunk(cat: Node, members: int) -> Rechunk | None:
    if cat.target is not aten.cat.default or not value_of(cat).is_contiguous():
        return None
    parts = operand(cat)
    if len(parts) != members or parts[0].target is not operator.getitem:
        return None
    split = operand(parts[0])
    if split.target not in SPLITS or not len(value_of(split)) == len(split.users) == members:
        return None
    for index, part in enumerate(parts):
        if part.args != (split, index) or only_user(part) is not cat:
            return None
    rank = value_of(cat).dim()
    dims = argument(split, 2, "dim", 0) % rank, argument(cat, 1, "dim", 0) % rank
    # Across two dimensions, cat takes only equal parts.
    return Rechunk(operand(split), *dims) if dims[0] != dims[1] else None
