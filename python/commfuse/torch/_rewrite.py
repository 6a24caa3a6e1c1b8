"""Replaces each collective of a graph, with its GEMMs, by a call of a region."""

import copy
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from . import _plan
from ._context import resolve
from ._graph import (
    Match,
    find_late_producers,
    functional,
    is_collective,
    is_movable,
    locate,
    may_communicate,
    name_of,
    operand,
    replace_apart,
    result_of,
    value_of,
)
from ._group import digest
from ._ir import TYPES
from ._match_exchange import match_exchange
from ._match_gather import match_gather
from ._match_reduction import match_reduction
from ._settings import Settings
from ._site import REGION, Reordering, Site, register
from ._tidy import tidy

# A matcher gets a collective and those that follow it, which it may take too.
Matcher = Callable[[Node, Sequence[Node]], Match]
MATCHERS: dict[object, tuple[str, Matcher]] = {
    functional.all_gather_into_tensor.default: ("all_gather_gemm", match_gather),
    functional.reduce_scatter_tensor.default: ("gemm_reduce_scatter", match_reduction),
    functional.all_reduce.default: ("all_reduce", match_reduction),
    functional.all_to_all_single.default: ("all_to_all", match_exchange),
}


class Rewritten(NamedTuple):
    sites: list[Site]
    # Set if collectives have changed their order.
    reordering: Reordering | None


def rewrite(module: GraphModule, phase: str, settings: Settings) -> Rewritten:
    tidy(module.graph)
    pending = {node: _explain_refusal(node) for node in module.graph.nodes if is_collective(node)}
    written, free_group = [*pending], _find_free_group(module, pending)
    as_written = _copy(module) if free_group else None
    # Other groups may have other names on other ranks.
    steps = {
        node: (index, name_of(node), node.args[-1] == free_group)
        for index, node in enumerate(written)
    }
    device = value_of(operand(written[0])).device if free_group else None
    notes, order = [], list[Node]()
    while pending:
        node, *later = pending
        if pending[node]:
            notes.append(_plan.Note(_name_kind(node), locate(node), pending.pop(node)))
            order.append(node)
            continue
        kind, matcher = MATCHERS[node.target]
        group = operand(node, -1)
        if matcher is match_exchange and group == free_group:
            matcher = functools.partial(match_exchange, may_reorder=True)
        match = matcher(node, [*takewhile(lambda other: not pending[other], later)])
        site = Site(match.region, group, resolve(group).size(), settings)
        location = locate((match.gemms or [node])[0])
        kind_of_device = settings.find_device(value_of(node).device.type)
        notes.append(_plan.Note(kind, location, match.obstacle, site, kind_of_device))
        _replace(match, site)
        order += sorted(match.collectives, key=steps.__getitem__)
        for taken in match.collectives:
            del pending[taken]
    _plan.record(phase, [*notes, *_note_nested(module)])
    module.graph.lint()
    module.recompile()
    sites = [note.site for note in notes if note.site]
    if order == written:
        return Rewritten(sites, None)
    assert free_group and as_written and device
    ballot = digest([steps[node] for node in order])
    return Rewritten(sites, Reordering(free_group, device, ballot, as_written, sites))


def _find_free_group(module: GraphModule, refusals: dict[Node, str]) -> str | None:
    """The group whose all-to-alls may be reordered. Its ranks vote on that as the graph starts."""
    first = next((n for n in module.graph.nodes if n in refusals or may_communicate(n)), None)
    exchanges = sum(node.target is functional.all_to_all_single.default for node in refusals)
    return operand(first, -1) if first and refusals.get(first) == "" and exchanges > 2 else None


def _copy(module: GraphModule) -> GraphModule:
    return GraphModule(module, copy.deepcopy(module.graph))


def _note_nested(module: GraphModule) -> Iterator[_plan.Note]:
    for inner in module.modules():
        if inner is not module and isinstance(inner, GraphModule):
            for node in filter(is_collective, inner.graph.nodes):
                yield _plan.Note(_name_kind(node), locate(node), "it is inside a higher-order op")


def _name_kind(node: Node) -> str:
    return MATCHERS[node.target][0] if node.target in MATCHERS else name_of(node)


def _explain_refusal(node: Node) -> str:
    """Only by what is the same on all ranks."""
    if node.target not in MATCHERS:
        return f"commfuse has no {name_of(node)}"
    if node.kwargs or not isinstance(name := operand(node, -1), str):
        return "its process group is not known at compile time"
    tensor, group = value_of(operand(node)), resolve(name)
    if group.size() == 1:
        return "its process group has one rank"
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
        return "commfuse takes dense tensors on cpu and cuda"
    if (backend := group._get_backend(tensor.device).name()) not in ("gloo", "nccl"):
        return f"commfuse joins process groups of gloo and NCCL, not of {backend}"
    if tensor.dtype not in TYPES:
        return f"commfuse has no {tensor.dtype}"
    if node.target is functional.all_to_all_single.default:
        if not len(operand(node, 1)) == len(operand(node, 2)) == group.size():
            return "it does not have one split for each rank"
    elif node.target is not functional.all_gather_into_tensor.default:
        known = ("sum", "min", "max", "avg" if tensor.dtype.is_floating_point else "")
        if (reduction := operand(node, 1)) not in known:
            return f"commfuse has no {reduction} of {tensor.dtype}"
    return ""


def _replace(match: Match, site: Site) -> None:
    point = match.collectives[0]
    for node in sorted(find_late_producers([*match.tensors, *match.sizes], point)):
        point.prepend(node)
    with point.graph.inserting_before(point):
        call = point.graph.call_function(REGION, (register(site), match.tensors, match.sizes))
        call.meta["val"] = [value_of(nodes[0]) for nodes in match.results]
        for index, nodes in enumerate(match.results):
            result = point.graph.call_function(operator.getitem, (call, index))
            result.meta["val"] = value_of(nodes[0])
            nodes[0].replace_all_uses_with(result)
            for node in nodes[1:]:
                replace_apart(node, result)
    _erase_dead(point, {*match.collectives, *map(result_of, match.collectives)})


def _erase_dead(point: Node, collectives: set[Node]) -> None:
    for node in reversed(point.graph.nodes):
        if not node.users and (node in collectives or is_movable(node)):
            point.graph.erase_node(node)
