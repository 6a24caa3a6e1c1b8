"""A compiled program, and the ways to run it."""

import json
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _gpus, _runtime
from ._rank import Rank, export
from ._runtime import Error
from ._signature import Function, TensorType
from ._threads import AllGather, run_ranks

Device = Literal["cpu", "cuda", "sim"]
# In the order of CommfuseDevice.
DEVICES = ("cpu", "cuda", "sim")
Tune = Literal["auto", "on", "off"]
# As CommfuseRankOptions has them.
TUNE_MODES = {"auto": 0, "on": 1, "off": 2}
MOST_THREADS = 256


def check_device(device: str) -> None:
    if device not in DEVICES:
        raise Error(f"the device must be cpu, cuda or sim, not {device!r}")


def _make_types(tensors: list[tuple[str, list[int], int]]) -> tuple[TensorType, ...]:
    return tuple(
        TensorType(np.dtype(name), tuple(shape), None if dim < 0 else dim)
        for name, shape, dim in tensors
    )


def _make_dense(tensor: object) -> object:
    if isinstance(tensor, np.ndarray | np.generic):
        return export(np.asarray(tensor, order="C"))
    return tensor


def _digest(tensors: Sequence[Sequence[object]], places: Collection[int]) -> list[int]:
    return [_runtime.hash_bytes(_make_dense(own[place])) for own in tensors for place in places]


class Program:
    """Made by `compile` or `load`."""

    def __init__(self, path: Path, device: Device | None, tune: Tune = "auto") -> None:
        if tune not in TUNE_MODES:
            raise Error(f"`tune` must be auto, on or off, not {tune!r}")
        self._tune = TUNE_MODES[tune]
        self._native = _runtime.Program(str(path))
        self.path = path
        self.device = device or DEVICES[self._native.device]
        check_device(self.device)
        self.ranks = self._native.ranks
        self.target = self._native.target
        self.functions = {
            name: Function(name, _make_types(arguments), _make_types(results), max_batch)
            for name, arguments, results, max_batch, _ in self._native.list_functions()
        }
        # By function and result, the argument that it is the update of, or -1.
        self._updated = {name: places for name, *_, places in self._native.list_functions()}
        # A digest of the tables that `run` has last returned, and their updates so far.
        self._trained: tuple[list[int], int] = [], 0

    def join(
        self,
        rank: int,
        all_gather: Callable[[bytes], Sequence[bytes]],
        *,
        gpu: int = 0,
        share_gpu: bool = False,
        cpu_threads: int = 0,
        timeout_s: float = 60,
        earlier_updates: int = 0,
    ) -> Rank:
        """Makes the caller one of the ranks. Collective.

        `all_gather` returns every rank's bytes in order. It serves only to connect and to close.
        `earlier_updates` is the count of updates that the embedding tables go on from.
        """
        device, timeout_ms = DEVICES.index(self.device), math.ceil(timeout_s * 1000)
        connection = _runtime.Connection(
            self.ranks,
            device,
            rank,
            all_gather,
            timeout_ms,
            gpu,
            share_gpu,
            cpu_threads,
            earlier_updates=earlier_updates,
            tune=self._tune,
        )
        return Rank(_runtime.Rank(self._native, connection, is_shared=False))

    def run(
        self, arguments: Sequence[Sequence[object]], function: str | None = None
    ) -> list[list[NDArray[Any]]]:
        """Runs all ranks as threads, on copies of tensors in the host's memory.

        `arguments[r][i]` is argument i on rank r, and the results are arranged alike.
        """
        signature = self._find(function)
        if self.ranks > MOST_THREADS:
            raise Error(f"one process runs at most {MOST_THREADS} ranks, not {self.ranks}")
        if len(arguments) != self.ranks:
            raise Error(
                f"the program has {self.ranks} ranks, but got arguments for {len(arguments)}"
            )
        inputs = [[*map(_make_dense, own)] for own in arguments]
        batch = _check_arguments(signature, inputs)
        outputs = [
            [np.zeros(signature.shape_at(kind, batch), kind.dtype) for kind in signature.results]
            for _ in inputs
        ]
        shared = self.device == "cuda" and _gpus.survey().gpus < self.ranks
        if shared:
            _gpus.prepare_virtual_ranks()

        # With the same random numbers at each step, a 16-bit table would stop learning.
        tables = {r: a for r, a in enumerate(self._updated[signature.name]) if a >= 0}
        known, updates = self._trained
        updates *= _digest(arguments, tables.values()) == known

        def run_rank(index: int, all_gather: AllGather) -> int:
            gpu = index if self.device == "cuda" and not shared else 0
            rank = self.join(
                index, all_gather, gpu=gpu, share_gpu=shared, earlier_updates=updates
            )._native
            sources = [rank.upload(tensor) for tensor in inputs[index]]
            results = [rank.upload(export(tensor)) for tensor in outputs[index]]
            # On a shared GPU, an allocation would wait for a kernel that waits for this rank.
            all_gather(b"")
            rank.call(signature.name, sources, results)
            for result in results:
                rank.download(result)
            counts = json.loads(rank.report()).get("table_updates", []) if tables else []
            rank.close()
            return max([updates, *(table["updates"] for table in counts)])

        total = max(run_ranks(self.ranks, run_rank))
        if tables:
            self._trained = _digest(outputs, tables), total
        return outputs

    def _find(self, name: str | None) -> Function:
        if name is None and len(self.functions) == 1:
            [name] = self.functions
        if name not in self.functions:
            raise Error(f"`function` must be one of {', '.join(self.functions)}, not {name!r}")
        return self.functions[name]


def _check_arguments(function: Function, arguments: Sequence[Sequence[object]]) -> int:
    """Returns the batch. A rank that was refused later would leave the others waiting."""
    given = [[*map(_runtime.describe, own)] for own in arguments]
    batch = function.find_batch([shape for _, shape in given[0]])
    wanted = [(kind.dtype.name, [*function.shape_at(kind, batch)]) for kind in function.arguments]
    for rank, own in enumerate(given):
        if len(own) != len(wanted):
            raise Error(
                f"rank {rank}: {function.name} has {len(wanted)} argument(s), not {len(own)}"
            )
        for index, (actual, expected) in enumerate(zip(own, wanted, strict=True)):
            if actual != expected:
                raise Error(
                    f"rank {rank}: argument {index} of {function.name} must be "
                    f"{expected[0]}{expected[1]}, but is {actual[0]}{actual[1]}"
                )
    return batch
