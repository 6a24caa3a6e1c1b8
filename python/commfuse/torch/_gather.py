"""An all-gather and the GEMMs that read it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._ir import Builder, Size, multiply
from ._layout import Layout
from ._products import ProductForm, bind_product, multiply_in_pytorch
from ._region import Issue
from ._site import Turn


class GatherForm(NamedTuple):
    shard: tuple[Size, ...]
    dtype: torch.dtype
    products: tuple[ProductForm, ...]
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
        lhs = builder.flatten(gathered)
        products = [product.emit(builder, lhs, self.dtype) for product in self.products]
        return builder.finish(products + [gathered] * self.returns_gathered)


class Gather(NamedTuple):
    """Takes the shard, then each weight and its bias. Gives the products, then the whole."""

    layout: Layout
    # To which all readers cast the gathered value.
    dtype: torch.dtype
    biased: tuple[bool, ...]
    returns_gathered: bool
    # How often the graph gathered the shard.
    repeats: int

    def run(self, turn: Turn, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        turn.require_elements(tensors)
        shard, operands = tensors[0].to(self.dtype), iter(tensors[1:])
        outer, rows, width = cube = self.layout.measure(shard.shape)
        arguments = [shard.reshape(cube)]
        products = tuple(bind_product(operands, biased, arguments) for biased in self.biased)
        form = GatherForm(self.layout.bound(cube), self.dtype, products, self.returns_gathered)
        turn.agree(form, cube)

        rows *= turn.members
        results = [shard.new_empty(outer * rows, product.columns) for product in products]
        if self.returns_gathered:
            results.append(shard.new_empty(outer, rows, width))
        turn.call(form, arguments, results)
        if self.returns_gathered:
            shape = list(shard.shape) or [1]
            shape[self.layout.dim] *= turn.members
            results[-1] = results[-1].view(shape)
        return results

    def run_in_pytorch(
        self, issue: Issue, members: int, tensors: Sequence[Tensor], sizes: Sequence[Any]
    ) -> list[Tensor]:
        shard, operands = tensors[0].contiguous(), iter(tensors[1:])
        for _ in range(self.repeats):
            whole = issue(torch.ops._c10d_functional.all_gather_into_tensor, shard, members)
        if self.layout.dim != 0:
            parts = whole.unflatten(0, (members, shard.shape[0])).unbind()
            whole = torch.cat(parts, self.layout.dim).contiguous()
        whole = whole.to(self.dtype)
        products = [multiply_in_pytorch(whole.flatten(0, -2), operands, b) for b in self.biased]
        return products + [whole] * self.returns_gathered
