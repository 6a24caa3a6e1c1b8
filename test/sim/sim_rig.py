"""Runs PTX on the simulator, with NumPy arrays for device memory."""

import ctypes
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

BUILD = Path(__file__).resolve().parents[2] / os.environ.get("COMMFUSE_BUILD_DIR", "build")

# One seed for each style of schedule.
SEEDS = range(4)


class SimulatorError(Exception):
    """A refused call, a failed check, or a stuck machine."""


@dataclass(frozen=True)
class Buffer:
    address: int
    like: Array


Argument = Buffer | np.generic | bytes


def poison(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """For results: an element that no thread stores stays a NaN."""
    return np.full(shape, np.nan).astype(dtype)


def _bytes_of(argument: Argument) -> bytes:
    if isinstance(argument, Buffer):
        return np.uint64(argument.address).tobytes()
    return argument.tobytes() if isinstance(argument, np.generic) else argument


def _in_three_dimensions(dims: Sequence[int]) -> list[int]:
    return [*dims, 1, 1][:3]


class Rig:
    """A fresh machine, which replaces the previous one."""

    def __init__(self, seed: int = 0, gpus: int = 1) -> None:
        self._library = ctypes.CDLL(str(BUILD / "lib" / "libcommfuse_sim_rig_c.so"))
        self._call("rigOpen", gpus, seed)

    def _call(self, name: str, *arguments: Any) -> None:
        function = getattr(self._library, name)
        function.restype = ctypes.c_char_p
        if message := function(*(ctypes.c_uint64(a) if type(a) is int else a for a in arguments)):
            raise SimulatorError(message.decode())

    def upload(self, values: Array, gpu: int = 0) -> Buffer:
        address = ctypes.c_uint64()
        self._call("rigUpload", gpu, values.tobytes(), values.nbytes, ctypes.byref(address))
        return Buffer(address.value, values)

    def download(self, buffer: Buffer) -> Array:
        """Finishes all work first."""
        self._call("rigFinish")
        values = np.empty(buffer.like.shape, buffer.like.dtype)
        self._call("rigDownload", values.ctypes.data, buffer.address, values.nbytes)
        return values

    def tensor_map(self, buffer: Buffer, box: Sequence[int], swizzle_bytes: int) -> bytes:
        """`box` is in NumPy's order of dimensions."""
        tensor, unused = buffer.like, [0] * (5 - len(box))
        tiling = struct.pack(
            "Q8I5Q",
            *(buffer.address, tensor.itemsize, swizzle_bytes, tensor.ndim),
            *(*reversed(box), *unused, *reversed(tensor.shape), *unused),
        )
        encoded = ctypes.create_string_buffer(128)
        self._call("rigEncode", encoded, tiling)
        return encoded.raw

    def launch(
        self,
        ptx: str,
        name: str,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[Argument],
        shared_bytes: int = 0,
        gpu: int = 0,
    ) -> None:
        shape = (ctypes.c_uint * 7)(
            *_in_three_dimensions(grid), *_in_three_dimensions(block), shared_bytes
        )
        parameters = (ctypes.c_char_p * len(arguments))(*map(_bytes_of, arguments))
        self._call("rigLaunch", gpu, ptx.encode(), name.encode(), shape, parameters)
