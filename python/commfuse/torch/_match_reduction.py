"""Finds the GEMMs before a reduce-scatter, and reductions whose results are added."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ._graph import (
    VIEWS,
    Match,
    are_alike,
    are_equal,
    aten,
    bypass,
    functional,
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
from ._match_gemms import Gemm, explain_unfusable, is_bias, match_gemm, match_rechunk
from ._reduction import Reduction


class Obstacle(Exception):
    """Why a reduce-scatter's input is no sum of GEMMs."""


class Term(NamedTuple):
    """One collective's input."""

    whole: Node
    dim: int
    gemms: list[Gemm]
    obstacle: str = ""

    @property
    def tensors(self) -> list[Node]:
        return [node for gemm in self.gemms for node in (gemm.lhs, *gemm.operands)] or [self.whole]


def match_reduction(first: Node, later: Sequence[Node]) -> Match:
    collectives, terms = [first], [_find_term(first)]
    for other in later:
        if not are_alike(first, other) or not _can_add(terms[0], term := _find_term(other), first):
            break
        if not is_clear_between(first, other) or not _absorb_add(collectives[-1], other):
            break
        collectives.append(other)
        terms.append(term)

    whole, dim, gemms, obstacle = terms[0]
    region = Reduction(
        first.target is functional.reduce_scatter_tensor.default,
        operand(first, 1),
        Layout.choose(value_of(whole).shape, dim, bool(gemms)),
        value_of(whole).dtype,
        tuple(tuple(gemm.bias is not None for gemm in term.gemms) for term in terms),
        len(terms) > 1 and not gemms and all(_is_bf16_product(term.whole) for term in terms),
    )
    return Match(
        region,
        collectives[::-1],
        [node for term in terms for node in term.tensors],
        [[result_of(collectives[-1])]],
        _find_sizes(whole) if gemms else [],
        [gemm.node for term in terms for gemm in term.gemms],
        obstacle,
    )


def _find_term(collective: Node) -> Term:
    whole, dim = operand(collective), 0
    if collective.target is functional.all_reduce.default:
        return Term(whole, dim, [])
    found = match_rechunk(whole, operand(collective, 2))
    if found and found.cat_dim == 0 and only_user(whole) and is_clear_between(whole, collective):
        whole, dim = found.source, found.split_dim
    try:
        gemms = _find_gemms(whole)
        for gemm in gemms:
            _check(gemm, value_of(whole).shape, dim, collective)
    except Obstacle as obstacle:
        return Term(whole, dim, [], str(obstacle))
    return Term(whole, dim, gemms)


def _is_bf16_product(node: Node) -> bool:
    return value_of(node).dtype == torch.bfloat16 and bool(match_gemm(skip_reshapes(node)))


def _is_add(node: Node) -> bool:
    return node.target is aten.add.Tensor and not node.kwargs


def _is_plain_sum(node: Node) -> bool:
    """Neither broadcasts nor promotes."""
    if not _is_add(node) or len(node.all_input_nodes) != 2:
        return False
    return value_of(node).is_contiguous() and all(
        isinstance(value_of(term), torch.Tensor)
        and value_of(term).dtype == value_of(node).dtype
        and have_one_shape(term, node)
        for term in node.all_input_nodes
    )


def _find_gemms(node: Node) -> list[Gemm]:
    """The GEMMs that `node` is the sum of."""
    if gemm := match_gemm(node):
        gemms = [gemm]
    elif is_reshape(node):
        gemms = _find_gemms(operand(node))
    elif _is_plain_sum(node):
        gemms = _find_gemms(operand(node, 0)) + _find_gemms(operand(node, 1))
    elif is_cast(node) and value_of(node).dtype == torch.float32:
        gemms = _find_gemms(operand(node))
        if any(gemm.bias for gemm in gemms):
            raise Obstacle("a GEMM with a bias is cast before it is scattered")
    elif _is_add(node) and is_bias(operand(node, 1), operand(node)):
        gemms = _find_gemms(operand(node))
        if gemms[0].bias or not is_bias(operand(node, 1), gemms[0].node):
            raise Obstacle("the vector that is added to the product cannot be its bias")
        gemms[0] = gemms[0]._replace(bias=operand(node, 1))
    else:
        raise Obstacle(f"no GEMM makes the scattered value; it comes from {name_of(node)}")
    if not only_user(node):
        raise Obstacle("the whole product is also needed elsewhere")
    return gemms


def _check(gemm: Gemm, shape: Sequence[int], dim: int, collective: Node) -> None:
    if dim >= len(shape) - 1 or not are_equal(value_of(gemm.node).shape[1], shape[-1]):
        raise Obstacle("it scatters the GEMM's columns, not its rows")
    if not is_clear_between(gemm.node, collective):
        raise Obstacle("a tensor changes in place between the GEMM and the scatter")
    if reason := explain_unfusable(gemm):
        raise Obstacle(reason)


def _find_sizes(node: Node) -> list[Any]:
    """The shape in which a sum of GEMMs is viewed. Empty if it stays a matrix."""
    while node.target not in VIEWS:
        if match_gemm(node):
            return []
        node = operand(node)
    return list(operand(node, 1))


def _can_add(first: Term, other: Term, collective: Node) -> bool:
    return (
        operand(collective, 1) == "sum"
        and (first.dim, bool(first.gemms)) == (other.dim, bool(other.gemms))
        and have_one_shape(first.whole, other.whole)
    )


def _follow_reshapes(collective: Node) -> Node:
    node = result_of(collective)
    while (user := only_user(node)) and is_reshape(user):
        node = user
    return node


def _absorb_add(earlier: Node, later: Node) -> bool:
    """If the results are only added, lets the later one stand for their sum."""
    left, right = _follow_reshapes(earlier), _follow_reshapes(later)
    add = only_user(left)
    if not add or add is not only_user(right) or not _is_plain_sum(add):
        return False
    bypass(add, right)
    return True
