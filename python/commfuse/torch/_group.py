"""The ranks of a process group: their votes, and the programs that they have joined."""

import contextlib
import hashlib
import threading
import warnings
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .._program import Program
from .._runtime import Error, Rank
from ._context import Context, DeviceContext, Loaded, gather_bytes, is_capturing, resolve
from ._region import Declined, Form
from ._settings import Settings
from ._simulation import SimulatedContext
from ._votes import Votes

T = TypeVar("T")

MOST_TABLES = 1024

# Runs on the hosts, also for GPUs, so it never waits for a stream.
LARGEST = """
func.func @largest(%own: tensor<?xi64> {{commfuse.max_size = {tables}}}) -> tensor<?xi64> {{
  %most = commfuse.all_reduce max %own over [{ranks}] : tensor<?xi64>
  return %most : tensor<?xi64>
}}
"""


def digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])


@dataclass
class Joined:
    # Or why no rank has it, or None once this rank has closed it.
    loaded: Loaded | str | None
    # The sites that have called it, and whose graphs are still there.
    users: set[object] = field(default_factory=set)
    # A CUDA graph may outlive those, and nothing tells when it ends.
    is_captured: bool = False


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

    @classmethod
    def release(cls, users: Sequence[object]) -> None:
        """Frees what only these have used. The garbage collector may call it at any time."""
        for groups in [*cls._all.values()]:
            for group in [*groups.values()]:
                group._released.extend(users)
                if group.in_use.acquire(blocking=False):
                    try:
                        group._close_unused()
                    finally:
                        group.in_use.release()

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        # Held from a vote to the end of its call.
        self.in_use = threading.Lock()
        self._contexts: dict[str, Context] = {}
        # In one order on all ranks.
        self._programs: dict[tuple[Form, Settings], Joined] = {}
        self._digests: dict[tuple[Form, Settings], int] = {}
        self._released = deque[object]()
        # Those that another rank has closed.
        self._forgotten: list[Joined] = []
        self._has_closed = False
        self._votes = Votes(name, device.type)
        # The program LARGEST, or why there is none. The first vote that passes joins it.
        self._largest: Rank | str | None = None

    def agree(self, form: Form, settings: Settings, detail: object) -> None:
        """`detail` must be equal on all ranks too. It is made of integers."""
        if (number := self._digests.get((form, settings))) is None:
            number = self._digests[form, settings] = digest((form, settings))
        self.vote(number ^ hash(detail))

    def abstain(self) -> None:
        self._votes.abstain()

    def vote(self, ballot: int) -> None:
        """Raises `Declined` unless all ranks cast this ballot now."""
        if self._released or self._forgotten:
            self._close_unused()
        if not self._votes.cast(ballot, self._has_closed):
            raise Declined(self._votes.reason)
        if self._largest is None:
            text = LARGEST.format(ranks=[*range(resolve(self._name).size())], tables=MOST_TABLES)
            try:
                context = DeviceContext(self._name, self._device, "cpu")
                self._largest = context.join(self._compile(text, Settings(), "cpu"))
            except Error as error:
                self._largest = _warn(error)
        _or_decline(self._largest)
        if self._votes.has_news:
            self._forget_closed()

    def find_largest(self, numbers: Sequence[int]) -> tuple[int, ...]:
        """Collective."""
        own = np.array(numbers, np.int64)
        largest = np.empty_like(own)
        for start in range(0, len(own), MOST_TABLES):
            part = slice(start, start + MOST_TABLES)
            assert isinstance(self._largest, Rank)
            self._largest.call("largest", [own[part]], [largest[part]])
        return tuple(largest.tolist())

    def call(
        self,
        user: object,
        form: Form,
        settings: Settings,
        arguments: Sequence[Tensor],
        results: Sequence[Tensor],
    ) -> Counter[str] | None:
        """Collective, once the ranks have agreed on `form`. Returns what `Loaded.call` does."""
        captures = is_capturing(self._device)
        if (joined := self._programs.get((form, settings))) is None:
            if captures:
                raise Declined("its first call is within the capture of a CUDA graph")
            joined = self._programs[form, settings] = Joined(self._load(form, settings))
        joined.users.add(user)
        joined.is_captured |= captures
        assert joined.loaded is not None
        return _or_decline(joined.loaded).call("main", arguments, results)

    def _close_unused(self) -> None:
        # Freeing memory would spoil the capture.
        if is_capturing(self._device):
            return
        while self._forgotten:
            _close(self._forgotten.pop())
        released = {self._released.popleft() for _ in range(len(self._released))}
        for joined in self._programs.values():
            joined.users -= released
            if joined.loaded is not None and not joined.users and not joined.is_captured:
                _close(joined)
                self._has_closed = True

    def _forget_closed(self) -> None:
        """Collective. Graphs end at other times on other ranks, and all must load it anew."""
        closed = self.find_largest([joined.loaded is None for joined in self._programs.values()])
        for key, is_closed in zip([*self._programs], closed, strict=True):
            if is_closed:
                self._forgotten.append(self._programs.pop(key))
        self._has_closed = False
        self._close_unused()

    def _compile(self, text: str, settings: Settings, kind: str) -> Program:
        """Collective. All ranks succeed, or all raise `Error`."""
        try:
            program = settings.compile(text, kind)
        except Error:
            gather_bytes(self._name, self._device, b"!")
            raise
        if b"!" in (statuses := gather_bytes(self._name, self._device, b".")):
            raise Error(f"rank {statuses.index(b'!')} could not compile it")
        return program

    def _load(self, form: Form, settings: Settings) -> Loaded | str:
        kind = settings.find_device(self._device.type)
        try:
            program = self._compile(form.emit(resolve(self._name).size()), settings, kind)
            context = self._contexts.pop(kind, None) or (
                SimulatedContext(self._name)
                if kind == "sim"
                else DeviceContext(self._name, self._device, kind)
            )
            loaded = context.load(program)
        except Error as error:
            return _warn(error)
        # One that has failed is not put back.
        self._contexts[kind] = context
        return loaded


def _close(joined: Joined) -> None:
    loaded, joined.loaded = joined.loaded, None
    if loaded is not None and not isinstance(loaded, str):
        # A failure stays with the context, whose next call reports it.
        with contextlib.suppress(Error):
            loaded.close()


def _warn(error: Error) -> str:
    warnings.warn(f"commfuse leaves collectives to PyTorch: {error}", stacklevel=1)
    return str(error)


def _or_decline(outcome: T | str) -> T:
    if isinstance(outcome, str):
        raise Declined(outcome)
    return outcome
