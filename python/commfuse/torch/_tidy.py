"""Removes what tracing leaves between a collective and its readers."""

import functools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ._graph import (
    are_equal,
    aten,
    bypass,
    functional,
    have_one_shape,
    only_user,
    operand,
    value_of,
)
from ._layout import is_symbolic

WAIT = functional.wait_tensor.default


def tidy(graph: Graph) -> None:
    _derive_sizes(graph)
    for node in [*graph.nodes]:
        # Tracing adds a wait of its own to the user's.
        if node.target is WAIT and operand(node).target is WAIT:
            bypass(node, operand(node))
        elif node.target is aten.copy.default and _only_moves_a_result(node):
            bypass(node, operand(node, 1))
    # Dead copies of a forward GEMM would count as its readers.
    graph.eliminate_dead_code()


def _derive_sizes(graph: Graph) -> None:
    """A tensor that is asked for its size would have to exist, so the inputs' sizes give it."""
    known: dict[Any, Node] = {}

    def derive(size: Any) -> Node | int | None:
        if size.is_Integer or size in known:
            return known.get(size) or int(size)
        terms = [*map(derive, size.args)]
        if not (size.is_Add or size.is_Mul) or None in terms:
            return None
        combine = operator.add if size.is_Add else operator.mul
        return functools.reduce(functools.partial(_compute, graph, combine), terms)

    for node in [*graph.nodes]:
        if not is_symbolic(size := node.meta.get("val")):
            continue
        with graph.inserting_before(node):
            if node.target is aten.sym_size.int and isinstance(
                same := derive(size.node.expr), Node
            ):
                bypass(node, same)
            else:
                known.setdefault(size.node.expr, node)


def _compute(graph: Graph, combine: Any, *terms: Any) -> Node:
    node = graph.call_function(combine, terms)
    node.meta["val"] = combine(*torch.fx.map_arg(terms, value_of))
    return node


def _only_moves_a_result(copy: Node) -> bool:
    """The collectives of torch.distributed work in place, and are traced with such a copy."""
    source = operand(copy, 1)
    return (
        isinstance(source, Node)
        and source.target is WAIT
        and only_user(source) is copy
        and have_one_shape(source, copy)
        and are_equal(value_of(source).stride(), value_of(copy).stride())
        and value_of(source).dtype == value_of(copy).dtype
        and value_of(source).device == value_of(copy).device
        and are_equal(value_of(copy).storage_offset(), 0)
    )
