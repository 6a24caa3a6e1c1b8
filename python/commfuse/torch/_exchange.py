"""Independent calls of all_to_all_single, one for each table."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import Error
from ._context import is_capturing
from ._ir import Builder, Value, list_types
from ._layout import round_up
from ._region import Issue
from ._site import Turn


class ExchangeForm(NamedTuple):
    # The type and the elements in a row of each table.
    tables: tuple[tuple[torch.dtype, int], ...]
    # The most rows of each that any rank sends or receives. Empty until the ranks have compared.
    capacities: tuple[int, ...] = ()

    def emit(self, members: int) -> str:
        builder, results = Builder(members), list[Value]()
        for (dtype, width), capacity in zip(self.tables, self.capacities, strict=True):
            rows = builder.argument([capacity, width], dtype)
            counts = builder.argument([members], torch.int64)
            received = [builder.declare(value.shape, value.dtype) for value in (rows, counts)]
            builder.define(
                received,
                f"commfuse.all_to_all_v [({rows.name}, {counts.name}) <padded>] {builder.over} "
                f": ({list_types(received)}) -> ({list_types(received)})",
            )
            results += received
        return builder.finish(results)


class Exchange(NamedTuple):
    """Takes the tables. For each, `sizes` has the rows from each member, then those for each."""

    # Whether the sizes can change between calls, so that a program should have room to spare.
    varies: bool

    def run(self, turn: Turn, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        members = turn.members
        incoming, outgoing = zip(*_pair_splits(sizes, members), strict=True)
        for table, counts in zip(tensors, outgoing, strict=True):
            if min(counts) < 0 or sum(counts) != table.shape[0]:
                turn.decline(f"the splits {counts} do not cover a table of {table.shape[0]} rows")
        form = ExchangeForm(tuple((t.dtype, math.prod(t.shape[1:])) for t in tensors))
        if any(width == 0 for _, width in form.tables):
            turn.decline("a table's rows are empty")
        turn.agree(form)
        needs = [max(sum(i), sum(o), 1) for i, o in zip(incoming, outgoing, strict=True)]
        capacities = turn.reserve([*map(round_up, needs)] if self.varies else needs)

        # An even length keeps each table's counts aligned.
        padding = [0] * (members % 2)
        counts = _upload([[*row, *padding] for row in outgoing], turn.device)
        received = torch.empty_like(counts)
        arguments, results = [], []
        for index, (table, capacity) in enumerate(zip(tensors, capacities, strict=True)):
            arguments += [_pad(table, capacity), counts[index, :members]]
            results += [arguments[-2].new_empty(arguments[-2].shape), received[index, :members]]
        turn.call(form._replace(capacities=capacities), arguments, results)
        # On a GPU this would stall the host, and NCCL does not check either.
        if received.is_cpu and (actual := received[:, :members].tolist()) != [*incoming]:
            raise Error(f"all_to_all_single expected the rows {[*incoming]}, but got {actual}")
        return [
            rows[: sum(splits)].view(sum(splits), *table.shape[1:])
            for rows, splits, table in zip(results[::2], incoming, tensors, strict=True)
        ]

    def run_in_pytorch(
        self, issue: Issue, members: int, tensors: Sequence[Tensor], sizes: Sequence[Any]
    ) -> list[Tensor]:
        return [
            issue(torch.ops._c10d_functional.all_to_all_single, table.contiguous(), *splits)
            for table, splits in zip(tensors, _pair_splits(sizes, members), strict=True)
        ]


def _pair_splits(sizes: Sequence[int], members: int) -> Iterator[tuple[list[int], list[int]]]:
    for start in range(0, len(sizes), 2 * members):
        middle = start + members
        yield list(sizes[start:middle]), list(sizes[middle : middle + members])


def _upload(rows: list[list[int]], device: torch.device) -> Tensor:
    """Does not wait for the stream, as a copy from pageable memory would."""
    if device.type == "cpu":
        return torch.tensor(rows)
    if not is_capturing(device):
        return torch.tensor(rows, pin_memory=True).to(device, non_blocking=True)
    # A graph would read the host's memory at every launch, but keeps a kernel's arguments.
    counts = torch.empty(len(rows), len(rows[0]), dtype=torch.int64, device=device)
    for place, count in zip(counts.view(-1), itertools.chain(*rows), strict=True):
        place.fill_(count)
    return counts


def _pad(table: Tensor, capacity: int) -> Tensor:
    rows = table.reshape(len(table), math.prod(table.shape[1:]))
    if len(rows) == capacity:
        return rows
    padded = rows.new_empty(capacity, rows.shape[1])
    padded[: len(rows)] = rows
    return padded
