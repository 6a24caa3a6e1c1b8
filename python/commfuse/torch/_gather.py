"""An all-gather and the GEMMs that read it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._ir import Builder, Size, Value, multiply
from ._layout import Layout
from ._products import ProductForm, bind_product, multiply_in_pytorch
from ._region import Issue
from ._site import Turn


class Use(NamedTuple):
    """How a GEMM reads the gathered matrix: by default, as its left operand."""

    has_bias: bool
    is_weight: bool = False
    transposed: bool = False


class UseForm(NamedTuple):
    product: ProductForm
    # Those of the left operand, if the gathered matrix is the weight.
    rows: int | None = None

    def emit(self, builder: Builder, matrix: Value) -> Value:
        if self.rows is None:
            return self.product.emit(builder, matrix, matrix.dtype)
        lhs = builder.argument([self.rows, self.product.k], matrix.dtype)
        return self.product.emit_with(builder, lhs, matrix, matrix.dtype)


class GatherForm(NamedTuple):
    shard: tuple[Size, ...]
    has_width: bool
    dtype: torch.dtype
    uses: tuple[UseForm, ...]
    returns_gathered: bool

    def emit(self, members: int) -> str:
        builder = Builder(members)
        shard = builder.argument(self.shard, self.dtype)
        outer, rows, width = self.shard
        gathered = builder.convert(
            f"commfuse.all_gather {shard.name} dim 1 {builder.over}",
            shard,
            [outer, multiply(rows, members), width],
        )
        matrix = builder.flatten(gathered, 2 if self.has_width else 1)
        products = [use.emit(builder, matrix) for use in self.uses]
        return builder.finish(products + [gathered] * self.returns_gathered)


class Gather(NamedTuple):
    """Takes the shard, then each GEMM's other operands. Gives the products, then the whole."""

    layout: Layout
    # To which all readers cast the gathered value.
    dtype: torch.dtype
    uses: tuple[Use, ...]
    returns_gathered: bool
    # How often the graph gathered the shard.
    repeats: int

    def run(self, turn: Turn, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        turn.require_elements(tensors)
        shard, operands = tensors[0].to(self.dtype), iter(tensors[1:])
        cube, shape = self.layout.measure(shard.shape), list(shard.shape) or [1]
        shape[self.layout.dim] *= turn.members
        arguments = [shard.reshape(cube)]
        uses = tuple(_bind(use, shape, operands, arguments) for use in self.uses)
        form = GatherForm(
            self.layout.bound(cube), self.layout.has_width, self.dtype, uses, self.returns_gathered
        )
        turn.agree(form, cube)

        rows = shard.numel() * turn.members // shape[-1]
        products = [shard.new_empty(use.rows or rows, use.product.columns) for use in uses]
        wholes = [shard.new_empty(shape)] if self.returns_gathered else []
        turn.call(form, arguments, products + [w.view(self.layout.measure(shape)) for w in wholes])
        return products + wholes

    def run_in_pytorch(
        self, issue: Issue, members: int, tensors: Sequence[Tensor], sizes: Sequence[Any]
    ) -> list[Tensor]:
        shard, operands = tensors[0].contiguous(), iter(tensors[1:])
        for _ in range(self.repeats):
            whole = issue(torch.ops._c10d_functional.all_gather_into_tensor, shard, members)
        if self.layout.dim != 0:
            parts = whole.unflatten(0, (members, shard.shape[0])).unbind()
            whole = torch.cat(parts, self.layout.dim).contiguous()
        whole, products = whole.to(self.dtype), []
        for use in self.uses:
            pair = (
                (next(operands), whole.t() if use.transposed else whole)
                if use.is_weight
                else (whole.flatten(0, -2), next(operands))
            )
            products.append(multiply_in_pytorch(*pair, next(operands) if use.has_bias else None))
        return products + [whole] * self.returns_gathered


def _bind(
    use: Use, whole: Sequence[int], operands: Iterator[Tensor], arguments: list[Tensor]
) -> UseForm:
    if not use.is_weight:
        return UseForm(bind_product(operands, use.has_bias, arguments))
    arguments.append(lhs := next(operands))
    if use.has_bias:
        arguments.append(next(operands))
    columns = whole[0 if use.transposed else 1]
    return UseForm(ProductForm(columns, lhs.shape[1], use.transposed, use.has_bias), len(lhs))
