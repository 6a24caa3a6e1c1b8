"""Finds the GEMMs that read an all-gather."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from ._gather import Gather, Use
from ._graph import (
    Match,
    are_alike,
    are_equal,
    bypass,
    can_run_at,
    have_one_shape,
    is_cast,
    is_clear_between,
    is_reshape,
    is_transpose,
    name_of,
    only_user,
    operand,
    replace_apart,
    result_of,
    skip_reshapes,
    value_of,
)
from ._layout import Layout, is_symbolic
from ._match_gemms import Gemm, explain_unfusable, match_gemm, match_rechunk


class Reader(NamedTuple):
    user: Node
    # What it reads: the gathered value, through reshapes or through transpositions.
    view: Node
    transposed: bool = False


class Taker(NamedTuple):
    gemm: Gemm
    use: Use

    @property
    def operands(self) -> list[Node]:
        """Those beside the gathered one."""
        weight, *bias = self.gemm.operands
        return [self.gemm.lhs if self.use.is_weight else weight, *bias]


class Reading(NamedTuple):
    """One all-gather's readers."""

    whole: Node
    dim: int
    dtype: torch.dtype
    # These are needless once the shard is cast instead.
    casts: list[Node]
    takers: list[Taker]
    # For each other reader, why it is not among the takers.
    obstacles: list[str]

    @property
    def is_lhs(self) -> bool:
        return bool(self.takers) and not self.takers[0].use.is_weight


def match_gather(first: Node, later: Sequence[Node]) -> Match:
    head = _read(first, first)
    collectives, readings = [first], [head]
    # A weight is gathered again to save memory, so only other gathers merge.
    for other in later:
        if not (head.is_lhs and _repeats(first, other)):
            break
        reading = _read(other, first)
        if not reading.is_lhs or (reading.dim, reading.dtype) != (head.dim, head.dtype):
            break
        collectives.append(other)
        readings.append(reading)

    takers = [taker for reading in readings for taker in reading.takers]
    obstacles = [obstacle for reading in readings for obstacle in reading.obstacles]
    results = [[taker.gemm.node] for taker in takers]
    if returns_gathered := bool(obstacles) or not takers:
        results.append([reading.whole for reading in readings])
    for reading in readings:
        for cast in reading.casts[1:]:
            replace_apart(cast, operand(cast))
        for cast in reading.casts:
            _retype(cast, reading.whole)
            bypass(cast, operand(cast))
    layout = Layout.choose(value_of(operand(first)).shape, head.dim, bool(takers))
    if takers and not head.is_lhs:
        layout = layout._replace(varying=None)
    uses = tuple(taker.use for taker in takers)
    return Match(
        Gather(layout, head.dtype, uses, returns_gathered, len(collectives)),
        collectives,
        [operand(first), *(node for taker in takers for node in taker.operands)],
        results,
        gemms=[taker.gemm.node for taker in takers],
        obstacle="" if takers else next(iter(obstacles), "nothing reads the gathered value"),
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


def _list_readers(node: Node, whole: Node, transposed: bool = False) -> Iterator[Reader]:
    for user in node.users:
        if is_transpose(user) and (transposed or have_one_shape(node, whole)):
            yield from _list_readers(user, whole, not transposed)
        elif is_reshape(user) and (not transposed or have_one_shape(user, node)):
            yield from _list_readers(user, whole, transposed)
        else:
            yield Reader(user, node, transposed)


def _retype(cast: Node, whole: Node) -> None:
    """The gather has taken in the cast, so the views between them now have its type."""
    node = cast
    while node is not whole:
        node = operand(node)
        with value_of(node).fake_mode:
            node.meta["val"] = value_of(node).to(value_of(cast).dtype)


def _read(collective: Node, point: Node) -> Reading:
    whole, dim = _find_whole(collective)
    readers, dtype, casts = [*_list_readers(whole, whole)], value_of(whole).dtype, []
    if all(is_cast(reader.user) and not reader.transposed for reader in readers):
        narrow = {value_of(reader.user).dtype for reader in readers}
        if narrow in ({torch.bfloat16}, {torch.float16}):
            [dtype], casts = narrow, [reader.user for reader in readers]
            readers = [reader for cast in casts for reader in _list_readers(cast, whole)]

    takers, obstacles = [], []
    for reader in readers:
        if not (taker := _match_taker(reader, whole)):
            obstacles.append(f"no GEMM takes the gathered rows; they go to {name_of(reader.user)}")
        elif obstacle := _explain_obstacle(taker, point):
            obstacles.insert(0, obstacle)
        else:
            takers.append(taker)
    # In backward, the gathered gradient is also a weight, but its rows are what fuses.
    if 0 < len(lefts := [taker for taker in takers if not taker.use.is_weight]) < len(takers):
        takers, obstacles = lefts, [*obstacles, "it is also a weight"]
    return Reading(whole, dim, dtype, casts, sorted(takers), obstacles)


def _match_taker(reader: Reader, whole: Node) -> Taker | None:
    user, view, transposed = reader
    if not (gemm := match_gemm(user)):
        return None
    shape, has_bias = value_of(whole).shape, gemm.bias is not None
    if gemm.lhs is view and not transposed and len(shape) > 1:
        return Taker(gemm, Use(has_bias)) if are_equal(value_of(view).shape[1], shape[-1]) else None
    if gemm.weight is view and (transposed or have_one_shape(view, whole)):
        return Taker(gemm, Use(has_bias, True, transposed))
    return None


def _explain_obstacle(taker: Taker, point: Node) -> str:
    if not can_run_at(taker.gemm.node, taker.operands, point):
        return "the GEMM's other operand is not ready when the gather starts"
    if taker.use.is_weight and is_symbolic(value_of(taker.gemm.lhs).shape[0]):
        return "it gathers a weight, and the GEMM's rows vary"
    return explain_unfusable(taker.gemm)
