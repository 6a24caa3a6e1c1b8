"""Finds the GEMMs that read an all-gather."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from ._gather import Gather
from ._graph import (
    Match,
    are_alike,
    are_equal,
    can_run_at,
    have_one_shape,
    is_cast,
    is_clear_between,
    is_reshape,
    name_of,
    only_user,
    operand,
    result_of,
    skip_reshapes,
    value_of,
)
from ._layout import Layout
from ._match_gemms import Gemm, explain_unfusable, match_gemm, match_rechunk


class Reading(NamedTuple):
    """One all-gather's readers."""

    whole: Node
    dim: int
    dtype: torch.dtype
    # These are needless once the shard is cast instead.
    casts: list[Node]
    gemms: list[Gemm]
    # For each other reader, why it is not among the GEMMs.
    obstacles: list[str]


def match_gather(first: Node, later: Sequence[Node]) -> Match:
    head = _read(first, first)
    collectives, readings = [first], [head]
    for other in later:
        if not (head.gemms and _repeats(first, other)):
            break
        reading = _read(other, first)
        if not reading.gemms or (reading.dim, reading.dtype) != (
            head.dim,
            head.dtype,
        ):
            break
        collectives.append(other)
        readings.append(reading)

    gemms = [gemm for reading in readings for gemm in reading.gemms]
    obstacles = [obstacle for reading in readings for obstacle in reading.obstacles]
    results = [[gemm.node] for gemm in gemms]
    if returns_gathered := bool(obstacles) or not gemms:
        results.append([reading.whole for reading in readings])
    for cast in (cast for reading in readings for cast in reading.casts):
        cast.replace_all_uses_with(operand(cast))
        cast.graph.erase_node(cast)
    region = Gather(
        Layout.choose(value_of(operand(first)).shape, head.dim, bool(gemms)),
        head.dtype,
        tuple(gemm.bias is not None for gemm in gemms),
        returns_gathered,
        len(collectives),
    )
    return Match(
        region,
        collectives,
        [operand(first), *(node for gemm in gemms for node in gemm.operands)],
        results,
        gemms=[gemm.node for gemm in gemms],
        obstacle="" if gemms else next(iter(obstacles), "nothing reads the gathered value"),
    )


def _repeats(first: Node, other: Node) -> bool:
    return (
        are_alike(first, other)
        and skip_reshapes(operand(first)) is skip_reshapes(operand(other))
        and have_one_shape(operand(first), operand(other))
        and is_clear_between(first, other)
    )


def _find_whole(collective: Node) -> tuple[Node, int]:
    """The gathered value, and the dimension that the user asked for."""
    result = result_of(collective)
    if (split := only_user(result)) and split.users:
        cat = only_user(next(iter(split.users)))
        found = cat and match_rechunk(cat, operand(collective, 1))
        if cat and found and found.source is result and found.split_dim == 0:
            return cat, found.cat_dim
    return result, 0


def _list_readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each op that reads `node` through reshapes, with the view that it reads."""
    for user in node.users:
        if is_reshape(user):
            yield from _list_readers(user)
        else:
            yield user, node


def _read(collective: Node, point: Node) -> Reading:
    whole, dim = _find_whole(collective)
    readers, dtype, casts = [*_list_readers(whole)], value_of(whole).dtype, []
    if all(is_cast(user) for user, _ in readers):
        narrow = {value_of(user).dtype for user, _ in readers}
        if narrow in ({torch.bfloat16}, {torch.float16}):
            [dtype], casts = narrow, [user for user, _ in readers]
            readers = [reader for cast in casts for reader in _list_readers(cast)]

    gemms, obstacles = [], []
    for user, view in readers:
        if not (gemm := match_gemm(user)) or gemm.lhs is not view:
            obstacles.append(f"no GEMM takes the gathered rows; they go to {name_of(user)}")
        elif obstacle := _explain_obstacle(gemm, value_of(operand(collective)).shape, dim, point):
            obstacles.insert(0, obstacle)
        else:
            gemms.append(gemm)
    return Reading(whole, dim, dtype, casts, sorted(gemms), obstacles)


def _explain_obstacle(gemm: Gemm, shard: Sequence[int], dim: int, point: Node) -> str:
    if dim >= len(shard) - 1 or not are_equal(value_of(gemm.lhs).shape[1], shard[-1]):
        return "it gathers the dimension that the GEMM sums over, not rows"
    if not can_run_at(gemm.node, gemm.operands, point):
        return "the GEMM's weight is not ready when the gather starts"
    return explain_unfusable(gemm)
