"""The types that a program's functions take and give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TensorType:
    dtype: np.dtype[Any]
    # At the largest batch.
    shape: tuple[int, ...]
    # The dimension that is in proportion to the batch, if any.
    batch_dimension: int | None


@dataclass(frozen=True)
class Function:
    name: str
    arguments: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    max_batch: int

    def find_batch(self, argument_shapes: Sequence[Sequence[int]]) -> int:
        """The batch that is nearest to the first argument that varies."""
        for kind, shape in zip(self.arguments, argument_shapes, strict=False):
            if (dim := kind.batch_dimension) is not None and dim < len(shape):
                return min(max(shape[dim] * self.max_batch // kind.shape[dim], 1), self.max_batch)
        return self.max_batch

    def shape_at(self, kind: TensorType, batch: int) -> tuple[int, ...]:
        return tuple(
            size * batch // self.max_batch if dim == kind.batch_dimension else size
            for dim, size in enumerate(kind.shape)
        )
