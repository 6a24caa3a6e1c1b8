"""Finds the calls of all_to_all_single that could all start at once."""

from collections.abc import Sequence

from torch.fx import Node

from ._exchange import Exchange
from ._graph import Match, can_run_at, operand, result_of, value_of
from ._group import MOST_TABLES
from ._layout import is_symbolic


def _list_inputs(collective: Node) -> list[Node | int]:
    return [operand(collective), *operand(collective, 1), *operand(collective, 2)]


def match_exchange(first: Node, later: Sequence[Node], may_reorder: bool = False) -> Match:
    """If they may pass each other, the counts of all tables travel together, and then the rows."""
    collectives = [first]
    for other in later:
        if other.target is not first.target or other.args[-1] != first.args[-1]:
            break
        if len(collectives) < MOST_TABLES and can_run_at(other, _list_inputs(other), first):
            collectives.append(other)
        elif not may_reorder:
            break
    tables = [operand(collective) for collective in collectives]
    sizes = [size for collective in collectives for size in _list_inputs(collective)[1:]]
    varies = any(isinstance(size, Node) and is_symbolic(value_of(size)) for size in sizes)
    results = [[result_of(collective)] for collective in collectives]
    return Match(Exchange(varies), collectives, tables, results, sizes)
