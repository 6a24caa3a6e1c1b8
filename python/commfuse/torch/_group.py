"""The ranks of a process group: their votes, and the programs that they have joined."""

import hashlib
import warnings
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import GroupName

from .._runtime import Error, Rank
from ._region import Declined, Form
from ._settings import Settings

# Each program has buffers of its own, and on GPUs a communicator.
MOST_PROGRAMS = 64
MOST_TABLES = 1024
ABSTENTION = 0

# Runs on the hosts, also for GPUs, so it never waits for a stream.
VOTES = """
func.func @vote(%own: tensor<2xi64>) -> tensor<2xi64> {{
  %most = commfuse.all_reduce max %own over [{ranks}] : tensor<2xi64>
  return %most : tensor<2xi64>
}}
func.func @largest(%own: tensor<?xi64> {{commfuse.max_size = {tables}}}) -> tensor<?xi64> {{
  %most = commfuse.all_reduce max %own over [{ranks}] : tensor<?xi64>
  return %most : tensor<?xi64>
}}
"""


def resolve(name: str) -> Any:
    return torch._C._distributed_c10d._resolve_process_group(GroupName(name))


def digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])


class Group:
    """PyTorch compiles each rank alone, so the ranks compare what they are about to call."""

    # It does not refer to its process group, and so ends with it.
    _all: "WeakKeyDictionary[object, dict[torch.device, Group]]" = WeakKeyDictionary()

    @classmethod
    def find(cls, name: str, device: torch.device) -> "Group":
        groups = cls._all.setdefault(resolve(name), {})
        if device not in groups:
            groups[device] = cls(name, device)
        return groups[device]

    def __init__(self, name: str, device: torch.device) -> None:
        """Collective."""
        self._name, self._device = name, device
        self._programs: dict[tuple[Form, Settings], Rank | str] = {}
        self._digests: dict[tuple[Form, Settings], int] = {}
        self._ballot, self._outcome = np.zeros(2, np.int64), np.zeros(2, np.int64)
        text = VOTES.format(ranks=[*range(resolve(name).size())], tables=MOST_TABLES)
        self._votes = self._connect(text, Settings(), "cpu")

    def agree(self, form: Form, settings: Settings, detail: object) -> None:
        """`detail` must be equal on all ranks too. It is made of integers."""
        if (number := self._digests.get((form, settings))) is None:
            number = self._digests[form, settings] = digest((form, settings))
        if not self._vote((number ^ hash(detail)) % 2**62 + 1):
            raise Declined("the ranks differ here in their shapes or their graphs")

    def abstain(self) -> None:
        if not isinstance(self._votes, str):
            self._vote(ABSTENTION)

    def _vote(self, number: int) -> bool:
        self._ballot[:] = number, -number
        try:
            _or_decline(self._votes).call("vote", [self._ballot], [self._outcome])
        except Error as error:
            raise Error(
                f"a rank of process group {self._name} has not reached this collective. It has "
                f"ended, or runs this code without commfuse, which fullgraph=True prevents: {error}"
            ) from None
        highest, negated_lowest = self._outcome.tolist()
        return bool(highest == -negated_lowest)

    def find_largest(self, numbers: Sequence[int]) -> tuple[int, ...]:
        """Collective."""
        own = np.array(numbers, np.int64)
        largest = np.empty_like(own)
        _or_decline(self._votes).call("largest", [own], [largest])
        return tuple(largest.tolist())

    def join(self, form: Form, settings: Settings) -> Rank:
        """Collective, once the ranks have agreed on `form`."""
        if (rank := self._programs.get((form, settings))) is None:
            if len(self._programs) == MOST_PROGRAMS:
                raise Declined(f"the process group already has {MOST_PROGRAMS} programs")
            text = form.emit(resolve(self._name).size())
            rank = self._programs[form, settings] = self._connect(text, settings, self._device.type)
        return _or_decline(rank)

    def _connect(self, text: str, settings: Settings, device: str) -> Rank | str:
        """All ranks succeed, or all get a reason."""
        group, name, place = resolve(self._name), self._name, self._device

        def all_gather(own: bytes) -> list[bytes]:
            # gloo's threads cannot write to the tensors of inference mode.
            with torch.inference_mode(False):
                tensor = torch.tensor([*own], dtype=torch.uint8, device=place)
                parts = [torch.empty_like(tensor) for _ in range(resolve(name).size())]
                dist.all_gather(parts, tensor, resolve(name))
                return [bytes(part.tolist()) for part in parts]

        try:
            try:
                program = settings.compile(text, device)
            except Error:
                all_gather(b"!")
                raise
            if b"!" in (statuses := all_gather(b".")):
                raise Error(f"rank {statuses.index(b'!')} could not compile it")
            return program.join(
                group.rank(),
                all_gather,
                gpu=place.index or 0,
                cpu_threads=torch.get_num_threads(),
                timeout_s=group._get_backend(place).options._timeout.total_seconds(),
            )._native
        except Error as error:
            warnings.warn(f"commfuse leaves collectives to PyTorch: {error}", stacklevel=1)
            return str(error)


def _or_decline(rank: Rank | str) -> Rank:
    if isinstance(rank, str):
        raise Declined(rank)
    return rank
