"""Any tensor as outer x rows x width, where a collective works on the rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import torch

from ._ir import Size, UpTo

# Sizes up to this share one program, and larger ones one for each power of two.
SMALLEST_BOUND = 64


def is_symbolic(size: object) -> TypeGuard[torch.SymInt]:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def round_up(size: int) -> int:
    return max(SMALLEST_BOUND, 1 << (size - 1).bit_length())


class Layout(NamedTuple):
    dim: int
    # Whether the last dimension stays apart from the rows.
    has_width: bool
    # A program has one size that varies. Each value of another has a program of its own.
    varying: int | None

    @classmethod
    def choose(cls, shape: Sequence[int | torch.SymInt], dim: int, has_gemms: bool) -> "Layout":
        """`shape` is the graph's, with its symbols."""
        varies = [*map(is_symbolic, shape)]
        has_width = dim < len(shape) - 1 and (has_gemms or not varies[-1])
        # A GEMM's K cannot vary.
        if any(varies[dim : len(shape) - has_width]) and (has_width or not has_gemms):
            return cls(dim, has_width, 1)
        return cls(dim, has_width, 0 if any(varies[:dim]) else None)

    def measure(self, shape: Sequence[int]) -> tuple[int, int, int]:
        rows = math.prod(shape[self.dim : len(shape) - self.has_width])
        return math.prod(shape[: self.dim]), rows, shape[-1] if self.has_width else 1

    def bound(self, sizes: tuple[int, int, int]) -> tuple[Size, ...]:
        return tuple(UpTo(round_up(s)) if i == self.varying else s for i, s in enumerate(sizes))
