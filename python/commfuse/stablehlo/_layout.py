"""How a global array is spread over the ranks."""

from typing import Any

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir
from numpy.typing import NDArray

from commfuse import Error

from ._tiling import Tiling

DTYPES: dict[str, Any] = {"i1": np.bool_, "bf16": ml_dtypes.bfloat16}
DTYPES |= {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)}
DTYPES |= {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
DTYPES |= {f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}


class Layout:
    def __init__(self, global_type: ir.Type, tiling: Tiling) -> None:
        tensor = ir.RankedTensorType(global_type)
        self.shape = tuple(tensor.shape)
        self.dtype = np.dtype(DTYPES[str(tensor.element_type)])
        local_shape = [size // count for size, count in zip(self.shape, tiling.counts, strict=True)]
        self._slices = [
            tuple(
                slice(at * size, (at + 1) * size)
                for at, size in zip(place, local_shape, strict=True)
            )
            for place in tiling.places
        ]

    def split(self, array: NDArray[Any], name: str) -> list[NDArray[Any]]:
        if array.shape != self.shape or array.dtype != self.dtype:
            raise Error(
                f"{name} must be {self.dtype}{list(self.shape)}, "
                f"not {array.dtype}{list(array.shape)}"
            )
        # A compiled program takes the bits of these as signless integers.
        if self.dtype.kind in "bu":
            array = array.view(f"i{self.dtype.itemsize}")
        return [np.array(array[tile], order="C") for tile in self._slices]

    def join(self, shards: list[NDArray[Any]]) -> NDArray[Any]:
        whole = np.empty(self.shape, self.dtype)
        # Of the ranks that hold one tile, the first counts, as in JAX.
        for tile, shard in reversed(list(zip(self._slices, shards, strict=True))):
            whole[tile] = shard.view(self.dtype)
        return whole
